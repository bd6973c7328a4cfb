"""The optimizer step: the state that its first call creates, and the temporaries of every call."""

from collections.abc import Iterator
from functools import cache
from math import inf
from typing import Any

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.options.declared import Run
from vramfit.peak_model.core.dims import blocks_of, count_at, sized
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.network import Network, Weights, leaf_of

WINDOW = "optimizer_step"
_MOMENTS = ("first moment", "second moment")
_TORCHAO = {"adamw_torch_8bit": (8, 256), "adamw_torch_4bit": (4, 128)}  # bits, and the block that shares a scale
_LEAST_8BIT = 4096  # bitsandbytes keeps 32-bit state for a smaller tensor
_LEAST_PAGED = 100_000  # and never pages one smaller than this


def _with_gradients(weights: Weights) -> list[Tensor]:
    return [each for each in weights.trainable() if leaf_of(each).grad]


def optimizer_step(network: Network) -> list[Storage]:
    """Clip, update and drop the gradients. Returns the optimizer's state."""
    tape = network.tape
    tape.enter(WINDOW)
    if not tape.trainer.bare_loop:
        norms = [
            tape.hold("gradient norm", (1,), each.dtype)
            for weights in network.each(WINDOW)
            for each in _with_gradients(weights)
        ]
        briefly([tape.hold(label, (1,), "fp32") for label in ("stacked gradient norms", "total gradient norm")])
        del norms
    if tape.run.optimizer == "sgd":  # without momentum, as Trainer builds it
        state = []
    elif tape.run.optimizer == "adafactor":
        state = _adafactor(network)
    elif tape.run.optimizer in _TORCHAO:
        state = _torchao_adamw(network)
    elif tape.run.optimizer.startswith("adamw_torch"):
        state = _torch_adamw(network)
    else:
        state = _bitsandbytes_adamw(network)
    for weights in network.each(WINDOW):
        for each in weights.trainable():
            leaf_of(each).grad = None
    return state


def _parameter_groups(network: Network) -> list[set[Tensor]]:
    """Trainer puts biases and norms in a second group, without weight decay."""
    decayed: set[Tensor] = set()
    rest: set[Tensor] = set()
    for weights, _ in network.counted():
        for each in _with_gradients(weights):
            exempt = not network.tape.trainer.bare_loop and (each is weights.bias or weights.module.kind == "norm")
            (rest if exempt else decayed).add(each)
    return [group for group in (decayed, rest) if group]


def _in(group: set[Tensor], weights: Weights) -> list[Tensor]:
    return [each for each in weights.trainable() if each in group]


def _members(
    network: Network, group: set[Tensor], bound: dict[str, Any] | None = None
) -> Iterator[tuple[Weights, Tensor]]:
    """`bound` is emptied after each layer where layers differ, since one that stands for many cannot free another's."""
    trained = {
        tuple(
            (each.label, each.shape, each.dtype) for weights in layer.modules.values() for each in _in(group, weights)
        )
        for layer in network.layers
    }
    alike = not network.towers and len(trained) == 1
    for layer in network.groups(WINDOW):
        yield from ((weights, each) for weights in network.modules_of(layer) for each in _in(group, weights))
        if bound and not (alike or network.spec.decoder_layers):
            bound.clear()


def state_of(tape: Tape, weights: Weights, each: Tensor) -> list[Storage]:
    """What the optimizer keeps for one of the module's parameters."""
    run, label, shape = tape.run, each.label, each.shape
    if run.optimizer == "sgd":
        return []
    if run.optimizer == "adafactor":
        moments = [tape.hold(f"{label} second moment", factor, "fp32", "optimizer") for factor in _factors(shape)]
        return [*moments, tape.hold(f"{label} RMS", (1,), "fp32", "optimizer")]
    if run.optimizer in _TORCHAO:
        return [part for moment in _MOMENTS for part in _torchao_moment(tape, f"{label} {moment}", each)]
    if not uses_bitsandbytes(run):
        state = [tape.hold("step count", (1,), "fp32", "optimizer")] if run.optimizer == "adamw_torch_fused" else []
        return state + [tape.hold(f"{label} {moment}", shape, each.dtype, "optimizer") for moment in _MOMENTS]
    is_table = weights.module.kind == "embedding" and each is weights.weight
    overridden = is_table and not tape.trainer.bare_loop and tape.behaviours.embeddings_keep_32bit_state
    in_8bit = run.optimizer.endswith("8bit") and not overridden
    return [part for moment in _MOMENTS for part in _bitsandbytes_moment(tape, f"{label} {moment}", shape, in_8bit)]


def uses_bitsandbytes(run: Run) -> bool:
    return run.optimizer.endswith("bit") and run.optimizer not in _TORCHAO


def _torch_adamw(network: Network) -> list[Storage]:
    tape = network.tape
    state = []
    for group in _parameter_groups(network):
        for weights, each in _members(network, group):
            state += state_of(tape, weights, each)
        if tape.run.optimizer == "adamw_torch_fused":
            continue
        if tape.run.optimizer_foreach:  # _multi_tensor_adam takes the root of a whole group's second moments at once
            roots = [_denominator(each) for _, each in _members(network, group)]
            del roots
        else:
            _update_one_by_one(network, group)
    return state


def _denominator(each: Tensor) -> Storage:
    return each.tape.hold(f"{each.label} update denominator", each.shape, each.dtype)


def _update_one_by_one(network: Network, group: set[Tensor]) -> None:
    """_single_tensor_adam divides the root into a second tensor, while it still has the last turn's denominator."""
    bound: dict[str, Storage] = {}
    for _, each in _members(network, group, bound):
        root = network.tape.hold(f"{each.label} second moment's root", each.shape, each.dtype)
        bound["denominator"] = _denominator(each)
        del root


def _bitsandbytes_adamw(network: Network) -> list[Storage]:
    """Its kernels update in place. Which state is 8-bit or paged depends on each tensor's size."""
    tape = network.tape
    in_8bit = tape.run.optimizer.endswith("8bit")
    state = [tape.hold("8-bit state code", (256,), "fp32", "optimizer") for _ in _MOMENTS if in_8bit]
    for weights in network.each(WINDOW):
        for each in _with_gradients(weights):
            state += state_of(tape, weights, each)
    return state


def _bitsandbytes_moment(tape: Tape, label: str, shape: Shape, in_8bit: bool) -> list[Storage]:
    # Optimizer8bit.load_state_dict moves a checkpoint's state to the card as ordinary tensors.
    paged_from = _LEAST_PAGED if tape.run.optimizer.startswith("paged") and not tape.run.resume else inf
    dtype, least = ("uint8", _LEAST_8BIT) if in_8bit else ("fp32", 0)
    parts = [tape.hold(label, shape, dtype, "optimizer", present=sized(shape, least, paged_from))]
    if paged_from < inf:
        parts.append(tape.hold(label, shape, dtype, "optimizer", place="paged", present=sized(shape, paged_from, inf)))
    if in_8bit:
        blocks = (blocks_of(shape, 256 if tape.behaviours.optimizer_blocks_are_small else 2048),)
        parts.append(tape.hold(f"{label} scales", blocks, "fp32", "optimizer", present=sized(shape, least, inf)))
        parts.append(tape.hold(label, shape, "fp32", "optimizer", present=sized(shape, 0, least)))
    return parts


def _torchao_moment(tape: Tape, label: str, weight: Tensor) -> list[Storage]:
    """A tensor that is small, or that its blocks do not divide, keeps a plain moment."""
    (bits, block), shape = _TORCHAO[tape.run.optimizer], weight.shape
    parts: list[tuple[str, int | Dim, str]] = [
        (label, blocks_of(shape, 8 // bits), "uint8"),
        (f"{label} scales", blocks_of(shape, block), "fp32"),
        (f"{label} code", 2**bits, "fp32"),
    ]
    held = [
        tape.hold(name, (size,), dtype, "optimizer", present=_in_blocks(shape, block, True))
        for name, size, dtype in parts
    ]
    return [*held, tape.hold(label, shape, weight.dtype, "optimizer", present=_in_blocks(shape, block, False))]


@cache
def _in_blocks(shape: Shape, block: int, wanted: bool) -> Dim:
    return Dim(lambda point: ((count := count_at(shape, point)) >= _LEAST_8BIT and not count % block) == wanted)


def _torchao_adamw(network: Network) -> list[Storage]:
    """One compiled update for each tensor. A block's scale needs all its new values, so both moments exist in fp32."""
    state = []
    for weights in network.each(WINDOW):
        for each in _with_gradients(weights):
            state += state_of(network.tape, weights, each)
            briefly([network.tape.hold(f"{each.label} {moment}, updated", each.shape, "fp32") for moment in _MOMENTS])
    return state


def _factors(shape: Shape) -> list[Shape]:
    return [shape[:-1], (*shape[:-2], shape[-1])] if len(shape) > 1 else [shape]


def _adafactor(network: Network) -> list[Storage]:
    """transformers' Adafactor works through one tensor at a time, in fp32."""
    tape = network.tape
    state: list[Storage] = []
    bound: dict[str, object] = {}
    for group in _parameter_groups(network):
        bound.clear()  # The loop's variables outlive each turn, so one tensor's temporaries meet the next one's.
        for weights, each in _members(network, group, bound):
            label, shape, narrow = each.label, each.shape, each.dtype != "fp32"
            bound["gradient"] = None
            bound["gradient"] = narrow and tape.hold(f"{label} gradient", shape, "fp32")
            state += state_of(tape, weights, each)
            bound["weight"] = None
            bound["weight"] = narrow and tape.hold(label, shape, "fp32")
            with keep_alive(tape.hold(f"{label} update", shape, "fp32")):  # the squares
                bound["update"] = tape.hold(f"{label} update", shape, "fp32")
            factors = _factors(shape) if len(shape) > 1 else []
            with keep_alive([tape.hold(f"{label} second moment's root", factor, "fp32") for factor in factors]):
                bound["update"] = tape.hold(f"{label} update", shape, "fp32")
        tape.enter(WINDOW)
    return state
