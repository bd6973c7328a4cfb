"""The run that a trainer's own command starts."""

import itertools
import os
import re
from collections.abc import Sequence

from vramfit.errors import VramfitError
from vramfit.options.objectives import OBJECTIVES
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.parsers import after_equals, config_file, options_of, split_options, typed
from vramfit.readers.scripts.values import REST, Value, plain_or
from vramfit.readers.scripts.visible import put_visible
from vramfit.trainers.common.reading import MODELLED_TASKS
from vramfit.trainers.launch.commands import PROGRAMS
from vramfit.trainers.launch.program import Program
from vramfit.trainers.python.keywords import VISIBLE
from vramfit.trainers.trl.command import PROGRAM as BY_TASK
from vramfit.trainers.trl.tasks import SUBCOMMAND


def _overrides(words: Sequence[Value]) -> dict[str, Value]:
    """The words of the form key=value."""
    pairs = ((re.fullmatch(r"(?s)(\w+)=(.*)", str(word.data)), word) for word in words)
    return {pair[1]: typed(after_equals(word, pair[2])) for pair, word in pairs if pair}


def _of_a_trainer(program: Program, words: Sequence[Value], circumstances: Circumstances, spot: Spot) -> Found:
    """A trainer's own command: its file, with the options over it."""
    given, (_, first) = options_of(words), split_options(words)[""]
    found = Found(program.trainer, spot, is_script=False, separator=program.separator, usual_home=spot)
    leading = next(iter(first[: 1 - bool(_overrides(first[:1]))]), None)
    file = given.pop(program.file_option, None) if program.file_option else leading
    if rest := given.pop(REST, None):
        found.unknowns[(rest.site or spot).text[:80]] = rest.site or spot, "could hold more options"
    for key in ("launcher", "cloud", "accelerate", "sweep"):
        given.pop(key, None)
    for key, value in ((config_file(file, circumstances) if file else {}) | given | _overrides(first)).items():
        if key != REST:  # the launch doubts a file that is unknown
            found.put(key, value)
    for name in program.variables:
        found.put(name, circumstances.environment.get(name))
    if VISIBLE in program.variables:
        put_visible(found, circumstances.environment)
    found.takes_pairs = program.takes_pairs and bool(file)
    return found


def trainer_run(
    program: str, words: list[Value], circumstances: Circumstances, spot: Spot, *, is_here: bool
) -> Found | None:
    """`words` follow the program, which is a command, a module or a file. `is_here` says that its Python was found."""
    name, action = os.path.basename(program), str(plain_or(words[0], "")) if words else ""
    for each in PROGRAMS:
        if name in each.commands and action in each.refused:
            raise VramfitError(f"{spot.place}: `{name} {action}` is not modelled. {MODELLED_TASKS}")
        if name in each.commands and action in each.actions:
            own = words[1:] if each is BY_TASK else itertools.takewhile(lambda word: word.data != "--", words[1:])
            found = _of_a_trainer(each, list(own), circumstances, spot)
            found.put(SUBCOMMAND, words[0] if each is BY_TASK else None)
            for key in each.implied.get(action, {}).keys() - found.entries.keys():
                found.put(key, Value(each.implied[action][key]))
            return found
        has_settings = "stage" in split_options(words) or action.endswith((".yaml", ".yml"))
        if program in each.modules or (program.endswith(each.scripts) and has_settings):
            return _of_a_trainer(each, words, circumstances, spot)
    task = name.removesuffix(".py").removeprefix("trl.scripts.")
    if (
        not is_here
        and task != name
        and task in OBJECTIVES
        and {"model_name_or_path", "config"} & {*split_options(words)}
    ):
        found = _of_a_trainer(BY_TASK, words, circumstances, spot)
        found.put(SUBCOMMAND, Value(task, spot))
        if name.endswith(".py"):
            found.warnings.append(f"There is no {name} here, so it is taken to be TRL's script of that name.")
        return found
    return None
