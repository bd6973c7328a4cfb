"""One configuration, from options to verdict."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from vramfit.data.lengths import Lengths
from vramfit.data.names import Names, each_of
from vramfit.doubt import Doubt, unmatched_names
from vramfit.errors import VramfitError
from vramfit.gpus.capacity import capacity_for
from vramfit.memory.moments import live_at_peak
from vramfit.memory.replay import UNLIMITED_BYTES
from vramfit.memory.timeline import WINDOWS, Point, Timeline
from vramfit.models.model import Model, checkpoint_of
from vramfit.options.declared import ONE_PROCESS
from vramfit.options.layering import with_model_defaults
from vramfit.peak_model import engine as peak_model
from vramfit.result import Estimate, Verdict, Workings
from vramfit.run.caveats import caveats
from vramfit.run.doubts import unbounded
from vramfit.run.job import Job
from vramfit.run.resolve import resolve
from vramfit.timing import timing_of
from vramfit.trial import Trial, usable_bytes
from vramfit.worst_case import WorstCase


def prepare(model: Model, given: Mapping[str, Any], doubts: Iterable[Doubt] = ()) -> Job:
    """Resolves options, as `parse_options` returns them, and measures the data set."""
    options = with_model_defaults(model, given)
    job = resolve(model, options, capacity_for(options.get("gpu"), options.get("test_set_gpu_mem_capacity")))
    data, eval_data = _lengths(job, job.run.dataset), _lengths(job, job.run.eval_dataset, evaluation=True)
    if data and job.objective.generates and "prompt_len" not in options:
        longest = max(data.longest, (eval_data or data).longest)
        job = resolve(model, options | {"prompt_len": longest}, job.capacity)
    for names, lengths in ((job.run.dataset, data), (job.run.eval_dataset, eval_data)):
        if lengths and lengths.shape == "prompts" and not job.objective.generates:
            raise VramfitError(f"{each_of(names)[0]} has prompts and no completion. Add those, or use --task grpo.")
    notes = (*job.notes, *_about_evaluation(job, data, eval_data))
    return replace(job, doubts=tuple(doubts), data=data, eval_data=eval_data, notes=notes)


def _about_evaluation(job: Job, data: Lengths | None, eval_data: Lengths | None) -> list[str]:
    if eval_data:
        batches = f"in batches of {job.run.eval_batch_size:,} (--eval-batch-size)"
        return [f"Evaluation's longest sample has {eval_data.longest:,} tokens, and it runs {batches}."]
    if not (data and data.left_out):
        return []
    others = f" and {len(data.left_out) - 1} more" * (len(data.left_out) > 1)
    return [f"Left out of training as held-out data: {data.left_out[0]}{others}. --eval-dataset counts evaluation."]


def _lengths(job: Job, names: Names | None, *, evaluation: bool = False) -> Lengths | None:
    if names is None:
        return None
    from vramfit.data.measure import lengths_of

    return lengths_of(
        names,
        job.run.tokenizer or checkpoint_of(job.model),
        by_class=job.behaviours.tokenizers_are_built_by_class,
        preparation=job.preparation,
        columns=job.run.columns,
        evaluation=evaluation,
    )


def timeline_of(job: Job) -> Timeline:
    """The job's allocations and frees, from its engine. `job.run.padded` must not be None."""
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


def worst_trial(job: Job) -> Trial:
    trials = (Trial(each, timeline_of(each), job.point) for each in paddings(job))
    return max(trials, key=lambda trial: trial.step_peak_bytes)


def worst_case(job: Job, trial: Trial | None = None) -> WorstCase:
    return WorstCase(job, trial or worst_trial(job), worst_trial)


def fits(job: Job) -> bool:
    """Whether `assess` would say fits, without the rest of its work."""
    return not unbounded(job) and worst_case(job).survives


def _cache_figures(job: Job, trial: Trial) -> tuple[int, int | None]:
    """`reserved_bytes` and `cache_bytes`. Their replays run to the end, so a verdict that follows reuses them."""
    capacity, vary = job.capacity.free_bytes, job.lengths_vary
    reserved = trial.reserved_bytes(capacity or UNLIMITED_BYTES, vary)
    # Where the tensors alone are too large, or there is room to spare, the cache's size is not worth a replay.
    if (
        capacity is None
        or trial.least_bytes > capacity
        or (not trial.is_near(capacity) and trial.holds(usable_bytes(job), vary))
    ):
        return reserved, None
    return reserved, trial.needed_bytes(vary) - trial.least_bytes


def _about_cards(trial: Trial) -> list[str]:
    return [f"The sizes are those of GPU {trial.timeline.card}, the fullest."] if trial.others else []


def assess(job: Job, trial: Trial | None = None, *, verdict_only: bool = False) -> Estimate:
    """`verdict_only` saves a replay for a caller that shows neither `reserved_bytes` nor `cache_bytes`."""
    trial = trial or worst_trial(job)
    capacity, vary = job.capacity.free_bytes, job.lengths_vary
    reserved_bytes, cache_bytes = (0, None) if verdict_only else _cache_figures(job, trial)
    worst, survives = worst_case(job, trial), trial.holds(usable_bytes(job), vary)
    # What a doubt could add does not make it less certain that a run fails.
    too_costly = worst.too_costly() if survives else []
    doubts, assumed = [*worst.unbounded, *too_costly], [each for each in worst.bounded if each not in too_costly]
    is_undivided = not survives and any(doubt.divides for doubt in doubts)
    failure = None if survives or is_undivided or capacity is None else trial.failure(capacity, vary)
    obstacle = None if failure else next((doubt.reason for doubt in doubts if doubt.is_fatal), None)
    verdict: Verdict = "oom" if failure or obstacle else "tight" if doubts or not survives else "fits"
    peak_name = max(trial.peaks, key=trial.peaks.__getitem__)
    settled = replace(job, run=replace(job.run, padded=trial.job.run.padded))
    host_bytes = trial.elsewhere_bytes("host") + (job.model.dataset_bytes or 0)
    return Estimate(
        model=job.model.name,
        run=settled.run,
        versions_reason=job.run.versions.reason,
        parameters=trial.timeline.parameters,
        trainable_parameters=trial.timeline.trainable_parameters.at(trial.point),
        peak_bytes=trial.peak_bytes,
        peak_name=peak_name,
        step_peak_bytes=trial.step_peak_bytes,
        peaks={name: trial.peaks[name] for name in WINDOWS if name in trial.peaks},
        capacity_bytes=capacity,
        utilization=trial.peak_bytes / capacity if capacity else None,
        verdict=None if capacity is None else verdict,
        uncertain=tuple(doubt.words for doubt in doubts),
        assumed_worst=tuple(map(worst.assumption, assumed)),
        worst_case_bytes=worst.peak_bytes,
        failed_allocation_bytes=failure.bytes if failure else None,
        failed_allocation=failure.label if failure else None,
        failed_in=failure.window if failure else None,
        reserved_bytes=reserved_bytes,
        cache_bytes=cache_bytes,
        paged_bytes=trial.elsewhere_bytes("paged"),
        host_bytes=host_bytes,
        node_host_bytes=host_bytes * (1 if job.run.strategy in ONE_PROCESS else job.run.gpus_per_node)
        + trial.elsewhere_bytes("node"),
        driver_bytes=trial.elsewhere_bytes("driver"),
        dataset=job.data.summary(job.run.sequence_len) if job.data else None,
        **timing_of(job, trial.timeline)._asdict(),
        breakdown=live_at_peak(trial.timeline, trial.point, peak_name, trial.unsplit_bytes),
        warnings=(
            *caveats(settled),
            *_about_cards(trial),
            *trial.timeline.warnings,
            *unmatched_names(job.run.harmless, worst.raised),
        ),
        made_from=Workings(
            job,
            trial.timeline,
            trial.point,
            trial.unsplit_bytes,
            survives and not obstacle,
            obstacle,
            assumed=tuple(assumed),
            is_undivided=is_undivided,
        ),
    )
