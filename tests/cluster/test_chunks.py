"""The chunk search, against searches that take no short cut."""

import random
from functools import cache
from itertools import combinations

import pytest

from vramfit.cluster.offload.chunks import Packing, count_loads, moves_of, packings, search
from vramfit.cluster.offload.placement import Budget, Placement, place
from vramfit.cluster.offload.rates import cache_benefit, elixir_rates, state_benefit, state_factor


def fewest_loads(steps, blocks):
    """Tries every choice of chunks to keep."""

    @cache
    def from_step(time, cached):
        if time == len(steps):
            return 0
        needed = frozenset(steps[time])
        spare = cached - needed
        choices = combinations(spare, min(len(spare), blocks - len(needed)))
        return len(needed - cached) + min(from_step(time + 1, needed.union(kept)) for kept in choices)

    return from_step(0, frozenset())


def random_steps(chance, count, length, widest):
    return [tuple(chance.sample(range(count), chance.randint(1, min(widest, count)))) for _ in range(length)]


def test_beladys_rule_equals_brute_force():
    chance = random.Random(0)
    for _ in range(3000):
        blocks = chance.randint(1, 5)
        steps = random_steps(chance, chance.randint(1, 7), chance.randint(1, 14), min(3, blocks))
        assert count_loads(steps, blocks).total() == fewest_loads(steps, blocks), (steps, blocks)


@pytest.mark.parametrize("blocks", [1, 4, 9])
def test_a_sweep_there_and_back(blocks):
    steps = [[chunk] for chunk in (*range(9), *reversed(range(9)))]
    assert moves_of(count_loads(steps, blocks)) == 2 * (2 * 9 - blocks)


def test_a_step_wider_than_the_cache_cannot_run():
    assert count_loads([[0], [0, 1, 2]], 2) is None


def test_packing_neither_splits_nor_backfills():
    assert next(packings([6, 5, 2, 9, 1], 10, 10, 1)) == Packing(10, (0, 1, 3, 5), waste=7)


def every_size(sizes, steps, capacity, least, most, interval, prefetch):
    capacity -= capacity % interval
    for size in range(interval, min(most, capacity) + 1, interval):
        if size < max(least, *sizes):
            continue
        chunk_of, chunk, used = [], 0, 0
        for each in sizes:
            chunk, used = (chunk + 1, each) if used + each > size else (chunk, used + each)
            chunk_of.append(chunk)
        blocks = min(capacity // size - 2 * prefetch, chunk + 1)
        needed = [{chunk_of[index] for index in step} for step in steps]
        if max(map(len, needed)) <= blocks:
            yield 2 * fewest_loads(needed, blocks) * size, size, blocks


def test_the_search_equals_trying_every_size():
    chance, answers = random.Random(1), []
    for _ in range(500):
        sizes = [chance.randint(1, 9) for _ in range(chance.randint(1, 8))]
        steps = random_steps(chance, len(sizes), 10, 2)
        limits = chance.randint(1, 60), chance.randint(1, 10), chance.randint(8, 24), chance.randint(1, 3)
        prefetch = chance.random() < 0.5
        found = search(sizes, steps, *limits, prefetch=prefetch)
        size = found and found.packing.chunk_size
        answers.append(found and (moves_of(found.loads) * size, size, found.blocks))
        assert answers[-1] == min(every_size(sizes, steps, *limits, prefetch), default=None)
    assert 50 < answers.count(None) < 450


@pytest.mark.parametrize(("gpus", "cache", "state"), [(1, 0.190, 0.091), (2, 0.107, 0.118)])
def test_only_one_gpu_favours_the_cache(gpus, cache, state):
    rates = elixir_rates(gpus)
    benefits = cache_benefit(rates, 2), state_benefit(rates, 2, state_factor(2, moments=2), gpus)
    assert benefits == pytest.approx((cache, state), abs=5e-4)


@pytest.mark.parametrize(
    ("cache_first", "expected"),
    [
        (True, Placement(blocks=10, prefetch_blocks=2, gpu_chunks=2, shared_on_gpu=False)),
        # Four blocks and two spare leave 1,400: four chunks' state of 350 each.
        (False, Placement(blocks=4, prefetch_blocks=2, gpu_chunks=4, shared_on_gpu=False)),
    ],
)
def test_placement_allocates_the_prefetch_blocks(cache_first, expected):
    budget = Budget(capacity=2000, element_bytes=2, gpus=2, state_factor=7, shared=40, segment=250, prefetch=True)
    assert place(Packing(100, tuple(range(11)), 0), budget, cache_first=cache_first) == expected
