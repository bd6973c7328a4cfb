"""Reads a script once for each way through the branches that decide its settings."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from vramfit.readers.scripts.values import Fork

MOST_READINGS = 48
_MOST_STEPS = 150_000  # over all of them
Result = TypeVar("Result")


@dataclass(frozen=True)
class Followed(Generic[Result]):
    result: Result
    fork: Fork | None  # the first that left a setting unknown
    steps: int


def every_path(follow: Callable[[Mapping[Hashable, int]], Followed[Result]]) -> list[Result]:
    """`follow` takes the way to go at some forks, by their keys.

    The results cover every path between them. Past the limits, the remaining forks stay open.
    """
    pending: deque[dict[Hashable, int]] = deque([{}])
    results, readings = [], 1
    while pending:
        followed = follow(choices := pending.popleft())
        fork = followed.fork
        limit = min(MOST_READINGS, _MOST_STEPS // max(1, followed.steps))
        if fork is None or fork.key in choices or readings + fork.ways > limit:
            results.append(followed.result)
        else:
            readings += fork.ways
            pending += (choices | {fork.key: way} for way in range(fork.ways))
    return results
