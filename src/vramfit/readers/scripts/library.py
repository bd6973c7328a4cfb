"""What the reader knows of torch and the training libraries. It notes each run as it would start."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from vramfit.errors import VramfitError
from vramfit.readers.scripts import parsers
from vramfit.readers.scripts.call import Call, Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.gather import gather
from vramfit.readers.scripts.models import DOUBT, MODEL, TOKENIZER, WEIGHT, Models
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.state import Journal
from vramfit.readers.scripts.values import (
    NONE,
    UNKNOWN,
    Class,
    Function,
    Method,
    Name,
    Thing,
    Unknown,
    Value,
    guessed,
    is_list,
    plain_or,
    truth,
    wrapped,
)
from vramfit.trainers.python.keywords import LOOP, TRAINER, extensions

MOST_RUNS = 16
_EXTENSIONS = [each.name for each in extensions()]
_TRAINER = re.compile(rf"((transformers|trl|{'|'.join(_EXTENSIONS)})\.([\w.]*\.)?)?([A-Z]\w*)?Trainer")
_OPTIMIZER = re.compile(r"(Paged)?(Adam\w*|SGD|Adafactor|Lion\w*|RMSprop\w*|Adagrad\w*|FusedAdam|Muon)")
# They are given a model, and leave its memory alone.
_HARMLESS = re.compile(
    r"print|type|id|repr|hasattr|isinstance|next|display|pipeline|unwrap_model|DataCollator\w*|\w+Callback|\w*Streamer"
    r"|log|info|debug|warning|watch|save|get_peft_model_state_dict"
)
_CHANGES = re.compile("update|merge|override|adjust|configure|modify")  # such a function may change what it is given
_NOT_SETTINGS = (MODEL, TRAINER, TOKENIZER)
_PASSED_ON = ("train_on_responses_only", "tqdm", "enumerate", "iter")  # each stands for its first argument
_OWN_STEPS = ("compute_loss", "training_step", "prediction_step", "create_optimizer", "__init__")
_BF16 = ("is_bf16_supported", "is_bfloat16_supported", "is_torch_bf16_gpu_available")


class Library:
    invoke: Callable[[Value, list[Value], dict[str, Value], Spot], Value]
    variables: Callable[[], list[Value]]

    def __init__(self, circumstances: Circumstances) -> None:
        self.circumstances, self.journal = circumstances, Journal()
        self.environment, self.models = dict(circumstances.environment), Models(self.journal)
        self.script = Thing("script")  # what belongs to no one object: a tokenizer's length, a loop's parts
        self.runs: dict[Thing, Found] = {}
        self._unstarted: list[Thing] = []
        self._loop: Thing | None = None
        self.has_extension = self.asks_for_emulated_bf16 = False

    def imported(self, dotted: str) -> None:
        self.has_extension |= dotted.partition(".")[0] in _EXTENSIONS  # it patches is_bf16_supported

    def finished(self) -> list[Found]:
        """A trainer that is built and never started is read as it was left."""
        for trainer in self._unstarted if not self.runs else ():
            self._start(trainer)
        return list(self.runs.values())

    def _start(self, trainer: Thing) -> None:
        if len(self.runs) < MOST_RUNS or trainer in self.runs:
            held = [data for each in self.variables() if isinstance(data := each.data, Thing)]
            earlier = [found for thing, found in self.runs.items() if thing in held and thing is not trainer]
            self.runs[trainer] = gather(trainer, self.script, self.environment, held, earlier)
        elif trainer.call:
            raise VramfitError(f"{trainer.call.place}: the script has over {MOST_RUNS} runs.")

    def _note(self, name: str, value: Value | None) -> None:
        if value is not None:
            self.script.fields[name] = value

    def note_condition(self, test: ast.expr, evaluate: Callable[[ast.expr], Value]) -> None:
        """A loop accumulates gradients where it updates only if a count divides by something."""
        for node in ast.walk(test):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
                self._note("divisor", evaluate(node.right))

    def member_of(self, iterated: Value) -> Value:
        data = iterated.data
        if isinstance(data, Thing) and data.kind == "weights":
            weight = Value(Thing(WEIGHT, dict(data.fields)))
            return Value([UNKNOWN, weight]) if data.get("named") else weight
        if isinstance(data, Thing) and data.kind == "DataLoader":
            self._note("loader", iterated)
        return UNKNOWN

    def was_set(self, owner: Thing, name: str, value: Value) -> None:
        """Freezing a weight only lowers the peak. Upcasting or unfreezing one is not followed."""
        if owner.kind == WEIGHT and (name == "data" or (name == "requires_grad" and value.data is not False)):
            label = "requires_grad" if name == "requires_grad" else "data"
            self.journal.store(owner.get(MODEL), DOUBT + label, Value(label, value.spot))
        elif owner.kind == MODEL and name in ("lm_head", "forward", "model"):
            self.journal.store(owner, DOUBT + name, Value(name, value.spot))

    def derived(self, kind: Class, call: Call) -> Value | None:
        """An instance of the script's own subclass of a trainer or a config."""
        last = Name(kind.base).last
        if parsers.is_config(last):
            return Value(Thing(last, kind.members | call.named("output_dir"), call.spot))
        if not _TRAINER.fullmatch(kind.base):
            if last == "Module":
                for model in call.given(MODEL):
                    self.models.doubt(model, call)
            return None
        trainer = self._trainer(last, call)
        if not kind.members.keys().isdisjoint(_OWN_STEPS):
            self.models.doubt(trainer.data, call)
        return trainer

    def _trainer(self, name: str, call: Call) -> Value:
        positions = {"DPO": ("model", "ref_model", "args"), "KTO": ("model", "ref_model", "args")}
        positions["GRPO"] = ("model", "reward_funcs", "args")
        named = call.named(*positions.get(name.removesuffix("Trainer"), ("model", "args")))
        if isinstance(make := named.get("model_init", NONE).data, Function):
            named["model"] = self.invoke(Value(make), [], {}, call.spot)
        named |= {"class": Value(name, call.spot)}
        self._unstarted.append(trainer := Thing(TRAINER, named, call.spot))
        for key in ("data_collator", "formatting_func"):
            self._try_out(named.get(key, NONE), call)
        return Value(trainer)

    def _try_out(self, value: Value, call: Call, keywords: dict[str, Value] | None = None) -> None:
        """A function that a library will call with the data may be the one that tokenizes it."""
        if isinstance(value.data, Thing) and value.data.kind == "partial":
            keywords, value = value.data.fields | (keywords or {}), value.data.fields["function"]
        if isinstance(value.data, Function):
            self.invoke(value, [], keywords or {}, call.spot)

    def call(self, callee: Value, call: Call) -> Value:
        data = callee.data
        owner = guessed(data.owner if isinstance(data, Method) else callee).data
        found = None
        if isinstance(data, Name):
            found = self._of_the_card(data.dotted, call) or self._function(data, call)
        elif isinstance(owner, Thing):
            found = self._method(owner, data.name if isinstance(data, Method) else "__call__", call)
        elif isinstance(data, Method) and data.name == "backward":
            self._backward(call)
        return found or self._unknown(call)

    def _unknown(self, call: Call) -> Value:
        name = call.name.rpartition(".")[2]
        if name in ("map", "with_transform", "set_transform", "DataLoader"):
            more = call.keywords.get("fn_kwargs", NONE).data
            self._try_out(call.first("function"), call, more if isinstance(more, dict) else None)
        if "max_length" in call.keywords and "truncation" in call.keywords:  # some tokenizer
            self._tokenize(None, call)
        if _CHANGES.search(name):
            for each in call.arguments:
                self._forget(each.data, call)
        if name == "randint" and call.arguments and is_list(shape := call.arguments[-1].data) and len(shape) == 2:
            self.script.fields.setdefault("max_length", shape[1])  # rows of random tokens
        touched = [] if _HARMLESS.fullmatch(name) else [*call.given(MODEL), *call.given(TRAINER)]
        for thing in touched:
            self.models.doubt(thing, call)
        return Value(Unknown(Value(touched[0]))) if touched else UNKNOWN

    def _forget(self, settings: object, call: Call) -> None:
        if isinstance(settings, dict) or (isinstance(settings, Thing) and settings.kind not in _NOT_SETTINGS):
            known = settings if isinstance(settings, dict) else settings.defaults | settings.fields
            for key, value in list(known.items()):
                self.journal.store(settings, key, Value(Unknown(value), call.spot))

    def _of_the_card(self, dotted: str, call: Call) -> Value | None:
        capacity, last = self.circumstances.capacity, Name(dotted).last
        if last in _BF16:
            emulates = not self.has_extension and call.first("including_emulation").data is not False
            self.asks_for_emulated_bf16 |= emulates and not capacity.has_bf16
            return Value(capacity.has_bf16 or (emulates and self.circumstances.counts_emulated_bf16))
        card = capacity.known_card
        facts: dict[str, object] = {"is_available": True, "device_count": self.circumstances.gpus}
        facts |= {"get_device_capability": capacity.capability, "get_device_name": capacity.card or Unknown()}
        if dotted == "torch.cuda.get_device_properties":
            size = card.total_bytes if card else capacity.free_bytes
            known = {"major": capacity.capability[0], "minor": capacity.capability[1], "total_memory": size}
            return Value(Thing("properties", wrapped(known).data))
        if dotted.startswith("torch.cuda.") and last in facts:
            return Value(facts[last]) if last == "get_device_name" else wrapped(facts[last])
        return Value(False) if re.fullmatch(r"torch\..*(mps|xpu)\.is_available", dotted) else None

    def _function(self, name: Name, call: Call) -> Value | None:
        dotted, last = name.dotted, name.last
        if last == "from_pretrained":
            loaded = self.models.load(dotted, call)
            if loaded and isinstance(loaded.data, Thing) and str(loaded.data.get("class")).endswith("Processor"):
                self._note("images", Value(loaded.data, call.spot))
            return loaded
        if _TRAINER.fullmatch(dotted):
            return self._trainer(last, call)
        if last.endswith("Config") or parsers.is_config(last):
            named = call.named(*["output_dir"] * parsers.is_config(last))
            return Value(Thing(last, named, call.spot, parsers.MODEL_CONFIG if last == "ModelConfig" else {}))
        if last in _PASSED_ON and call.arguments and isinstance(call.arguments[0].data, Thing):
            return call.arguments[0]
        if last in ("get_peft_config", "get_quantization_config") and (given := call.given("ModelConfig")):
            return parsers.from_model_config(given[0], adapters=last == "get_peft_config")
        if any(last in each.image_collators for each in extensions()):
            self._note("images", Value(Thing(last, call.keywords), call.spot))
            return UNKNOWN
        if last.startswith("apply_liger_kernel_to"):
            self._note("liger", Value(True, call.spot))
            return NONE
        return self._of_python(dotted, call) or self._of_a_loop(name, call) or self.models.function(dotted, call)

    def _of_python(self, dotted: str, call: Call) -> Value | None:
        last, key = Name(dotted).last, plain_or(call.first("key"))
        if dotted in ("os.getenv", "os.environ.get"):
            default = call.named("key", "default").get("default")
            return self.environment.get(str(key)) or Value(Unknown(default))
        if dotted == "os.environ.setdefault" and len(call.arguments) == 2:
            return self.environment.setdefault(str(key), call.arguments[1])
        if last in ("ArgumentParser", "HfArgumentParser", "TrlParser"):
            kinds = {} if last == "ArgumentParser" else {"dataclass_types": call.first("dataclass_types")}
            return Value(Thing("ArgumentParser" if not kinds else "HfArgumentParser", kinds))
        if dotted in ("fire.Fire", "typer.run"):
            return self.invoke(call.first("function"), [], parsers.options_of(self.circumstances.words), call.spot)
        if dotted == "functools.partial":
            return Value(Thing("partial", call.named("function") if call.arguments else {"function": NONE}))
        return None

    def _of_a_loop(self, name: Name, call: Call) -> Value | None:
        last = name.last
        if _OPTIMIZER.fullmatch(last):
            made = Value(
                Thing("optimizer", {**call.named("params"), "class": Value(name.dotted, call.spot)}, call.spot)
            )
            self._note("optimizer", made)
            return made
        if last == "DataLoader":
            self._try_out(call.keywords.get("collate_fn", NONE), call)
            return Value(Thing(last, call.named("dataset", "batch_size"), call.spot))
        if last == "autocast":
            enabled = call.keywords.get("enabled", Value(True))
            dtype = call.named("device_type", "dtype").get("dtype", Value("float16", call.spot))
            self._note("autocast", {True: dtype, False: None, None: Value(Unknown(dtype), call.spot)}[truth(enabled)])
            return NONE
        if last == "Accelerator":
            self._note("autocast", call.keywords.get("mixed_precision"))
            self._note("accumulation", call.keywords.get("gradient_accumulation_steps"))
            return Value(Thing(last))
        return call.first("module") if last == "DistributedDataParallel" else None

    def _method(self, thing: Thing, name: str, call: Call) -> Value | None:
        kind = thing.kind
        if kind == MODEL and name in ("__call__", "forward"):
            self._note("called", Value(thing, call.spot))
            return UNKNOWN
        if kind == MODEL:
            return self.models.method(thing, name, call)
        if kind == TRAINER and name == "train":
            if resume := call.named("resume_from_checkpoint").get("resume_from_checkpoint"):
                self.journal.store(thing, "resume_from_checkpoint", resume)
            self._start(thing)
        elif kind == TOKENIZER and name in ("add_tokens", "add_special_tokens"):
            self.models.add_words(thing, call)
        elif kind == TOKENIZER and name in ("__call__", "encode", "apply_chat_template", "encode_plus"):
            self._tokenize(thing, call)
        elif kind == WEIGHT and name in ("to", "float", "requires_grad_"):
            self.was_set(thing, "requires_grad" if "_" in name else "data", call.first("")._replace(spot=call.spot))
        elif kind == "partial" and name == "__call__":
            fixed = {key: each for key, each in thing.fields.items() if key != "function"}
            return self.invoke(thing.fields["function"], call.arguments, fixed | call.keywords, call.spot)
        elif kind == "Accelerator" and name == "prepare":
            return call.arguments[0] if len(call.arguments) == 1 else Value(call.arguments)
        elif kind == "Accelerator" and name == "backward":
            self._backward(call)
        elif kind == "optimizer" and name == "step" and self._loop:
            self._note("accumulation", self.script.fields.get("divisor"))
            self._start(self._loop)
        elif kind.endswith("ArgumentParser"):
            return self._parse(thing, name, call)
        elif kind != "Accelerator":
            return None
        return UNKNOWN

    def _parse(self, parser: Thing, name: str, call: Call) -> Value:
        if name == "add_argument" and parser.kind == "ArgumentParser":
            parsers.add_argument(parser, call)
        elif name.startswith("add_") and name.endswith("group"):
            return Value(parser)
        elif name == "set_defaults" and parser.kind == "ArgumentParser":
            for key, value in call.keywords.items():
                parsers.set_default(parser, key, value)
        elif name.startswith("parse") and parser.kind == "ArgumentParser":
            words = call.first("args").data
            given = replace(self.circumstances, words=words) if isinstance(words, list) else self.circumstances
            parsed = parsers.parse_args(parser, given)
            return Value([parsed, UNKNOWN]) if "known" in name else parsed
        elif name.startswith("parse") and "dataclass_types" in parser.fields:
            named = next(iter((*call.arguments, *call.keywords.values())), None) if name.endswith("_file") else None
            if named and not isinstance(named.data, str):  # the script's one argument, if it has one
                named = next(iter(self.circumstances.words), None) if len(self.circumstances.words) == 1 else None
            parsed_all = parsers.parse_dataclasses(parser, self.circumstances, named)
            for each in parsed_all:
                if isinstance(each.data, Thing) and "__post_init__" in each.data.defaults:
                    self.invoke(Value(Method(each, "__post_init__")), [], {}, call.spot)
            return Value(parsed_all + [UNKNOWN] * bool(plain_or(call.keywords.get("return_remaining_strings"))))
        return UNKNOWN

    def _tokenize(self, tokenizer: Thing | None, call: Call) -> None:
        """The longest limit counts, since a script may cut its prompts shorter than its samples."""
        if "padding" in call.keywords and plain_or(call.keywords["padding"], "max_length") == "max_length":
            self._note("padding", Value(True, call.spot))
        limit = call.keywords.get("max_length", tokenizer.fields.get("model_max_length") if tokenizer else None)
        cuts = call.keywords.get("truncation", Value("max_length" in call.keywords and "padding" not in call.keywords))
        if limit is None or limit.data is None or truth(cuts) is False:
            return
        known = self.script.get("max_length", 0)
        if isinstance(known, int) and not (isinstance(limit.data, int) and limit.data <= known):
            self._note("max_length", limit)

    def _backward(self, call: Call) -> None:
        if (called := self.script.fields.get("called")) and not (self._loop and self._loop.get(MODEL) is called.data):
            self._loop = Thing(TRAINER, {MODEL: called, "class": Value(LOOP, call.spot)}, call.spot)
        if self._loop:
            self.script.fields.pop("divisor", None)
            self._start(self._loop)
