"""One job at any batch, length and rank, and the longest length that it can take."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from vramfit.estimator import assess, paddings, sweep_timelines_of, timeline_of, worst_case
from vramfit.memory.timeline import Point
from vramfit.result import Estimate
from vramfit.run.doubts import doubts_of, unbounded
from vramfit.run.job import Job
from vramfit.trial import Trial, usable_bytes

SHORTEST_USEFUL_LENGTH = 128
_JUST_ABOVE = 1.06


def known_capacity(job: Job) -> int:
    return job.capacity.required_bytes()


@cache
def round_lengths(limit: int) -> Sequence[int]:
    """Lengths with two significant digits, the powers of two, and the limit itself."""
    lengths = {digits * 10**power for power in range(1, 7) for digits in range(10, 100)} | {2**n for n in range(25)}
    return [*sorted(each for each in lengths if SHORTEST_USEFUL_LENGTH <= each < limit), limit]


class Recipe:
    """A job, estimated at any point. With `optimistic`, its doubts' worst cases are left out."""

    def __init__(self, job: Job, preference: int = 0, *, optimistic: bool = False) -> None:
        self.job, self.preference, self.optimistic = job, preference, optimistic
        self.limit_bytes = usable_bytes(job)
        self._timelines = [(each, sweep_timelines_of(each)) for each in paddings(job)]
        self._trials: dict[Point, list[Trial]] = {}

    def _each_trial(self, point: Point) -> Iterator[Trial]:
        trials = self._trials.setdefault(point, [])
        yield from trials
        for job, timeline_at in self._timelines[len(trials) :]:
            collated = job.collated(point)
            trials.append(Trial(job, timeline_at(collated), collated))
            yield trials[-1]

    def within_limit(self, point: Point) -> bool:
        return all(trial.peak_bytes <= self.limit_bytes for trial in self._each_trial(point))

    def trial(self, point: Point) -> Trial:
        return max(self._each_trial(point), key=lambda trial: trial.step_peak_bytes)

    def _passes(self, point: Point, trial: Trial) -> bool:
        if self.optimistic:
            return trial.holds(self.limit_bytes, self.job.lengths_vary)
        return worst_case(self.job.at(point), trial).survives

    def survives(self, point: Point) -> bool:
        return self._passes(point, self.trial(point))

    def is_certain(self, point: Point) -> bool:
        return not unbounded(self.job.at(point))

    def fits(self, point: Point) -> bool:
        return self.is_certain(point) and self.survives(point)

    def exact_trial(self, point: Point) -> Trial:
        """The tracer's sweep is an extrapolation, so a row is traced as it is before it is shown."""
        trial = self.trial(point)
        if self.job.run.engine == "model":
            return trial
        job = trial.job.at(point)
        return Trial(job, timeline_of(job), job.point)

    def survives_exactly(self, point: Point) -> bool:
        return self.within_limit(point) and self.survives(point) and self._passes(point, self.exact_trial(point))

    def estimate(self, point: Point, *, verdict_only: bool = False) -> Estimate:
        return assess(self.job.at(point), self.exact_trial(point), verdict_only=verdict_only)

    def _room(self, point: Point) -> int:
        """The bytes left for the allocator's cache, without a replay. One padding is enough to bound a search."""
        trial = next(self._each_trial(point))
        extra_bytes = 0 if self.optimistic else worst_case(self.job.at(point), trial).lasting_bytes
        return self.limit_bytes - extra_bytes - trial.least_need(self.job.lengths_vary)

    def ceiling(self, batch: int, rank: int, limit: int) -> int | None:
        """The longest round length whose tensors fit. It takes no replay."""
        lengths = round_lengths(limit)

        def is_over(length: int) -> bool:
            return self._room(Point(batch, length, rank)) < 0

        return None if is_over(lengths[0]) else lengths[bisect_left(lengths, True, key=is_over) - 1]

    def longest(self, batch: int, rank: int, limit: int) -> int | None:
        """The longest round length that survives, to within a few percent."""
        length = self._with_room_for_the_cache(batch, rank, limit)
        if length is None or self.survives_exactly(Point(batch, length, rank)):
            return length
        # A worst case changes the run, or the tracer finds more than it extrapolated.
        lengths = round_lengths(length)[:-1]
        fitting = bisect_left(lengths, True, key=lambda each: not self.survives_exactly(Point(batch, each, rank)))
        return lengths[fitting - 1] if fitting else None

    def _with_room_for_the_cache(self, batch: int, rank: int, limit: int) -> int | None:
        """Replays are the cost of a search, so each aims the next: the cache is taken to shrink with the length."""
        length = self.ceiling(batch, rank, limit)
        while length and length > SHORTEST_USEFUL_LENGTH:
            point = Point(batch, length, rank)
            lost = self.trial(point).lost_bytes(self.job.lengths_vary)
            if lost <= self._room(point):
                break
            shorter = round_lengths(length)[:-1]
            fitting = bisect_left(shorter, True, key=partial(self._lacks_room, point, lost))
            length = shorter[max(0, fitting - 1)]
            usual = 1 << length.bit_length()  # people ask for a power of two, so one just above the aim is tried
            if usual < point.length and usual <= _JUST_ABOVE * length:
                length = usual
        return length

    def _lacks_room(self, replayed: Point, lost_bytes: int, length: int) -> bool:
        return self._room(replayed._replace(length=length)) < lost_bytes * length / replayed.length


def with_longest_fitting(estimate: Estimate) -> Estimate:
    """Without data every sample is taken to be full, and most are not. This adds the length at which that matters."""
    job, run = estimate.workings.job, estimate.run
    # A sampled completion runs to its limit whatever the data, and each trial of the tracer takes seconds.
    is_full = run.packing or job.preparation.fills_rows or not job.lengths_vary or job.objective.generates
    if estimate.verdict in (None, "fits") or job.data or is_full or run.engine != "model" or unbounded(job):
        return estimate
    # Where nothing cuts the samples, the worst case is only another length.
    lengths = {each.about: each.worst.options.get("sequence_len") for each in doubts_of(job) if each.worst}
    cut = replace(job, doubts=tuple(each for each in job.doubts if not lengths.get(each.about)))
    limit = max([run.sequence_len, *filter(None, lengths.values())])
    length = Recipe(cut).longest(run.batch_size, job.point.rank, limit)
    return replace(estimate, longest_fitting_len=length, made_from=estimate.workings)
