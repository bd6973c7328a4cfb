"""A script's command line, as argparse, HfArgumentParser and TrlParser would take it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from vramfit.documents.document import parse_document, read_document
from vramfit.documents.yaml_text import unquoted_value
from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Call, Circumstances
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Class,
    Name,
    Thing,
    Unknown,
    Value,
    is_list,
    plain_or,
    truth,
    wrapped,
)
from vramfit.trainers.common.key_lists import known_keys

_LISTS = ("lora_target_modules", "lora_modules_to_save", "lora_target_parameters", "reward_funcs")
_MODEL_CONFIG = {
    **dict.fromkeys(("model_name_or_path", "attn_implementation", "bnb_4bit_quant_storage", *_LISTS[:3])),
    **dict.fromkeys(("trust_remote_code", "use_peft", "use_dora", "use_rslora", "use_bnb_nested_quant"), False),
    **{"load_in_4bit": False, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4", "model_revision": "main"},
    **{"dtype": "float32", "torch_dtype": None, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
    "lora_task_type": "CAUSAL_LM",
}
MODEL_CONFIG = {name: Value(value) for name, value in _MODEL_CONFIG.items()}  # TRL's defaults

_ADAPTER_KEYS = {
    **{"r": "lora_r", "lora_dropout": "lora_dropout", "use_dora": "use_dora"},
    **{name: f"lora_{name}" for name in ("target_modules", "modules_to_save", "target_parameters")},
}
_QUANTIZATION_KEYS = {
    **{name: name for name in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_quant_storage")},
    **{"bnb_4bit_use_double_quant": "use_bnb_nested_quant", "bnb_4bit_compute_dtype": "dtype"},
}


def typed(word: Value) -> Value:
    """A number, a switch or JSON where the word spells one."""
    if not isinstance(text := word.data, str):
        return word
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return wrapped(json.loads(text), word.spot)._replace(site=word.site)
    if re.fullmatch(r"\d{1,9}(\.\d*)?[eE]-?\d{1,2}", text):
        return word._replace(data=float(text))
    is_text = text.lower() in ("", "no", "yes", "on", "off")
    return word if is_text else word._replace(data=None if text == "None" else unquoted_value(text))


def split_options(words: Sequence[Value]) -> dict[str, tuple[Value, list[Value]]]:
    """Each option's own word and those after it, by its name. What comes before any is under the empty name."""
    last: list[Value] = []
    found = {"": (NONE, last)}
    for word in words:
        option = re.fullmatch(r"(?s)--?([A-Za-z][\w.-]*)(=(.*))?", word.data) if isinstance(word.data, str) else None
        if option:
            found[option[1].replace("-", "_")] = (word, last := [])
            last += [after_equals(word, option[3])] if option[2] else []
        elif isinstance(word.data, Unknown) and (last or len(found) == 1):  # it could hold further options
            found[REST] = (word, [word])
        else:
            last.append(word)
    return found


def after_equals(word: Value, text: str) -> Value:
    spot = word.site
    if spot and "=" in spot.text:
        spot = Spot(spot.source, (spot.span[0] + spot.text.index("=") + 1, spot.span[1]))
    return Value(text, word.spot if word.spot != word.site else spot, spot)


def options_of(words: Sequence[Value]) -> dict[str, Value]:
    """Where nothing says what type each has."""
    found = {}
    for name, (word, values) in split_options(words).items():
        if name.startswith("no_") and not values and name != "no_cuda":
            found[name.removeprefix("no_")] = word._replace(data=False)
        elif name and (values[1:] or (values and name in _LISTS)):
            found[name] = _as_list(values)
        elif name:
            found[name] = typed(values[0]) if values else word._replace(data=True)
    return found


def _as_list(values: list[Value]) -> Value:
    first, last = values[0].site, values[-1].site
    spot = first and last and Spot(first.source, (first.span[0], last.span[1]))
    return Value(list(values), spot, spot)


def config_file(name: Value, circumstances: Circumstances) -> dict[str, Value]:
    """A YAML or JSON file's values, each with its line. If the file's text is unknown, `REST` is among them."""
    path = circumstances.find(name.data) if isinstance(name.data, str) else None
    if path is None:
        place = f"{name.spot.place}: " if name.spot else ""
        written = name.data if isinstance(name.data, str) else name.spot.text if name.spot else "the config"
        raise VramfitError(f"{place}cannot find {written[:200]}. Check it from the folder that it is launched in.")
    text = circumstances.last_text(path) if path in circumstances.texts else None
    if text is None and circumstances.is_unknown(path):
        raise VramfitError(
            f"The script makes {path} in a way that is not followed. Make it first, and check that file."
        )
    document = read_document(path) if text is None else parse_document(path, text)
    source, entries = Source(path, document.text), document.root.entries
    spots = {key: Spot(source, (node.start, node.end)) for key, (_, node) in entries.items()}
    values = {key: wrapped(value, spots.get(key, spots.get("<<"))) for key, value in document.values.items()}
    return values | ({REST: name._replace(data=Unknown())} if circumstances.is_unknown(path) else {})


def _argument(declared: Thing, given: tuple[Value, list[Value]] | None) -> Value:
    """One add_argument."""
    action, kind, fields = plain_or(declared.fields.get("action")), declared.get("type"), declared.fields
    if given is None:
        usual = {"store_true": False, "store_false": True}.get(str(action))
        return fields.get("default", Value(Unknown(), declared.call) if declared.get("required") else Value(usual))
    word, values = given
    if not values:
        is_negated = action is None and str(word.data).startswith("--no-")  # BooleanOptionalAction
        return word._replace(data=action != "store_false" and not is_negated)
    if kind is None or kind == Name("str"):
        converted = values
    elif kind == Name("bool"):  # any word but an empty one is true
        converted = [each._replace(data=bool(each.data)) if isinstance(each.data, str) else each for each in values]
    else:
        converted = list(map(typed, values))
    return _as_list(converted) if declared.get("nargs", "?") != "?" else converted[0]


def parse_args(parser: Thing, circumstances: Circumstances) -> Value:
    given, fields = split_options(circumstances.words), {}
    positions = iter(given[""][1])
    for declared in parser.fields.values():
        names = [each.data for each in declared.data.get("names") if isinstance(each.data, str)] or ["?"]
        spellings = [name.lstrip("-").replace("-", "_") for name in sorted(names, key=lambda name: name[:2] != "--")]
        found = next((given[each] for name in spellings for each in (name, f"no_{name}") if each in given), None)
        if not names[0].startswith("-"):
            found = next(((word, [word]) for word in positions), None)
        value = _argument(declared.data, found)
        is_open = (REST in given and not found) or (not found and not names[0].startswith("-") and value.data is None)
        name = plain_or(declared.data.fields.get("dest")) or spellings[0]
        if found or name not in fields:
            fields[str(name)] = Value(Unknown(value), value.spot) if is_open else value._replace(site=None)
    return Value(Thing("Namespace", fields))


def add_argument(parser: Thing, call: Call) -> None:
    declared = Thing("argument", {**call.keywords, "names": Value(call.arguments)}, call.spot)
    parser.fields[str(len(parser.fields))] = Value(declared)


def parse_dataclasses(parser: Thing, circumstances: Circumstances, file: Value | None) -> list[Value]:
    """One object for each of the parser's classes. The library's own config takes whatever the others do not."""
    given = {} if file else options_of(circumstances.words)
    if file := file or given.pop("config", None):
        given = config_file(file, circumstances) | given
    kinds = parser.get("dataclass_types")
    kinds = [each.data for each in kinds] if is_list(kinds) else [kinds]
    own = {name for each in kinds if isinstance(each, Class) for name in each.members}

    def filled(kind: object) -> Value:
        if not isinstance(kind, Class | Name):
            return UNKNOWN
        members = kind.members if isinstance(kind, Class) else {}
        name = (kind.base or kind.name).rpartition(".")[2] if isinstance(kind, Class) else kind.last
        if is_config(name):
            taken = {key: each for key, each in given.items() if key in members or key not in own | known_keys("trl")}
            return Value(Thing(name, members | taken, circumstances.command))
        defaults = (MODEL_CONFIG if name == "ModelConfig" else {}) | members
        if REST in given:
            defaults = {key: Value(Unknown(each), given[REST].spot) for key, each in defaults.items()}
        is_own = isinstance(kind, Class) and not kind.base
        taken = {
            key: each for key, each in given.items() if key in members or (key in known_keys("trl") and not is_own)
        }
        return Value(Thing(name, taken, circumstances.command, defaults))

    return list(map(filled, kinds))


def is_config(name: str) -> bool:
    """A trainer's."""
    return name.endswith("TrainingArguments") or bool(re.fullmatch(r"([A-Z]{3,4}|Reward|OnlineDPO)Config", name))


def set_default(parser: Thing, name: str, value: Value) -> None:
    for declared in parser.fields.values():
        spellings = (str(each.data).lstrip("-").replace("-", "_") for each in declared.data.get("names"))
        if name in (declared.data.get("dest"), *spellings):
            declared.data.fields["default"] = value


def from_model_config(config: Thing, *, adapters: bool) -> Value:
    """TRL's get_peft_config, or its get_quantization_config."""
    given = config.defaults | config.fields
    names = _ADAPTER_KEYS if adapters else _QUANTIZATION_KEYS
    fields = {own: given[key] for own, key in names.items()}
    made = Value(Thing("LoraConfig" if adapters else "BitsAndBytesConfig", fields))
    switches = [given[key] for key in (["use_peft"] if adapters else ["load_in_4bit", "load_in_8bit"])]
    if any(truth(each) is None for each in switches):
        return Value(Unknown(made), switches[0].spot)
    return made if any(map(truth, switches)) else NONE
