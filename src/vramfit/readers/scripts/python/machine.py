"""The state of a script that is being followed, the ways in which control can flow, and what a library plugs into."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from os.path import abspath
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.readers.scripts.python.journal import Dead, Join, Journal, Slot
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Fork,
    Function,
    Holder,
    Instance,
    Method,
    Name,
    Scope,
    Table,
    Thing,
    Unknown,
    Value,
    is_list,
    now,
    one_of,
    present,
    reached,
)

MAX_STEPS = 200_000
MAX_DEPTH = 100  # of expressions, statements and calls within each other


class OutOfSteps(VramfitError):
    pass


class Call(NamedTuple):
    arguments: list[Value]  # the last may stand for any number of them
    keywords: dict[str, Value]
    spot: Spot
    subclass: Instance | None = None  # the script's object, where this builds the library's part of it
    receiver: Value | None = None  # the unknown value that is called, where the dotted name is only its origin
    decorates: bool = False

    def named(self, *positions: str) -> dict[str, Value]:
        """Every argument by name, given the names of the first ones. Those that cannot be named are under REST."""
        known = self.arguments if is_list(self.arguments) else self.arguments[:-1]
        unnamed = self.arguments[min(len(known), len(positions)) :] if len(known) < len(self.arguments) else []
        rest = {REST: one_of(unnamed, self.spot, is_optional=True)} if unnamed else {}
        return rest | dict(zip(positions, known, strict=False)) | self.keywords

    def first(self, name: str) -> Value:
        named = self.named(name)
        return present(named.get(name) or named.get(REST) or NONE)

    @property
    def values(self) -> list[Value]:
        return [*self.arguments, *self.keywords.values()]

    @property
    def name(self) -> str:
        """As the script spells it."""
        written = Spot(self.spot.source, getattr(self.spot.at, "func", self.spot.at)).text
        return re.split(r"[^\w.]", written)[-1].lstrip(".")[-80:] or "that call"


@dataclass(eq=False, repr=False)
class Foreign(Thing):
    """A library's object. Whatever a subclass does not follow counts as unknown code that was handed the object."""

    def attribute(self, py: "Machine", name: str, spot: Spot) -> Value | None:
        """None if it surely has no such attribute."""
        return self.fields.get(name) or Value(Method(Value(self), name))

    def assign(self, py: "Machine", name: str, value: Value | None, spot: Spot) -> None:
        py.journal.store(self, name, value)

    def method(self, py: "Machine", name: str, call: Call) -> Value | None:
        """None for one that is not followed. Operators arrive as __call__, __getitem__, __iter__ and so on."""
        return None

    def shown(self, py: "Machine", function: str, call: Call) -> None:
        """It was given to a library's function that changes no settings, by its dotted name."""

    def forget(self, py: "Machine", cause: Value) -> bool:
        """Unknown code can reach it. Unless this returns True, every field becomes unknown."""
        return False


class Library:
    """What is known of imported names. Each hook does nothing until a subclass says more."""

    def module(self, py: "Machine", dotted: str, level: int) -> Source | None:
        """One of the project's own, as `py.source` would import it. A folder without __init__.py has empty text."""
        return None

    def is_installed(self, py: "Machine", dotted: str) -> bool | None:
        """Called for each import that is not the project's own. None where it depends on the machine."""
        return None

    def value(self, py: "Machine", dotted: str) -> Value | None:
        """Of a module's variable, such as sys.argv."""
        return None

    def patched(self, py: "Machine", dotted: str, value: Value, spot: Spot) -> None:
        """The script assigned to an attribute of something imported."""

    def call(self, py: "Machine", dotted: str, call: Call) -> Value | None:
        """None for a function that is not followed. For a method of an unknown value, `dotted` is its origin."""
        return None

    def method(self, py: "Machine", owner: Value, name: str, call: Call) -> Value | None:
        """Of a path, where the answer depends on the disk; or a slice of a list. It is told when a list grows."""
        return None

    def is_known(self, module: str) -> bool:
        """Whether `import *` from it leaves the script's own variables alone."""
        return False

    def is_harmless(self, dotted: str) -> bool:
        """Whether it leaves alone the lists, dicts and objects of the script's that it is given."""
        return False

    def escaped(self, py: "Machine", values: list[Value]) -> None:
        """Unknown code is given these."""

    def tested(self, py: "Machine", test: ast.expr) -> None:
        """A condition turned out to be unknown."""

    def assumed(self, py: "Machine", test: ast.expr, holds: bool) -> None:
        """One way of such a condition begins."""


@dataclass
class Exit:
    """Where return, break, continue or raise leads, or with `cleanup`, what they pass through on the way."""

    kind: str
    join: Join | None = None
    cleanup: Callable[[], None] | None = None
    catches: bool = True  # false for a `finally`, which hands an exception on
    ignores_chance: bool = False  # of a `try` that was chosen to succeed: only a `raise` reaches its handlers
    raised: list[Value | None] = field(default_factory=list)  # None for what a library or an unknown value could raise


class Machine(ABC):
    def __init__(self, source: Source, library: Library, choices: Mapping[Hashable, int]) -> None:
        self.source, self.library, self.journal, self._choices = source, library, Journal(), choices
        self.main = self.scope = Scope(
            "module", {"__name__": Value("__main__"), "__file__": Value(abspath(source.path))}
        )
        self.calls: list[tuple[Function, Scope]] = []  # those in progress
        self.exits: list[Exit] = []
        self.path: list[Spot | int] = []  # the calls and the turns of loops that led here
        self.patches = Table()  # what the script assigned to imported names, by dotted name
        self.contexts: list[Value] = []  # of the `with` statements in progress
        self.events: list[Any] = []  # the library's findings. A loop's are those of the turn that stands for all
        self.gaps: dict[str, Spot] = {}  # code that could have changed anything, in words
        self.bad_files: dict[Source, str] = {}  # that were loaded and gave no settings, each with its fault
        self.undecided: Fork | None = None  # the first that hid which function was called
        self.chosen: dict[Hashable, tuple[int, Spot]] = {}  # the way that was taken at each fork with a choice
        self.repeats = 0  # open loops of an unknown length
        self._seen_forks: set[Hashable] = set()
        self._spent = self._depth = 0

    @abstractmethod
    def value(self, node: ast.expr | None) -> Value: ...

    @abstractmethod
    def block(self, statements: list[ast.stmt]) -> None: ...

    @abstractmethod
    def call(self, callee: Value, call: Call) -> Value: ...

    @abstractmethod
    def attribute(self, owner: Value, name: str, spot: Spot) -> Value: ...

    @abstractmethod
    def escape(self, values: list[Value], spot: Spot) -> None:
        """Unknown code runs, and is given these. It may change all that they reach, now and whenever it runs again."""

    @abstractmethod
    def skip(self, function: Function, spot: Spot) -> None:
        """It runs and is not followed, so it may change all that it names outside itself."""

    @abstractmethod
    def lend(self, values: list[Value]) -> None:
        """These are put where unknown code could find them later."""

    @abstractmethod
    def forget(self, holder: Holder, spot: Spot) -> None:
        """Its own members may have been replaced, and others added."""

    @abstractmethod
    def call_back(self, callee: Value, spot: Spot, argument: Value | None = None) -> Value:
        """A library calls this any number of times. `argument` stands for each thing that it passes."""

    def spot(self, node: ast.AST) -> Spot:
        return Spot(self.source, node)

    def imported(self, dotted: str) -> Value:
        return self.patches.get(dotted) or self.library.value(self, dotted) or Value(Name(dotted[-200:]))

    @property
    def steps(self) -> int:
        """The work done so far, of which each change to a value is a part."""
        return self._spent + len(self.journal.log) // 2

    def unrolls(self, since: int) -> bool:
        """Whether a loop that began at this step is still followed turn by turn."""
        return self.steps < min(since + MAX_STEPS // 10, MAX_STEPS // 2)

    def spend(self, steps: int, node: ast.AST | tuple[int, int]) -> None:
        self._spent += steps
        if self.steps > MAX_STEPS:
            raise OutOfSteps(f"{Spot(self.source, node).place}: reading this takes over {MAX_STEPS:,} steps.")

    def step(self, handler: Callable[[Any, Any], Any], node: ast.AST) -> Any:
        self.spend(1, node)
        if self._depth >= MAX_DEPTH:
            raise VramfitError(f"{self.spot(node).place}: the code is nested more than {MAX_DEPTH} deep.")
        self._depth += 1
        try:
            return handler(self, node)
        finally:
            self._depth -= 1

    @contextmanager
    def within(self, scope: Scope, source: Source | None = None) -> Iterator[None]:
        outer = self.scope, self.source
        self.scope, self.source = scope, source or self.source
        try:
            yield
        finally:
            self.scope, self.source = outer

    def fork(self, spot: Spot, ways: int) -> tuple[Fork | None, int | None]:
        """With the way that was chosen for it. One that can be met more than once is not open to choice."""
        if self.repeats:
            return None, None
        key = tuple(each if isinstance(each, int) else _position(each) for each in (*self.path, spot, ways))
        if key in self._seen_forks:
            return None, None
        self._seen_forks.add(key)
        fork = Fork(key, ways, spot)
        if key in self._choices:
            self.chosen[key] = self._choices[key], spot
        return fork, self._choices.get(key)

    def either(self, spot: Spot, *ways: Callable[[], object]) -> None:
        """Exactly one of these happens."""
        fork, chosen = self.fork(spot, len(ways)) if ways[1:] else (None, 0)
        if chosen is not None:
            ways[chosen]()
            return
        join = Join(self.journal, spot)
        with pushed(self.journal.forks, fork):
            for way in ways:
                join.rewind()
                with suppress(Dead):
                    way()
                    join.arrive()
        join.settle()

    def choose(self, spot: Spot, *ways: Callable[[], Value]) -> Value:
        """The value of one of these."""
        result = Scope()
        self.either(spot, *(lambda way=way: self.journal.store(result, "", way()) for way in ways))
        return result.fields[""]

    def pick(self, name: str, spot: Spot, options: list[Value]) -> Value:
        """Any of these, for a sweep's parameter. One reading has the same in every turn of the sweep's loop."""
        key = name, _position(spot), len(options)
        if key not in self._choices:
            return Value(Unknown(options[0], reached(options), Fork(key, len(options), spot)), spot)
        self.chosen[key] = self._choices[key], spot
        return options[self._choices[key]]

    def repeat(self, spot: Spot, turn: Callable[[], object]) -> list[Slot]:
        """It happens any number of times, so it is followed until nothing more becomes unknown. Returns what did."""
        first_event, changed, began = len(self.events), list[Slot](), now()
        self.repeats += 1
        try:
            for number in count():
                del self.events[first_event:]
                join = Join(self.journal, spot)
                with pushed(self.journal.forks, None):
                    join.arrive()
                    with suppress(Dead):
                        turn()
                        join.arrive()
                join.settle()
                if not (widened := join.widened(join.born if number < 3 else began, began if number else now())):
                    break
                changed += widened
        finally:
            self.repeats -= 1
        return changed

    def until(self, kind: str, spot: Spot, body: Callable[[], object]) -> None:
        """Follow `body`, which a statement of this kind leaves early."""
        join = Join(self.journal, spot)
        with pushed(self.exits, Exit(kind, join)), suppress(Dead):
            body()
            join.arrive()
        join.settle()

    def leave(self, kind: str) -> None:
        """A return, break or continue."""
        exits = self.exits
        try:
            for index in reversed(range(len(exits))):
                if exits[index].kind == kind and (join := exits[index].join):
                    join.arrive()
                    break
                if cleanup := exits[index].cleanup:
                    self.exits = exits[:index]
                    cleanup()
        finally:
            self.exits = exits
        raise Dead

    def pause(self) -> None:
        """At a yield. The generator's user can see the present state, before any `finally` takes it back."""
        if join := next((each.join for each in reversed(self.exits) if each.kind == "return"), None):
            with pushed(self.journal.forks, None):
                join.arrive()

    def may_raise(self, error: Value | None = None) -> None:
        """The nearest handler can be reached from the present state."""
        handler = next((each for each in reversed(self.exits) if each.kind == "raise"), None)
        if handler and handler.join and (error or not handler.ignores_chance):
            handler.join.arrive()
            handler.raised.append(error)

    def fail(self, error: Value | str) -> Value:
        """Raise an exception, or the built-in one of this name."""
        self.may_raise(Value(Unknown(origin=error)) if isinstance(error, str) else error)
        raise Dead

    def fail_or_unknown(self, error: str) -> Value:
        """Python would stop here. If nothing handles that, the reader may be the one that erred, so it goes on."""
        is_handled = any(each.kind == "raise" and each.catches for each in self.exits)
        return self.fail(error) if is_handled else Value(Unknown())


@contextmanager
def pushed(stack: list[Any], item: object) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()


def _position(spot: Spot) -> tuple[object, ...]:
    at = spot.at
    place = at if isinstance(at, tuple) else (type(at), *(getattr(at, name, 0) for name in at._attributes))
    return spot.source.path, spot.source.cell, place
