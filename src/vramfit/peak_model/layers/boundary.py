"""Layers that take or return more than their hidden states.

A checkpoint sees one tensor in and one out. Without reentry the rest simply stay in the graph. With it, they are
detached for the second run, and CheckpointFunction carries their gradients across, as the nodes here do.
"""

from collections.abc import Callable, Sequence

from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Leaf, Tensor
from vramfit.peak_model.layers.blocks import Ports
from vramfit.peak_model.layers.network import Group, Network, skips_checkpoint

_ARGUMENTS = ("memory", "bias", "cross_bias", "layer_input")
_RESULTS = ("bias", "cross_bias", "attention_weights")


def run_with_ports(
    network: Network,
    layer: Group,
    function: Callable[[Tensor, Ports], Tensor],
    x: Tensor,
    previous: Ports,
    release: Callable[[], None],
) -> tuple[Tensor, Ports]:
    """`release` is called once a reentrant checkpoint has run its backward."""
    tape = x.tape
    reentrant = tape.run.checkpointing == "reentrant" and tape.grad_enabled and not skips_checkpoint(tape, layer)
    arguments: dict[str, Tensor] = {name: each for name in _ARGUMENTS if (each := getattr(previous, name))}
    first_run = [Ports(**arguments)]
    results = first_run[0]
    names: list[str] = []  # of the results that there are
    leaves: list[Leaf] = []
    arrived: list[Tensor | None] = []

    def call(hidden: Tensor) -> Tensor:
        if first_run:
            return function(hidden, first_run.pop())
        if not reentrant:
            return function(hidden, Ports(**arguments))
        ports = Ports(**{name: _detached(each, leaves) for name, each in arguments.items()})
        arguments.clear()
        output = function(hidden, ports)
        others = [getattr(ports, name) for name in names]
        # The checkpoint holds its results until its backward is done.
        return _joined(output, others, lambda: [each and each.alias() for each, _ in zip(arrived, others, strict=True)])

    def argument_gradients() -> ops.Gradients:
        gradients = [leaf.grad for leaf in leaves]
        leaves.clear()
        arrived.clear()
        release()
        return gradients

    if not reentrant:
        return network.run_layer(layer, call, x), results
    tape.region = ("", layer.layers)
    entry = _joined(x, list(arguments.values()), argument_gradients)
    output = network.run_layer(layer, call, entry)
    if entry.node:
        entry.node.region = ("backward_bottom_late", (0,)) if layer.layers == (0,) else tape.region
    names += [name for name in _RESULTS if getattr(results, name)]
    return _fork(output, results, names, arrived), results


def _detached(x: Tensor, leaves: list[Leaf]) -> Tensor:
    detached = x.alias()
    leaves.append(Leaf("temporaries"))
    detached.node, leaves[-1].kept = leaves[-1] if x.node else None, x.storage
    return detached


def _joined(x: Tensor, others: Sequence[Tensor], gradients: Callable[[], ops.Gradients]) -> Tensor:
    """x itself. Its backward also hands `gradients()` to the others."""
    output = x.alias()
    output.node = x.tape.record([x, *others], lambda edges, gradient: [gradient, *gradients()])
    return output


def _fork(x: Tensor, results: Ports, names: list[str], arrived: ops.Gradients) -> Tensor:
    """Every result of a reentrant checkpoint needs a gradient, and gets zeros if nothing gives it one."""
    tape, others = x.tape, [getattr(results, name).alias() for name in names]
    kinds = [(f"{each.label} gradient", each.shape, each.dtype, "temporaries") for each in others]

    def backward(edges: ops.Edges, gradient: Tensor, *gradients: Tensor | None) -> ops.Gradients:
        arrived.extend(each or tape.new(*kind) for each, kind in zip(gradients, kinds, strict=True))
        return [gradient]

    output, node = x.alias(), tape.record([x], backward)
    for slot, each in enumerate((output, *others)):
        each.node, each.slot = node, slot
    if node:
        node.gradients = [None] * (1 + len(others))
    for name, each in zip(names, others, strict=True):
        setattr(results, name, each)
    return output
