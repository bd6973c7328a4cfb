"""`plan`: one row that an expert would launch for each length, and the longest length under each trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import fits, prepare
from vramfit.models.model import Model
from vramfit.options.layering import applies
from vramfit.result import Estimate, Grid, LargestBatch, LongestLength, Plan, Speedup
from vramfit.run.doubts import unbounded
from vramfit.run.job import Job
from vramfit.run.vllm import vllm_notes
from vramfit.search.grid import doublings, length_limit
from vramfit.search.planner import COMPARED_TRAINERS, METHODS, USUAL_LENGTH, Planner
from vramfit.search.recipe import known_capacity
from vramfit.search.savings import Change, every_saving, fewest, merged
from vramfit.search.setup import Row, Setup
from vramfit.search.strategies import (
    OFFLOADED,
    REPLICATED,
    SHARDED,
    offloads,
    open_strategies,
    suits,
    weights_could_fit,
)
from vramfit.trainers import trainer_named

_HIGHEST_RANK, _MOST_GENERATIONS = 128, 64
_SHORTENED = "Each trial of this model takes seconds, so the plan is short. Name other lengths with -s."
# The table says what the card can take, whatever the lengths that the data has or the user asked about.
_LEFT_OUT = ("dataset", "eval_dataset", "columns", "sequence_len", "batch_size")
_MANY_EXPERTS = 32
_WORTH_OFFERING = 0.9  # of the run's time


def _is_slow(job: Job) -> bool:
    """Whether each trial takes seconds: a trace does, and so does a replay of many experts that run one by one."""
    spec = job.model.spec
    if job.run.engine != "model" or not spec:
        return True
    return (spec.num_experts or 0) >= _MANY_EXPERTS and not job.behaviours.experts_are_fused


def _each_length(planner: Planner, best: Row | None) -> list[Row]:
    """A length that the user named gets the strategy that is fastest there. The others share that of `best`."""
    if planner.named_lengths:
        return list(filter(None, (planner.first_to_fit([length]) for length in planner.named_lengths)))
    if not planner.setups:
        return []
    setup = (best or planner.smallest()).setup
    longest = max(setup.longest(planner.limit) or 0, best.point.length if best else 0)
    lengths = planner.lengths_up_to(longest)
    if _is_slow(setup.job) and not setup.job.data:
        lengths = [each for each in lengths if each in (USUAL_LENGTH, longest)]
    others = (planner.fastest(length, [setup]) for length in lengths if not best or length != best.point.length)
    return sorted(filter(None, (best, *others)), key=lambda row: row.point.length)


def _fitting(planner: Planner) -> tuple[Row | None, list[Row]]:
    """The recommended row, and all of them."""
    wanted, best = planner.wanted_lengths(), planner.recommended()
    rows = _each_length(planner, best)
    if rows and not (best and best.point.length in wanted):  # the nearest to what was wanted
        best = next((row for row in reversed(rows) if row.point.length <= wanted[0]), rows[0])
    return best, rows


def _needed_savings(planner: Planner, given: Mapping[str, Any], best: Row | None) -> list[Change]:
    """For a plan that falls short, the fewest that reach the wanted length, or else the longest usual one."""
    if not planner.falls_short(best) or _is_slow(planner.job):
        return []

    def fitting(lengths: Sequence[int], changes: Sequence[Change]) -> Row | None:
        with suppress(VramfitError):  # the changes do not go together
            return Planner(planner.job.model, {**given, **merged(changes)}).first_to_fit(lengths)
        return None

    wanted, reached = planner.wanted_lengths(), best.point.length if best else 0
    usual = (each for each in (*planner.lengths_up_to(wanted[-1])[-2::-1], planner.shortest_useful) if each > reached)
    changes = every_saving(planner, given)
    for lengths in (wanted, *([each] for each in usual)) if changes else ():
        if row := fitting(lengths, changes):
            return fewest(row, changes, partial(fitting, lengths))[1]
    return []


def _highest_rank(row: Row, asked: Sequence[int]) -> int | None:
    if not (rank := row.point.rank) or _is_slow(row.job):
        return None
    higher = [each for each in (asked if asked[1:] else doublings(1, _HIGHEST_RANK)) if each > rank]
    return next((n for n in reversed(higher) if row._replace(point=row.point._replace(rank=n)).survives()), rank)


def _most_generations(row: Row) -> int | None:
    """The most completions of each prompt that fit. An update then holds at least that many samples."""
    if not (given := row.job.run.num_generations):
        return None
    more = doublings(given, max(given, _MOST_GENERATIONS))[:0:-1]
    return next((n for n in more if fits(prepare(row.job.model, row.options | {"num_generations": n}))), given)


def _without_padding(planner: Planner, row: Row) -> Iterator[Speedup]:
    """Grouping keeps the worst batch, which is that of the longest samples. The others hardly need padding."""
    job, length = row.job, row.point.length
    assert job.data
    mean = max(1, round(job.data.tokens(length) / job.data.samples))
    alike = replace(job.data, counts=((mean, job.data.samples),))
    by_size = sorted(row.setup.candidates(length), key=lambda each: -each.point.batch)
    largest = next(filter(Row.survives, by_size))
    timing = largest.timing(replace(largest.job, data=alike))
    if timing.run_seconds and job.objective.supervised:
        yield Speedup("group_by_length", largest.point.batch, timing.run_seconds, timing.cost)
    with suppress(VramfitError):  # not every task or model can be packed
        setup = Setup(job.model, row.setup.options | {"packing": True}, planner.lists.get("batch_size", ()))
        packed = planner.fastest(length, [setup]) if setup.job.run.packing else None
        if packed and (timing := packed.timing()).run_seconds:
            yield Speedup("packing", packed.point.batch, timing.run_seconds, timing.cost)


def _speedups(planner: Planner, row: Row, estimate: Estimate) -> tuple[Speedup, ...]:
    if not (row.setup.pads and estimate.run_seconds) or _is_slow(row.job) or "packing" in planner.options:
        return ()
    worthwhile = (
        each for each in _without_padding(planner, row) if each.run_seconds < _WORTH_OFFERING * estimate.run_seconds
    )
    return tuple(sorted(worthwhile, key=lambda each: each.run_seconds))


def _warnings(shown: Sequence[Estimate]) -> list[str]:
    """What is said of vLLM differs at each length, so only the first row's is kept."""
    first, *others = shown
    per_row = {note for each in others for note in vllm_notes(each.workings.job)}
    rest = (warning for each in others for warning in each.warnings if warning not in per_row)
    return [*first.warnings, *rest, *first.assumed_worst, *[_SHORTENED] * _is_slow(first.workings.job)]


def _plan_of(
    planner: Planner,
    best: Row | None,
    rows: Sequence[Row],
    given: Mapping[str, Any],
    most: int | None,
    verdict_only: bool,
) -> tuple[Plan, Row]:
    """With its first row, or its nearest miss."""
    first = best or planner.smallest()
    shown = sorted(rows, key=lambda row: row != first)[:most]
    configs = tuple(row.estimate(verdict_only=verdict_only) for row in shown)
    miss = None if configs else first.estimate()
    job = first.setup.recipe(first.setup.batches[0], first.vllm_share).job
    has_ranks = not (verdict_only and job.objective.generates)  # a terminal has room only for the generations
    lengths = tuple(row.point.length for row in rows) or (job.run.sequence_len,)
    return Plan(
        model=job.model.name,
        capacity_bytes=known_capacity(job),
        configs=configs,
        chosen={name: value for name, value in first.options.items() if name not in given or name in planner.lists},
        frontier=tuple(LargestBatch(row.point.length, row.point.batch) for row in rows),
        frontier_run=job.run,
        nearest_miss=miss,
        warnings=tuple(dict.fromkeys(_warnings([miss] if miss else configs))),
        sort="recommended",
        highest_ranks=tuple(
            _highest_rank(row, planner.lists.get("lora_r", ())) if has_ranks else None for row in shown
        ),
        most_generations=tuple(map(_most_generations, shown)),
        speedups=_speedups(planner, first, configs[0]) if configs else (),
        made_from=Grid(
            (job,), (first.point.rank,), lengths, tuple(first.setup.batches), frozenset(first.setup.options)
        ),
    ), first


def _longest_under(setup: Setup) -> LongestLength | None:
    run = setup.job.run
    for optimistic in (False, True) if weights_could_fit(setup.job) else ():
        if length := setup.longest(length_limit(setup.job.model), optimistic=optimistic):
            uncertain = optimistic or bool(unbounded(setup.smallest(length).job))
            return LongestLength(run.method, run.trainer, length, uncertain, run.strategy, run.cpu_offload)
    return None


def _longest_length(planner: Planner, first: Row, method: str, trainer: str) -> LongestLength:
    """Where the strategy is open, under the first that takes the usual length: the plan's own, DDP, or sharding."""
    job, strategies = first.job, open_strategies(planner.options)
    kept = {name: value for name, value in planner.options.items() if applies(name, method) and name not in _LEFT_OUT}
    own = [each for each in strategies if each.items() <= first.setup.options.items()][-1:]
    usual = [each for each in (REPLICATED, SHARDED) if each in strategies]
    tried = usual or own
    if method == job.run.method:
        tried = [*usual, *own] if offloads(job) else [*own, *(each for each in usual if each not in own)]
        tried += [OFFLOADED] * (OFFLOADED in strategies and OFFLOADED not in tried)
    # A trainer that is only shown for comparison is no reason to use the network.
    model = replace(job.model.stands_for or job.model, offline=trainer != job.run.trainer)
    best = LongestLength(method, trainer, None)
    for strategy in tried:
        if strategy is OFFLOADED and strategy not in own and best.sequence_len:  # it is the last resort
            break
        with suppress(VramfitError):  # this trainer or method cannot take the other options
            setup = Setup(model, kept | strategy | {"method": method, "trainer": trainer})
            found = _longest_under(setup) if not strategy or suits(setup.job) else None
            if found and (found.sequence_len or 0) > (best.sequence_len or 0):
                best = found
        if (best.sequence_len or 0) >= min(USUAL_LENGTH, length_limit(model)):
            break
    return best


def _table_of_trainers(planner: Planner, tuned: Planner, first: Row) -> tuple[LongestLength, ...]:
    """Only the plan's own cell has the savings of `tuned`, which other trainers may lack."""
    job = first.job
    if _is_slow(job):
        return ()
    trainers = dict.fromkeys((*COMPARED_TRAINERS, job.run.trainer))
    able = [name for name in trainers if job.run.task in trainer_named(name).objectives]
    own = job.run.method, job.run.trainer
    return tuple(_longest_length(tuned if cell == own else planner, first, *cell) for cell in product(METHODS, able))


def recommend(
    model: Model,
    given: Mapping[str, Any],
    most: int | None = None,
    print_rows: Callable[[Plan], None] | None = None,
    *,
    trainers: bool = True,
) -> Plan:
    """`given` comes from `parse_options(..., sweep=True)`.

    A terminal passes `print_rows`, which is called before the table of trainers is worked out. It shows no figure of
    the allocator's cache, so the rows then have none. Without `trainers`, only a plan that is empty gets that table.
    """
    planner = tuned = Planner(model, given)
    best, fitting = _fitting(planner)
    if changes := _needed_savings(planner, given, best):
        tuned = Planner(model, {**given, **merged(changes)})
        best, fitting = _fitting(tuned)
    rows, first = _plan_of(tuned, best, fitting, given, most, verdict_only=print_rows is not None)
    rows = replace(rows, changes=tuple(each.words for each in changes), made_from=rows.grid)
    if print_rows:
        print_rows(rows)
    if rows.configs and not trainers:
        return rows
    return replace(rows, longest=_table_of_trainers(planner, tuned, first), made_from=rows.grid)


def plan(
    model: Model,
    given: Mapping[str, Any],
    ranking: Mapping[str, Any],
    print_rows: Callable[[Plan], None] | None = None,
    *,
    trainers: bool = True,
) -> Plan:
    """The recommended plan, or a sweep if `ranking` asks for another order."""
    sort = ranking.get("sort", "utilization" if ranking.get("plain_ranking") else "recommended")
    if sort == "recommended":
        return recommend(model, given, ranking.get("num_configs"), print_rows, trainers=trainers)
    from vramfit.search import sweep

    if "effective_batch" in given:
        raise VramfitError("--effective-batch applies to the recommended plan. For a sweep, give --grad-accum.")
    return sweep.plan(model, given, {**ranking, "sort": sort})
