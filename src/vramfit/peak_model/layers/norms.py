"""Normalization layers, op by op as transformers writes them."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.kernels import liger
from vramfit.peak_model.layers.network import Weights


def normalize(spec: ModelSpec, weights: Weights, x: Tensor, kind: str | None = None) -> Tensor:
    """`kind` is for a norm that is not of the spec's own kind."""
    active, kind = weights if x.tape.adapters_enabled else weights.frozen or weights, kind or spec.norm
    weight, label = active.weight, f"{weights.module.name} output"
    assert weight
    if active.bias:
        return (_layer_norm if kind == "layer" else _written_out_layer_norm)(label, x, weight, active.bias)
    if x.tape.kernels.rms_norm:
        return liger.rms_norm(spec, label, x, weight)
    if kind == "rms_t5":
        normalized = ops.multiply("normalized input", x, _inverse_rms(ops.cast(x, "fp32")))
        normalized = ops.cast(normalized, weight.dtype)
        return ops.weigh(label, weight, normalized)
    normalized = divide_by_rms(ops.cast(x, "fp32"))
    if kind.startswith("rms_gemma"):
        scale = ops.cast(weight, "fp32")
        normalized = ops.multiply(
            label, normalized, ops.add_constant("norm scale", scale) if kind == "rms_gemma" else scale
        )
        return ops.cast(normalized, x.dtype)
    if kind == "rms_fp32":
        return ops.cast(ops.weigh(label, weight, normalized), x.dtype)
    return ops.weigh(label, weight, ops.cast(normalized, x.dtype))


def normalize_unscaled(x: Tensor) -> Tensor:
    return ops.cast(divide_by_rms(ops.cast(x, "fp32")), x.dtype)


def _inverse_rms(x: Tensor) -> Tensor:
    return ops.saving_output("norm inverse root", ops.mean_of_squares("norm", x))


def divide_by_rms(x: Tensor) -> Tensor:
    return ops.multiply("normalized input", x, _inverse_rms(x))


def _layer_norm(label: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.layer_norm, which autocast runs in fp32."""
    tape, inputs = x.tape, [ops.autocast_to_fp32(each) for each in (x, weight, bias)]

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        with keep_alive(ops.contiguous(gradient)):
            return [edge and tape.gradient(edge) for edge in edges]

    output = tape.new(label, x.shape, inputs[0].dtype)
    statistics = [tape.hold(f"norm {name}", x.shape[:-1], "fp32", "activations") for name in ("mean", "inverse root")]
    output.node = tape.record(inputs, backward, [*inputs, *statistics])
    return output


def _written_out_layer_norm(label: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """DebertaLayerNorm."""
    hidden = ops.cast(x, "fp32")
    mean = ops.reduce_last("norm mean", hidden)
    variance = ops.mean_of_squares("norm", ops.subtract("centred input", hidden, mean))
    hidden = ops.divide(
        "normalized input", ops.subtract("centred input", hidden, mean), ops.saving_output("norm root", variance)
    )
    hidden = ops.cast(hidden, x.dtype)
    return ops.add(label, ops.weigh(label, weight, hidden), bias)
