"""The typer app. Its parameters come from each option's one declaration, and only the command in use is built."""

import os
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from vramfit.cli.command import COMMANDS, MODEL, OUTPUT, Call, load_command
from vramfit.cli.words import with_command, with_switches_filled
from vramfit.options.declared import GROUPS, RUN_OPTIONS, Option

# What most people need. These open every help page that has them.
COMMON = (
    *("gpu", "method", "sequence_len", "batch_size", "lora_r"),
    *("trainer", "gpus", "dataset", "emit", "format"),
)
_ALSO_IN_SHORT_HELP = ("test_set_gpu_mem_capacity", "task", "strategy", "versions")
_PANELS = (*GROUPS[:4], OUTPUT, *GROUPS[4:])
_HELP, _HELP_ALL = ("-h", "--help"), "--help-all"
_SETTINGS = {"help_option_names": [*_HELP, _HELP_ALL], "token_normalize_func": lambda word: word.replace("_", "-")}
_NO_VALUE = " "  # typer would show an empty one as the type
_SUMMARY = "Find the fine-tuning configurations that fit on a GPU, without the GPU."
_EXAMPLES = (
    "vramfit --gpu 3090",
    "vramfit meta-llama/Llama-3.1-8B --gpu 4090",
    "vramfit explain Qwen/Qwen3-8B --gpu T4 -s 2048 --trainer trl",
    "vramfit check train.yaml --gpu L4",
)


def grouped(options: Iterable[Option]) -> dict[str, list[Option]]:
    """A command's own groups come first."""
    groups: dict[str, list[Option]] = {}
    for option in options:
        groups.setdefault(option.group, []).append(option)
    return dict(sorted(groups.items(), key=lambda each: _PANELS.index(each[0]) if each[0] in _PANELS else -1))


def _model_names(incomplete: str) -> list[str]:
    from vramfit.models.catalog import known_names

    return [name for name in known_names() if name.startswith(incomplete)]


def _card_names(incomplete: str) -> list[str]:
    from vramfit.gpus.cards import all_cards

    return [name for card in all_cards() if (name := card.name.replace(" ", "-")).startswith(incomplete)]


def _parameter(name: str, annotation: Any, declaration: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=declaration)


def _parameters(options: Iterable[Option], *, for_help: bool) -> list[Parameter]:
    """Every value stays text here. An option's own parser converts it, as it does a CSV cell or a Python keyword."""
    ordered = [option for group in grouped(options).values() for option in group]
    ordered.sort(key=lambda option: COMMON.index(option.name) if option.name in COMMON else len(COMMON))
    return [
        _parameter(
            f"option_{option.name}",  # `from` is a keyword
            list[str] if option.repeats else str,
            typer.Option(
                None,
                *(filter(None, (option.flag, option.short)) if for_help else option.flags),
                metavar=_NO_VALUE if option.metavar == "BOOL" else option.metavar,
                help=option.help + (f" Default: {option.default}." if option.default else ""),
                show_default=False,
                rich_help_panel=None if option.name in COMMON else option.group,
                autocompletion=_card_names if option.name == "gpu" else None,
            ),
        )
        for option in ordered
    ]


def _taking(parameters: list[Parameter], function: Callable[..., Any]) -> Callable[..., Any]:
    """typer reads a command's parameters from its function's signature."""
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def _with_examples(summary: str, examples: Iterable[str]) -> str:
    lines = [f"  {example}" for example in examples]
    return "\n".join([summary, "", "\b", *lines]) if lines else summary


def _without_value(option: Any) -> Any:
    option.metavar = _NO_VALUE
    return option


class _Command(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        return _without_value(super().get_help_option(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        argument = load_command(str(self.name)).argument
        return ["[OPTIONS]"] if not argument else [argument.metavar, "[OPTIONS]"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_switches_filled(args, load_command(str(self.name)).options))


def _is_common(option: Option) -> bool:
    """A command's own options are, too."""
    return option.name in (*COMMON, *_ALSO_IN_SHORT_HELP) or option.name not in RUN_OPTIONS


def _built(name: str, words: list[str] | None = None) -> Any:
    """Invoking it returns the `Call`, which is run outside typer: that would turn a closed pipe into exit code 1.

    typer builds a validator for each parameter, so to parse `words` it gets only the options that they name.
    """
    command, line = load_command(name), " ".join(words or ()).replace("_", "-")
    is_short_help = not set(_HELP).isdisjoint(words or ())
    options = [
        each
        for each in command.options
        if words is None or any(flag in line for flag in each.flags) or (is_short_help and _is_common(each))
    ]
    hidden = len(command.options) - len(options)
    more = f"{_HELP_ALL} lists {hidden} more options. " if is_short_help and hidden else ""

    def called(argument: str = "", rest: list[str] | None = None, **raw: Any) -> Call:
        return Call(name, argument, {key.removeprefix("option_"): value for key, value in raw.items()}, rest or [])

    parameters = _parameters(options, for_help=words is None or is_short_help)
    if argument := command.argument:
        names = _model_names if argument.metavar == MODEL.metavar else None
        declared = typer.Argument(
            "", metavar=argument.metavar, help=argument.help, show_default=False, autocompletion=names
        )
        parameters.append(_parameter("argument", str, declared))
    parameters.append(_parameter("rest", list[str], typer.Argument(None, metavar="…", hidden=True)))
    app = typer.Typer(add_completion=False, context_settings=_SETTINGS)
    help, epilog = _with_examples(COMMANDS[name], command.examples), f"{more}A switch also takes true or false."
    app.command(name, cls=_Command, help=help, epilog=epilog)(_taking(parameters, called))
    return typer.main.get_command(app)


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_command(args))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        shows_all = ctx.resilient_parsing or _HELP_ALL in args
        return args[0], _built(args[0], None if shows_all else args[1:]), args[1:]

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, name: str) -> Any:
        """Enough of it for a list."""
        return TyperCommand(name, help=COMMANDS[name]) if name in COMMANDS else None

    def get_params(self, ctx: Any) -> Any:
        """The overview shows the common options too. They belong to `plan`, which a bare MODEL runs."""
        common = (
            [each for each in _built("plan").params if str(each.name).removeprefix("option_") in COMMON]
            if ctx.meta.get("overview")
            else []
        )
        return [*common, *map(_without_value, super().get_params(ctx))]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        ctx.meta["overview"] = True
        super().format_help(ctx, formatter)

    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        return super().shell_complete(ctx, incomplete) or _built("plan").params[-2].shell_complete(ctx, incomplete)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"vramfit {version('vramfit-planner')}")
        raise typer.Exit


def _overview(
    version: bool = typer.Option(False, "--version", "-V", help="Print the version.", callback=_print_version),
) -> None:
    pass


def parse(words: list[str]) -> Call | int:
    """An exit code where typer has already answered, as for --help."""
    if words[:1] in (["--install-completion"], ["--show-completion"]) and words[1:]:
        os.environ["_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION"] = "1"  # only then does it take the shell's name
    app = typer.Typer(
        cls=_Commands,
        callback=_overview,
        help=_with_examples(_SUMMARY, _EXAMPLES),
        epilog="Exit codes: 0 it fits or the job is done, 1 it does not fit, 2 bad input.",
        subcommand_metavar="[COMMAND] MODEL [OPTIONS]",
        options_metavar="",
        context_settings=_SETTINGS,
    )
    outcome: Call | int = typer.main.get_command(app).main(words, prog_name="vramfit", standalone_mode=False)
    return outcome
