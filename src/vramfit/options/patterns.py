"""A user's regular expression, matched within a limit on time and memory."""

from collections.abc import Iterable
from math import prod
from time import monotonic

_MAX_SECONDS = 2
_MAX_CHARACTERS = 100_000  # with counted repeats written out, as `regex` does to compile them


def full_matches(pattern: str, names: Iterable[str]) -> set[str]:
    """The names that the pattern matches whole. A ValueError says what is wrong with the pattern."""
    import regex  # unlike `re`, it can give up

    counts = regex.findall(r"\{([0-9]+),?[0-9]*\}", pattern)
    if len(pattern) * prod(max(1, int(count[:9])) for count in counts) > _MAX_CHARACTERS:
        raise ValueError(f"is over the limit of {_MAX_CHARACTERS:,} characters, with its repeats written out")
    deadline = monotonic() + _MAX_SECONDS
    try:
        compiled = regex.compile(pattern)
        return {name for name in names if compiled.fullmatch(name, timeout=max(0, deadline - monotonic()))}
    except (regex.error, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    except TimeoutError:
        raise ValueError(f"takes over {_MAX_SECONDS} seconds to match. Remove its nested repeats") from None
