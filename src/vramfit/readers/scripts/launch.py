"""From a script, a notebook or a command to the runs that it starts."""

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.options.objectives import OBJECTIVES
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.gather import options_in
from vramfit.readers.scripts.interpreter import Interpreter
from vramfit.readers.scripts.launchers import allocated_gpus, launcher_of
from vramfit.readers.scripts.library import Library
from vramfit.readers.scripts.parsers import after_equals, config_file, options_of, split_options, typed
from vramfit.readers.scripts.shell import Command, Shell
from vramfit.readers.scripts.source import Source, Spot, parse, sources_of
from vramfit.readers.scripts.values import REST, Value, plain_or
from vramfit.releases.dates import RELEASES
from vramfit.trainers.common.reading import MODELLED_TASKS
from vramfit.trainers.launch.commands import BY_TASK, PROGRAMS, Program
from vramfit.trainers.trl.tasks import SUBCOMMAND

_PINNED = (*RELEASES, "liger[-_]kernel", *(each.trainer for each in PROGRAMS))
_PIN = re.compile(rf"\b({'|'.join(_PINNED)})(?:\[[\w,]*\])?==(\d+\.\d+(?:\.\d+)?)")
_SOUND = re.compile(r"""["']type["']\s*:\s*["'](audio|video)["']""")
_COMMENT = re.compile(r"(?m)^[ \t]*# vramfit: (-.*)")


def _pins(commands: Sequence[Command]) -> Value | None:
    """The releases that `pip install` names. The last pin of each wins."""
    pins, spot = dict[str, str](), None
    for command in commands:
        words = " ".join(each.data for each in command.words if isinstance(each.data, str))
        if re.search(r"\bpip3? install\b", words) and (named := _PIN.findall(words)):
            pins, spot = pins | dict(named), command.spot
    return Value(" ".join(f"{name}={release}" for name, release in pins.items()), spot) if pins else None


def _with_comments(runs: list[Found], sources: Sequence[Source], circumstances: Circumstances) -> list[Found]:
    """A line `# vramfit: --flag value` supplies what the script cannot say."""
    for source in sources:
        for line in _COMMENT.finditer(source.text):
            alone = re.sub(r"[^\n]", " ", source.text[: line.start(1)]) + line[1]
            for command in Shell(circumstances).commands(Source(source.path, alone, source.cell)):
                for each in runs:
                    each.options |= options_of(command.words)
    return runs


def _with_pins(runs: list[Found], commands: Sequence[Command]) -> list[Found]:
    if pins := _pins(commands):
        for each in runs:
            each.options.setdefault("versions", pins)
    return runs


def read_python(path: Path, circumstances: Circumstances) -> list[Found]:
    """A notebook that builds no trainer may launch one with a magic."""
    sources, library, shell = sources_of(path, circumstances.texts), Library(circumstances), Shell(circumstances)
    interpreter, commands = Interpreter(Source(path, ""), library), list[Command]()
    for source in sources:
        module, magics = parse(source)
        shell.variables |= {
            name: [each._replace(data=str(each.data))]
            for name, each in interpreter.module.names.items()
            if type(each.data) in (str, int)
        }
        with suppress(VramfitError):  # a magic need not be a shell's command
            commands += shell.commands(magics)
        library.environment |= {name: shell.variables[name][0] for name in shell.exported if shell.variables.get(name)}
        interpreter.run(source, module)
    runs = library.finished() or [run for each in commands for run in _runs_of(each, circumstances)]
    sound = next((Spot(each, found.span()) for each in sources if (found := _SOUND.search(each.text))), None)
    for each in runs:
        if sound and "images" in each.entries:
            each.unknowns["audio"] = sound, "or video in the samples is not counted"
        each.asks_for_emulated_bf16 |= library.asks_for_emulated_bf16
    return _with_comments(_with_pins(runs, commands), sources, circumstances)


def _overrides(words: Sequence[Value]) -> dict[str, Value]:
    """The words of the form key=value."""
    pairs = ((re.fullmatch(r"(?s)(\w+)=(.*)", str(word.data)), word) for word in words)
    return {pair[1]: typed(after_equals(word, pair[2])) for pair, word in pairs if pair}


def _of_a_trainer(program: Program, words: Sequence[Value], circumstances: Circumstances, command: Command) -> Found:
    """A trainer's own command: its file, with the options over it."""
    given, (_, first) = options_of(words), split_options(words)[""]
    found = Found(program.trainer, command.spot, is_script=False, separator=program.separator, usual_home=command.spot)
    leading = next(iter(first[: 1 - bool(_overrides(first[:1]))]), None)
    file = given.pop(program.file_option, None) if program.file_option else leading
    if rest := given.pop(REST, None):
        found.unknowns[(rest.site or command.spot).text[:80]] = rest.site or command.spot, "could hold more options"
    for key in ("launcher", "cloud", "accelerate", "sweep"):
        given.pop(key, None)
    for key, value in ((config_file(file, circumstances) if file else {}) | given | _overrides(first)).items():
        found.put(key, value)
    found.takes_pairs = program.takes_pairs and bool(file)
    return found


def _program_runs(words: list[Value], circumstances: Circumstances, command: Command) -> list[Found]:
    program, action = (str(plain_or(each, "")) for each in [*words, Value("")][:2])
    name = os.path.basename(program)
    for each in PROGRAMS:
        if name in each.commands and action in each.refused:
            raise VramfitError(f"{command.spot.place}: `{name} {action}` is not modelled. {MODELLED_TASKS}")
        if name in each.commands and action in each.actions:
            own = words[2:] if each is BY_TASK else itertools.takewhile(lambda word: word.data != "--", words[2:])
            found = _of_a_trainer(each, list(own), circumstances, command)
            found.put(SUBCOMMAND, words[1] if each is BY_TASK else None)
            return [found]
        is_its_script = program.endswith(each.scripts) and (
            not circumstances.find(program) or "stage" in split_options(words) or action.endswith((".yaml", ".yml"))
        )
        if program in each.modules or is_its_script:
            return [_of_a_trainer(each, words[1:], circumstances, command)]
    if not program.endswith(".py"):
        return []
    if path := circumstances.find(program):
        return read_python(path, replace(circumstances, words=words[1:], command=command.spot))
    if (task := name.removesuffix(".py")) in OBJECTIVES and {"model_name_or_path", "config"} & {*split_options(words)}:
        found = _of_a_trainer(BY_TASK, words[1:], circumstances, command)
        found.put(SUBCOMMAND, words[0]._replace(data=task))
        found.warnings.append(f"There is no {program} here, so it is taken to be TRL's script of that name.")
        return [found]
    raise VramfitError(f"{command.spot.place}: cannot find {program}. Check it from the folder that it is launched in.")


def _runs_of(command: Command, circumstances: Circumstances, allocated: Value | None = None) -> list[Found]:
    launcher, words = launcher_of(command, circumstances, allocated)
    if not words:
        return []
    gpus = plain_or(launcher.gpus, 1)
    inner = replace(circumstances, environment=command.environment, gpus=gpus if isinstance(gpus, int) else 1)
    runs = _program_runs(words, inner, command)
    for found in runs:
        found.options = options_in(command.environment) | found.options
        launcher.apply(found)
    return runs


def read_shell(source: Source, circumstances: Circumstances) -> list[Found]:
    shell, allocated = Shell(circumstances), allocated_gpus(source)
    shell.variables |= {name: [value] for name, value in allocated.items()}
    commands, runs = list(shell.commands(source)), list[Found]()
    total = allocated.get("SLURM_GPUS")
    for command in commands:
        first, folder, *_ = (*(each.data for each in command.words), "", "")
        if first == "cd" and isinstance(folder, str):
            entered = [each / folder for each in circumstances.folders[:4]]
            circumstances = replace(circumstances, folders=(*entered, *circumstances.folders))
        runs += _runs_of(command, circumstances, total)
    for each in runs if shell.assumed else ():
        each.warnings.append(f"{', '.join(sorted(shell.assumed))}: taken to be unset, so the script's default holds.")
    return _with_comments(_with_pins(runs, commands), [source], circumstances)
