"""Compound statements and redirections."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.shell.builtins import Builtins, Status, status_of
from vramfit.readers.scripts.shell.conditions import any_of, holds_extended
from vramfit.readers.scripts.shell.files import Files
from vramfit.readers.scripts.shell.paths import Ended, Paths, Target
from vramfit.readers.scripts.shell.state import (
    GAP,
    MANY,
    State,
    Word,
)
from vramfit.readers.scripts.shell.syntax import Code, Redirect, Statement, parse_shell
from vramfit.readers.scripts.shell.words import Expander, matches
from vramfit.readers.scripts.source import Spot

_MOST_TURNS, _MOST_CALLS = 200, 24


class Statements(ABC):
    def __init__(self, circumstances: Circumstances, state: State) -> None:
        self.state, self.paths, self.files = state, Paths(state), Files(circumstances, state)
        self.expander = Expander(self.files, self._output_of)
        self.builtins = Builtins(self.expander)
        self.unread: dict[str, tuple[Spot, str]] = {}  # what could have started a run unseen, with the cause
        self._parsed: dict[Code, list[Statement]] = {}
        self._depth = 0

    @abstractmethod
    def _do_simple(self, statement: Statement) -> None: ...

    def _code(self, code: Code) -> None:
        if code not in self._parsed:
            self.state.spend(len(code.text) // 50, code.place)
            self._parsed[code] = parse_shell(code)
        with self._deeper(code.place):
            self._block(self._parsed[code])

    @contextmanager
    def _deeper(self, spot: Spot) -> Iterator[None]:
        if self._depth >= _MOST_CALLS:
            raise VramfitError(f"{spot.place}: functions and scripts call each other over {_MOST_CALLS} deep.")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _give_up(self, spot: Spot, cause: str = "is not followed", name: str = "", *, forgets: bool = True) -> None:
        self.unread.setdefault(name or spot.text.strip().partition("\n")[0][:60], (spot, cause))
        self.builtins.print(GAP)
        self.state["status"] = None
        if forgets:
            self.state.forget_all(spot)

    def _output_of(self, code: Code) -> str:
        if code.text.lstrip().startswith("<") and not code.text.lstrip().startswith("<("):
            return self.files.read(self.expander.text(code.derived(code.text.strip()[1:].strip())).text)
        was_testing, self.expander.is_testing = self.expander.is_testing, False
        text = self.paths.captured(partial(self.paths.subshell, partial(self._code, code)))
        self.expander.is_testing = was_testing
        return text

    def _block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.state.spend(1, statement.code.place)
            names = {"&&": "list", "||": "list", "|": "pipe", "&": "job", "!": "not", "[[": "test", "((": "count"}
            run = partial(getattr(self, f"_do_{names.get(statement.kind, statement.kind)}"), statement)
            if statement.kind == "simple":
                run()
            else:
                self._redirected(statement.redirects, run)

    def _status_after(self, statements: Sequence[Statement]) -> Status:
        self._block(statements)
        return self.state["status"]  # type: ignore[no-any-return]

    def _note_skipped(self, statements: Sequence[Statement]) -> None:
        for each in statements:
            names = re.findall(r"\b(\w+)\+?=", each.code.text)
            self.expander.skipped.update(name for name in names if not re.search(rf"\b{name}=\S*\$\d", each.code.text))

    def _do_unread(self, statement: Statement) -> None:
        self._give_up(statement.code.place, "could not be parsed", forgets=False)
        self.paths.either(partial(self._block, statement.blocks[0]), lambda: None)
        self.state.forget_all(statement.code.place)

    def _do_group(self, statement: Statement) -> None:
        self._block(statement.blocks[0])

    def _do_subshell(self, statement: Statement) -> None:
        self.paths.subshell(partial(self._block, statement.blocks[0]))

    def _do_function(self, statement: Statement) -> None:
        self.state.put("function", statement.words[0].text, statement)
        self.state["status"] = 0

    def _do_not(self, statement: Statement) -> None:
        status = self._status_after(statement.blocks[0])
        self.state["status"] = None if status is None else 1 - status

    def _do_count(self, statement: Statement) -> None:
        number = self._tested(partial(self.expander.number, statement.words[0]))
        self.state["status"] = None if number is None else status_of(number != 0)

    def _tested(self, expand: Callable[[], Any]) -> Any:
        self.expander.is_testing = True
        try:
            return expand()
        finally:
            self.expander.is_testing = False

    def _do_test(self, statement: Statement) -> None:
        condition = partial(holds_extended, statement.words, self.expander, statement.code.place)
        self.state["status"] = status_of(self._tested(condition))

    def _do_list(self, statement: Statement) -> None:
        status, sides = (
            self._status_after(statement.blocks[0]),
            (partial(self._block, statement.blocks[1]), lambda: None),
        )
        self._note_skipped(statement.blocks[1] if status == (statement.kind == "&&") else ())
        self.paths.branch(status, *sides[:: 1 if statement.kind == "&&" else -1])

    def _do_if(self, statement: Statement) -> None:
        def side(block: Sequence[Statement]) -> None:
            self.state["status"] = self.state["status"] if block else 0
            self._block(block)

        test, body, otherwise = statement.blocks
        status = self._status_after(test)
        self._note_skipped({0: otherwise, 1: body, None: []}[status])
        self.paths.branch(status, partial(side, body), partial(side, otherwise))

    def _do_case(self, statement: Statement) -> None:
        subject, items = self._tested(partial(self.expander.text, statement.words[0])).text, statement.blocks[0]

        def enter(at: int) -> None:
            self.state["status"] = 0
            self._block(items[at].blocks[0])
            if items[at].kind != ";;" and items[at + 1 :]:
                (enter if items[at].kind == ";&" else search)(at + 1)

        def search(start: int) -> None:
            sides = []
            for at in range(start, len(items)):
                is_met = any_of([matches(subject, self.expander.pattern(each)) for each in items[at].words])
                sides += [partial(enter, at)] if is_met is not False else []
                if is_met:
                    break
            else:
                sides.append(partial(self.state.__setitem__, "status", self.state["status"] if start else 0))
            self.paths.either(*sides) if sides[1:] else sides[0]()

        search(0)

    def _do_for(self, statement: Statement) -> None:
        def turn(member: Word) -> None:
            self.state.store(statement.words[0].text, [member])
            self.paths.until("continue", partial(self._block, statement.blocks[0]))

        def loop() -> None:
            self.state["status"] = 0
            if len(members) > _MOST_TURNS:
                return self.paths.any_number_of_turns(partial(turn, members[0].blurred()))
            for each in members:
                if MANY in each.text or each.text == GAP:
                    self.paths.any_number_of_turns(partial(turn, each._replace(text=each.text.replace(MANY, GAP))))
                else:
                    turn(each)

        members = self.expander.words(statement.words[1:])
        self.paths.until("break", loop)

    def _do_while(self, statement: Statement) -> None:
        test, body, step = statement.blocks

        def turn(end: Target) -> None:
            last = self.state["status"]

            def leave() -> None:
                self.state["status"] = last
                end.outcomes.append(self.state.changes(end.mark))
                raise Ended

            self.paths.branch(self._status_after(test), lambda: None, leave)
            self.paths.until("continue", partial(self._block, body))
            last = self.state["status"]
            self._block(step)
            self.state["status"] = last

        def loop() -> None:
            end = self.paths.targets[-1]
            self.state["status"] = 0
            for _ in range(_MOST_TURNS):
                turn(end)
                if end.outcomes:  # it may have ended by now
                    break
            self.paths.any_number_of_turns(partial(turn, end))

        self.paths.until("break", loop)

    def _do_job(self, statement: Statement) -> None:
        number = self.paths.in_background(partial(self._block, statement.blocks[0]))
        self.state.store("!", [Word(f"{GAP}job{number}" if not self.paths.is_muted else GAP)])
        self.state["status"] = 0

    def _do_pipe(self, statement: Statement) -> None:
        (left, right), numbers = (partial(self._block, each) for each in statement.blocks), []
        text, first = self.paths.captured(lambda: numbers.append(self.paths.in_background(left))), self.state["status"]
        before, self.state["input"] = self.state["input"], text
        self.paths.subshell(right)
        self.paths.end_job(numbers[0])
        self.state["input"] = before
        if first != 0 and self.state["status"] == 0:  # pipefail decides
            self.state["status"] = None

    def _redirected(self, redirects: Sequence[Redirect], body: Callable[[], object], like: str = "") -> None:
        if not redirects:
            body()
            return
        given, written = dict[str, str](), list[tuple[str, str]]()
        for operator, target in redirects:
            if operator in ("<<", "<<'"):
                given["input"] = self.expander.document(target) if operator == "<<" else target.text
            elif operator == "<" and target.text.startswith("<("):
                given["input"] = self._output_of(target.part(2, -1))
            elif operator in ("<", "<<<"):
                text = self.expander.text(target).text
                given["input"], like = (self.files.read(text), text) if operator == "<" else (text + "\n", like)
            elif ">" in operator:
                written.append((operator, self.expander.text(target).text))
                given |= {"output": ""} if re.match(r"[1&]?>", operator) else {}
        before = {key: self.state[key] for key in given}

        def restore() -> None:
            for operator, name in written:
                if not operator.endswith("&"):
                    text = self.state["output"] if re.match(r"[1&]?>", operator) else GAP
                    self.files.write(name, text, appends=operator.endswith(">>"), like=like)
            for key, value in before.items():
                self.state[key] = value

        for key, value in given.items():
            self.state[key] = value
        self.paths.restoring(body, restore)
