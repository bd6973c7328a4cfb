"""What the reader knows of a script's values, each with the place that it came from."""

import ast
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from vramfit.readers.scripts.source import Source, Spot

SCALARS = (bool, int, float, str, type(None), PurePath)
REST = "**"  # in a dict or an object, it stands for any number of keys that are not known
ENTRIES = "<entries>"  # the field in which a library's kind of dict has its Table
BASE = "<base>"  # the field of an instance that holds the library's part of it
_MOST_PLAIN = 5000  # values in one setting
_MOST_SUMMARIZED = 64
_DTYPES = {name: name for name in ("bfloat16", "float16", "float32")} | {"half": "float16", "float": "float32"}
_ENUMS = ("OptimizerNames", "IntervalStrategy", "SaveStrategy", "SchedulerType", "HubStrategy")
now = count().__next__  # orders the making of objects


class Value(NamedTuple):
    """`data` is a scalar, or one of the classes below."""

    data: Any
    spot: Spot | None = None  # where it was written
    site: Spot | None = None  # where it was handed to a library


@dataclass(frozen=True, eq=False)
class Fork:
    """A branch that could go several ways. The script can be read again with one of them chosen."""

    key: Hashable  # the same in every reading
    ways: int
    spot: Spot
    order: int = field(default_factory=now)


@dataclass(frozen=True, eq=False)
class Unknown:
    guess: Value | None = None  # what stands in for it, in an estimate that is then not certain
    reaches: frozenset[Any] = frozenset()  # the script's objects that it could be or hold
    fork: Fork | None = None  # the first of the branches that it depends on. Choosing a way there could make it known
    origin: str = ""  # the dotted name of the imported thing that it came from, with the attributes taken since
    holds: bool | None = None  # its truth, which `unknown and False` has
    is_optional: bool = False  # its key may be absent. At the end of a list, it stands for any number of members
    most: int | None = None  # what `min` keeps it within


class Name(NamedTuple):
    """Something imported."""

    dotted: str

    @property
    def last(self) -> str:
        return self.dotted.rpartition(".")[2]


class Items(list[Value]):
    """A list, a tuple, a set, or an iterator with the members that it has left."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, members: Iterable[Value] = (), kind: Literal["list", "tuple", "set", "iterator"] = "list"):
        super().__init__(members)
        self.kind, self.born = kind, now()


class Table(dict[Any, Value]):
    """A dict."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, entries: dict[Any, Value] | None = None) -> None:
        super().__init__(entries or {})
        self.born = now()


@dataclass(eq=False, repr=False)
class Thing:
    """An object, known by the name of its class and by what was set on it."""

    kind: str
    fields: dict[str, Value] = field(default_factory=dict)
    call: Spot | None = None  # that made it, and could take one more setting
    born: int = field(default_factory=now, kw_only=True)

    def get(self, name: str, default: object = None) -> Any:
        return self.fields[name].data if name in self.fields else default

    def standing_for(self, objects: frozenset[Any]) -> "Thing | None":
        """An object that allows for being any of these, of which it is one itself."""
        return None


class Vague(Thing):
    """A library's object that stands for many, such as any of a model's weights. No test of it has a known answer."""

    outlives_calls = True  # it also stands for what unknown code returns for it


@dataclass(eq=False, repr=False)
class Scope(Thing):
    """The variables of a call, of a class's body or of a module, which it also stands for."""

    kind: str = "function"
    outer: "Scope | None" = None
    declared: "dict[str, Scope]" = field(default_factory=dict)  # where its global and nonlocal names live


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    source: Source
    scope: Scope
    defaults: dict[str, Value]
    is_resumed: bool = False  # a generator's body, where calling the function only makes the generator
    binding: Literal["instance", "staticmethod", "classmethod", "property"] = "instance"
    setter: "Function | None" = None
    born: int = field(default_factory=now)


@dataclass(eq=False, repr=False)
class Class(Thing):
    """One of the script's own. `kind` is its name, and `fields` its members."""

    ancestors: "list[Class]" = field(default_factory=list)  # in the order of look-up, itself first
    imported: list[Name] = field(default_factory=list)  # its ancestors' bases that are not the script's
    annotations: dict[str, ast.expr] = field(default_factory=dict)  # its own, in order
    is_record: bool = False  # its constructor takes the annotated names, as a dataclass's does
    makers: list["Class"] = field(default_factory=list)  # the metaclasses that the script defines for it
    metaclass: type = type  # a real class with the same ancestry, from which Python works out the order


@dataclass(eq=False, repr=False, kw_only=True)
class Instance(Thing):
    """Of one of the script's classes."""

    of: Class


@dataclass(frozen=True, eq=False, repr=False)
class Partial:
    """A function with some of its arguments, such as a bound method."""

    callee: Value
    arguments: tuple[Value, ...]
    keywords: dict[str, Value] = field(default_factory=dict)
    born: int = field(default_factory=now)


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    """Of a text, a list, a dict or a library's object. Of the last, it may be any attribute."""

    owner: Value
    name: str


Holder = Thing | Table | Items
UNKNOWN, NONE = Value(Unknown()), Value(None)


def is_known(data: object) -> bool:
    return not isinstance(data, Unknown | Method | Vague)


def is_optional(value: Value) -> bool:
    return isinstance(value.data, Unknown) and value.data.is_optional


def is_list(data: Any) -> bool:
    """Of a known length."""
    return isinstance(data, list) and not (data and is_optional(data[-1]))


def is_dict(data: Any) -> bool:
    """With known keys."""
    return isinstance(data, dict) and REST not in data and not any(map(is_optional, data.values()))


def reached(values: Iterable[Value]) -> frozenset[Any]:
    """The objects that these are or could be, of the kinds through which something can be changed."""
    found: set[Any] = set()
    for data, *_ in values:
        if isinstance(data, Unknown):
            found |= data.reaches
        elif isinstance(data, Method):
            found |= reached([data.owner])
        elif isinstance(data, Holder | Function | Partial):
            found.add(data)
    return frozenset(found)


def earliest(*forks: Fork | None) -> Fork | None:
    return min(filter(None, forks), key=lambda each: each.order, default=None)


def fork_of(values: Iterable[Value]) -> Fork | None:
    return earliest(*(each.data.fork for each in values if isinstance(each.data, Unknown)))


def one_of(values: Iterable[Value], spot: Spot | None = None, **more: Any) -> Value:
    """Any of these, or a part of one."""
    values = list(values)
    return Value(Unknown(reaches=reached(values), fork=fork_of(values), **more), spot)


def any_number_of(values: Iterable[Value], spot: Spot | None = None) -> Value:
    """The end of a list whose length is not known, or what a dict has under REST."""
    return one_of(values, spot, is_optional=True)


def present(value: Value) -> Value:
    """What an entry holds, given that it is there."""
    return value._replace(data=replace(value.data, is_optional=False)) if is_optional(value) else value


def summarized(value: Value) -> Value:
    """An unknown value that can only be a library's objects of one kind, as the object that stands for them."""
    data = value.data
    if not isinstance(data, Unknown) or data.is_optional or not 0 < len(data.reaches) <= _MOST_SUMMARIZED:
        return value
    if data.guess and data.guess.data is not None and not reached([data.guess]):
        return value
    for each in sorted((each for each in data.reaches if isinstance(each, Thing)), key=lambda each: each.born):
        if data.origin and not getattr(each, "outlives_calls", True):
            break
        if found := each if isinstance(each, Vague) and len(data.reaches) == 1 else each.standing_for(data.reaches):
            return value._replace(data=found)
    return value


def guessed(value: Value) -> Value:
    while isinstance(value.data, Unknown) and value.data.guess:
        value = value.data.guess
    return value


def guess_among(values: Iterable[Value]) -> Value | None:
    return next((each for each in map(guessed, values) if is_known(each.data)), None)


def held_by(data: object) -> Iterator[Value]:
    if isinstance(data, Thing):
        yield from data.fields.values()
    elif isinstance(data, dict | list):
        yield from data.values() if isinstance(data, dict) else data
    elif isinstance(data, Partial):
        yield from (data.callee, *data.arguments, *data.keywords.values())


def real(value: Value, *, as_yaml: bool = False) -> Any:
    """As Python would hold it, or with tuples, paths and dtypes as a YAML file would. ValueError if that is unknown."""
    budget = iter(range(_MOST_PLAIN))

    def convert(data: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > 16:
            raise ValueError
        if isinstance(data, SCALARS):
            return str(data) if as_yaml and isinstance(data, PurePath) else data
        if is_list(data) and (kind := getattr(data, "kind", "list")) != "iterator":
            members = [convert(each.data, depth + 1) for each in data]
            return members if as_yaml or kind == "list" else tuple(members) if kind == "tuple" else set(members)
        if isinstance(data, dict) and REST not in data:
            return {key: convert(each.data, depth + 1) for key, each in data.items()}
        if as_yaml and isinstance(data, Name) and (constant := constant_of(data)):
            return constant
        raise ValueError

    return convert(value.data, 0)


def constant_of(name: Name) -> str | None:
    """A dtype or a member of one of the libraries' enumerations, as a YAML file would spell it."""
    owner, _, last = name.dotted.rpartition(".")
    if owner == "torch" and (last in _DTYPES or last == "uint8"):
        return _DTYPES.get(last, last)
    return last if owner.endswith("TaskType") else last.lower() if owner.endswith(_ENUMS) else None


def plain(value: Value) -> Any:
    return real(value, as_yaml=True)


def plain_or(value: Value | None, default: object = None) -> Any:
    try:
        return default if value is None else plain(value)
    except ValueError:
        return default


def wrapped(data: Any, spot: Spot | None = None) -> Value:
    if isinstance(data, list | tuple | set):
        members = [wrapped(each, spot) for each in (sorted(data, key=repr) if isinstance(data, set) else data)]
        return Value(
            Items(members, "list" if isinstance(data, list) else "set" if isinstance(data, set) else "tuple"), spot
        )
    if isinstance(data, dict):
        return Value(Table({key: wrapped(each, spot) for key, each in data.items()}), spot)
    return Value(data if isinstance(data, SCALARS) else Unknown(), spot)


def truth(value: Value) -> bool | None:
    data = value.data
    if isinstance(data, SCALARS):
        return bool(data)
    if isinstance(data, list | dict) and getattr(data, "kind", "") != "iterator":
        return True if not all(map(is_optional, held_by(data))) else None if data else False
    if isinstance(data, Name):
        return True if constant_of(data) else None
    if isinstance(data, Instance):
        is_plain = not any({"__bool__", "__len__"} & each.fields.keys() for each in data.of.ancestors)
        return None if not is_plain else truth(data.fields[BASE]) if BASE in data.fields else True
    if isinstance(data, Thing) and ENTRIES in data.fields:
        return truth(data.fields[ENTRIES])
    return data.holds if isinstance(data, Unknown) else True if is_known(data) else None
