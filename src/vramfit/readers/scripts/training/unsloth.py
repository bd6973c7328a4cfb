"""Unsloth's loaders and helpers."""

import re

from vramfit.readers.scripts.python.machine import Call, Machine
from vramfit.readers.scripts.training.data import Tokenizer, rows_of
from vramfit.readers.scripts.training.models import loaded, model_in
from vramfit.readers.scripts.training.script import MODEL, Script
from vramfit.readers.scripts.training.settings import Settings
from vramfit.readers.scripts.values import NONE, Items, Unknown, Value

_LOADERS = re.compile(r"Fast\w*Model")
_PASSING_ON = ("train_on_responses_only", "get_chat_template", "for_training", "for_inference")
_OF_ROWS = re.compile(r"standardize_\w+|to_sharegpt|apply_chat_template")


def of_unsloth(py: Machine, script: Script, dotted: str, call: Call) -> Value | None:
    *_, owner, last = ["", *dotted.split(".")]
    if _LOADERS.fullmatch(owner) and last == "from_pretrained":
        named = call.named("model_name", "max_seq_length", "dtype", "load_in_4bit")
        named = {"model_name": Value(Unknown(), call.spot), "usual_quant": Value("nf4")} | named
        model = loaded(py, script, owner, named, call.spot)
        model.place(py, call.spot)
        return Value(Items([Value(model), Value(Tokenizer(script=script))], "tuple"))
    if _LOADERS.fullmatch(owner) and last == "get_peft_model":
        named = call.named(MODEL, "r", "target_modules")
        model = model_in(py, script, named.pop(MODEL, NONE), call.spot)
        return model.adapt(py, Value(Settings("LoraConfig", named, call.spot), call.spot), call)
    if not dotted.startswith("unsloth"):
        return None
    first = next(iter(call.values), NONE)
    if last in _PASSING_ON:
        return call.keywords.get("tokenizer", first) if last == "get_chat_template" else first
    if last == "unsloth_train":
        return py.call(py.attribute(first, "train", call.spot), call._replace(arguments=call.arguments[1:]))
    return Value(rows_of(py, first, call.spot)) if _OF_ROWS.fullmatch(last) else None
