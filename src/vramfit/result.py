"""What `estimate` and `plan` return. Sizes are bytes per GPU."""

from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal, cast

from vramfit.data.lengths import Summary
from vramfit.doubt import Doubt
from vramfit.errors import DoesNotFit
from vramfit.memory.moments import LiveTensors
from vramfit.memory.timeline import Point, Timeline
from vramfit.options.declared import Run
from vramfit.run.job import Job

Verdict = Literal["fits", "tight", "oom"]


@dataclass(frozen=True)
class Workings:
    """What an estimate was read from. Reports draw on it; it is not part of the public API or the JSON."""

    job: Job
    timeline: Timeline
    point: Point
    unsplit_bytes: int
    survives: bool  # with the headroom held back, doubts aside
    obstacle: str | None = None  # the reason of a fatal doubt
    findings: Callable[[], Any] | None = None  # gives the `Findings` that its report shows beside it
    assumed: tuple[Doubt, ...] = ()  # those of `assumed_worst`
    is_undivided: bool = False  # it fails as counted, but the real run divides its load in a way that is not


@dataclass(frozen=True)
class Grid:
    """What a plan was chosen from. Like `Workings`, it is not part of the public API or the JSON."""

    jobs: tuple[Job, ...]  # one for each choice of targets, the usual recipe's first
    ranks: tuple[int, ...]  # (0,) for full training
    lengths: tuple[int, ...]
    batches: tuple[int, ...]  # all three ascending
    chosen: frozenset[str]  # the options that the user gave


class _Result:
    """What a result was made from is no field of it, so `asdict` and pickle see only the public values."""

    def __post_init__(self, made_from: object) -> None:
        vars(self)["made_from"] = made_from

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"made_from": None}


@dataclass(frozen=True, kw_only=True)
class Estimate(_Result):
    model: str
    run: Run
    versions_reason: str  # why `run.versions` are these releases
    parameters: int
    trainable_parameters: int
    peak_bytes: int
    peak_name: str
    step_peak_bytes: int
    peaks: Mapping[str, int]
    capacity_bytes: int | None
    utilization: float | None
    verdict: Verdict | None
    uncertain: tuple[str, ...]  # why it could be too low; with any, the verdict is never fits
    assumed_worst: tuple[str, ...] = ()  # the other doubts, which were judged at their worst
    worst_case_bytes: int | None = None  # the peak with every doubt that has a worst case at it
    # For a run that does not fit at its full length and has no data set: the longest sample with which it would.
    longest_fitting_len: int | None = None
    failed_allocation_bytes: int | None
    failed_allocation: str | None  # the label of that tensor
    failed_in: str | None  # the name of the peak in whose window it fails
    reserved_bytes: int
    # What a long run loses to the allocator's cache, on any card. None where the tensors alone are too large, and
    # for a fit whose tensors take under half of the card.
    cache_bytes: int | None
    paged_bytes: int
    host_bytes: int  # one GPU's share of host RAM
    node_host_bytes: int  # all that a node needs
    driver_bytes: int  # on the card but outside PyTorch's allocator, such as NCCL's buffers
    dataset: Summary | None
    step_seconds: float | None  # one optimizer update; None without a known card, and from the tracer
    tokens_per_second: float | None  # over all GPUs
    run_seconds: float | None  # with a data set
    cost: float | None  # and a price
    breakdown: tuple[LiveTensors, ...]  # at the peak, largest first; sums to peak_bytes
    warnings: tuple[str, ...]
    made_from: InitVar[Workings | None] = None

    @property
    def workings(self) -> Workings:
        return cast(Workings, vars(self)["made_from"])

    def require(self) -> "Estimate":
        """Raises `DoesNotFit` unless the verdict is `fits`."""
        if self.verdict != "fits":
            raise DoesNotFit(str(self))
        return self

    def __str__(self) -> str:
        """The screen that the command prints. One that was pickled has lost what that is drawn from."""
        from vramfit.report.brief import brief_text

        return brief_text(self) if self.workings else repr(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """IPython's hook for a cell's last value."""
        printer.text(str(self))


@dataclass(frozen=True)
class LargestBatch:
    sequence_len: int
    batch_size: int | None  # None where no batch of the grid fits


@dataclass(frozen=True)
class LongestLength:
    method: str
    trainer: str
    sequence_len: int | None  # at batch 1; None where nothing fits, or the trainer cannot run it
    uncertain: bool = False
    strategy: str | None = None  # under which that length fits
    cpu_offload: str | None = None


@dataclass(frozen=True)
class Speedup:
    """A way to spend less of the recommended run on padding."""

    name: Literal["packing", "group_by_length"]
    batch_size: int
    run_seconds: float
    cost: float | None


@dataclass(frozen=True, kw_only=True)
class Overview:
    schema: int = 1
    models: tuple[Estimate, ...]  # for each family and method, the largest that fits
    families: tuple[str, ...]  # of each of them


@dataclass(frozen=True, kw_only=True)
class Comparison:
    schema: int = 1
    model: str
    cards: tuple[Estimate, ...]  # each on the fewest GPUs that fit, or else on the most that were tried
    chosen: tuple[Mapping[str, Any], ...] = ()  # for each card, the options that were added to the user's
    changes: tuple[tuple[str, ...], ...] = ()  # for each card, those of them that a plan would not make, in words
    cheapest: int | None = None  # its place in `cards`
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Plan(_Result):
    schema: int = 1
    model: str
    capacity_bytes: int
    configs: tuple[Estimate, ...]
    # For the rank and targets of `frontier_run`, the nearest in the grid to the usual recipe.
    frontier: tuple[LargestBatch, ...]
    frontier_run: Run
    nearest_miss: Estimate | None  # only when nothing fits
    warnings: tuple[str, ...]
    sort: str
    # The rest belong to a recommended plan. For each of `configs`, the highest rank that would also fit.
    highest_ranks: tuple[int | None, ...] = ()
    most_generations: tuple[int | None, ...] = ()  # the same for GRPO's completions of each prompt
    longest: tuple[LongestLength, ...] = ()
    # The options that were added to the user's, for the first row or the nearest miss.
    chosen: Mapping[str, Any] = field(default_factory=dict)
    changes: tuple[str, ...] = ()  # those of them that save memory and leave the result the same, in words
    speedups: tuple[Speedup, ...] = ()
    made_from: InitVar[Grid | None] = None

    @property
    def grid(self) -> Grid:
        return cast(Grid, vars(self)["made_from"])
