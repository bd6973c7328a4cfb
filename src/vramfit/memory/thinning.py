"""Two ways to replay fewer of a section's events. No peak is read from either."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from vramfit.memory.allocator import BRIEF
from vramfit.memory.timeline import WINDOWS, Event, Section

_LONG_LOOP = 64  # allocations of one kind in a section
_KEPT = 8  # of those, at each end
_TURN_EVENTS = 256  # a tensor that lives for fewer events than this is a temporary of one turn


def with_brief(events: Iterable[Event]) -> list[Event]:
    """One `BRIEF` event for each tensor that is freed before the next allocation.

    Such a tensor can make the cache grow, but has no bearing on where any other goes. So the replay stays exact.
    """
    merged: list[Event] = []
    newest, place = None, 0  # the kind and the index of the last allocation
    for event in events:
        kind, position = event
        if position is None:
            newest, place = kind, len(merged)
        elif kind == newest:
            newest = None
            if position == -1:
                merged[place] = kind, BRIEF
                continue
        merged.append(event)
    return merged


def _births(events: list[Event]) -> dict[int, int]:
    """The event that allocated what each free gives back, where that is in this section."""
    live: dict[int, list[int]] = defaultdict(list)
    births = {}
    for index, (kind, position) in enumerate(events):
        if position is None:
            live[kind].append(index)
        elif 0 < -position <= len(live[kind]):
            births[index] = live[kind].pop(position)
    return births


@lru_cache(maxsize=256)
def thinned(section: Section) -> list[Event]:
    """Shortens a long loop of equal turns: that over a layer's experts, where they run one by one.

    Each turn's temporaries would only reuse the blocks of the turn before. So they are kept for the first and the last
    turns, and what outlives its turn is kept for all.
    """
    events = section.events
    counts = Counter(kind for kind, position in events if position is None)
    if section.window == WINDOWS[0] or max(counts.values(), default=0) < _LONG_LOOP:
        return events
    births = _births(events)
    brief: dict[int, list[int]] = defaultdict(list)
    for free, birth in births.items():
        if free - birth < _TURN_EVENTS:
            brief[events[birth][0]].append(birth)
    dropped = {birth for each in brief.values() if len(each) >= _LONG_LOOP for birth in each[_KEPT:-_KEPT]}
    kept: list[Event] = []
    live: dict[int, list[int]] = defaultdict(list)
    for index, (kind, position) in enumerate(events):
        if position is None:
            live[kind].append(index)
            kept += [(kind, None)] * (index not in dropped)
            continue
        # A negative position counts from the newest, so the dropped ones above it no longer count.
        above = live[kind][position:] if position < 0 else []
        if births.get(index) not in dropped:
            kept.append((kind, position + sum(each in dropped for each in above)))
        if index in births:
            live[kind].remove(births[index])
    return kept
