"""A training loop that a script writes itself, with torch alone, with accelerate or with DeepSpeed's engine."""

import ast
import re
from dataclasses import dataclass, field

from vramfit.readers.scripts.gather import gather
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.disk import Disk, name_in
from vramfit.readers.scripts.surroundings.formats import loaded
from vramfit.readers.scripts.training.data import Loader
from vramfit.readers.scripts.training.models import Model, Part, model_in, models_on_card
from vramfit.readers.scripts.training.passes import Context, Output, Pass
from vramfit.readers.scripts.training.script import LOOP, MODEL, TRAINER, Script, Trained, given, held, within
from vramfit.readers.scripts.training.trainers import note_run, take_length
from vramfit.readers.scripts.values import (
    NONE,
    UNKNOWN,
    Items,
    Method,
    Name,
    Table,
    Thing,
    Unknown,
    Value,
    guessed,
    is_known,
    plain_or,
    truth,
)

OPTIMIZERS = re.compile(r"(Paged|Fused|DeepSpeedCPU)?(Adam\w*|SGD|Adafactor|Lion\w*|RMSprop\w*|Adagrad\w*|Muon)")
_ACCUMULATION = "gradient_accumulation_steps"
_OF_DEEPSPEED_BATCHES = ("train_micro_batch_size_per_gpu", "train_batch_size", _ACCUMULATION)
_PLUGINS = ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "dynamo_backend", "parallelism_config")


@dataclass(frozen=True)
class Backward:
    trained: Trained
    passes: frozenset[Pass]
    branches: int  # that were open


@dataclass(eq=False)
class Loops:
    script: Script
    disk: Disk
    environment: dict[str, Value]
    _divisor: Value | None = None
    _unstepped: list[Backward] = field(default_factory=list)

    def tested(self, py: Machine, test: ast.expr) -> None:
        """A loop that updates only where a count divides by something accumulates that many gradients."""
        for node in ast.walk(test) if self._unstepped else ():
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
                is_pure = not any(isinstance(each, ast.Call) for each in ast.walk(node.right))
                self._divisor = py.value(node.right) if is_pure else None

    def backward(self, py: Machine, loss: Value, spot: Spot) -> Value:
        outputs = within([loss], Output)
        passes = frozenset(made for each in outputs for made in each.passes)
        latest = next((each for each in reversed(py.events) if isinstance(each, Pass)), None)
        if not (passes or latest):
            return NONE
        first = max(passes, key=lambda each: py.events.index(each) if each in py.events else -1, default=latest)
        assert first
        model, script = first.model, self.script
        parts = {
            "loader": Value(Thing("loader", {"batch_size": first.batch})),
            "autocast": first.autocast or model.fields.get("autocast"),
            **{name: model.fields.get(name) for name in ("optimizer", "accumulation")},
        }
        if not given(parts["optimizer"], Optimizer):
            parts["optimizer"] = None
        whole = Thing("process", script.fields | {name: each for name, each in parts.items() if each})
        loop = Thing(TRAINER, {MODEL: Value(model), "class": Value(LOOP, spot)}, spot)
        found = gather(loop, whole, self.environment)
        found.put("deepspeed", model.fields.get("deepspeed"))
        take_length(found, first.length, script)
        own = next((each.own for each in outputs if each.own), None if passes else spot)
        if own and not str(model.get("loader")).endswith("SequenceClassification"):
            found.unknowns["loss"] = own, "is one of your own, which may keep more than the model's does"
        if len(passes) > 1:
            found.unknowns["backward"] = spot, "goes through several forward passes, which are all kept until then"
        beside = [each for each in models_on_card(held(py)) if each is not model]
        trained = note_run(py, found, given(parts["optimizer"], Optimizer) or loop, model, beside)
        self._unstepped.append(Backward(trained, passes, len(py.journal.forks)))
        py.events.append(self._unstepped[-1])
        self._divisor = None
        return NONE

    def step(self, py: Machine, spot: Spot) -> Value:
        """Gradients accumulate if there are several passes to a step, or the two lie under different conditions."""
        waiting = [each for each in self._unstepped if each in py.events[-4 * len(self._unstepped) - 16 :]]
        for each in waiting:
            if waiting[1:] or each.branches != len(py.journal.forks):
                known = self._divisor if self._divisor and is_known(self._divisor.data) else None
                steps = known or Value(max(2, len(waiting)), spot)
                if each.trained.found.get(_ACCUMULATION, 1) == 1:
                    each.trained.found.put(_ACCUMULATION, steps)
        self._unstepped = []
        return NONE

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        last, spot = Name(dotted).last, call.spot
        if OPTIMIZERS.fullmatch(last):
            return self._optimizer(py, dotted, call)
        if last == "backward":
            return self.backward(py, call.receiver or call.first("tensors"), spot)
        if dotted.endswith("GradScaler.step"):
            return self.step(py, spot)
        if dotted.startswith("torch.") and last in ("no_grad", "inference_mode", "set_grad_enabled"):
            is_sure = truth(call.first("mode")) is False if "set" in last else call.first("mode").data is not False
            context = Context("no_grad", {"script": Value(self.script), "is_sure": Value(is_sure)})
            return context.method(py, "__call__", call) if call.decorates else Value(context)
        if dotted.startswith("torch.") and last == "autocast":
            return self._autocast(dotted, call)
        if dotted == "accelerate.Accelerator":
            named = call.named("device_placement", "split_batches", "mixed_precision", _ACCUMULATION)
            return Value(Accelerator(fields=named, call=spot, loops=self))
        if dotted == "deepspeed.initialize":
            return self._engine(py, call)
        return call.first("module") if last == "DistributedDataParallel" else None

    def _autocast(self, dotted: str, call: Call) -> Value:
        named = call.named(*(("enabled", "dtype") if "cuda" in dotted else ("device_type", "dtype", "enabled")))
        dtype = named["dtype"] if named.get("dtype", NONE).data is not None else Value("float16", call.spot)
        enabled = named.get("enabled", Value(True))
        if truth(enabled) is None:
            dtype = Value(Unknown(dtype, fork=getattr(enabled.data, "fork", None)), call.spot)
        dtype = Value("no", call.spot) if truth(enabled) is False else dtype
        return Value(Context("autocast", {"script": Value(self.script), "dtype": dtype}))

    def _optimizer(self, py: Machine, dotted: str, call: Call) -> Value:
        named = call.named("params")
        fields = {key: each for key, each in named.items() if key != "params"} | {"class": Value(dotted, call.spot)}
        made = Value(Optimizer(fields=fields, call=call.spot, loops=self))
        for model in within([named.get("params", NONE)], Model):
            py.journal.store(model, "optimizer", made)
        return made

    def _engine(self, py: Machine, call: Call) -> Value:
        named, spot = call.named("args", MODEL, "optimizer", "model_parameters", "training_data"), call.spot
        model = model_in(py, self.script, named.get(MODEL, UNKNOWN), spot)
        model.place(py, spot)
        config = named.get("config") or named.get("config_params")
        config = config or py.attribute(named.get("args", UNKNOWN), "deepspeed_config", spot)
        if name_in(config):
            config = loaded(py, self.disk.read(py, config), "json", spot)
        settings = config.data if isinstance(config.data, Table) else {}
        # Trainer would hold these to its own numbers. The engine takes whatever batch it is given.
        kept = Table({key: each for key, each in settings.items() if key not in _OF_DEEPSPEED_BATCHES})
        kept.setdefault("zero_optimization", Value(Table()))
        py.journal.store(model, "deepspeed", Value(kept if settings else Unknown(), config.spot or spot))
        py.journal.store(model, "accumulation", settings.get(_ACCUMULATION))
        for dtype in ("bf16", "fp16"):
            if (plain_or(settings.get(dtype)) or {}).get("enabled") is True:
                py.journal.store(model, "autocast", Value(dtype, spot))
        optimizer = named.get("optimizer", NONE)
        if optimizer.data is None:
            optimizer = self._optimizer(py, "deepspeed.AdamW", Call([Value(model)], {"fused": Value(True)}, spot))
        loading = {"dataset": named.get("training_data", NONE), "collate_fn": named.get("collate_fn", NONE)}
        loading["batch_size"] = settings.get(_OF_DEEPSPEED_BATCHES[0], Value(Unknown(), spot))
        engine = Engine(fields={MODEL: Value(model)}, is_whole=True, loops=self)
        return Value(Items([Value(engine), optimizer, Value(Loader(fields=loading, call=spot)), UNKNOWN], "tuple"))


@dataclass(eq=False, repr=False, kw_only=True)
class Optimizer(Foreign):
    kind: str = "optimizer"
    loops: Loops

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        return Value(Method(Value(self), name) if name == "step" else Unknown(origin=f"torch.optim.{name}"))

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        return self.loops.step(py, call.spot) if name == "step" else UNKNOWN


@dataclass(eq=False, repr=False, kw_only=True)
class Engine(Part):
    loops: Loops

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name in ("backward", "step"):
            return Value(Method(Value(self), name))
        if re.fullmatch(r"\w+_(rank|steps|boundary|checkpoint|per_gpu)|get_\w+|optimizer|lr_scheduler", name):
            return Value(Unknown(origin=f"deepspeed.{name}"))
        return super().attribute(py, name, spot)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "backward":
            return self.loops.backward(py, call.first("loss"), call.spot)
        return self.loops.step(py, call.spot) if name == "step" else super().method(py, name, call)


@dataclass(eq=False, repr=False, kw_only=True)
class Accelerator(Foreign):
    kind: str = "accelerator"
    loops: Loops

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if re.fullmatch(r"prepare\w*|backward|unwrap_model|accumulate|no_sync|autocast", name):
            return Value(Method(Value(self), name))
        return Value(Unknown(origin=f"accelerate.{name}"))

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "backward":
            return self.loops.backward(py, call.first("loss"), call.spot)
        if not name.startswith("prepare"):
            return call.first(MODEL) if name == "unwrap_model" else UNKNOWN
        precision = self.fields.get("mixed_precision", NONE)
        for model in within(call.arguments, Model):
            model.place(py, call.spot)
            py.journal.store(model, "autocast", precision if guessed(precision).data is not None else None)
            py.journal.store(model, "accumulation", self.fields.get(_ACCUMULATION))
            for key in (key for key in _PLUGINS if self.get(key) is not None):
                model.doubt(py, key, self.call or call.spot, "sets up the run in a way that is not followed")
        return call.arguments[0] if len(call.arguments) == 1 else Value(Items(call.arguments, "tuple"))
