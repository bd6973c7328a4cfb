"""The allocations and frees that a trace sees, kept until their names are known."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from vramfit.memory.recorder import Allocation, Recorder
from vramfit.memory.timeline import Kind, Section, Timeline


@dataclass(eq=False, slots=True)
class Block:
    """One allocation. A gradient or an optimizer's state is recognised only later, and renamed then."""

    label: str
    shape: tuple[int, ...]
    dtype: str
    category: str
    op: str = ""  # what allocated it
    node: int | None = None  # the sequence number of the backward node that did
    place: str = "device"
    alive: bool = True
    counted: bool = True  # false for what a real run keeps in host RAM


# A block stands for its allocation the first time, and for its free the second.
Entry = Block | Callable[[Recorder], None]


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def enter(self, window: str, layer: int | None = None) -> None:
        self.entries.append(lambda recorder: recorder.enter(window, () if layer is None else (layer,)))

    def begin_step(self) -> None:
        self.entries.append(Recorder.begin_step)

    def empty_cache(self) -> None:
        self.entries.append(Recorder.empty_cache)

    def blocks_since(self, start: int, end: int | None = None) -> Iterator[Block]:
        """Each block that was allocated or freed since `entries` had this length."""
        return iter(dict.fromkeys(entry for entry in self.entries[start:end] if isinstance(entry, Block)))

    def recorded(self) -> Recorder:
        recorder = Recorder()
        live: dict[Block, Allocation] = {}
        for entry in self.entries[:]:
            if not isinstance(entry, Block):
                entry(recorder)
            elif entry in live:
                recorder.free(live.pop(entry))
            elif entry.counted:
                live[entry] = recorder.allocate(
                    Kind(entry.label, entry.shape, entry.dtype, entry.category, entry.place)
                )
        return recorder


def fold(timeline: Timeline) -> Timeline:
    """Layers with the same events share one section, which makes a timeline quick to store, price and replay."""
    shared: dict[Hashable, Section] = {}
    for phase in (timeline.loading, timeline.first_step, timeline.step):
        phase[:] = [shared.setdefault((each.window, tuple(each.events), each.empties_cache), each) for each in phase]
    return timeline
