"""Python's operators and subscripts, on values as far as they are known."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vramfit.errors import VramfitError
from vramfit.readers.scripts.python.journal import merged
from vramfit.readers.scripts.python.machine import Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    ENTRIES,
    REST,
    SCALARS,
    Class,
    Fork,
    Instance,
    Items,
    Name,
    Table,
    Unknown,
    Value,
    any_number_of,
    constant_of,
    fork_of,
    guessed,
    held_by,
    is_dict,
    is_known,
    is_list,
    is_optional,
    one_of,
    present,
    real,
    wrapped,
)

MAX_INTEGER_BITS = 4096
MAX_ITEMS = 5000  # in a text or a list; a longer one is unknown
NO_KEY = object()
_FAILURES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_WIDE = re.compile(r"[0-9]{4}|%[^a-z%]*\*|:[^}]*\{")  # in a format, it could make a very long text
OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitOr: operator.or_, ast.BitAnd: operator.and_},
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    **{ast.Eq: operator.eq, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}


def bounded(data: Any, spot: Spot) -> Value:
    if isinstance(data, int) and data.bit_length() > MAX_INTEGER_BITS:
        raise _too_large(spot)
    is_long = isinstance(data, str | list | tuple | set | dict) and len(data) > MAX_ITEMS
    return Value(Unknown(origin="str" if isinstance(data, str) else "")) if is_long else wrapped(data)


def _too_large(spot: Spot) -> VramfitError:
    return VramfitError(f"{spot.place}: this number is over the limit of {MAX_INTEGER_BITS:,} bits.")


def is_wide(text: object) -> bool:
    return isinstance(text, str) and bool(_WIDE.search(text))


def computed(
    py: Machine, function: Callable[..., Any], values: Sequence[Value], spot: Spot, named: Mapping[str, Value] = {}
) -> Value:
    """For a function that changes nothing, and whose result shares nothing with its arguments."""
    try:
        arguments, keywords = [real(each) for each in values], {key: real(each) for key, each in named.items()}
    except (TypeError, ValueError):
        return Value(Unknown(_guess(function, values, spot) if not named else None, fork=_fork_within(values)))
    try:
        return bounded(function(*arguments, **keywords), spot)
    except _FAILURES as error:
        return py.fail_or_unknown(type(error).__name__)


def _fork_within(values: Sequence[Value]) -> Fork | None:
    return fork_of([*values, *(held for each in values for held in held_by(each.data) if isinstance(each.data, list))])


def _guess(function: Callable[..., Any], values: Sequence[Value], spot: Spot) -> Value | None:
    guesses = [guessed(each).data for each in values]
    is_small = all(isinstance(each, int | float) and abs(each) < 2**32 for each in guesses)
    if not (function in (int, float, str) or (is_small and function not in (operator.pow, operator.lshift, range))):
        return None
    try:
        return bounded(function(*guesses), spot) if all(isinstance(each, SCALARS) for each in guesses) else None
    except _FAILURES:
        return None


def joined(*parts: Sequence[Value]) -> list[Value]:
    """One list after another. Whatever follows one of an unknown length is at no known place."""
    members = [each for part in parts for each in part]
    end = next((at for at, each in enumerate(members) if is_optional(each)), MAX_ITEMS)
    return [*members[:end], any_number_of(members[end:])] if members[end:] else members


def updated(entries: Mapping[Any, Value], over: Mapping[Any, Value], spot: Spot) -> dict[Any, Value]:
    """The entries that change when `over` is written over them."""
    changes = {}
    if rest := over.get(REST):
        changes = {key: _or_else(rest, old, spot) for key, old in entries.items()}
    for key, value in over.items():
        old = entries.get(key) or entries.get(REST)
        changes[key] = _or_else(value, old, spot) if old and is_optional(value) else value
    return changes


def _or_else(optional: Value, old: Value, spot: Spot) -> Value:
    """An entry that may be absent, or else the old one."""
    either: Value = merged(old, present(optional), spot)
    return either._replace(site=optional.site or optional.spot or spot)


def operate(py: Machine, op: ast.AST, values: Sequence[Value], spot: Spot) -> Value:
    left, right = values[0].data, values[-1].data
    if isinstance(op, ast.Pow | ast.LShift) and isinstance(left, int) and isinstance(right, int):
        if (right * (abs(left).bit_length() - 1) if isinstance(op, ast.Pow) else right) > MAX_INTEGER_BITS:
            raise _too_large(spot)
    elif isinstance(op, ast.Mult) and any(isinstance(each, str | list) for each in (left, right)):
        repeated, times = (left, right) if isinstance(left, str | list) else (right, left)
        if not (isinstance(times, int) and len(repeated) * abs(times) <= MAX_ITEMS and abs(times) <= MAX_ITEMS):
            return one_of(values)
        if isinstance(repeated, Items):
            return Value(Items(joined(*[repeated] * times), repeated.kind))
    elif isinstance(op, ast.Mod) and is_wide(left):
        return Value(Unknown())
    elif isinstance(op, ast.Add) and isinstance(left, Items) and isinstance(right, Items) and left.kind == right.kind:
        return Value(Items(joined(left, right), left.kind))
    elif isinstance(op, ast.BitOr) and isinstance(left, dict) and isinstance(right, dict):
        return Value(Table(left | updated(left, right, spot)))
    result = computed(py, OPERATORS[type(op)], values, spot)
    if isinstance(result.data, Unknown) and not result.data.guess:
        origins = (getattr(each.data, "origin", "") for each in values)
        return one_of([*values, result], origin=next(filter(None, origins), ""))
    return result


def _is_identical(left: Any, right: Any) -> bool | None:
    if any(not is_known(each) or (isinstance(each, Name) and not constant_of(each)) for each in (left, right)):
        return None
    if isinstance(left, Name) and isinstance(right, Name):
        return constant_of(left) == constant_of(right)
    if type(left) is type(right) and isinstance(left, SCALARS) and not isinstance(left, bool | None):
        return None if left == right else False  # whether equal numbers or texts are one object is up to Python
    if all(isinstance(each, Items) and each.kind == "tuple" for each in (left, right)):
        return None  # and so for tuples
    return left is right


def is_equal(left: Value, right: Value) -> bool | None:
    try:
        return bool(real(left) == real(right))
    except (TypeError, ValueError):
        pair = (left.data, right.data)
    if all(isinstance(each, Instance) and each.of.kind and "_value_" in each.fields for each in pair):  # of an Enum
        return pair[0] is pair[1]
    is_mapping = (isinstance(each, Table) or ENTRIES in getattr(each, "fields", ()) for each in pair)
    if any(is_mapping) and any(isinstance(each, SCALARS) for each in pair):
        return False
    is_dtype = [isinstance(each, Name) and each.dotted.startswith("torch.") for each in pair]
    by_identity = None in pair or all(isinstance(each, Name | Class) for each in pair)
    if by_identity or (any(is_dtype) and any(isinstance(each, SCALARS) for each in pair)):
        return _is_identical(*pair)
    return None


def key_of(value: Value) -> Any:
    """NO_KEY where it is not known."""
    try:
        hash(key := real(value))
    except (TypeError, ValueError):
        return NO_KEY
    return key


def contains(whole: Value, part: Value) -> bool | None:
    data = whole.data
    if isinstance(data, dict):
        if (key := key_of(part)) is NO_KEY:
            return None if data else False
        return (None if is_optional(data[key]) else True) if key in data else None if REST in data else False
    if isinstance(data, Items) and data.kind != "iterator":
        answers = {is_equal(each, part) for each in data}
        return True if True in answers else None if None in answers else False
    return part.data in data if isinstance(data, str) and isinstance(part.data, str) else None


def compare(py: Machine, op: ast.cmpop, left: Value, right: Value, spot: Spot) -> Value:
    if isinstance(op, ast.Is | ast.IsNot):
        holds = _is_identical(left.data, right.data)
    elif isinstance(op, ast.In | ast.NotIn):
        holds = contains(right, left)
    elif isinstance(op, ast.Eq | ast.NotEq):
        holds = is_equal(left, right)
    else:
        return computed(py, OPERATORS[type(op)], [left, right], spot)
    if holds is None:
        return Value(Unknown(fork=fork_of([left, right])))
    return Value(holds != isinstance(op, ast.IsNot | ast.NotIn | ast.NotEq))


def entry_of(table: Mapping[Any, Value], key: Value) -> Value | None:
    """It is optional where the key may be absent, and None where it surely is."""
    if (known := key_of(key)) is not NO_KEY:
        return table.get(known) or table.get(REST)
    guess = table.get(key_of(guessed(key)))
    return one_of([*table.values(), key], guess=guess, is_optional=True) if table else None


def item_of(py: Machine, whole: Value, key: Value | slice, spot: Spot) -> Value:
    """Of a text, a list or a dict. A slice holds Values."""
    data = whole.data
    if isinstance(key, slice):
        limits = [key.start, key.stop, key.step]
        if isinstance(data, str):
            return computed(py, lambda text, *ends: text[slice(*ends)], [whole, *limits], spot)
        if not isinstance(data, Items):
            return one_of([whole])
        ends = [each.data for each in limits]
        if not all(isinstance(each, int | None) for each in ends) or ends[2] == 0:
            return Value(Items([any_number_of([*data, *limits])], data.kind))
        if is_list(data):
            return Value(Items(data[slice(*ends)], data.kind))
        is_tail = ends[1:] == [None, None] and 0 <= (ends[0] or 0) < len(data)
        return Value(Items(data[ends[0] :] if is_tail else [any_number_of(data)], data.kind))
    if isinstance(data, dict):
        if (found := entry_of(data, key)) is None:
            return py.fail_or_unknown("KeyError")
        return present(found)
    if isinstance(data, Items):
        index = key.data
        if not (isinstance(index, int) and (is_list(data) or 0 <= index < len(data) - 1)):
            return one_of([*data, key])
        return data[index] if -len(data) <= index < len(data) else py.fail_or_unknown("IndexError")
    return computed(py, operator.getitem, [whole, key], spot)


def members_of(value: Value) -> list[Value] | None:
    """What iterating a text, a list or a dict gives. None for anything else."""
    data = value.data
    if isinstance(data, dict):
        return [wrapped(key) for key in data] if is_dict(data) else [Value(Unknown(is_optional=True))]
    return list(map(Value, data)) if isinstance(data, str) else list(data) if isinstance(data, list) else None
