"""The built-in functions, and the parts of the standard library that only compute."""

import builtins
import itertools
import math
import posixpath
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath, PurePosixPath
from typing import Any

from vramfit.readers.scripts.python import objects
from vramfit.readers.scripts.python.containers import as_entries, distinct
from vramfit.readers.scripts.python.journal import merged
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.python.objects import Attributes, Field, Super, attribute_of, library_part, member_of
from vramfit.readers.scripts.python.operators import MAX_ITEMS, computed, is_wide, joined, members_of, updated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    SCALARS,
    Class,
    Function,
    Instance,
    Items,
    Method,
    Name,
    Partial,
    Table,
    Thing,
    Unknown,
    Value,
    any_number_of,
    constant_of,
    fork_of,
    is_dict,
    is_known,
    is_list,
    is_optional,
    one_of,
    present,
    reached,
    truth,
)

Handler = Callable[[Machine, Call], Value | None]
_PATH_FUNCTIONS = ("join", "basename", "dirname", "normpath", "split", "splitext", "isabs")
_PURE: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, float, int, str, repr, divmod, ord, chr)},
    **{f"math.{each.__name__}": each for each in (math.ceil, math.floor, math.sqrt, math.log, math.log2, math.gcd)},
    **{f"os.path.{name}": getattr(posixpath, name) for name in _PATH_FUNCTIONS},
    **dict.fromkeys(("pathlib.Path", "pathlib.PurePath", "pathlib.PosixPath"), PurePosixPath),
    "os.fspath": str,
    "round": lambda number, ndigits=None: round(number, ndigits and max(-20, min(20, ndigits))),
    "range": lambda *limits: tuple(range(*limits)[: MAX_ITEMS + 1]),
}
_SELECTING = {each.__name__: each for each in (max, min, sum, sorted)}
_TYPES: dict[str, Any] = {each.__name__: each for each in (str, int, float, bool, dict, bytes, object)}
_TYPES |= {"pathlib.Path": PurePath, "os.PathLike": PurePath, "collections.abc.Mapping": dict, "typing.Mapping": dict}
_LISTS = ("list", "tuple", "set")
HANDLERS: dict[str, Handler] = {"super.__init__": objects.initialize_parent}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def call_standard(py: Machine, dotted: str, call: Call) -> Value | None:
    """None for a call that is not followed."""
    if dotted in _PURE:
        if any(isinstance(each.data, Instance) for each in call.values):  # it may have its own __int__ or __str__
            return Value(Unknown())
        result, first = computed(py, _PURE[dotted], call.arguments, call.spot, call.keywords), call.first("")
        is_same = (
            isinstance(first.data, SCALARS) and type(first.data) is type(result.data) and first.data == result.data
        )
        return first if is_same else result
    if dotted in _SELECTING:
        return _selected(py, dotted, call)
    return HANDLERS[dotted](py, call) if dotted in HANDLERS and is_list(call.arguments) else None


def special(py: Machine, owner: Value, name: str, arguments: list[Value], spot: Spot) -> Value | None:
    """An operator on an object, by its method's name. None if the object does not define or follow it."""
    call = Call(arguments, {}, spot)
    if isinstance(owner.data, Instance) and (member := member_of(owner.data.of.ancestors, name)):
        return py.call(member, call._replace(arguments=[owner, *arguments]))
    base = library_part(owner.data)
    return base.method(py, name, call) if isinstance(base, Foreign) else None


def seen_through(value: Value) -> Value:
    """vars() of an object reads like a dict."""
    return value._replace(data=value.data.entries()) if isinstance(value.data, Attributes) else value


def is_generator(data: object) -> bool:
    return isinstance(data, Partial) and isinstance(data.callee.data, Function) and data.callee.data.is_resumed


def iterated(py: Machine, value: Value, spot: Spot) -> list[Value]:
    """Its members, of which the last may stand for any number. An iterator is used up."""
    data = value.data
    if (members := members_of(seen_through(value))) is not None:
        py.spend(len(members) // 32, spot.at)
        if isinstance(data, Items) and data.kind == "iterator":
            py.journal.fill(data, [] if is_list(members) else members[-1:])
        return members
    if isinstance(data, Instance) and data.of.is_record and not data.of.imported and is_dict(data.fields):
        if not member_of(data.of.ancestors, "__iter__"):  # a NamedTuple
            return list(data.fields.values())
    elif (own := special(py, value, "__iter__", [], spot)) and own.data is not data:
        return iterated(py, own, spot)
    for name in ("__next__", "__getitem__"):
        if isinstance(data, Instance) and (member := member_of(data.of.ancestors, name)):
            value = one_of([value, py.call_back(Value(Partial(member, (Value(data),))), spot)])
    for each in reached([value]):
        if isinstance(each, Items) and each.kind == "iterator":
            py.journal.fill(each, [any_number_of(each)])
        elif is_generator(each):
            value = one_of([value, py.call_back(Value(each), spot)])
    py.may_raise()
    return [one_of([value], spot, is_optional=True, origin=getattr(data, "origin", getattr(data, "dotted", "")))]


def entries_in(py: Machine, value: Value, spot: Spot) -> dict[Any, Value]:
    """What ** or dict() takes from it."""
    value = seen_through(value)
    if own := special(py, value, "__entries__", [], spot):
        value = own
    return as_entries(value, iterated(py, value, spot) if isinstance(value.data, list) else None, spot)


def _selected(py: Machine, name: str, call: Call) -> Value | None:
    if "key" in call.keywords or not is_list(call.arguments):
        return None
    is_spread = name in ("max", "min") and len(call.arguments) > 1
    members = call.arguments if is_spread else iterated(py, call.first(""), call.spot)
    if reached(members):
        return one_of([*members, *call.values])
    rest = [] if is_spread else call.arguments[1:]
    result = computed(py, _SELECTING[name], [Value(Items(members)), *rest], call.spot, call.keywords)
    limits = [each.data for each in members if type(each.data) is int and each.data > 0]
    if name == "min" and is_spread and limits and isinstance(result.data, Unknown):
        return result._replace(data=replace(result.data, guess=Value(min(limits), call.spot), most=min(limits)))
    is_member = is_spread and is_known(result.data)
    return next(each for each in members if each.data == result.data) if is_member else result


@_handles("len")
def _length(py: Machine, call: Call) -> Value:
    value = seen_through(call.first(""))
    if isinstance(value.data, str) or is_list(value.data) or is_dict(value.data):
        return Value(len(value.data))
    return special(py, value, "__len__", [], call.spot) or Value(Unknown(fork=fork_of([value])))


@_handles("bool")
def _boolean(py: Machine, call: Call) -> Value:
    value = call.first("")
    return Value(Unknown(fork=fork_of([value]))) if (holds := truth(value)) is None else Value(holds)


def _quantifier(decides: bool) -> Handler:
    def handler(py: Machine, call: Call) -> Value:
        members = iterated(py, call.first(""), call.spot)
        truths = set(map(truth, members))
        return Value(decides if decides in truths else Unknown() if None in truths else not decides)

    return handler


def _collection(kind: Any) -> Handler:
    def handler(py: Machine, call: Call) -> Value:
        members = iterated(py, call.arguments[0], call.spot) if call.arguments else []
        return Value(Items(distinct(members) if kind == "set" else members, kind))

    return handler


HANDLERS |= {"any": _quantifier(True), "all": _quantifier(False), "frozenset": _collection("set")}
HANDLERS |= {kind: _collection(kind) for kind in _LISTS}


@_handles("dict", "collections.OrderedDict")
def _dictionary(py: Machine, call: Call) -> Value:
    entries = entries_in(py, call.arguments[0], call.spot) if call.arguments else {}
    return Value(Table(entries | updated(entries, call.keywords, call.spot)))


def _rows(columns: list[list[Value]], combine: Callable[..., Any]) -> Value:
    """An iterator of tuples."""
    if all(map(is_list, columns)) and (combine is zip or math.prod(map(len, columns)) <= MAX_ITEMS):
        return Value(Items((Value(Items(row, "tuple")) for row in combine(*columns)), "iterator"))
    row = Value(Items((one_of(each, origin=_origin_of(each)) for each in columns), "tuple"))
    return Value(Items([Value(Unknown(row, reached([row]), is_optional=True))], "iterator"))


def _origin_of(members: list[Value]) -> str:
    return getattr(members[0].data, "origin", "") if len(members) == 1 else ""


@_handles("enumerate")
def _enumerated(py: Machine, call: Call) -> Value:
    members, start = (
        iterated(py, call.first("iterable"), call.spot),
        call.named("", "start").get("start", Value(0)).data,
    )
    counts = [Value(start + at if type(start) is int else Unknown()) for at in range(len(members))]
    return _rows([counts, members], zip)


HANDLERS["zip"] = lambda py, call: _rows([iterated(py, each, call.spot) for each in call.arguments], zip)
HANDLERS["itertools.product"] = lambda py, call: (
    None if call.keywords else _rows([iterated(py, each, call.spot) for each in call.arguments], itertools.product)
)


@_handles("reversed")
def _reversed(py: Machine, call: Call) -> Value:
    members = iterated(py, call.first(""), call.spot)
    return Value(Items(members[::-1] if is_list(members) else [any_number_of(members)], "iterator"))


@_handles("iter")
def _iterator(py: Machine, call: Call) -> Value | None:
    first = call.first("")
    if isinstance(first.data, Items) and first.data.kind == "iterator":
        return first
    return None if call.arguments[1:] else Value(Items(iterated(py, first, call.spot), "iterator"))


@_handles("next")
def _next(py: Machine, call: Call) -> Value:
    first, default = call.first(""), call.arguments[1:]
    if not (members := iterated(py, first, call.spot)):
        return default[0] if default else py.fail_or_unknown("StopIteration")
    if isinstance(first.data, Items):
        py.journal.fill(first.data, members[1:] or members[: not is_list(members)])
    if not is_optional(members[0]):
        return members[0]
    return merged(present(members[0]), default[0], call.spot) if default else present(members[0])


@_handles("itertools.chain")
def _chained(py: Machine, call: Call) -> Value:
    return Value(Items(joined(*(iterated(py, each, call.spot) for each in call.arguments)), "iterator"))


@_handles("format")
def _formatted(py: Machine, call: Call) -> Value:
    return (
        Value(Unknown())
        if any(is_wide(each.data) for each in call.arguments[1:])
        else computed(py, format, call.arguments, call.spot)
    )


def _is_of_kind(data: Any, kind: Any) -> bool | None:
    if isinstance(kind, Items):
        answers = {_is_of_kind(data, each.data) for each in kind}
        return True if True in answers else None if None in answers else False
    if not is_known(data) or isinstance(data, Foreign) or (isinstance(data, Name) and not constant_of(data)):
        return None
    if isinstance(kind, Class):
        return isinstance(data, Instance) and kind in data.of.ancestors
    if not isinstance(kind, Name) or isinstance(data, Instance):
        is_plain = isinstance(data, Instance) and not (data.of.imported or data.of.is_record)
        return False if is_plain and isinstance(kind, Name) and kind.dotted in (*_LISTS, "str", "int", "dict") else None
    if kind.dotted in _LISTS:
        return isinstance(data, Items) and data.kind == kind.dotted
    return isinstance(data, _TYPES[kind.dotted]) if kind.dotted in _TYPES else None


@_handles("isinstance")
def _instance_check(py: Machine, call: Call) -> Value:
    holds = _is_of_kind(*(each.data for each in call.arguments)) if len(call.arguments) == 2 else None
    return Value(Unknown(fork=fork_of(call.arguments)) if holds is None else holds)


def _looked_up(py: Machine, call: Call) -> Value | None:
    """For getattr and hasattr. It is optional where it may be absent."""
    owner, name = call.arguments[:2]
    if not isinstance(name.data, str):
        guess = name.data.guess if isinstance(name.data, Unknown) else None
        known = guess and isinstance(owner.data, Name) and Value(Name(f"{owner.data.dotted}.{guess.data}"))
        return one_of([owner, name], guess=known or None, is_optional=True)
    if isinstance(owner.data, Thing):
        look_up = objects.attribute_unless_raised if call.arguments[2:] else attribute_of
        found = look_up(py, owner, name.data, call.spot)
        return any_number_of([found]) if found and isinstance(found.data, Method) and call.arguments[2:] else found
    if isinstance(owner.data, SCALARS) and not hasattr(owner.data, name.data):
        return None
    found = py.attribute(owner, name.data, call.spot)
    if isinstance(found.data, Name) and (constant_of(found.data) or not call.arguments[2:]):
        return found
    return one_of([found], is_optional=True, origin=getattr(found.data, "origin", "")) if call.arguments[2:] else found


@_handles("getattr")
def _get_attribute(py: Machine, call: Call) -> Value | None:
    if len(call.arguments) < 2:
        return None
    found, default = _looked_up(py, call), call.arguments[2:]
    if found is None:
        return default[0] if default else py.fail_or_unknown("AttributeError")
    return merged(present(found), default[0], call.spot) if default and is_optional(found) else present(found)


@_handles("hasattr")
def _has_attribute(py: Machine, call: Call) -> Value | None:
    if len(call.arguments) != 2:
        return None
    found = _looked_up(py, call._replace(arguments=[*call.arguments, NONE]))
    return Value(Unknown(fork=fork_of([found])) if found and is_optional(found) else found is not None)


@_handles("setattr", "delattr", "object.__setattr__")
def _set_attribute(py: Machine, call: Call) -> Value | None:
    if len(call.arguments) < 2 or not isinstance(call.arguments[0].data, Thing):
        return None
    owner, name, value = call.arguments[0], call.arguments[1], next(iter(call.arguments[2:]), None)
    if isinstance(name.data, str):
        objects.assign_attribute(py, owner.data, name.data, value and value._replace(site=None), call.spot)
        return NONE
    if type(library_part(owner.data)) in (Thing, Instance) and value:
        return Attributes.of(owner.data).method(py, "__setitem__", call._replace(arguments=[name, value]))
    return None


@_handles("vars")
def _variables(py: Machine, call: Call) -> Value | None:
    if not call.arguments:
        return _locals(py, call)
    return Value(Attributes.of(owner)) if isinstance(owner := call.arguments[0].data, Thing) else one_of(call.arguments)


@_handles("locals")
def _locals(py: Machine, call: Call) -> Value:
    return one_of([Value(py.scope)])


@_handles("globals")
def _globals(py: Machine, call: Call) -> Value:
    scope = py.scope
    while scope.outer:
        scope = scope.outer
    return one_of([Value(scope)])


@_handles("exec", "eval")
def _executed(py: Machine, call: Call) -> Value:
    given = call.values[1:] or [*filter(None, [_locals(py, call), _globals(py, call)])]
    py.escape(given, call.spot)
    return one_of(given)


@_handles("exit", "quit", "sys.exit", "os._exit")
def _exit(py: Machine, call: Call) -> Value:
    return py.fail("SystemExit")


@_handles("super")
def _super(py: Machine, call: Call) -> Value | None:
    if len(call.arguments) == 2:
        after, of = call.arguments[0].data, call.arguments[1]
    elif py.calls and (names := [*(signature := py.calls[-1][0].node.args).posonlyargs, *signature.args]):
        function, scope = py.calls[-1]
        after, of = function.scope.get(objects.OWNER), scope.fields.get(names[0].arg, NONE)
    else:
        return None
    is_followed = isinstance(after, Class) and isinstance(of.data, Instance | Class)
    return Value(Super("super", {"of": of}, after=after, of=of)) if is_followed else one_of([of])


@_handles("type")
def _type(py: Machine, call: Call) -> Value | None:
    data = call.first("").data
    if len(call.arguments) != 1:
        return None
    if isinstance(data, Instance):
        return Value(data.of)
    return Value(Name(type(data).__name__) if type(data) in (bool, int, float, str) else Unknown(origin="str"))


def _binding(name: Any) -> Handler:
    def handler(py: Machine, call: Call) -> Value | None:
        function = call.first("").data
        return Value(replace(function, binding=name)) if isinstance(function, Function) else None

    return handler


HANDLERS |= {name: _binding(name) for name in ("staticmethod", "classmethod", "property")}


@_handles("property.setter")
def _with_setter(py: Machine, call: Call) -> Value | None:
    getter, setter = (each.data for each in call.arguments)
    return Value(replace(getter, setter=setter)) if isinstance(setter, Function) else None


@_handles("abc.abstractmethod", "typing.final", "typing.override", "typing.no_type_check", "<unchanged>")
def _unchanged(py: Machine, call: Call) -> Value:
    return call.first("")


HANDLERS["typing.cast"] = lambda py, call: call.arguments[1] if len(call.arguments) == 2 else None
HANDLERS["functools.wraps"] = lambda py, call: Value(Name("<unchanged>"))


@_handles("functools.partial")
def _partial(py: Machine, call: Call) -> Value | None:
    return Value(Partial(call.arguments[0], tuple(call.arguments[1:]), call.keywords)) if call.arguments else None


@_handles("types.SimpleNamespace", "argparse.Namespace")
def _namespace(py: Machine, call: Call) -> Value:
    return Value(Thing("Namespace", dict(call.keywords)))


@_handles("dataclasses.dataclass")
def _dataclass(py: Machine, call: Call) -> Value | None:
    if not call.arguments:
        return Value(Name("dataclasses.dataclass")) if "init" not in call.keywords else None
    if isinstance(kind := call.arguments[0].data, Class):
        kind.is_record = True
    return call.arguments[0]


@_handles("dataclasses.field", "pydantic.Field")
def _field(py: Machine, call: Call) -> Value | None:
    return None if "alias" in call.keywords else Value(Field("Field", call.named("default"), call.spot))


@_handles("dataclasses.fields")
def _fields(py: Machine, call: Call) -> Value:
    data = call.first("").data
    kind = data.of if isinstance(data, Instance) else data
    if not isinstance(kind, Class) or kind.imported:
        return Value(Unknown(origin="dataclasses"))
    rest = Value(Unknown(is_optional=True))
    names = objects.record_fields(kind)
    return Value(Items((Value(Thing("Field", {"name": Value(name), REST: rest})) for name in names), "tuple"))


@_handles("dataclasses.replace")
def _replaced(py: Machine, call: Call) -> Value | None:
    made = call.first("").data
    if not isinstance(made, Instance) or made.of.imported:
        return None
    kept = {name: each for name, each in made.fields.items() if name in objects.record_fields(made.of) or name == REST}
    return objects.construct(py, made.of, Call([], kept | updated(kept, call.keywords, call.spot), call.spot))


def _copy(py: Machine, value: Value, spot: Spot, copies: dict[object, Any] | None, as_dicts: bool = False) -> Value:
    """`copies` has those made so far, or is None for a shallow copy."""

    def inner(held: Value) -> Value:
        return held if copies is None else _copy(py, held, spot, copies, as_dicts)

    data, memo = seen_through(value).data, {} if copies is None else copies
    if isinstance(library_part(data), Foreign):
        return special(py, value, "__copy__" if copies is None else "__deepcopy__", [], spot) or _lost(py, value, spot)
    if not (isinstance(data, Items | Table) or type(data) in (Thing, Instance)):
        return value
    if data not in memo:
        py.spend(1 + len(getattr(data, "fields", data)) // 8, spot.at)
        if isinstance(data, Items):
            memo[data] = made = Items((), data.kind)
            made.extend(map(inner, data))
        elif isinstance(data, Table) or (as_dicts and isinstance(data, Instance) and data.of.is_record):
            names = data if isinstance(data, Table) else (*objects.record_fields(data.of), REST)
            source, memo[data] = data if isinstance(data, Table) else data.fields, Table()
            memo[data].update({name: inner(source[name]) for name in names if name in source})
        else:
            memo[data] = replace(data, fields={}, born=Table().born)
            memo[data].fields.update({name: inner(each) for name, each in data.fields.items()})
    return value._replace(data=memo[data])


def _lost(py: Machine, value: Value, spot: Spot) -> Value:
    py.escape([value], spot)
    return one_of([value])


HANDLERS["copy.copy"] = lambda py, call: _copy(py, call.first("x"), call.spot, None)
HANDLERS["copy.deepcopy"] = lambda py, call: _copy(py, call.first("x"), call.spot, {})
HANDLERS["dataclasses.asdict"] = lambda py, call: (
    Value(Unknown()) if call.keywords or isinstance(library_part(call.first("obj").data), Foreign)
    else _copy(py, call.first("obj"), call.spot, {}, as_dicts=True)
)  # fmt: skip


def is_builtin(name: str) -> bool:
    return hasattr(builtins, name)


def exception_matches(raised: Value | None, caught: Value) -> bool | None:
    """`raised` is None for whatever a library could raise."""
    if isinstance(caught.data, Items):
        answers = {exception_matches(raised, each) for each in caught.data}
        return True if True in answers else None if None in answers else False
    handled = getattr(builtins, caught.data.dotted, None) if isinstance(caught.data, Name) else None
    if handled is BaseException or (raised is None and handled is Exception):
        return True
    name = getattr(raised.data, "origin", getattr(raised.data, "dotted", "")) if raised else ""
    kind = getattr(builtins, name, None)
    return issubclass(kind, handled) if isinstance(kind, type) and isinstance(handled, type) else None
