"""Packs parameters into equal chunks, counts a cache's loads, and searches the chunk size. Sizes are in elements."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from vramfit.units import round_up

PREFETCH_BLOCKS = 2

Steps = Sequence[Sequence[int]]  # for each operation, the parameters or chunks that it needs at once


class Packing(NamedTuple):
    chunk_size: int
    starts: tuple[int, ...]  # the first parameter of each chunk, then the number of parameters
    waste: int

    @property
    def chunks(self) -> int:
        return len(self.starts) - 1

    def chunk_steps(self, steps: Steps) -> list[tuple[int, ...]]:
        """`steps` in terms of chunks. Parameters outside the chunks are left out, and so are steps that repeat."""
        chunk_of = [chunk for chunk in range(self.chunks) for _ in range(self.starts[chunk + 1] - self.starts[chunk])]
        count = len(chunk_of)
        converted: list[tuple[int, ...]] = [()]
        for step in steps:
            needed = tuple({chunk_of[index] for index in step if index < count})
            if needed and needed != converted[-1]:
                converted.append(needed)
        return converted[1:]


def packings(sizes: Sequence[int], least: int, most: int, interval: int) -> Iterator[Packing]:
    """In first-use order, never splitting or backfilling. Only the smallest size of each distinct packing is given.

    A larger size with the same packing has no more blocks and moves more with each load, so it never wins.
    """
    ends = list(accumulate(sizes, initial=0))
    size = round_up(max(least, *sizes), interval)
    while size <= most:
        starts, next_size = [0], most + 1
        while starts[-1] < len(sizes):
            begin = ends[starts[-1]]
            starts.append(bisect_right(ends, begin + size) - 1)
            if starts[-1] < len(sizes):  # the size at which this chunk would take one more
                next_size = min(next_size, ends[starts[-1] + 1] - begin)
        yield Packing(size, tuple(starts), (len(starts) - 1) * size - ends[-1])
        size = round_up(next_size, interval)


def count_loads(steps: Steps, blocks: int) -> Counter[int] | None:
    """How often each chunk is loaded under Belady's rule, from an empty cache. None if a step cannot be held."""
    if any(len(step) > blocks for step in steps):
        return None
    uses: dict[int, list[int]] = {}
    for time in reversed(range(len(steps))):
        for chunk in steps[time]:
            uses.setdefault(chunk, [len(steps)]).append(time)
    loads: Counter[int] = Counter()
    cached: set[int] = set()
    # Farthest next use first, then the highest chunk. Entries that are out of date lie in the past, and so does
    # the present step, so neither can come out before a chunk that may be evicted.
    farthest: list[tuple[int, int]] = []
    for step in steps:
        for chunk in step:
            if chunk not in cached:
                if len(cached) == blocks:
                    cached.remove(-heappop(farthest)[1])
                cached.add(chunk)
                loads[chunk] += 1
        for chunk in step:
            uses[chunk].pop()
            heappush(farthest, (-uses[chunk][-1], -chunk))
    return loads


def moves_of(loads: Counter[int]) -> int:
    """Elixir charges every load a return trip."""
    return 2 * loads.total()


def most_blocks(packing: Packing, capacity: int, prefetch: bool) -> int:
    return min(capacity // packing.chunk_size - PREFETCH_BLOCKS * prefetch, packing.chunks)


class Choice(NamedTuple):
    packing: Packing
    blocks: int
    loads: Counter[int]


def feasible_choices(
    sizes: Sequence[int], steps: Steps, capacity: int, least: int, most: int, interval: int, *, prefetch: bool
) -> Iterator[Choice]:
    """Smallest size first, for a cache that has all of `capacity`. A size that cannot run is skipped."""
    capacity -= capacity % interval
    for packing in packings(sizes, least, min(most, capacity), interval):
        blocks = most_blocks(packing, capacity, prefetch)
        if blocks > 0 and (loads := count_loads(packing.chunk_steps(steps), blocks)) is not None:
            yield Choice(packing, blocks, loads)


def search(
    sizes: Sequence[int], steps: Steps, capacity: int, least: int, most: int, interval: int, *, prefetch: bool
) -> Choice | None:
    """The size that moves fewest elements; of several, the smallest."""
    choices = feasible_choices(sizes, steps, capacity, least, most, interval, prefetch=prefetch)
    return min(choices, key=lambda each: moves_of(each.loads) * each.packing.chunk_size, default=None)
