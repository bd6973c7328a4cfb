"""What a script has set so far, kept so that a branch can be taken back and joined with its other side."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import REST, Unknown, Value

# Each stands in a text for a part that is not known, so that `$ROOT/train.py` keeps its tail.
GAP = "\0"
MANY = "\1"  # could be several words, options among them
MOST_CHARACTERS, MOST_WORDS = 100_000, 2000
_MOST_STEPS = 400_000
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|PATH|SHELL|HOSTNAME|OSTYPE|E?UID|PPID|S?RANDOM|SECONDS|LINENO|EPOCH\w+|OLDPWD|BASH\w*"
    r"|FUNCNAME|PIPESTATUS|[_$!-]"
)
_KEPT = ("@", "0", "BASH_SOURCE", "IFS")  # when every variable is forgotten
ABSENT: Any = object()
CONFLICT: Any = object()  # the sides of a branch left different things, and no text can say that
Changes = dict[tuple[str, Any], Any]


def is_known(text: str) -> bool:
    return GAP not in text and MANY not in text


class Word(NamedTuple):
    text: str
    spot: Spot | None = None  # where it was written
    site: Spot | None = None  # where it was used
    guess: str | None = None  # what stands in for it if it is not known
    may_vanish: bool = False  # it is unknown and not quoted

    @property
    def value(self) -> Value:
        guess = None if self.guess is None else Value(self.guess, self.spot)
        return Value(self.text if is_known(self.text) else Unknown(guess), self.spot, self.site)

    def blurred(self, text: str = GAP) -> "Word":
        return Word(text, self.spot, guess=self.text if is_known(self.text) else self.guess)


def numbered(words: Sequence[Word]) -> tuple[Word, ...]:
    """As arguments or an array's members. After a word that may vanish, no position is known."""
    return tuple(each._replace(text=MANY) if each.may_vanish else each for each in words)


class Variable(NamedTuple):
    words: tuple[Word, ...] | None = None  # None if the script has never set it, and empty once it is unset
    flags: str = ""  # those of `declare`
    keys: tuple[str, ...] = ()  # of an associative array

    @property
    def texts(self) -> tuple[str, ...] | None:
        return None if self.words is None else tuple(each.text for each in self.words)

    @property
    def is_open(self) -> bool:
        """Its length is not known."""
        return MANY in (self.texts or ())


def _shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1] != MANY, zip(one, other, strict=False)))


def _joined_text(texts: Sequence[str]) -> str:
    """The words that they all begin with are kept."""
    if not any(re.search(rf"\s|^-|{MANY}", each) for each in texts):
        return GAP
    shared = f"{texts[0]} "[: _shared_length(f"{texts[0]} ", f"{texts[1]} ")]
    if any(each == shared[:-1] for each in texts):
        return shared[:-1] + MANY
    return shared[: shared.rfind(" ") + 1] + MANY


def _joined_variable(one: Variable, other: Variable) -> Variable:
    flags = "".join(sorted({*one.flags, *other.flags}))
    if one.texts == other.texts and one.keys == other.keys and set(one.flags) == set(other.flags):
        return one
    first, second = one.words or (), other.words or ()
    if len(first) == len(second) and one.keys == other.keys and not (one.is_open or other.is_open):
        is_alike = set(one.flags) == set(other.flags)
        pairs = zip(first, second, strict=True)
        words = (a if a.text == b.text and is_alike else a.blurred(_joined_text([a.text, b.text])) for a, b in pairs)
        return Variable(tuple(words) or (Word(GAP),), flags, one.keys)
    if len(first) + len(second) == 1 and not {"a", "A"} & {*flags}:
        only = (first or second)[0]
        return Variable((only.blurred(_joined_text([only.text, ""])),), flags)
    shared = 0 if "A" in flags else _shared_length(one.texts or (), other.texts or ())
    return Variable((*first[:shared], (first or second or (Word(GAP),))[0].blurred(MANY)), flags)


def _joined(table: str, key: Any, one: Any, other: Any) -> Any:
    if table == "variable":
        return _joined_variable(*(Variable() if each is ABSENT else each for each in (one, other)))
    if one == other:
        return one
    if table in ("stale", "made", "replaced", "job"):  # what either side has
        return other if one is ABSENT else one
    if table == "text" or key == "status":
        return None
    return GAP if key in ("input", "output") else True if key == "forgot" else CONFLICT


class State:
    """Tables: `variable`, `function`, `shadowed` by a local, the `shell`'s own, each `job` in the background, and
    of files their `text`, their `stale` text, the folders that were `made` and what `replaced` them all."""

    def __init__(self, inherited: Mapping[str, Value]) -> None:
        self.inherited = inherited
        self.tables: dict[str, dict[Any, Any]] = defaultdict(dict)
        self.tables["shell"] |= {"status": 0, "input": GAP, "output": None, "forgot": False}
        self.assumed: dict[str, None] = {}  # variables that are taken to be unset, the latest last
        self._trail: list[tuple[str, Any, Any]] = []
        self._open = self._steps = 0

    def spend(self, steps: int, spot: Spot) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise VramfitError(f"{spot.place}: the script takes over {_MOST_STEPS:,} steps to follow.")

    def put(self, table: str, key: Any, value: Any) -> None:
        if self._open:
            self._trail.append((table, key, self.tables[table].get(key, ABSENT)))
        self._write(table, key, value)

    def _write(self, table: str, key: Any, value: Any) -> None:
        if value is ABSENT:
            self.tables[table].pop(key, None)
        else:
            self.tables[table][key] = value

    def __getitem__(self, key: str) -> Any:
        return self.tables["shell"][key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.put("shell", key, value)

    @contextmanager
    def trial(self) -> Iterator[int]:
        """Takes back every change made within. It gives the mark for `changes`."""
        mark = len(self._trail)
        self._open += 1
        try:
            yield mark
        finally:
            self._open -= 1
            self._steps += (len(self._trail) - mark) // 16
            while len(self._trail) > mark:
                self._write(*self._trail.pop())

    def changes(self, mark: int) -> Changes:
        self._steps += (len(self._trail) - mark) // 16
        return {(table, key): self.tables[table].get(key, ABSENT) for table, key, _ in self._trail[mark:]}

    def join(self, outcomes: Sequence[Changes]) -> bool:
        """Whatever the outcomes disagree on becomes unknown. True if that changes anything but the status."""
        has_changed = False
        for table, key in {slot: None for each in outcomes for slot in each}:
            before = self.variable(key) if table == "variable" else self.tables[table].get(key, ABSENT)
            joined, *others = (each.get((table, key), before) for each in outcomes)
            for other in others:
                joined = _joined(table, key, joined, other)
            if table == "variable" and joined is not ABSENT:
                has_changed |= (joined.texts, set(joined.flags)) != (before.texts, set(before.flags))
            else:
                has_changed |= joined != before and key != "status" and table != "job"
            self.put(table, key, joined)
        return has_changed

    def variable(self, name: str) -> Variable:
        if found := self.tables["variable"].get(name):
            return Variable(*found)
        if (self["forgot"] and name not in _KEPT) or _OF_THE_MACHINE.fullmatch(name):
            return Variable((Word(GAP),))
        if value := self.inherited.get(name):
            return Variable((Word(value.data if isinstance(value.data, str) else GAP, value.spot),), "x")
        return Variable((Word(GAP),)) if REST in self.inherited and name not in _KEPT else Variable()

    def text(self, name: str, default: str = "") -> str:
        return (self.variable(name).texts or (default,))[0]

    def store(self, name: str, words: Sequence[Word], flags: str = "", keys: Sequence[str] = ()) -> None:
        before = self.variable(name)
        if "r" in before.flags:
            return
        size = sum(len(each.text) for each in words)
        self._steps += len(words) // 20 + size // 2000
        if len(words) > MOST_WORDS or size > MOST_CHARACTERS or {*before.flags, *flags} & {*"lun"}:
            words, keys = [Word(MANY)], ()
        flags += "x" if self.tables["shell"].get("exports_all") else ""
        self.put("variable", name, Variable(tuple(words), "".join(sorted({*before.flags, *flags})), tuple(keys)))

    def forget(self, name: str, spot: Spot) -> None:
        before = self.variable(name)
        is_array = name == "@" or len(before.words or ()) > 1 or {"a", "A"} & {*before.flags}
        word = (before.words or (Word(GAP),))[0]
        self.store(name, [word.blurred(MANY if is_array else _joined_text([word.text, ""]))._replace(spot=spot)])

    def forget_all(self, spot: Spot) -> None:
        """Those that the script has never set too."""
        self.spend(len(self.tables["variable"]), spot)
        for name in [each for each in self.tables["variable"] if each not in _KEPT]:
            self.forget(name, spot)
        self["forgot"] = True

    def exported(self) -> dict[str, Value]:
        self._steps += (len(self.tables["variable"]) + len(self.inherited)) // 20
        own = {name: self.variable(name) for name in (*self.inherited, *self.tables["variable"])}
        known = {name: each.words[0].value for name, each in own.items() if "x" in each.flags and each.words}
        has_more = self["forgot"] or REST in self.inherited
        return known | ({REST: Value(Unknown(origin="str", is_optional=True))} if has_more else {})
