"""torch_chunk_gated_delta_rule: the scan in plain PyTorch. Tensors are batch × heads × tokens × size."""

from functools import cache
from typing import NamedTuple

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.models.parts import Recurrent
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import blocks_of, count_at, rounded_up
from vramfit.peak_model.core.tape import Condition, Tensor

_DECAY, _SYSTEM, _STATE = "decay between tokens", "delta rule's system", "recurrent state"
_TURNS = 2  # of the loop over chunks, which are run op by op. The second adds to the first one's gradients.


class _Terms(NamedTuple):
    """What the loop takes one chunk of in each turn."""

    values: Tensor
    corrections: Tensor
    queries: Tensor
    scores: Tensor
    keys: Tensor
    decay: Tensor


def repeat_keys(x: Tensor, sizes: Recurrent) -> Tensor:
    shape = (x.shape[0], sizes.value_heads, *x.shape[2:])
    return x if x.shape == shape else selection.copied(f"{x.label}, repeated", x, shape)


def _unit_length(label: str, x: Tensor) -> Tensor:
    sums = ops.reduce_last("sum of squares", ops.multiply("squares", x, x))
    return ops.multiply(label, x, ops.saving_output("inverse length", ops.autocast_to_fp32(sums)))


def _upcast(x: Tensor) -> Tensor:
    return ops.clone(x) if x.dtype == "fp32" else ops.cast(x, "fp32")


def delta_rule(sizes: Recurrent, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
    tape, (batch, heads, length, _) = q.tape, v.shape
    rows, by_rows = (batch, heads, rounded_up(length, sizes.chunk)), tape.history.inverts_row_by_row
    inputs = [repeat_keys(q, sizes), repeat_keys(k, sizes), v, beta, decay]
    if by_rows:
        inputs[:2] = _unit_length("query", inputs[0]), _unit_length("key", inputs[1])
    inputs = [_upcast(each) if by_rows else ops.cast(each, "fp32") for each in inputs]
    if not by_rows:
        inputs[:2] = _unit_length("query", inputs[0]), _unit_length("key", inputs[1])
    inputs[0] = ops.scale("query", inputs[0])
    query, key, value, rate, sums = (selection.copied(each.label, each, (*rows, each.shape[-1])) for each in inputs)
    del inputs
    values, keys = ops.multiply("weighted values", value, rate), ops.multiply("weighted keys", key, rate)
    square = (*rows, sizes.chunk)
    between = ops.saving_output(_DECAY, ops.scale(_DECAY, selection.copied(_DECAY, sums, square)))
    between = ops.scale(_DECAY, between) if by_rows else between

    def by_keys(label: str, x: Tensor, key: Tensor) -> Tensor:
        """`to` leaves an fp32 input token-major, and so does padding by nothing. matmul then copies both sides."""
        copies = v.dtype == "fp32" and not tape.autocast and not tape.when(_is_ragged(length, sizes.chunk))
        left, right = (ops.clone(each) if copies else each for each in (x, key))
        return ops.multiply(label, ops.matrix_product(label, left, right, square), between)

    system, scores = by_keys(_SYSTEM, keys, key), by_keys("scores within chunks", query, key)
    decayed = ops.multiply("decayed keys", keys, ops.saving_output("decay", sums))
    if by_rows:
        system = _inverted(system, sizes.chunk)
        solved = [ops.matrix_product(f"{each.label}, solved", system, each, each.shape) for each in (values, decayed)]
    else:
        solved = [_solve(system, each) for each in (values, decayed)]
    output = tape.new("delta rule output", values.shape, solved[0].dtype)
    query = ops.multiply("decayed query", query, ops.saving_output("decay", sums))
    key = ops.multiply("decayed key", key, ops.saving_output("decay", sums))
    with keep_alive(value, keys, values):
        output = _scan(sizes, _Terms(solved[0], solved[1], query, scores, key, sums), output)
        output = ops.narrow(output, v.shape) if tape.when(_is_ragged(length, sizes.chunk)) else output
        return selection.copied("delta rule output", output, v.shape, v.dtype)


def _solve(system: Tensor, x: Tensor) -> Tensor:
    """linalg.solve_triangular. The system's gradient is a product, negated and then cut to its triangle."""

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        of_x = gradient.tape.new(f"{label} gradient", gradient.shape, gradient.dtype, "temporaries")
        with keep_alive(edges[0] and gradient.tape.gradient(edges[0])):
            return [edges[0] and gradient.tape.gradient(edges[0]), of_x]

    label = x.label
    output = x.tape.new(f"{label}, solved", x.shape, x.dtype)
    output.node = x.tape.record([system, x], backward, [system, output])
    return output


def _inverted(system: Tensor, chunk: int) -> Tensor:
    """Earlier releases substitute row by row, and each turn saves a copy of all the rows before it."""
    tape, (batch, heads, length, _) = system.tape, system.shape
    copies = (batch, heads, blocks_of((length,), chunk), sum(row * row + row for row in range(chunk)))
    saved = system.wants_gradient and tape.hold(f"{_SYSTEM}, row by row", copies, "fp32", "activations")
    return tape.apply(_SYSTEM, system.shape, system.dtype, [system], ops.new_gradients, [saved or None])


@cache
def _is_ragged(length: int | Dim, chunk: int) -> Condition:
    return lambda point: count_at((length,), point) % chunk > 0


@cache
def _turns(chunks: int | Dim) -> Condition:
    return lambda point: min(count_at((chunks,), point), _TURNS + 1)


@cache
def _earlier(chunks: int | Dim) -> Dim:
    return Dim(lambda point: max(0, count_at((chunks,), point) - _TURNS))


def _scan(sizes: Recurrent, terms: _Terms, output: Tensor) -> Tensor:
    tape, (batch, heads, length, _) = output.tape, output.shape
    chunks, one = blocks_of((length,), sizes.chunk), (batch, heads, sizes.chunk, sizes.value_size)
    state, turns = (
        tape.new(_STATE, (batch, heads, sizes.key_size, sizes.value_size), output.dtype),
        tape.when(_turns(chunks)),
    )
    if turns > _TURNS:
        state = _earlier_chunks(sizes, terms, state, _earlier(chunks))

    def of(term: Tensor) -> Tensor:
        return ops.narrow(term, (batch, heads, sizes.chunk, term.shape[-1]))

    for _ in range(min(turns, _TURNS)):
        new = ops.subtract(
            "new values", of(terms.values), ops.matrix_product("predicted values", of(terms.corrections), state, one)
        )
        read = ops.matrix_product("chunk output", of(terms.queries), state, one)
        output = _written(
            output, ops.add("chunk output", read, ops.matrix_product("chunk output", of(terms.scores), new, one))
        )
        state = ops.add(
            _STATE,
            ops.multiply(_STATE, state, of(terms.decay)),
            ops.matrix_product(_STATE, of(terms.keys), new, state.shape),
        )
    return output


def _written(whole: Tensor, part: Tensor) -> Tensor:
    """whole[:, :, i] = part. CopySlices makes a new gradient of the whole."""
    output, shape = whole.alias(), whole.shape

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        copy = gradient.tape.new("delta rule output gradient", shape, gradient.dtype, "temporaries")
        return [copy, *selection.zeros_for(edges[1:], gradient)]

    output.node = whole.tape.record([whole, part], backward)
    return output


def _earlier_chunks(sizes: Recurrent, terms: _Terms, state: Tensor, chunks: Dim) -> Tensor:
    """All the turns but the last two, as one op that saves what they do. Autocast copies both sides of each product."""
    tape, (batch, heads, *_) = state.tape, state.shape
    of_state: Shape = (sizes.key_size, sizes.value_size)
    of_values: Shape = (sizes.chunk, sizes.value_size)
    saved = [(_STATE, of_state, "fp32")]
    if narrow := tape.autocast:
        sliced = (terms.corrections, terms.queries, terms.scores, terms.keys)
        saved += [(_STATE, of_state, narrow)] * 2 + [("new values", of_values, narrow)] * (
            2 if terms.values.dtype != narrow else 1
        )
        saved += [(each.label, (sizes.chunk, each.shape[-1]), narrow) for each in sliced if each.dtype != narrow]
    else:
        saved.append(("new values", of_values, "fp32"))
    products = 3 * sizes.key_size + sizes.chunk
    tape.multiplies(narrow or "fp32", batch, heads, chunks, *of_values, products)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(narrow or "fp32", batch, heads, chunks, *of_values, products, times=2)
        return [None] * len(edges)  # the last turn has made the gradients, and these add to them in place

    graph = any(each.wants_gradient for each in terms) and (tape.pack is None or tape.recomputing)
    held = [
        tape.hold(label, (batch, heads, chunks, *shape), dtype, "activations") for label, shape, dtype in saved if graph
    ]
    return tape.apply(_STATE, state.shape, "fp32", terms, backward, [*held, terms.decay])
