"""The trainers' own commands, and how each takes its file and its options."""

from typing import NamedTuple

from vramfit.options.objectives import OBJECTIVES


class Program(NamedTuple):
    trainer: str
    commands: tuple[str, ...]
    actions: tuple[str, ...] = ("train",)  # the subcommands that train
    refused: tuple[str, ...] = ()  # those that train in a way that is not modelled
    modules: tuple[str, ...] = ()  # for python -m
    scripts: tuple[str, ...] = ()  # the ends of their paths, in a checkout
    file_option: str = ""  # names its file, which is otherwise the first word
    takes_pairs: bool = False  # after a file it takes key=value, and not --key value
    separator: str = "_"  # of the words in an option's name

    @property
    def usage(self) -> str:
        return self.commands[0] if self.actions[1:] else f"{self.commands[0]} {self.actions[0]}"


BY_TASK = Program("trl", ("trl",), tuple(OBJECTIVES), refused=("rloo", "distillation"), file_option="config")
PROGRAMS = (
    BY_TASK,
    Program("axolotl", ("axolotl", "axolotl.cli.main"), modules=("axolotl.cli.train",), separator="-"),
    Program(
        "llamafactory",
        ("llamafactory-cli", "lmf", "llamafactory.cli"),
        scripts=("src/train.py", "llamafactory/launcher.py"),
        takes_pairs=True,
    ),
)
COMMANDS = tuple(name for each in PROGRAMS for name in each.commands)
