"""Weights that a layer's code reads itself, with peft's adapters merged into them."""

from collections.abc import Callable
from functools import cache, partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Tape, Tensor
from vramfit.peak_model.layers.network import Weights


def parameter_of(weights: Weights) -> Tensor:
    """A weight that the code reads itself, with its adapter if it has one."""
    return parametrized(weights)()


def parametrized(weights: Weights) -> Callable[[], Tensor]:
    """peft's ParamWrapper: it readies the adapter, and merges it into a copy of the weight when that is first read."""
    stored = weights.quantized or weights.weight
    assert stored
    tape, label = stored.tape, f"{weights.module.name} with its adapter"
    weight = whole_weight(tape, weights if tape.adapters_enabled else weights.frozen or weights)
    if not (tape.adapters_enabled and weights.lora_a and weights.lora_b and weights.module.kind == "tensor"):
        return lambda: weight
    if tape.behaviours.expert_adapters_make_a_delta or len(weight.shape) == 2:
        return _with_delta(label, weight, weights.lora_a, weights.lora_b)
    # B's experts vary fastest in memory, so cuBLAS needs a copy of it, and so does its gradient. Where the
    # weight lies as inputs × outputs, both factors are transposed, and A comes first.
    transposed = weights.module.inputs_first
    down, up = weights.lora_a.alias(), weights.lora_b.alias()
    down.node = tape.record([weights.lora_a], selection.zeros_for if transposed else ops.view_gradient)
    up.node = tape.record([weights.lora_b], selection.zeros_for)
    if transposed:
        down = ops.cast(down, weight.dtype)
    up, down = ops.cast(up, weight.dtype), ops.cast(down, weight.dtype)
    up_copy = f"{up.label}, copied", up.shape, up.dtype

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        gradients: ops.Gradients = []
        for edge in filter(None, edges):
            with keep_alive(tape.gradient(edge)):  # before it is scaled
                if not gradients:
                    tape.hold(*up_copy)
                gradients.append(tape.gradient(edge))
        return gradients

    def merged() -> Tensor:
        output = tape.apply(label, weight.shape, weight.dtype, [down, up], backward, [down, up])
        tape.hold(*up_copy)
        return output

    merged()  # register_parametrization tries it once
    return cache(merged)


def _with_delta(label: str, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Callable[[], Tensor]:
    """get_delta_weight makes all of B × A, in the adapter's dtype. Every read of the weight adds it again."""
    tape, name = weight.tape, f"{lora_a.label} × lora_B"
    factors = [ops.autocast(ops.view(each, each.shape)) for each in (lora_a, lora_b)]
    delta = tape.apply(name, weight.shape, factors[0].dtype, factors, selection.zeros_for, factors)
    del factors
    delta = ops.scale(name, delta)
    delta = ops.cast(delta, weight.dtype)
    merged = partial(ops.add, label, weight, delta)
    merged()  # register_parametrization tries it once
    return cache(merged) if tape.behaviours.merged_experts_are_cached else merged


def whole_weight(tape: Tape, weights: Weights) -> Tensor:
    """dequantize_module_weight."""
    weight = weights.quantized.format.dequantize(tape, weights.quantized) if weights.quantized else weights.weight
    assert weight
    return weight
