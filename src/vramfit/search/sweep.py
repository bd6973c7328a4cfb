"""`plan`: the best configurations of a grid that fit, found without pricing the whole grid.

The search assumes one thing: at a given length, rank and targets, a larger batch never has a lower peak.
It assumes nothing of the verdict, which fragmentation makes erratic in the batch; every row shown has been replayed.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.result import Grid, LargestBatch, Plan
from vramfit.run.job import Job
from vramfit.search.grid import grid_of, is_practical
from vramfit.search.recipe import Recipe, known_capacity

_USUAL_RANK = 16


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    point: Point

    def survives(self) -> bool:
        return self.recipe.survives_exactly(self.point)

    def fits(self) -> bool:
        return self.recipe.is_certain(self.point) and self.survives()


_MERITS: dict[str, Callable[[Candidate], int]] = {
    "utilization": lambda each: each.recipe.trial(each.point).peak_bytes,
    "tokens": lambda each: each.point.batch * each.point.length,
    "sequence-len": lambda each: each.point.length,
    "lora-r": lambda each: each.point.rank,
}


def sort_key(sort: str) -> Callable[[Candidate], tuple[int, ...]]:
    """Best first. Ties go to length, rank, batch, then targets."""
    merit = _MERITS[sort]
    return lambda each: (-merit(each), -each.point.length, -each.point.rank, -each.point.batch, each.recipe.preference)


def _batches_within_limit(recipe: Recipe, rank: int, length: int, batches: tuple[int, ...], guess: int) -> int:
    """How many of the batches have a peak under the limit, searching outwards from a guess."""
    low, high, probe, stride = 0, len(batches), max(guess - 1, 0), 1
    while low < high:
        probe = min(max(probe, low), high - 1)
        if recipe.within_limit(Point(batches[probe], length, rank)):
            low, probe = probe + 1, probe + stride
        else:
            high, probe = probe, probe - stride
        stride *= 2
    return low


class _Sweep:
    def __init__(self, grid: Grid, sort: str) -> None:
        self.grid, self.key = grid, sort_key(sort)
        self.recipes = [Recipe(job, preference) for preference, job in enumerate(grid.jobs)]
        self._guesses: dict[int, int] = {}

    def column(self, recipe: Recipe, rank: int, length: int) -> list[Candidate]:
        """The candidates whose peak is under the limit, largest batch first."""
        batches = self.grid.batches
        guess = self._guesses.get(length, self._guesses.get(length // 2, len(batches)))
        count = self._guesses[length] = _batches_within_limit(recipe, rank, length, batches, guess)
        return [Candidate(recipe, Point(batch, length, rank)) for batch in reversed(batches[:count])]

    def columns(self, wanted: Callable[[Job, int, int], bool]) -> list[list[Candidate]]:
        grid = self.grid
        return [
            self.column(recipe, rank, length)
            for recipe in self.recipes
            for rank in grid.ranks
            for length in grid.lengths
            if wanted(recipe.job, rank, length)
        ]

    def plainly_ranked(self, passes: Callable[[Candidate], bool]) -> Iterator[Candidate]:
        return filter(passes, heapq.merge(*self.columns(lambda *_: True), key=self.key))

    def varied(self, passes: Callable[[Candidate], bool]) -> Iterator[Candidate]:
        """Practical points first; among them, the best of each length and batch before any second one."""
        pairs: set[tuple[int, int]] = set()
        practical = partial(is_practical, self.grid)
        for wanted in (practical, lambda *place: not practical(*place)):
            seconds = []
            for each in heapq.merge(*self.columns(wanted), key=self.key):
                if (each.point.length, each.point.batch) in pairs:
                    seconds.append(each)
                elif passes(each):
                    pairs.add((each.point.length, each.point.batch))
                    yield each
            yield from filter(passes, seconds)

    def largest_batch(self, recipe: Recipe, rank: int, length: int) -> LargestBatch:
        fitting = (each.point.batch for each in self.column(recipe, rank, length) if recipe.fits(each.point))
        return LargestBatch(length, next(fitting, None))

    def nearest_miss(self) -> Candidate:
        grid = self.grid
        smallest = (
            Candidate(recipe, Point(grid.batches[0], length, rank))
            for recipe in self.recipes
            for rank in grid.ranks
            for length in grid.lengths
        )
        return min(smallest, key=_MERITS["utilization"])


def plan(model: Model, given: Mapping[str, Any], ranking: Mapping[str, Any]) -> Plan:
    grid = grid_of(model, given)
    capacity = known_capacity(grid.jobs[0])
    sweep = _Sweep(grid, ranking["sort"])
    ranked = sweep.plainly_ranked if ranking.get("plain_ranking") else sweep.varied
    # Rows with a doubt are shown, as not certain, only where no row is free of one.
    for passes in (Candidate.fits, Candidate.survives):
        if rows := sorted(islice(ranked(passes), ranking.get("num_configs", 10)), key=sweep.key):
            break
    configs = tuple(each.recipe.estimate(each.point) for each in rows)
    miss = None if configs else sweep.nearest_miss()
    nearest_miss = miss.recipe.estimate(miss.point) if miss else None

    usual, rank = sweep.recipes[0], min(grid.ranks, key=lambda rank: abs(rank - _USUAL_RANK))
    shown = (nearest_miss,) if nearest_miss else configs
    return Plan(
        model=model.name,
        capacity_bytes=capacity,
        configs=configs,
        frontier=tuple(sweep.largest_batch(usual, rank, length) for length in grid.lengths),
        frontier_run=usual.job.at(Point(grid.batches[0], grid.lengths[0], rank)).run,
        nearest_miss=nearest_miss,
        warnings=tuple(dict.fromkeys(warning for each in shown for warning in each.warnings)) + shown[0].assumed_worst,
        sort=ranking["sort"],
        made_from=grid,
    )


@dataclass(frozen=True)
class Cell:
    sequence_len: int
    batch_size: int
    peak_bytes: int
    fits: bool


def heat_map(result: Plan) -> list[Cell]:
    """Every length and batch of the grid, at the rank and targets of the frontier."""
    grid, rank = result.grid, result.frontier_run.lora_r or 0
    recipe = Recipe(grid.jobs[0], 0)
    points = (Point(batch, length, rank) for length in grid.lengths for batch in grid.batches)
    return [Cell(each.length, each.batch, recipe.trial(each).peak_bytes, recipe.fits(each)) for each in points]
