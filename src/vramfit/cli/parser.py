"""Builds a command's typer parser from its declarations."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import typer

from vramfit.cli.command import COMMANDS, SET, Call, load_command
from vramfit.cli.words import split
from vramfit.errors import VramfitError, quoted
from vramfit.run.options import flag

_ARGUMENT = "argument"
# typer exports only this subclass of click's UsageError, whose home differs between its releases.
_UsageError: Any = typer.BadParameter.__base__


def typer_command(name: str, completer: Callable[[str], Any] = lambda _: None) -> Any:
    """`completer` gives the completion function for an option's name or an argument's metavar."""
    command = load_command(name)
    parameters = []

    def add(key: str, annotation: Any, declaration: Any) -> None:
        parameters.append(Parameter(key, Parameter.KEYWORD_ONLY, annotation=annotation, default=declaration))

    if command.argument:
        add(_ARGUMENT, str, typer.Argument("", autocompletion=completer(command.argument.metavar)))
    for option in command.options:
        flags = filter(None, (option.flag, option.short))
        declaration = typer.Option(None, *flags, help=option.help, autocompletion=completer(option.name))
        add(option.name, list[str] if option is SET or option.repeats else str, declaration)

    def receive(**_: object) -> None:
        """typer reads a command's parameters from a function's signature."""

    receive.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    receive.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False)
    app.command(name, help=COMMANDS[name])(receive)
    return typer.main.get_command(app)


def parse(name: str, words: list[str]) -> Call:
    command, parser = load_command(name), typer_command(name)
    flags, others = split(words, command.options, wants_argument=command.argument is not None)
    try:
        # Our own parsers convert the text. typer's conversion loads pydantic, which outlasts an estimate.
        raw, _, _ = parser.make_parser(typer.Context(parser)).parse_args(flags)
    except _UsageError as error:
        raise VramfitError(_unknown_option(name, error)) from None
    if len(others) > bool(command.argument):
        raise VramfitError(
            f"Unexpected argument {quoted(others[-1])}. A list takes commas (-r 8,16), "
            "and a value with a space needs quotes (--gpu 'RTX 4090')."
        )
    if command.argument and command.argument.required and not "".join(others).strip():
        raise VramfitError(f"`vramfit {name}` needs {command.argument.metavar}. {command.argument.help}")
    return Call("".join(others), {option.name: raw.get(option.name) for option in command.options})


def _unknown_option(name: str, error: Any) -> str:
    from vramfit.cli.aliases import meant

    written = getattr(error, "option_name", None)
    if written is None:
        return str(error.format_message())
    near = meant(written, [option.name for option in load_command(name).options], cutoff=0.7)
    remedy = f"Did you mean {flag(near)}?" if near else f"See `vramfit {name} --help`."
    return f"`vramfit {name}` has no option {quoted(written)}. {remedy}"
