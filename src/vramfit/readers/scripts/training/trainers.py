"""Trainers, the script's own subclasses of them, and the callbacks and functions that they call."""

import ast
import re
from dataclasses import dataclass

from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.gather import gather
from vramfit.readers.scripts.python.machine import Call, Machine
from vramfit.readers.scripts.python.objects import library_part
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.data import IDS, Collator, Rows, Tokenizer, collated, rows_of
from vramfit.readers.scripts.training.functions import follow_or_skip
from vramfit.readers.scripts.training.lengths import Length, length_of, shorter, tokens, up_to
from vramfit.readers.scripts.training.models import Model, is_a_name, model_in, models_on_card
from vramfit.readers.scripts.training.passes import Pass
from vramfit.readers.scripts.training.script import (
    MODEL,
    TRAINER,
    Evaluated,
    Generated,
    Placed,
    Script,
    Tracked,
    Trained,
    each_time,
    given,
    held,
    members_in,
    origin_of,
    own_functions,
    with_doubts,
    within,
)
from vramfit.readers.scripts.training.settings import BATCH, EVAL_BATCH, PLAIN_ARGUMENTS, Settings
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Class,
    Function,
    Instance,
    Items,
    Method,
    Thing,
    Unknown,
    Value,
    any_number_of,
    earliest,
    fork_of,
    plain_or,
    reached,
    truth,
)
from vramfit.trainers.common.key_lists import known_keys
from vramfit.trainers.common.named_data import NamedData
from vramfit.trainers.python.keywords import extension_names, extensions

TRAINERS = re.compile(rf"((transformers|trl|{'|'.join(extension_names())})\.([\w.]*\.)?)?([A-Z]\w*)?Trainer")
_PLAIN = ("Trainer", "Seq2SeqTrainer")
_SUPERVISED = (*_PLAIN, "SFTTrainer", *(name for each in extensions() for name in each.trainers))
_DATA = ("train_dataset", "eval_dataset", "processing_class")
_POSITIONS = {
    **dict.fromkeys(("DPOTrainer", "KTOTrainer"), (MODEL, "ref_model", "args", "data_collator", *_DATA)),
    "GRPOTrainer": (MODEL, "reward_funcs", "args", *_DATA),
}
_OBJECTS = (  # where one of these depends on a branch, the script is read each way
    *("args", "peft_config", "adapters", "quantization_config", "config", "optimizers", "optimizer", "ref_model"),
    *("data_collator", "train_dataset", "callbacks", REST),
)
_CALLED = ("formatting_func", "reward_funcs", "compute_metrics", "preprocess_logits_for_metrics", "tools")
_FOLLOWED = ("train", "evaluate", "predict", "add_callback", "hyperparameter_search")
_HARMLESS = re.compile(
    r"_?(save|log|push|create_model_card|init_hf_repo|is_\w+_zero|(pop|remove)_callback|metrics_format|num_examples"
    r"|get_(num|learning|total|\w+_dataloader$)|create_(optimizer|scheduler)|_?load_|__init__|end$)\w*"
)
_FACTS = re.compile(r"state|control|is_\w+|lr_scheduler|callback_handler|optimizer|_metrics|\w+_names?|__\w+__")
# The methods that make a step. A subclass's own is a doubt, unless all that it does is call its parent's.
_OF_A_STEP = re.compile(
    r"loss|_step$|optimizer|dataloader|_prepare|_loop|_epoch$|wrap|forward|generate|logps|logits|batch|tokenize_row"
    r"|_rewards|autocast|accelerator|model_init|_grad|get_\w*_cls"
)
_HEAVY_CALLBACKS = re.compile(r"SyncRefModel|LogCompletions|WinRate|BEMA|MergeModel|Weave")
_TRACKERS = ("transformers", "trl", "wandb", "mlflow", "swanlab", "clearml", "comet_ml", "neptune", "aim", "dvclive")


@dataclass(eq=False, repr=False, kw_only=True)
class Trainer(Tracked):
    """Its fields are its keywords."""

    kind: str = TRAINER
    script: Script
    environment: dict[str, Value]

    @property
    def is_plain(self) -> bool:
        return self.get("class") in _PLAIN

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        alias = {"tokenizer": "processing_class", "model_wrapped": MODEL}.get(name, name)
        if name == "accelerator":
            return py.call(py.imported("accelerate.Accelerator"), Call([], {}, spot))
        if own := self.fields.get(name) or self.fields.get(alias):
            return own
        if alias in ("processing_class", "data_collator"):
            return Value(Tokenizer(script=self.script) if "class" in alias else _UsualCollator(trainer=self))
        if _FACTS.fullmatch(name) or name in _DATA:
            return Value(Unknown(origin=f"transformers.{name}"))
        return Value(Method(Value(self), name))

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        is_own = "own" in self.fields and not isinstance((value or NONE).data, Function)
        if name in (MODEL, "optimizer") or (_OF_A_STEP.search(name) and not is_own and name not in _CALLED):
            self.doubt(py, name, spot)
        elif name in _DATA[:2] and not (self.is_plain or is_own):
            self.doubt(py, name, spot, "is set after TRL has cut the rows to its limit")
        py.journal.store(self, name, value)

    def shown(self, py: Machine, function: str, call: Call) -> None:
        for model in within([self.fields[MODEL]], Model):
            model.shown(py, function, call)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("train", "hyperparameter_search"):
            if resume := call.named("resume_from_checkpoint").get("resume_from_checkpoint"):
                py.journal.store(self, "resume_from_checkpoint", resume)
            if name != "train":
                self.doubt(py, name, call.spot, "trains with other settings in each trial")
            self.train(py, call.spot)
            py.may_raise()
        elif name in ("evaluate", "predict"):
            self._evaluate(py, name, call.first("eval_dataset" if name == "evaluate" else "test_dataset"), call.spot)
        elif name == "add_callback":
            py.journal.store(self, "callbacks", Value(Items([*call.values, *members_in(self.fields.get("callbacks"))])))
        elif not (_HARMLESS.fullmatch(name) or "super()" in call.spot.text):
            return None
        return Value(Unknown(origin=f"transformers.{name}"))

    def _setting(self, py: Machine, name: str, spot: Spot) -> Value:
        return py.attribute(self.fields["args"], name, spot)

    def _evaluate(self, py: Machine, name: str, dataset: Value, spot: Spot) -> None:
        """predict gathers every sample's logits, as compute_metrics would."""
        dataset = dataset if dataset.data is not None else self.fields.get("eval_dataset", NONE)
        length = Value(self._length(py, dataset, spot)) if self.is_plain else None
        keys = {"compute_metrics": Value(True, spot)} if name == "predict" or self.get("compute_metrics") else {}
        model = self.fields["weights"].data
        py.events.append(Evaluated(model, spot, self._setting(py, EVAL_BATCH, spot), length, keys))

    def _length(self, py: Machine, dataset: Value, spot: Spot, limit: Value | None = None) -> Length:
        """`limit` is that to which TRL cuts each row."""
        rows = rows_of(py, dataset, spot)
        if limit:
            length = shorter(length_of(rows.column(py, IDS, spot), spot), up_to(limit))
            rows.fields = dict.fromkeys((IDS, "labels", "attention_mask"), Value(tokens(py, length)))
        return collated(py, rows, self.fields.get("data_collator", NONE), spot)

    def _longest(self, py: Machine, spot: Spot, limit: Value | None = None) -> Length:
        """Of the rows that it trains on, and of those that it evaluates."""
        evaluates = self._setting(py, "do_eval", spot).data is not False and self.get("eval_dataset") is not None
        names = _DATA[: 1 + evaluates]
        return length_of(
            Value(
                Items(Value(tokens(py, self._length(py, self.fields.get(each, NONE), spot, limit))) for each in names)
            ),
            spot,
        )

    def train(self, py: Machine, spot: Spot) -> None:
        first_event, model = len(py.events), self.get("weights")
        functions = [each for key in _CALLED for each in own_functions(self.fields.get(key))]
        skipped = [code for each in functions for code in follow_or_skip(py, each, spot)]
        self._call_own_code(py, spot)
        during = py.events[first_event:]
        snapshot = self._snapshot()
        found = gather(snapshot, self.script, self.environment)
        self._take_length(py, found, spot)
        found.data = self._named_data(found)
        used = [model, *within([self.fields.get(key, NONE) for key in ("ref_model", "reward_funcs")], Model)]
        loaded = [each for event in during if isinstance(event, Placed) for each in event.on_card]
        beside = [each for each in dict.fromkeys([*models_on_card(held(py)), *loaded]) if each not in used]
        for event in during:
            if isinstance(event, Generated | Evaluated | Pass) and event.model in beside:
                found.unknowns[Call([], {}, event.spot).name] = event.spot, "runs another model during training"
            elif isinstance(event, Generated) and event.worst:
                found.bound(event.name, event.spot, "generates during training, with a cache of its own", event.worst)
        py.events[first_event:] = [each for each in during if not isinstance(each, Placed)]
        note_run(py, found, self, model, beside)
        py.undecided = earliest(py.undecided, fork_of([snapshot.fields.get(key, NONE) for key in _OBJECTS]))
        for code in skipped:
            py.skip(code, spot)

    def _named_data(self, found: Found) -> NamedData:
        """Only where TRL prepares the rows by itself, with the model's own tokenizer."""
        name, fields = self.get("weights").get("model_name"), self.fields
        tokenizers = [fields[key].data for key in ("processing_class", "tokenizer") if key in fields]
        if (
            self.is_plain
            or found.own_rows
            or self.script.changes_tokenizer
            or any(fields.get(key, NONE).data is not None for key in (REST, "own", "data_collator", "tools"))
            or "dataset_kwargs" in found.entries
            or any(plain_or(each) != name for each in self.script.tokenizers)
            or not all(each is None or isinstance(each, Tokenizer) for each in tokenizers)
        ):
            return NamedData()
        sets = (given(fields.get(key), Rows) for key in ("train_dataset", "eval_dataset"))
        return NamedData(*(rows.origin.files if rows and rows.origin else None for rows in sets))

    def _snapshot(self) -> Thing:
        """As `gather` reads it. Of a config's own fields, those are left out that TRL's files have for the model."""
        fields = {key: each._replace(data=library_part(each.data)) for key, each in self.fields.items()}
        if arguments := given(fields["args"], Settings):
            is_plain = arguments.kind.endswith("TrainingArguments") and not arguments.kind.lower().startswith(
                extension_names()
            )
            foreign = known_keys("trl") - known_keys("training_arguments") | {"model_max_length"}
            foreign -= {"max_length", "trust_remote_code"}
            kept = {key: each for key, each in arguments.fields.items() if key not in foreign}
            defaults = PLAIN_ARGUMENTS | {BATCH: 8, "gradient_accumulation_steps": 1}
            usual = {key: Value(each) for key, each in defaults.items() if is_plain and not self.is_plain}
            if "activation_checkpointing" in kept:
                usual.pop("gradient_checkpointing", None)
            fields["args"] = Value(Thing(arguments.kind, usual | kept, arguments.call))
        model = self.get("weights")
        if not model.get("is_named"):
            fields[MODEL] = Value(model)
        else:
            fields |= model.doubts() | {MODEL: model.fields["model_name"]}
        return Thing(TRAINER, fields, self.call)

    def _take_length(self, py: Machine, found: Found, spot: Spot) -> None:
        collator, spot = self.fields.get("data_collator", NONE), self.call or spot
        is_own = collator.data is not None and not isinstance(collator.data, Collator)
        found.own_rows += ["formatting_func"] * (self.get("formatting_func") is not None) + ["data_collator"] * is_own
        if self.get("class") not in _SUPERVISED:
            if is_own:
                found.unknowns["data_collator"] = collator.site or spot, "makes batches of its own"
            return
        if "Vision" in getattr(collator.data, "kind", ""):
            return
        skips = (found.get("dataset_kwargs") or {}).get("skip_prepare_dataset")
        if self.is_plain or skips:
            length = self._longest(py, spot)
            if length.known is None and skips:
                return
            found.entries.pop("dataset_kwargs", None)
        else:
            entry = found.entries.get("max_length") or found.entries.get("model_max_length")
            limit = entry.value if entry else Value(1024)
            length = self._longest(py, spot, limit)
            may_lower = found.trainer == "trl" and not found.get("packing") and is_known_flag(found, "packing")
            if length.most is limit or (length.known and not may_lower and length.known <= plain_or(limit, 0)):
                return
            if found.trainer in extension_names():
                found.unknowns["data_collator"] = collator.site or spot, "could make rows longer than the limit"
                return
        take_length(found, length, self.script)

    def _call_own_code(self, py: Machine, spot: Spot) -> None:
        for callback in members_in(self.fields.get("callbacks")):
            self._call_callback(py, callback, spot)
        if own := self.get("own"):
            members = {name: each for kind in own.of.ancestors[::-1] for name, each in kind.fields.items()}
            for name, member in members.items():
                if name not in (*_FOLLOWED, "__init__") and reached([member]):
                    self._call_override(py, own, name, member, spot)

    def _call_override(self, py: Machine, own: Instance, name: str, member: Value, spot: Spot) -> None:
        first_event = len(py.events)
        if isinstance(member.data, Function) and member.data.binding == "instance":
            py.call_back(py.attribute(Value(own), name, spot), spot)
        runs_model = any(isinstance(each, Pass) for each in py.events[first_event:])
        if _OF_A_STEP.search(name) and (runs_model or not _only_delegates(member.data, name)):
            self.doubt(py, own.kind, self.call or spot, f"has its own {name}, which is not modelled")

    def _call_callback(self, py: Machine, callback: Value, spot: Spot) -> None:
        objects = [each for each in reached([callback]) if isinstance(each, Instance | Class)]
        origin = origin_of(callback)
        if not objects and (origin.partition(".")[0] not in _TRACKERS or _HEAVY_CALLBACKS.search(origin)):
            name = Call([], {}, callback.spot).name if callback.spot else "callbacks"
            self.doubt(py, name, callback.site or spot, "is a callback that is not followed")
        control = Thing("control", {REST: any_number_of([])})
        arguments = [self.fields["args"], Value(Unknown(origin="transformers.state")), Value(control)]
        keywords = {MODEL: self.fields["weights"], REST: any_number_of([])}
        keywords |= dict.fromkeys(("tokenizer", "processing_class"), Value(Tokenizer(script=self.script)))
        for each in sorted(objects, key=lambda each: each.born):
            made = Value(each) if isinstance(each, Instance) else py.call(Value(each), Call([], {}, spot))
            kinds = made.data.of.ancestors if isinstance(made.data, Instance) else []
            for name in dict.fromkeys(name for kind in kinds for name in kind.fields if name.startswith("on_")):
                hook = py.attribute(made, name, spot)
                each_time(py, spot, lambda: py.call(hook, Call(arguments, keywords, spot)))  # noqa: B023
        if "should_evaluate" in control.fields and truth(control.fields["should_evaluate"]) is not False:
            self._evaluate(py, "evaluate", NONE, spot)


@dataclass(eq=False, repr=False, kw_only=True)
class _UsualCollator(Collator):
    """The one that a trainer makes for itself. Once it is changed, it is read as one that the script gave."""

    kind: str = "DataCollator"
    trainer: Trainer

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        super().assign(py, name, value, spot)
        self.trainer.assign(py, "data_collator", Value(self, spot), spot)


def note_run(py: Machine, found: Found, trainer: Thing, model: Thing, beside: list[Model]) -> Trained:
    """An earlier run whose trainer is still held is counted whole, and its model not once more."""
    alive, runs = held(py), {each.trainer: each for each in py.events if isinstance(each, Trained)}
    earlier = [run for each, run in runs.items() if each is not trainer and each in alive]
    py.undecided = earliest(py.undecided, fork_of([model.fields.get(key, NONE) for key in _OBJECTS]))
    if not found.get("use_peft"):  # every weight is counted as trained already
        found.unknowns = {name: each for name, each in found.unknowns.items() if "requires_grad" not in name}
    found.earlier = [each.found for each in earlier]
    found.beside = [each.weights() for each in beside if all(each is not run.model for run in earlier)]
    py.events.append(trained := Trained(found, trainer, model, tuple(beside)))
    return trained


def is_known_flag(found: Found, key: str) -> bool:
    return key not in found.entries or found.entries[key].is_known


def take_length(found: Found, length: Length, script: Script) -> None:
    most = length.most
    if isinstance(most.data, Unknown) and not most.data.guess:
        most = most._replace(data=Unknown(script.longest_cut, fork=most.data.fork), spot=most.spot or found.start)
    found.put("max_length", most)
    found.has_written_sample |= script.has_written_sample
    found.own_rows += [length.grown_by] if length.grown_by else []


def _only_delegates(function: object, name: str) -> bool:
    """Whether it calls its parent's method once, asks it for nothing more, and leaves its inputs alone."""
    nodes = list(ast.walk(function.node)) if isinstance(function, Function) else []
    calls = [each for each in nodes if isinstance(each, ast.Call) and ast.unparse(each.func) == f"super().{name}"]
    if len(calls) != 1:
        return False
    passed = [*calls[0].args, *(each.value for each in calls[0].keywords)]
    names = {each.id for node in passed for each in ast.walk(node) if isinstance(each, ast.Name)}
    stores = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
    stored = {each.id for node in stores for each in ast.walk(node) if isinstance(each, ast.Name)}
    others = (each for each in nodes if isinstance(each, ast.Call) and each is not calls[0])
    if any(getattr(each.func, "id", "") in names or ast.unparse(each.func).endswith("model") for each in others):
        return False
    return not names & stored and all(isinstance(each, ast.Name | ast.Starred) for each in passed)


def built(py: Machine, script: Script, environment: dict[str, Value], name: str, call: Call) -> Trainer:
    named, spot = call.named(*_POSITIONS.get(name, (MODEL, "args", "data_collator", *_DATA))), call.spot
    named = with_doubts(TRAINER, named, spot)
    if named.get("model_init", NONE).data is not None:
        named[MODEL] = py.call(named["model_init"], Call([], {}, spot))
    if named.get("args", NONE).data is None:
        usual = "TrainingArguments" if name in _PLAIN else f"{name.removesuffix('Trainer')}Config"
        named["args"] = Value(Settings(usual))
    value = named.get(MODEL) or named.get(REST) or UNKNOWN
    if name not in _PLAIN and is_a_name(value):
        fields = {"model_name": value._replace(spot=value.spot or spot), "is_named": Value(True)}
        model = Model(fields=fields | {"config": UNKNOWN}, call=spot, script=script)
    else:
        model = model_in(py, script, value, spot)
    for each in (model, *within([named.get(key, NONE) for key in ("ref_model", "reward_funcs")], Model)):
        py.journal.store(each, "placed", Value(True, spot))
    named |= {"class": Value(name, spot), MODEL: Value(model), "weights": Value(model)}
    named |= {"own": Value(call.subclass)} if call.subclass else {}
    trainer = Trainer(fields=named, call=spot, script=script, environment=environment)
    if named.get("optimizer_cls_and_kwargs", NONE).data is not None:
        trainer.doubt(py, "optimizer_cls_and_kwargs", spot, "names an optimizer of its own")
    py.events.append(trainer)
    return trainer
