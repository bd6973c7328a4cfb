"""Models, their parts and their configs. A model keeps what was done to it as its fields."""

import re
from dataclasses import dataclass, field
from typing import Any

from vramfit.readers.scripts.found import Weights
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.data import Vocabulary
from vramfit.readers.scripts.training.generation import Sampling, generated, piped
from vramfit.readers.scripts.training.passes import forward
from vramfit.readers.scripts.training.script import (
    MODEL,
    Lent,
    Placed,
    Script,
    Tracked,
    given,
    held,
    origin_of,
    within,
)
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Items,
    Method,
    Name,
    Table,
    Thing,
    Unknown,
    Vague,
    Value,
    constant_of,
    earliest,
    fork_of,
    guessed,
    is_known,
    plain_or,
    truth,
)
from vramfit.trainers.python.keywords import extension_names

FAMILY: tuple[str, ...] = ("torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "bitsandbytes")
FAMILY += tuple(name + ending for name in extension_names() for ending in ("", "_zoo"))
CARD = Name("torch.<the card>")  # the device of a model that is on it
_GIVING_TEXT = ("", "os", "sys", "str", "input", "pathlib", "json", "yaml", "argparse")
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_PARTS = re.compile(r"(named_)?(parameters|modules|children|buffers)")
_SAME = re.compile(r"train|eval|for_training|for_inference|get_base_model|__enter__|__copy__|tie_weights")
_CHECKPOINTING = re.compile(r"(gradient|activation)_checkpointing_(en|dis)able")
_FOLLOWED = re.compile(
    rf"{_PARTS.pattern}|{_SAME.pattern}|{_CHECKPOINTING.pattern}|to|cuda|cpu|half|bfloat16|float|forward|requires_grad_"
    r"|resize_token_embeddings|(add|load)_adapter|(merge_and_)?unload|(fast_)?generate|get_(in|out)put_embeddings"
)
_HARMLESS = re.compile(
    r"(print|save|push|load_lora|num|zero_grad|(load_)?state_dict|(en|dis)able_(input|adapter)|set_adapter|no_sync"
    r"|add_model_tags|floating_point|get_(memory|nb|model_status|layer_status)|can_generate|__(len|contains|exit)__)\w*"
)
_FACTS = re.compile(
    r"device|dtype|shape|ndim|requires_grad|training|name_or_path|hf_device_map|(is|num|in|out|supports)_\w+"
    r"|embedding_dim|generation_config|peft_config|active_adapters?|__\w+__|\w+_(size|length|len|id)|warnings_issued"
)
# Of a weight or a module: they read it, or write numbers into the memory that it has.
_READING = re.compile(
    r"numel|nelement|element_size|size|dim|item|tolist|numpy|norm|mean|std|sum|max|min|abs|any|all|isnan|isinf|pow|keys"
    r"|cpu|detach|(copy|zero|fill|normal|uniform|mul|add|div|clamp)_|state_dict|data_ptr|__(r?(add|sub|mul|truediv)|len)__"
)
_LOOKING = re.compile(
    r"clip_grad_\w+|save\w*|load\w*|\w*(state_dict|unwrap_model|Callback|Streamer|scheduler?|status)\w*|\w+_|is_?\w+"
    r"|norm|equal|allclose|numel|mean|sum|info|debug|warning|log\w*|print|add_\w+|get_parameter_names|gather\w*"
)
_IDLE_SETTINGS = re.compile(
    r"\w*token(_id)?s?|id2label|label2id|problem_type|pretraining_tp|_?name_or_path|architectures|keys_to_ignore\w*"
    r"|trust_remote_code|cache_dir|revision|local_files_only|finetuning_task|(torch_)?dtype|tokenizer_\w+|return_dict"
    r"|max_length|do_sample|temperature|top_[kp]|use_cache|num_labels|_?attn_implementation|model_name|force_download"
)
_IDLE_ATTRIBUTES = re.compile(
    r"is_parallelizable|model_parallel|\w*tokenizer|name_or_path|warnings_issued|max_seq_length"
    r"|accepts_loss_kwargs|_?is_\w+|training|grad|_hf_peft_config_loaded"
)


@dataclass(eq=False, repr=False)
class Config(Tracked):
    """A model's."""

    kind: str = "model"

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name in ("text_config", "update", "get_text_config"):
            return Value(self) if name == "text_config" else Value(Method(Value(self), name))
        return self.fields.get(name) or Value(Unknown(origin="transformers.config"))

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        if not _IDLE_SETTINGS.fullmatch(name):
            self.doubt(py, name if name != REST else spot.text[:80], spot, "changes how the model is built")
        py.journal.store(self, name.removeprefix("_") if "attn" in name else name, value if name != REST else None)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "update":
            if not isinstance(entries := call.first("config_dict").data, dict):
                return None
            for key, value in entries.items():
                self.assign(py, str(key), value, call.spot)
        return Value(Config(fields=dict(self.fields), call=self.call)) if "copy" in name else Value(self)


@dataclass(eq=False, repr=False, kw_only=True)
class Model(Tracked):
    kind: str = MODEL
    script: Script
    sampling: Table = field(default_factory=lambda: Table({"": Value(Sampling())}))  # holds its generation_config

    def standing_for(self, objects: frozenset[Any]) -> "Part | None":
        """What a call that is not followed returns for it."""
        return Part(fields={MODEL: Value(self)}, is_whole=True) if objects == {self} else None

    @property
    def is_on_card(self) -> bool:
        return self.get("placed", False) is not False or bool(self.doubts())

    def weights(self) -> Weights:
        named = {key: guessed(each) for key, each in self.fields.items()}
        quantization = named.get("quantization_config", NONE).data
        named |= quantization.fields if isinstance(quantization, Thing) else {}
        bits = [quant for quant, key in (("nf4", "load_in_4bit"), ("int8", "load_in_8bit")) if plain_or(named.get(key))]
        dtype = self.fields.get("dtype") or self.fields.get("torch_dtype")
        assert self.call
        return Weights(
            self.call,
            plain_or(self.fields["model_name"]),
            plain_or(dtype, "float32") if dtype else None,
            next(iter(bits), self.get("usual_quant") if "load_in_4bit" not in named else None),
            can_offload=self.get("device_map") == "auto" and not bits,
            is_checkpoint="is_its_own" not in self.fields,
        )

    def place(self, py: Machine, spot: Spot) -> None:
        if self.get("placed") is not True:
            py.journal.store(self, "placed", Value(True, spot))
            alive = held(py)
            on_card = {each: each.weights() for each in (*models_on_card(alive), self)}
            py.events.append(Placed(self, spot, on_card, alive))

    def checkpoint(self, py: Machine, value: Value, keywords: Value | None = None) -> None:
        py.journal.store(self, "checkpointing", value)
        py.journal.store(self, "checkpointing_kwargs", keywords if keywords and keywords.data else None)

    def resize(self, py: Machine, call: Call, size: Value, *, is_added: bool) -> None:
        py.journal.store(self, "added_words" if is_added else "words", size._replace(spot=call.spot))
        py.journal.store(self, "words_multiple", call.named("", "pad_to_multiple_of").get("pad_to_multiple_of"))

    def adapt(self, py: Machine, adapters: Value, call: Call) -> Value:
        if self.get("adapters") is not None:
            self.doubt(py, call.name, call.spot, "adds a second set of adapters")
        py.journal.store(self, "adapters", adapters)
        return Value(self)

    def has(self, name: object) -> bool | None:
        """For hasattr."""
        if name == "peft_config" and is_known(self.get("adapters")):
            return self.get("adapters") is not None
        is_common = re.fullmatch(
            r"config|(gradient_checkpointing|enable_input|save_pretrained$|get_input)\w*", str(name)
        )
        return True if is_common else None

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name == "config":
            return self.fields["config"]
        if name == "generation_config":
            return self.sampling[""]
        if name == "device" and self.get("placed") is True:
            return Value(CARD)
        if _FOLLOWED.fullmatch(name) or _HARMLESS.fullmatch(name):
            return Value(Method(Value(self), name))
        if _FACTS.fullmatch(name):
            return Value(Unknown(origin=f"transformers.{name}"))
        return Value(Part(fields={MODEL: Value(self)}, is_whole=name in ("module", "_orig_mod"), name=name))

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        if name == "generation_config":
            py.journal.store(self.sampling, "", value or UNKNOWN)
        elif not _IDLE_ATTRIBUTES.fullmatch(name):
            self.doubt(py, name, spot)

    def shown(self, py: Machine, function: str, call: Call) -> None:
        if could_change(function):
            self.forget(py, Value(Unknown(), call.spot))

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("__call__", "forward"):
            return forward(py, self.script, self, call)
        if _CHECKPOINTING.fullmatch(name):
            keywords = next((each for each in call.values if each.data is not None), None)
            self.checkpoint(py, Value("enable" in name, call.spot), keywords)
        elif name == "resize_token_embeddings":
            size = call.first("new_num_tokens")
            counted = given(size, Vocabulary)
            self.resize(py, call, counted.fields["added"] if counted else size, is_added=bool(counted))
        elif name == "add_adapter":
            self.adapt(py, next((each for each in call.values if not isinstance(each.data, str)), UNKNOWN), call)
        elif name in ("merge_and_unload", "unload"):
            py.journal.store(self, "adapters", None)
            return Value(self)
        elif name in ("to", "cuda", "cpu", *_CASTS):
            return self._move(py, name, call)
        elif name == "__deepcopy__":
            copy = Model(fields=self.fields | {"placed": Value(False)}, call=call.spot, script=self.script)
            if self.is_on_card:
                copy.place(py, call.spot)
            return Value(copy)
        elif name.endswith("generate"):
            py.events.append(generated(self.script, self, self.sampling[""], call))
        elif name == "state_dict":
            return Value(State(model=self))
        elif not _HARMLESS.fullmatch(name):
            return Value(self) if _SAME.fullmatch(name) else Part(fields={MODEL: Value(self)}).method(py, name, call)
        return Value(Unknown(origin=f"transformers.{name}"))

    def _move(self, py: Machine, name: str, call: Call) -> Value:
        dtype = Value(_CASTS[name], call.spot) if name in _CASTS else next(filter(_is_dtype, call.values), None)
        dtype = call.keywords.get("dtype", dtype)
        places = [
            each for key, each in call.named("device", "dtype").items() if key == "device" and not _is_dtype(each)
        ]
        if dtype:
            py.journal.store(self, "dtype", dtype._replace(spot=call.spot, site=None))
            py.journal.store(self, "torch_dtype", None)
        if name == "cpu" or (places and places[0].data == "cpu"):
            py.journal.store(self, "placed", Value(False))
        elif name == "cuda" or places:
            self.place(py, call.spot)
        return Value(self)


@dataclass(eq=False, repr=False, kw_only=True)
class State(Vague, Foreign):
    """A state_dict, or any of its tensors. They are the weights themselves, so a copy stays where those are."""

    kind: str = "state"
    model: Model
    outlives_calls = False

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("items", "values"):
            member = Value(Items([UNKNOWN, Value(self)], "tuple")) if name == "items" else Value(self)
            return Value(Items([Value(Unknown(member, frozenset([member.data]), is_optional=True))], "iterator"))
        if name in ("__getitem__", "get", "detach", "contiguous", "copy"):
            return Value(self)
        if name in ("clone", "float", "__deepcopy__") and self.model.is_on_card:
            self.model.doubt(py, call.name, call.spot, "copies weights on the card, which is not counted")
            py.events.append(Lent(self.model, call.name, call.spot))
        return Value(Unknown(origin="torch.Tensor"))


def could_change(function: str) -> bool:
    """Whether a library's function that is not followed could change a model that it is given."""
    return function.partition(".")[0] in FAMILY and not _LOOKING.fullmatch(Name(function).last)


def _is_dtype(value: Value) -> bool:
    data = guessed(value).data
    return isinstance(data, Name) and bool(constant_of(data))


@dataclass(eq=False, repr=False, kw_only=True)
class Part(Vague, Foreign):
    """Any of a model's modules or weights. Freezing one only lowers the peak."""

    kind: str = "part"
    name: str = ""  # of the attribute that gave it
    is_whole: bool = False
    is_container = True

    @property
    def model(self) -> Model:
        model: Model = self.get(MODEL)
        return model

    def standing_for(self, objects: frozenset[Any]) -> "Part | None":
        models = {each.model if isinstance(each, Part) else each for each in objects}
        is_whole = all(each is self.model or getattr(each, "is_whole", False) for each in objects)
        return Part(fields=dict(self.fields), is_whole=is_whole) if models == {self.model} else None

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if self.is_whole or name == "config" or _FACTS.fullmatch(name):
            return self.model.attribute(py, name, spot)
        return Value(Part(fields=dict(self.fields), name=name))

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        if not (name == "requires_grad" and value and value.data is False):
            self.model.assign(py, name, value, spot)

    def forget(self, py: Machine, cause: Value) -> bool:
        return self.model.forget(py, cause)

    def shown(self, py: Machine, function: str, call: Call) -> None:
        self.model.shown(py, function, call)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if self.is_whole:
            return self.model.method(py, name, call)
        name, part = self.name if name == "__call__" else name, Value(Part(fields=dict(self.fields)))
        if _PARTS.fullmatch(name) or name == "__iter__":
            member = Value(Items([UNKNOWN, part], "tuple")) if name.startswith("named") else part
            return Value(Items([Value(Unknown(member, frozenset([member.data]), is_optional=True))], "iterator"))
        if re.fullmatch(r"__getitem__|get_(in|out)put_embeddings|get_submodule|get_decoder|train|eval", name):
            return part
        if name == "requires_grad_" and call.first("requires_grad").data is False:
            return part
        if _CHECKPOINTING.fullmatch(name) or name == "resize_token_embeddings" or name.endswith("generate"):
            return self.model.method(py, name, call)
        is_new_row = name == "__setitem__" and self.name in ("data", "weight")
        if is_new_row or _READING.fullmatch(name) or _HARMLESS.fullmatch(name):
            return Value(Unknown(origin="torch.Tensor"))
        if name == "register_forward_hook" and "embed" in call.spot.text:  # enable_input_require_grads, by hand
            return UNKNOWN
        self.model.doubt(py, call.name, call.spot)
        return part


def models_on_card(alive: frozenset[Any]) -> list[Model]:
    return sorted((each for each in alive if isinstance(each, Model) and each.is_on_card), key=lambda each: each.born)


def model_in(py: Machine, script: Script, value: Value, spot: Spot) -> Model:
    """The model that a library is given. One that is not followed gets a stand-in, which is in doubt."""
    data, place = value.data, value.site or value.spot or spot
    if isinstance(data, Model) or (isinstance(data, Part) and data.is_whole):
        return data if isinstance(data, Model) else data.model
    if fork := fork_of([value]):
        py.undecided = earliest(py.undecided, fork)
    models = within([guessed(value)], Model) or within([value], Model)
    model = models[0] if models else loaded(py, script, "AutoModelForCausalLM", {"model_name": UNKNOWN}, place)
    if not model.doubts():
        model.doubt(py, MODEL, place, "comes from code that is not followed")
    return model


def loaded(py: Machine, script: Script, loader: str, named: dict[str, Value], spot: Spot) -> Model:
    config = named.get("config", NONE)
    named = named | {"loader": Value(loader, spot), "config": Value(Config()) if config.data is None else config}
    named["model_name"] = named["model_name"]._replace(spot=named["model_name"].spot or spot)
    model = Model(fields=named, call=spot, script=script)
    py.may_raise()
    device = named.get("device_map") or named.get("device") or NONE
    is_quantized = any(truth(named.get(key, NONE)) is not False for key in ("quantization_config", "load_in_4bit"))
    if is_quantized if device.data is None else plain_or(device) not in ("cpu", "meta", -1, {"": "cpu"}):
        model.place(py, spot)
    return model


def is_a_name(value: Value) -> bool:
    """Whether a trainer's `model` is a checkpoint's name, known or not, and no model."""
    is_plain = origin_of(value).partition(".")[0] in _GIVING_TEXT
    is_called = origin_of(value).startswith(".") and value.spot and value.spot.text.endswith(")")
    return is_plain and not is_called and not within([value], Model) and not isinstance(value.data, Thing)


@dataclass(eq=False, repr=False)
class Wrapper(Foreign):
    """The part of the script's own torch.nn.Module that torch supplies. Its fields are the script's attributes."""

    kind: str = "module"
    owner: Value = NONE
    is_container = True

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        super().assign(py, name, value, spot)
        for model in within([value or NONE], Model):
            model.doubt(py, self.owner.data.kind, self.call or spot, "wraps the model in layers of its own")

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "__call__":
            return py.call(py.attribute(self.owner, "forward", call.spot), call)
        results = [each.method(py, name, call) for each in within(self.fields.values(), Model) if name != "forward"]
        return self.owner if name in ("to", "cuda", "train", "eval", *_CASTS) else next(iter(results), None) or UNKNOWN


@dataclass(eq=False, repr=False)
class Pipeline(Foreign):
    """Any other library's object that holds a model and runs it."""

    kind: str = "pipeline"
    is_container = True

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        return self.fields.get(name) or Value(Method(Value(self), name))

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("to", "cuda", "cpu", "half", "eval"):
            self.get(MODEL).method(py, name, call)
            return Value(self)
        py.events.append(piped(self.get(MODEL), self.fields, call))
        return Value(Unknown(origin="transformers.pipeline"))
