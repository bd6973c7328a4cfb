"""Follows a script's statements, and calls of each kind of value. Nothing is imported, opened or run."""

import ast
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from vramfit.readers.scripts.python import containers, objects
from vramfit.readers.scripts.python.escapes import Escapes, forget_names
from vramfit.readers.scripts.python.expressions import EXPRESSIONS, item_of, set_item
from vramfit.readers.scripts.python.imports import Modules
from vramfit.readers.scripts.python.journal import Dead
from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.operators import bounded, updated
from vramfit.readers.scripts.python.standard import call_standard
from vramfit.readers.scripts.python.statements import STATEMENTS
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import (
    NONE,
    SCALARS,
    Class,
    Function,
    Holder,
    Instance,
    Items,
    Method,
    Name,
    Partial,
    Table,
    Thing,
    Unknown,
    Value,
    earliest,
    guessed,
    one_of,
    present,
    summarized,
)

_MOST_REENTRIES = 8  # of a function that calls itself
_OF_A_PATH = ("parent", "name", "stem", "suffix", "parts")


class Interpreter(Machine):
    def __init__(self, source: Source, library: Library, choices: Mapping[Hashable, int]) -> None:
        super().__init__(source, library, choices)
        self._escapes, modules = Escapes(self), Modules(self)
        self._statements: dict[type, Callable[[Machine, Any], object]] = STATEMENTS | {
            ast.Import: modules.plain_import,
            ast.ImportFrom: modules.from_import,
        }
        self._entered_at: dict[ast.AST, tuple[int, int]] = {}  # the open branches and the steps, as each function began
        self._registered: dict[ast.AST, tuple[Value, Spot]] = {}  # with an unknown decorator, and not called since

    def run(self, source: Source, module: ast.Module) -> bool:
        """A script, or one cell. An exception ends only that. Returns whether it can reach its end."""
        with self.within(self.main, source), suppress(Dead):
            self.block(module.body)
            return True
        return False

    def finish(self) -> None:
        """An unknown decorator may have registered its function, for a library to call."""
        while self._registered:
            function, spot = self._registered.popitem()[1]
            with suppress(Dead):
                self.escape([function], spot)

    def block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            self.step(self._statements.get(type(node), _not_followed), node)

    def value(self, node: ast.expr | None) -> Value:
        if node is None:
            return NONE
        found: Value = self.step(EXPRESSIONS.get(type(node), _not_followed), node)
        if isinstance(found.data, Unknown) and self.exits and not isinstance(node, ast.Name):
            self.may_raise()
        return summarized(found if found.spot else found._replace(spot=self.spot(node)))

    def escape(self, values: list[Value], spot: Spot) -> None:
        self._escapes.escape(values, spot)

    def skip(self, function: Function, spot: Spot) -> None:
        forget_names(self, self._escapes, function, spot)

    def lend(self, values: list[Value]) -> None:
        self._escapes.lend(values)

    def forget(self, holder: Holder, spot: Spot) -> None:
        self._escapes.forget(holder, Value(Unknown(), spot, spot))

    def call_back(self, callee: Value, spot: Spot, argument: Value | None = None) -> Value:
        return self._escapes.call_back(callee, spot, argument)

    def attribute(self, owner: Value, name: str, spot: Spot) -> Value:
        data = owner.data
        if isinstance(data, Name):
            return self.imported(f"{data.dotted}.{name}")
        if isinstance(data, Thing):
            found = objects.attribute_of(self, owner, name, spot)
            return present(found) if found else self.fail_or_unknown("AttributeError")
        if isinstance(data, PurePath) and name in (*_OF_A_PATH, "parents"):
            return bounded(tuple(data.parents) if name == "parents" else getattr(data, name), spot)
        if isinstance(data, (*SCALARS, list, dict)):
            return Value(Method(owner, name))
        if isinstance(data, Function) and name == "setter":
            return Value(Partial(Value(Name("property.setter")), (owner,)))
        guess = guessed(owner).data
        known = guess.fields.get(name) if isinstance(guess, Thing) else None
        known = Value(Name(f"{guess.dotted}.{name}"[-200:])) if isinstance(guess, Name) else known
        origin = f"{getattr(data, 'origin', '')}.{name}"
        return one_of(
            [owner], guess=known, origin=origin if len(origin) < 200 else f"{origin.partition('.')[0]}.{name}"
        )

    def call(self, callee: Value, call: Call) -> Value:
        data = callee.data
        if isinstance(data, Function):
            return self._call_function(data, call)
        if isinstance(data, Partial):
            keywords = data.keywords | updated(data.keywords, call.keywords, call.spot)
            return self.call(
                data.callee, call._replace(arguments=[*data.arguments, *call.arguments], keywords=keywords)
            )
        if isinstance(data, Class):
            return objects.construct(self, data, call)
        if isinstance(data, Name):
            found = self.library.call(self, data.dotted, call) or call_standard(self, data.dotted, call)
            return found or self._unfollowed(callee, data.dotted, call)
        if isinstance(data, Method):
            return self._call_method(data.owner, data.name, call) or self._unfollowed(callee, f".{data.name}", call)
        if isinstance(data, Thing):
            base = objects.library_part(data)
            is_own = isinstance(data, Instance) and objects.member_of(data.of.ancestors, "__call__")
            if isinstance(base, Foreign) and not is_own:
                return self.call(Value(Method(Value(base), "__call__")), call)
            own = objects.attribute_of(self, callee, "__call__", call.spot)
            return self.call(present(own), call) if own else self.fail_or_unknown("TypeError")
        return self._call_unknown(callee, call) if isinstance(data, Unknown) else self.fail_or_unknown("TypeError")

    def _call_method(self, owner: Value, name: str, call: Call) -> Value | None:
        data = owner.data
        if isinstance(data, Foreign):
            return data.method(self, name, call)
        if name == "__getitem__" and len(call.arguments) == 1:
            return item_of(self, owner, call.arguments[0], call.spot)
        if name in ("__setitem__", "__delitem__") and call.arguments:
            set_item(self, owner, call.arguments[0], next(iter(call.arguments[1:]), None), call.spot)
            return NONE
        if isinstance(data, Table):
            return containers.of_dict(self, data, name, call)
        if isinstance(data, Items):
            return containers.of_list(self, data, name, call)
        return containers.of_scalar(self, owner, name, call)

    def _call_unknown(self, callee: Value, call: Call) -> Value:
        data = callee.data
        if found := self.library.call(self, data.origin, call._replace(receiver=callee)) if data.origin else None:
            return found
        is_own = any(isinstance(each, Function | Partial | Thing) for each in data.reaches)
        if is_own or isinstance(guessed(callee).data, Name):
            self.undecided = earliest(self.undecided, data.fork)
        guesses: list[Value] = []
        if isinstance((guess := guessed(callee)).data, Name):  # so that a run is found, even if it is in doubt
            self.repeat(call.spot, lambda: guesses.append(self.call(guess, call)) if not guesses else None)
        result = self._unfollowed(callee, data.origin, call)
        return one_of([result, *guesses], guess=guesses[0]) if guesses else result

    def _unfollowed(self, callee: Value, dotted: str, call: Call) -> Value:
        if call.decorates:
            for each in _functions_in(call.first("")):
                self._registered[each.node] = Value(each), call.spot
            return one_of([callee, *call.values], guess=call.first(""))
        self.may_raise()
        return self._escapes.unfollowed(callee, dotted, call)

    def _call_function(self, function: Function, call: Call) -> Value:
        node = function.node
        self._registered.pop(node, None)
        if _runs_later(node) and not function.is_resumed:  # its body runs bit by bit, whenever its user asks for more
            resumed = Value(Partial(Value(replace(function, is_resumed=True)), tuple(call.arguments), call.keywords))
            return one_of([self.call_back(resumed, call.spot), resumed], origin="<generator>")
        depth, entries = len(self.journal.forks), sum(each.node is node for each, _ in self.calls)
        if not entries:
            self._entered_at[node] = depth, self.steps
        first_depth, began = self._entered_at[node]
        if entries and (entries >= _MOST_REENTRIES or depth > first_depth or not self.unrolls(began)):
            self.skip(function, call.spot)
            self.escape(call.values, call.spot)
            return one_of(call.values)
        return objects.run_function(self, function, call)


def _functions_in(value: Value) -> Iterator[Function]:
    found = value.data.reaches if isinstance(value.data, Unknown) else [value.data]
    return (each for each in found if isinstance(each, Function))


@lru_cache(maxsize=1024)
def _runs_later(node: ast.AST) -> bool:
    """Whether it is a generator or a coroutine."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        if isinstance(each := pending.pop(), ast.Yield | ast.YieldFrom):
            return True
        pending += [] if isinstance(each, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(each)
    return isinstance(node, ast.AsyncFunctionDef)


def _not_followed(py: Machine, node: ast.AST) -> Value:
    """Syntax of a newer Python."""
    spot = py.spot(node)
    if type(node).__name__ != "TypeAlias":
        py.escape([Value(py.scope), Value(py.main)], spot)
        py.gaps.setdefault(type(node).__name__, spot)
    return Value(Unknown())
