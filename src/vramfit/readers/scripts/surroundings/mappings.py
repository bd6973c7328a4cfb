"""Dicts whose keys are attributes: OmegaConf's, those of some small packages, and a script's own subclass of dict."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from vramfit.readers.scripts.python import containers
from vramfit.readers.scripts.python.expressions import item_of
from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.objects import library_part, member_of, record_fields
from vramfit.readers.scripts.python.operators import computed, contains, entry_of, members_of
from vramfit.readers.scripts.python.standard import entries_in, iterated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.disk import File
from vramfit.readers.scripts.surroundings.formats import loaded, text_in
from vramfit.readers.scripts.surroundings.parsers import after_equals
from vramfit.readers.scripts.surroundings.project import Project
from vramfit.readers.scripts.values import (
    ENTRIES,
    NONE,
    REST,
    Class,
    Function,
    Instance,
    Items,
    Method,
    Name,
    Table,
    Unknown,
    Value,
    any_number_of,
    is_dict,
    is_optional,
    one_of,
    truth,
)

MISSING = "???"
_MOST_NESTING = 16  # of dicts, and of interpolations
_PACKAGES = {"easydict.EasyDict": "EasyDict", "box.Box": "Box", "addict.Dict": "Dict", "munch.munchify": "munchify"}
_PACKAGES |= {"munch.Munch": "Munch", "munch.Munch.fromDict": "munchify"}
_OF_DICTS = ("get", "pop", "setdefault", "keys", "values", "items", "update", "clear", "copy")
_INTERPOLATION = re.compile(r"\$\{\s*([^${}]*?)\s*\}")
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")  # a number to OmegaConf, and a text to PyYAML
_ONLY_READ = ("to_yaml", "set_struct", "set_readonly", "register_new_resolver", "register_resolver", "has_resolver")


@dataclass(eq=False, repr=False, kw_only=True)
class AttributeDict(Foreign):
    """`kind` names its class. A plain "dict" has keys for attributes only as far as the script's subclass says."""

    entries: Table = field(default_factory=Table)
    owner: Instance | None = None

    def __post_init__(self) -> None:
        self.fields = {ENTRIES: Value(self.entries)}

    def child(self) -> "AttributeDict":
        return AttributeDict(self.kind)

    def stored(self, py: Machine, value: Value, spot: Spot, depth: int = 0) -> Value:
        """The dicts in a value become of this kind too."""
        data = value.data
        if self.kind in ("dict", "Munch") or not isinstance(data, Table | Items):
            return value
        py.spend(1 + len(data) // 16, spot.at)
        if depth > _MOST_NESTING:
            return one_of([value], value.spot)
        if isinstance(data, Items):
            return value._replace(data=Items((self.stored(py, each, spot, depth + 1) for each in data), data.kind))
        inner = self.child()
        inner.entries |= {key: inner.stored(py, each, spot, depth + 1) for key, each in data.items()}
        return value._replace(data=inner)

    def read(self, py: Machine, value: Value, spot: Spot, depth: int = 0) -> Value:
        return value

    def seen(self, py: Machine, spot: Spot) -> Table:
        return Table({key: self.read(py, each, spot) for key, each in self.entries.items()})

    def put(self, py: Machine, entries: dict[Any, Value], spot: Spot) -> None:
        containers.update(py, self.entries, {key: self.stored(py, each, spot) for key, each in entries.items()}, spot)

    def _hook(self, name: str) -> Value | None:
        return member_of(self.owner.of.ancestors, name) if self.owner else None

    @property
    def _has_attributes(self) -> bool:
        return self.kind != "dict" or "__dict__" in self.fields

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        is_method = name in (*_OF_DICTS, "to_dict", "toDict") or name.startswith("__")
        if is_method or name.startswith(("merge_", "from_", "to_yaml", "to_json")):
            return Value(Method(Value(self), name))
        found, hook = self.entries.get(name) or self.entries.get(REST), self._hook("__getattr__")
        if self._has_attributes and found:
            return self.read(py, found, spot)
        if hook and self.owner:
            node = hook.data.node if isinstance(hook.data, Function) else ast.Pass()
            if found or not any(isinstance(each, ast.Raise) for each in ast.walk(node)):
                return py.call(hook, Call([Value(self.owner), Value(name)], {}, spot))
        return any_number_of([Value(self)], spot) if self.kind in ("Dict", "Box") else self.fields.get(REST)

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        if (hook := self._hook("__setattr__")) and self.owner and value and name != "__dict__":
            py.call(hook, Call([Value(self.owner), Value(name), value], {}, spot))
        elif not self._has_attributes or name == "__dict__":
            super().assign(py, name, value, spot)
        elif value:
            self.put(py, {name: value}, spot)
        else:
            py.journal.store(self.entries, name, None)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        key, spot, whole = call.first(""), call.spot, Value(self.entries)
        if name == "__getitem__":
            if entry_of(self.entries, key) is None and (self.kind == "Dict" or self._hook("__missing__")):
                return one_of([Value(self)], spot)
            return self.read(py, item_of(py, whole, key, spot), spot)
        if name == "__setitem__" and call.arguments:
            self.put(py, containers.one_entry(key, call.arguments[-1], spot), spot)
            return NONE
        if name == "__contains__":
            return Value(Unknown() if (holds := contains(whole, key)) is None else holds)
        if name in ("__iter__", "__len__"):
            keys = Items(members_of(whole) or [])
            return Value(keys if name == "__iter__" else len(keys) if is_dict(self.entries) else Unknown())
        if name == "__entries__":
            return Value(self.seen(py, spot))
        if name in ("values", "items"):
            return containers.of_dict(py, self.seen(py, spot), name, call)
        if name in ("to_dict", "toDict"):
            return as_containers(py, Value(self), spot, resolves=False)
        if name == "update" and self.kind not in ("Dict", "Box"):  # those two merge
            self.put(py, (entries_in(py, key, spot) if call.arguments else {}) | call.keywords, spot)
            return NONE
        if name in ("get", "pop", "keys", "clear", "setdefault", "__delitem__"):
            given = [key, *(self.stored(py, each, spot) if name == "setdefault" else each for each in call.values[1:])]
            found = containers.of_dict(py, self.entries, "pop" if "__" in name else name, Call(given, {}, spot))
            return self.read(py, found, spot)
        return None


@dataclass(eq=False, repr=False, kw_only=True)
class Config(AttributeDict):
    """OmegaConf's DictConfig."""

    kind: str = "DictConfig"
    project: Project
    parent: "Config | None" = None
    schema: Class | None = None  # the dataclass that it was made from

    def child(self) -> "Config":
        return Config(project=self.project, parent=self)

    def stored(self, py: Machine, value: Value, spot: Spot, depth: int = 0) -> Value:
        data, schema = value.data, None
        kind = data.of if isinstance(data, Instance) else data
        if isinstance(data, Config):
            value, schema = value._replace(data=data.entries), data.schema
        elif isinstance(kind, Class) and kind.is_record:
            schema = kind
            made = py.call(value, Call([], {}, spot)).data if isinstance(data, Class) else data
            is_plain = isinstance(made, Instance) and not schema.imported
            if not is_plain or (made is not data and member_of(schema.ancestors, "__post_init__")):
                return one_of([value], spot)
            value = value._replace(
                data=Table({name: made.fields.get(name, Value(MISSING)) for name in record_fields(schema)})
            )
        elif isinstance(data, Items) and data.kind == "tuple":
            value = value._replace(data=Items(data))
        value = super().stored(py, value, spot, depth)
        if isinstance(value.data, Config):
            value.data.schema = schema
        return value

    def read(self, py: Machine, value: Value, spot: Spot, depth: int = 0) -> Value:
        """With its interpolations resolved. A resolver other than oc.env is not followed."""
        text = value.data
        if isinstance(text, Items):
            members = [self.read(py, each, spot, depth + 1) for each in text]
            is_same = all(one is other for one, other in zip(members, text, strict=True))
            return value if is_same else one_of([value], value.spot, guess=value._replace(data=Items(members)))
        if not isinstance(text, str) or not ("${" in text or text == MISSING):
            return value
        parts = _INTERPOLATION.split(text)
        py.spend(len(parts), spot.at)
        if text == MISSING or depth > _MOST_NESTING or re.search(r"\$\{|\\", "".join(parts[::2])):
            return Value(Unknown(), value.spot)
        found = [
            self._interpolated(py, each, spot, depth + 1) if at % 2 else Value(each) for at, each in enumerate(parts)
        ]
        if parts[::2] != ["", ""]:
            found[1] = computed(py, lambda *each: "".join(map(str, each)), found, spot)._replace(spot=None)
        return found[1]._replace(spot=found[1].spot or value.spot)

    def _interpolated(self, py: Machine, key: str, spot: Spot, depth: int) -> Value:
        if variable := re.fullmatch(r"oc\.env:\s*(\w+)(?:\s*,\s*([\w/-][\w./-]*))?", key):
            name, default = Value(variable[1]), variable[2]
            given = [name] if default is None else [name, Value(None if default == "null" else default)]
            found = self.project.environ.method(py, "get" if given[1:] else "__getitem__", Call(given, {}, spot))
            return found or Value(Unknown())
        start, dots = self, len(key) - len(key.lstrip("."))
        for _ in range(dots - 1 if dots else _MOST_NESTING * 2):
            start = start.parent or start
        return start.selected(py, key[dots:], spot, depth) or Value(Unknown())

    def selected(self, py: Machine, key: str, spot: Spot, depth: int = 0) -> Value | None:
        """By a dotted key. None if it is surely absent."""
        if not re.fullmatch(r"[\w.\[\]/-]*", key):
            return Value(Unknown())
        value, holder = Value(self), self
        for name in re.findall(r"[^.\[\]]+", key):
            if isinstance(value.data, Config):
                holder = value.data
                if (found := entry_of(holder.entries, Value(name))) is None:
                    return None
            else:
                is_index = isinstance(value.data, Items) and name.isdecimal() and int(name[:9]) < len(value.data)
                found = value.data[int(name)] if is_index else one_of([value])
            value = holder.read(py, found, spot, depth)
        return one_of([value], value.spot) if is_optional(value) else value

    def merge(self, py: Machine, other: Value, spot: Spot) -> None:
        given = self.stored(py, other, spot).data
        entries = given.entries if isinstance(given, Config) else {REST: any_number_of([other], other.spot or spot)}
        for key, value in sorted(entries.items(), key=lambda pair: pair[0] != REST):
            old = (self.entries.get(key) or self.entries.get(REST) or NONE).data
            if isinstance(value.data, Config) and isinstance(old, Config):
                old.merge(py, value, spot)
            elif isinstance(value.data, Config) and isinstance(old, Unknown):  # it may have other keys
                self.put(py, {key: Value(Table({REST: any_number_of([Value(old)], spot)} | value.data.entries))}, spot)
            elif value.data != MISSING or key not in self.entries:
                self.put(py, {key: value}, spot)

    def set_key(self, py: Machine, key: str, value: Value | None, spot: Spot) -> None:
        """By a dotted key. A dict is merged into the one that is there, and None deletes."""
        name, _, rest = key.partition(".")
        inner = self.entries.get(name)
        if rest and inner and isinstance(inner.data, Config):
            inner.data.set_key(py, rest, value, spot)
        elif "[" in key or (rest and inner and (isinstance(inner.data, Items) or "${" in str(inner.data))):
            py.escape([Value(self)], spot)
        elif value:
            self.merge(py, nested(key, value), spot)
        elif not rest:
            py.journal.store(self.entries, name, None)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("copy", "__copy__", "__deepcopy__"):
            made = self.stored(py, Value(self), call.spot)
            made.data.parent = self.parent
            return made
        if name == "merge_with":
            for each in call.arguments:
                self.merge(py, each, call.spot)
            return NONE
        entry = entry_of(self.entries, call.first(""))
        if name in ("get", "__contains__") and entry and entry.data == MISSING:
            return Value(False) if name == "__contains__" else [*call.values, NONE][1]
        return super().method(py, name, call)


def nested(key: str, value: Value) -> Value:
    for name in reversed(key.split(".") if key else []):
        value = Value(Table({name: value}), value.spot)
    return value


def as_containers(py: Machine, value: Value, spot: Spot, *, resolves: bool, builds: bool = False) -> Value:
    """Plain dicts and lists, or with `builds`, the dataclasses that they were made from."""

    def plain(each: Value, holder: AttributeDict | None, depth: int) -> Value:
        py.spend(1, spot.at)
        data = (
            each := holder.read(py, each, spot) if holder and resolves and isinstance(each.data, str) else each
        ).data
        if depth > _MOST_NESTING:
            return one_of([each])
        if isinstance(data, Items):
            return each._replace(data=Items((plain(member, holder, depth + 1) for member in data), data.kind))
        if not isinstance(data, AttributeDict):
            return each
        entries = Table({key: plain(member, data, depth + 1) for key, member in data.entries.items()})
        schema = data.schema if builds and isinstance(data, Config) else None
        return py.call(Value(schema), Call([], entries, spot)) if schema else each._replace(data=entries)

    return plain(value, None, 0)


def with_exponents(value: Value) -> Value:
    """As OmegaConf's loader reads them."""
    data = value.data
    if isinstance(data, Table):
        return value._replace(data=Table({key: with_exponents(each) for key, each in data.items()}))
    if isinstance(data, Items):
        return value._replace(data=Items(map(with_exponents, data)))
    if isinstance(data, str) and _EXPONENT.fullmatch(data):
        is_quoted = value.spot and re.search(f"['\"]{re.escape(data)}['\"]", value.spot.text)
        return value if is_quoted else value._replace(data=float(data))
    return value


def config_of(py: Machine, project: Project, given: Value, spot: Spot) -> Value:
    made = Config(project=project).stored(py, Value(Table()) if given.data is None else given, spot)
    if isinstance(made.data, Config):
        made.data.parent = None
    return made if isinstance(made.data, Config) else one_of([given], given.spot)


class Mappings(Library):
    def __init__(self, project: Project) -> None:
        self._project = project

    def value(self, py: Machine, dotted: str) -> Value | None:
        return Value(MISSING) if dotted == "omegaconf.MISSING" else None

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        last, first = Name(dotted).last, call.first("")
        if call.receiver:
            return None
        if dotted.startswith("omegaconf."):
            return self._omegaconf(py, last, call)
        if dotted in _PACKAGES or (dotted == "dict" and call.subclass):
            made = AttributeDict(_PACKAGES.get(dotted, "dict"), owner=call.subclass)
            if (made.kind == "Box" and call.keywords) or made._hook("__setitem__"):
                return None
            made.put(py, entries_in(py, first, call.spot) if first.data is not None else {}, call.spot)
            made.put(py, call.keywords, call.spot)
            return Value(made)
        if dotted.startswith("dict.") and isinstance(base := library_part(first.data), AttributeDict):
            return base.method(py, last, call._replace(arguments=call.arguments[1:]))
        return None

    def _omegaconf(self, py: Machine, name: str, call: Call) -> Value | None:
        first, spot, project = next(iter(call.values), NONE), call.spot, self._project
        if name in ("create", "structured", "DictConfig", "load"):
            if name == "load":
                first = text_in(py, first) if isinstance(first.data, File) else project.disk.read(py, first)
            is_text = name == "load" or isinstance(first.data, str)
            return config_of(py, project, with_exponents(loaded(py, first, "yaml", spot)) if is_text else first, spot)
        if name in ("from_cli", "from_dotlist"):
            return self._from_words(py, project.words(py) if first.data is None else iterated(py, first, spot), spot)
        if name in ("merge", "unsafe_merge") and not call.keywords:
            made = Config(project=project, schema=getattr(first.data, "schema", None))
            for each in call.arguments:
                made.merge(py, each, spot)
            return Value(made)
        if name == "save":
            file = call.named("config", "f").get("f", NONE)
            py.escape([file], spot) if isinstance(file.data, File) else project.disk.write(py, file)
            return NONE
        if name in _ONLY_READ:
            return Value(Unknown(origin="str"))
        if name in ("open_dict", "read_write"):
            return NONE
        return self._of_config(py, first, name, call)

    def _of_config(self, py: Machine, given: Value, name: str, call: Call) -> Value | None:
        config, spot, named = given.data, call.spot, call.named("cfg", "key", "value")
        key = named.get("key", NONE).data
        if name in ("to_container", "to_object"):
            resolves = name == "to_object" or truth(call.keywords.get("resolve", NONE))
            if resolves is None or "structured_config_mode" in named:
                return one_of([])
            return as_containers(py, given, spot, resolves=resolves, builds=name == "to_object")
        if not isinstance(config, Config):
            return None
        if name == "resolve":
            config.put(py, as_containers(py, given, spot, resolves=True).data, spot)
            return NONE
        if name in ("is_config", "is_dict", "is_list"):
            return Value(name != "is_list")
        if name == "select" and isinstance(key, str):
            return config.selected(py, key, spot) or named.get("default", NONE)
        if name == "update" and isinstance(key, str) and "value" in named:
            if not truth(named.get("merge", Value(True))):
                config.set_key(py, key, None, spot)
            config.set_key(py, key, named["value"], spot)
            return NONE
        return None

    def _from_words(self, py: Machine, words: list[Value], spot: Spot) -> Value:
        made = Config(project=self._project)
        for word in words:
            if not isinstance(word.data, str):
                made.merge(py, word, spot)
            elif pair := re.fullmatch(r"(?s)([^-=][^=]*)=(.*)", word.data):
                given = loaded(py, Value(f"key: {pair[2]}", after_equals(word, "").spot), "yaml", spot)
                value = given.data["key"] if isinstance(given.data, Table) else given
                made.set_key(py, pair[1], with_exponents(value), spot)
            else:
                continue
            self._project.take([word])
        return Value(made)
