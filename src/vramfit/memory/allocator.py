"""PyTorch's CUDA caching allocator, after c10/cuda/CUDACachingAllocator.cpp, for one stream."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from copy import copy

from vramfit.memory.timeline import Event
from vramfit.units import MIB, round_up

BLOCK_BYTES = 512  # every request is rounded up to this
SMALL_REQUEST_BYTES = MIB  # requests up to this size use the small pool
SMALL_SEGMENT_BYTES = 2 * MIB
LARGE_SEGMENT_BYTES = 20 * MIB

_ADDRESS_BITS = 64
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1

Block = tuple[int, int]  # start and end addresses

# In place of an event's position: the tensor is freed before the next allocation, so it needs room but takes no block.
BRIEF = 1 << 29


class Pool:
    """Cached segments, cut into blocks. The smallest free block that is large enough wins, then the lowest."""

    def __init__(self, small: bool) -> None:
        self.small = small
        self.least_remainder = BLOCK_BYTES if small else SMALL_REQUEST_BYTES + 1
        self.reserved_bytes = 0
        self.segments: dict[int, int] = {}  # start to end
        self._next_address = 0
        self._free: list[int] = []  # size and start packed in one integer, sorted
        self._end_of: dict[int, int] = {}  # each free block, by its start
        self._start_of: dict[int, int] = {}  # and by its end

    def clone(self) -> "Pool":
        twin = copy(self)
        vars(twin).update({name: copy(value) for name, value in vars(self).items()})
        return twin

    def play(
        self, events: Iterable[Event], sizes: Sequence[int], blocks: Sequence[list[Block]], grow: Callable[[int], None]
    ) -> None:
        """Takes and gives back `blocks` of each kind. Where no free block is large enough, calls `grow` with the kind.

        Most of a plan's time is spent here, which is why both halves are in one loop.
        """
        free, end_of, start_of, segments = self._free, self._end_of, self._start_of, self.segments
        least_remainder = self.least_remainder
        for kind, position in events:
            if position is None:
                size = sizes[kind]
                try:
                    start = free.pop(bisect_left(free, size << _ADDRESS_BITS)) & _ADDRESS_MASK
                except IndexError:
                    grow(kind)
                    start = free.pop(bisect_left(free, size << _ADDRESS_BITS)) & _ADDRESS_MASK
                end, cut = end_of.pop(start), start + size
                if end - cut < least_remainder:
                    del start_of[end]
                    blocks[kind].append((start, end))
                    continue
                blocks[kind].append((start, cut))
                start = cut
            elif position == BRIEF:
                if not free or free[-1] >> _ADDRESS_BITS < sizes[kind]:
                    grow(kind)
                continue
            else:  # it merges with its free neighbours in the same segment
                start, end = blocks[kind].pop(position)
                if end in end_of and end not in segments:
                    after = end_of.pop(end)
                    del free[bisect_left(free, (after - end) << _ADDRESS_BITS | end)]
                    end = after
                if start in start_of and start not in segments:
                    before = start_of.pop(start)
                    del free[bisect_left(free, (start - before) << _ADDRESS_BITS | before)]
                    start = before
            end_of[start] = end
            start_of[end] = start
            insort(free, (end - start) << _ADDRESS_BITS | start)

    def take(self, size: int) -> Block | None:
        """A block from the cache, or None if no free block is large enough."""
        if not self._free or self._free[-1] >> _ADDRESS_BITS < size:
            return None
        taken: list[Block] = []
        self.play([(0, None)], [size], [taken], self.grow)
        return taken[0]

    def give_back(self, block: Block) -> None:
        self.play([(0, 0)], [], [[block]], self.grow)

    def growth_bytes(self, size: int) -> int:
        """What a request that the cache cannot meet asks of the driver."""
        if self.small:
            return SMALL_SEGMENT_BYTES
        return LARGE_SEGMENT_BYTES if size < 10 * MIB else round_up(size, 2 * MIB)

    def grow(self, size: int, address: int | None = None) -> None:
        """Add a segment for that request. Addresses rise with age, so ties go to the oldest segment."""
        start = self._next_address if address is None else address
        growth = self.growth_bytes(size)
        self.segments[start] = self._next_address = start + growth
        self.reserved_bytes += growth
        self.give_back((start, start + growth))

    def release(self) -> None:
        """Return every wholly free segment to the driver. One live block pins its segment."""
        for start, end in list(self._end_of.items()):
            if self.segments.get(start) == end:
                self._forget((start, end))
                del self.segments[start]
                self.reserved_bytes -= end - start

    def _forget(self, block: Block) -> None:
        start, end = block
        del self._end_of[start], self._start_of[end]
        del self._free[bisect_left(self._free, (end - start) << _ADDRESS_BITS | start)]


class ExpandablePool(Pool):
    """expandable_segments:True. One virtual range, whose pages are mapped on demand and unmapped when free."""

    def __init__(self, small: bool) -> None:
        super().__init__(small)
        self.least_remainder = BLOCK_BYTES
        self.page_bytes = SMALL_SEGMENT_BYTES if small else LARGE_SEGMENT_BYTES
        self._unmapped = {0: _ADDRESS_MASK}  # start to end

    def _pages_for(self, size: int) -> list[Block]:
        """find_expandable_block: what to map at the lowest place where free and unmapped space is enough."""
        for gap in sorted(self._unmapped):
            address = self._start_of.get(gap, gap)
            needed, pages = address + size, []
            while address < needed and (address in self._unmapped or address in self._end_of):
                if address in self._unmapped:
                    end = min(self._unmapped[address], round_up(needed, self.page_bytes))
                    pages.append((address, end))
                    address = end
                else:
                    address = self._end_of[address]
            if address >= needed:
                break
        return pages

    def growth_bytes(self, size: int) -> int:
        return sum(end - start for start, end in self._pages_for(size))

    def grow(self, size: int, address: int | None = None) -> None:
        for start, end in self._pages_for(size):
            gap_end = self._unmapped.pop(start)
            if end < gap_end:
                self._unmapped[end] = gap_end
            self.reserved_bytes += end - start
            self.give_back((start, end))

    def release(self) -> None:
        for start, end in list(self._end_of.items()):
            first, last = round_up(start, self.page_bytes), end // self.page_bytes * self.page_bytes
            if first >= last:
                continue
            self._forget((start, end))
            for remainder in ((start, first), (last, end)):
                if remainder[0] < remainder[1]:
                    self.give_back(remainder)
            self._unmapped[first] = last
            self.reserved_bytes -= last - first
        for start in sorted(self._unmapped, reverse=True):
            if self._unmapped[start] in self._unmapped:
                self._unmapped[start] = self._unmapped.pop(self._unmapped[start])
