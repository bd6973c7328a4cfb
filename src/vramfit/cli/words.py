"""Reads a command line as people type it: no command before MODEL, options first, switches without a value."""

import os
from collections.abc import Iterable

from vramfit.cli.command import COMMANDS, load_command
from vramfit.errors import VramfitError, quoted
from vramfit.run.options import Option, parse_options


def _reads_as(option: Option, word: str) -> list[object]:
    """The values that `word` gives the option; none if it is not valid for it."""
    try:
        value = parse_options({option.name: word}, {option.name: option}, sweep=True)[option.name]
    except VramfitError:
        return []
    return list(value) if option.swept else [value]


def is_switch(option: Option) -> bool:
    return any(value is True for value in _reads_as(option, "true"))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and not word[1].isdigit()


def split(words: list[str], options: Iterable[Option], *, wants_argument: bool) -> tuple[list[str], list[str]]:
    """The options, each as one word or as a flag and its value; and the other words.

    A word after a switch is its value if it reads as one. If it does not, it is a bad value, unless the
    command still lacks its argument: `--dora google/gemma_2b`.
    """
    by_flag = {flag: option for option in options for flag in (option.flag, option.short) if flag}
    flags: list[str] = []
    others: list[str] = []
    doubtful: list[int] = []
    rest = words[::-1]
    while rest:
        word = rest.pop()
        if word == "--":
            others += reversed(rest)
            break
        if not _is_flag(word):
            others.append(word)
            continue
        flag, equals, value = word.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")  # as in a trainer's arguments and a batch file's columns
        option = by_flag.get(flag)
        if option is None:  # `-r16`, or a mistake that the parser will name
            flags.append(flag + equals + value)
        elif equals:
            flags += [flag, value]
        elif rest and not _is_flag(rest[-1]):
            flags += [flag, rest.pop()]
            if is_switch(option) and not _reads_as(option, flags[-1]):
                doubtful.append(len(flags) - 1)
        elif is_switch(option):
            flags += [flag, "true"]
        else:
            raise VramfitError(f"{flag} needs a value. {option.help}")
    if wants_argument and not others and doubtful:
        place = max(doubtful, key=lambda index: len(flags[index]))
        others, flags[place] = [flags[place]], "true"
    return flags, others


def route(words: list[str]) -> tuple[str, list[str]]:
    """The command and its words. Without a command it is `plan`."""
    if words[0] in COMMANDS:
        return words[0], words[1:]
    leading = words[:1]
    if _is_flag(words[0]):
        _, others = split(words, load_command("plan").options, wants_argument=True)
        leading = [word for word in others if word in COMMANDS] or others
    if leading and leading[0] in COMMANDS:
        place = words.index(leading[0])
        return leading[0], words[:place] + words[place + 1 :]
    if leading and leading[0].isalpha() and not os.path.exists(leading[0]):
        from difflib import get_close_matches

        for near in get_close_matches(leading[0].lower()[:200], COMMANDS, n=1, cutoff=0.7):
            raise VramfitError(f"{quoted(leading[0])} is not a command. Did you mean `vramfit {near}`?")
    return "plan", words
