"""Ops that work element by element, or along the last dimension."""

from collections.abc import Sequence

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core.ops.basics import (
    Edges,
    Gradients,
    autocast_to_fp32,
    cast,
    new_gradients,
    promote,
    same_gradient,
)
from vramfit.peak_model.core.tape import Backward, Edge, Tensor


def _with_temporaries(count: int) -> Backward:
    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        with keep_alive(
            [gradient.tape.hold("backward temporary", gradient.shape, gradient.dtype) for _ in range(count)]
        ):
            return new_gradients(edges, gradient)

    return backward


_POWER_BACKWARD = _with_temporaries(2)  # grad * (n * x ** (n - 1))


def add(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x + y, where y broadcasts to x."""
    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], same_gradient, layout=x.layout)


def add_in_place(x: Tensor, y: Tensor) -> Tensor:
    """x += y."""
    output = x.alias()
    output.node, output.is_view = x.tape.record([x, y], same_gradient), x.is_view
    return output


def subtract(label: str, x: Tensor, y: Tensor) -> Tensor:
    """x - y, where y broadcasts to x."""

    def backward(edges: Edges, gradient: Tensor) -> Gradients:
        return [gradient, *new_gradients(edges[1:], gradient)]

    return x.tape.apply(label, x.shape, promote(x.dtype, y.dtype), [x, y], backward, layout=x.layout)


def add_constant(label: str, x: Tensor) -> Tensor:
    return x.tape.apply(label, x.shape, x.dtype, [x], same_gradient, layout=x.layout)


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
        with keep_alive(gradient.tape.hold("clamp mask", gradient.shape, "bool")):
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


def mean_of_squares(label: str, x: Tensor) -> Tensor:
    """x.pow(2).mean(-1). Where mean_backward divides before it expands, pow reads one number for each row."""
    squares = power(f"{label} squares", x)
    if not x.tape.behaviours.mean_gradient_is_a_view:
        return reduce_last(f"{label} variance", squares)

    def backward(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
        by_row = gradient.tape.new(f"{label} squares gradient", gradient.shape, gradient.dtype)
        return [by_row.alias(shape, layout)]

    shape, layout = x.shape, x.layout
    return x.tape.apply(f"{label} variance", (*shape[:-1], 1), squares.dtype, [squares], backward, layout=layout)


def soft_cap(label: str, x: Tensor) -> Tensor:
    """tanh(x / cap) * cap, for a caller that holds x throughout."""
    return scale(label, saving_output(label, scale(label, x)))


def softmax(label: str, x: Tensor, dtype: str) -> Tensor:
    """softmax(x, dtype=dtype). Only fp16 has a kernel that upcasts as it reads; bf16 is copied first."""
    source = x if (x.dtype, dtype) == ("fp16", "fp32") else cast(x, dtype)
    output = x.tape.new(label, x.shape, dtype)
    output.node = x.tape.record([source], softmax_gradient, [output])
    return output


def softmax_gradient(edges: Sequence[Edge], gradient: Tensor) -> Gradients:
    with keep_alive(gradient.tape.hold("softmax backward product", gradient.shape, gradient.dtype)):
        return [gradient.tape.gradient(edges[0])]


def dropout(x: Tensor, probability: float | None) -> Tensor:
    tape = x.tape
    if not probability or not tape.training:
        return x
    mask = tape.hold("dropout mask", x.shape, "bool", "activations")
    output = tape.new(x.label + " after dropout", x.shape, x.dtype, layout=x.layout)
    output.node = tape.record([x], new_gradients, [mask])
    return output
