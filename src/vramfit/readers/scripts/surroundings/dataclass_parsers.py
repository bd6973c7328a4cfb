"""HfArgumentParser and TrlParser: argparse, with an option for each field of some dataclasses."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vramfit.readers.scripts.python import containers
from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.python.objects import Field, default_of, inherits_fields, library_part, record_fields
from vramfit.readers.scripts.python.operators import computed
from vramfit.readers.scripts.python.standard import entries_in, iterated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.disk import file_of, name_in, parts_of
from vramfit.readers.scripts.surroundings.formats import Format, loaded
from vramfit.readers.scripts.surroundings.parsers import Parser, as_switch, in_doubt, made_parser, split_options, typed
from vramfit.readers.scripts.surroundings.project import Project
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Class,
    Items,
    Name,
    Table,
    Thing,
    Unknown,
    Value,
    any_number_of,
    is_list,
    one_of,
    plain_or,
    truth,
)
from vramfit.trainers.common.key_lists import key_files, known_keys
from vramfit.trainers.python.keywords import extension_names

SWITCH, UNREAD = "transformers.hf_argparser.string_to_bool", "<a type that is not followed>"
_TYPES = {"int": "int", "float": "float", "str": "str", "bool": SWITCH, "Path": "pathlib.Path"}
_OF_THE_DATA = {
    "ScriptArguments": re.compile(r"dataset_\w+|ignore_bias_buffers|gradient_checkpointing_use_reentrant|sanity_check"),
    "DatasetMixtureConfig": re.compile("datasets|streaming|test_split_size"),
}
_LIBRARIES = ("transformers", "trl", *extension_names())
_PARSE_OPTIONS = ("args", "return_remaining_strings", "look_for_args_file", "args_filename", "args_file_flag")


def type_keywords(annotation: ast.expr) -> dict[str, Value]:
    """The `type` and `nargs` with which a word is read as a value of this annotation."""
    text = re.sub(r"\w+\.|[' ]", "", ast.unparse(annotation))
    text = re.sub(r"^Optional\[(.*)\]$|^Union\[(.*),None\]$|^(.*)\|None$|^None\|(.*)$", r"\1\2\3\4", text)
    listed = re.fullmatch(r"[Ll]ist\[(.*)\]", text)
    name = listed[1] if listed else text
    if literal := re.fullmatch(r"Literal\[(.*)\]", name):
        name = "int" if re.fullmatch(r"[\d,]+", literal[1]) and "'" not in ast.unparse(annotation) else "str"
        name = "" if name == "str" and re.search(r"\b(\d+|True|False)\b", literal[1]) else name
    return {"type": Value(Name(_TYPES.get(name, UNREAD)))} | ({"nargs": Value("+")} if listed else {})


def own_fields(kind: Class) -> Iterator[tuple[str, ast.expr, Value | None]]:
    """Those that its constructor takes, each with its annotation, and its default or its Field."""
    annotations = {name: each for parent in kind.ancestors[::-1] for name, each in parent.annotations.items()}
    for name, declared in record_fields(kind).items():
        if not (declared and isinstance(declared.data, Field) and declared.data.get("init") is False):
            yield name, annotations[name], declared


def _library_class(kind: object) -> Name | None:
    name = next(iter(kind.imported), None) if isinstance(kind, Class) else kind
    return name if isinstance(name, Name) and name.dotted.startswith(_LIBRARIES) else None


def _is_read(kind: object) -> bool:
    return bool(_library_class(kind)) or (isinstance(kind, Class) and not inherits_fields(kind))


def library_fields(kind: object) -> Callable[[str], object]:
    """Says whether the library's part of a dataclass has a field, in any release."""
    last = name.last if (name := _library_class(kind)) else ""
    if last in _OF_THE_DATA:
        return lambda key: key in known_keys("trl") and _OF_THE_DATA[last].fullmatch(key)
    if last == "ModelConfig":
        others = (*_OF_THE_DATA.values(), re.compile("config"))
        return lambda key: key in known_keys("trl") and not any(each.fullmatch(key) for each in others)
    own = f"trl_{last.removesuffix('Config').lower()}"
    if last == "TrainingArguments" or own in key_files():
        added = known_keys(own) | {"trust_remote_code"} if own in key_files() else frozenset()
        return lambda key: key in known_keys("training_arguments") or key in added
    return lambda key: last and key not in known_keys("trl")


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


@dataclass(eq=False, repr=False, kw_only=True)
class DataclassParser(Parser):
    kinds: Sequence[Value] = ()

    def declare_fields(self, py: Machine, kind: Class, spot: Spot) -> None:
        """As HfArgumentParser._parse_dataclass_field."""
        for name, annotation, declared in own_fields(kind):
            field = declared.data if declared and isinstance(declared.data, Field) else Field("Field")
            metadata = field.get("metadata")
            extra = {key: each for key, each in metadata.items() if key != REST} if isinstance(metadata, dict) else {}
            aliases = plain_or(extra.pop("aliases", None) or field.fields.get("aliases"), [])
            keywords, default = extra | type_keywords(annotation), default_of(py, declared, spot)
            at = Spot((kind.call or spot).source, annotation) if name in kind.annotations else spot
            if keywords["type"].data == Name(SWITCH) and "nargs" not in keywords:
                is_plain = ast.unparse(annotation) == "bool"
                if is_plain or (default and default.data is not None):
                    keywords |= {"nargs": Value("?"), "const": Value(True)}
                default = default or Value(False if is_plain else None)
            keywords |= {"default": default} if default else {"required": Value(True)}
            self.declare(py, [*_spellings(name), *([aliases] if isinstance(aliases, str) else aliases)], keywords, at)
            if default and default.data is True:
                self.declare(py, _spellings(f"no_{name}"), {"action": Value("store_false"), "dest": Value(name)}, at)

    def _taker(self, key: str) -> Value | None:
        own = (each for each in self.kinds if isinstance(each.data, Class) and key in record_fields(each.data))
        return next(own, None) or next((each for each in self.kinds if library_fields(each.data)(key)), None)

    def parse(
        self, py: Machine, words: Sequence[Value], spot: Spot, earlier: dict[str, Value] | None = None
    ) -> tuple[dict[str, Value], list[Value]]:
        """A library's field is declared only where a word names it, so that the library keeps its defaults."""
        declared = {name for each in self.arguments() for name in each.names}
        for word in words:
            for name in split_options([word]).keys() - {"", REST} if str(word.data).startswith("--") else ():
                key = name if name == "no_cuda" else name.removeprefix("no_")
                if f"--{name}" not in declared and any(library_fields(each.data)(key) for each in self.kinds):
                    keywords = {"action": "by_spelling", "nargs": "*", "dest": key, "default": "==SUPPRESS=="}
                    self.declare(py, _spellings(name), {k: Value(each) for k, each in keywords.items()}, spot)
        if not all(_is_read(each.data) for each in self.kinds):
            self.project.take(words)
        return super().parse(py, words, spot, earlier)

    def _filled(self, py: Machine, values: dict[str, Value], spot: Spot) -> list[Value]:
        """One object for each class. What they take is removed from `values`."""
        made, takers = [], {key: self._taker(key) for key in values if isinstance(key, str) and key != REST}
        for kind in self.kinds:
            given = {key: values.pop(key) for key, taker in takers.items() if taker is kind}
            given |= {REST: values[REST]} if REST in values else {}
            made.append(py.call(kind, Call([], given, spot)) if _is_read(kind.data) else one_of([kind], spot))
            if isinstance(part := library_part(made[-1].data), Thing):
                part.call = self.project.disk.circumstances.command  # where one more setting would go
        return made

    def _from_dict(self, py: Machine, given: Value, call: Call) -> Value:
        values = entries_in(py, given, call.spot)
        made = self._filled(py, values, call.spot)
        is_strict = not truth(call.named("", "allow_extra_keys").get("allow_extra_keys", NONE))
        for key, value in values.items() if is_strict and all(_is_read(each.data) for each in self.kinds) else ():
            if key != REST:
                py.gaps.setdefault(f"the key {key}, which no dataclass takes,", value.spot or call.spot)
        return Value(Items(made, "tuple"))

    def _file(self, py: Machine, name: Value, form: Format, spot: Spot) -> Value:
        return loaded(py, self.project.disk.read(py, name), form, spot)

    def _from_words(self, py: Machine, words: list[Value], named: dict[str, Value], spot: Spot) -> Value:
        values, left = self.parse(py, self._with_files(py, words, named, spot), spot)
        made = self._filled(py, values, spot)
        added = {each.dest for each in self.arguments() if each.names and not self._taker(each.dest)}
        made += [Value(Thing("Namespace", values))] if added & {*values} else []
        if truth(named.get("return_remaining_strings", NONE)):
            made += [Value(Items(left)) for _ in range(1 + bool(truth(named.get("separate_remaining_strings", NONE))))]
        return Value(Items(made, "tuple"))

    def _with_files(self, py: Machine, words: list[Value], named: dict[str, Value], spot: Spot) -> list[Value]:
        """The words of train.args, beside train.py, come first."""
        disk, flag = self.project.disk, named.get("args_file_flag", NONE).data
        usual = Value(re.sub(r"\.\w+$", ".args", str(py.main.get("__file__"))))
        names = [named["args_filename"]] if truth(named.get("args_filename", NONE)) is not False else []
        if not names and truth(named.get("look_for_args_file", Value(True))):
            names += [usual] if (path := disk.locate(usual)) and disk.is_file(path) else []
        while flag and (given := self._take_option(words, flag)):
            names.append(given)
        texts = (disk.read(py, each) for each in names)
        parts = (parts_of(each, r"\S+") if file_of(each) else [any_number_of([each], spot)] for each in texts)
        return [*(word for each in parts for word in each), *words]

    def _take_option(self, words: list[Value], option: object) -> Value | None:
        at = next((at for at, each in enumerate(words[:-1]) if each.data == option), None)
        if at is None:
            return None
        self.project.take(taken := words[at : at + 2])
        del words[at : at + 2]
        return taken[1]

    def _defaults_from(self, py: Machine, config: dict[str, Value], spot: Spot) -> None:
        """As TrlParser.set_defaults_with_config. A text is converted as a word would be."""
        own = {each.dest for each in self.arguments()}
        for key, value in config.items():
            if key == REST or key in own or self._taker(str(key)):
                self.set_defaults(py, {key: value if key in own else typed(value)}, spot)
            elif all(_is_read(each.data) for each in self.kinds):
                py.gaps.setdefault(f"the key {key}, which no dataclass takes,", value.spot or spot)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        spot = call.spot
        if name == "parse_dict":
            return self._from_dict(py, call.first("args"), call)
        if name in ("parse_json_file", "parse_yaml_file"):
            form: Format = "json" if "json" in name else "yaml"
            return self._from_dict(py, self._file(py, call.first(f"{form}_file"), form, spot), call)
        if name == "set_defaults_with_config":
            self._defaults_from(py, call.keywords, spot)
            return Value(Items([any_number_of([])]))
        if name in ("parse_args_into_dataclasses", "parse_args_and_config"):
            named = call.named(*_PARSE_OPTIONS[: 2 if name.endswith("config") else None])
            words = list(self.words_in(py, named.get("args", NONE), spot))
            if name.endswith("config") and (file := self._take_option(words, "--config")):
                config = entries_in(py, self._file(py, file, "yaml", spot), spot)
                variables = entries_in(py, config.pop("env", Value(Table())), spot)
                texts = {
                    key: computed(py, str, [each], spot) if key != REST else each for key, each in variables.items()
                }
                containers.update(py, self.project.environ.variables, texts, spot)
                self._defaults_from(py, config, spot)
            return self._from_words(py, words, named, spot)
        found = super().method(py, name, call)
        if found and name.startswith("parse_") and any(_library_class(each.data) for each in self.kinds):
            namespace = found.data[0].data if isinstance(found.data, Items) else found.data
            py.journal.store(namespace, REST, in_doubt(None, Value(Unknown(), spot)))  # the library's defaults
        return found


class DataclassParsers(Library):
    def __init__(self, project: Project) -> None:
        self._project = project

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        last, word = Name(dotted).last, call.first("")
        if dotted == SWITCH:
            return as_switch(word)
        if dotted == UNREAD:
            return one_of([word], word.spot, guess=word if name_in(word) else None)
        if call.receiver or not dotted.startswith(_LIBRARIES):
            return None
        if last == "HfArg":
            return Value(Field("Field", dict(call.keywords), call.spot))
        if last not in ("HfArgumentParser", "TrlParser"):
            return None
        given = call.first("dataclass_types")
        kinds = iterated(py, given, call.spot) if isinstance(given.data, Items) else [given] * (given.data is not None)
        if not is_list(kinds):
            return None
        made = made_parser(py, DataclassParser, self._project, call)
        made.data.kinds, made.data.fields["dataclass_types"] = kinds, Value(Items(kinds))
        for kind in kinds:
            if isinstance(kind.data, Class):
                made.data.declare_fields(py, kind.data, call.spot)
        return made
