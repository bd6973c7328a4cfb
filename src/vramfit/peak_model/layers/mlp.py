"""The dense MLP, and its activation functions op by op as transformers writes them."""

from collections.abc import Sequence
from functools import partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.kernels import fused_lora, liger
from vramfit.peak_model.kernels.tiled_mlp import tiled
from vramfit.peak_model.layers.network import PRODUCT, Group, begin_last_projection
from vramfit.peak_model.layers.projections import project


def mlp(spec: ModelSpec, layer: Group, x: Tensor, dropout: float = 0) -> Tensor:
    if x.tape.run.tiled_mlp and not layer.in_tower and (x.wants_gradient or not x.tape.grad_enabled):
        return tiled(spec, partial(_whole_mlp, spec, layer, dropout), x)
    return _whole_mlp(spec, layer, dropout, x)


def _whole_mlp(spec: ModelSpec, layer: Group, dropout: float, x: Tensor) -> Tensor:
    if x.tape.kernels.lora and (output := fused_lora.fused_mlp(spec, layer, x)):
        return output
    factors: Sequence[Tensor] = ()
    if spec.fused_gate_up:  # Phi3MLP keeps the gate, and so both halves, until it returns
        gate, up = factors = ops.split(project(layer["gate_up"], x), [spec.mlp_dim] * 2)
        fused = x.tape.kernels.gated_product
        inner = liger.gated_product(PRODUCT, gate, up) if fused else ops.multiply(PRODUCT, up, activate(spec, gate))
    elif spec.gated_mlp and spec.block == "pre_norm_t5":  # and T5DenseGatedActDense both factors
        factors = activate(spec, project(layer["gate"], x)), project(layer["up"], x)
        inner = ops.multiply(PRODUCT, *factors)
    else:
        inner = mlp_inner(spec, layer, x)
    with keep_alive(factors):
        inner = ops.dropout(inner, spec.mlp_dropout)
        if spec.kept_from_fp16 == "mlp_output" and (weight := layer["down"].weight):
            inner = ops.cast(inner, weight.dtype)
        inner = mlp_output(spec, layer, inner)
        return ops.dropout(inner, dropout)


def mlp_inner(spec: ModelSpec, layer: Group, x: Tensor, expert: str = "") -> Tensor:
    """Everything before the output projection."""
    if not spec.gated_mlp:
        return activate(spec, project(layer[f"{expert}up"], x))
    if x.tape.kernels.gated_product:
        return liger.gated_product(PRODUCT, project(layer[f"{expert}gate"], x), project(layer[f"{expert}up"], x))
    return ops.multiply(PRODUCT, activate(spec, project(layer[f"{expert}gate"], x)), project(layer[f"{expert}up"], x))


def mlp_output(spec: ModelSpec, layer: Group, inner: Tensor) -> Tensor:
    if not spec.layer_input_dim and layer.spec.mlp != "both":
        begin_last_projection(layer, inner)
    return project(layer["down"], inner)


def activate(spec: ModelSpec, x: Tensor, label: str = "MLP activation") -> Tensor:
    if spec.activation == "relu":
        return ops.saving_output(label, x)
    if spec.activation == "relu2":
        return ops.power(label, ops.saving_output(label, x))
    if spec.activation == "quick_gelu":
        return ops.multiply(label, x, ops.saving_output(label, ops.scale(label, x)))
    if spec.activation not in ("gelu_new", "gelu_fast"):
        return ops.saving_input(label, x)
    # 0.5 * x * (1 + tanh(cubic)), in Python
    half = ops.scale(label, x)
    if spec.activation == "gelu_new":  # c * (x + 0.044715 * x ** 3)
        gate = ops.scale(label, ops.add(label, x, ops.scale(label, ops.power(label, x))))
    else:  # x * c * (1 + 0.044715 * x * x)
        gate = ops.multiply(
            label, ops.scale(label, x), ops.add_constant(label, ops.multiply(label, ops.scale(label, x), x))
        )
    gate = ops.saving_output(label, gate)
    gate = ops.add_constant(label, gate)
    return ops.multiply(label, half, gate)
