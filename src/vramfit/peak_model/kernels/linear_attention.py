"""flash-linear-attention's ChunkGatedDeltaRuleFunction, after fla/ops/gated_delta_rule/chunk.py in 0.5.2.

It saves its inputs and one small matrix for each chunk, and makes the states again in backward.
0.6.2 saves the same. Its fused backward needs neither the corrections' gradients nor a second one for the keys, so
for that release this is an upper bound.
"""

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Shape
from vramfit.models.parts import Recurrent
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import blocks_of
from vramfit.peak_model.core.tape import Storage, Tensor


def fused_delta_rule(sizes: Recurrent, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
    tape, dtype, (batch, heads, length, _) = v.tape, v.dtype, v.shape
    values, keys = v.shape, (batch, heads, length, sizes.key_size)
    states = (batch, heads, blocks_of((length,), sizes.chunk), sizes.key_size, sizes.value_size)

    def hold(category: str = "temporaries", **shapes: Shape) -> list[Storage]:
        return [
            tape.hold(f"delta rule's {name.replace('_', ' ')}", shape, dtype, category)
            for name, shape in shapes.items()
        ]

    def scan() -> list[Storage]:
        tape.multiplies(dtype, *values, 3 * (sizes.key_size + sizes.chunk), kernel="attention")
        return hold(corrections=keys, solved_values=values, states=states, new_values=values)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *values, 6 * (sizes.key_size + sizes.chunk), kernel="attention")
        held = scan() + hold(state_gradients=states, new_value_gradients=values, correction_gradients=keys)
        # Each value head has a gradient for its query and two for its key, which are then summed over the group.
        with keep_alive(held, hold(query_gradients=keys, key_gradients=keys, more_key_gradients=keys)):
            of_values = selection.zeros_for(edges[2:], gradient)
        del held
        return [*selection.zeros_for(edges[:2], gradient), *of_values]

    contiguous = [each if each.dense else ops.clone(each) for each in (q, k, v)]
    saved = hold("activations", unit_queries=q.shape, unit_keys=k.shape, inverses=(batch, heads, length, sizes.chunk))
    saved += [tape.hold(f"delta rule's {name}", values[:-1], "fp32", "activations") for name in ("decay", "lengths")]
    with keep_alive(scan()):
        output = tape.new("delta rule output", values, dtype)
    output.node = tape.record([*contiguous, beta, decay], backward, [contiguous[2], beta, *saved])
    return output


def fused_gated_norm(label: str, weight: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """LayerNormGatedFunction in fla/modules/fused_norm_gate.py saves its inputs as they are, with no fp32 copy."""
    inputs = [*(each if each.dense else ops.clone(each) for each in (x, gate)), weight]
    roots = x.tape.hold("norm inverse root", x.shape[:-1], "fp32", "activations")
    return x.tape.apply(label, x.shape, x.dtype, inputs, selection.zeros_for, [*inputs, roots])
