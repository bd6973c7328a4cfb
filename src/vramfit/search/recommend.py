"""The recommended plan: one row that an expert would launch for each length."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import fits, prepare
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.options.targets import DEFAULT_SWITCHES
from vramfit.result import Estimate, Grid, LargestBatch, Plan
from vramfit.run.resolve import with_model_defaults
from vramfit.search.beside import beside
from vramfit.search.grid import doublings, length_limit
from vramfit.search.longest import cells_of, is_slow, longest_length
from vramfit.search.recipe import SHORTEST_USEFUL_LENGTH, Recipe, known_capacity

EFFECTIVE_BATCH = 16
_USUAL = {"lora_r": 16, **DEFAULT_SWITCHES}
_SHORTEST_ROW, _USUAL_LENGTH = 512, 2048
_HIGHEST_RANK, _MOST_GENERATIONS, _MOST_ROWS = 128, 64, 64
_HELD_SHARE = 0.99  # of a data set's samples
_SHORTENED = "Each trial of this model takes seconds, so the plan is short. Name other lengths with -s."


class _Planner:
    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        options = with_model_defaults(model, given)
        self.lists = {
            name: sorted(value) if isinstance(value, tuple) else [value]
            for name, value in options.items()
            if RUN_OPTIONS[name].swept
        }
        if len(self.lists.get("sequence_len", ())) > _MOST_ROWS:
            raise VramfitError(
                f"A recommended plan has at most {_MOST_ROWS} lengths. Name fewer, or add --sort tokens."
            )
        # Of several ranks or switches, the nearest to the usual one.
        chosen = {
            name: min(self.lists[name], key=lambda value: abs(value - usual))
            for name, usual in _USUAL.items()
            if name in self.lists
        }
        self.options = {name: value for name, value in options.items() if name not in self.lists} | chosen
        self.options |= {"sequence_len": self.lists["sequence_len"][0]} if "sequence_len" in self.lists else {}
        if "grad_accum" not in options:
            self.options.setdefault("effective_batch", EFFECTIVE_BATCH)
        job = prepare(model, self.options)
        if job.run.sync_each_batch is False and "sync_each_batch" not in options:  # else gradients stay whole
            self.options["sync_each_batch"] = True
        self.model, self.rank = model, job.point.rank
        self.recipe = cache(lambda batch: Recipe(prepare(model, self.options | {"batch_size": batch})))
        least = job.run.batch_size
        each_gpu = -(-self.options.get("effective_batch", EFFECTIVE_BATCH) // job.run.gpus)
        self.batches = self.lists.get("batch_size") or [
            n for n in range(least, max(least, each_gpu) + 1) if each_gpu % n == 0 or n == least
        ]
        self.smallest = self.recipe(self.batches[0])

    def survives(self, point: Point) -> bool:
        return self.recipe(point.batch).surely_survives(point)

    def lengths(self) -> Sequence[int]:
        if "sequence_len" in self.lists:
            return self.lists["sequence_len"]
        job, limit = self.smallest.job, length_limit(self.model)
        if "completion_len" in self.options:
            return [job.run.sequence_len]
        if job.data and not (job.run.packing or job.preparation.fills_rows or job.objective.generates):
            limit = min(limit, (job.data.with_unused or job.data).longest)
        # With sampling, the rows are lengths of the completion.
        prompt = job.run.prompt_len or 0
        longest = (self.smallest.longest(self.batches[0], self.rank, limit) or 0) - prompt
        if longest <= 0:
            return ()
        rows = doublings(min(_SHORTEST_ROW, longest), longest)
        if is_slow(job) and not job.data:
            rows = tuple(each for each in rows if each in (_USUAL_LENGTH, longest))
        return [prompt + each for each in rows]

    def points(self) -> list[Point]:
        """A longer row never has a larger batch."""
        points: list[Point] = []
        batches = self.batches[::-1]
        for length in self.lengths():
            if point := next(filter(self.survives, (Point(each, length, self.rank) for each in batches)), None):
                points.append(point)
                batches = batches[batches.index(point.batch) :]
        return points

    def highest_rank(self, point: Point) -> int | None:
        if not self.rank or is_slow(self.smallest.job):
            return None
        asked = self.lists.get("lora_r", [])
        higher = [rank for rank in (asked if asked[1:] else doublings(1, _HIGHEST_RANK)) if rank > self.rank]
        return next((rank for rank in reversed(higher) if self.survives(point._replace(rank=rank))), self.rank)

    def most_generations(self, point: Point) -> int | None:
        """Each update then holds at least that many samples."""
        run = self.recipe(point.batch).job.run
        if not run.num_generations:
            return None
        shown = self.options | {"batch_size": point.batch, "sequence_len": point.length, "prompt_len": run.prompt_len}
        more = doublings(run.num_generations, max(run.num_generations, _MOST_GENERATIONS))[:0:-1]
        return next((n for n in more if fits(prepare(self.model, shown | {"num_generations": n}))), run.num_generations)

    def recommended(self, points: Sequence[Point]) -> Point:
        if (data := self.smallest.job.data) and not self.smallest.job.objective.generates:
            held = (data.with_unused or data).quantile(_HELD_SHARE)
            return next((each for each in points if each.length >= held), points[-1])
        return next((each for each in reversed(points) if each.length <= _USUAL_LENGTH), points[0])

    def nearest_miss(self) -> Estimate:
        length = self.lists.get("sequence_len", [min(SHORTEST_USEFUL_LENGTH, length_limit(self.model))])[0]
        return self.smallest.estimate(Point(self.batches[0], length, self.rank))


def _rows(planner: _Planner, most: int | None) -> Plan:
    job, points = planner.smallest.job, planner.points()
    first = points and planner.recommended(points)
    shown = sorted(points, key=lambda each: each != first)[:most]
    configs = tuple(planner.recipe(each.batch).estimate(each) for each in shown)
    miss = None if configs else planner.nearest_miss()
    lengths = tuple(each.length for each in points) or (job.run.sequence_len,)
    warnings = [warning for each in ([miss] if miss else configs) for warning in each.warnings]
    warnings += [_SHORTENED] * is_slow(job)
    return Plan(
        model=job.model.name,
        capacity_bytes=known_capacity(job),
        configs=configs,
        frontier=tuple(LargestBatch(each.length, each.batch) for each in points),
        frontier_run=job.run,
        nearest_miss=miss,
        warnings=tuple(dict.fromkeys(warnings)),
        sort="recommended",
        highest_ranks=tuple(map(planner.highest_rank, shown)),
        most_generations=tuple(map(planner.most_generations, shown)),
        made_from=Grid((job,), (planner.rank,), lengths, tuple(planner.batches), frozenset(planner.options)),
    )


def recommend(model: Model, given: Mapping[str, Any], most: int | None = None, *, forks: bool = False) -> Plan:
    """`given` comes from `parse_options(..., sweep=True)`. With `forks`, a second process shares the work."""
    planner = _Planner(model, given)
    job = planner.smallest.job
    known_capacity(job)
    with beside(lambda cell: longest_length(job, planner.options, *cell), cells_of(job), forks=forks) as table:
        plan = _rows(planner, most)
        return replace(plan, longest=tuple(table()), made_from=plan.grid)
