"""LigerFusedMoEFunction, from liger_kernel/ops/fused_moe.py in 0.8.7. It saves only the first product."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.network import PRODUCT, Group, begin_last_projection
from vramfit.peak_model.layers.parameters import parametrized

_INDICES = ("token of each choice", "order by expert", "order by token")


def fused_experts(spec: ModelSpec, layer: Group, x: Tensor, weights: Tensor) -> Tensor:
    tape, choices, dtype = x.tape, weights.shape, x.dtype
    down, gate_up = parametrized(layer["experts_down"]), parametrized(layer["experts_gate_up"])
    begin_last_projection(layer, x)
    inputs = [x, gate_up(), down(), weights]
    gradients = [(f"{each.label} gradient", each.shape, each.dtype) for each in inputs]
    width: Shape = x.shape[-1:]
    sizes = (*choices, *width, 3 * spec.mlp_dim)  # gate, up and down
    tape.multiplies(dtype, *sizes)

    def rows(label: str, size: Shape, category: str = "temporaries") -> Storage:
        return tape.hold(label, (*choices, *size), dtype, category)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        """It computes every gradient, wanted or not, and holds all its temporaries to the end."""
        tape.multiplies(dtype, *sizes, times=2)
        with keep_alive(
            [
                rows("gate_up_proj output gradient", (2 * spec.mlp_dim,)),
                rows(f"weighted {PRODUCT}", (spec.mlp_dim,)),
                rows("experts' input gradient", width),
            ],
            [tape.hold(*each) for each, edge in zip(gradients, edges, strict=True) if not edge],
        ):
            return [edge and tape.gradient(edge) for edge in edges]

    indices = [tape.hold(label, choices, "int32", "activations") for label in _INDICES]
    first = rows("gate_up_proj output", (2 * spec.mlp_dim,), "activations")
    with keep_alive(rows(PRODUCT, (spec.mlp_dim,)), rows("experts' output", width)):
        output = tape.new("MLP output", x.shape, dtype)
        output.node = tape.record(inputs, backward, [*inputs, first, *indices])
        return output
