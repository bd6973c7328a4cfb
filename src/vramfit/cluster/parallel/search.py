"""The search: static rules, then memory, then the history, then the ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vramfit.cluster.parallel.activations import REFINED_OPERATORS
from vramfit.cluster.parallel.grid import Tally, valid_layouts
from vramfit.cluster.parallel.history import Inference, PastRun, infer, runs_of
from vramfit.cluster.parallel.layout import Layout
from vramfit.cluster.parallel.memory import driver_bytes, peak_of
from vramfit.cluster.parallel.rules import MEMORY_RULE, broken_rules
from vramfit.cluster.parallel.space import Space
from vramfit.cluster.parallel.step_time import Hardware, step_time
from vramfit.gpus.figures import figure
from vramfit.models.weights.modules import modules_of
from vramfit.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class Search:
    space: Space
    hardware: Hardware
    capacity_bytes: int
    headroom: float
    runs: Sequence[PastRun] | None = None  # None without a history
    keep_slower: bool = False
    communicator_bytes: int = field(default_factory=lambda: figure("nccl_bytes"))

    @property
    def usable_bytes(self) -> int:
        return int(self.capacity_bytes * (1 - self.headroom))


@dataclass(frozen=True, kw_only=True)
class PricedLayout:
    """Sizes are bytes on one GPU of the worst pipeline stage."""

    name: str
    data: int
    tensor: int
    pipeline: int
    interleave: int
    sharding: int
    expert: int
    stage: int
    micro_batch: int
    recompute: str
    sequence_parallel: bool
    sharding_overlap: bool
    refined_recompute: Mapping[str, int]
    custom: Mapping[str, str]
    accumulation: int
    peak_bytes: int
    driver_bytes: int
    utilization: float
    worst_pipeline_stage: int  # from 0
    breakdown: Mapping[str, int]
    estimated_step_seconds: float
    estimated_seconds_in: Mapping[str, float]
    history: str | None  # "ran" or "failed", where the history has this very layout


class Outcome(NamedTuple):
    ranked: list[Layout]  # fastest first
    tally: Tally
    smallest: Layout | None  # of those that only memory ruled out
    inferred: dict[Layout, Inference]
    measured: dict[Layout, PastRun]


def _over_limit(need_bytes: int, search: Search) -> str:
    return f"it needs {format_bytes(need_bytes)} with NCCL's buffers, and {format_bytes(search.usable_bytes)} is usable"


def _need_bytes(layout: Layout, search: Search) -> int:
    return peak_of(search.space.training, layout).bytes + driver_bytes(layout, search.communicator_bytes)


def run_search(search: Search) -> Outcome:
    space, limit = search.space, search.usable_bytes
    valid, tally = valid_layouts(space)
    need = {layout: _need_bytes(layout, search) for layout in valid}
    measured, inferred = {}, {}
    if search.runs is not None:
        measured = runs_of(valid, search.runs, space)
        inferred = infer(valid, search.runs, space, keep_slower=search.keep_slower)

    # A run that succeeded outweighs the estimate.
    ran = {layout for layout, run in measured.items() if run.outcome == "ran"}
    too_large = {layout: size for layout, size in need.items() if size > limit and layout not in ran}
    smallest = min(too_large, key=too_large.__getitem__, default=None)
    if smallest:
        tally.add(
            MEMORY_RULE,
            len(too_large),
            f"the smallest is {space.name(smallest)}: {_over_limit(need[smallest], search)}",
        )
    kept = []
    for layout in valid:
        if layout in too_large:
            continue
        if inference := inferred.get(layout):
            tally.add(inference.rule, 1, f"{space.name(layout)}: {inference.reason}")
        else:
            kept.append(layout)
    kept.sort(key=lambda layout: (round(sum(step_time(space.training, search.hardware, layout)), 9), need[layout]))
    return Outcome(kept, tally, smallest, inferred, measured)


def shortlist(ranked: Sequence[Layout], count: int) -> list[Layout]:
    """The best of each way to split the model comes before any second one. Still fastest first."""
    leaders: dict[tuple[int, ...], int] = {}
    for place, layout in enumerate(ranked):
        leaders.setdefault((layout.tensor, layout.pipeline, layout.zero_stage, layout.expert), place)
    first = set(leaders.values())
    chosen = sorted(range(len(ranked)), key=lambda place: place not in first)[:count]
    return [ranked[place] for place in sorted(chosen)]


def priced(layout: Layout, search: Search, outcome: Outcome) -> PricedLayout:
    space, training = search.space, search.space.training
    peak, time = peak_of(training, layout), step_time(training, search.hardware, layout)
    return PricedLayout(
        name=space.name(layout),
        data=layout.data,
        tensor=layout.tensor,
        pipeline=layout.pipeline,
        interleave=layout.interleave,
        sharding=layout.sharding,
        expert=layout.expert,
        stage=layout.stage,
        micro_batch=layout.micro_batch,
        recompute=layout.recompute,
        sequence_parallel=layout.sequence_parallel,
        sharding_overlap=bool(layout.overlap),
        refined_recompute=dict(zip(training.refined_operators, layout.refined, strict=True)),
        custom=dict(zip(space.custom, layout.custom, strict=True)),
        accumulation=layout.accumulation(training.global_batch),
        peak_bytes=peak.bytes,
        driver_bytes=driver_bytes(layout, search.communicator_bytes),
        utilization=peak.bytes / search.capacity_bytes,
        worst_pipeline_stage=peak.rank,
        breakdown=peak.tensors,
        estimated_step_seconds=sum(time),
        estimated_seconds_in=time._asdict(),
        history=outcome.measured[layout].outcome if layout in outcome.measured else None,
    )


@dataclass(frozen=True, kw_only=True)
class Why:
    layout: str
    kept: bool
    rule: str | None  # the first that drops it
    reasons: Mapping[str, str]  # by rule
    rank: int | None  # from 1, among those kept
    estimate: PricedLayout | None  # None where a static rule drops it


def why(layout: Layout, search: Search, outcome: Outcome) -> Why:
    reasons = broken_rules(layout, search.space)
    estimate = None if reasons else priced(layout, search, outcome)
    if estimate and estimate.history != "ran" and (need := _need_bytes(layout, search)) > search.usable_bytes:
        reasons[MEMORY_RULE] = _over_limit(need, search)
    if inference := outcome.inferred.get(layout):
        reasons[inference.rule] = inference.reason
    return Why(
        layout=search.space.name(layout),
        kept=not reasons,
        rule=next(iter(reasons), None),
        reasons=reasons,
        rank=None if reasons else outcome.ranked.index(layout) + 1,
        estimate=estimate,
    )


def caveats(search: Search, outcome: Outcome) -> list[str]:
    space, training, found = search.space, search.space.training, []
    if modules_of(training.spec).towers:
        found.append("Only the text decoder is counted, not the vision tower.")
    if unknown := [name for name in training.refined_operators if name not in REFINED_OPERATORS]:
        found.append(
            f"{', '.join(unknown)}: not among {', '.join(REFINED_OPERATORS)}, "
            "so an exempt layer is taken to keep all its activations and to save no time."
        )
    if search.runs is None:
        return found
    if unmatched := len({run.line for run in search.runs if not run.is_for(space)}):
        found.append(
            f"{unmatched:,} of the history's {len(search.runs):,} runs are for another GPU count or global batch."
        )
    if len(space.candidates["sequence_parallel"]) > 1 and any(run.layout.tensor > 1 for run in search.runs):
        found.append("A history does not record sequence parallelism; pin --sequence-parallel to what its runs used.")
    ran = [layout for layout, run in outcome.measured.items() if run.outcome == "ran"]
    if any(_need_bytes(layout, search) > search.usable_bytes for layout in ran):
        found.append("Layouts that ran in the history are kept even where the estimate is over the limit.")
    return found
