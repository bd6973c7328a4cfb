"""The fused functions LoRA_MLP, LoRA_QKV and LoRA_W. Each adds its product into the output, and saves its input.

Where the two differ, the costlier is counted: an input's gradient is a new tensor.
"""

from math import prod

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.network import PRODUCT, Group, Weights, begin_last_projection
from vramfit.peak_model.layers.parameters import whole_weight

_ATTENTION = ("q", "k", "v", "o")
# Further passes over a product's output and its input. matmul_lora reads the input again for lora_A, and addmm_ reads
# and writes the output. Backward reads the output's gradient for both adapters and for the low-rank part of the
# input's, reads the input for both adapters, and adds to the input's gradient in place.
_FORWARD, _BACKWARD = (2, 1), (3, 4)
_GATE_PASSES = 6  # the gate's backward kernel reads three tensors of the MLP's width, and writes over them


def _multiply(
    tape: Tape, weights: Weights, tokens: Shape, dtype: str, passes: tuple[int, int]
) -> list[Tensor | Storage]:
    """What one product holds beside its input and its output."""
    assert weights.lora_a and weights.lora_b
    tape.multiplies(dtype, *tokens, prod(weights.module.shape))
    tape.moves(dtype, *weights.module.shape)
    for width, times in zip(weights.module.shape, passes, strict=True):
        tape.moves(dtype, *tokens, width, times=times)
    with tape.grad_mode(False):
        held: list[Tensor | Storage] = [
            ops.cast(each, dtype) for each in (whole_weight(tape, weights), *weights.adapters())
        ]
    return [*held, tape.hold("lora_A output", (*tokens, weights.lora_a.shape[0]), dtype)]


def _product(weights: Weights, x: Tensor, label: str) -> Tensor:
    with keep_alive(_multiply(x.tape, weights, x.shape[:-1], x.dtype, _FORWARD)):
        return x.tape.new(label, (*x.shape[:-1], weights.module.shape[0]), x.dtype)


def _dropped(x: Tensor) -> list[Tensor]:
    return [ops.dropout(x, x.tape.run.lora_dropout)] if x.tape.run.lora_dropout and x.tape.training else []


def adapted(weights: Weights, x: Tensor, label: str) -> Tensor | None:
    tape = x.tape
    # patch_peft_model leaves a projection with a bias to peft.
    if weights.module.role not in _ATTENTION or (weights.bias and tape.trainer.replaces_layers(tape.job)):
        return None
    inputs = [ops.autocast(x), *_dropped(x)]

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        with keep_alive(_multiply(tape, weights, gradient.shape[:-1], gradient.dtype, _BACKWARD)):
            return selection.zeros_for(edges, gradient)

    output = _product(weights, inputs[0], label)
    output.node = tape.record([*inputs, *weights.adapters()], backward, inputs)
    return output


def fused_mlp(spec: ModelSpec, layer: Group, x: Tensor) -> Tensor | None:
    """It saves the gate and the up projection. Backward writes over both, and needs one more of their size."""
    tape, (gate, up, down) = x.tape, (layer[role] for role in ("gate", "up", "down"))
    if not (tape.adapters_enabled and all(each.lora_a and not each.bias for each in (gate, up, down))):
        return None
    inputs, inner = [ops.autocast(x), *_dropped(x)], (*x.shape[:-1], spec.mlp_dim)
    begin_last_projection(layer, x)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.moves(gradient.dtype, *inner, times=_GATE_PASSES)
        with keep_alive(tape.hold(f"{PRODUCT} gradient", inner, gradient.dtype)):
            for each in (down, up):
                _multiply(tape, each, inner[:-1], gradient.dtype, _BACKWARD)
            with keep_alive(_multiply(tape, gate, inner[:-1], gradient.dtype, _BACKWARD)):
                return selection.zeros_for(edges, gradient)

    halves = [_product(each, inputs[0], f"{each.module.name} output") for each in (gate, up)]
    output = _product(down, tape.new(PRODUCT, inner, halves[0].dtype), f"{down.module.name} output")
    adapters = [each for weights in (gate, up, down) for each in weights.adapters()]
    output.node = tape.record([*inputs, *adapters], backward, [*inputs, *halves])
    return output
