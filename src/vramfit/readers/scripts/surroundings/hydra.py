"""Hydra: a config composed from a defaults list and the command line, by the rules of Hydra 1.1 to 1.3."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.standard import iterated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.disk import name_in, whole
from vramfit.readers.scripts.surroundings.formats import loaded
from vramfit.readers.scripts.surroundings.mappings import MISSING, Config, config_of, nested, with_exponents
from vramfit.readers.scripts.surroundings.parsers import after_equals
from vramfit.readers.scripts.surroundings.project import Project
from vramfit.readers.scripts.values import (
    NONE,
    Items,
    Name,
    Partial,
    Table,
    Unknown,
    Value,
    one_of,
    plain_or,
    truth,
)

_MOST_NESTING = 12  # of defaults lists
_HEADER = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package\s+([\w.]+)")
_DEFAULT = re.compile(r"((?:optional |override )*)([\w/.-]+)(?:@([\w.]+))?")
_OVERRIDE = re.compile(r"(?s)(\+{0,2}|~)(\w[\w/.@-]*)(?:=(.*))?")
_FLAGS = {"--config-name": "config_name", "-cn": "config_name", "--config-path": "config_path", "-cp": "config_path"}
_CONSTANTS = {"true": True, "false": False, "null": None}


class _NotFollowed(Exception):
    pass


def override_value(word: Value) -> Value:
    """By the grammar of overrides, which is not YAML. A sweep, a function or a dict is unknown."""
    text = word.data.strip()
    if text.lower() in _CONSTANTS:
        return word._replace(data=_CONSTANTS[text.lower()])
    if re.fullmatch(r"[-+]?(0|[1-9](_?\d){0,30})", text):
        return word._replace(data=int(text))
    if re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text):
        return word._replace(data=float(text))
    if quoted := re.fullmatch(r"""'([^'\\]*)'|"([^"\\]*)\"""", text):
        return word._replace(data=quoted[1] or quoted[2] or "")
    if listed := re.fullmatch(r"\[([^\[\]]*)\]", text):
        members = listed[1].split(",") if listed[1].strip() else []
        return word._replace(data=Items(override_value(word._replace(data=each)) for each in members))
    return word._replace(data=text if re.fullmatch(r"([\w/:.+*@%?| -]|\$\{[\w.]+\})*", text) else Unknown())


def _package(outer: str, inner: str) -> str:
    names = [each for each in f"{outer}.{inner}".split(".") if each not in ("", "_here_")]
    if "_group_" in names or "_name_" in names:
        raise _NotFollowed
    return ".".join(names).rpartition("_global_")[2].lstrip(".")


@dataclass(eq=False, repr=False)
class Store(Foreign):
    """The ConfigStore. Each field is a config, under its group and name."""

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        named = call.named("name", "node", "group")
        key, group = named.get("name", NONE).data, named.get("group", NONE).data or ""
        if name != "store" or not (isinstance(key, str) and isinstance(group, str)) or "package" in named:
            return None
        py.journal.store(self, posixpath.join(group, key), named.get("node"))
        return NONE


class _Composition:
    def __init__(self, py: Machine, project: Project, store: Store, folder: Path, spot: Spot) -> None:
        self._py, self._project, self._store, self._folder, self._spot = py, project, store, folder, spot
        self._choices: dict[str, Value] = {}  # by the key that overrides a group
        self._used: set[str] = set()

    def _is_group(self, name: str) -> bool:
        return os.path.isdir(self._folder / name) or any(each.startswith(f"{name}/") for each in self._store.fields)

    def _has(self, path: str) -> bool:
        path = path.removesuffix(".yaml")
        return path in self._store.fields or self._project.disk.is_file(self._folder / f"{path}.yaml")

    def _load(self, path: str, is_optional: bool) -> tuple[Table, str | None]:
        """Its own settings, and the package of its header."""
        py, disk, path = self._py, self._project.disk, path.removesuffix(".yaml")
        file, stored, header = self._folder / f"{path}.yaml", self._store.fields.get(path), None
        made = Config(project=self._project)
        if stored:
            made.merge(py, stored, self._spot)
        if disk.is_file(file) or not (stored or is_optional):
            text = disk.read(py, Value(str(file)))
            given = with_exponents(loaded(py, text, "yaml", self._spot))
            if not isinstance(given.data, Table | None):
                raise _NotFollowed
            header = _HEADER.match(text.data)
            made.merge(py, given if given.data else Value(Table()), self._spot)
        return Table(made.entries), header[1] if header else None

    def _parts(
        self, path: str, package: str, added: list[Value], depth: int, is_placed: bool, is_optional: bool = False
    ) -> list[Value]:
        """What a config and its defaults contribute, last first. Hydra walks so, that a later override wins."""
        self._py.spend(20, self._spot.at)
        own, header = self._load(path, is_optional)
        package = package if header is None or is_placed else _package("", header)
        defaults = own.pop("defaults", Value(Items())).data
        if depth > _MOST_NESTING or not isinstance(defaults, Items):
            raise _NotFollowed
        itself = [] if any(each.data == "_self_" for each in defaults) else [Value("_self_")]
        parts = []
        for each in reversed([*defaults, *itself, *added]):
            if each.data == "_self_":
                parts += [nested(package, Value(own))] if self._has(path) else []
            else:
                parts += self._default(each, posixpath.dirname(path), package, depth + 1)
        return parts

    def _default(self, entry: Value, outer_group: str, outer_package: str, depth: int) -> list[Value]:
        pairs = list(entry.data.entries.items()) if isinstance(entry.data, Config) else [(entry.data, None)]
        found = _DEFAULT.fullmatch(pairs[0][0]) if len(pairs) == 1 and isinstance(pairs[0][0], str) else None
        if found is None:
            raise _NotFollowed
        (keywords, name, placed), option = found.groups(), pairs[0][1]
        path = posixpath.join(outer_group, name).lstrip("/")
        if path.split("/")[0] == "hydra":
            return []
        usual = (name if option else posixpath.dirname(name)).replace("/", ".")
        package = _package(outer_package, placed or usual)
        if option is None:
            return self._parts(path, package, [], depth, bool(placed))
        key = path if package == path.replace("/", ".") else f"{path}@{package or '_global_'}"
        if "override" in keywords:
            self._choices.setdefault(key, option)
            return []
        self._used.add(key)
        chosen = plain_or(self._choices.get(key, option), MISSING)
        if chosen == MISSING:
            self._project.required[f"{key}=..."] = None
        names = [] if chosen is None else chosen[::-1] if isinstance(chosen, list) else [chosen]
        if not all(isinstance(each, str) and re.fullmatch(r"[\w./-]+", each) for each in names):
            raise _NotFollowed
        rest = (depth, bool(placed), "optional" in keywords)
        return [part for each in names for part in self._parts(f"{path}/{each}", package, [], *rest)]

    def composed(self, name: Value, words: list[Value]) -> Value:
        py, spot, added, changes = self._py, self._spot, [], []
        for word in words:
            if not (found := _OVERRIDE.fullmatch(word.data) if isinstance(word.data, str) else None):
                raise _NotFollowed
            mark, key, text = found.groups()
            value = None if text is None or mark == "~" else override_value(after_equals(word, text))
            if re.match(r"hydra[./]", key):
                continue
            if not self._is_group(key.partition("@")[0]):
                changes.append((key, value))
            elif mark == "+":
                added.append(config_of(py, self._project, Value(Table({key: value or NONE})), spot))
            elif self._choices.get(key) is not NONE:  # a deletion stands
                self._choices[key] = value or NONE
        if not isinstance(name.data, str | None) or (name.data is None and added):
            raise _NotFollowed
        primary = "" if name.data is None else name.data
        parts = self._parts(
            primary, _package("", posixpath.dirname(primary).replace("/", ".")), added, 0, False, not primary
        )
        if self._choices.keys() - self._used:
            raise _NotFollowed
        made = Config(project=self._project)
        for part in reversed(parts):
            made.merge(py, part, spot)
        if made.selected(py, "hydra.sweeper.params", spot) or made.selected(py, "hydra.searchpath", spot):
            raise _NotFollowed
        for key, value in (*changes, ("hydra", None)):
            made.set_key(py, key, value, spot)
        return Value(made)


class Hydra(Library):
    def __init__(self, project: Project) -> None:
        self._project, self._store, self._state = project, Store("ConfigStore"), Table()

    def _compose(self, py: Machine, folder: Value, name: Value, words: list[Value], spot: Spot) -> Value:
        self._project.take(words)
        try:
            if (path := name_in(folder)) is None:
                raise _NotFollowed
            return _Composition(py, self._project, self._store, whole(path), spot).composed(name, words)
        except _NotFollowed:
            return one_of([folder, name, *words], spot)

    def _run(self, py: Machine, function: Value, named: dict[str, Value], spot: Spot) -> Value:
        words, given = [], iter(self._project.words(py))
        for word in given:
            flag, equals, text = str(word.data).partition("=")
            if flag in _FLAGS:
                named[_FLAGS[flag]] = value = after_equals(word, text) if equals else next(given, NONE)
                self._project.take([word, value])
            elif flag in ("-m", "--multirun"):
                self._project.take([word])
            else:
                words.append(word)
        folder = _beside(named.get("config_path", NONE), spot)
        config = self._compose(py, folder, named.get("config_name", NONE), words, spot)
        py.call(function, Call([config], {}, spot))
        return NONE

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if call.receiver or not dotted.startswith("hydra."):
            return None
        last, spot = Name(dotted).last, call.spot
        if last == "main":
            options = Value(Table(call.named("config_path", "config_name", "version_base")), spot)
            return Value(Partial(Value(Name("hydra.<decorator>")), (options,)))
        if last == "<decorator>":
            return Value(Partial(Value(Name("hydra.<program>")), tuple(call.arguments)))
        if last == "<program>":
            options, function, *given = call.arguments
            if given:
                return py.call(function, call._replace(arguments=given))
            return self._run(py, function, dict(options.data), options.spot or spot)
        if dotted.endswith("ConfigStore.instance"):
            return Value(self._store)
        if last in ("initialize", "initialize_config_dir"):
            folder = call.first("config_path" if last == "initialize" else "config_dir")
            py.journal.store(self._state, "folder", _beside(folder, spot))
            return NONE
        if last == "compose":
            words = iterated(py, call.named("config_name", "overrides").get("overrides", Value(Items())), spot)
            return self._compose(py, self._state.get("folder", NONE), call.first("config_name"), words, spot)
        if last in ("to_absolute_path", "get_original_cwd"):
            return py.call(py.imported("os.path.abspath"), call._replace(arguments=call.values or [Value(".")]))
        if last in ("instantiate", "call") and call.arguments and isinstance(call.arguments[0].data, Config):
            return self._instance(py, call.arguments[0], call._replace(arguments=call.arguments[1:]), 0)
        return None

    def _instance(self, py: Machine, value: Value, call: Call, depth: int) -> Value:
        """As hydra.utils.instantiate."""
        data, spot = value.data, call.spot
        if isinstance(data, Items):
            return value._replace(data=Items(self._instance(py, each, call, depth + 1) for each in data))
        if not isinstance(data, Config):
            return value
        given = dict(data.seen(py, spot)) | call.keywords
        target, is_partial = given.pop("_target_", NONE).data, truth(given.pop("_partial_", NONE))
        is_deep, converts = truth(given.pop("_recursive_", Value(True))), given.pop("_convert_", None)
        merges = any(isinstance(each.data, Table | Config) for each in call.keywords.values())
        if depth > _MOST_NESTING or "_args_" in given or None in (is_partial, is_deep) or merges:
            return one_of([value, *call.values], spot)
        if is_deep:
            given = {key: self._instance(py, each, Call([], {}, spot), depth + 1) for key, each in given.items()}
        if target is None:
            return (
                Value(Table(given), value.spot) if converts else config_of(py, self._project, Value(Table(given)), spot)
            )
        is_named = isinstance(target, str) and re.fullmatch(r"\w+(\.\w+)+", target)
        callee = self._target(py, target, spot) if is_named else Value(Unknown())
        if is_partial:
            return Value(Partial(callee, tuple(call.arguments), given))
        return py.call(callee, call._replace(keywords=given))

    def _target(self, py: Machine, dotted: str, spot: Spot) -> Value:
        module, _, last = dotted.rpartition(".")
        if Name(module).last[0].isupper():  # a class's method
            return py.attribute(self._project.imported(py, module, spot), last, spot)
        return self._project.imported(py, dotted, spot)


def _beside(folder: Value, spot: Spot) -> Value:
    """A config path is relative to the file that names it."""
    name = "" if folder.data is None else name_in(folder)
    return folder if name is None else Value(str(whole(spot.source.path).parent / name))
