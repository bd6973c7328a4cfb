import gzip
import json
import random

import pytest

from vramfit.memory.allocator import BLOCK_BYTES, SMALL_REQUEST_BYTES, ExpandablePool, Pool
from vramfit.units import MIB, round_up


def allocate(pool, size):
    block = pool.take(size)
    if block is None:
        pool.grow(size)
        block = pool.take(size)
    return block


def starting_state(trace):
    """Both pools as the trace begins, and the block of each live address."""
    pools, blocks, live = {small: Pool(small) for small in (True, False)}, {}, sorted(trace["live"])
    for start, size, name in trace["segments"]:
        pool, end = pools[name == "small"], start + size
        pool.segments[start] = end
        inside = [each for each in live if start <= each[0] < end]
        cursor, gaps = start, []
        for (address, request), (following, _) in zip(inside, [*inside[1:], (end, 0)], strict=False):
            gaps.append((cursor, address))
            cursor = address + round_up(request, BLOCK_BYTES)
            if following - cursor < pool.least_remainder:
                cursor = following
            blocks[address] = pool, (address, cursor)
        for gap in [*gaps, (cursor, end)]:
            if gap[0] < gap[1]:
                pool.give_back(gap)
    return pools, blocks


@pytest.mark.parametrize("name", ["llama-step", "growing-cache", "released-segments"])
def test_real_cuda_histories_are_reproduced(shared, name):
    trace = json.loads(gzip.decompress((shared / "data" / "allocator-traces" / f"{name}.json.gz").read_bytes()))
    pools, blocks = starting_state(trace)
    new_segment, placed = None, 0
    for kind, address, size in trace["events"]:
        if kind == "segment_alloc":
            new_segment = address, size
        elif kind == "segment_free":
            for pool in pools.values():
                pool.release()
            assert not any(address in pool.segments for pool in pools.values())
        elif kind == "free":
            pool, block = blocks.pop(address)
            pool.give_back(block)
        else:
            size = round_up(size, BLOCK_BYTES)
            pool = pools[size <= SMALL_REQUEST_BYTES]
            block = pool.take(size)
            assert (block is None) == (new_segment is not None)
            if new_segment:
                assert pool.growth_bytes(size) == new_segment[1]
                pool.grow(size, new_segment[0])
                block, new_segment = pool.take(size), None
            assert block[0] == address
            blocks[address], placed = (pool, block), placed + 1
    assert placed > 3000


@pytest.mark.parametrize(
    ("small", "request_bytes", "segment", "block"),
    [
        (True, 512, 2 * MIB, 512),
        (False, 2 * MIB, 20 * MIB, 2 * MIB),
        (False, 10 * MIB, 10 * MIB, 10 * MIB),
        (False, 11 * MIB, 12 * MIB, 12 * MIB),
        (False, 10 * MIB + 512, 12 * MIB, 10 * MIB + 512),
    ],
)
def test_segment_and_block_sizes(small, request_bytes, segment, block):
    pool = Pool(small)
    start, end = allocate(pool, request_bytes)
    assert (pool.reserved_bytes, end - start) == (segment, block)


def test_the_smallest_adequate_block_wins_and_then_the_oldest():
    pool = Pool(small=False)
    blocks = [allocate(pool, size * MIB) for size in (40, 12, 12)]
    for block in reversed(blocks):
        pool.give_back(block)
    assert pool.take(12 * MIB) == blocks[1]


def test_neighbours_merge_only_within_a_segment():
    pool = Pool(small=False)
    for block in [allocate(pool, size * MIB) for size in (8, 8, 20)]:
        pool.give_back(block)
    assert pool.take(22 * MIB) is None
    assert pool.take(20 * MIB) == (0, 20 * MIB)


@pytest.mark.parametrize(("kind", "kept_mib"), [(Pool, 200), (ExpandablePool, 20)])
def test_one_live_block_pins_its_segment_unless_segments_expand(kind, kept_mib):
    pool = kind(small=False)
    pool.give_back(allocate(pool, 200 * MIB))
    allocate(pool, 2 * MIB)
    pool.release()
    assert pool.reserved_bytes == kept_mib * MIB


@pytest.mark.parametrize("kind", [Pool, ExpandablePool])
@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_everything_can_be_released(kind, seed):
    chance, pool, live = random.Random(seed), kind(small=False), []
    for _ in range(400):
        if live and chance.random() < 0.45:
            pool.give_back(live.pop(chance.randrange(len(live))))
        elif chance.random() < 0.1:
            pool.release()
        else:
            size = chance.randrange(2049, 120_000) * BLOCK_BYTES
            live.append(allocate(pool, size))
            assert 0 <= live[-1][1] - live[-1][0] - size <= MIB
        edges = [edge for block in sorted(live) for edge in block]
        assert edges == sorted(edges)
        assert sum(end - start for start, end in live) <= pool.reserved_bytes
    for block in live:
        pool.give_back(block)
    pool.release()
    assert pool.reserved_bytes == 0
