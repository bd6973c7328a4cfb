"""Two things that people type and typer cannot read: no command before MODEL, and a switch without its value."""

import os
from collections.abc import Iterable
from difflib import get_close_matches

from vramfit.cli.command import COMMANDS
from vramfit.errors import VramfitError, quoted
from vramfit.options.declared import Option, parse_options
from vramfit.readers.folder import PYTHON, SHELL

_OF_THE_PROGRAM = ("-h", "--help", "--help-all", "-V", "--version", "--install-completion", "--show-completion")


def with_command(words: list[str]) -> list[str]:
    """The command comes first. Without one it is `plan`."""
    if not words or words[0] in (*COMMANDS, *_OF_THE_PROGRAM):
        return words
    if words[0] in ("help", "version"):
        return [*words[1:2], f"--{words[0]}"]
    for place, word in enumerate(words if words[0].startswith("-") else ()):
        if word in COMMANDS and ("=" in words[place - 1] or not words[place - 1].startswith("-")):
            return [word, *words[:place], *words[place + 1 :]]
    near = get_close_matches(words[0].lower()[:200], COMMANDS, n=1, cutoff=0.7)
    if near and _is_plain_word(words[0]):
        raise VramfitError(f"{quoted(words[0])} is not a command. Did you mean `vramfit {near[0]}`?")
    if words[0].lower().endswith((*PYTHON, *SHELL, ".yaml", ".yml")):
        raise VramfitError(f"{quoted(words[0])} is not a model. To see whether it fits, put `check` before it.")
    return ["plan", *words]


def _is_plain_word(word: str) -> bool:
    """No model is named so."""
    return word.isalpha() and not os.path.exists(word)


def _reading(option: Option, word: str) -> object:
    try:
        return parse_options({option.name: word}, {option.name: option}, sweep=True)[option.name]
    except VramfitError:
        return None


def _is_switch(option: Option) -> bool:
    value = _reading(option, "true")
    return value is True or value == (True,)


def with_switches_filled(words: list[str], options: Iterable[Option]) -> list[str]:
    """`--dora MODEL` becomes `--dora true MODEL`. A plain word after a switch is its value, even a bad one."""
    by_flag = {name: option for option in options for name in option.flags}
    end = words.index("--") if "--" in words else len(words)
    filled = []
    for word, following in zip(words[:end], [*words[1:], ""], strict=False):
        filled.append(word)
        option = by_flag.get(word.replace("_", "-"))
        if option and _is_switch(option) and _reading(option, following) is None and not _is_plain_word(following):
            filled.append("true")
    return filled + words[end:]
