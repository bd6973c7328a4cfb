"""The loaders and helpers of a library that has its own."""

import re

from vramfit.readers.scripts.python.machine import Call, Machine
from vramfit.readers.scripts.training.data import Tokenizer, rows_of
from vramfit.readers.scripts.training.models import loaded, model_in
from vramfit.readers.scripts.training.script import MODEL, Script, with_doubts
from vramfit.readers.scripts.training.settings import Settings
from vramfit.readers.scripts.values import NONE, Items, Unknown, Value
from vramfit.trainers.python.keywords import LOADER, LORA, extension_for, extensions


def of_extension(py: Machine, script: Script, dotted: str, call: Call) -> Value | None:
    *_, owner, last = ["", *dotted.split(".")]
    extension = extension_for(owner)
    if extension and last == "from_pretrained":
        named = with_doubts(LOADER, call.named(*extension.positional[LOADER]), call.spot, [extension])
        named = {"model_name": Value(Unknown(), call.spot), "usual_quant": Value("nf4")} | named
        model = loaded(py, script, owner, named, call.spot)
        model.place(py, call.spot)
        return Value(Items([Value(model), Value(Tokenizer(script=script))], "tuple"))
    if extension and last == "get_peft_model":
        named = call.named(*extension.positional[LORA])
        model = model_in(py, script, named.pop(MODEL, NONE), call.spot)
        named = with_doubts(LORA, named, call.spot, [extension])
        return model.adapt(py, Value(Settings("LoraConfig", named, call.spot), call.spot), call)
    if not (extension := next((each for each in extensions() if dotted.startswith(each.name)), None)):
        return None
    first = next(iter(call.values), NONE)
    if last in extension.passing_on:
        script.changes_tokenizer |= last == "get_chat_template"
        return call.keywords.get("tokenizer", first) if last == "get_chat_template" else first
    if last == extension.train_function:
        return py.call(py.attribute(first, "train", call.spot), call._replace(arguments=call.arguments[1:]))
    return Value(rows_of(py, first, call.spot)) if re.fullmatch(extension.row_functions, last) else None
