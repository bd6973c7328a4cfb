"""`plan`: one row that an expert would launch for each length, and the longest length under each trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import fits, prepare
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.options.layering import applies, with_model_defaults
from vramfit.options.targets import DEFAULT_SWITCHES
from vramfit.result import Estimate, Grid, LargestBatch, LongestLength, Plan
from vramfit.run.doubts import unbounded
from vramfit.run.job import Job
from vramfit.search.grid import doublings, length_limit
from vramfit.search.recipe import SHORTEST_USEFUL_LENGTH, Recipe, known_capacity, weights_could_fit
from vramfit.trainers import trainer_named

EFFECTIVE_BATCH = 16
_USUAL = {"lora_r": 16, **DEFAULT_SWITCHES}
_SHORTEST_ROW, _USUAL_LENGTH = 512, 2048
_HIGHEST_RANK, _MOST_GENERATIONS, _MOST_ROWS = 128, 64, 64
_HELD_SHARE = 0.99  # of a data set's samples
_SHORTENED = "Each trial of this model takes seconds, so the plan is short. Name other lengths with -s."
METHODS = ("qlora", "lora", "full")
COMPARED_TRAINERS = ("transformers", "trl", "axolotl", "unsloth")
# The table says what the card can take, whatever the lengths that the data has or the user asked about.
_LEFT_OUT = ("dataset", "eval_dataset", "sequence_len", "batch_size")
_MANY_EXPERTS = 32


def _is_slow(job: Job) -> bool:
    """Whether each trial takes seconds: a trace does, and so does a replay of many experts that run one by one."""
    spec = job.model.spec
    if job.run.engine != "model" or not spec:
        return True
    return (spec.num_experts or 0) >= _MANY_EXPERTS and not job.behaviours.experts_are_fused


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
        return self.recipe(point.batch).survives_exactly(point)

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
        if _is_slow(job) and not job.data:
            rows = tuple(each for each in rows if each in (_USUAL_LENGTH, longest))
        return [prompt + each for each in rows]

    def points(self) -> list[Point]:
        """Each length with the largest batch that survives. A longer row never has a larger batch."""
        points: list[Point] = []
        batches = self.batches[::-1]
        for length in self.lengths():
            if point := next(filter(self.survives, (Point(each, length, self.rank) for each in batches)), None):
                points.append(point)
                batches = batches[batches.index(point.batch) :]
        return points

    def highest_rank(self, point: Point) -> int | None:
        if not self.rank or _is_slow(self.smallest.job):
            return None
        asked = self.lists.get("lora_r", [])
        higher = [rank for rank in (asked if asked[1:] else doublings(1, _HIGHEST_RANK)) if rank > self.rank]
        return next((rank for rank in reversed(higher) if self.survives(point._replace(rank=rank))), self.rank)

    def most_generations(self, point: Point) -> int | None:
        """The most completions of each prompt that fit. An update then holds at least that many samples."""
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


def _rows(planner: _Planner, most: int | None, verdict_only: bool) -> Plan:
    job, points = planner.smallest.job, planner.points()
    first = points and planner.recommended(points)
    shown = sorted(points, key=lambda each: each != first)[:most]
    configs = tuple(planner.recipe(each.batch).estimate(each, verdict_only=verdict_only) for each in shown)
    miss = None if configs else planner.nearest_miss()
    lengths = tuple(each.length for each in points) or (job.run.sequence_len,)
    warnings = [warning for each in ([miss] if miss else configs) for warning in each.warnings]
    warnings += (miss or configs[0]).assumed_worst
    if _is_slow(job):
        warnings.append(_SHORTENED)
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


def _longest_length(job: Job, options: Mapping[str, Any], method: str, trainer: str) -> LongestLength:
    """`options` are those that `job` was made from."""
    kept = {name: value for name, value in options.items() if applies(name, method) and name not in _LEFT_OUT}
    try:
        own = prepare(job.model, kept | {"method": method, "trainer": trainer})
        for optimistic in (False, True) if weights_could_fit(own) else ():
            recipe = Recipe(own, optimistic=optimistic)
            if length := recipe.longest(own.run.batch_size, own.point.rank, length_limit(job.model)):
                return LongestLength(method, trainer, length, optimistic or bool(unbounded(own)))
    except VramfitError:
        pass  # this trainer or method cannot take the other options
    return LongestLength(method, trainer, None)


def _table_of_trainers(job: Job, options: Mapping[str, Any]) -> tuple[LongestLength, ...]:
    if _is_slow(job):
        return ()
    trainers = dict.fromkeys((*COMPARED_TRAINERS, job.run.trainer))
    able = [name for name in trainers if job.run.task in trainer_named(name).objectives]
    return tuple(_longest_length(job, options, method, trainer) for method in METHODS for trainer in able)


def recommend(
    model: Model, given: Mapping[str, Any], most: int | None = None, print_rows: Callable[[Plan], None] | None = None
) -> Plan:
    """`given` comes from `parse_options(..., sweep=True)`.

    A terminal passes `print_rows`, which is called before the table of trainers is worked out. It shows no figure of
    the allocator's cache, so the rows then have none.
    """
    planner = _Planner(model, given)
    job = planner.smallest.job
    known_capacity(job)
    rows = _rows(planner, most, verdict_only=print_rows is not None)
    if print_rows:
        print_rows(rows)
    return replace(rows, longest=_table_of_trainers(job, planner.options), made_from=rows.grid)


def plan(
    model: Model,
    given: Mapping[str, Any],
    ranking: Mapping[str, Any],
    print_rows: Callable[[Plan], None] | None = None,
) -> Plan:
    """The recommended plan, or a sweep if `ranking` asks for another order."""
    sort = ranking.get("sort", "utilization" if ranking.get("plain_ranking") else "recommended")
    if sort == "recommended":
        return recommend(model, given, ranking.get("num_configs"), print_rows)
    from vramfit.search import sweep

    if "effective_batch" in given:
        raise VramfitError("--effective-batch applies to the recommended plan. For a sweep, give --grad-accum.")
    return sweep.plan(model, given, {**ranking, "sort": sort})
