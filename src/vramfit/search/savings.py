"""The changes that save memory and leave the result of training the same, and the fewest of them that a run needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.run.job import Job
from vramfit.search.fixes.adjustments import EXPANDABLE, neutral_adjustments
from vramfit.search.planner import Planner
from vramfit.search.setup import Row

_PLANNED = {"batch_size", "sync_each_batch", "vllm_share"}  # the plan chooses these by itself


class Change(NamedTuple):
    """One that leaves the result of training the same."""

    words: str
    options: Mapping[str, Any]

    def is_open(self, given: Mapping[str, Any]) -> bool:
        """What the user gave is never changed."""
        return given.keys().isdisjoint(self.options)


def merged(changes: Sequence[Change]) -> dict[str, Any]:
    return {name: value for each in changes for name, value in each.options.items()}


def _savings(job: Job) -> Iterator[Change]:
    """One of each kind, the most usual first."""
    seen: set[str] = set()
    for each in (*[EXPANDABLE] * (not job.run.expandable_segments), *neutral_adjustments(job)):
        options = each.at(each.steps[0])
        if each.name not in seen and _PLANNED.isdisjoint(options):
            seen.add(each.name)
            yield Change(each.words.format(**options), options)


def every_saving(planner: Planner, given: Mapping[str, Any]) -> list[Change]:
    """Every one that the run can take beside those before it. None shrinks weights that are too large."""
    changes: list[Change] = []
    for change in _savings(planner.job) if planner.setups else ():
        if change.is_open(given):
            with suppress(VramfitError):
                prepare(planner.job.model, planner.setups[0].options | merged([*changes, change]))
                changes.append(change)
    return changes


def fewest(
    row: Row, changes: list[Change], fitting: Callable[[Sequence[Change]], Row | None]
) -> tuple[Row, list[Change]]:
    """`row` fits with all the `changes`. The least usual are dropped first."""
    for change in changes[::-1]:
        rest = [each for each in changes if each is not change]
        if fewer := fitting(rest):
            row, changes = fewer, rest
    return row, changes
