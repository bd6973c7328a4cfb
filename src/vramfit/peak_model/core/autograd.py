"""The backward pass and gradient checkpointing, after torch/csrc/autograd and torch.utils.checkpoint."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter

from vramfit.peak_model.core.tape import TRANSPOSED, Edge, Leaf, Node, Storage, Tape, Tensor


def backward(output: Tensor, gradient: Tensor) -> None:
    """Run the graph's nodes from the newest to the oldest. A leaf runs as soon as all its gradients are in."""
    if output.node is None:
        return
    tape, card = output.tape, output.tape.card
    nodes, waiting = _graph(output.node)
    output.node.gradients[output.slot] = gradient.alias()
    filled = {output.node}
    with tape.grad_mode(False):
        for node in sorted(nodes, key=attrgetter("order"), reverse=True):
            tape.enter(*node.region)
            tape.card = node.card
            filled.discard(node)
            results = _run(tape, node)
            for index, edge in enumerate(node.edges):
                if edge and results[index]:
                    _accumulate(tape, edge, results, index, filled)
            for edge in node.edges:
                if edge and isinstance(edge.node, Leaf):
                    waiting[edge.node] -= 1
                    if not waiting[edge.node]:
                        filled.discard(edge.node)
                        _store(tape, edge, edge.node)
    tape.card = card


def _graph(root: Node) -> tuple[list[Node], dict[Leaf, int]]:
    nodes, seen = [root], {root}
    waiting: dict[Leaf, int] = {}
    for node in nodes:
        for edge in node.edges:
            if edge is None:
                continue
            if isinstance(edge.node, Leaf):
                waiting[edge.node] = waiting.get(edge.node, 0) + 1
            elif edge.node not in seen:
                seen.add(edge.node)
                nodes.append(edge.node)
    return nodes, waiting


def _run(tape: Tape, node: Node) -> list[Tensor | None]:
    """call_function: compute, then fit each gradient to its input, then drop what the node held."""
    if not node.backward or not any(node.gradients):
        return [None] * len(node.edges)
    if node.recompute:
        node.recompute()
    results = list(node.backward(node.edges, *node.gradients))
    if node.recompute:  # recomputed tensors are owned by the call, not by the node
        node.saved.clear()
    for index, edge in enumerate(node.edges):
        result = results[index]
        if edge is None or result is None:
            results[index] = None
            continue
        if result.shape != edge.shape:
            result = results[index] = tape.gradient(edge, result.dtype)
        if result.dtype != edge.dtype:
            results[index] = tape.gradient(edge, layout=result.layout)
    result = None
    node.gradients = [None] * len(node.gradients)
    node.saved.clear()
    node.recompute = None
    return results


def _accumulate(tape: Tape, edge: Edge, results: list[Tensor | None], index: int, filled: set[Node]) -> None:
    """InputBuffer::add: a second gradient is added in place only into a tensor that nothing else holds."""
    arrived = edge.node.gradients
    old = arrived[edge.slot]
    if old is None:
        arrived[edge.slot] = results[index]
        filled.add(edge.node)
    else:
        holders = [each for node in filled for each in node.gradients] + results
        if old.is_view or sum(each is not None and each.storage is old.storage for each in holders) > 1:
            arrived[edge.slot] = tape.gradient(edge, layout=old.layout)
    results[index] = None


def _store(tape: Tape, edge: Edge, leaf: Leaf) -> None:
    """AccumulateGrad keeps the first gradient as it is if its strides allow, and adds later ones in place."""
    gradient, leaf.gradients[0] = leaf.gradients[0], None
    if gradient and leaf.grad is None:
        leaf.grad = gradient if gradient.dense and gradient.layout != TRANSPOSED else tape.gradient(edge)
    del gradient
    if leaf.on_gradient:
        leaf.on_gradient(leaf)


def require_gradient(x: Tensor) -> Tensor:
    """x.requires_grad_(): the graph then keeps both the tensor and its gradient."""
    if x.node is None:
        x.node = Leaf("temporaries")
        x.node.kept = x.storage
    return x


def checkpoint(function: Callable[[Tensor], Tensor], x: Tensor, mode: str | bool, kept: Tensor | None = None) -> Tensor:
    """`kept` stands for x in the second run, where x itself waits elsewhere."""
    if not mode or not x.tape.grad_enabled:
        return function(x)
    return (_reentrant if mode == "reentrant" else _nonreentrant)(function, x, kept or x)


def _reentrant(function: Callable[[Tensor], Tensor], x: Tensor, kept: Tensor) -> Tensor:
    """CheckpointFunction: forward without a graph; in backward, the whole function again and a nested pass."""
    tape, autocast = x.tape, x.tape.autocast
    saved = [kept.alias()]

    def recompute_and_backward(edges: Sequence[Edge], gradient: Tensor) -> list[Tensor | None]:
        detached = require_gradient(saved.pop())  # Gemma 4's shared keys make the new graph outlive this call
        leaf = detached.node
        assert isinstance(leaf, Leaf)
        with tape.grad_mode(True), tape.autocasting(autocast):
            output = function(detached)
        backward(output, gradient)
        return [leaf.grad]

    with tape.grad_mode(False):
        output = function(x)
    output.node = tape.record([x], recompute_and_backward)
    return output


class _AllRecomputed(Exception):
    pass


def _nonreentrant(function: Callable[[Tensor], Tensor], x: Tensor, kept: Tensor) -> Tensor:
    """The graph is built but saves nothing. The first node that needs a tensor runs the function again, only as
    far as the last op that saves one."""
    tape, autocast, outer_pack = x.tape, x.tape.autocast, x.tape.pack
    unfilled: list[list[Storage]] = []

    def refill(node: Node, saved: list[Storage]) -> None:
        node.saved = saved
        unfilled.pop().extend(saved)
        if not unfilled:
            raise _AllRecomputed

    def recompute() -> None:
        if unfilled:
            unfilled.reverse()
            tape.pack = refill
            with (
                suppress(_AllRecomputed),
                tape.changed(grad_enabled=True, recomputing=True),
                tape.autocasting(autocast),
            ):
                function(kept)
            tape.pack = outer_pack

    def drop(node: Node, saved: list[Storage]) -> None:
        unfilled.append(node.saved)
        node.recompute = recompute

    tape.pack = drop
    output = function(x)
    tape.pack = outer_pack
    return output
