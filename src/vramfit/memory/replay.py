"""Replays a timeline through the caching allocator, to see whether a card survives it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vramfit.memory.allocator import BLOCK_BYTES, SMALL_REQUEST_BYTES
from vramfit.memory.card import Card, Failure
from vramfit.memory.peaks import Runs, pricer_of
from vramfit.memory.timeline import RANK, WINDOWS, Event, Kind, Point, Section, Timeline
from vramfit.units import GIB, round_up

# caching_allocator_warmup leaves this much of the card alone.
_WARM_UP_MARGIN_BYTES = int(1.2 * GIB)
_ANY_POINT = Point(1, 1, 1)
UNLIMITED_BYTES = 2**60

_Frozen = tuple[tuple[Event, ...], bool, int]  # a section's events, whether it empties the cache, and its repeats


class Levels(NamedTuple):
    """A number of bytes on the card while the model loads, and another once training has begun."""

    loading: int
    training: int


NEVER = Levels(UNLIMITED_BYTES, UNLIMITED_BYTES)


@dataclass(frozen=True)
class Replay:
    used: Levels  # the most, with what lies outside the allocator
    reserved_bytes: int  # the most that the allocator held
    failure: Failure | None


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
    """Splits loading at the first adapter. The part before it is the same at every point, so replays share it."""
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
def _loaded_without_limit(base: Timeline, expandable: bool) -> Card:
    return _load(base, UNLIMITED_BYTES, UNLIMITED_BYTES, expandable)


def _load(base: Timeline, release_bytes: int, limit_bytes: int, expandable: bool) -> Card:
    pricer = pricer_of(base)
    card = Card(pricer, release_bytes, limit_bytes, expandable)
    warm_up = min(base.warm_up_bytes, release_bytes - _WARM_UP_MARGIN_BYTES)
    if warm_up > SMALL_REQUEST_BYTES:
        card.warm_up(round_up(warm_up, BLOCK_BYTES))
    card.play(pricer.loading, pricer.sizes(_ANY_POINT))
    return card


def _loads_as_on_any_card(timeline: Timeline, used_bytes: int, release_bytes: int, limit_bytes: int) -> bool:
    whole_warm_up = timeline.warm_up_bytes <= max(0, release_bytes - _WARM_UP_MARGIN_BYTES)
    return whole_warm_up and used_bytes <= min(release_bytes, limit_bytes)


def _start(
    timeline: Timeline, first: Point, release: Levels, limit: Levels, expandable: bool, outside_bytes: int
) -> Card:
    """The card after loading and the first step."""
    pricer = pricer_of(timeline)
    base, adapters = _split_loading(timeline)
    card = _loaded_without_limit(base, expandable)
    if not _loads_as_on_any_card(timeline, card.most_bytes, release.loading, limit.loading):
        card = _load(base, release.loading, limit.loading, expandable)
    card = card.clone(pricer, max(release.loading, card.most_bytes), limit.loading)
    card.play(adapters, pricer.sizes(_ANY_POINT._replace(rank=first.rank)))
    card.release_bytes, card.limit_bytes = release.training, limit.training
    card.begin_training(outside_bytes)
    card.play(pricer.first_step, pricer.sizes(first))
    return card


@lru_cache(maxsize=16)
def _started_without_limit(timeline: Timeline, first: Point, expandable: bool, outside_bytes: int) -> Card:
    """The first step on a card that never fills. Replays share it if their own card would not have filled either."""
    return _start(timeline, first, NEVER, NEVER, expandable, outside_bytes)


@lru_cache(maxsize=128)
def unsplit_bytes(timeline: Timeline, expandable: bool) -> int:
    """What the weights' blocks hold beyond the weights. A block with 1 MiB or less to spare is not split, and
    max_memory_allocated counts it whole."""
    base, _ = _split_loading(timeline)
    sizes = pricer_of(base).sizes(_ANY_POINT)
    blocks = _loaded_without_limit(base, expandable).blocks
    return sum(end - start - size for size, each in zip(sizes, blocks, strict=True) for start, end in each)


def replay(
    timeline: Timeline,
    point: Point,
    limit_bytes: int | Levels,
    *,
    expandable: bool = False,
    first_length: int | None = None,
    later_lengths: Iterable[int] = (),
    outside_bytes: int = 0,
    release: Levels | None = None,
) -> Replay:
    """Load, take a first step (of `first_length`, if given), a steady one, and one of each of the `later_lengths`.

    `outside_bytes` of the card are taken from the allocator once training starts. The cache is released when the
    card is full, or else from the levels of `release` on; the limit then decides only where the replay stops.
    """
    pricer = pricer_of(timeline)
    limit = limit_bytes if isinstance(limit_bytes, Levels) else Levels(limit_bytes, limit_bytes)
    release = release or limit
    first = point._replace(length=first_length or point.length)
    card = (
        _started_without_limit(timeline, first, expandable, outside_bytes) if first_length or release == NEVER else None
    )
    if (
        card
        and _loads_as_on_any_card(timeline, card.loading_bytes, release.loading, limit.loading)
        and card.most_bytes <= min(release.training, limit.training)
    ):
        card = card.clone(pricer, release.training, limit.training)
    else:
        card = _start(timeline, first, release, limit, expandable, outside_bytes)
    for length in (point.length, *later_lengths):
        card.play(pricer.step, pricer.sizes(point._replace(length=length)))
    used = Levels(card.loading_bytes, card.most_bytes)
    return Replay(used, max(used.loading, used.training - outside_bytes), card.failure)
