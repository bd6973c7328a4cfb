"""The smallest changes that make a run fit. Each one offered has been estimated in full and replayed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import timeline_of, worst_case, worst_trial
from vramfit.memory.moments import LiveTensors, live_at_peak
from vramfit.result import Estimate
from vramfit.run.doubts import unbounded
from vramfit.run.job import Job
from vramfit.run.parallel.placement import placement_of
from vramfit.search.fixes.adjustments import (
    EXPANDABLE,
    NO_UPCAST,
    SHORTEST_LENGTH,
    Adjustment,
    altering_adjustments,
    context_adjustments,
    neutral_adjustments,
    samples_per_update,
    sharding_adjustments,
    takes_one_sample_each,
    trainer_adjustments,
)
from vramfit.search.fixes.advice import Advice, Change, Fix, Variant, Vary
from vramfit.search.fixes.limits import fewest_gpus, growth, last_that_fits, smallest_card
from vramfit.trainers import CONFIG_FORMATS
from vramfit.trial import Trial, usable_bytes
from vramfit.units import format_bytes

_MOST_ALTERING = 3
_USEFUL_LENGTH_SHARE = 1 / 4  # a harsher truncation is offered only when nothing else fits
_OFFLOADING = {"optimizer": " with the optimizer in host RAM", "all": " with weights and optimizer in host RAM"}
_NOTICEABLE = 0.02  # of a peak

Chosen = Mapping[Adjustment, int]  # each adjustment with its step


def _resize_update(adjustments: Iterable[Adjustment]) -> bool:
    return any(each.resizes_update for each in adjustments)


class Trials:
    """Tries sets of adjustments on one run, simulating as few of them as it can.

    With `optimistic`, the doubts' worst cases are left out.
    """

    def __init__(self, estimate: Estimate, vary: Vary, *, optimistic: bool = False) -> None:
        self.optimistic = optimistic
        self.estimate, self.job, self._vary = estimate, estimate.workings.job, vary
        self.limit_bytes = usable_bytes(self.job)
        self._variants: dict[frozenset[Any], Variant | None] = {}
        self._exact: dict[frozenset[Any], Trial] = {}

    @cached_property
    def _crowded(self) -> dict[str, tuple[LiveTensors, ...]]:
        """What is live at the highest peak, and at each other one that is over the limit."""
        estimate, at = self.estimate, self.estimate.workings
        others = [name for name, size in estimate.peaks.items() if size > self.limit_bytes]
        live = {name: live_at_peak(at.timeline, at.point, name) for name in others if name != estimate.peak_name}
        return live | {estimate.peak_name: estimate.breakdown}

    def matters(self, adjustment: Adjustment) -> bool:
        return any(
            sum(each.bytes for each in live if adjustment.reaches(each, name)) > _NOTICEABLE * self.estimate.peaks[name]
            for name, live in self._crowded.items()
        ) and (adjustment.name == "gpus" or bool(self.variant({adjustment: adjustment.steps[0]})))

    def could_do(self, chosen: Chosen) -> bool:
        """Whether the tensors that these adjustments cannot reach leave any room."""
        return all(
            sum(
                each.bytes * prod(adjustment.leaves for adjustment in chosen if adjustment.reaches(each, name))
                for each in live
            )
            <= self.limit_bytes
            for name, live in self._crowded.items()
        )

    def change(self, chosen: Chosen) -> Change:
        """Accumulation keeps the samples in an update, over all GPUs where they divide and else on each."""
        change = {name: value for adjustment, step in chosen.items() for name, value in adjustment.at(step).items()}
        run = self.job.run
        steps = run.batch_size * run.grad_accum // change.get("batch_size", run.batch_size)
        replicas = max(1, change.get("gpus", run.gpus) // change.get("context_parallel", run.context_parallel))
        if change.get("strategy", run.strategy) == "split":
            replicas = 1
        if steps * run.replicas % replicas == 0 or _resize_update(chosen):
            steps = -(-steps * run.replicas // replicas)
        if steps != run.grad_accum:
            change["grad_accum"] = steps
        if run.sync_each_batch is False and run.grad_accum == 1 < steps:  # else FSDP would keep every gradient whole
            change["sync_each_batch"] = True
        return change

    def variant(self, chosen: Chosen) -> Variant | None:
        key = frozenset(chosen.items())
        if key not in self._variants:
            variant, samples = self._vary(self.change(chosen)), samples_per_update(self.job.run)
            run = variant.job.run if variant else self.job.run
            keeps_update = samples_per_update(run) == samples or takes_one_sample_each(self.job.run)
            self._variants[key] = variant if keeps_update or _resize_update(chosen) else None
        return self._variants[key]

    def needed_for(self, job: Job) -> int | None:
        """The bytes of its tensors. Only the padding that was worse before the change is tried, to halve the work."""
        if job.run.padded is None:
            job = replace(job, run=replace(job.run, padded=self.estimate.run.padded))
        try:
            trial = Trial(job, timeline_of(job), job.point)
        except VramfitError:  # the engine does not model this combination
            return None
        return trial.least_bytes if self.optimistic else worst_case(job, trial).least_bytes

    def within(self, chosen: Chosen) -> bool:
        variant = self.variant(chosen) if self.could_do(chosen) else None
        needed = self.needed_for(variant.job) if variant else None
        return needed is not None and needed <= self.limit_bytes

    def exact(self, chosen: Chosen) -> Trial:
        key = frozenset(chosen.items())
        if key not in self._exact:
            variant = self.variant(chosen)
            assert variant
            self._exact[key] = worst_trial(variant.job)
        return self._exact[key]

    def fits(self, chosen: Chosen) -> bool:
        variant = self.variant(chosen)
        if variant is None or not self.within(chosen):
            return False
        run = variant.job.run
        if (run.strategy == "split" or run.max_memory) and placement_of(variant.job).spilled_bytes:
            return False
        job, trial = variant.job, self.exact(chosen)
        return trial.holds(usable_bytes(job), job.lengths_vary) if self.optimistic else worst_case(job, trial).survives


def _smallest(trials: Trials, adjustments: Sequence[Adjustment], kept: int = 0) -> Chosen | None:
    """The fewest of these adjustments that fit, each at its mildest step. The last `kept` are never dropped."""
    chosen = {adjustment: adjustment.steps[0] for adjustment in adjustments}
    if not trials.within(chosen):
        # Accumulating keeps the gradients through the forward pass, which can cost more than the batch saves.
        run, others = trials.job.run, [adjustment for adjustment in adjustments if adjustment.name != "batch_size"]
        retry = run.method == "full" and run.grad_accum == 1 and 0 < len(others) < len(adjustments)
        return _smallest(trials, others, kept) if retry else None
    needed, last = dict(chosen), adjustments[-1]
    if (
        kept and last.alters_result and len(adjustments) > 1
    ):  # a harmless change is needed if it lets this one be milder
        needed[last] = last_that_fits(last.steps, lambda step: trials.within({**chosen, last: step}), lambda _: True)
    for adjustment in reversed(adjustments[: len(adjustments) - kept]):
        if (rest := {each: step for each, step in needed.items() if each is not adjustment}) and trials.within(rest):
            needed = rest
    needed = {adjustment: chosen[adjustment] for adjustment in needed}
    # The peak alone chose those. If the cache then fragments, it takes more.
    choices = [needed, chosen]
    for choice in choices + (
        [] if trials.job.run.expandable_segments else [each | {EXPANDABLE: 0} for each in choices]
    ):
        if trials.fits(choice):
            return _eased(trials, choice)
    return None


def _eased(trials: Trials, chosen: Chosen) -> Chosen:
    """Moves each adjustment to its mildest step that fits, starting with the last, which costs the most."""
    for adjustment in reversed([*chosen]):
        chosen = {**chosen, adjustment: _mildest(trials, chosen, adjustment)}
    return chosen


def _mildest(trials: Trials, chosen: Chosen, adjustment: Adjustment) -> int:
    return last_that_fits(
        adjustment.steps,
        lambda step: trials.within({**chosen, adjustment: step}),
        lambda step: trials.fits({**chosen, adjustment: step}),
    )


def _neutral(trials: Trials, adjustments: Sequence[Adjustment]) -> list[Chosen]:
    found = [chosen for adjustment in adjustments if (chosen := _smallest(trials, [adjustment], 1))]
    if trials.within({}) and trials.fits({EXPANDABLE: 0}):
        # It needs no other change, so a fix that leans on it adds nothing.
        found = [*(each for each in found if EXPANDABLE not in each), {EXPANDABLE: 0}]
    return found or ([chosen] if len(adjustments) > 1 and (chosen := _smallest(trials, adjustments)) else [])


def _altering(
    trials: Trials, adjustments: Sequence[Adjustment], support: Sequence[Adjustment], alone: bool
) -> Iterator[Chosen]:
    """Tries each adjustment `alone`, or with as much `support` as it needs. 16-bit weights come first."""
    helpers = [] if alone else list(support)
    trains_adapters = False
    for adjustment in adjustments:
        if adjustment.name == "qlora" and trains_adapters:
            continue
        if adjustment.name == "sequence_len":
            adjustment = replace(
                adjustment, steps=adjustment.steps[int(_USEFUL_LENGTH_SHARE * len(adjustment.steps)) :]
            )
        if chosen := _smallest(trials, [*helpers, adjustment], 1):
            trains_adapters |= adjustment.name == "lora"
            yield chosen
        elif adjustment.name == "dtype" and not alone:
            helpers.append(adjustment)


def _all_fixes(trials: Trials) -> list[Chosen]:
    every = list(neutral_adjustments(trials.job))
    neutral, altering = _relevant(trials, every), _relevant(trials, altering_adjustments(trials.job))
    harmless = _neutral(trials, neutral)
    if harmless and trials.job.run.engine == "trace":  # nobody should wait for more traces
        return harmless
    # Whoever has a trainer's file moves to another only for want of a fix within it.
    settled = harmless and trials.job.run.trainer in CONFIG_FORMATS
    moves = [
        each for adjustment in trainer_adjustments(trials.job) if not settled and trials.fits(each := {adjustment: 0})
    ]
    # Nobody should train worse for the allocator's sake. Many trainers go without the upcast, though.
    if harmless and trials.within({}):
        return [*moves, *harmless, *[{NO_UPCAST: 0}] * (NO_UPCAST in altering and trials.fits({NO_UPCAST: 0}))]
    most = _MOST_ALTERING - bool(harmless)
    found = [*moves, *harmless, *islice(_altering(trials, altering, neutral, alone=bool(harmless)), most)]
    if len(found) == len(moves) and (
        chosen := _smallest(trials, [*neutral, *(each for each in altering if each.name != "lora")])
    ):
        found.append(chosen)
    for adjustment in [] if harmless else _relevant(trials, sharding_adjustments(trials.job, last_resort=not found)):
        if adjustment.name == "strategy" and any(each.name == "strategy" for chosen in found for each in chosen):
            continue
        if adjustment.resizes_update:  # it sets the batch itself, and is for want of a count that keeps the update
            if any(each.name == "gpus" for chosen in found for each in chosen):
                continue
            support = [each for each in neutral if each.name != "batch_size"]
        else:  # more cards keep the samples in an update only if the batch can give way
            support = [*(each for each in every if each.name == "batch_size" and each not in neutral), *neutral]
        if chosen := _smallest(trials, [*support, adjustment], 1):
            found.append(chosen)
            if trials.job.run.gpus > 1 and trials.change(chosen).get("cpu_offload", "none") == "none":
                break  # the cards at hand will do, at their full speed
    if not any(each.name == "gpus" or each.name == "strategy" for chosen in found for each in chosen) and not harmless:
        found += islice(_sharing_sequences(trials, every), 1)
    return found


def _sharing_sequences(trials: Trials, neutral: Sequence[Adjustment]) -> Iterator[Chosen]:
    """For a sequence that is too long for one card, however the weights are sharded."""
    for adjustment in context_adjustments(trials.job):
        last = {adjustment: adjustment.steps[0]}
        support = [each for each in neutral if trials.matters(each) and trials.variant({each: each.steps[0]} | last)]
        if trials.variant(last) and (chosen := _smallest(trials, [*support, adjustment], 1)):
            yield chosen


def _relevant(trials: Trials, adjustments: Iterable[Adjustment]) -> list[Adjustment]:
    return list(filter(trials.matters, adjustments))


def _fix(trials: Trials, chosen: Chosen) -> tuple[tuple[bool, ...], Fix]:
    """The fix, and the key that sorts it.

    Expandable segments come first where they are enough, since they remove the cause. What leaves a doubt comes
    last, after what needs an engine, more cards or more than the user's file.
    """
    variant, trial, change, before = trials.variant(chosen), trials.exact(chosen), trials.change(chosen), trials.job.run
    assert variant
    after = variant.job.run
    phrases = [
        adjustment.words.format(**change, offloading=_OFFLOADING.get(after.cpu_offload, "")) for adjustment in chosen
    ]
    samples = [samples_per_update(run) for run in (before, after)]
    if samples[0] != samples[1]:
        phrases.append(f"so {samples[1]:,} samples an update, not {samples[0]:,}")
    summary = ", ".join(phrases).replace("zero", "ZeRO-").replace("fsdp", "FSDP")
    if after.grad_accum <= before.grad_accum:  # the other GPUs take the samples
        summary = summary.replace(" with more accumulation", "")
    fix = Fix(
        summary=summary[0].upper() + summary[1:],
        alters_result=samples[0] != samples[1] or any(adjustment.alters_result for adjustment in chosen),
        settings=variant.settings,
        lines=variant.lines,
        launch=variant.launch,
        options=change,
        flags=variant.flags,
        verdict="fits" if worst_case(variant.job, trial).fits else "tight",
        peak_bytes=trial.peak_bytes,
        peak_name=max(trial.peaks, key=trial.peaks.__getitem__),
        host_bytes=trial.elsewhere_bytes("host"),
        node_host_bytes=trial.elsewhere_bytes("host") * after.gpus_per_node + trial.elsewhere_bytes("node"),
    )
    return (
        fix.verdict != "fits",
        [*chosen] != [EXPANDABLE],
        variant.outside_file or "gpus" in change or before.strategy == "single" != after.strategy,
        fix.alters_result,
    ), fix


def _will_not_help(trials: Trials, fixes: Sequence[Fix]) -> Iterator[str]:
    """The usual first attempts that would not help this run. None needs a new simulation."""
    job, estimate = trials.job, trials.estimate
    run, used = job.run, {name for fix in fixes for name in fix.options}
    if trials.within({}):
        return
    if run.batch_size == 1:
        yield "A smaller batch: it is already 1, and accumulation frees nothing."
    for option, point, words in (
        ("batch_size", job.point._replace(batch=1), "A smaller batch: at 1"),
        ("lora_r", job.point._replace(rank=1), "A lower rank: at 1"),
        ("sequence_len", job.point._replace(length=SHORTEST_LENGTH), f"A shorter length: at {SHORTEST_LENGTH} tokens"),
    ):
        asked = option not in used and run.engine == "model" and getattr(run, option) and point < job.point
        if asked and (needed := trials.needed_for(job.at(point)) or 0) > trials.limit_bytes:
            yield f"{words} the run still needs {format_bytes(needed)}."
    if run.strategy in ("single", "ddp", "dp"):
        yield "More cards without sharding: each holds its own copy of everything."
    if not run.expandable_segments and "expandable_segments" not in used and estimate.peak_bytes > trials.limit_bytes:
        yield "Allocator settings: the tensors themselves are too large."


def advise(estimate: Estimate, vary: Vary, *, may_fragment: bool = True, lacks_gpu_count: bool = False) -> Advice:
    """Fixes, or how far a run that fits can grow. `may_fragment` is false if a real run ruled fragmentation out."""
    job = estimate.workings.job
    built_in = job.run.engine == "model"
    is_open = estimate.workings.is_undivided or (estimate.workings.survives and (unbounded(job) or not built_in))
    if estimate.verdict is None or is_open:
        return Advice()
    if estimate.verdict == "fits":
        length, batch = growth(estimate, vary)
        return Advice(longest_sequence_len=length, largest_batch_size=batch)
    gpus = fewest_gpus(estimate, vary) if lacks_gpu_count and built_in else None
    barred = {*[EXPANDABLE.name] * (not may_fragment), *["gpus"] * bool(gpus)}
    # A fix that leaves no room for the worst case is offered, as not certain, only where there is no other.
    for optimistic in (False, True):
        trials = Trials(
            estimate, lambda change: vary(change) if barred.isdisjoint(change) else None, optimistic=optimistic
        )
        distinct = {frozenset(chosen.items()): chosen for chosen in _all_fixes(trials)}
        if distinct or estimate.workings.survives or not estimate.assumed_worst:
            break
    fixes = [fix for _, fix in sorted((_fix(trials, each) for each in distinct.values()), key=lambda pair: pair[0])]
    return Advice(
        fixes=tuple(fixes),
        will_not_help=tuple(_will_not_help(trials, fixes)),
        smallest_gpu=smallest_card(estimate, vary) if built_in else None,
        fewest_gpus=gpus,
        searched=True,
    )
