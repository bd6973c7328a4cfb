"""PyTorch's ops on CUDA: what each allocates, what it saves, and what its backward allocates.

The backward of each follows tools/autograd/derivatives.yaml.
"""

from collections.abc import Sequence

from vramfit.memory.timeline import BATCH, Dim, Point, Shape
from vramfit.peak_model.dims import embedding_segments, over_tokens
from vramfit.peak_model.tape import CONTIGUOUS, TRANSPOSED, Backward, Edge, Leaf, Tensor

Edges = Sequence[Edge | None]
Gradients = list[Tensor | None]


def _several_sequences(point: Point) -> bool:
    return point.batch > 1


def has_several_sequences(x: Tensor) -> bool:
    batch = x.shape[0]
    return bool(x.tape.when(_several_sequences)) if batch is BATCH else batch != 1


def promote(first: str, second: str) -> str:
    return first if first == second else "fp32"


def new_gradients(edges: Edges, gradient: Tensor) -> Gradients:
    """The backward of most pointwise ops: one new tensor for each input, like the incoming gradient."""
    tape = gradient.tape
    return [edge and tape.gradient(edge, gradient.dtype, gradient.shape, gradient.layout) for edge in edges]


def _same_gradient(edges: Edges, gradient: Tensor) -> Gradients:
    return [gradient] * len(edges)


def view_gradient(edges: Edges, gradient: Tensor) -> Gradients:
    return [edge and gradient.alias(edge.shape) for edge in edges]


def _with_temporaries(count: int) -> Backward:
    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        _held = [gradient.tape.hold("backward temporary", gradient.shape, gradient.dtype) for _ in range(count)]
        return new_gradients(edges, gradient)

    return backward


_POWER_BACKWARD = _with_temporaries(2)  # grad * (n * x ** (n - 1))


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    return x.tape.apply(x.label, x.shape, dtype, [x], _cast_gradient, layout=x.layout)


def as_if_cast(x: Tensor, dtype: str) -> Tensor:
    """An input of a Python function. Its incoming gradient dies before the engine casts what it returns."""
    if x.dtype == dtype:
        return x
    proxy = x.alias()
    proxy.dtype, proxy.node = dtype, x.tape.record([x], _cast_gradient)
    return proxy


def _cast_gradient(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
    return [gradient.tape.gradient(edges[0], layout=gradient.layout)]


def autocast(x: Tensor) -> Tensor:
    """An input of an op that autocast runs in 16 bits. Copies of fp32 leaves, such as trainable weights, are cached."""
    tape = x.tape
    if tape.autocast is None or x.dtype == tape.autocast:
        return x
    if not (isinstance(x.node, Leaf) and x.dtype == "fp32"):
        return cast(x, tape.autocast)
    if x.node not in tape.cast_cache:
        tape.cast_cache[x.node] = cast(x, tape.autocast)
    return tape.cast_cache[x.node]


def autocast_to_fp32(x: Tensor) -> Tensor:
    """An input of an op on autocast's fp32 list."""
    return cast(x, "fp32") if x.tape.autocast else x


def clone(x: Tensor, label: str | None = None) -> Tensor:
    return x.tape.apply(label or x.label, x.shape, x.dtype, [x], _same_gradient)


def contiguous(x: Tensor) -> Tensor:
    return x if x.dense and x.layout == CONTIGUOUS else clone(x)


def batch_first(x: Tensor) -> Tensor:
    """x.permute(1, 0, 2).contiguous(), for a model that keeps positions first."""
    return clone(x) if has_several_sequences(x) else x


def add(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x + y, where y broadcasts to x."""
    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], _same_gradient, layout=x.layout)


def add_in_place(x: Tensor, y: Tensor) -> Tensor:
    """x += y."""
    output = x.alias()
    output.node, output.is_view = x.tape.record([x, y], _same_gradient), x.is_view
    return output


def subtract(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x - y, where y broadcasts to x."""

    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        return [gradient, *new_gradients(edges[1:], gradient)]

    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], backward, layout=x.layout)


def add_constant(label: str, x: Tensor) -> Tensor:
    return x.tape.apply(label, x.shape, x.dtype, [x], _same_gradient, layout=x.layout)


def multiply(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x * y, where y broadcasts to x. Each is saved only for the other's gradient."""
    saves = [x if y.node else None, y if x.node else None]
    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], new_gradients, saves, x.layout)


def weigh(label: str, weight: Tensor, x: Tensor) -> Tensor:
    """weight * x, where weight broadcasts to x. The engine sums the first operand's gradient before it casts x's."""
    saves = [x if weight.node else None, weight if x.node else None]
    return x.tape.apply(label, x.shape, promote(x.dtype, weight.dtype), [weight, x], new_gradients, saves, x.layout)


def divide(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x / y, where y broadcasts to x. The gradient of y is -grad * ((x / y) / y)."""

    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        of_y = _with_temporaries(3)(edges[1:], gradient) if edges[1] else [None]
        return [*new_gradients(edges[:1], gradient), *of_y]

    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], backward, [x if y.node else None, y])


def clamp(label: str, x: Tensor) -> Tensor:
    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        _within = gradient.tape.hold("clamp mask", gradient.shape, "bool")
        return new_gradients(edges, gradient)

    return x.tape.apply(label, x.shape, x.dtype, [x], backward, [x])


def scale(label: str, x: Tensor) -> Tensor:
    """x times or over a number, or -x."""
    return x.tape.apply(label, x.shape, x.dtype, [x], new_gradients, layout=x.layout)


def power(label: str, x: Tensor) -> Tensor:
    wide = autocast_to_fp32(x)
    return x.tape.apply(label, x.shape, wide.dtype, [wide], _POWER_BACKWARD, [wide], x.layout)


def saving_input(label: str, x: Tensor) -> Tensor:
    """silu, gelu: the derivative is computed from the input."""
    return x.tape.apply(label, x.shape, x.dtype, [x], new_gradients, [x], x.layout)


def saving_output(label: str, x: Tensor, backward: Backward = new_gradients) -> Tensor:
    """tanh, relu, exp, rsqrt, log_softmax: the derivative is computed from the output."""
    output = x.tape.new(label, x.shape, x.dtype, layout=x.layout)
    output.node = x.tape.record([x], backward, [output])
    return output


def reduce_last(label: str, x: Tensor) -> Tensor:
    """The mean over the last dimension. Its backward spreads the gradient into a full tensor."""
    layout = x.layout

    def backward(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
        return [gradient.tape.gradient(edges[0], layout=layout)]

    return x.tape.apply(label, (*x.shape[:-1], 1), x.dtype, [x], backward, layout=layout)


def soft_cap(label: str, x: Tensor) -> Tensor:
    """tanh(x / cap) * cap, for a caller that holds x throughout."""
    return scale(label, saving_output(label, scale(label, x)))


def softmax(label: str, x: Tensor, dtype: str) -> Tensor:
    """softmax(x, dtype=dtype). Only fp16 has a kernel that widens as it reads; bf16 is copied first."""
    source = x if (x.dtype, dtype) == ("fp16", "fp32") else cast(x, dtype)
    output = x.tape.new(label, x.shape, dtype)
    output.node = x.tape.record([source], softmax_gradient, [output])
    return output


def softmax_gradient(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
    _product = gradient.tape.hold("softmax backward product", gradient.shape, gradient.dtype)
    return [gradient.tape.gradient(edges[0])]


def dropout(x: Tensor, probability: float | None) -> Tensor:
    tape = x.tape
    if not probability or not tape.training:
        return x
    mask = tape.hold("dropout mask", x.shape, "bool", "activations")
    output = tape.new(x.label + " after dropout", x.shape, x.dtype, layout=x.layout)
    output.node = tape.record([x], new_gradients, [mask])
    return output


def view(x: Tensor, shape: Shape, layout: int | None = None) -> Tensor:
    output = x.alias(shape, layout)
    output.node = x.tape.record([x], view_gradient)
    return output


def transposed(x: Tensor) -> Tensor:
    return view(x, x.shape[::-1])


def expand(x: Tensor, shape: Shape) -> Tensor:
    output = x.alias(shape)
    output.dense = False
    output.node = x.tape.record([x], _same_gradient)  # which the engine sums
    return output


def narrow(x: Tensor, shape: Shape) -> Tensor:
    """A slice. Its backward fills a tensor of the whole shape with zeros."""
    output = x.alias(shape)
    output.dense = False
    output.node = x.tape.record([x], _whole_gradient)
    return output


def _whole_gradient(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
    return [gradient.tape.gradient(edges[0], gradient.dtype)]


def split(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """split or chunk along the last dimension. The backward is one cat."""
    tape = x.tape

    def backward(edges: Sequence[Edge], *gradients: Tensor | None) -> Gradients:
        return [tape.gradient(edges[0])]

    node = tape.record([x], backward)
    if node:
        node.gradients = [None] * len(widths)
    parts = [x.alias((*x.shape[:-1], width)) for width in widths]
    for slot, part in enumerate(parts):
        part.node, part.slot, part.dense = node, slot, False
    return parts


def concatenate(label: str, parts: Sequence[Tensor], shape: Shape) -> Tensor:
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "fp32"
    return parts[0].tape.apply(label, shape, dtype, parts, _sliced_gradients)


def _sliced_gradients(edges: Edges, gradient: Tensor) -> Gradients:
    slices = view_gradient(edges, gradient)
    for each in filter(None, slices):
        each.dense = each.shape == gradient.shape
    return slices


def linear(label: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. The input is saved only for the weight's gradient, and the weight only for the input's."""
    offset, matrix, rows = bias and autocast(bias), autocast(weight), autocast(x)  # C++ casts the last first
    saves = [rows if matrix.node else None, matrix if rows.node else None]
    inputs = [rows, matrix, offset]
    return x.tape.apply(label, (*x.shape[:-1], weight.shape[0]), rows.dtype, inputs, _matmul_gradients, saves)


def _matmul_gradients(edges: Edges, gradient: Tensor) -> Gradients:
    """Each product reaches its input through a view or a transpose, so it is never added to in place."""
    return [edge and gradient.tape.gradient(edge, gradient.dtype).alias() for edge in edges]


def embedding(label: str, ids: Tensor, table: Tensor, *, transposed: bool = False) -> Tensor:
    """F.embedding, on `table.T` if `transposed`."""
    rows, width = reversed(table.shape) if transposed else table.shape
    assert isinstance(rows, int)
    tokens = ids.shape

    def backward(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
        tape = gradient.tape
        _contiguous = contiguous(gradient)
        _order = tape.hold("sorted tokens", (2, *tokens), "int64", present=over_tokens(tokens, 3072))
        dense = tape.gradient(edges[0], layout=TRANSPOSED if transposed else CONTIGUOUS)
        # Above 3072 tokens, embedding_dense_backward_cuda sorts them and sums each run in fp32.
        sums: tuple[int | Dim, ...] = (embedding_segments(tokens, rows), width)
        tape.hold("embedding backward partial sums", sums, "fp32", present=over_tokens(tokens, 3072))
        return [dense]

    return ids.tape.apply(label, (*tokens, width), table.dtype, [table], backward, [ids])
