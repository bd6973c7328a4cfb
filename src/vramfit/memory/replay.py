"""Replays a timeline through the caching allocator, to see whether a card survives it."""

from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from vramfit.memory.allocator import BLOCK_BYTES, SMALL_REQUEST_BYTES, SMALL_SEGMENT_BYTES, Block, ExpandablePool, Pool
from vramfit.memory.peaks import Pricer, Runs, pricer_of, with_frees
from vramfit.memory.thinning import without_temporaries
from vramfit.memory.timeline import RANK, WINDOWS, Event, Kind, Point, Section, Timeline
from vramfit.units import GIB, round_up

# caching_allocator_warmup leaves this much of the card alone.
_WARM_UP_MARGIN_BYTES = int(1.2 * GIB)
_ANY_POINT = Point(1, 1, 1)
UNLIMITED_BYTES = 2**60

_Frozen = tuple[tuple[Event, ...], bool, int]  # a section's events, whether it empties the cache, and its repeats


@dataclass(frozen=True)
class Failure:
    bytes: int
    label: str
    window: str


@dataclass(frozen=True)
class Replay:
    reserved_bytes: int  # the most that the allocator held
    failure: Failure | None


class _OutOfMemory(Exception):
    pass


class _Card:
    """The large pool block by block. The small pool cannot strand much, so it is kept as a total."""

    def __init__(self, pricer: Pricer, limit_bytes: int, expandable: bool) -> None:
        self.pricer, self.limit_bytes = pricer, limit_bytes
        self.pool = ExpandablePool(small=False) if expandable else Pool(small=False)
        self.blocks: list[list[Block]] = [[] for _ in pricer.timeline.kinds]
        self.small_live = self.small_needed = self.small_reserved = 0
        self.most_reserved = 0
        self.failure: Failure | None = None

    def clone(self, pricer: Pricer, limit_bytes: int) -> "_Card":
        """A copy that carries on with a timeline which begins as this one's does."""
        twin = copy(self)
        twin.pricer, twin.limit_bytes = pricer, limit_bytes
        twin.pool, twin.blocks = self.pool.clone(), [blocks[:] for blocks in self.blocks]
        twin.blocks += [[] for _ in pricer.timeline.kinds[len(self.blocks) :]]
        return twin

    def _release(self) -> None:
        self.pool.release()
        self.small_reserved = self.small_needed

    def _spare_bytes(self) -> int:
        return self.limit_bytes - self.pool.reserved_bytes - self.small_reserved

    def _note_reserved(self) -> None:
        self.most_reserved = max(self.most_reserved, self.pool.reserved_bytes + self.small_reserved)

    def grow(self, size: int) -> Block | None:
        """When cudaMalloc fails, the allocator releases its free segments and tries once more."""
        if self.pool.growth_bytes(size) > self._spare_bytes():
            self._release()
            if self.pool.growth_bytes(size) > self._spare_bytes():
                return None
        self.pool.grow(size)
        self._note_reserved()
        return self.pool.take(size)

    def _hold_small(self, needed: int) -> bool:
        self.small_needed = round_up(needed, SMALL_SEGMENT_BYTES)
        self.small_reserved = max(self.small_reserved, self.small_needed)
        if self._spare_bytes() < 0:
            self._release()
            if self._spare_bytes() < 0:
                return False
        self._note_reserved()
        return True

    def _fail(self, kind: int, sizes: list[int], section: Section) -> _OutOfMemory:
        self.failure = Failure(sizes[kind], self.pricer.timeline.kinds[kind].label, section.window)
        return _OutOfMemory()

    def play(self, runs: Runs, sizes: list[int], thin: bool) -> None:
        # A small tensor is charged its share of a segment filled with its like.
        shares = [
            SMALL_SEGMENT_BYTES // (SMALL_SEGMENT_BYTES // size) if 0 < size <= SMALL_REQUEST_BYTES else 0
            for size in sizes
        ]
        signed_shares = with_frees(shares)
        visits_left: Counter[Section] = Counter()
        for section, repeats in runs:
            visits_left[section] += repeats
        prepared: dict[Section, tuple[int, int, list[Event], list[Event]]] = {}
        for section, repeats in runs:
            first_visit = section not in prepared
            if first_visit:
                levels = list(accumulate(self.pricer.changes(section, signed_shares), initial=0))
                whole = [event for event in section.events if sizes[event[0]] > SMALL_REQUEST_BYTES]
                thinned = without_temporaries(whole, sizes) if thin and visits_left[section] > 2 else whole
                prepared[section] = max(levels), levels[-1], whole, thinned
            small_rise, small_change, whole, thinned = prepared[section]
            if section.empties_cache:
                self._release()
            visits_left[section] -= repeats
            small_high = self.small_live + small_rise + max(0, small_change * (repeats - 1))
            if small_rise and not self._hold_small(small_high):
                small = (kind for kind, position in section.events if position is None and shares[kind])
                raise self._fail(max(small, key=sizes.__getitem__), sizes, section)
            self.small_live += small_change * repeats
            # An unbroken run lies between the bottom and top layers, which are like it and are replayed whole.
            first = int(first_visit and visits_left[section] > 0)
            last = int(not first_visit and visits_left[section] == 0)
            self._play_events(whole * first + thinned * (repeats - first - last) + whole * last, sizes, section)

    def _play_events(self, events: list[Event], sizes: list[int], section: Section) -> None:
        take, give_back, blocks = self.pool.take, self.pool.give_back, self.blocks
        for kind, position in events:
            if position is not None:
                give_back(blocks[kind].pop(position))
            elif block := take(sizes[kind]) or self.grow(sizes[kind]):
                blocks[kind].append(block)
            else:
                raise self._fail(kind, sizes, section)


@lru_cache(maxsize=32)
def _shared_base(kinds: tuple[Kind, ...], sections: tuple[_Frozen, ...], warm_up_bytes: int) -> Timeline:
    loading = []
    for events, empties_cache, repeats in sections:
        loading += [Section(WINDOWS[0], list(events), empties_cache)] * repeats
    return Timeline(list(kinds), loading, [], [], 0, RANK, warm_up_bytes)


def _varies(kind: Kind) -> bool:
    return kind.category == "adapters" or not all(isinstance(dim, int) for dim in kind.shape)


@lru_cache(maxsize=128)
def _split_loading(timeline: Timeline) -> tuple[Timeline, Runs]:
    """Loading up to the first adapter, as a timeline that a whole sweep shares, and the rest of it."""
    runs, kinds = pricer_of(timeline).loading, timeline.kinds
    base: list[_Frozen] = []
    used = 0
    for section, repeats in runs:
        indices = {kind for kind, _ in section.events}
        if any(_varies(kinds[kind]) for kind in indices):
            break
        base.append((tuple(section.events), section.empties_cache, repeats))
        used = max(used, max(indices, default=-1) + 1)
    return _shared_base(tuple(kinds[:used]), tuple(base), timeline.warm_up_bytes), runs[len(base) :]


@lru_cache(maxsize=64)
def _loaded(base: Timeline, limit_bytes: int, expandable: bool) -> _Card:
    pricer = pricer_of(base)
    if limit_bytes < UNLIMITED_BYTES:
        roomy = _loaded(base, UNLIMITED_BYTES, expandable)
        if roomy.most_reserved + _WARM_UP_MARGIN_BYTES <= limit_bytes:
            return roomy
    card = _Card(pricer, limit_bytes, expandable)
    warm_up = min(base.warm_up_bytes, limit_bytes - _WARM_UP_MARGIN_BYTES)
    if warm_up > SMALL_REQUEST_BYTES and (block := card.grow(round_up(warm_up, BLOCK_BYTES))):
        card.pool.give_back(block)
    with suppress(_OutOfMemory):
        card.play(pricer.loading, pricer.sizes(_ANY_POINT), thin=False)
    return card


@lru_cache(maxsize=32)
def _adapted(timeline: Timeline, rank: int, limit_bytes: int, expandable: bool, thin: bool) -> _Card:
    pricer = pricer_of(timeline)
    base, adapters = _split_loading(timeline)
    card = _loaded(base, limit_bytes, expandable).clone(pricer, limit_bytes)
    if card.failure is None:
        with suppress(_OutOfMemory):
            card.play(adapters, pricer.sizes(_ANY_POINT._replace(rank=rank)), thin)
    return card


@lru_cache(maxsize=128)
def unsplit_bytes(timeline: Timeline, expandable: bool) -> int:
    """What the weights' blocks hold beyond the weights. A block with 1 MiB or less to spare is not split, and
    max_memory_allocated counts it whole."""
    base, _ = _split_loading(timeline)
    sizes = pricer_of(base).sizes(_ANY_POINT)
    blocks = _loaded(base, UNLIMITED_BYTES, expandable).blocks
    return sum(end - start - size for size, each in zip(sizes, blocks, strict=True) for start, end in each)


def replay(
    timeline: Timeline,
    point: Point,
    limit_bytes: int,
    *,
    expandable: bool = False,
    first_length: int | None = None,
    outside_bytes: int = 0,
    thin: bool = True,
) -> Replay:
    """Load, take a first step (of `first_length`, if lengths vary), then a steady one.

    `outside_bytes` of the card are taken from the allocator once training starts.
    """
    pricer = pricer_of(timeline)
    first = point._replace(length=first_length) if first_length else point
    card = _after_first_step(timeline, first, limit_bytes, expandable, outside_bytes, thin)
    if card.failure is None:
        card = card.clone(pricer, card.limit_bytes)
        with suppress(_OutOfMemory):
            card.play(pricer.step, pricer.sizes(point), thin)
    return Replay(card.most_reserved, card.failure)


@lru_cache(maxsize=8)
def _after_first_step(
    timeline: Timeline, first: Point, limit_bytes: int, expandable: bool, outside_bytes: int, thin: bool
) -> _Card:
    """A search for the longest length tries many lengths that begin with the same shorter step."""
    pricer = pricer_of(timeline)
    card = _adapted(timeline, first.rank, limit_bytes, expandable, thin).clone(pricer, limit_bytes - outside_bytes)
    if card.failure is None:
        with suppress(_OutOfMemory):
            card.play(pricer.first_step, pricer.sizes(first), thin)
    return card
