"""Reads the named peaks off a timeline."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from math import prod
from operator import itemgetter

from vramfit.memory.allocator import BLOCK_BYTES
from vramfit.memory.timeline import OWN_POOL, WINDOWS, Dim, Point, Section, Timeline, live_counts
from vramfit.units import ITEM_BYTES

Runs = list[tuple[Section, int]]  # each section with its number of repeats in a row


def runs_of(sections: list[Section]) -> Runs:
    return [(section, len(list(repeats))) for section, repeats in groupby(sections)]


class Pricer:
    """Prices one timeline at any point. A sweep calls it thousands of times, so it indexes the events once."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.loading, self.first_step = runs_of(timeline.loading), runs_of(timeline.first_step)
        self.step = runs_of(timeline.step)
        self._resident = list((+live_counts(timeline.loading + timeline.first_step)).items())
        made = {kind for section in set(timeline.step) for kind, _ in section.events}
        self.made_in_a_step = {kind for kind in made if timeline.kinds[kind].stream != OWN_POOL}
        self._lookups: dict[Section, Callable[[Sequence[int]], Sequence[int]]] = {}
        self._loading_peaks: dict[int, int] = {}

        # A size is a constant times a product of symbolic dimensions, and few products are distinct.
        products: dict[tuple[Dim, ...], int] = {}
        self._terms: dict[str, list[tuple[int, int]]] = {"device": [(0, 0)] * len(timeline.kinds)}
        for index, kind in enumerate(timeline.kinds):
            dims = tuple(dim for dim in (*kind.shape, kind.present) if isinstance(dim, Dim))
            constant = ITEM_BYTES[kind.dtype] * prod(dim for dim in kind.shape if isinstance(dim, int))
            if kind.place not in self._terms:
                self._terms[kind.place] = [(0, 0)] * len(timeline.kinds)
            self._terms[kind.place][index] = constant, products.setdefault(dims, len(products))
        self._products = list(products)
        self._dims = {dim for dims in products for dim in dims}

    def sizes(self, point: Point, place: str = "device") -> list[int]:
        """Each kind's bytes as the allocator counts them; 0 for a kind that lives elsewhere."""
        value = {dim: dim.at(point) for dim in self._dims}.__getitem__
        products = [prod(map(value, dims)) for dims in self._products]
        spare = BLOCK_BYTES - 1
        return [(constant * products[index] + spare) & ~spare for constant, index in self._terms[place]]

    def changes(self, section: Section, signed: Sequence[int]) -> Sequence[int]:
        """The change in live bytes at each event. `signed` comes from `with_frees`."""
        lookup = self._lookups.get(section)
        if lookup is None:
            codes = [kind if position is None else ~kind for kind, position in section.events]
            # itemgetter returns a tuple only for two or more items.
            lookup = itemgetter(*codes) if len(codes) > 1 else lambda signed: [signed[c] for c in codes]
            self._lookups[section] = lookup
        return lookup(signed)

    def highs(self, runs: Runs, sizes: list[int], live: int) -> Iterator[tuple[Section, int]]:
        """The highest level within each run, from a starting level. A section's start is the last one's end."""
        signed = with_frees(sizes)
        known: dict[Section, tuple[int, int]] = {}
        for section, repeats in runs:
            if section not in known:
                levels = list(accumulate(self.changes(section, signed), initial=0))
                known[section] = max(levels), levels[-1]
            rise, change = known[section]
            yield section, live + rise + max(0, change * (repeats - 1))
            live += change * repeats

    def resident_bytes(self, sizes: list[int]) -> int:
        """What is live between steps."""
        return sum([sizes[kind] * count for kind, count in self._resident])

    def peaks(self, point: Point) -> dict[str, int]:
        sizes = self.sizes(point)
        if point.rank not in self._loading_peaks:  # loading has no batch
            highs = self.highs(self.loading, sizes, 0)
            self._loading_peaks[point.rank] = max((high for _, high in highs), default=0)
        peaks = {WINDOWS[0]: self._loading_peaks[point.rank]}
        for section, high in self.highs(self.step, sizes, self.resident_bytes(sizes)):
            if high > peaks.get(section.window, 0):
                peaks[section.window] = high
        return peaks

    def elsewhere_bytes(self, point: Point, place: str) -> int:
        """The most that is held at once outside the allocator, in one place."""
        if place not in self._terms:
            return 0
        return max(high for _, high in self.highs(self.loading + self.first_step, self.sizes(point, place), 0))


def with_frees(sizes: list[int]) -> list[int]:
    """`sizes`, extended so that index ~kind holds minus that kind's size."""
    return sizes + [-size for size in reversed(sizes)]


pricer_of = lru_cache(maxsize=128)(Pricer)
