"""A run under one strategy. At each length it chooses the batch, and the share of a vLLM beside the model."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.result import Estimate
from vramfit.run.job import Job
from vramfit.run.sampling import generated_rows
from vramfit.run.vllm import least_share
from vramfit.search.recipe import Recipe, round_lengths
from vramfit.search.strategies import suits
from vramfit.timing import Timing, timing_of

EFFECTIVE_BATCH = 16
_AMPLE_SHARE = 0.6  # more than this goes to vLLM only where it would not start with less
_STAND_IN = "A100-80GB"  # orders the choices where only a size is given


class Row(NamedTuple):
    """One configuration that a plan may show."""

    setup: "Setup"
    point: Point
    vllm_share: float | None = None  # None where there is none to choose

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe(self.point.batch, self.vllm_share)

    @property
    def job(self) -> Job:
        return self.recipe.job.at(self.point)

    @property
    def options(self) -> dict[str, Any]:
        """Those with which `explain` estimates this very run."""
        own = {"batch_size": self.point.batch, "sequence_len": self.point.length, "vllm_share": self.vllm_share}
        own["prompt_len"] = self.setup.job.run.prompt_len
        return {name: value for name, value in (*self.setup.options.items(), *own.items()) if value is not None}

    def survives(self) -> bool:
        return self.recipe.survives_exactly(self.point)

    def estimate(self, *, verdict_only: bool = False) -> Estimate:
        return self.recipe.estimate(self.point, verdict_only=verdict_only)

    def timing(self, job: Job | None = None) -> Timing:
        """Of this row, or of a `job` that has the same tensors."""
        return timing_of(job or self.job, self.recipe.trial(self.point).timeline)

    def seconds_a_token(self) -> float:
        """Padding takes time, and is no token."""
        job = self.job
        if job.capacity.timed_card is None:
            job = replace(job, capacity=replace(job.capacity, card=_STAND_IN))
        rate = self.timing(job).tokens_per_second
        return 1 / rate if rate else inf


class Setup:
    def __init__(self, model: Model, options: Mapping[str, Any], batches: Sequence[int] = ()) -> None:
        self.options, self.job = dict(options), prepare(model, options)
        if self.job.run.sync_each_batch is False and "sync_each_batch" not in options:  # else gradients stay whole
            self.options["sync_each_batch"] = True
            self.job = prepare(model, self.options)
        least = self.job.run.batch_size
        each_gpu = -(-options.get("effective_batch", EFFECTIVE_BATCH) // self.job.run.replicas)
        self.batches = batches or [n for n in range(least, max(least, each_gpu) + 1) if each_gpu % n == 0 or n == least]
        self._recipes: dict[tuple[int, float | None], Recipe] = {}

    def recipe(self, batch: int, vllm_share: float | None = None) -> Recipe:
        if (batch, vllm_share) not in self._recipes:
            run = self.job.run
            changed = {"batch_size": batch} | ({"vllm_share": vllm_share} if vllm_share else {})
            is_same = batch == run.batch_size and vllm_share in (None, run.vllm_share)
            job = self.job if is_same else prepare(self.job.model, self.options | changed)
            self._recipes[batch, vllm_share] = Recipe(job)
        return self._recipes[batch, vllm_share]

    @property
    def pads(self) -> bool:
        """Whether a larger batch wastes more time on padding."""
        job = self.job
        is_dense = job.run.packing or job.run.padding_free or job.preparation.fills_rows or job.objective.generates
        return bool(job.data) and not is_dense

    def _point(self, batch: int, length: int) -> Point:
        return Point(batch, length, self.job.run.lora_r or 0)

    def _shares(self, length: int) -> Sequence[float | None]:
        """The better first: one whose cache holds all that is sampled at once, down to the least that starts vLLM."""
        job = self.job.at(self._point(self.batches[0], length))
        if "vllm_share" in self.options or not (least := least_share(job)):
            return [None]
        if least >= 1:
            return []
        every_token = length * generated_rows(job, self.batches[0])
        ample = least_share(replace(job, run=replace(job.run, vllm_max_model_length=every_token))) or least
        most = max(least, job.run.vllm_share or 0, min(ample, _AMPLE_SHARE))  # never below the trainer's own
        return sorted({most, min(most, max(least, round((most + least) / 2, 1))), least}, reverse=True)

    def smallest(self, length: int) -> Row:
        shares = self._shares(length)
        return Row(self, self._point(self.batches[0], length), shares[-1] if shares else None)

    def candidates(self, length: int) -> Iterator[Row]:
        """Those whose tensors fit, the best first. That is the largest batch, unless padding makes it slower."""
        for share in self._shares(length):
            rows = [Row(self, self._point(batch, length), share) for batch in reversed(self.batches)]
            if share and not rows[-1].recipe.within_limit(rows[-1].point):  # each batch would take a simulation
                continue
            within = (row for row in rows if row.recipe.within_limit(row.point))
            yield from sorted(within, key=Row.seconds_a_token) if self.pads else within

    def longest(self, limit: int, *, optimistic: bool = False) -> int | None:
        """At the smallest batch. vLLM's share is the least for the longest context that leaves the tensors room."""
        row = self.smallest(self.job.run.sequence_len)
        if row.vllm_share and (ceiling := row.recipe.ceiling(row.point.batch, row.point.rank, limit)):
            row = self._longest_context(row, ceiling)
            limit = row.point.length
        recipe = Recipe(row.recipe.job, optimistic=True) if optimistic else row.recipe
        return recipe.longest(row.point.batch, row.point.rank, limit)

    def _longest_context(self, first: Row, ceiling: int) -> Row:
        """A larger share holds a longer context, and leaves room for a shorter one. Returns where the two meet."""
        lengths = [each for each in round_lengths(ceiling) if each >= first.point.length]

        def is_over(length: int) -> bool:
            row = self.smallest(length)
            return not (row.vllm_share and row.recipe.within_limit(row.point))

        return self.smallest(lengths[max(0, bisect_left(lengths, True, key=is_over) - 1)] if lengths else ceiling)


def setups_of(
    model: Model, options: Mapping[str, Any], strategies: Sequence[Mapping[str, Any]], batches: Sequence[int] = ()
) -> list[Setup]:
    """One for each strategy that can run it. If none can, the first is estimated all the same, or gives its refusal."""
    found = []
    for strategy in strategies if strategies[1:] else ():
        with suppress(VramfitError):
            found.append(Setup(model, {**options, **strategy}, batches))
    return [each for each in found if suits(each.job)] or [Setup(model, {**options, **strategies[0]}, batches)]
