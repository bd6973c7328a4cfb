"""The record of a trainer's own command: how it takes its file and its options."""

from collections.abc import Mapping
from typing import NamedTuple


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
    implied: Mapping[str, Mapping[str, str]] = {}  # the defaults that a subcommand brings
    variables: tuple[str, ...] = ()  # of the environment, which its reader takes as keys

    @property
    def usage(self) -> str:
        return self.commands[0] if self.actions[1:] else f"{self.commands[0]} {self.actions[0]}"
