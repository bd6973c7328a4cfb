"""Linear layers and embeddings with peft's adapters, after peft/tuners/lora."""

from vramfit.peak_model.core import ops
from vramfit.peak_model.core.autograd import require_gradient
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.kernels import fused_lora
from vramfit.peak_model.layers.network import Weights
from vramfit.peak_model.layers.parameters import whole_weight


def project(weights: Weights, x: Tensor, label: str | None = None) -> Tensor:
    label = label or f"{weights.module.name} output"
    if weights.module.clipped:
        return ops.clamp(label, _adapted(weights, ops.clamp(x.label, x), label))
    return _adapted(weights, x, label)


def _adapted(weights: Weights, x: Tensor, label: str) -> Tensor:
    if not x.tape.adapters_enabled:
        return _base(weights.frozen or weights, x, label)
    if weights.lora_a is None:
        return _base(weights, x, label)
    if x.tape.kernels.lora and (fused := fused_lora.adapted(weights, x, label)):
        return fused
    result = _base(weights, x, label)
    dtype = result.dtype
    if weights.quantized and weights.quantized.format.adapter_copies_result:
        result = ops.clone(result)
    # The quantized layers leave dtypes to autocast when it is on. The plain one always casts its input.
    converts = not (weights.quantized and x.tape.autocast)
    adapter_input = ops.cast(x, weights.lora_a.dtype) if converts else x
    if weights.magnitude:
        if not x.tape.behaviours.dora_reuses_base_output:  # the layer itself then drops out, and rebinds its input
            adapter_input = ops.dropout(adapter_input, x.tape.run.lora_dropout)
        result = ops.add(label, result, _dora(weights, adapter_input, result))
    elif weights.quantized:
        update = ops.scale("adapter output", _low_rank(weights, adapter_input, x.tape.run.lora_dropout))
        if converts:
            update = ops.cast(update, dtype)
        result = ops.add(label, result, update)
    else:
        result = ops.add(
            label, result, ops.scale("adapter output", _low_rank(weights, adapter_input, x.tape.run.lora_dropout))
        )
    return ops.cast(result, dtype) if converts else result


def _base(weights: Weights, x: Tensor, label: str) -> Tensor:
    if weights.quantized:
        return weights.quantized.format.linear(label, x, weights.quantized, weights.bias)
    assert weights.weight
    return ops.linear(label, x, weights.weight, weights.bias)


def _low_rank(weights: Weights, x: Tensor, dropout: float | None = None) -> Tensor:
    assert weights.lora_a and weights.lora_b
    down = ops.linear("lora_A output", ops.dropout(x, dropout), weights.lora_a)
    return ops.linear("adapter output", down, weights.lora_b)


def dora_weight_norm(weight: Tensor, update: Tensor) -> None:
    """get_weight_norm: the norm of each row of weight + scaling * update."""
    ops.add("DoRA's merged weight", weight, ops.scale(update.label, update.alias()))


def _dora(weights: Weights, x: Tensor, result: Tensor) -> Tensor:
    """DoraLinearLayer.forward. It forms B × A by passing an identity matrix through the adapter."""
    tape, width = x.tape, x.shape[-1]
    assert weights.lora_a and weights.magnitude
    newer, reuses_base = tape.behaviours.dora_drops_identity, tape.behaviours.dora_reuses_base_output
    dropped = ops.dropout(x, tape.run.lora_dropout) if reuses_base else x
    low_rank = None if reuses_base else _low_rank(weights, dropped)
    identity = tape.new("DoRA's identity matrix", (width, width), weights.lora_a.dtype if newer else x.dtype)
    update = _low_rank(weights, identity)
    if newer:
        del identity
        update = ops.cast(update, x.dtype)
    weight = ops.cast(whole_weight(tape, weights), x.dtype)
    dora_weight_norm(weight, update)
    ratio = ops.multiply("DoRA scale", weights.magnitude, tape.new("DoRA weight norm", weight.shape[:1], x.dtype))
    low_rank = low_rank or _low_rank(weights, dropped)
    if dropped is not x or not reuses_base:
        spec = tape.job.model.spec
        if spec and spec.conv1d and weight is weights.weight and weights.module.group != "head":
            weight = require_gradient(weight.alias())  # peft's transpose wraps a Parameter in a new, trainable one
        base = ops.linear("DoRA base output", dropped, weight)
    else:
        base = ops.add("DoRA base output", result, weights.bias) if weights.bias else result
    rescaled = ops.weigh("DoRA output", ops.add_constant("DoRA scale", ratio), base)
    return ops.add("DoRA output", rescaled, ops.scale("DoRA output", ops.weigh("DoRA output", ratio, low_rank)))


def embed(weights: Weights, ids: Tensor, *, scaled: bool = False, label: str = "embedding output") -> Tensor:
    """`scaled`: the module multiplies its output by a constant, as Gemma's does."""
    tape = ids.tape
    table = weights.weight if tape.adapters_enabled else (weights.frozen or weights).weight
    assert table
    result = ops.embedding(label, ids, table)
    if scaled:
        result = ops.scale(label, result)
    if not (tape.adapters_enabled and weights.lora_a and weights.lora_b):
        return result
    dtype = result.dtype
    if weights.magnitude:
        merged = ops.linear(
            "DoRA's B × A", ops.transposed(weights.lora_a), ops.view(weights.lora_b, weights.lora_b.shape)
        )
        with tape.grad_mode(False):
            dora_weight_norm(table, merged)
        norm = tape.new("DoRA weight norm", table.shape[1:], ops.promote(table.dtype, merged.dtype))
        ratio = ops.multiply("DoRA scale", weights.magnitude, norm)
    up = ops.view(weights.lora_b, weights.lora_b.shape)  # transposed, so autocast does not cache it
    update = ops.linear("adapter output", ops.embedding("lora_A output", ids, weights.lora_a, transposed=True), up)
    if weights.magnitude:
        update = ops.weigh("DoRA output", ratio, update)
    update = ops.scale("adapter output", update)
    if scaled:
        update = ops.scale("adapter output", update)
    if weights.magnitude:
        result = ops.add(label, ops.weigh(label, ratio, result), update)
    else:
        result = ops.add(label, result, update)
    return ops.cast(result, dtype)
