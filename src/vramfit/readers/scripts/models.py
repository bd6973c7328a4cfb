"""The calls that load a model or change it. A model is a Thing that keeps what was done to it."""

import re

from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Call
from vramfit.readers.scripts.state import Journal
from vramfit.readers.scripts.values import (
    NONE,
    UNKNOWN,
    Name,
    Thing,
    Unknown,
    Value,
    guessed,
    is_known,
    is_list,
    plain_or,
    truth,
)
from vramfit.trainers.python.keywords import LOADER, LORA, PYTHON, Keywords, extensions

MODEL, TOKENIZER, WEIGHT = "model", "tokenizer", "weight"
DOUBT = "doubt "  # begins the key of a field that holds something unknown done to the object
_LOADERS = re.compile(r"Auto(Liger\w+|Model\w*)|\w+(For[A-Z]\w+|LMHeadModel)")
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_WEIGHTS = ("parameters", "named_parameters", "modules", "named_modules")
_SAME_MODEL = ("train", "eval", "cuda", "to", "for_training", "for_inference", "get_base_model")
_HARMLESS = re.compile(
    r"(get|print|save|push|load_lora|named|num|is|zero_grad|tie|state_dict|(fast_)?generate|enable_input|enable_adapter"
    r"|disable_adapter|add_model_tags|set_train|children|buffers|floating).*"
)


def extension_for(loader: str) -> Keywords | None:
    """The library that has a loader of this name, unless that is transformers."""
    return next((each for each in extensions() if re.fullmatch(each.loaders, loader)), None)


class Models:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def doubt(self, thing: Thing, call: Call) -> None:
        self.journal.store(thing, DOUBT + call.name, Value(call.name, call.spot))

    def load(self, dotted: str, call: Call) -> Value | None:
        """`dotted` ends in from_pretrained."""
        loader = dotted.rpartition(".")[0].rpartition(".")[2]
        if loader.endswith(("Tokenizer", "TokenizerFast", "Processor")):
            return Value(Thing(TOKENIZER, {**call.keywords, "class": Value(loader)}))
        if loader.endswith("Config"):
            return Value(Thing("config", dict(call.keywords)))
        if loader.startswith("PeftModel") and (given := call.given(MODEL)):
            saved = Value(Unknown(), call.spot, call.spot)
            adapters = Thing(
                "LoraConfig", {"r": saved, "target_modules": Value(Unknown(Value("all-linear")), call.spot)}
            )
            self.journal.store(given[0], "adapters", Value(adapters, call.spot))
            return Value(given[0])
        extension = extension_for(loader)
        if not (extension or _LOADERS.fullmatch(loader)):
            return None
        named = call.named(*(extension or PYTHON).positional[LOADER])
        named.setdefault("model_name", named.pop("pretrained_model_name_or_path", Value(Unknown(), call.spot)))
        named |= {"loader": Value(loader, call.spot), "config": named.get("config", Value(Thing("config")))}
        model = Value(Thing(MODEL, named, call.spot))
        return Value([model, Value(Thing(TOKENIZER, {"class": Value("")}))]) if extension else model

    def function(self, dotted: str, call: Call) -> Value | None:
        """None for a function that is not known to change a model."""
        owner, _, name = dotted.rpartition(".")
        if not (given := call.given(MODEL)):
            return None
        model = given[0]
        if name == "get_peft_model" and (extension := extension_for(owner.rpartition(".")[2])):
            adapters = Thing("LoraConfig", call.named(*extension.positional[LORA]), call.spot)
            self.journal.store(model, "adapters", Value(adapters, call.spot))
        elif name == "get_peft_model":
            self.journal.store(model, "adapters", call.named("model", "peft_config").get("peft_config", UNKNOWN))
        elif name in ("prepare_model_for_kbit_training", "prepare_model_for_int8_training"):
            named = call.named("model", "use_gradient_checkpointing", "gradient_checkpointing_kwargs")
            self.journal.store(model, "prepared", Value(True, call.spot))
            if truth(enables := named.get("use_gradient_checkpointing", Value(True, call.spot))) is not False:
                self._checkpoint(model, enables, named.get("gradient_checkpointing_kwargs"))
        elif name in ("setup_chat_format", "clone_chat_template"):
            self._resize(model, call, Value(2 if name == "setup_chat_format" else Unknown()), is_added=True)
            return Value([Value(model), *map(Value, call.given(TOKENIZER))])
        elif name not in ("for_training", "for_inference"):
            return None
        return Value(model)

    def _checkpoint(self, model: Thing, value: Value, keywords: Value | None = None) -> None:
        self.journal.store(model, "checkpointing", value)
        self.journal.store(model, "checkpointing_kwargs", keywords if keywords and keywords.data else None)

    def _resize(self, model: Thing, call: Call, size: Value, is_added: bool = False) -> None:
        self.journal.store(model, "added_words" if is_added else "words", size._replace(spot=call.spot))
        self.journal.store(model, "words_multiple", call.named("", "pad_to_multiple_of").get("pad_to_multiple_of"))

    def method(self, model: Thing, name: str, call: Call) -> Value:
        if re.fullmatch("(gradient|activation)_checkpointing_(en|dis)able", name):
            given = next((each for each in (*call.arguments, *call.keywords.values()) if each.data is not None), None)
            self._checkpoint(model, Value("enable" in name, call.spot), given)
        elif name == "resize_token_embeddings":
            size = call.first("new_num_tokens")
            counted = size.data if isinstance(size.data, Thing) and size.data.kind == "length" else None
            self._resize(model, call, counted.fields["added"] if counted else size, bool(counted))
        elif name == "add_adapter":
            self.journal.store(model, "adapters", call.first("adapter_config"))
        elif dtype := self._dtype_in(call) if name == "to" else _CASTS.get(name):
            self.journal.store(model, "dtype", Value(dtype, call.spot))
            return Value(model)
        elif name in _WEIGHTS:
            return Value(Thing("weights", {MODEL: Value(model), "named": Value(name.startswith("named"))}))
        elif name in _SAME_MODEL:
            return Value(model)
        elif not _HARMLESS.fullmatch(name):
            self.doubt(model, call)
            return Value(Unknown(Value(model)))
        return UNKNOWN

    @staticmethod
    def _dtype_in(call: Call) -> str | None:
        names = (each for each in (*call.arguments, *call.keywords.values()) if isinstance(each.data, Name))
        return next(filter(None, map(plain_or, names)), None)

    def add_words(self, tokenizer: Thing, call: Call) -> None:
        """add_tokens and add_special_tokens. A word that it has already is counted all the same."""
        words = next(iter((*call.arguments, *call.keywords.values())), NONE).data
        groups = [each.data for each in words.values()] if isinstance(words, dict) else [words]
        before = tokenizer.get("added", 0)
        is_counted = all(map(is_known, groups)) and is_known(before)
        added = before + sum(len(each) if is_list(each) else 1 for each in groups) if is_counted else Unknown()
        self.journal.store(tokenizer, "added", Value(added, call.spot))


def adapters_of(value: Value | None) -> Thing | None:
    """Raises for adapters that are not LoRA."""
    adapters = guessed(value).data if value else None
    if isinstance(adapters, Thing) and adapters.kind != "LoraConfig" and adapters.call:
        raise VramfitError(f"{adapters.call.place}: vramfit models only LoRA adapters, and this is {adapters.kind}.")
    return adapters if isinstance(adapters, Thing) else None
