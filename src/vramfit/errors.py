"""The exceptions that users see, and help in wording them."""

from collections.abc import Iterable


class VramfitError(Exception):
    """Bad input. The message names the value, where it came from, and the remedy."""


class NoTraining(VramfitError):
    """A file was read, and starts no training. In a folder, that is no fault."""


class TrainerRefuses(VramfitError):
    """The trainer itself would stop at these settings, so the run cannot happen."""


class LacksAdapters(TrainerRefuses):
    """Its weights are quantized, and so cannot be trained themselves."""


class DoesNotFit(Exception):
    """What `Estimate.require` raises. The message is the estimate's report."""


def quoted(value: object) -> str:
    """A user's value for a message: escaped, and cut short if it is long."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """' Did you mean a or b?' for the nearest known names, or nothing if none is near."""
    from difflib import get_close_matches

    by_key = {candidate.lower(): candidate for candidate in known}
    near = get_close_matches(name.lower()[:200], by_key, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(by_key[key] for key in near)}?" if near else ""


def either(names: Iterable[str]) -> str:
    """'a, b or c'"""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
