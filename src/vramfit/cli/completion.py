"""Tab completion, through typer's scripts for bash, zsh, fish and PowerShell."""

import os
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

import typer
from typer.core import TyperGroup

from vramfit.cli.command import COMMANDS, DONE, MODEL, SET, load_command
from vramfit.errors import VramfitError, quoted


def _model_names() -> Iterable[str]:
    from vramfit.models.catalog import known_names

    return known_names()


def _card_names() -> Iterable[str]:
    from vramfit.gpus.cards import all_cards

    return (card.name.replace(" ", "-") for card in all_cards())


def _completer(name: str) -> Callable[[str], list[str]] | None:
    """Where there is none, the shell offers file names."""
    candidates = {MODEL.metavar: _model_names, "gpu": _card_names}.get(name)
    if candidates is None:
        return None

    def complete(incomplete: str) -> list[str]:
        return [each for each in candidates() if each.startswith(incomplete)]

    return complete


def _typer_command(name: str) -> Any:
    command = load_command(name)
    parameters = []

    def add(key: str, annotation: Any, declaration: Any) -> None:
        parameters.append(Parameter(key, Parameter.KEYWORD_ONLY, annotation=annotation, default=declaration))

    if command.argument:
        add("argument", str, typer.Argument("", autocompletion=_completer(command.argument.metavar)))
    for option in command.options:
        flags = filter(None, (option.flag, option.short))
        declaration = typer.Option(None, *flags, help=option.help, autocompletion=_completer(option.name))
        add(option.name, list[str] if option is SET else str, declaration)

    def receive(**_: object) -> None:
        """typer reads a command's parameters from a function's signature."""

    receive.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    receive.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False)
    app.command(name)(receive)
    return typer.main.get_command(app)


class _Commands(TyperGroup):
    """Lists every command, and builds only the one on the line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        implied = bool(args) and ctx.resilient_parsing and args[0] not in COMMANDS
        return super().parse_args(ctx, ["plan", *args] if implied else args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        return args[0], _typer_command(args[0]), args[1:]

    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        found = super().shell_complete(ctx, incomplete)
        if not found:  # `vramfit goo`
            found = _typer_command("plan").params[0].shell_complete(ctx, incomplete)
        return found


def complete(words: list[str]) -> int:
    """Answers the shell's request, or prints or installs its script."""
    if words[1:] and not words[1].startswith("-") and words[1] not in ("bash", "zsh", "fish", "powershell", "pwsh"):
        raise VramfitError(f"There is no completion for {quoted(words[1])}. Use bash, zsh, fish or powershell.")
    app = typer.Typer(cls=_Commands)
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    if words[1:]:  # typer takes the shell's name as a value only when told not to detect it
        os.environ["_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION"] = "1"
    try:
        app(words, prog_name="vramfit")
    except SystemExit as ending:
        if ending.code:
            raise VramfitError("Name the shell: --show-completion bash, zsh, fish or powershell.") from None
    return DONE
