"""The entry point: finds the command, runs it, and turns every ending into an exit code."""

import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import typer

from vramfit.cli.app import parse
from vramfit.cli.command import BAD_INPUT, COMMANDS, load_command
from vramfit.cli.words import with_command
from vramfit.errors import VramfitError, quoted
from vramfit.files import forget_inputs
from vramfit.options.declared import flag
from vramfit.report.streams import note, prepare_streams
from vramfit.trainers.hints import option_meant

# What a shell reports for a process that SIGINT or SIGPIPE ended. Neither can be taken for a verdict.
INTERRUPTED = 130
PIPE_CLOSED = 141
BUG = 70  # EX_SOFTWARE; Python's own 1 would read as "does not fit"
# click's UsageError, which newer releases of typer have a private copy of.
_USAGE_ERROR: type[Exception] = typer.BadParameter.__mro__[1]


def _usage_error(error: Exception, words: list[str]) -> VramfitError:
    """typer's message, with the option that a trainer's word or a near miss stands for."""
    name, unknown = with_command(words)[0], getattr(error, "option_name", None)
    if type(error).__name__ != "NoSuchOption" or name not in COMMANDS:
        return VramfitError(getattr(error, "format_message", error.__str__)())
    near = option_meant(str(unknown), [option.name for option in load_command(name).options], cutoff=0.7)
    remedy = f"Did you mean {flag(near)}?" if near else f"See `vramfit {name} --help-all`."
    return VramfitError(f"`vramfit {name}` has no option {quoted(unknown)}. {remedy}")


def _dispatch(words: list[str]) -> int:
    launch: list[str] = []
    if "--" in words[1:] and (name := with_command(words)[0]) in COMMANDS and load_command(name).takes_launch:
        words, launch = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        call = parse(words or ["--help"])
    except _USAGE_ERROR as error:
        raise _usage_error(error, words) from None
    if isinstance(call, int):
        return call if words else BAD_INPUT
    call = replace(call, launch=launch)
    return load_command(call.command).checked(call).run(call)


def run(words: Sequence[str]) -> int:
    """One command line, without the program's name; returns the exit code."""
    prepare_streams()
    forget_inputs()
    try:
        code = _dispatch(list(words))
        sys.stdout.flush()
    except VramfitError as error:
        note(f"Error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        note("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except OSError as error:  # a full disk under `> file`, as a rule
        _discard_output()
        note(f"Error: {error}")
        return BAD_INPUT
    except Exception:
        import traceback

        note(traceback.format_exc() + "This is a bug in vramfit. Please report it with the command line.")
        return BUG
    return code


def _discard_output() -> None:
    """Python flushes stdout as it exits, which would fail again, aloud."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())


def main() -> None:
    # Timelines are millions of small objects that stay, and few are in cycles. At Python's own threshold, looking
    # through them again and again takes a third of a batch's time.
    gc.set_threshold(1_000_000)
    code = run(sys.argv[1:])
    gc.freeze()  # or they are all looked through once more on the way out
    sys.exit(code)
