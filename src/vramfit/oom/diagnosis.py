"""Finds the failed request in a run's timeline, and tells apart what asked for memory and what held it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vramfit.estimator import paddings, timeline_of
from vramfit.gpus.architectures import Architecture
from vramfit.gpus.cards import assumed_context
from vramfit.memory.allocator import SMALL_REQUEST_BYTES, Pool
from vramfit.memory.moments import LiveTensors
from vramfit.memory.peaks import pricer_of
from vramfit.memory.timeline import Kind, Point, Timeline, concrete
from vramfit.oom.message import Message
from vramfit.result import Estimate

Cause = Literal["other_processes", "fragmentation", "unexplained", "too_large"]

# More than the model's own error, as a share of what was allocated.
_UNEXPLAINED_SHARE = 0.1
_HOLDERS_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    message: Message
    tensor: LiveTensors | None  # the one that was requested
    window: str | None
    also_matching: tuple[str, ...]  # the labels of others of that size
    tokens: int | None  # set where the size matches only at another length than the run's
    holders: tuple[tuple[str, int], ...]  # what the run holds at that moment, by category, largest first
    largest_holder: LiveTensors | None
    unexplained_bytes: int  # allocated beyond all that the run ever holds at that point
    other_processes_bytes: int | None
    causes: tuple[Cause, ...]


class _Match(NamedTuple):
    live_bytes: int  # just before the request
    kind: int
    window: str
    counts: Counter[int]
    timeline: Timeline
    point: Point


def _is_request(message: Message, size: int) -> bool:
    """The message gives the size of the segment that the tensor needed, which is one size for all small ones."""
    printed = (size, Pool(small=size <= SMALL_REQUEST_BYTES).growth_bytes(size))
    return size > 0 and any(abs(each - message.requested_bytes) <= message.rounding_bytes for each in printed)


def _allocations(timeline: Timeline, point: Point, wanted: set[int]) -> Iterator[tuple[int, int, str, Counter[int]]]:
    """Each allocation of the wanted kinds: the bytes live before it, its kind and window, and the live counts."""
    sizes, live, counts = pricer_of(timeline).sizes(point), 0, Counter[int]()
    for section in (*timeline.loading, *timeline.first_step, *timeline.step):
        for kind, position in section.events:
            if position is None and kind in wanted:
                yield live, kind, section.window, counts
            live += sizes[kind] if position is None else -sizes[kind]
            counts[kind] += 1 if position is None else -1


def _nearest(message: Message, timeline: Timeline, point: Point, wanted: set[int]) -> _Match | None:
    """Of several candidates, the one that comes when as much is allocated as the message says; else the fullest."""
    level, best = message.allocated_bytes or 2**62, None
    for live, kind, window, counts in _allocations(timeline, point, wanted) if wanted else ():
        is_nearer = best is None or abs(live - level) < abs(best.live_bytes - level)
        if is_nearer and window in message.frames.windows:
            best = _Match(live, kind, window, counts.copy(), timeline, point)
    return best


def named_by_frames(message: Message, timeline: Timeline) -> list[int]:
    """The kinds of tensor that the traceback could end in. Without one, that is all of them."""
    made = {
        kind
        for section in (*timeline.loading, *timeline.first_step, *timeline.step)
        if section.window in message.frames.windows
        for kind, position in section.events
        if position is None
    }
    return [kind for kind in sorted(made) if re.search(message.frames.labels, timeline.kinds[kind].label)]


def _matching(message: Message, timeline: Timeline, point: Point) -> set[int]:
    sizes = pricer_of(timeline).sizes(point)
    return {kind for kind in named_by_frames(message, timeline) if _is_request(message, sizes[kind])}


def _at_another_length(message: Message, timeline: Timeline, point: Point) -> _Match | None:
    """Batches are often shorter than the limit. Some length fits nearly any size, so only the largest is tried."""
    sizes, longer = (pricer_of(timeline).sizes(each) for each in (point, point._replace(length=2 * point.length)))
    growing = [kind for kind in named_by_frames(message, timeline) if 0 < 1.9 * sizes[kind] <= longer[kind]]
    if not growing:
        return None
    kind = max(growing, key=sizes.__getitem__)
    power = 2 if longer[kind] > 3 * sizes[kind] else 1
    length = round(point.length * (message.requested_bytes / sizes[kind]) ** (1 / power))
    if not point.length // 8 < length <= point.length:
        return None
    shorter = point._replace(length=length)
    wanted = {each for each in _matching(message, timeline, shorter) if sizes[each] == sizes[kind]}
    return _nearest(message, timeline, shorter, wanted)


def _described(kind: Kind, point: Point, count: int) -> LiveTensors:
    return LiveTensors(
        kind.label, concrete(kind.shape, point), kind.dtype, kind.category, count, count * kind.bytes_at(point)
    )


def _others_bytes(message: Message, card: Architecture) -> int | None:
    if message.total_bytes is None or message.free_bytes is None or message.allocated_bytes is None:
        return None
    own = message.own_bytes or message.allocated_bytes + (message.idle_bytes or 0) + assumed_context(card)[0]
    return max(0, message.total_bytes - message.free_bytes - own)


def _causes(message: Message, estimate: Estimate, others: int, unexplained: int) -> tuple[Cause, ...]:
    """Each but the last is a cause only if the request would have been met without it."""
    short = max(1, message.requested_bytes - (message.free_bytes or 0))
    blamed: dict[Cause, bool] = {
        "other_processes": others >= max(short, 0.05 * (message.total_bytes or 0)),
        "fragmentation": (message.idle_bytes or 0) >= short,
        "unexplained": unexplained >= short,
        "too_large": estimate.peak_bytes > (estimate.capacity_bytes or estimate.peak_bytes) + others,
    }
    return tuple(cause for cause, is_one in blamed.items() if is_one)


def diagnose(message: Message, estimate: Estimate) -> Diagnosis:
    at = estimate.workings
    timelines = [timeline_of(each) for each in paddings(at.job)]
    matching = [(each, _matching(message, each, at.point)) for each in timelines]
    matches = [match for each, wanted in matching if (match := _nearest(message, each, at.point, wanted))]
    match = min(matches, key=lambda each: abs(each.live_bytes - (message.allocated_bytes or 2**62)), default=None)
    match = match or _at_another_length(message, at.timeline, at.point)
    tensor, held, level = None, list(estimate.breakdown), estimate.peak_bytes
    if match:
        kinds, level = match.timeline.kinds, match.live_bytes
        tensor = _described(kinds[match.kind], match.point, 1)
        held = [
            _described(kinds[kind], match.point, n) for kind, n in match.counts.items() if kinds[kind].place == "device"
        ]
    by_category = Counter[str]()
    for each in held:
        by_category[each.category] += each.bytes
    allocated = message.allocated_bytes or 0
    unexplained = allocated - level if allocated - level > _UNEXPLAINED_SHARE * allocated else 0
    others = _others_bytes(message, at.job.capacity.architecture)
    labels = dict.fromkeys(each.kinds[kind].label for each, wanted in matching for kind in sorted(wanted))
    return Diagnosis(
        message=message,
        tensor=tensor,
        window=match.window if match else None,
        also_matching=tuple(label for label in labels if tensor and label != tensor.label),
        tokens=match.point.length if match and match.point != at.point else None,
        holders=tuple((+by_category).most_common(_HOLDERS_SHOWN)),
        largest_holder=max(held, key=lambda each: each.bytes) if held and any(each.bytes for each in held) else None,
        unexplained_bytes=unexplained,
        other_processes_bytes=others,
        causes=_causes(message, estimate, others or 0, unexplained),
    )
