"""A card of limited size, on which the allocator places a timeline's tensors."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, groupby

from vramfit.memory.allocator import SMALL_REQUEST_BYTES, SMALL_SEGMENT_BYTES, Block, ExpandablePool, Pool
from vramfit.memory.peaks import Pricer, Runs, with_frees
from vramfit.memory.thinning import thinned, with_brief
from vramfit.memory.timeline import DEFAULT_STREAM, WINDOWS, Event, Section
from vramfit.units import round_up


@dataclass(frozen=True)
class Failure:
    bytes: int
    label: str
    window: str


class OutOfMemory(Exception):
    pass


class Card:
    """The large pool block by block. The small pool cannot strand much, so it is kept as a total.

    The cache is released when it would pass `release_bytes`, and the run fails when it passes `limit_bytes`. On a
    real card the two are equal. Where the first is lower, it rises to whatever the run turns out to need.
    """

    def __init__(self, pricer: Pricer, release_bytes: int, limit_bytes: int, expandable: bool) -> None:
        self.pricer, self.release_bytes, self.limit_bytes = pricer, release_bytes, limit_bytes
        self.new_pool = ExpandablePool if expandable else Pool
        self.pools = {DEFAULT_STREAM: self.new_pool(small=False)}
        self.blocks: list[list[Block]] = [[] for _ in pricer.timeline.kinds]
        self.small_live = self.small_needed = self.small_reserved = 0
        self.outside_bytes = 0  # on the card, but not in the allocator
        self.most_bytes = 0  # the most in use so far; once training has begun, since then
        self.loading_bytes = 0  # the most in use before that
        self.failure: Failure | None = None

    def clone(self, pricer: Pricer, release_bytes: int, limit_bytes: int) -> "Card":
        """A copy that carries on with a timeline which begins as this one's does."""
        twin = copy(self)
        twin.pricer, twin.release_bytes, twin.limit_bytes = pricer, release_bytes, limit_bytes
        twin.pools = {stream: pool.clone() for stream, pool in self.pools.items()}
        twin.blocks = [blocks[:] for blocks in self.blocks]
        twin.blocks += [[] for _ in pricer.timeline.kinds[len(self.blocks) :]]
        return twin

    def begin_training(self, outside_bytes: int) -> None:
        self.loading_bytes, self.most_bytes, self.outside_bytes = self.most_bytes, 0, outside_bytes
        if self._used_bytes() > self.release_bytes:
            self._release()
        self._note_use()

    def warm_up(self, size: int) -> None:
        """transformers' caching_allocator_warmup: one block is taken and given back."""
        if not self._grow(self.pools[DEFAULT_STREAM], size):
            self.failure = Failure(size, "the allocator's warm-up", WINDOWS[0])

    def _release(self) -> None:
        for pool in self.pools.values():
            pool.release()
        self.small_reserved = self.small_needed

    def _used_bytes(self) -> int:
        return self.outside_bytes + self.small_reserved + sum(pool.reserved_bytes for pool in self.pools.values())

    def _note_use(self) -> bool:
        """Whether the card holds what is now in use."""
        used = self._used_bytes()
        self.most_bytes, self.release_bytes = max(self.most_bytes, used), max(self.release_bytes, used)
        return used <= self.limit_bytes

    def _grow(self, pool: Pool, size: int) -> bool:
        """Whether the card can add a segment. When cudaMalloc fails, the allocator releases its cache and retries."""
        if self._used_bytes() + pool.growth_bytes(size) > self.release_bytes:
            self._release()
        pool.grow(size)
        return self._note_use()

    def _hold_small(self, needed: int) -> bool:
        self.small_needed = round_up(needed, SMALL_SEGMENT_BYTES)
        self.small_reserved = max(self.small_reserved, self.small_needed)
        if self._used_bytes() > self.release_bytes:
            self._release()
        return self._note_use()

    def _fail(self, kind: int, sizes: list[int], section: Section) -> OutOfMemory:
        self.failure = Failure(sizes[kind], self.pricer.timeline.kinds[kind].label, section.window)
        return OutOfMemory()

    def play(self, runs: Runs, sizes: list[int]) -> None:
        """Stops at the first request that fails, and does nothing after that."""
        if self.failure is None:
            with suppress(OutOfMemory):
                self._play(runs, sizes)

    def _play(self, runs: Runs, sizes: list[int]) -> None:
        # A small tensor is charged its share of a segment filled with its like.
        shares = [
            SMALL_SEGMENT_BYTES // (SMALL_SEGMENT_BYTES // size) if 0 < size <= SMALL_REQUEST_BYTES else 0
            for size in sizes
        ]
        signed_shares = with_frees(shares)
        kinds = zip(self.pricer.timeline.kinds, sizes, strict=True)
        streams = tuple(kind.stream if size > SMALL_REQUEST_BYTES else "" for kind, size in kinds)
        prepared: dict[Section, tuple[int, int, list[tuple[str, list[Event]]]]] = {}
        for section, repeats in runs:
            if section not in prepared:
                levels = list(accumulate(self.pricer.changes(section, signed_shares), initial=0))
                by_stream = _large_events(section, streams)
                prepared[section] = max(levels), levels[-1], by_stream
            small_rise, small_change, by_stream = prepared[section]
            if section.empties_cache:
                self._release()
            small_high = self.small_live + small_rise + max(0, small_change * (repeats - 1))
            if small_rise and not self._hold_small(small_high):
                small = (kind for kind, position in section.events if position is None and shares[kind])
                raise self._fail(max(small, key=sizes.__getitem__), sizes, section)
            self.small_live += small_change * repeats
            for stream, events in by_stream * repeats:
                if stream not in self.pools:
                    self.pools[stream] = self.new_pool(small=False)
                pool = self.pools[stream]
                pool.play(events, sizes, self.blocks, partial(self._grow_or_fail, pool, sizes, section))

    def _grow_or_fail(self, pool: Pool, sizes: list[int], section: Section, kind: int) -> None:
        if not self._grow(pool, sizes[kind]):
            raise self._fail(kind, sizes, section)


@lru_cache(maxsize=512)
def _large_events(section: Section, streams: tuple[str, ...]) -> list[tuple[str, list[Event]]]:
    """The section's events in the large pool, stream by stream. `streams` is empty for each small kind."""
    large = [event for event in thinned(section) if streams[event[0]]]
    return [(stream, with_brief(events)) for stream, events in groupby(large, key=lambda event: streams[event[0]])]
