"""Recovers symbolic shapes from two traces, so that a sweep can price points that were never traced.

Batch, length and rank each change by a different ratio between the two, so the ratio of a dimension's two
values says what it is made of.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import log, prod

from vramfit.memory.timeline import Dim, Kind, Point, Timeline, concrete
from vramfit.run.job import Job
from vramfit.trace.document import max_length
from vramfit.units import round_up

Law = Callable[[Point], int]
Probe = tuple[Point, Timeline]

_TILE_TOKENS = 4096  # TRL's fused head
_SCAN_CHUNK = 256  # state-space layers pad to whole chunks

_LAWS: tuple[Law, ...] = (
    lambda p: 1,
    lambda p: p.batch,
    lambda p: p.length,
    lambda p: p.rank,
    lambda p: p.batch * p.length,
    lambda p: p.length - 1,
    lambda p: p.length + 1,
    lambda p: p.batch * (p.length - 1),
    lambda p: min(p.batch * (p.length - 1), _TILE_TOKENS),
    lambda p: p.length**2,
    lambda p: p.batch * p.length**2,
    lambda p: p.batch * p.length * p.rank,
    lambda p: round_up(p.length, _SCAN_CHUNK),
    lambda p: p.batch * round_up(p.length, _SCAN_CHUNK),
)


def probes_for(job: Job) -> tuple[Point, Point]:
    """Lengths that no kernel pads and no usual window separates, with enough tokens to be past small-batch paths."""
    limit, unit = max_length(job), 128
    while limit and unit > 1 and limit < 7 * unit:
        unit //= 2
    return Point(5, 5 * unit, job.point.rank), Point(11, 7 * unit, 7 * job.point.rank)


def _most_alive(timeline: Timeline) -> Counter[int]:
    alive: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for section in timeline.loading + timeline.first_step:
        for kind, position in section.events:
            alive[kind] += 1 if position is None else -1
            most[kind] = max(most[kind], alive[kind])
    return most


def generalize(base: Probe, other: Probe) -> Timeline:
    """`base`'s events, with shapes that follow the point."""
    (here, timeline), (there, other_timeline) = base, other
    growths = {law: log(law(there) / law(here)) for law in _LAWS if law(here)}

    @cache
    def fit(first: int, second: int) -> tuple[float, Law]:
        """The law that best takes one value to the other, and how far off it is."""
        growth = log(second / first)
        return min(((round(abs(each - growth), 9), law) for law, each in growths.items()), key=lambda fit: fit[0])

    @cache
    def scaled(size: int, *laws: Law) -> int | Dim:
        if all(law is _LAWS[0] for law in laws):
            return size
        unit = prod(law(here) for law in laws)
        return Dim(lambda point: -(-size * prod(law(point) for law in laws) // unit))

    def pairs(kind: Kind, twin: Kind) -> list[tuple[int, int]]:
        return list(zip(concrete(kind.shape, here), concrete(twin.shape, there), strict=True))

    namesakes: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, kind in enumerate(other_timeline.kinds):
        namesakes[kind.label, len(kind.shape)].append(index)
    counts, other_counts = _most_alive(timeline), _most_alive(other_timeline)

    def symbolic(index: int, kind: Kind) -> Kind:
        def distance(candidate: int) -> tuple[float, bool, int]:
            twin = other_timeline.kinds[candidate]
            return sum(fit(*pair)[0] for pair in pairs(kind, twin)), twin.dtype != kind.dtype, abs(candidate - index)

        match = min(namesakes[kind.label, len(kind.shape)], key=distance, default=None)
        if match is None:
            return kind
        sizes = pairs(kind, other_timeline.kinds[match])
        laws = [fit(*pair)[1] for pair in sizes]
        if kind.category == "activations" and other_counts[match] > counts[index]:
            # A loop over the sequence keeps more tensors, not larger ones. Larger ones stand in for them.
            more = fit(counts[index], other_counts[match])[1]
            return kind._replace(shape=(scaled(prod(size for size, _ in sizes), *laws, more),))
        return kind._replace(shape=tuple(scaled(size, law) for (size, _), law in zip(sizes, laws, strict=True)))

    first, second = timeline.trainable_parameters.at(here), other_timeline.trainable_parameters.at(there)
    per_rank = (second - first) // (there.rank - here.rank) if here.rank else 0
    return replace(
        timeline,
        kinds=[symbolic(index, kind) for index, kind in enumerate(timeline.kinds)],
        trainable_parameters=Dim(lambda point: first + per_rank * (point.rank - here.rank)),
    )
