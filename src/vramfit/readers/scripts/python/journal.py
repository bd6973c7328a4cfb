"""Every change that a script makes, kept so that the paths through a branch can be taken in turn and then merged."""

import operator
from dataclasses import replace
from typing import Any

from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    SCALARS,
    Fork,
    Holder,
    Items,
    Name,
    Scope,
    Thing,
    Unknown,
    Vague,
    Value,
    any_number_of,
    earliest,
    fork_of,
    guess_among,
    is_list,
    is_optional,
    now,
    reached,
)

WHOLE = object()  # the key under which a list is changed
_MOST_NESTING = 3  # of tuples that are merged member by member
Slot = tuple[Holder, Any]


class Dead(Exception):
    """The path that is being followed goes no further."""


def read(holder: Holder, key: Any) -> Value | None:
    if isinstance(holder, Items):
        return Value(list(holder))
    return (holder.fields if isinstance(holder, Thing) else holder).get(key)


class Journal:
    def __init__(self) -> None:
        self.log: list[tuple[Slot, Value | None]] = []  # each slot that was changed, with what it held before
        self.forks: list[Fork | None] = []  # the branches that are open. None for one that cannot be chosen

    def store(self, holder: Holder, key: Any, value: Value | None) -> None:
        """None deletes."""
        self.log.append(((holder, key), read(holder, key)))
        if isinstance(holder, Items):
            holder[:] = value.data if value else ()
        elif value is None:
            (holder.fields if isinstance(holder, Thing) else holder).pop(key, None)
        else:
            (holder.fields if isinstance(holder, Thing) else holder)[key] = value

    def fill(self, items: Items, members: list[Value]) -> None:
        self.store(items, WHOLE, Value(members))


class Join:
    """A place that several paths lead to: the end of a branch, a loop or a call, or an exception's handler."""

    def __init__(self, journal: Journal, spot: Spot) -> None:
        self._journal, self._spot, self._cursor, self._depth = journal, spot, len(journal.log), len(journal.forks)
        self._before: dict[Slot, Value | None] = {}
        self._changed: dict[Slot, None] = {}  # since the last arrival
        self._merged: dict[Slot, Value | None] = {}
        self._fork: Fork | None = None
        self._last_arrival = -1
        self._is_current = False
        self.born, self.arrivals = now(), 0

    def _catch_up(self) -> None:
        for slot, old in self._journal.log[self._cursor :]:
            self._before.setdefault(slot, old)
            self._changed[slot] = None
        self._cursor = len(self._journal.log)

    def arrive(self) -> None:
        """The present state is one of those that reach this place."""
        forks = self._journal.forks[self._depth :]
        self.arrivals += 1
        if self.arrivals == 1 and not forks:  # no other path is left to try
            self._is_current = True
            return
        self._fork = earliest(self._fork, *forks)
        self._catch_up()
        for slot in self._changed:
            value = read(*slot)
            if slot[0].born < self._last_arrival:  # the earlier paths have this object too
                value = self._merge(slot[0], self._merged.get(slot, self._before[slot]), value)
            self._merged[slot] = value
        self._changed.clear()
        self._last_arrival = now()

    def _merge(self, holder: Holder, first: Value | None, second: Value | None) -> Value | None:
        if isinstance(holder, Items) and first and second:
            return Value(_merged_lists(first.data, second.data, self._spot, self._fork))
        if first is second or (isinstance(holder, Scope) and not (first and second)):
            # Using a variable would fail on the path that lacks it.
            return first or second
        return merged(first, second, self._spot, self._fork)

    def rewind(self) -> None:
        """Back to the state at the start. What a path made itself needs no taking back."""
        self._catch_up()
        for slot, old in self._before.items():
            if slot[0].born < self.born:
                self._restore(slot, old)

    def settle(self) -> None:
        """Go on from all the states that arrived. Whatever they disagree on is unknown."""
        if not self.arrivals:
            raise Dead
        if not self._is_current:
            self._catch_up()
            for slot, old in self._before.items():
                if slot in self._merged or slot[0].born < self._last_arrival:
                    self._restore(slot, self._merged.get(slot, old))

    def _restore(self, slot: Slot, value: Value | None) -> None:
        holder, key = slot
        if isinstance(holder, Items) and value:
            is_same = len(holder) == len(value.data) and all(map(operator.is_, holder, value.data))
        else:
            is_same = read(holder, key) is value
        if not is_same:
            self._journal.store(holder, key, value)

    def widened(self, began: int, since: int) -> list[Slot]:
        """After settling: the slots of which less is known than at the start, in objects made before `began`.

        That one could now hold an object made after `since` does not count, or a loop that makes them would not end.
        """
        return [
            slot
            for slot, old in self._before.items()
            if slot[0].born < began and _is_wider(slot[0], old, read(*slot), since)
        ]


def _is_wider(holder: Holder, old: Value | None, new: Value | None, since: int) -> bool:
    if old is None or new is None:
        return old is not new and not isinstance(holder, Scope)
    if isinstance(holder, Items):
        return _any_grew(old.data, new.data, since)
    return _grew(old, new, since)


def _any_grew(old: list[Value], new: list[Value], since: int) -> bool:
    return len(old) != len(new) or any(_grew(*pair, since) for pair in zip(old, new, strict=True))


def _grew(old: Value, new: Value, since: int) -> bool:
    if _are_tuples(old, new):
        return _any_grew(old.data, new.data, since)
    if not (isinstance(old.data, Unknown) and isinstance(new.data, Unknown)):
        return not _is_same(old.data, new.data)
    gained = new.data.reaches - old.data.reaches
    lost_origin = old.data.origin != new.data.origin
    return lost_origin or old.data.is_optional != new.data.is_optional or any(each.born < since for each in gained)


def _are_tuples(*values: Value) -> bool:
    return all(isinstance(each.data, Items) and each.data.kind == "tuple" for each in values)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, (*SCALARS, Name)) and one == other)


def _merged_lists(
    first: list[Value], second: list[Value], spot: Spot, fork: Fork | None, depth: int = 0
) -> list[Value]:
    if is_list(first) and is_list(second) and len(first) == len(second):
        return [merged(*pair, spot, fork, depth) for pair in zip(first, second, strict=True)]
    shared = min(len(each) - (not is_list(each)) for each in (first, second))
    rest = any_number_of([*first[shared:], *second[shared:]], spot)
    start = _merged_lists(first[:shared], second[:shared], spot, fork, depth)
    return [*start, rest._replace(data=replace(rest.data, fork=earliest(rest.data.fork, fork)))]


def _is_anything(data: object) -> bool:
    return isinstance(data, Unknown) and not data.reaches


def merged(first: Value | None, second: Value | None, spot: Spot, fork: Fork | None = None, depth: int = 0) -> Value:
    """What a slot holds after two paths meet. None stands for a key that is not set."""
    if first and second and _is_same(first.data, second.data):
        return first
    values = [each for each in (first, second) if each]
    if first and second and depth < _MOST_NESTING and _are_tuples(first, second):
        return Value(Items(_merged_lists(first.data, second.data, spot, fork, depth + 1), "tuple"), spot)
    guess, reaches = guess_among(values), reached(values)
    if any(isinstance(each, Vague) for each in reaches) and any(_is_anything(each.data) for each in values):
        reaches |= {Thing("other", call=spot)}  # so that the vague object is not taken to stand for both
    origins = {each.data.origin for each in values if isinstance(each.data, Unknown)}
    roots = {origin.partition(".")[0] for origin in origins}
    unknown = Unknown(
        guess,
        reaches,
        earliest(fork_of(values), fork if guess or reaches else None),
        origin=origins.pop() if len(origins) == 1 else roots.pop() if len(roots) == 1 else "",
        is_optional=len(values) == 1 or any(map(is_optional, values)),
    )
    return Value(unknown, spot if guess else values[0].spot or spot)
