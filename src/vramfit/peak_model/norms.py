"""Normalization layers and activation functions, op by op as transformers writes them."""

from vramfit.models.spec import ModelSpec
from vramfit.peak_model import ops
from vramfit.peak_model.network import Weights
from vramfit.peak_model.tape import Tensor


def normalize(spec: ModelSpec, weights: Weights, x: Tensor) -> Tensor:
    weight = (weights if x.tape.adapters_enabled else weights.frozen or weights).weight
    assert weight
    label = f"{weights.module.name} output"
    normalized = _divide_by_rms(ops.cast(x, "fp32"))
    if spec.norm == "rms_gemma":
        normalized = ops.multiply(label, normalized, ops.add_constant("norm scale", ops.cast(weight, "fp32")))
        return ops.cast(normalized, x.dtype)
    return ops.multiply(label, ops.cast(normalized, x.dtype), weight)


def _divide_by_rms(x: Tensor) -> Tensor:
    variance = ops.reduce_last("norm variance", ops.power("norm squares", x))
    return ops.multiply("normalized input", x, ops.saving_output("norm inverse root", variance))


def activate(spec: ModelSpec, x: Tensor) -> Tensor:
    label = "MLP activation"
    if spec.activation == "relu":
        return ops.saving_output(label, x)
    if spec.activation == "gelu_new":  # 0.5 * x * (1 + tanh(c * (x + 0.044715 * x ** 3))), in Python
        half = ops.scale(label, x)
        gate = ops.saving_output(label, ops.scale(label, ops.add(label, x, ops.scale(label, ops.power(label, x)))))
        gate = ops.add_constant(label, gate)
        return ops.multiply(label, half, gate)
    return ops.saving_input(label, x)
