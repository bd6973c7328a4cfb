"""From a script, a notebook or a command to the runs that it starts."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.readers.scripts.afterwards import excuse_exports
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.commands import trainer_run
from vramfit.readers.scripts.follow import Kernel, follow_python
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.frameworks import other_framework
from vramfit.readers.scripts.gather import options_in
from vramfit.readers.scripts.launchers import Program, launcher_of, program_of
from vramfit.readers.scripts.notebook import Notebook
from vramfit.readers.scripts.programs import is_harmless, leaves_the_gpu_alone, requirements_of
from vramfit.readers.scripts.shell.files import SETTINGS
from vramfit.readers.scripts.shell.interpreter import Command, Shell
from vramfit.readers.scripts.shell.state import GAP, MANY, Word, is_known
from vramfit.readers.scripts.shell.syntax import Code, masked
from vramfit.readers.scripts.source import Source, Spot, sources_of
from vramfit.readers.scripts.surroundings.parsers import config_file, options_of
from vramfit.readers.scripts.values import REST, Value, plain_or
from vramfit.readers.scripts.visible import visible_variable
from vramfit.trainers.launch.commands import COMMANDS

_SOUND = re.compile(r"""["']type["']\s*:\s*["'](audio|video)["']""")
_COMMENT = re.compile(r"(?m)^[ \t]*# vramfit: (-.*)")
_WRITES = re.compile(r"""dump\(|\.write\w*\(|\.save\(|open\(.*["'][wa]|shutil\.""")
_MOST_PROGRAMS = 200  # of Python, that one script may start
_MOST_DOUBTS = 20
_MOST_NESTED = 3  # notebooks that launch notebooks
_MOST_REQUIRED = 12  # variables without which a script stops
_MAY_USE_THE_GPU = "is not followed, and could start a process on the GPU"


@dataclass
class _Process:
    spot: Spot
    cards: Value | None  # those that are visible
    runs: list[Found]

    def could_share_with(self, other: "_Process") -> bool:
        lists = [plain_or(each.cards) for each in (self, other)]
        return None in lists or not {*lists[0].split(",")}.isdisjoint(lists[1].split(","))


class Launches:
    """Follows a shell, and collects the runs of the programs that it starts."""

    def __init__(
        self,
        circumstances: Circumstances,
        environment: Mapping[str, Value],
        required: Collection[str] = (),
        depth: int = 0,
    ) -> None:
        self.shell = Shell(circumstances, self._start, environment, required)
        self.held: Callable[[], list[Found]] = list  # the runs whose trainers a notebook's kernel holds
        self.runs: dict[object, Found] = {}
        self.started = 0  # of runs, with those that repeat another
        self._requirements: list[Value] = []
        self._refusals: list[VramfitError] = []
        self._depth, self._programs = depth, 0

    def _start(self, command: Command) -> _Process | None:
        program, spot = program_of(command.words), command.spot
        if program.kind in ("command", "module") and is_harmless(program.words):
            self._requirements += requirements_of(program.words, self.shell.files)
            return None
        first = program.words[0]
        name = "python" if program.kind in ("code", "stdin") else first.text
        name = (name if is_known(name) else (first.site or spot).text)[:80]
        try:
            runs = self._runs_of(program, command)
        except VramfitError as error:
            self._refusals.append(error)
            cause = re.sub(r"^.*?line \d+: ", "", str(error)).rstrip(".")
            self.shell.unread.setdefault(name, (spot, f"could start a process on the GPU, and was not read ({cause})"))
            runs = []
        if runs is None:
            return None
        if not runs:
            self.shell.unread.setdefault(name, (spot, _MAY_USE_THE_GPU))
        self.started += len(runs)
        cards = self.shell.state.variable(visible_variable(self.shell.state.exported()))
        visible = cards.words[0].value if cards.words and "x" in cards.flags else None
        process = _Process(spot, visible, [self.runs.setdefault(each.identity(), each) for each in runs])
        for other in filter(process.could_share_with, self.shell.paths.jobs[-_MOST_DOUBTS:]):
            for each in (*process.runs, *other.runs):
                each.unknowns["&"] = (
                    other.spot,
                    "leaves this running beside a later command, and they could share a card",
                )
        return process

    def _runs_of(self, program: Program, command: Command) -> list[Found] | None:
        """None for a helper that leaves the GPU alone."""
        files, spot, (first, *rest) = self.shell.files, command.spot, program.words
        if refusal := other_framework(program.words + (program.spawner or [])):
            raise VramfitError(f"{spot.place}: {refusal}")
        if program.kind == "command" and not first.text.endswith(COMMANDS):
            return []
        if program.kind == "command" and rest and rest[0].text in ("env", "version", "fetch", "--help", "--version"):
            return None
        self._programs += 1
        if self._programs > _MOST_PROGRAMS or self._depth > _MOST_NESTED:
            raise VramfitError(f"{spot.place}: the script starts over {_MOST_PROGRAMS} programs, or starts itself.")
        path, text = self._python_of(program)
        outer = replace(files.circumstances, environment=self.shell.state.exported())
        launcher = launcher_of(program, outer)
        gpus, words = plain_or(launcher.gpus, 1), [each for word in rest for each in _values(word)]
        inner = replace(outer, gpus=gpus if isinstance(gpus, int) else 1, words=words, command=spot)
        if found := trainer_run(first.text, words, inner, spot, is_here=path is not None):
            runs = [found]
        elif path and text is not None:
            runs = read_python(path, replace(inner, texts={**inner.texts, path: text}), self._depth + 1)
            if not runs:
                self._note_writes(text, program)
                return None if leaves_the_gpu_alone(text) and not outer.is_unknown(path) else []
        elif program.kind == "command":
            return []
        else:
            self._note_writes("dump(", program)
            written = first.text if is_known(first.text) else (first.site or spot).text
            raise VramfitError(
                f"{spot.place}: cannot find {written[:200]}. Check it from the folder that it is launched in."
            )
        for each in runs:
            each.options = options_in(inner.environment) | each.options
            launcher.apply(each)
            each.earlier += self.held()
            self._note_files(each, program, path, spot)
            if program.is_launch_unknown:
                each.unknowns[(command.words[0].site or spot).text[:80]] = spot, "could be any launcher"
            if not command.is_certain:
                each.warnings.append(
                    f"{spot.place}: whether this command runs could not be worked out, so it is checked."
                )
        return runs

    def _python_of(self, program: Program) -> tuple[Path | None, str | None]:
        files, name = self.shell.files, program.words[0].text
        if program.kind in ("code", "stdin"):
            text = name if program.kind == "code" else self.shell.state["input"]
            is_lost = not text.strip(GAP + MANY + "\n")
            return Path("the inline Python"), None if is_lost else re.sub(f"[{GAP}{MANY}]", "_unknown_", text)
        stem = name.replace(".", "/")
        modules = [f"{root}{stem}{end}" for root in ("", "src/") for end in (".py", "/__main__.py")]
        names = {"file": [name], "module": modules}.get(program.kind, [])
        path = next(filter(None, map(files.find, names)), None)
        return path, files.circumstances.last_text(path) if path else None

    def _note_writes(self, python: str, program: Program) -> None:
        """A helper that writes files may change any config that it names, or is given."""
        if _WRITES.search(python):
            named = re.findall(r"""["']([^"'\n]{1,200})["']""", python)
            for name in (*named, *(each.text.rpartition("=")[2] for each in program.words[1:])):
                if name.endswith((".yaml", ".yml", ".json", ".toml", ".env", ".py")):
                    self.shell.files.spoil(name)

    def _note_files(self, found: Found, program: Program, path: Path | None, spot: Spot) -> None:
        """Doubts each file of the run that is unknown, and hands over a DeepSpeed config that the script wrote."""
        circumstances, first = self.shell.files.circumstances, program.words[0]
        names = [each.text.rpartition("=")[2] for each in (*program.words, *(program.spawner or ()))]
        names += [name for each in found.entries if isinstance(name := found.get(each), str)]
        for each in filter(None, [path, *(circumstances.find(name) for name in names if name.endswith(SETTINGS))]):
            if circumstances.is_unknown(each):
                found.unknowns[str(each)] = spot, "is changed before this in a way that is not followed"
        name = found.get("deepspeed")
        if isinstance(name, str) and circumstances.find(name) in circumstances.texts:
            value = found.entries["deepspeed"].value
            settings = config_file(value, circumstances)
            found.put("deepspeed", Value({key: each for key, each in settings.items() if key != REST}))
        name = ((found.launcher or {}).get("deepspeed_config") or {}).get("deepspeed_config_file")
        if isinstance(name, str) and circumstances.find(name) in circumstances.texts:
            found.unknowns[name] = spot, "is written by the script, and only the file on disk is read"
        if path and program.kind == "file" and not circumstances.find(first.text):
            found.warnings.append(f"{(first.site or spot).text[:200]} is taken to be {path}.")
        if circumstances.replaced_by:
            found.unknowns["git"] = circumstances.replaced_by, "could change any file that this run reads"
        if self.shell.files.is_lost:
            found.unknowns["cd"] = spot, "depends on a condition, so this command's files could be others"

    def finished(self, own: Sequence[Found], sources: Sequence[Source]) -> list[Found]:
        """`own` are the runs of a notebook's kernel."""
        runs = [*own, *self.runs.values()]
        if self._refusals and not runs:
            raise next((each for each in self._refusals if "not modelled" in str(each)), self._refusals[0])
        options = self._comments([*sources, *self.shell.sources])
        for each in runs:
            each.unknowns |= dict(list(self.shell.unread.items())[:_MOST_DOUBTS])
            each.requirements = [*self._requirements, *each.requirements]
            each.options |= options
            if names := sorted(f"${name}" if not name.isidentifier() else name for name in self.shell.state.assumed):
                each.warnings.append(f"{', '.join(names[:40])}: taken to be unset, so the script's default holds.")
        return runs

    def _comments(self, sources: Sequence[Source]) -> dict[str, Value]:
        """A line `# vramfit: --flag value` supplies what the script cannot say."""
        options: dict[str, Value] = {}
        for source in dict.fromkeys(sources):
            for line in _COMMENT.finditer(source.text):
                code = Code.of(source, line.span(1))
                codes = [code.part(*each.span()) for each in re.finditer(r"\S+", masked(code).partition(" #")[0])]
                options |= options_of([each.value for each in self.shell.expander.words(codes)])
        return options


def _values(word: Word) -> list[Value]:
    """An option keeps its name when its value is unknown. What could be several words is a value and more options."""
    option = re.match(r"--?[\w-]+(?==)", word.text)
    if is_known(word.text):
        return [word.value]
    if option:
        guess = word.guess and word.guess.partition("=")[2]
        return [Value(option[0], word.site, word.site), word._replace(guess=guess).value]
    if word.text.strip(GAP + MANY) and MANY in word.text and not word.text.startswith("-"):
        return [word.value, word.value]
    return [word._replace(guess=None).value] * 2 if MANY in word.text else [word.value]


def read_python(path: Path, circumstances: Circumstances, depth: int = 0) -> list[Found]:
    """The runs of a script or a notebook, and those that its magics launch."""
    sources = sources_of(path, circumstances.texts)
    return follow_python(path, circumstances, lambda kernel: _read_cells(kernel, sources, circumstances, depth))


def _read_cells(kernel: Kernel, sources: Sequence[Source], circumstances: Circumstances, depth: int) -> list[Found]:
    launches = Launches(circumstances, kernel.environment, (), depth)
    launches.held = kernel.started
    notebook = Notebook(
        launches.shell,
        lambda source, statements: kernel.run(source, statements, launches.shell.files.circumstances),
        kernel.environment,
    )
    later: list[Source] = []
    for source in sources:
        before = len(kernel.started()), launches.started
        notebook.run(source)
        later = [*later, source] if any(before) and before == (len(kernel.started()), launches.started) else []
    runs = launches.finished(kernel.finished(), sources)
    if notebook.notes and not runs:
        raise VramfitError(notebook.notes[0].partition(" Jupyter")[0])
    sound = next((Spot(each, found.span()) for each in sources if (found := _SOUND.search(each.text))), None)
    for each in runs:
        if sound and "images" in each.entries:
            each.unknowns["audio"] = sound, "or video in the samples is not counted"
        excuse_exports(each, later)
        each.warnings += notebook.notes[:_MOST_DOUBTS]
    return runs


def read_shell(source: Source, circumstances: Circumstances) -> list[Found]:
    """A script that stops with an error when a variable is unset is read again, with that variable unknown."""
    required: list[str] = []
    while True:
        launches = Launches(circumstances, circumstances.environment, required)
        launches.shell.run_script(source)
        if not (launches.shell.paths.has_failed and launches.shell.state.assumed) or len(required) > _MOST_REQUIRED:
            return launches.finished([], [])
        required.append([*launches.shell.state.assumed][-1])
