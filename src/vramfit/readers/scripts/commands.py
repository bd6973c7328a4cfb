"""The trainers' own commands: `trl`, `axolotl train` and `llamafactory-cli train`."""

import itertools
import os
import re
from collections.abc import Sequence

from vramfit.errors import VramfitError
from vramfit.options.objectives import OBJECTIVES
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.parsers import after_equals, config_file, options_of, split_options, typed
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import REST, Value, plain_or
from vramfit.trainers.common.reading import MODELLED_TASKS
from vramfit.trainers.trl.task import SUBCOMMAND

_TRL_OTHERS = ("rloo", "distillation")


def _overrides(words: Sequence[Value]) -> dict[str, Value]:
    """LLaMA-Factory's key=value."""
    pairs = ((re.fullmatch(r"(?s)(\w+)=(.*)", str(word.data)), word) for word in words)
    return {pair[1]: typed(after_equals(word, pair[2])) for pair, word in pairs if pair}


def _of_a_trainer(name: str, words: Sequence[Value], circumstances: Circumstances, spot: Spot) -> Found:
    """A trainer's own command: its file, with the options over it."""
    given, (_, first) = options_of(words), split_options(words)[""]
    found = Found(name, spot, is_script=False, usual_home=spot)
    file = given.pop("config", None) if name == "trl" else next(iter(first[: 1 - bool(_overrides(first[:1]))]), None)
    if rest := given.pop(REST, None):
        found.unknowns[(rest.site or spot).text[:80]] = rest.site or spot, "could hold more options"
    for key in ("launcher", "cloud", "accelerate", "sweep"):
        given.pop(key, None)
    for key, value in ((config_file(file, circumstances) if file else {}) | given | _overrides(first)).items():
        if key != REST:  # the launch doubts a file that is unknown
            found.put(key, value)
    found.takes_pairs = name == "llamafactory" and bool(file)
    return found


def trainer_run(
    program: str, words: list[Value], circumstances: Circumstances, spot: Spot, *, is_here: bool
) -> Found | None:
    """`words` follow the program, which is a command, a module or a file. `is_here` says that its Python was found."""
    name, action = os.path.basename(program), str(plain_or(words[0], "")) if words else ""
    if name == "trl" and action in _TRL_OTHERS:
        raise VramfitError(f"{spot.place}: `trl {action}` is not modelled. {MODELLED_TASKS}")
    if name == "trl" and action in OBJECTIVES:
        found = _of_a_trainer("trl", words[1:], circumstances, spot)
        found.put(SUBCOMMAND, words[0])
        return found
    if action == "train" and name in ("axolotl", "axolotl.cli.main", "llamafactory-cli", "lmf", "llamafactory.cli"):
        own = itertools.takewhile(lambda each: each.data != "--", words[1:])
        return _of_a_trainer("axolotl" if "axolotl" in name else "llamafactory", list(own), circumstances, spot)
    if program == "axolotl.cli.train":
        return _of_a_trainer("axolotl", words, circumstances, spot)
    if program.endswith(("src/train.py", "llamafactory/launcher.py")) and (
        "stage" in split_options(words) or action.endswith((".yaml", ".yml"))
    ):
        return _of_a_trainer("llamafactory", words, circumstances, spot)
    task = name.removesuffix(".py").removeprefix("trl.scripts.")
    if (
        not is_here
        and task != name
        and task in OBJECTIVES
        and {"model_name_or_path", "config"} & {*split_options(words)}
    ):
        found = _of_a_trainer("trl", words, circumstances, spot)
        found.put(SUBCOMMAND, Value(task, spot))
        if name.endswith(".py"):
            found.warnings.append(f"There is no {name} here, so it is taken to be TRL's script of that name.")
        return found
    return None
