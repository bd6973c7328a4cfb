"""GptOssExpertsBnb4bit, in which each of gpt-oss's experts is a pair of 4-bit linear layers.

All the routed tokens are counted at once, as its grouped product takes them. Its loop saves as much for backward, and
however the tokens are shared out, the loop's temporaries are no larger.
"""

from math import prod

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.network import PRODUCT, Group, Weights, begin_last_projection
from vramfit.units import ITEM_BYTES, MIB

_WINDOW_BYTES = 256 * MIB  # _Fp16StackProvider dequantizes no more at once
_OUTPUT, _WEIGHTED = "experts' output", "weighted experts' output"


def four_bit_experts(spec: ModelSpec, layer: Group, x: Tensor, weights: Tensor) -> Tensor:
    tape = x.tape
    begin_last_projection(layer, x)
    if not tape.training and tape.behaviours.four_bit_experts_infer_densely:
        return _through_every_expert(spec, x)
    rows = selection.rows_of("experts' input", x, tape.new("token of each choice", weights.shape, "int64"))
    both = _product("gate_up_proj output", rows, layer["experts_gate_up"], tape.autocast or rows.dtype)
    # swiglu_torch_forward is compiled, so it saves only its input.
    gated = tape.apply(PRODUCT, (*weights.shape, spec.mlp_dim), "fp32", [both], selection.zeros_for, [both])
    output = _product(_OUTPUT, gated, layer["experts_down"], "fp32")
    weighted = ops.multiply(_WEIGHTED, output, ops.view(weights, (*weights.shape, 1)))
    return ops.cast(tape.apply("MLP output", x.shape, "fp32", [weighted], selection.zeros_for), x.dtype)


def _dequantized(tape: Tape, stack: Weights, dtype: str) -> list[Storage]:
    """What a product needs of the weights at one time."""
    label, (count, *shape) = f"{stack.module.name} dequantized weight", stack.module.shape
    if not tape.behaviours.four_bit_experts_are_grouped:  # one expert, which bitsandbytes then casts
        return [tape.hold(label, tuple(shape), each) for each in dict.fromkeys((tape.run.dtype, dtype))]
    if tape.job.capacity.has_bf16:
        return [tape.hold(label, (count, *shape), tape.run.dtype)]
    window = max(1, _WINDOW_BYTES // (prod(shape) * ITEM_BYTES[dtype]))
    return [tape.hold(label, (min(count, window), *shape), dtype)]


def _product(label: str, x: Tensor, stack: Weights, dtype: str) -> Tensor:
    """Adapters are multiplied apart from the weight."""
    tape, outputs = x.tape, stack.module.shape[1]
    adapters = stack.adapters() if tape.adapters_enabled else []
    shape, sizes = (*x.shape[:-1], outputs), (*x.shape, outputs)
    # _moe_recompute_default keeps a whole stack for backward only in a checkpoint's second run.
    is_kept = tape.behaviours.four_bit_experts_are_grouped and tape.job.capacity.has_bf16 and tape.run.checkpointing

    def scratch() -> list[Storage]:
        tape.multiplies(tape.run.dtype, *sizes)
        copies = [tape.hold(f"{each.label}, cast", each.shape, tape.run.dtype) for each in adapters]
        return [*copies, tape.hold("adapters' output", shape, dtype)] if adapters else []

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        with keep_alive(not is_kept and _dequantized(tape, stack, dtype), scratch()):
            return selection.zeros_for(edges, gradient)

    weights = _dequantized(tape, stack, dtype)
    saves = [x if adapters else None, *(weights if is_kept else ())]
    with keep_alive(scratch()):
        return tape.apply(label, shape, dtype, [x, *adapters], backward, saves)


def _through_every_expert(spec: ModelSpec, x: Tensor) -> Tensor:
    """Outside training. Each list of the experts' results stays bound beside its stacked copy."""
    tape = x.tape
    dtype = "bf16" if x.dtype == "bf16" else "fp32"

    def of_every_expert(label: str, width: int, dtype: str) -> Storage:
        shape: Shape = (spec.num_experts or 1, *x.shape[:-1], width)
        return tape.hold(f"every expert's {label}", shape, dtype)

    held = [
        *(of_every_expert("gate_up_proj output", 2 * spec.mlp_dim, tape.autocast or x.dtype) for _ in range(2)),
        of_every_expert("product", spec.mlp_dim, dtype),
        *(of_every_expert("output", spec.model_dim, dtype) for _ in range(2)),
    ]
    with keep_alive(held):
        upcast = [of_every_expert("output", spec.model_dim, "fp32")] if dtype != "fp32" else []
        briefly([*upcast, of_every_expert("weighted output", spec.model_dim, "fp32")])
        return tape.new("MLP output", x.shape, x.dtype)
