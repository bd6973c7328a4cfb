"""Mixtures of experts.

transformers 5 sorts the tokens by expert and multiplies them all at once, so there the routing changes no size.
transformers 4 loops over the experts. Each is given an even share, and what the busiest could add is a bound.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import ROUTING, Dim, Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import blocks_of, count_at, over_tokens
from vramfit.peak_model.core.tape import Edge, Tensor
from vramfit.peak_model.formats.record import Quantized
from vramfit.peak_model.kernels.four_bit_experts import four_bit_experts
from vramfit.peak_model.kernels.liger_experts import fused_experts
from vramfit.peak_model.layers.mlp import activate, mlp_inner
from vramfit.peak_model.layers.network import PRODUCT, Group, Weights, begin_last_projection
from vramfit.peak_model.layers.parameters import parameter_of, parametrized
from vramfit.peak_model.layers.projections import project
from vramfit.peak_model.layers.routers import WEIGHTS, route
from vramfit.run.kernels import has_grouped_matmul
from vramfit.run.routing import busiest_expert, has_four_bit_experts
from vramfit.units import ITEM_BYTES

_CHUNK_BYTES = 2**28  # _weighted_sum
_WEIGHTED = "weighted experts' output"
_INPUT, _OUTPUT, _SHARED = "experts' input", "experts' output", "shared expert's output"


def sparse_mlp(spec: ModelSpec, layer: Group, x: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the router's logits."""
    rows = ops.view(x, x.shape)
    if spec.routing == "every":
        return _through_every_expert(spec, layer, rows)
    shared = _shared(spec, layer, rows) if spec.shared_expert_gate else None
    logits, weights, chosen = route(spec, layer, rows)
    with keep_alive(chosen):
        if spec.expert_input_dim:
            output = project(layer["widen"], run_experts(spec, layer, project(layer["narrow"], rows), weights))
        else:
            output = ops.view(run_experts(spec, layer, rows, weights), x.shape)
        if shared:
            begin_last_projection(layer, x)
            weight = ops.saving_output("shared expert's weight", project(layer["shared_weight"], rows))
            shared = ops.weigh(_SHARED, weight, shared)
        elif spec.shared_expert_dim:
            return ops.add("MLP output", output, _shared(spec, layer, x, last=True)), logits
        return ops.add("MLP output", output, shared) if shared else output, logits


def run_experts(spec: ModelSpec, layer: Group, x: Tensor, weights: Tensor) -> Tensor:
    if has_four_bit_experts(x.tape.job):
        return four_bit_experts(spec, layer, x, weights)
    if x.tape.kernels.experts:
        return fused_experts(spec, layer, x, weights)
    stacked = x.tape.behaviours.experts_are_fused and not spec.linear_experts
    return (_grouped if stacked else _one_by_one)(spec, layer, x, weights)


def _shared(spec: ModelSpec, layer: Group, x: Tensor, *, last: bool = False) -> Tensor:
    inner = mlp_inner(spec, layer, x, "shared_")
    if last:
        begin_last_projection(layer, x)
    return project(layer["shared_down"], inner, _SHARED)


def _through_every_expert(spec: ModelSpec, layer: Group, x: Tensor) -> tuple[Tensor, Tensor]:
    """Llama4TextMoe gives every expert a copy of every token, and zeroes those that it was not chosen for."""
    count = spec.num_experts or 1
    logits = project(layer["router"], x, "router logits")
    scores = ops.cast(ops.saving_output(WEIGHTS, ops.cast(logits, "fp32")), logits.dtype)
    copies = ops.multiply(_INPUT, selection.copied(_INPUT, x, (count, *x.shape)), scores)
    if spec.linear_experts:
        outputs = [
            project(layer[f"{expert}.down"], mlp_inner(spec, layer, ops.narrow(copies, x.shape), f"{expert}."))
            for expert in range(count)
        ]
        routed = ops.concatenate(_OUTPUT, outputs, copies.shape)
        del outputs
    else:
        down, gate_up = parametrized(layer["experts_down"]), parametrized(layer["experts_gate_up"])
        both = ops.matrix_product("gate_up_proj output", copies, gate_up(), (*copies.shape[:-1], 2 * spec.mlp_dim))
        routed = ops.matrix_product(_OUTPUT, _gate(spec, both, {}), down(), copies.shape)
        del both, down, gate_up
    output = _shared(spec, layer, x, last=True)
    total = x.tape.apply(
        "MLP output", x.shape, "fp32" if x.tape.autocast else routed.dtype, [routed], selection.zeros_for
    )
    return ops.add_in_place(output, total), logits


def _gate(spec: ModelSpec, gate_up: Tensor, bound: dict[str, Tensor]) -> Tensor:
    """`bound` holds the variables of the function that this is written in."""
    if not spec.gated_mlp:
        return activate(spec, gate_up)
    if spec.activation != "clamped_swiglu":
        gate, up = ops.split(gate_up, [spec.mlp_dim] * 2)
        return ops.multiply(PRODUCT, activate(spec, gate), up)
    label = "MLP activation"
    for name in ("gate", "up"):
        bound[name] = ops.narrow(gate_up, (*gate_up.shape[:-1], spec.mlp_dim))
    for name in ("gate", "up"):
        bound[name] = ops.clamp(f"clamped {name}", bound[name])
    bound["glu"] = ops.multiply(label, bound["gate"], ops.saving_output(label, ops.scale(label, bound["gate"])))
    return ops.multiply(PRODUCT, ops.add_constant(label, bound["up"]), bound["glu"])


def _grouped(spec: ModelSpec, layer: Group, x: Tensor, weights: Tensor) -> Tensor:
    """grouped_mm_experts_forward. peft merges an adapter into a copy of each stacked weight first."""
    tape = x.tape
    down, gate_up = _stack_of(layer["experts_down"]), _stack_of(layer["experts_gate_up"])
    if not (spec.shared_expert_dim or spec.layer_input_dim):
        begin_last_projection(layer, x)
    experts, order = (tape.new(label, weights.shape, "int64") for label in ("sorted experts", "order by expert"))
    chosen = selection.rows_of(_INPUT, x, tape.new("token of each choice", weights.shape, "int64"))
    counted = tape.hold("sorted experts, as counted", weights.shape, "int32")

    def bias_of(role: str) -> Tensor | None:
        return selection.rows_of_few("experts' bias", parameter_of(layer[role]), experts) if spec.mlp_bias else None

    weight = gate_up()
    bias = bias_of("experts_gate_up_bias")
    hidden = _grouped_linear("gate_up_proj output", chosen, weight, bias)
    hidden = _gate(spec, hidden, {})
    weight = down()
    bias = bias_of("experts_down_bias")
    hidden = _grouped_linear(_OUTPUT, hidden, weight, bias)
    if tape.behaviours.experts_are_weighed_while_sorted:
        return _weighed_and_unsorted(hidden, weights, order, x.dtype)
    hidden = tape.apply(_OUTPUT, hidden.shape, hidden.dtype, [hidden], selection.zeros_for, [order, hidden])  # _unsort
    with keep_alive(counted):
        return ops.cast(_weighted_sum(hidden, weights), x.dtype)


def _weighed_and_unsorted(rows: Tensor, weights: Tensor, order: Tensor, dtype: str) -> Tensor:
    """The whole product, and then a copy of it in the order of the tokens."""
    tape, (*tokens, _, width) = rows.tape, rows.shape
    in_order = tape.apply(weights.label, (*weights.shape, 1), weights.dtype, [weights], selection.zeros_for, [order])
    product = ops.multiply(_WEIGHTED, rows, in_order)
    product = selection.rows_of(_WEIGHTED, product, tape.new("order by token", weights.shape, "int64"))
    summed = "fp32" if tape.autocast else product.dtype
    total = selection.copied("MLP output", product, (*tokens, width), summed)  # its gradient is reshaped, so copied
    return ops.cast(total, dtype)


def _stack_of(weights: Weights) -> Callable[[], Tensor | Quantized]:
    stored = weights.quantized
    if stored is None or weights.lora_a:
        return parametrized(weights)
    return (lambda: stored) if stored.format.multiplies_stacks else partial(parameter_of, weights)


def _grouped_linear(label: str, x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> Tensor:
    """Autocast does not reach it. Where the card has no grouped product, the fallback computes both gradients."""
    if isinstance(weight, Quantized):
        return weight.format.linear(label, x, weight, bias)
    tape, rows = x.tape, ops.cast(x, weight.dtype)
    native = has_grouped_matmul(tape.job)
    sizes = (*x.shape, weight.shape[1])
    operands = [(f"{each.label} gradient", each.shape, each.dtype) for each in (rows, weight)]

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(gradient.dtype, *sizes, times=sum(map(bool, edges)))
        with keep_alive([tape.hold(*each) for each, edge in zip(operands, edges, strict=True) if not (edge or native)]):
            return selection.zeros_for(edges, gradient)

    saves = [rows if weight.node or not native else None, weight if rows.node or not native else None]
    output = tape.apply(label, (*x.shape[:-1], weight.shape[1]), weight.dtype, [rows, weight], backward, saves)
    tape.multiplies(weight.dtype, *sizes)
    tape.recorder.work("memory", ITEM_BYTES[weight.dtype], *weight.shape)
    return ops.add_in_place(output, bias) if bias else output


@cache
def _beyond(tokens: Shape, chunk: int) -> tuple[Dim, Dim]:
    """The tokens after the first chunk: those in whole chunks, and all of them."""
    return Dim(lambda point: (count_at(tokens, point) // chunk - 1) * chunk), Dim(
        lambda point: count_at(tokens, point) - chunk
    )


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """While there is a graph, it goes chunk by chunk once the product would pass 256 MiB."""
    tape, (*tokens, k, width) = rows.tape, rows.shape
    assert isinstance(k, int) and isinstance(width, int)
    label, wide = _WEIGHTED, ops.promote(rows.dtype, weights.dtype)
    chunk = max(1, _CHUNK_BYTES // (k * width * ITEM_BYTES[wide]))
    shape, summed = (*tokens, width), "fp32" if tape.autocast else wide
    if not ((rows.wants_gradient or weights.wants_gradient) and tape.when(over_tokens(tuple(tokens), chunk).at)):
        product = ops.multiply(label, rows, ops.view(weights, (*weights.shape, 1)))
        total = tape.apply("MLP output", shape, summed, [product], _expanded)
        del product
        return ops.cast(total, rows.dtype)

    whole, rest = _beyond(tuple(tokens), chunk)
    dtype = rows.dtype

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        parts = [tape.hold(f"{_OUTPUT} gradient, by chunk", (rest, k, width), dtype)]
        incoming = tape.hold("MLP output gradient of one chunk", (chunk, width), wide) if wide != dtype else None
        products = [tape.hold(f"{label} gradient of one chunk", (chunk, k, width), wide) for edge in edges if edge]
        del products[1:], incoming
        parts.append(
            products.pop() if wide == dtype else tape.hold(f"{_OUTPUT} gradient, by chunk", (chunk, k, width), dtype)
        )
        del products
        return selection.zeros_for(edges, gradient)

    sums = [tape.hold("MLP output, by chunk", (whole, width), dtype)]
    product_and_sum = (
        tape.hold(label, (chunk, k, width), wide),
        tape.hold("MLP output of one chunk", (chunk, width), summed),
    )
    del product_and_sum, sums
    with keep_alive(tape.hold("MLP output, by chunk", shape, dtype)):
        saves = [rows if weights.node else None, weights if rows.node else None]
        return tape.apply("MLP output", shape, dtype, [rows, weights], backward, saves)


def _expanded(edges: Sequence[Edge], gradient: Tensor) -> ops.Gradients:
    """A sum's gradient is a view, which the engine copies only to change its dtype."""
    return [gradient.alias(edges[0].shape)]


def _one_by_one(spec: ModelSpec, layer: Group, x: Tensor, weights: Tensor) -> Tensor:
    """MixtralSparseMoeBlock and GptOssExperts in transformers 4."""
    tape, count = x.tape, spec.num_experts
    assert count
    run_expert = (_separate_experts if spec.has_separate_experts else _stacked_experts)(spec, layer, x)
    column = (*weights.shape, 1)
    bound = [tape.hold(label, (*x.shape[:-1], n), "fp32", place=ROUTING) for label, n in busiest_expert(tape.job)]
    total = tape.new("MLP output", x.shape, x.dtype)
    with keep_alive(bound, tape.hold("choices of experts, one-hot", (*weights.shape, count), "int64", "activations")):
        for expert, share in enumerate(shares_of(weights.shape, count)):
            index = tape.new("an expert's tokens", (share, 2), "int64").alias((share,))
            # Separate experts read x[None, index], which is a view first.
            rows = selection.rows_of(_INPUT, ops.view(x, x.shape) if spec.has_separate_experts else x, index)
            output = ops.multiply(
                _OUTPUT, run_expert(expert, rows), selection.rows_of(WEIGHTS, ops.view(weights, column), index)
            )
            total = selection.add_rows(total, ops.cast(output, x.dtype), index)
        return total


def shares_of(choices: Shape, count: int) -> list[int | Dim]:
    """How many tokens each expert gets."""
    return [blocks_of(choices, count)] * count


def _separate_experts(spec: ModelSpec, layer: Group, x: Tensor) -> Callable[[int, Tensor], Tensor]:
    def run(expert: int, rows: Tensor) -> Tensor:
        inner = mlp_inner(spec, layer, rows, f"{expert}.")
        if expert + 1 == spec.num_experts and not spec.shared_expert_dim:
            begin_last_projection(layer, x)
        return project(layer[f"{expert}.down"], inner)

    return run


def _stacked_experts(spec: ModelSpec, layer: Group, x: Tensor) -> Callable[[int, Tensor], Tensor]:
    """The loop's body is written in line, so each variable lasts until the next expert's replaces it."""
    stacked = {role: parametrized(layer[role]) for role in ("experts_down", "experts_gate_up")}
    begin_last_projection(layer, x)
    bound: dict[str, Tensor] = {}

    def one_of(weight: Tensor) -> Tensor:
        return ops.narrow(weight, weight.shape[1:])

    def product(role: str, rows: Tensor) -> Tensor:
        label = f"{layer[role].module.name} output"
        output = ops.linear(label, rows, one_of(stacked[role]()))
        return ops.add(label, output, one_of(parameter_of(layer[f"{role}_bias"]))) if spec.mlp_bias else output

    def run(expert: int, rows: Tensor) -> Tensor:
        bound["gate_up"] = product("experts_gate_up", rows)
        bound["gated"] = _gate(spec, bound["gate_up"], bound)
        bound["output"] = product("experts_down", bound["gated"])
        return bound["output"]

    return run
