"""What code that is not followed could do: change every object that it can reach, and call every function."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vramfit.readers.scripts.python.journal import WHOLE, Slot, read
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine, pushed
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    REST,
    Class,
    Function,
    Holder,
    Instance,
    Items,
    Name,
    Partial,
    Scope,
    Thing,
    Unknown,
    Value,
    fork_of,
    guess_among,
    held_by,
    one_of,
    reached,
)

# The standard library leaves its arguments alone, but for these. They change them, or run code elsewhere or later.
_CHANGING = (
    *("exec", "eval", "setattr", "delattr", "__import__", "globals", "locals", "vars", "object", "type", "super"),
    *("dict", "list", "set", "operator", "heapq", "bisect", "random.shuffle", "importlib", "runpy", "code", "ctypes"),
    *("threading", "multiprocessing", "concurrent", "asyncio", "atexit", "signal", "sched", "queue", "weakref"),
    *("argparse", "optparse", "unittest", "contextvars", "collections", "types", "sys.modules", "inspect", "builtins"),
)
# What these return may be, or hold, what they were given.
_PASSING_ON = ("itertools", "functools", "random", "copy", "contextlib", "typing", "dataclasses", "tqdm", "rich")
_FRESH = (
    "print",
    "str",
    "repr",
    "len",
    "int",
    "float",
    "bool",
    "format",
    "isinstance",
    "hasattr",
    "id",
    "hash",
    "open",
)
# Methods that only read, whatever they belong to; and those by which a container changes.
_READING = frozenset(
    [
        "debug",
        "info",
        "warning",
        "warn",
        "error",
        "exception",
        "critical",
        "log",
        "write",
        "writelines",
        "writerow",
        "writerows",
        "format",
        "join",
        "split",
        "strip",
        "startswith",
        "endswith",
        "lower",
        "upper",
        "replace",
        "encode",
        "decode",
        "get",
        "keys",
        "values",
        "items",
        "item",
        "tolist",
        "numel",
        "size",
        "dim",
    ]
)
_STORING = frozenset(
    [
        "append",
        "appendleft",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popitem",
        "remove",
        "clear",
        "sort",
        "reverse",
    ]
)


def _is_under(dotted: str, prefixes: tuple[str, ...]) -> bool:
    return any(dotted == each or dotted.startswith(f"{each}.") for each in prefixes)


def is_standard(dotted: str) -> bool:
    root = dotted.partition(".")[0]
    return root in sys.stdlib_module_names or hasattr(sys.modules["builtins"], root)


def is_code(value: Value) -> bool:
    """Unknown code is taken not to replace the script's functions, classes and imports."""
    return isinstance(value.data, Function | Class | Name | Scope)


class Escapes:
    def __init__(self, py: Machine) -> None:
        self._py = py
        self._exposed = Scope()  # slots and whole objects that unknown code keeps hold of. A branch can take that back
        self._lent: dict[Any, None] = {}
        self._cursor = 0  # in the journal, when unknown code last ran
        self._calling: list[object] = []
        self._escaped_functions: dict[object, Function | Partial] = {}  # those being followed

    def lend(self, values: list[Value]) -> None:
        self._lent |= dict.fromkeys(reached(values))

    def escape(self, values: list[Value], spot: Spot) -> None:
        py, cause = self._py, Value(Unknown(fork=fork_of(values)), spot, spot)
        rewritten = dict.fromkeys(slot for slot, _ in py.journal.log[self._cursor :])
        stale = {holder for holder, _ in rewritten if self._is_exposed((holder, REST))}
        for slot in filter(self._is_exposed, rewritten):
            self._forget_slot(slot, cause)
        pending, seen, functions = [*reached(values), *self._lent, *stale], set[object](), []
        self._lent = {}
        while pending:
            if (each := pending.pop()) in seen or (self._is_exposed((each, REST)) and each not in stale):
                continue
            seen.add(each)
            py.spend(1, spot.at)
            if isinstance(each, Function | Partial):
                functions.append(each)
                continue
            within = reached(held for held in held_by(each) if not (isinstance(each, Scope | Class) and is_code(held)))
            if not (isinstance(each, Foreign) and each.forget(py, cause)):
                self.forget(each, cause)
                self._expose((each, REST))
                pending += within
            functions += _methods_of(each)
        self._cursor = len(py.journal.log)
        if functions:
            self._run_later(sorted(functions, key=lambda each: each.born), spot)

    def _is_exposed(self, slot: Slot) -> bool:
        return slot in self._exposed.fields  # type: ignore[comparison-overlap]

    def _expose(self, slot: Slot) -> None:
        if not self._is_exposed(slot):
            self._py.journal.store(self._exposed, slot, Value(True))

    def _forget_slot(self, slot: Slot, cause: Value) -> None:
        holder, key = slot
        if isinstance(holder, Items):
            self.forget(holder, cause)
        elif key != REST:
            self._py.journal.store(holder, key, _forgotten([*filter(None, [read(holder, key)])], cause, holder))

    def forget(self, holder: Holder, cause: Value) -> None:
        """Its own members become unknown, and any may have been added or removed."""
        if isinstance(holder, Items):
            if holder.kind != "tuple":
                rest = _forgotten(list(holder), cause, holder)
                self._py.journal.store(holder, WHOLE, Value([rest._replace(data=replace(rest.data, guess=None))]))
            return
        entries = holder.fields if isinstance(holder, Thing) else holder
        anything = _forgotten([each for each in entries.values() if not is_code(each)], cause, holder).data
        for key, value in list(entries.items()):
            if key != REST and not (isinstance(holder, Scope | Class) and (is_code(value) or key.startswith("__"))):
                self._py.journal.store(holder, key, cause._replace(data=replace(anything, guess=guess_among([value]))))
        self._py.journal.store(holder, REST, cause._replace(data=replace(anything, guess=None, is_optional=True)))

    def _run_later(self, functions: list[Function | Partial], spot: Spot) -> None:
        """In any order, any number of times. What they change can change again whenever unknown code runs."""
        py, is_outermost = self._py, not self._escaped_functions
        for each in functions:
            self._escaped_functions.setdefault(_identity(each), each)
        if not is_outermost:  # the loop that is open takes them up
            return

        def turn() -> None:
            done = 0
            while done < len(self._escaped_functions):
                function, done = list(self._escaped_functions.values())[done], done + 1
                py.either(spot, lambda: self.lend([py.call(Value(function), _any_call(None, spot))]), lambda: None)  # noqa: B023

        try:
            for slot in py.repeat(spot, turn):
                if slot[0] is not self._exposed:
                    self._expose(slot)
        finally:
            self._escaped_functions = {}

    def call_back(self, callee: Value, spot: Spot, argument: Value | None) -> Value:
        py, identity, returned = self._py, _identity(callee.data)[0], list[Value]()
        if identity in self._calling:  # the loop that is open stands for this call too
            return one_of([callee], spot)
        with pushed(self._calling, identity):
            py.repeat(spot, lambda: returned.append(py.call(callee, _any_call(argument, spot))))
        return one_of(returned, spot)

    def unfollowed(self, callee: Value, dotted: str, call: Call) -> Value:
        """A call of something imported, or of an unknown value whose origin is `dotted`."""
        py, last, owners = self._py, dotted.rpartition(".")[2], reached([callee])
        is_method = not isinstance(callee.data, Name)
        is_harmless = py.library.is_harmless(dotted) or (is_standard(dotted) and not _is_under(dotted, _CHANGING))
        if is_method and last in _STORING and (owners or not py.library.is_harmless(dotted)):
            self.escape([callee], call.spot)
            self.lend(call.values)
            return one_of([callee, *call.values], origin=dotted)
        if not ((is_harmless and not owners) or (is_method and last in _READING)):
            if not (is_standard(dotted) or owners or dotted.startswith(".")):
                py.library.escaped(py, call.values)
            self.escape([callee, *call.values], call.spot)
            return one_of([callee, *call.values], origin=dotted)
        passes_on = _is_under(dotted, _PASSING_ON) or ("." not in dotted and dotted not in _FRESH) or last == "get"
        given = one_of(call.values if passes_on else [], origin=dotted)
        results = [callee, given]
        for each in _shown(call.values, py, call.spot):
            if isinstance(each, Foreign):
                each.shown(py, dotted, call)
            elif dotted not in _FRESH:
                results.append(py.call_back(Value(each), call.spot, given))
        return one_of(results if passes_on else [callee], origin=dotted)


def _any_call(argument: Value | None, spot: Spot) -> Call:
    origin = argument.data.origin if argument and isinstance(argument.data, Unknown) else ""
    rest = one_of(filter(None, [argument]), spot, is_optional=True, origin=origin)
    return Call([rest], {REST: rest}, spot)


def _identity(callee: object) -> tuple[object, ...]:
    """The same for a function that is defined or bound anew on each turn of a loop."""
    if isinstance(callee, Partial):
        return (
            *_identity(callee.callee.data),
            *(each.call for each in reached(callee.arguments) if isinstance(each, Thing)),
        )
    return (getattr(callee, "node", callee),)


def _forgotten(old: list[Value], cause: Value, holder: Holder) -> Value:
    unknown = Unknown(guess_among(old), reached(old), fork_of([cause, *old]))
    return cause._replace(data=replace(unknown, is_optional=not isinstance(holder, Scope)))


def _methods_of(data: object) -> Iterator[Partial]:
    """Unknown code that has one of the script's objects can call its methods."""
    if isinstance(data, Instance):
        members = {name: each for kind in data.of.ancestors[::-1] for name, each in kind.fields.items()}
        for name, member in members.items():
            if isinstance(member.data, Function) and name not in ("__init__", "__post_init__"):
                yield Partial(member, (Value(data),))


def _shown(values: list[Value], py: Machine, spot: Spot) -> list[Foreign | Function | Partial]:
    """The libraries' objects among these or in their lists and dicts, and the functions that are given directly."""
    found: list[Foreign | Function | Partial] = []
    pending, seen = list(direct := reached(values)), set[object]()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if isinstance(each, Foreign) or (isinstance(each, Function | Partial) and each in direct):
                found.append(each)
            elif isinstance(each, list | dict):
                py.spend(1 + len(each) // 32, spot.at)
                pending += reached(held_by(each))
    return sorted(found, key=lambda each: each.born)


def forget_names(py: Machine, escapes: Escapes, function: Function, spot: Spot) -> None:
    """For a function that is not followed: all that it names outside itself, and what those functions name."""
    pending, seen = [function], {function.node}
    while pending:
        function = pending.pop()
        nodes = list(ast.walk(function.node))
        py.spend(len(nodes) // 8, spot.at)
        assigned = {name for each in nodes if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
        for name in sorted({each.id for each in nodes if isinstance(each, ast.Name)} | assigned):
            scope: Scope | None = function.scope
            while scope:
                if name in assigned and (name in scope.fields or scope.outer is None):
                    old = [*filter(None, [scope.fields.get(name)])]
                    py.journal.store(scope, name, _forgotten(old, Value(Unknown(), spot, spot), scope))
                data = scope.get(name)
                if isinstance(data, Function) and data.node not in seen:
                    seen.add(data.node)
                    pending.append(data)
                elif name in scope.fields and not isinstance(data, Function):
                    escapes.escape([scope.fields[name]], spot)
                scope = scope.outer
