"""Follows a script's statements, and hands over each program that it would start."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.shell.builtins import ASSIGNMENT, DECLARATIONS, Builtins, Status, status_of
from vramfit.readers.scripts.shell.conditions import any_of, holds_extended
from vramfit.readers.scripts.shell.files import SETTINGS, Files
from vramfit.readers.scripts.shell.state import (
    ABSENT,
    CONFLICT,
    GAP,
    MANY,
    Changes,
    State,
    Variable,
    Word,
    is_known,
    numbered,
)
from vramfit.readers.scripts.shell.syntax import Code, Redirect, Statement, parse_shell
from vramfit.readers.scripts.shell.words import Expander, matches
from vramfit.readers.scripts.shell.wrappers import sbatch_options, slurm_variables, unwrapped
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import Value

_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_MOST_TURNS, _MOST_CALLS = 200, 24
_OUTLIVES_A_SHELL = ("text", "stale", "made", "job")
# They choose an environment's programs, and leave a script's settings alone.
_ACTIVATES = re.compile(
    r"(^|/)((de)?activate|conda\.sh|mamba\.sh|\.?(bashrc|zshrc|bash_profile|profile)|bin/env)$|^/etc/|/init/\w+$"
)
_HOOK = re.compile(r"(conda|mamba|pyenv|direnv|pixi|brew|ssh-agent)\b[^|;]*(shell|hook|init|-s)")
_JOB = re.compile(rf"{GAP}job(\d+)")  # the value of `$!`


class Command(NamedTuple):
    words: list[Word]
    spot: Spot
    is_certain: bool  # no condition that is unknown decides whether it runs


class _Ended(Exception):
    """The path that is being followed goes no further. If it jumped, the target holds what it had changed."""


class _Target(NamedTuple):
    kind: str  # what jumps to it: break, continue, return or exit
    mark: int
    outcomes: list[Changes]


class Shell:
    def __init__(
        self,
        circumstances: Circumstances,
        start: Callable[[Command], object],
        inherited: Mapping[str, Value] | None = None,
        required: Collection[str] = (),
    ) -> None:
        """`start` gives what stands for a process that could use a GPU, or None. `required` names are set outside."""
        self.state, self._start = State({} if inherited is None else inherited), start
        self.files = Files(circumstances, self.state)
        self.expander = Expander(self.files, self._output_of)
        self.builtins = Builtins(self.expander)
        self.unread: dict[str, tuple[Spot, str]] = {}  # what could have started a run unseen, with the cause
        self.sources: list[Source] = []
        self.has_failed = False  # the script is certain to exit with an error
        self._targets: list[_Target] = []
        self._parsed: dict[Code, list[Statement]] = {}
        self._numbers, self._within = count(1), [0]  # the jobs that the present command is a part of
        self._forks = self._depth = 0
        self._may_have_left = self._is_muted = False
        for name in required:
            self.state.store(*(("@", [Word(MANY)]) if name in "@*" or name.isdecimal() else (name, [Word(GAP)])))

    @property
    def _job(self) -> int:
        return self._within[-1]

    @property
    def jobs(self) -> list[Any]:
        """The processes that may still be running in the background."""
        return [process for (number, _), process in self.state.tables["job"].items() if number not in self._within]

    def run_script(self, source: Source) -> None:
        with suppress(_Ended), self._limited(Spot(source, (0, 0))):
            self._script(source, slurm_variables(sbatch_options(source)))

    def run_apart(self, code: Code) -> None:
        """In a shell of its own, as a notebook runs a command."""
        with suppress(_Ended), self._limited(code.place):
            self._subshell(partial(self._code, code))

    @contextmanager
    def _limited(self, spot: Spot) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            raise VramfitError(f"{spot.place}: the commands are nested too deeply.") from None

    def _script(self, source: Source, variables: Mapping[str, Word]) -> None:
        self.sources.append(source)
        for name, word in variables.items():
            self.state.store(name, [word], "x")
        for name in ("0", "BASH_SOURCE"):
            self.state.store(name, [Word(str(source.path) if not self._targets else os.path.abspath(source.path))])
        self._code(Code.of(source))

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

    # Paths that part and meet again.

    def _either(self, *sides: Callable[[], object]) -> bool:
        """True if the state is no longer what it was."""
        outcomes = []
        self._forks += 1
        for side in sides:
            with self.state.trial() as mark, suppress(_Ended):
                side()
                outcomes.append(self.state.changes(mark))
        self._forks -= 1
        self._may_have_left |= len(outcomes) < len(sides)
        if not outcomes:
            raise _Ended
        return self.state.join(outcomes)

    def _branch(self, status: Status, success: Callable[[], object], failure: Callable[[], object]) -> None:
        def side(known: int) -> None:
            self.state["status"] = known
            (failure if known else success)()

        if status is None:
            self._either(partial(side, 0), partial(side, 1))
        else:
            side(status)

    def _outcomes(self, kind: str, body: Callable[[], object]) -> list[Changes]:
        """Of every path that ends the body or jumps to its end."""
        with self.state.trial() as mark:
            self._targets.append(target := _Target(kind, mark, []))
            try:
                with suppress(_Ended):
                    body()
                    target.outcomes.append(self.state.changes(mark))
            finally:
                self._targets.pop()
        if not target.outcomes:
            raise _Ended
        return target.outcomes

    def _until(self, kind: str, body: Callable[[], object]) -> None:
        self.state.join(self._outcomes(kind, body))

    def _jump(self, kind: str, words: Sequence[Word]) -> None:
        text = words[0].text if words else ""
        reach = list(takewhile(lambda each: each.kind != "exit" or kind == "exit", reversed(self._targets)))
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
            self.has_failed |= not targets and not self._forks and self.state["status"] != 0
            raise _Ended

    def _subshell(self, body: Callable[[], object]) -> None:
        """Only its files, its output and its status are left of it."""
        streams = [("shell", key) for key in ("status", "output", "input")]
        outcomes = self._outcomes("exit", body)
        kept = [
            {at: new for at, new in each.items() if at[0] in _OUTLIVES_A_SHELL or at in streams} for each in outcomes
        ]
        self.state.join(kept)

    def _captured(self, body: Callable[[], object]) -> str:
        before, self.state["output"] = self.state["output"], ""
        body()
        text, self.state["output"] = self.state["output"], before
        return str(text)

    def _output_of(self, code: Code) -> str:
        if code.text.lstrip().startswith("<") and not code.text.lstrip().startswith("<("):
            return self.files.read(self.expander.text(code.derived(code.text.strip()[1:].strip())).text)
        was_testing, self.expander.is_testing = self.expander.is_testing, False
        text = self._captured(partial(self._subshell, partial(self._code, code)))
        self.expander.is_testing = was_testing
        return text

    def _restoring(self, body: Callable[[], object], restore: Callable[[], object]) -> None:
        """`restore` also runs on each path that jumps out of the body, before the jump goes on."""
        jumps = [(target, len(target.outcomes)) for target in self._targets]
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

    # Statements.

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
        self._either(partial(self._block, statement.blocks[0]), lambda: None)
        self.state.forget_all(statement.code.place)

    def _do_group(self, statement: Statement) -> None:
        self._block(statement.blocks[0])

    def _do_subshell(self, statement: Statement) -> None:
        self._subshell(partial(self._block, statement.blocks[0]))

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
        self._branch(status, *sides[:: 1 if statement.kind == "&&" else -1])

    def _do_if(self, statement: Statement) -> None:
        def side(block: Sequence[Statement]) -> None:
            self.state["status"] = self.state["status"] if block else 0
            self._block(block)

        test, body, otherwise = statement.blocks
        status = self._status_after(test)
        self._note_skipped({0: otherwise, 1: body, None: []}[status])
        self._branch(status, partial(side, body), partial(side, otherwise))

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
            self._either(*sides) if sides[1:] else sides[0]()

        search(0)

    def _any_number_of_turns(self, turn: Callable[[], object]) -> None:
        """Turns are tried in silence until they make nothing more unknown. What one starts then stands for all."""
        was_muted, self._is_muted = self._is_muted, True
        while self._either(lambda: None, turn):
            pass
        self._is_muted, jobs = was_muted, len(self.state.tables["job"])
        if not was_muted:
            self._either(lambda: None, turn)
            if len(self.state.tables["job"]) > jobs:  # the next turn's would run beside them
                self._either(lambda: None, turn)

    def _do_for(self, statement: Statement) -> None:
        def turn(member: Word) -> None:
            self.state.store(statement.words[0].text, [member])
            self._until("continue", partial(self._block, statement.blocks[0]))

        def loop() -> None:
            self.state["status"] = 0
            if len(members) > _MOST_TURNS:
                return self._any_number_of_turns(partial(turn, members[0].blurred()))
            for each in members:
                if MANY in each.text or each.text == GAP:
                    self._any_number_of_turns(partial(turn, each._replace(text=each.text.replace(MANY, GAP))))
                else:
                    turn(each)

        members = self.expander.words(statement.words[1:])
        self._until("break", loop)

    def _do_while(self, statement: Statement) -> None:
        test, body, step = statement.blocks

        def turn(end: _Target) -> None:
            last = self.state["status"]

            def leave() -> None:
                self.state["status"] = last
                end.outcomes.append(self.state.changes(end.mark))
                raise _Ended

            self._branch(self._status_after(test), lambda: None, leave)
            self._until("continue", partial(self._block, body))
            last = self.state["status"]
            self._block(step)
            self.state["status"] = last

        def loop() -> None:
            end = self._targets[-1]
            self.state["status"] = 0
            for _ in range(_MOST_TURNS):
                turn(end)
                if end.outcomes:  # it may have ended by now
                    break
            self._any_number_of_turns(partial(turn, end))

        self._until("break", loop)

    def _in_background(self, body: Callable[[], object]) -> int:
        self._within.append(next(self._numbers))
        try:
            self._subshell(body)
            return self._job
        finally:
            self._within.pop()

    def _end_job(self, number: int | None) -> None:
        """None ends all that this shell started. If it is in the background itself, they count as its own."""
        for key in [each for each in self.state.tables["job"] if each[0] > self._job and number in (None, each[0])]:
            if self._job:
                self.state.put("job", (self._job, key[1]), self.state.tables["job"][key])
            self.state.put("job", key, ABSENT)

    def _do_job(self, statement: Statement) -> None:
        number = self._in_background(partial(self._block, statement.blocks[0]))
        self.state.store("!", [Word(f"{GAP}job{number}" if not self._is_muted else GAP)])
        self.state["status"] = 0

    def _do_pipe(self, statement: Statement) -> None:
        (left, right), numbers = (partial(self._block, each) for each in statement.blocks), []
        text, first = self._captured(lambda: numbers.append(self._in_background(left))), self.state["status"]
        before, self.state["input"] = self.state["input"], text
        self._subshell(right)
        self._end_job(numbers[0])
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
        self._restoring(body, restore)

    # Simple commands.

    def _do_simple(self, statement: Statement) -> None:
        assignments = list(takewhile(lambda each: ASSIGNMENT.match(each.text), statement.words))
        codes, spot = statement.words[len(assignments) :], statement.code.place
        if codes and codes[0].text in DECLARATIONS:
            self.builtins.declare(codes[0].text, codes[1:])
            self.state["status"] = 0
            return
        expand = partial(self.expander.words, codes)
        words = self._tested(expand) if codes and codes[0].text in ("[", "test") else expand()
        if not words:
            for each in assignments:
                self.builtins.assign(each)
            if not re.search(r"\$\((?!\()|`", statement.code.text):
                self.state["status"] = 0
            return self._redirected(statement.redirects, lambda: None)
        names = [re.split(r"\W", each.text)[0] for each in assignments]
        before = {name: self.state.tables["variable"].get(name, ABSENT) for name in names}

        def run() -> None:
            for each in assignments:
                self.builtins.assign(each, "x")
            self._restoring(partial(self._command, words, spot), lambda: self._put_back(before))

        like = next((each.text for each in reversed(words[1:]) if each.text.endswith(SETTINGS)), "")
        self._redirected(statement.redirects, run if assignments else partial(self._command, words, spot), like)

    def _put_back(self, variables: Mapping[str, Any]) -> None:
        for name, variable in variables.items():
            self.state.put("variable", name, variable)

    def _command(self, words: list[Word], spot: Spot, *, calls_functions: bool = True) -> None:
        name, rest = words[0].text, words[1:]
        function = self.state.tables["function"].get(name) if calls_functions else None
        if function is CONFLICT:
            self._give_up(spot, "is a function that depends on a condition", name)
        elif function:
            self._call(function, rest, spot)
        elif name in ("break", "continue", "return", "exit"):
            self._jump(name, rest)
        elif name in ("command", "builtin", "time") and rest and re.fullmatch(r"[^-=][^=]*", rest[0].text):
            self._command(rest, spot, calls_functions=name == "time")
        elif name == "exec" and rest:
            self._program(rest, spot)
            self.state["status"] = None if self._targets else 0
            self._jump("exit", [])
        elif name in ("source", ".") and rest:
            self._source(rest, spot)
        elif name == "eval":
            self._evaluate(" ".join(each.text for each in rest), spot)
        elif name == "trap" and rest[1:] and rest[0].text != "-":
            self._either(lambda: None, partial(self._subshell, partial(self._trapped, rest[0].text, spot)))
        elif name == "wait":
            for number in [int(found[1]) for each in rest if (found := _JOB.fullmatch(each.text))] if rest else [None]:
                self._end_job(number)
            self.state["status"] = None
        elif builtin := self.builtins.named(name, rest):
            self.state["status"] = builtin(rest, spot)
        else:
            self._program(words, spot)
            is_python = any(each.text.endswith(".py") or each.text == "-m" for each in rest)
            if not is_known(name) and "/" not in name and not is_python and self.state.tables["function"]:
                self.state.forget_all(spot)  # it could name a function

    def _trapped(self, text: str, spot: Spot) -> None:
        """A handler runs at some later time, when any variable may have changed."""
        self.state.forget_all(spot)
        self._evaluate(text, spot)

    def _call(self, function: Statement, arguments: list[Word], spot: Spot) -> None:
        before = {"@": self.state.tables["variable"].get("@", ABSENT)}
        self.state.put("variable", "@", Variable(numbered(arguments)))
        self.builtins.locals.append(names := set[str]())
        depth = len(self.builtins.locals)
        try:
            with self._deeper(spot):
                self._until("return", partial(self._block, function.blocks[0]))
        finally:
            self.builtins.locals.pop()
        for name in names:
            shadowed = self.state.tables["shadowed"].get((depth, name), ABSENT)
            self.state.put("shadowed", (depth, name), ABSENT)
            if shadowed is CONFLICT:
                self.state.forget(name, spot)
            elif shadowed is not ABSENT:
                before[name] = shadowed or ABSENT
        self._put_back(before)

    def _evaluate(self, text: str, spot: Spot) -> None:
        if is_known(text) or not re.search(rf"(^|[;&|\n])\s*[{GAP}{MANY}]+(?![{GAP}{MANY}]*(/| +\S+\.py\b))", text):
            self._code(Code(text, spot, False))
        elif not _HOOK.search(spot.text):
            self._give_up(spot)

    def _script_named(self, word: Word) -> Source | None:
        text = self.files.text_of(path := self.files.find(word.text))
        return Source(path, text) if path and is_known(text) else None

    def _source(self, words: list[Word], spot: Spot) -> None:
        name = words[0].text
        if _ACTIVATES.search(name) or _HOOK.search(spot.text):
            self.state["status"] = None
        elif source := self._script_named(words[0]):
            changed = {"BASH_SOURCE": [Word(os.path.abspath(source.path))], **({"@": words[1:]} if words[1:] else {})}
            before = {each: self.state.tables["variable"].get(each, ABSENT) for each in changed}
            self._put_back({each: Variable(numbered(value)) for each, value in changed.items()})
            self.sources.append(source)
            self._until("return", partial(self._code, Code.of(source)))
            self._put_back(before)
        elif name.endswith(".env"):  # it holds only assignments
            self.state.forget_all(spot)
            self.state["status"] = None
        else:
            self._give_up(spot, "could not be read, and could set any variable")

    def _hide_variables(self, *, exported_too: bool, spot: Spot) -> None:
        self.state.spend(len(self.state.tables["variable"]) // 10, spot)
        for name in [*self.state.tables["variable"], *(self.state.inherited if exported_too else ())]:
            variable = self.state.variable(name)
            is_kept = "x" in variable.flags and not exported_too
            self.state.put("variable", name, variable._replace(flags="x") if is_kept else Variable())

    def _program(self, words: list[Word], spot: Spot, slurm: Mapping[str, Word] | None = None) -> None:
        """`slurm` has the options of the sbatch that submits it."""
        name = os.path.basename(words[0].text)
        if wrapper := unwrapped(words):

            def wrapped() -> None:
                if wrapper.is_isolated:
                    self._hide_variables(exported_too=True, spot=spot)
                allocation = slurm_variables(wrapper.options) if name in ("srun", "salloc") else {}
                for key, word in (wrapper.variables | allocation).items():
                    self.state.put("variable", key, Variable((word,) if word else (), "x"))
                if wrapper.folder:
                    self.files.enter(wrapper.folder.text)
                if text := wrapper.options.get("--wrap"):
                    self._evaluate(text.text, spot)
                elif wrapper.words:
                    self._program(wrapper.words, spot, wrapper.options if name == "sbatch" else None)
                elif name != "env":
                    self._give_up(spot, "starts a program that it does not name", name, forgets=False)

            (self._in_background if wrapper.detaches else self._subshell)(wrapped)
            self.builtins.print(GAP)
            self.state["status"] = None
        elif name in _SHELLS or slurm is not None or name.endswith((".sh", ".bash")) or self._is_script(words[0]):
            self._subshell(partial(self._child, words[name in _SHELLS :], spot, slurm))
        else:
            if not self.files.note_writes(name, [each.text for each in words[1:]]):
                self._give_up(spot, "edits a file that could not be worked out", name, forgets=False)
            is_certain = not self._forks and not self._may_have_left
            if not self._is_muted and (process := self._start(Command(words, spot, is_certain))) and self._job:
                self.state.put("job", (self._job, next(self._numbers)), process)
            self.builtins.print(GAP)
            self.state["status"] = None

    def _is_script(self, word: Word) -> bool:
        source = self._script_named(word) if "/" in word.text and not word.text.startswith(("/", GAP)) else None
        return bool(source and re.match(rf"#!.*\b({'|'.join(_SHELLS)})\b", source.text))

    def _child(self, words: list[Word], spot: Spot, slurm: Mapping[str, Word] | None) -> None:
        options = ""
        while words and words[0].text.startswith("-"):
            options += "" if words[0].text.startswith("--") else words[0].text
            words = words[1 + bool(re.fullmatch(r"-\w*o", words[0].text)) :]
        self._hide_variables(exported_too=False, spot=spot)
        outer, self.builtins.locals = self.builtins.locals, []
        try:
            if "c" in options and words:
                self._put_back(
                    {"0": Variable(tuple(words[1:2]) or (Word("bash"),)), "@": Variable(numbered(words[2:]))}
                )
                self._evaluate(words[0].text, words[0].site or spot)
            elif not words or "s" in options:
                self._put_back({"@": Variable(numbered(words))})
                self._evaluate(self.state["input"], spot)
            elif source := self._script_named(words[0]):
                self._put_back({"@": Variable(numbered(words[1:]))} if words[1:] else {})
                self._script(source, slurm_variables(sbatch_options(source) | dict(slurm)) if slurm is not None else {})
            else:
                name = words[0].text if is_known(words[0].text) else (words[0].site or spot).text
                self._give_up(spot, "could not be read, and could start a process on the GPU", name, forgets=False)
        finally:
            self.builtins.locals = outer
