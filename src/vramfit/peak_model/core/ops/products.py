"""Multiplying by a weight, and looking rows up in one."""

from collections.abc import Sequence

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.peak_model.core.dims import embedding_segments, over_tokens
from vramfit.peak_model.core.ops.basics import Edges, Gradients, autocast, clone
from vramfit.peak_model.core.ops.views import contiguous
from vramfit.peak_model.core.tape import CONTIGUOUS, TRANSPOSED, Edge, Tensor
from vramfit.units import ITEM_BYTES

_SORTS_ABOVE = 3072  # tokens, in embedding_dense_backward_cuda


def linear(label: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. The input is saved only for the weight's gradient, and the weight only for the input's."""
    offset, matrix, rows = bias and autocast(bias), autocast(weight), autocast(x)  # C++ casts the last first
    saves = [rows if matrix.node else None, matrix if rows.node else None]
    if x.tape.run.strategy == "zero3":  # LinearFunctionForZeroStage3 takes its place, and saves a frozen one's too
        saves.append(x)
    dtype, sizes = rows.dtype, (*x.shape[:-1], *weight.shape)

    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        """Each product reaches its input through a view or a transpose, so it is never added to in place."""
        gradient.tape.multiplies(dtype, *sizes, times=bool(edges[0]) + bool(edges[1]))
        return [edge and gradient.tape.gradient(edge, gradient.dtype).alias() for edge in edges]

    output = x.tape.apply(label, (*x.shape[:-1], weight.shape[0]), dtype, [rows, matrix, offset], backward, saves)
    x.tape.multiplies(dtype, *sizes)
    x.tape.recorder.work("memory", ITEM_BYTES[dtype], *weight.shape)
    return output


def embedding(label: str, ids: Tensor, table: Tensor, *, transposed: bool = False) -> Tensor:
    """F.embedding, on `table.T` if `transposed`."""
    rows, width = reversed(table.shape) if transposed else table.shape
    assert isinstance(rows, int)
    tokens = ids.shape

    def backward(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
        tape = gradient.tape
        with keep_alive(
            contiguous(gradient),
            tape.hold("sorted tokens", (2, *tokens), "int64", present=over_tokens(tokens, _SORTS_ABOVE)),
        ):
            dense = tape.gradient(edges[0], layout=TRANSPOSED if transposed else CONTIGUOUS)
            # It sums each run of equal tokens in fp32.
            sums: tuple[int | Dim, ...] = (embedding_segments(tokens, rows), width)
            tape.hold("embedding backward partial sums", sums, "fp32", present=over_tokens(tokens, _SORTS_ABOVE))
            return [dense]

    return ids.tape.apply(label, (*tokens, width), table.dtype, [table], backward, [ids])


def matrix_product(label: str, x: Tensor, y: Tensor, shape: Shape, *, reordered: Sequence[int] = ()) -> Tensor:
    """bmm, over the last dimension of x. einsum first copies the operands, 0 or 1, that it must reorder."""
    right, left = autocast(y), autocast(x)
    left, right = (clone(each) if index in reordered else each for index, each in enumerate((left, right)))
    tape, sizes = x.tape, (*shape, x.shape[-1])

    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        tape.multiplies(gradient.dtype, *sizes, times=sum(map(bool, edges)))
        return [edge and tape.gradient(edge).alias() for edge in edges]

    saves = [left if right.node else None, right if left.node else None]
    tape.multiplies(left.dtype, *sizes)
    return tape.apply(label, shape, left.dtype, [left, right], backward, saves)
