"""The shortcut that makes replays fast: most temporaries of the middle layers are left out.

The layers at both ends of the stack, where memory is highest, are replayed whole, so the cache still has to hold
every temporary there. benchmarks/replay.py measures what the shortcut costs.
"""

from vramfit.memory.timeline import Event


def without_temporaries(events: list[Event], sizes: list[int]) -> list[Event]:
    """Keeps what outlives the layer, and whatever is alive when the largest such tensor is placed."""
    born: dict[int, list[int]] = {}
    death_of: dict[int, int] = {}
    for index, (kind, position) in enumerate(events):
        if position is None:
            born.setdefault(kind, []).append(index)
        elif -len(born.get(kind, ())) <= position < 0:
            death_of[born[kind].pop(position)] = index
    survivors = [index for indices in born.values() for index in indices]
    anchor = max(survivors, key=lambda index: (sizes[events[index][0]], index), default=-1)
    dropped = {index for birth, death in death_of.items() if not birth < anchor < death for index in (birth, death)}

    # A free counts back through the live tensors of its kind, so the dropped ones come out of that count.
    kept: list[Event] = []
    live: dict[int, list[bool]] = {}
    for index, (kind, position) in enumerate(events):
        flags = live.setdefault(kind, [])
        if position is None:
            flags.append(index in dropped)
        elif position < 0:
            later_dropped = sum(flags[position:])
            if -len(flags) <= position:
                del flags[position]
            position += later_dropped
        if index not in dropped:
            kept.append((kind, position))
    return kept
