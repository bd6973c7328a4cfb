"""One timeline at one point: its peaks, and how large a card it needs.

Whether one card survives one sequence of lengths is erratic: a larger card keeps more cache, and can fail where a
smaller one does not. So no verdict comes from a replay on the card itself. A run has one need, whatever the card,
and the verdict compares the two. benchmarks/replay.py holds that need to long runs of random lengths.
"""

from functools import cached_property, lru_cache

from vramfit.memory.card import Failure
from vramfit.memory.moments import first_request_over
from vramfit.memory.peaks import pricer_of
from vramfit.memory.replay import NEVER, UNLIMITED_BYTES, Levels, Replay, replay, unsplit_bytes
from vramfit.memory.timeline import WINDOWS, Point, Timeline
from vramfit.run.job import Job

_BETWEEN_PASSES = (WINDOWS[0], "optimizer_step")
# A plan's rows and its table of trainers make trials of their own, and ask some of the same questions.
_cached_replay = lru_cache(maxsize=64)(replay)


def _about_half(length: int) -> int:
    """Half the length, rounded down to three binary digits so that nearby lengths share a first step."""
    half = (length + 1) // 2
    spare = max(0, half.bit_length() - 3)
    return half >> spare << spare


class Trial:
    """A timeline at one point, with its peaks. The verdict costs a replay, so it is found on demand."""

    def __init__(self, job: Job, timeline: Timeline, point: Point) -> None:
        self.job, self.timeline, self.point = job, timeline, point
        self.unsplit_bytes = unsplit_bytes(timeline, job.run.expandable_segments)
        self.peaks = {name: size + self.unsplit_bytes for name, size in pricer_of(timeline).peaks(point).items()}
        self.peak_bytes = max(self.peaks.values())
        # Where both paddings reach one peak while loading, the step decides which is worse.
        self.step_peak_bytes = max(size for name, size in self.peaks.items() if name != WINDOWS[0])
        self._replays: dict[tuple[Levels, bool], Replay] = {}
        self.others = [Trial(job, each, point) for each in timeline.others]  # a split run must fit on every card

    def elsewhere_bytes(self, place: str) -> int:
        """On the card that has the most there."""
        return max(
            pricer_of(each).elsewhere_bytes(self.point, place) for each in (self.timeline, *self.timeline.others)
        )

    @cached_property
    def outside_bytes(self) -> int:
        """On the card, but not in the allocator. Windows cannot evict managed memory to host RAM."""
        places = ["driver", *["paged"] * (self.job.run.platform == "windows")]
        if (card := self.job.capacity.known_card) and card.unified:  # host RAM is the same memory
            places = ["driver", "paged", "host", "node"]
        return sum(map(self.elsewhere_bytes, places))

    @property
    def passing_bytes(self) -> int:
        """The most that the forward and backward passes hold beyond what stays between steps."""
        pricer = pricer_of(self.timeline)
        highest = max(size for name, size in self.peaks.items() if name not in _BETWEEN_PASSES)
        own = highest - self.unsplit_bytes - pricer.resident_bytes(pricer.sizes(self.point))
        return max([own, *(each.passing_bytes for each in self.others)])

    @property
    def least_bytes(self) -> int:
        """What a card must have free, were nothing lost to the allocator's cache."""
        return max(self.peak_bytes, self.step_peak_bytes + self.outside_bytes)

    def stranded_bytes(self, lengths_vary: bool) -> int:
        """What one unlucky order of lengths adds: a segment of the largest tensor that a step makes.

        A shorter step leaves such a segment in the cache. If a small tensor settles in it, it can neither hold the
        large one again nor be released. Expandable segments give back its idle pages.
        """
        return self._largest_step_bytes if lengths_vary and not self.job.run.expandable_segments else 0

    @cached_property
    def _largest_step_bytes(self) -> int:
        pricer = pricer_of(self.timeline)
        return max(map(pricer.sizes(self.point).__getitem__, pricer.made_in_a_step))

    @property
    def _squeezed(self) -> Levels:
        """A card that starts no larger than the tensors, and grows only when releasing the cache is not enough."""
        return Levels(self.least_bytes, self.step_peak_bytes + self.outside_bytes)

    def _replay(
        self, release: Levels, lengths_vary: bool, limit_bytes: int = UNLIMITED_BYTES, spare_bytes: int = 0
    ) -> Replay:
        """The limit only stops a replay early, so one that ran to its end is reused for any limit."""
        outcome = self._replays.get((release, lengths_vary))
        if outcome is None:
            outcome = self._replay_afresh(release, lengths_vary, Levels(limit_bytes, limit_bytes - spare_bytes))
            if outcome.failure is None:
                self._replays[release, lengths_vary] = outcome
        return outcome

    def _replay_afresh(self, release: Levels, lengths_vary: bool, limit: Levels) -> Replay:
        return _cached_replay(
            self.timeline,
            self.point,
            limit,
            expandable=self.job.run.expandable_segments,
            first_length=_about_half(self.point.length) if lengths_vary else None,
            outside_bytes=self.outside_bytes,
            release=release,
        )

    def _need(self, used: Levels, stranded_bytes: int) -> int:
        training = max(used.training, self.step_peak_bytes + self.outside_bytes)
        return max(self.peak_bytes, used.loading, training + stranded_bytes)

    def needed_bytes(self, lengths_vary: bool) -> int:
        """The free memory that a long run needs: the lesser of two replays, `_squeezed` and with no cache released."""
        stranded = self.stranded_bytes(lengths_vary)
        own = min(self._need(self._replay(each, lengths_vary).used, stranded) for each in (self._squeezed, NEVER))
        return max([own, *(each.needed_bytes(lengths_vary) for each in self.others)])

    def lost_bytes(self, lengths_vary: bool) -> int:
        """The most that `needed_bytes` can be above `least_need`, from one replay."""
        used = self._replay(self._squeezed, lengths_vary).used
        return self._need(used, self.stranded_bytes(lengths_vary)) - self.least_need(lengths_vary)

    def is_near(self, limit_bytes: int) -> bool:
        """Whether the tensors take half of the limit or more. This only orders the replays, and changes no verdict."""
        return 2 * self.least_bytes >= limit_bytes

    def least_need(self, lengths_vary: bool) -> int:
        """A lower bound on `needed_bytes` that takes no replay."""
        return self._need(Levels(0, 0), self.stranded_bytes(lengths_vary))

    def holds(self, limit_bytes: int, lengths_vary: bool) -> bool:
        """Whether `needed_bytes` is within the limit, with as little replaying as will tell."""
        if self.least_need(lengths_vary) > limit_bytes:
            return False
        if not all(each.holds(limit_bytes, lengths_vary) for each in self.others):
            return False
        stranded = self.stranded_bytes(lengths_vary)
        # The order changes no answer. A roomy card usually holds all the cache, which `reserved_bytes` asks too.
        order = (self._squeezed, NEVER) if self.is_near(limit_bytes) else (NEVER, self._squeezed)
        outcomes = (self._replay(release, lengths_vary, limit_bytes, stranded) for release in order)
        return any(each.failure is None and self._need(each.used, stranded) <= limit_bytes for each in outcomes)

    def failure(self, capacity_bytes: int, lengths_vary: bool) -> Failure | None:
        """The request that fails even without an unlucky order of lengths."""
        failures = (each._failure(capacity_bytes, lengths_vary) for each in (self, *self.others))
        return next(filter(None, failures), None)

    def _failure(self, capacity_bytes: int, lengths_vary: bool) -> Failure | None:
        if self.least_bytes > capacity_bytes:
            return first_request_over(
                self.timeline, self.point, capacity_bytes - self.unsplit_bytes, self.outside_bytes
            )
        if any(max(self._replay(each, lengths_vary).used) <= capacity_bytes for each in (self._squeezed, NEVER)):
            return None
        card = Levels(capacity_bytes, capacity_bytes)
        failures = (self._replay_afresh(release, lengths_vary, card).failure for release in (card, self._squeezed))
        return next(filter(None, failures), None)

    def reserved_bytes(self, capacity_bytes: int, lengths_vary: bool) -> int:
        """The most that the allocator reserves. Its cache grows until the card is full."""
        if self.least_bytes > capacity_bytes:
            return capacity_bytes
        full = max(self.peak_bytes, capacity_bytes - self.outside_bytes)
        return min(full, self._replay(NEVER, lengths_vary).reserved_bytes)


def usable_bytes(job: Job) -> int:
    """The capacity less the headroom."""
    capacity = job.capacity.free_bytes
    return UNLIMITED_BYTES if capacity is None else int(capacity * (1 - job.run.headroom))
