"""What a command is made of.

To add one, write `cli/NAME.py` with a `COMMAND`, and give it a line in `COMMANDS`; `explain.py` is the pattern.
A module is imported only when its command runs or shows its help, so heavy imports go inside its function.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit import values
from vramfit.errors import VramfitError, quoted
from vramfit.options.declared import ENGINE, RUN_OPTIONS, Option, parse_options

if TYPE_CHECKING:
    from vramfit.models.model import Model

COMMANDS = {
    "plan": "What to launch, at each length. `vramfit MODEL` is short for this.",
    "explain": "Whether one configuration fits, what fills the card, and fixes.",
    "check": "The verdict for a training file, script, notebook or command.",
    "compare": "Which card to rent: the fewest GPUs that fit, the time and the cost.",
    "batch": "One estimate for each row of a CSV or JSON Lines file.",
    "parallel": "Search data, tensor, pipeline and sharding layouts for a cluster.",
    "offload": "Plan full fine-tuning with states in host RAM.",
    "measure": "Run real steps on this machine's device, beside the prediction.",
    "configure": "Turn the knobs in a terminal app, and watch the estimate follow.",
    "models": "List the bundled models.",
    "gpus": "List the known cards.",
    "spec": "Print a model's spec as JSON, ready to save and edit.",
}

DONE, DOES_NOT_FIT, BAD_INPUT = 0, 1, 2


@dataclass(frozen=True)
class Argument:
    metavar: str
    help: str
    required: bool = True
    repeats: bool = False


def file_path(value: object) -> Path:
    if not str(value).strip():
        raise ValueError("name a file.")
    return Path(os.path.expanduser(str(value)))


OUTPUT = "Output"
MODEL = Argument("MODEL", "A name from `vramfit models`, a Hub id, a spec file, or a config.json or its folder.")
SET = Option(
    "set", values.text, "FIELD=VALUE", "Override a field of the model's spec; repeatable.", "", ENGINE, repeats=True
)
FORMAT = Option("format", values.choice("table", "json", "csv"), "NAME", "table, json or csv.", "table", OUTPUT)
VERBOSE = Option(
    "verbose", values.boolean, "BOOL", "Add every setting, peak and tensor, and a chart.", "", OUTPUT, "-v"
)
HTML = Option("html", file_path, "FILE", "Also write the report as one self-contained page.", "", OUTPUT)


@dataclass(frozen=True)
class Call:
    """A command line, split up. The values are still text, and None where an option was not given."""

    command: str
    argument: str  # empty where an optional one was left out
    raw: Mapping[str, Any]
    rest: Sequence[str] = ()  # the words after the argument
    launch: Sequence[str] = ()  # those after --, for a command that takes one

    def options(self, declared: Mapping[str, Option] = RUN_OPTIONS, *, sweep: bool = False) -> dict[str, Any]:
        """Those of `declared` that were given, parsed."""
        return parse_options({name: self.raw.get(name) for name in declared}, declared, sweep=sweep)

    def value(self, option: Option, default: Any = None) -> Any:
        return self.options({option.name: option}).get(option.name, default)

    @property
    def format(self) -> str:
        return str(self.value(FORMAT, "table"))

    @property
    def overrides(self) -> tuple[str, ...]:
        return tuple(self.raw.get(SET.name) or ())

    def model(self) -> "Model":
        from vramfit.models.lookup import load_model

        return load_model(self.argument, self.overrides)


@dataclass(frozen=True)
class Command:
    run: Callable[[Call], int]  # returns the exit code
    argument: Argument | None
    options: tuple[Option, ...]  # each takes text; one that reads "true" as True may also stand bare
    examples: tuple[str, ...] = ()
    takes_launch: bool = False

    def checked(self, call: Call) -> "Command":
        """Refuses a call with too few arguments, or too many."""
        if self.argument and self.argument.required and not (call.argument.strip() or call.launch):
            raise VramfitError(f"`vramfit {call.command}` needs {self.argument.metavar}. {self.argument.help}")
        if call.rest and not (self.argument and self.argument.repeats):
            remedy = "A list takes commas (-r 8,16), and a value with a space needs quotes (--gpu 'RTX 4090')."
            if call.raw.get("dataset") and os.path.exists(call.rest[-1]):  # as the shell leaves a glob
                remedy = "For several data files, quote the glob (--dataset 'data/*.jsonl') or repeat --dataset."
            remedy = remedy if self.argument else f"`vramfit {call.command}` takes only options."
            raise VramfitError(f"Unexpected argument {quoted(call.rest[-1])}. {remedy}")
        return self


def load_command(name: str) -> Command:
    command: Command = import_module(f"vramfit.cli.{name}").COMMAND
    return command


def exit_code(verdict: str | None) -> int:
    return DONE if verdict in ("fits", None) else DOES_NOT_FIT
