"""Dimensions derived from the batch, length and rank. Each is made once, so that equal shapes compare equal."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from vramfit.memory.timeline import Dim, Point, Shape
from vramfit.units import round_up


def count_at(shape: Shape, point: Point) -> int:
    count = 1
    for dim in shape:
        count *= dim if isinstance(dim, int) else dim.at(point)
    return count


@cache
def product(*dims: int | Dim) -> Dim:
    return Dim(lambda point: count_at(dims, point))


@cache
def plus(dim: int | Dim, change: int) -> Dim:
    return Dim(lambda point: count_at((dim,), point) + change)


def evaluation_point(point: Point) -> Point:
    return point._replace(length=point.eval_length or point.length)


@cache
def in_evaluation(dim: Dim) -> Dim:
    return Dim(lambda point: dim.at(evaluation_point(point)))


@cache
def at_most(dim: Dim, limit: int) -> Dim:
    return Dim(lambda point: min(dim.at(point), limit))


@cache
def rounded_up(dim: int | Dim, multiple: int) -> Dim:
    return Dim(lambda point: round_up(count_at((dim,), point), multiple))


@cache
def blocks_of(shape: Shape, block: int) -> int | Dim:
    """How many blocks, or shards of that many ranks' elements, cover a tensor."""
    if all(isinstance(dim, int) for dim in shape):
        return -(-count_at(shape, Point(0, 0, 0)) // block)
    return Dim(lambda point: -(-count_at(shape, point) // block))


@cache
def embedding_segments(tokens: Shape, rows: int) -> Dim:
    """max_partial_segment in embedding_backward_cuda_kernel, whose threads each sum up to 10 rows."""
    return Dim(lambda point: (count := count_at(tokens, point)) // 10 + min(count, rows))


def _combined(combine: Callable[[list[int]], int], shapes: tuple[Shape, ...]) -> int | Dim:
    counts = Counter(shapes).items()

    def at(point: Point) -> int:
        return combine([count_at(shape, point) * (count if combine is sum else 1) for shape, count in counts])

    return Dim(at) if any(isinstance(dim, Dim) for shape in shapes for dim in shape) else at(Point(0, 0, 0))


@cache
def total(*shapes: Shape) -> int | Dim:
    return _combined(sum, shapes)


@cache
def largest(*shapes: Shape) -> int | Dim:
    return _combined(max, shapes)


@cache
def smallest(*shapes: Shape) -> int | Dim:
    return _combined(min, shapes)


# The rest are 1 where a tensor exists and 0 elsewhere.


@cache
def over_tokens(tokens: Shape, limit: int) -> Dim:
    return Dim(lambda point: count_at(tokens, point) > limit)


@cache
def not_multiple(dim: int | Dim, multiple: int) -> Dim:
    return Dim(lambda point: count_at((dim,), point) % multiple != 0)


@cache
def sized(shape: Shape, least: int, below: float) -> Dim:
    return Dim(lambda point: least <= count_at(shape, point) < below)
