"""The paths through a script, which part and meet again: branches, jumps, subshells and jobs."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

from vramfit.readers.scripts.shell.builtins import Status
from vramfit.readers.scripts.shell.state import (
    ABSENT,
    Changes,
    State,
    Word,
)

_OUTLIVES_A_SHELL = ("text", "stale", "made", "replaced", "job")


class Ended(Exception):
    """The path that is being followed goes no further. If it jumped, the target holds what it had changed."""


class Target(NamedTuple):
    kind: str  # what jumps to it: break, continue, return or exit
    mark: int
    outcomes: list[Changes]


class Paths:
    def __init__(self, state: State) -> None:
        self.state = state
        self.has_failed = False  # the script is certain to exit with an error
        self.targets: list[Target] = []
        self.numbers, self._within = count(1), [0]  # the jobs that the present command is a part of
        self.forks = 0
        self.may_have_left = self.is_muted = False

    @property
    def job(self) -> int:
        return self._within[-1]

    @property
    def jobs(self) -> list[Any]:
        """The processes that may still be running in the background."""
        return [process for (number, _), process in self.state.tables["job"].items() if number not in self._within]

    def either(self, *sides: Callable[[], object]) -> bool:
        """True if the state is no longer what it was."""
        outcomes = []
        self.forks += 1
        for side in sides:
            with self.state.trial() as mark, suppress(Ended):
                side()
                outcomes.append(self.state.changes(mark))
        self.forks -= 1
        self.may_have_left |= len(outcomes) < len(sides)
        if not outcomes:
            raise Ended
        return self.state.join(outcomes)

    def branch(self, status: Status, success: Callable[[], object], failure: Callable[[], object]) -> None:
        def side(known: int) -> None:
            self.state["status"] = known
            (failure if known else success)()

        if status is None:
            self.either(partial(side, 0), partial(side, 1))
        else:
            side(status)

    def _outcomes(self, kind: str, body: Callable[[], object]) -> list[Changes]:
        """Of every path that ends the body or jumps to its end."""
        with self.state.trial() as mark:
            self.targets.append(target := Target(kind, mark, []))
            try:
                with suppress(Ended):
                    body()
                    target.outcomes.append(self.state.changes(mark))
            finally:
                self.targets.pop()
        if not target.outcomes:
            raise Ended
        return target.outcomes

    def until(self, kind: str, body: Callable[[], object]) -> None:
        self.state.join(self._outcomes(kind, body))

    def jump(self, kind: str, words: Sequence[Word]) -> None:
        text = words[0].text if words else ""
        reach = list(takewhile(lambda each: each.kind != "exit" or kind == "exit", reversed(self.targets)))
        targets = [each for each in reach if each.kind == kind]
        if kind in ("break", "continue"):
            targets = (targets[: int(text or 1)] or targets)[-1:] if re.fullmatch(r"\d{0,3}", text) else targets
            self.state["status"] = 0
        else:
            targets = targets[:1]
            if text:
                self.state["status"] = int(text != "0") if text.isdecimal() else None
        for target in targets:
            target.outcomes.append(self.state.changes(target.mark))
        if targets or kind == "exit":
            self.has_failed |= not targets and not self.forks and self.state["status"] != 0
            raise Ended

    def subshell(self, body: Callable[[], object]) -> None:
        """Only its files, its output and its status are left of it."""
        streams = [("shell", key) for key in ("status", "output", "input")]
        outcomes = self._outcomes("exit", body)
        kept = [
            {at: new for at, new in each.items() if at[0] in _OUTLIVES_A_SHELL or at in streams} for each in outcomes
        ]
        self.state.join(kept)

    def captured(self, body: Callable[[], object]) -> str:
        before, self.state["output"] = self.state["output"], ""
        body()
        text, self.state["output"] = self.state["output"], before
        return str(text)

    def restoring(self, body: Callable[[], object], restore: Callable[[], object]) -> None:
        """`restore` also runs on each path that jumps out of the body, before the jump goes on."""
        jumps = [(target, len(target.outcomes)) for target in self.targets]
        try:
            body()
        finally:
            for target, earlier in jumps:
                for at in range(earlier, len(target.outcomes)):
                    with self.state.trial() as mark:
                        self.state.join([target.outcomes[at]])
                        restore()
                        target.outcomes[at] |= self.state.changes(mark)
        restore()

    def any_number_of_turns(self, turn: Callable[[], object]) -> None:
        """Turns are tried in silence until they make nothing more unknown. What one starts then stands for all."""
        was_muted, self.is_muted = self.is_muted, True
        while self.either(lambda: None, turn):
            pass
        self.is_muted, jobs = was_muted, len(self.state.tables["job"])
        if not was_muted:
            self.either(lambda: None, turn)
            if len(self.state.tables["job"]) > jobs:  # the next turn's would run beside them
                self.either(lambda: None, turn)

    def in_background(self, body: Callable[[], object]) -> int:
        self._within.append(next(self.numbers))
        try:
            self.subshell(body)
            return self.job
        finally:
            self._within.pop()

    def end_job(self, number: int | None) -> None:
        """None ends all that this shell started. If it is in the background itself, they count as its own."""
        for key in [each for each in self.state.tables["job"] if each[0] > self.job and number in (None, each[0])]:
            if self.job:
                self.state.put("job", (self.job, key[1]), self.state.tables["job"][key])
            self.state.put("job", key, ABSENT)
