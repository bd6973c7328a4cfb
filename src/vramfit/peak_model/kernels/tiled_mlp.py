"""TiledMLP: the MLP runs on one slice of tokens at a time without a graph, and on each again in backward."""

from collections.abc import Callable

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.autograd import backward, require_gradient
from vramfit.peak_model.core.dims import at_most, over_tokens, product
from vramfit.peak_model.core.tape import Tensor


def tiled(spec: ModelSpec, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """It cuts along the length. Two slices show all that any number does: the second adds to the weights' gradients."""
    tape, (batch, length, width), autocast = x.tape, x.shape, x.tape.autocast
    tile, region = tape.trainer.mlp_tile_tokens(spec), tape.region
    one, slices = (batch, at_most(product(length), tile), width), 1 + tape.when(over_tokens((length,), tile).at)
    sizes = (autocast or x.dtype, batch, length, width, 3 * spec.mlp_dim)

    def each_slice(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(*sizes, times=3 if tape.run.method == "full" else 2)
        whole = edges[0] and tape.gradient(edges[0])
        for _ in range(slices):
            # The slice's graph belongs to this layer, and not to the one whose forward pass ran last.
            with tape.untimed(), tape.changed(region=region):
                with tape.grad_mode(True), tape.autocasting(autocast):
                    output = mlp(require_gradient(gradient.alias(one)))
                backward(output, gradient.alias(one))
            del output
        return [whole]

    tape.multiplies(*sizes)
    with (
        tape.grad_mode(False),
        tape.untimed(),
        keep_alive(tape.hold("MLP output, by slice", x.shape, autocast or x.dtype)),
    ):
        dtype = mlp(x.alias(one)).dtype
        output = tape.new("MLP output", x.shape, dtype)
    output.node = tape.record([x], each_slice, [x])
    return output
