"""One configuration, from options to verdict."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from vramfit.gpus.capacity import capacity_for
from vramfit.memory.moments import live_at_peak
from vramfit.memory.peaks import pricer_of
from vramfit.memory.replay import UNLIMITED_BYTES, Replay, replay, unsplit_bytes
from vramfit.memory.timeline import WINDOWS, Point, Timeline
from vramfit.models.model import Model
from vramfit.peak_model import engine as peak_model
from vramfit.result import Estimate, Verdict, Workings
from vramfit.run.caveats import caveats
from vramfit.run.job import Job
from vramfit.run.resolve import resolve, with_model_defaults


def prepare(model: Model, given: Mapping[str, Any]) -> Job:
    """`given` holds options as `parse_options` returns them."""
    options = with_model_defaults(model, given)
    return resolve(model, options, capacity_for(options.get("gpu"), options.get("test_set_gpu_mem_capacity")))


def timeline_of(job: Job) -> Timeline:
    """`job.run.padded` must be settled."""
    if job.run.engine == "model":
        return peak_model.timelines_of(job)(job.point)
    from vramfit.trace import engine as trace

    return trace.timeline_of(job)


def sweep_timelines_of(job: Job) -> Callable[[Point], Timeline]:
    """The job's timeline at any batch, length and rank: exact from the peak model, extrapolated by the tracer."""
    if job.run.engine == "model":
        return peak_model.timelines_of(job)
    from vramfit.trace import engine as trace

    traced = cache(lambda: trace.sweep_timeline_of(job))
    return lambda point: traced()


def paddings(job: Job) -> list[Job]:
    """The job with and without padding, unless the user chose."""
    if job.run.padded is not None:
        return [job]
    return [replace(job, run=replace(job.run, padded=padded)) for padded in (True, False)]


def _about_half(length: int) -> int:
    """To three binary digits, so that near lengths share their first step."""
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
        self._replays: dict[int, Replay] = {}

    def elsewhere_bytes(self, place: str) -> int:
        return pricer_of(self.timeline).elsewhere_bytes(self.point, place)

    @property
    def outside_bytes(self) -> int:
        """On the card, but not in the allocator. Windows cannot evict managed memory to host RAM."""
        paged = self.elsewhere_bytes("paged") if self.job.run.platform == "windows" else 0
        return paged + self.elsewhere_bytes("driver")

    def replay(self, limit_bytes: int, lengths_vary: bool) -> Replay:
        if limit_bytes not in self._replays:
            play = partial(
                replay,
                self.timeline,
                self.point,
                limit_bytes,
                expandable=self.job.run.expandable_segments,
                first_length=_about_half(self.point.length) if lengths_vary else None,
                outside_bytes=self.outside_bytes,
            )
            outcome = play()
            if outcome.failure is None and self.peak_bytes > limit_bytes:  # the shortcut passed over the peak
                outcome = play(thin=False)
            self._replays[limit_bytes] = outcome
        return self._replays[limit_bytes]

    def fits(self, lengths_vary: bool) -> bool:
        limit = usable_bytes(self.job)
        return self.peak_bytes <= limit and self.replay(limit, lengths_vary).failure is None


def usable_bytes(job: Job) -> int:
    """The capacity less the headroom."""
    capacity = job.capacity.free_bytes
    return UNLIMITED_BYTES if capacity is None else int(capacity * (1 - job.run.headroom))


def worst_trial(job: Job) -> Trial:
    trials = (Trial(each, timeline_of(each), job.point) for each in paddings(job))
    return max(trials, key=lambda trial: trial.step_peak_bytes)


def fits(job: Job) -> bool:
    """Whether `assess` would say fits, without the rest of its work."""
    return worst_trial(job).fits(job.lengths_vary)


def assess(job: Job, trial: Trial | None = None) -> Estimate:
    trial = trial or worst_trial(job)
    capacity = job.capacity.free_bytes
    verdict: Verdict | None
    if trial.fits(job.lengths_vary):
        outcome = trial.replay(usable_bytes(job), job.lengths_vary)
        verdict = None if capacity is None else "fits"
    else:
        outcome = trial.replay(capacity or UNLIMITED_BYTES, job.lengths_vary)
        verdict = "oom" if outcome.failure else "tight"
    failure = outcome.failure
    peak_name = max(trial.peaks, key=trial.peaks.__getitem__)
    settled = replace(job, run=replace(job.run, padded=trial.job.run.padded))
    return Estimate(
        model=job.model.name,
        run=settled.run,
        parameters=trial.timeline.parameters,
        trainable_parameters=trial.timeline.trainable_parameters.at(trial.point),
        peak_bytes=trial.peak_bytes,
        peak_name=peak_name,
        step_peak_bytes=trial.step_peak_bytes,
        peaks={name: trial.peaks[name] for name in WINDOWS if name in trial.peaks},
        capacity_bytes=capacity,
        utilization=trial.peak_bytes / capacity if capacity else None,
        verdict=verdict,
        failed_allocation_bytes=failure.bytes if failure else None,
        failed_allocation=failure.label if failure else None,
        failed_in=failure.window if failure else None,
        reserved_bytes=outcome.reserved_bytes,
        paged_bytes=trial.elsewhere_bytes("paged"),
        host_bytes=trial.elsewhere_bytes("host") + (job.model.dataset_bytes or 0),
        driver_bytes=trial.elsewhere_bytes("driver"),
        breakdown=live_at_peak(trial.timeline, trial.point, peak_name, trial.unsplit_bytes),
        warnings=(*caveats(settled), *trial.timeline.warnings),
        made_from=Workings(job, trial.timeline, trial.point, trial.unsplit_bytes),
    )
