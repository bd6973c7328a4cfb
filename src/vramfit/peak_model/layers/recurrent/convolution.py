"""The short causal convolution with which every such layer begins, and LFM2's layer that is little more."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import plus
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.network import Group, Weights
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project


def without_padding(x: Tensor, positions: Positions) -> Tensor:
    """apply_mask_to_padding_states."""
    return ops.scale("input without padding", x) if positions.mask.padded else x


def convolve(weights: Weights, x: Tensor, positions: Positions, *, activated: bool) -> Tensor:
    """causal_conv1d_fn in plain PyTorch: it pads both ends, and drops what lies past the last token."""
    tape, weight, (batch, length, width) = x.tape, parameter_of(weights), x.shape
    kernel = weight.shape[-1]
    assert isinstance(kernel, int)
    if positions.cache is not None:
        positions.cache.append(tape.hold("cached convolution inputs", (batch, kernel, width), x.dtype, "activations"))
    inputs = [ops.autocast(each) for each in (ops.cast(x, weight.dtype), weight, weights.bias) if each]
    shape, label = (batch, plus(length, kernel - 1), width), "convolution output"
    output = ops.narrow(tape.apply(label, shape, inputs[0].dtype, inputs, selection.zeros_for, inputs[:2]), x.shape)
    del inputs
    if activated:
        output = ops.saving_input(label, output)
    return ops.cast(output, x.dtype)


def short_convolution(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, None]:
    """Lfm2ShortConv."""
    before, after, hidden = parts = ops.split(
        project(layer["scan_in"], without_padding(x, positions)), [spec.model_dim] * 3
    )
    hidden = ops.multiply("gated input", before, hidden)
    hidden = convolve(layer["conv"], hidden, positions, activated=False)
    with keep_alive(parts):
        return project(layer["scan_out"], ops.clone(ops.multiply("gated output", after, hidden))), None
