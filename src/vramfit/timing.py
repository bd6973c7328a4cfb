"""How long a step takes: its recorded work, at the card's rates. figures.json has the share of each that is reached."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

from vramfit.gpus.cards import Card
from vramfit.gpus.figures import figure
from vramfit.memory.peaks import pricer_of
from vramfit.memory.timeline import Point, Timeline, concrete
from vramfit.run.job import Job

_FAST_TFLOPS = 400  # cards that are rated above this run into their power limit well before they reach it
_OUTSIDE_A_PASS = ("optimizer_step", "evaluation")


class Timing(NamedTuple):
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    run_seconds: float | None = None
    cost: float | None = None


@lru_cache(maxsize=128)
def _made(timeline: Timeline) -> tuple[Counter[int], Counter[int]]:
    """How many tensors of each kind the step makes, in its passes and in its update."""
    passes, update = Counter[int](), Counter[int]()
    for section, repeats in Counter(timeline.step).items():
        made = Counter(kind for kind, position in section.events if position is None)
        if section.window != "evaluation":
            (update if section.window in _OUTSIDE_A_PASS else passes).update({k: n * repeats for k, n in made.items()})
    return passes, update


def work_of(job: Job, timeline: Timeline, point: Point) -> dict[str, float]:
    """One GPU's part of one optimizer update, by resource.

    Each tensor that an op makes is written and read once. The read is free if the L2 cache holds two of its size, as
    the next op's input and output.
    """
    steps = job.run.grad_accum
    total: dict[str, float] = Counter()  # type: ignore[assignment]
    for (phase, resource, amount), times in timeline.work.items():
        total[resource] += prod(concrete(amount, point)) * times * (steps if phase == "pass" else 1)
    sizes = pricer_of(timeline).sizes(point)
    cached = card.l2_bytes // 2 if (card := job.capacity.known_card) else 0
    moved = [max(0, size) * (1 if size <= cached else 2) for size in sizes]
    # A timeline has two passes where there is accumulation.
    for made, times in zip(_made(timeline), (steps / min(steps, 2), 1), strict=True):
        total["memory"] += times * sum(moved[kind] * count for kind, count in made.items())
        total["launches"] += times * sum(made.values())
    return total


def seconds_at_peak(job: Job, card: Card, work: Mapping[str, float]) -> dict[str, float]:
    """At the data sheet's rates."""
    between_nodes = job.run.gpus > job.run.gpus_per_node
    link = min(card.link_gbps, figure("network_gbps")) if between_nodes else card.link_gbps
    matmuls = work["matmul"] / card.half_tflops + work["fp32"] / card.fp32_tflops
    return {
        "fast matmul" if card.half_tflops > _FAST_TFLOPS else "matmul": matmuls / 1e12,
        "scatter": work["scatter"] / card.memory_gbps / 1e9,
        "attention": work["attention"] / card.half_tflops / 1e12,
        "memory": work["memory"] / card.memory_gbps / 1e9,
        "link": work["link"] / link / 1e9,
    }


class Demand(NamedTuple):
    """What a step asks of the card and of the host."""

    at_peak: Mapping[str, float]  # seconds, by resource
    launching_seconds: float
    offloading_seconds: float

    def seconds(self, reached: Mapping[str, float]) -> float:
        """The host launches kernels while the card runs earlier ones, so the slower of the two sets the pace."""
        on_card = sum(seconds / reached[name] for name, seconds in self.at_peak.items())
        return max(on_card, self.launching_seconds) + self.offloading_seconds


def demand_of(job: Job, card: Card, work: Mapping[str, float]) -> Demand:
    offloading = work["host"] / figure("host_to_gpu")["per_gpu"] + work["cpu"] / figure("cpu_update")["base"]
    return Demand(seconds_at_peak(job, card, work), work["launches"] * figure("launch_seconds"), offloading / 1e9)


def _usual_batch(job: Job) -> tuple[Point, float]:
    """A batch of the usual size, and the real tokens in one of its rows."""
    run, data, worst = job.run, job.data, job.point
    if data is None or run.packing or job.preparation.fills_rows:
        return worst, min(worst.length, run.sequence_len)
    mean = data.tokens(run.sequence_len) / data.samples
    length = ceil(mean) if run.padding_free else data.usual_padded_length(worst.batch, run.sequence_len)
    return worst._replace(length=min(length, worst.length)), mean


def timing_of(job: Job, timeline: Timeline) -> Timing:
    run, card = job.run, job.capacity.timed_card
    if card is None or not timeline.work:
        return Timing()
    point, row_tokens = _usual_batch(job)
    seconds = demand_of(job, card, work_of(job, timeline, point)).seconds(figure("efficiencies"))
    rate = point.batch * run.grad_accum * run.replicas * row_tokens / seconds
    data = job.data if run.packing or not job.preparation.fills_rows else None  # else the share of padding is unknown
    whole = data.tokens(run.sequence_len) * run.epochs / rate if data else None
    return Timing(seconds, rate, whole, whole * run.gpus * run.price / 3600 if whole and run.price else None)
