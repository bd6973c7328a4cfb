"""The most tokens that a list or a tensor can hold, through the cuts, joins and padding of a script."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from vramfit.readers.scripts.python.expressions import assign
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.script import within
from vramfit.readers.scripts.values import (
    NONE,
    SCALARS,
    UNKNOWN,
    Items,
    Thing,
    Unknown,
    Vague,
    Value,
    any_number_of,
    fork_of,
    is_list,
    reached,
)

TOKEN, ROW, ROWS = "token", "row", "rows"  # what a Tokens is, where that is known
PADDED, JOINED = "padding", "joining"  # the ways in which a row gets longer than its sample
_SAME = (
    *("to", "cuda", "cpu", "clone", "copy", "__copy__", "__deepcopy__", "detach", "long", "int", "contiguous"),
    *("tolist", "numpy", "astype", "type", "masked_fill", "masked_fill_", "ne", "eq", "bool", "pin_memory", "flip"),
)
_SHORTENING = ("pop", "remove", "clear", "reverse", "__delitem__")


@dataclass(eq=False, repr=False, kw_only=True)
class Length(Thing):
    """A number that is at most `most`, less the lengths in `less`."""

    kind: str = "length"
    most: Value
    less: tuple["Length", ...] = ()
    parts: tuple["Length", ...] = ()  # of which it is the sum
    grown_by: str = ""

    @property
    def known(self) -> int | None:
        return self.most.data if type(self.most.data) is int else None


def unbounded(spot: Spot | None, grown_by: str = "") -> Length:
    return Length(most=Value(Unknown(), spot), grown_by=grown_by)


def up_to(most: Value, grown_by: str = "") -> Length:
    is_number = type(most.data) is int or isinstance(most.data, Unknown)
    return Length(most=most, grown_by=grown_by) if is_number else unbounded(most.spot, grown_by)


def _combined(lengths: Sequence[Length], combine: Callable[[list[int]], int]) -> Value | None:
    """Where one is not known, the first such. It keeps a bound only if they all have one."""
    first = next((each.most for each in lengths if each.known is None), None)
    if first is None or not first.data.most:
        return first
    bounds = [each.most.data.most if each.known is None else each.known for each in lengths]
    most = None if None in bounds else combine(bounds)
    return first._replace(data=replace(first.data, most=most, guess=Value(most, first.spot) if most else None))


@lru_cache(maxsize=256)
def _longest(lengths: frozenset[Length]) -> Length:
    """The same object for the same lengths, so that one that was subtracted is known again."""
    ordered = sorted(lengths, key=lambda each: each.born)
    most = _combined(ordered, max) or max(ordered, key=lambda each: each.known or 0).most
    grown_by = next((each.grown_by for each in ordered if each.grown_by), "")
    subtracted = {each.less for each in ordered if each.known != 0}
    return Length(most=most, less=subtracted.pop() if len(subtracted) == 1 else (), grown_by=grown_by)


def longest(lengths: Iterable[Length]) -> Length:
    distinct = frozenset(lengths)
    return _longest(distinct) if len(distinct) > 1 else next(iter(distinct))


def shorter(length: Length, limit: Length) -> Length:
    """Of two bounds that both hold."""
    if length.known is not None and (limit.known is None or length.known <= limit.known):
        return length if not fork_of([limit.most]) else limit
    return Length(most=limit.most, grown_by=length.grown_by)


def total(lengths: Sequence[Length], spot: Spot) -> Length:
    parts = [part for each in lengths if each.known != 0 for part in each.parts or (each,)]
    for filler in [each for each in parts if each.less]:
        if {*filler.less, filler} <= {*parts}:  # it fills what those leave of its limit
            filled = longest([total(filler.less, spot), Length(most=filler.most, grown_by=PADDED)])
            parts = [filled, *(each for each in parts if each not in (filler, *filler.less))]
    if len(parts) == 1:
        return parts[0]
    most = _combined(parts, sum) or Value(sum(each.known or 0 for each in parts), spot)
    return Length(most=most, parts=tuple(parts), grown_by=JOINED)


def length_of(value: Value, spot: Spot) -> Length:
    """Of a list of tokens, or of the longest in a list of them."""
    data = value.data
    if isinstance(data, Tokens):
        return data.length
    if is_list(data) and not any(isinstance(each.data, list) or _is_sequence(each.data) for each in data):
        return Length(most=Value(len(data), spot))
    members = reached(data if isinstance(data, list) else [value])
    if isinstance(data, list) and any(not reached([each]) and not isinstance(each.data, SCALARS) for each in data):
        return unbounded(value.spot or spot)
    if members and all(isinstance(each, Tokens | Items) and each is not data for each in members):
        return longest(each.length if isinstance(each, Tokens) else _nested(each, spot) for each in members)
    return up_to(Value(Unknown(fork=fork_of([value])), value.spot or spot))


def _nested(items: Items, spot: Spot) -> Length:
    is_deep = any(isinstance(each, Items) for each in reached(items))
    return unbounded(spot) if is_deep else length_of(Value(items), spot)


def _is_sequence(data: object) -> bool:
    return isinstance(data, Tokens) and data.shape != TOKEN


def _limit_in(value: Value) -> Length:
    return value.data.length if isinstance(value.data, Count) else up_to(value)


@dataclass(eq=False, repr=False, kw_only=True)
class Count(Vague, Foreign):
    """What len() gives for tokens, and arithmetic on that."""

    kind: str = "number"
    length: Length
    counted: "Tokens | None" = None
    outlives_calls = False

    def standing_for(self, objects: frozenset[Any]) -> "Count | None":
        is_alike = all(isinstance(each, Count) for each in objects)
        return Count(length=longest(each.length for each in objects)) if is_alike else None

    def forget(self, py: Machine, cause: Value) -> bool:
        return True

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        other, spot = call.first(""), call.spot
        if name in ("__mul__", "__rmul__") and is_list(other.data) and len(other.data) == 1:
            return Value(tokens(py, replace(self.length, parts=(), grown_by=PADDED), ROW))
        if name in ("__add__", "__radd__"):
            return Value(Count(length=Length(most=total([self.length, _limit_in(other)], spot).most)))
        if name not in ("__sub__", "__rsub__"):
            return UNKNOWN
        first, second = (Value(self), other) if name == "__sub__" else (other, Value(self))
        length = _limit_in(first)
        if isinstance(second.data, Count) and second.data.counted:
            less = second.data.length.parts or (second.data.length,)
            return Value(Count(length=Length(most=length.most, less=(*length.less, *less))))
        if type(second.data) is int and length.known is not None:
            return Value(Count(length=Length(most=Value(length.known - second.data, spot), less=length.less)))
        return UNKNOWN


def extreme(name: str, members: Sequence[Value]) -> Value:
    """max or min, where some are counts."""
    counts = [each.length for each in within(members, Count)]
    lengths = [*counts, *(up_to(each) for each in members if not reached([each]))]
    if name == "min" and any(each.known is not None for each in lengths) and not counts[1:]:
        return Value(
            Count(length=min((each for each in lengths if each.known is not None), key=lambda e: e.known or 0))
        )
    return Value(Count(length=longest(lengths)))


@dataclass(eq=False, repr=False, kw_only=True)
class Tokens(Vague, Foreign):
    """Its fields are its length and, in a loader's batch, the number of its rows."""

    kind: str = "tokens"
    shape: str = ""
    loops: int = 0  # of an unknown length, that were open when it was made
    sources: tuple["Tokens", ...] = ()  # of which it is one

    @property
    def length(self) -> Length:
        return longest(reached([self.fields["length"]]))

    def standing_for(self, objects: frozenset[Any]) -> "Tokens | None":
        """Anything that was merged with tokens is tokens too, of a length that is not known."""
        known = sorted((each for each in objects if isinstance(each, Tokens)), key=lambda each: each.born)
        lists = [each for each in objects if isinstance(each, Items)]
        others = [each for each in objects if type(each) is Thing and not each.fields]
        if len(known) + len(lists) + len(others) < len(objects) or any(map(reached, lists)):
            return None
        lengths = [each.length for each in known] + [unbounded(each.call) for each in others]
        lengths += [up_to(Value(len(each))) if is_list(each) else unbounded(None) for each in lists]
        batch = batch_of(known)
        shapes = {each.shape for each in known}
        return Tokens(
            fields={"length": Value(longest(lengths)), **({"batch": batch} if batch else {})},
            shape=shapes.pop() if len(shapes) == 1 else "",
            loops=0 if lists else min(each.loops for each in known),
            sources=tuple(known),
        )

    def like(self, py: Machine, length: Length | None = None, shape: str | None = None) -> Value:
        shape = self.shape if shape is None else shape
        return Value(tokens(py, length or self.length, shape, self.fields.get("batch")))

    def resize(self, py: Machine, change: Callable[[Length], Length]) -> None:
        py.journal.store(self, "length", Value(change(self.length)))
        for each in self.sources:
            each.resize(py, change)

    def forget(self, py: Machine, cause: Value) -> bool:
        if self.length.known is not None:
            self.resize(py, lambda _: unbounded(cause.spot, JOINED))
        return True

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name == "shape":
            count = Value(Count(length=self.length, counted=self))
            return Value(Items([count] if self.shape == ROW else [UNKNOWN, count], "tuple")) if self.shape else UNKNOWN
        return UNKNOWN if name in ("device", "dtype", "ndim", "length", "batch") else super().attribute(py, name, spot)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        other, spot = call.first(""), call.spot
        if name in _SAME:
            return self.like(py)
        if name in ("squeeze", "flatten", "unsqueeze") and "batch" not in self.fields:
            return self.like(py, shape=ROWS if name == "unsqueeze" else ROW)
        if name == "__len__":
            return UNKNOWN if self.shape == ROWS else Value(Count(length=self.length, counted=self))
        if name == "size" and other.data in (-1, 0 if self.shape == ROW else 1):
            return Value(Count(length=self.length, counted=self))
        if name == "__getitem__":
            return self._item(py, other, spot)
        if name in ("__iter__", "__members__"):  # what a list is extended by is a row, unless it is known not to be
            whole = self.like(py, shape=ROW).data if name == "__members__" and not self.shape else self
            return Value(Items([any_number_of([whole._member(py, spot)])], "iterator"))
        if name in ("__add__", "__radd__"):
            return self.like(py, joined_length(py, [Value(self), other], spot), ROW)
        if name in ("__setitem__", "append") and any(map(_is_sequence, within(call.arguments[-1:], Tokens))):
            row = length_of(call.arguments[-1], spot)  # one of its rows, or a stretch of its tokens
            if row is not self.length and (row.known is None or row.known > (self.length.known or 0)):
                grows = py.repeats > self.loops
                self.resize(py, lambda old: unbounded(spot, JOINED) if grows else longest([old, row]))
        elif name in ("append", "insert", "extend"):
            more = length_of(other, spot) if name == "extend" else up_to(Value(1))
            grows = py.repeats > self.loops
            self.resize(py, lambda old: unbounded(spot, JOINED) if grows else total([old, more], spot))
        elif name in ("repeat", "expand", "repeat_interleave", "tile"):
            return Value(tokens(py, unbounded(spot, JOINED), "", Value(Unknown(), spot)))
        elif name in ("__mul__", "__rmul__", "view", "reshape", "flatten"):
            return self.like(py, unbounded(spot, JOINED), "")
        return NONE if name in (*_SHORTENING, "__setitem__") else UNKNOWN

    def _member(self, py: Machine, spot: Spot) -> Value:
        is_token = self.shape in (ROW, TOKEN)
        return Value(tokens(py, unbounded(spot, JOINED), TOKEN) if is_token else tokens(py, self.length, ROW))

    def _item(self, py: Machine, key: Value, spot: Spot) -> Value:
        if is_list(key.data) and key.data:  # a tensor's rows, and then its columns
            return self.like(py, cut(py, self.length, key.data[-1], spot))
        if not is_slice(key):
            return self._member(py, spot) if self.shape != ROW else UNKNOWN
        return self.like(py) if self.shape == ROWS else self.like(py, cut(py, self.length, key, spot), ROW)


def batch_of(found: Iterable[Tokens]) -> Value | None:
    return next((each.fields["batch"] for each in found if "batch" in each.fields), None)


def tokens(py: Machine, length: Length, shape: str = "", batch: Value | None = None) -> Tokens:
    return Tokens(fields={"length": Value(length)} | ({"batch": batch} if batch else {}), shape=shape, loops=py.repeats)


def joined_length(py: Machine, parts: Sequence[Value], spot: Spot) -> Length:
    """One that a loop adds to on each turn has no bound."""
    if any(isinstance(each.data, Tokens) and each.data.sources and each.data.loops < py.repeats for each in parts):
        return unbounded(spot, JOINED)
    return total([length_of(each, spot) for each in parts], spot)


def is_slice(key: Value) -> bool:
    return isinstance(key.data, Thing) and key.data.kind == "slice"


def cut(py: Machine, length: Length, key: Value, spot: Spot) -> Length:
    if not is_slice(key):
        return length
    start, stop = key.data.fields["start"], key.data.fields["stop"]
    if isinstance(stop.data, Count) and (room := stop.data.length).less:
        taken = total(room.less, spot).known
        is_positive = taken is not None and room.known is not None and taken <= room.known
        return room if is_positive else length
    if width := _width(py, key.data.call):
        return shorter(length, up_to(width))
    if stop.data is None and type(start.data) is int and start.data < 0:
        return shorter(length, up_to(start._replace(data=-start.data)))
    is_from_the_end = stop.data is None or (type(stop.data) is int and stop.data < 0)
    return length if is_from_the_end else shorter(length, _limit_in(stop))


def _width(py: Machine, spot: Spot | None) -> Value | None:
    """Of [i : i + width], or of [: min(n, width)]."""
    node = spot.at if spot else None
    upper = node.upper if isinstance(node, ast.Slice) else None
    if isinstance(upper, ast.Call) and getattr(upper.func, "id", "") == "min":
        limits = [py.value(each) for each in upper.args if _is_pure(each)]
        return min((each for each in limits if type(each.data) is int), key=lambda each: each.data, default=None)
    if not (isinstance(node, ast.Slice) and node.lower and isinstance(node.upper, ast.BinOp)):
        return None
    is_window = isinstance(node.upper.op, ast.Add) and ast.dump(node.upper.left) == ast.dump(node.lower)
    return py.value(node.upper.right) if is_window and _is_pure(node.upper.right) else None


def _is_pure(node: ast.expr) -> bool:
    """Whether it can be evaluated once more."""
    return not any(isinstance(each, ast.Call | ast.NamedExpr | ast.Yield | ast.Await) for each in ast.walk(node))


def assume(py: Machine, test: ast.expr, holds: bool) -> None:
    """Past `if len(tokens) > limit`, one way has the limit."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        assume(py, test.operand, not holds)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for each in test.values:
            assume(py, each, holds)
    elif isinstance(test, ast.Compare) and (holds or len(test.ops) == 1):
        for left, op, right in zip([test.left, *test.comparators], test.ops, test.comparators, strict=False):
            if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                pair = (left, right) if isinstance(op, ast.Lt | ast.LtE) == holds else (right, left)
                _assume_below(py, *pair, is_strict=isinstance(op, ast.Lt | ast.Gt) == holds)


def _assume_below(py: Machine, small: ast.expr, large: ast.expr, *, is_strict: bool) -> None:
    is_count = isinstance(small, ast.Call) and getattr(small.func, "id", "") == "len" and len(small.args) == 1
    counted = small.args[0] if isinstance(small, ast.Call) and is_count else small
    if not (_is_pure(counted) and _is_pure(large)):
        return
    data = py.value(counted).data
    data = data if is_count else data.counted if isinstance(data, Count) else None
    if isinstance(data, Tokens) and data.shape != ROWS and type((limit := py.value(large)).data) is int:
        bound = up_to(limit._replace(data=limit.data - 1) if is_strict else limit)
        py.journal.store(data, "length", Value(shorter(data.length, bound)))
        # The other way may put a cut copy in this place. This way's must not be the object that both ways have.
        is_entry = isinstance(counted, ast.Subscript) and isinstance(py.value(counted.value).data, dict | Vague)
        if is_count and (isinstance(counted, ast.Name) or is_entry):
            same = Tokens(fields=dict(data.fields), shape=data.shape, loops=py.repeats, sources=(data,))
            assign(py, counted, Value(same))
