"""What the libraries' objects have in common, and the events that they note."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vramfit.doubt import Worst
from vramfit.errors import VramfitError
from vramfit.readers.scripts.found import Found, Weights
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.python.objects import library_part
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Function,
    Instance,
    Partial,
    Scope,
    Thing,
    Unknown,
    Value,
    any_number_of,
    earliest,
    guessed,
    held_by,
    reached,
    truth,
)
from vramfit.trainers.python.keywords import PYTHON, Keywords, extensions
from vramfit.trainers.python.signatures import doubtful

MODEL, TRAINER, LOOP = "model", "trainer", "loop"
DOUBT = "doubt "  # begins the key of a field that says what was done to the object, and is not followed
Kind = TypeVar("Kind")


def with_doubts(
    call: str, named: dict[str, Value], spot: Spot, libraries: Sequence[Keywords] = (), task: str = "sft"
) -> dict[str, Value]:
    """A call's keywords, and a doubt for each that none of the libraries' tables settles. By default, of all."""
    # A keyword that is off asks for nothing, except that a head which is not tied is a weight of its own.
    keywords = (key for key in named if isinstance(key, str) and key != REST)  # ** can bring a key of any type
    given = [key for key in keywords if truth(named[key]) is not False or "tie_" in key]
    first, *others = (doubtful(call, given, each, task) for each in libraries or (PYTHON, *extensions()))
    unsettled = (name for name in first if all(name in each for each in others))
    return named | {DOUBT + name: Value(first[name], named[name].site or spot) for name in unsettled}


@dataclass(eq=False, repr=False)
class Tracked(Foreign):
    """An object that takes memory on the card, or decides how much is taken."""

    def doubt(self, py: Machine, name: str, spot: Spot, cause: str = "") -> None:
        """`name` is the one for --harmless, and `cause` goes on from it."""
        if DOUBT + name not in self.fields:
            said = cause or f"can change the {self.kind}, and is not known to vramfit"
            py.journal.store(self, DOUBT + name, Value(said, spot))

    def forget(self, py: Machine, cause: Value) -> bool:
        assert cause.spot
        name = Call([], {}, cause.spot).name
        py.undecided = earliest(py.undecided, cause.data.fork)
        self.doubt(py, name, cause.spot)
        py.events.append(Lent(self, name, cause.spot))
        return True

    def doubts(self) -> dict[str, Value]:
        return {key: value for key, value in self.fields.items() if key.startswith(DOUBT)}


@dataclass(eq=False, repr=False)
class Script(Tracked):
    """What belongs to no one object. Its fields follow the branches, and its other attributes hold for them all."""

    kind: str = "process"
    has_written_sample: bool = False
    longest_cut: Value | None = None  # of any tokenizer. It stands in for a length that is not followed
    tokenizers: list[Value] = field(default_factory=list)  # the name of each that it loads
    changes_tokenizer: bool = False  # in a way that could change a sample's length
    contexts: dict[object, list[Value]] = field(default_factory=dict)  # that decorate each function


@dataclass(frozen=True)
class Trained:
    found: Found
    trainer: Thing  # or a loop's optimizer, if it has one. While it is held, so is the optimizer's state
    model: Thing
    beside: tuple[Thing, ...]  # the other models on the card


@dataclass(frozen=True)
class Evaluated:
    model: Thing
    spot: Spot
    batch: Value
    length: Value | None = None  # None where the trainer cuts the rows, as it does for training
    keys: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Placed:
    """A model went to the card."""

    model: Thing
    spot: Spot
    on_card: dict[Any, Weights]  # itself too
    held: frozenset[Any]


@dataclass(frozen=True)
class Generated:
    model: Thing
    name: str
    spot: Spot
    is_batched: bool
    worst: Worst | None = None
    new_tokens: float = 0  # that the script asks for; infinite if it could not be worked out


@dataclass(frozen=True)
class Lent:
    """To code that is not followed."""

    thing: Thing
    name: str
    spot: Spot


def within(values: Iterable[Value], kind: type[Kind]) -> list[Kind]:
    """The objects of a class that these could be, or have in their lists and dicts. The oldest is first."""
    pending, seen, found = list(reached(values)), set[object](), list[Any]()
    while pending:
        if (each := library_part(pending.pop())) not in seen:
            seen.add(each)
            if isinstance(each, kind):
                found.append(each)
            elif isinstance(each, list | dict) or getattr(each, "is_container", False):
                pending += reached(held_by(each))
    return sorted(found, key=lambda each: each.born)


def given(value: Value | None, kind: type[Kind]) -> Kind | None:
    """The object that this surely is."""
    data = library_part(value.data) if value else None
    return data if isinstance(data, kind) else None


def held(py: Machine) -> frozenset[Any]:
    """Every object that the script's variables keep alive."""
    pending: list[Any] = [py.main, py.scope, *(scope for _, scope in py.calls)]
    seen = set[object]()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += reached(held_by(each))
            pending += [each.scope] if isinstance(each, Function) else []
            pending += [each.outer] if isinstance(each, Scope) and each.outer else []
    py.spend(len(seen) // 16, (0, 0))
    return frozenset(seen)


def each_time(py: Machine, spot: Spot, turn: Callable[[], Value]) -> Value:
    """A library does this any number of times. The result is that of the turn that stands for all."""
    results = [Value(Unknown(), spot)]
    py.repeat(spot, lambda: results.append(turn()))
    return results[-1]


def own_functions(value: Value | None) -> Iterator[Value]:
    """Those of the script's that this is, or lists."""
    data = guessed(value or NONE).data
    for each in data if isinstance(data, list) else [Value(data)]:
        members = [each.data] if not isinstance(each.data, Unknown) else each.data.reaches
        yield from (Value(one) for one in members if isinstance(one, Function | Partial | Instance))


def origin_of(value: Value) -> str:
    """The dotted name of the imported thing that it is, or came from."""
    return str(getattr(value.data, "origin", getattr(value.data, "dotted", "")))


def adapters_of(value: Value | None) -> Thing | None:
    """Raises for adapters that are not LoRA."""
    adapters = guessed(value).data if value else None
    if isinstance(adapters, Thing) and adapters.kind != "LoraConfig" and adapters.call:
        raise VramfitError(f"{adapters.call.place}: vramfit models only LoRA adapters, and this is {adapters.kind}.")
    return adapters if isinstance(adapters, Thing) else None


def members_in(value: Value | None) -> list[Value]:
    """Of a list. Anything else but None could hold any number."""
    data = (value or NONE).data
    return list(data) if isinstance(data, list) else [] if data is None else [any_number_of([value or NONE])]
