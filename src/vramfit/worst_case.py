"""A run with all its doubts at their worst. If that fits, the doubts decide nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from vramfit.doubt import Doubt, Extra, Worst
from vramfit.errors import VramfitError
from vramfit.memory.timeline import OUTLIERS, ROUTING, WINDOWS
from vramfit.options.layering import layered
from vramfit.options.workload import RunSizes
from vramfit.run.doubts import raised_by
from vramfit.run.job import Job
from vramfit.run.resolve import resolve
from vramfit.trial import Trial, usable_bytes
from vramfit.units import format_bytes

# The doubts whose tensors the engines record, each in a place of its name.
_OF_THE_DATA = {OUTLIERS: "int8's outlier columns", ROUTING: "Uneven routing"}


def _recorded(trial: Trial) -> Iterator[Doubt]:
    for place, cause in _OF_THE_DATA.items():
        if size := trial.elsewhere_bytes(place):
            extras = [Extra(f"the tensors of {place}", size)]
            worst = Worst(f"the data decides the {place}", tensors=lambda _, extras=extras: extras)  # type: ignore[misc]
            yield Doubt(place, f"{cause} can add up to {format_bytes(size)}, depending on the data.", worst)


def _larger(old: Any, new: Any) -> Any:
    return max(old, new) if type(old) is type(new) is int else new


def _at_worst(job: Job, cases: Sequence[Worst]) -> Job:
    options: dict[str, Any] = {}
    for name, value in (item for case in cases for item in case.options.items()):
        options[name] = _larger(options.get(name, getattr(job.run, name)), value)
    if options:
        given = {name: value for name, value in layered(job.given, options).items() if value is not None}
        job = replace(
            resolve(job.model, given, job.capacity), doubts=job.doubts, data=job.data, eval_data=job.eval_data
        )
    for change in filter(None, (case.change for case in cases)):
        job = change(job)
    return job


class WorstCase:
    """`trial` is that of `job` as it stands, and `trial_of` makes one for a job that a worst case has changed."""

    def __init__(
        self, job: Job, trial: Trial, trial_of: Callable[[Job], Trial], only: Sequence[Doubt] | None = None
    ) -> None:
        self.job, self.trial, self._trial_of = job, trial, trial_of
        self.raised = (*raised_by(job), *_recorded(trial))
        self.doubts = self._heeded(self.raised) if only is None else list(only)
        self.bounded = [doubt for doubt in self.doubts if doubt.worst]
        self.unbounded = [doubt for doubt in self.doubts if not doubt.worst]

    def _heeded(self, doubts: Sequence[Doubt]) -> list[Doubt]:
        return [doubt for doubt in doubts if not doubt.is_named_by(self.job.run.harmless or ())]

    @cached_property
    def _again(self) -> tuple[Trial, list[Doubt]] | None:
        """The changed run, and the doubts that size its extra tensors. None if that run cannot be bounded itself."""
        cases = [doubt.worst for doubt in self.bounded if doubt.worst]
        if not any(case.options or case.change for case in cases):
            return self.trial, self.bounded
        try:
            job = _at_worst(self.job, cases)
            trial = self._trial_of(job)
        except VramfitError:
            return None
        left_out = {doubt.about for doubt in self.raised} - {doubt.about for doubt in self.bounded}
        doubts = [each for each in self._heeded((*raised_by(job), *_recorded(trial))) if each.about not in left_out]
        known = {doubt.about for doubt in self.bounded}
        return (trial, doubts) if all(each.worst or each.about in known for each in doubts) else None

    @cached_property
    def extras(self) -> dict[str, list[Extra]]:
        """By the name of their doubt. Keys that share one worst case, as torch_compile's three do, count it once."""
        trial, doubts = self._again or (self.trial, self.bounded)
        found: dict[str, list[Extra]] = {}
        for tensors, about in {each.worst.tensors: each.about for each in doubts[::-1] if each.worst}.items():
            if tensors:
                found.setdefault(about, []).extend(extra for extra in tensors(_sizes(trial)) if extra.bytes > 0)
        return found

    def _extra_bytes(self, *, while_loading: bool) -> int:
        return sum(each.bytes for some in self.extras.values() for each in some if each.while_loading == while_loading)

    @property
    def lasting_bytes(self) -> int:
        return self._extra_bytes(while_loading=False)

    @property
    def _loading_bytes(self) -> int:
        extra = self._extra_bytes(while_loading=True)
        return extra and extra + self._changed.peaks[WINDOWS[0]]

    @property
    def _changed(self) -> Trial:
        return self._again[0] if self._again else self.trial

    @property
    def peak_bytes(self) -> int | None:
        if not (self.bounded and self._again):
            return None
        return max(max(self.trial.peak_bytes, self._changed.peak_bytes) + self.lasting_bytes, self._loading_bytes)

    @property
    def least_bytes(self) -> int:
        """What training needs, were nothing lost to the allocator's cache."""
        return max(self.trial.least_bytes, self._changed.least_bytes) + self.lasting_bytes

    @cached_property
    def survives(self) -> bool:
        """Whether the card has room for every doubt that has a worst case."""
        usable = usable_bytes(self.job)
        if self._again is None or self._loading_bytes > usable:
            return False
        room, changed = usable - self.lasting_bytes, self._changed
        return self.trial.holds(room, self.job.lengths_vary) and (
            changed is self.trial or changed.holds(room, self.job.lengths_vary)
        )

    @property
    def fits(self) -> bool:
        return not self.unbounded and self.survives

    def too_costly(self) -> list[Doubt]:
        """The doubts whose worst case does not fit: each of those that fail alone, or else all of them together."""
        if self.survives:
            return []
        several = self.bounded if self.bounded[1:] else []
        alone = [each for each in several if not WorstCase(self.job, self.trial, self._trial_of, [each]).survives]
        return alone or self.bounded

    def assumption(self, doubt: Doubt) -> str:
        assert doubt.worst
        changed = self._changed.job.run
        parts = [f"{name} {str(getattr(changed, name)).lower()}" for name in doubt.worst.options]
        parts += [f"{each.label} ({format_bytes(each.bytes)})" for each in self.extras.get(doubt.about, ())]
        counted = f"with {'; '.join(parts)}" if parts else "at its worst"
        return doubt.with_name(f"Since {doubt.worst.since}, the run is also counted {counted}.")


def _sizes(trial: Trial) -> RunSizes:
    return RunSizes(
        trial.job,
        trial.point,
        trial.timeline.parameters,
        trial.timeline.trainable_parameters.at(trial.point),
        trial.peaks[WINDOWS[0]],
        trial.passing_bytes,
    )
