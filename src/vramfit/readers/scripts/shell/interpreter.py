"""Follows a script's simple commands, and hands over each program that it would start."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.shell.builtins import ASSIGNMENT, DECLARATIONS
from vramfit.readers.scripts.shell.files import SETTINGS
from vramfit.readers.scripts.shell.paths import Ended
from vramfit.readers.scripts.shell.state import (
    ABSENT,
    CONFLICT,
    GAP,
    MANY,
    State,
    Variable,
    Word,
    is_known,
    numbered,
)
from vramfit.readers.scripts.shell.statements import Statements
from vramfit.readers.scripts.shell.syntax import Code, Statement
from vramfit.readers.scripts.shell.wrappers import sbatch_options, slurm_variables, unwrapped
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import Value

_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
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


class Shell(Statements):
    def __init__(
        self,
        circumstances: Circumstances,
        start: Callable[[Command], object],
        inherited: Mapping[str, Value] | None = None,
        required: Collection[str] = (),
    ) -> None:
        """`start` gives what stands for a process that could use a GPU, or None. `required` names are set outside."""
        super().__init__(circumstances, State({} if inherited is None else inherited))
        self._start = start
        self.sources: list[Source] = []
        for name in required:
            self.state.store(*(("@", [Word(MANY)]) if name in "@*" or name.isdecimal() else (name, [Word(GAP)])))

    def run_script(self, source: Source) -> None:
        with suppress(Ended), self._limited(Spot(source, (0, 0))):
            self._script(source, slurm_variables(sbatch_options(source)))

    def run_apart(self, code: Code) -> None:
        """In a shell of its own, as a notebook runs a command."""
        with suppress(Ended), self._limited(code.place):
            self.paths.subshell(partial(self._code, code))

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
            self.state.store(name, [Word(str(source.path) if not self.paths.targets else os.path.abspath(source.path))])
        self._code(Code.of(source))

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
            self.paths.restoring(partial(self._command, words, spot), lambda: self._put_back(before))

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
            self.paths.jump(name, rest)
        elif name in ("command", "builtin", "time") and rest and re.fullmatch(r"[^-=][^=]*", rest[0].text):
            self._command(rest, spot, calls_functions=name == "time")
        elif name == "exec" and rest:
            self._program(rest, spot)
            self.state["status"] = None if self.paths.targets else 0
            self.paths.jump("exit", [])
        elif name in ("source", ".") and rest:
            self._source(rest, spot)
        elif name == "eval":
            self._evaluate(" ".join(each.text for each in rest), spot)
        elif name == "trap" and rest[1:] and rest[0].text != "-":
            self.paths.either(lambda: None, partial(self.paths.subshell, partial(self._trapped, rest[0].text, spot)))
        elif name == "wait":
            for number in [int(found[1]) for each in rest if (found := _JOB.fullmatch(each.text))] if rest else [None]:
                self.paths.end_job(number)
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
                self.paths.until("return", partial(self._block, function.blocks[0]))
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
        is_own = is_known(name) and not re.match(r"[/~]|.*bin/|.*conda", name) and self.files.find(name)
        if (_ACTIVATES.search(name) and not is_own) or _HOOK.search(spot.text):
            self.state["status"] = None
        elif source := self._script_named(words[0]):
            changed = {"BASH_SOURCE": [Word(os.path.abspath(source.path))], **({"@": words[1:]} if words[1:] else {})}
            before = {each: self.state.tables["variable"].get(each, ABSENT) for each in changed}
            self._put_back({each: Variable(numbered(value)) for each, value in changed.items()})
            self.sources.append(source)
            self.paths.until("return", partial(self._code, Code.of(source)))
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
                handed = self._handed_to_an_image() if name in ("apptainer", "singularity") else {}
                if wrapper.is_isolated:
                    self._hide_variables(exported_too=True, spot=spot)
                self._put_back(handed)
                for file in [*wrapper.env_files, *self._set_text("UV_ENV_FILE").split() * (name == "uv")]:
                    self._export_file(file, spot)
                for file in wrapper.mounts:
                    self.files.spoil(file)
                allocation = slurm_variables(wrapper.options) if name in ("srun", "salloc") else {}
                for key, word in (wrapper.variables | allocation).items():
                    self.state.put("variable", key, Variable((word,) if word else (), "x"))
                if wrapper.starts_several:
                    self._give_up(spot, "starts several processes, which could share a card", name, forgets=False)
                if wrapper.folder:
                    self.files.enter(wrapper.folder.text)
                if text := wrapper.options.get("--wrap"):
                    self._evaluate(text.text, spot)
                elif wrapper.words:
                    self._program(wrapper.words, spot, wrapper.options if name == "sbatch" else None)
                elif name != "env":
                    self._give_up(spot, "starts a program that it does not name", name, forgets=False)

            (self.paths.in_background if wrapper.detaches else self.paths.subshell)(wrapped)
            self.builtins.print(GAP)
            self.state["status"] = None
        elif name in _SHELLS or slurm is not None or name.endswith((".sh", ".bash")) or self._is_script(words[0]):
            self.paths.subshell(partial(self._child, words[name in _SHELLS :], spot, slurm))
        else:
            arguments = [each.text for each in words[1:]]
            if arguments[:4] == ["env", "config", "vars", "set"]:  # conda exports them at the next activation
                self.state.forget_all(spot)
            if name == "git":
                self.files.note_git(arguments, spot)
            if not self.files.note_writes(name, arguments):
                self._give_up(spot, "edits a file that could not be worked out", name, forgets=False)
            is_certain = not self.paths.forks and not self.paths.may_have_left
            if (
                not self.paths.is_muted
                and (process := self._start(Command(words, spot, is_certain)))
                and self.paths.job
            ):
                self.state.put("job", (self.paths.job, next(self.paths.numbers)), process)
            self.builtins.print(GAP)
            self.state["status"] = None

    def _set_text(self, name: str) -> str:
        """Empty unless the script itself sets the variable."""
        return self.state.text(name) if name in self.state.tables["variable"] else ""

    def _handed_to_an_image(self) -> dict[str, Variable]:
        names = (re.fullmatch(r"(?:APPTAINER|SINGULARITY)ENV_(\w+)", each) for each in self.state.exported())
        return {found[1]: self.state.variable(found[0]) for found in names if found}

    def _export_file(self, name: str, spot: Spot) -> None:
        """Programs differ on quotes, and on whether such a file wins over a variable that is set."""
        for line in filter(None, map(str.strip, self.files.read(name).splitlines())):
            if found := re.fullmatch(r"(?:export\s+)?(\w+)\s*=(.*)", line):
                is_plain = re.fullmatch(r"[\w./:,@+-]*", found[2]) and not self.state.variable(found[1]).words
                self.state.put("variable", found[1], Variable((Word(found[2] if is_plain else GAP, spot),), "x"))
            elif not line.startswith("#"):
                self.state.forget_all(spot)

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
            if startup := self._set_text("BASH_ENV"):
                self._source([Word(startup)], spot)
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
