"""Qwen3_5GatedDeltaNet, around the delta rule."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.parts import Recurrent
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.kernels.linear_attention import fused_delta_rule, fused_gated_norm
from vramfit.peak_model.layers.network import Group, Weights
from vramfit.peak_model.layers.norms import divide_by_rms
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project
from vramfit.peak_model.layers.recurrent.convolution import convolve, without_padding
from vramfit.peak_model.layers.recurrent.delta_rule import delta_rule, repeat_keys


def delta_net(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, None]:
    tape, sizes, (batch, length, _) = x.tape, spec.recurrent, x.shape
    assert sizes
    hidden = without_padding(x, positions)
    mixed, gate, beta, step, fused = (_fused_inputs if sizes.fused_inputs else _inputs)(sizes, layer, hidden)
    mixed = convolve(layer["conv"], mixed, positions, activated=True)
    shapes = [(batch, sizes.key_heads, length, sizes.key_size)] * 2 + [
        (batch, sizes.value_heads, length, sizes.value_size)
    ]
    parts = ops.split(mixed, [sizes.key_heads * sizes.key_size] * 2 + [sizes.value_dim])
    q, k, v = (ops.view(part, shape) for part, shape in zip(parts, shapes, strict=True))
    rates = (batch, sizes.value_heads, length, 1)
    beta = ops.view(ops.saving_output("update rate", beta), rates)
    step = ops.saving_input("decay", ops.add("decay", ops.cast(step, "fp32"), parameter_of(layer["step_bias"])))
    decay = ops.view(ops.multiply("decay", step, ops.cast(parameter_of(layer["decay"]), "fp32")), rates)
    if tape.history.inverts_row_by_row:
        q, k = (repeat_keys(each, sizes) for each in (q, k))
    scanned = (fused_delta_rule if tape.kernels.fuses_scans else delta_rule)(sizes, q, k, v, beta, decay)
    if positions.cache is not None:
        state = (batch, sizes.value_heads, sizes.key_size, sizes.value_size)
        positions.cache.append(tape.hold("cached state", state, "fp32", "activations"))
    output = scanned if tape.history.inverts_row_by_row else ops.clone(scanned)  # a cat of one part
    with keep_alive(hidden, fused, mixed), keep_alive(scanned, when=output is not scanned):
        del scanned
        output = _gated_norm(layer["scan_norm"], output, ops.view(gate, output.shape))
        return project(layer["scan_out"], ops.view(output, (batch, length, sizes.value_dim))), None


Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


def _inputs(sizes: Recurrent, layer: Group, x: Tensor) -> Inputs:
    mixed, gate, beta, step = (project(layer[f"scan_{role}"], x) for role in ("in", "gate", "beta", "step"))
    return mixed, gate, beta, step, None


def _fused_inputs(sizes: Recurrent, layer: Group, x: Tensor) -> Inputs:
    """Qwen3-Next's one projection lies head by head, so each part is copied out of it."""
    fused, rates = project(layer["scan_fused"], x), project(layer["scan_rates"], x)
    parts = ops.split(fused, [sizes.key_heads * sizes.key_size] * 2 + [sizes.value_dim] * 2)
    beta, step = (ops.clone(part) for part in ops.split(rates, [sizes.value_heads] * 2))
    q, k, v = (ops.clone(part) for part in parts[:3])
    gate = parts[3] if sizes.key_heads == sizes.value_heads else ops.clone(parts[3])  # a view, where no heads merge
    return ops.concatenate("query, key and value", [q, k, v], (*x.shape[:-1], sizes.conv_dim)), gate, beta, step, fused


def _gated_norm(weights: Weights, x: Tensor, gate: Tensor) -> Tensor:
    label = "gated norm output"
    if x.tape.kernels.fuses_scans and x.tape.history.takes_fused_gated_norm:
        return fused_gated_norm(label, parameter_of(weights), x, gate)
    hidden = ops.weigh(label, parameter_of(weights), ops.cast(divide_by_rms(ops.cast(x, "fp32")), x.dtype))
    hidden = ops.multiply(label, hidden, ops.saving_input("gate activation", ops.cast(gate, "fp32")))
    return ops.cast(hidden, x.dtype)
