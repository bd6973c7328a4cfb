"""The optimizer step: the state that its first call creates, and the temporaries of every call."""

from collections.abc import Iterator
from math import inf

from vramfit.memory.timeline import Shape
from vramfit.peak_model.dims import blocks_of, sized
from vramfit.peak_model.network import Network, Weights, leaf_of
from vramfit.peak_model.tape import Storage, Tape, Tensor

WINDOW = "optimizer_step"
_MOMENTS = ("first moment", "second moment")
_LEAST_8BIT = 4096  # bitsandbytes keeps 32-bit state for a smaller tensor
_LEAST_PAGED = 100_000  # and never pages one smaller than this


def _with_gradients(weights: Weights) -> list[Tensor]:
    return [each for each in weights.trainable() if leaf_of(each).grad]


def optimizer_step(network: Network) -> list[Storage]:
    """Clip, update and drop the gradients. Returns the optimizer's state."""
    tape = network.tape
    tape.enter(WINDOW)
    if tape.run.trainer != "manual":
        norms = [
            tape.hold("gradient norm", (1,), each.dtype)
            for weights in network.each(WINDOW)
            for each in _with_gradients(weights)
        ]
        _total = [tape.hold(label, (1,), "fp32") for label in ("stacked gradient norms", "total gradient norm")]
        del norms, _total
    if tape.run.optimizer == "sgd":  # without momentum, as Trainer builds it
        state = []
    elif tape.run.optimizer == "adafactor":
        state = _adafactor(network)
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
            exempt = network.tape.run.trainer != "manual" and (each is weights.bias or weights.module.kind == "norm")
            (rest if exempt else decayed).add(each)
    return [group for group in (decayed, rest) if group]


def _members(network: Network, group: set[Tensor]) -> Iterator[Tensor]:
    return (each for weights in network.each(WINDOW) for each in weights.trainable() if each in group)


def _torch_adamw(network: Network) -> list[Storage]:
    tape = network.tape
    fused = tape.run.optimizer == "adamw_torch_fused"
    state = []
    for group in _parameter_groups(network):
        for each in _members(network, group):
            if fused:
                state.append(tape.hold("step count", (1,), "fp32", "optimizer"))
            state += [tape.hold(f"{each.label} {moment}", each.shape, each.dtype, "optimizer") for moment in _MOMENTS]
        if not fused:  # _multi_tensor_adam takes the root of a whole group's second moments at once
            roots = [
                tape.hold(f"{each.label} update denominator", each.shape, each.dtype)
                for each in _members(network, group)
            ]
            del roots
    return state


def _bitsandbytes_adamw(network: Network) -> list[Storage]:
    """Its kernels update in place. Which state is 8-bit or paged depends on each tensor's size."""
    tape, run = network.tape, network.tape.run
    in_8bit = run.optimizer.endswith("8bit")
    state = [tape.hold("8-bit state code", (256,), "fp32", "optimizer") for _ in _MOMENTS if in_8bit]
    for weights in network.each(WINDOW):
        for each in _with_gradients(weights):
            is_table = weights.module.kind == "embedding" and each is weights.weight
            overridden = is_table and run.trainer != "manual" and tape.behaviours.embeddings_keep_32bit_state
            for moment in _MOMENTS:
                state += _bitsandbytes_moment(tape, f"{each.label} {moment}", each.shape, in_8bit and not overridden)
    return state


def _bitsandbytes_moment(tape: Tape, label: str, shape: Shape, in_8bit: bool) -> list[Storage]:
    paged_from = _LEAST_PAGED if tape.run.optimizer.startswith("paged") else inf
    dtype, least = ("uint8", _LEAST_8BIT) if in_8bit else ("fp32", 0)
    parts = [tape.hold(label, shape, dtype, "optimizer", present=sized(shape, least, paged_from))]
    if paged_from < inf:
        parts.append(tape.hold(label, shape, dtype, "optimizer", place="paged", present=sized(shape, paged_from, inf)))
    if in_8bit:
        blocks = (blocks_of(shape, 256 if tape.behaviours.optimizer_blocks_are_small else 2048),)
        parts.append(tape.hold(f"{label} scales", blocks, "fp32", "optimizer", present=sized(shape, least, inf)))
        parts.append(tape.hold(label, shape, "fp32", "optimizer", present=sized(shape, 0, least)))
    return parts


def _adafactor(network: Network) -> list[Storage]:
    """transformers' Adafactor works through one tensor at a time, in fp32."""
    tape = network.tape
    state: list[Storage] = []
    for group in _parameter_groups(network):
        # The loop's variables outlive each turn, so one tensor's temporaries meet the next one's.
        _gradient = _weight = _update = None
        for each in _members(network, group):
            label, shape, narrow = each.label, each.shape, each.dtype != "fp32"
            _gradient = None
            _gradient = tape.hold(f"{label} gradient", shape, "fp32") if narrow else None
            factors = [shape[:-1], (*shape[:-2], shape[-1])] if len(shape) > 1 else [shape]
            state += [tape.hold(f"{label} second moment", factor, "fp32", "optimizer") for factor in factors]
            state.append(tape.hold(f"{label} RMS", (1,), "fp32", "optimizer"))
            _weight = None
            _weight = tape.hold(label, shape, "fp32") if narrow else None
            squares = tape.hold(f"{label} update", shape, "fp32")
            _update = tape.hold(f"{label} update", shape, "fp32")
            del squares
            _roots = [
                tape.hold(f"{label} second moment's root", factor, "fp32") for factor in factors if len(shape) > 1
            ]
            _update = tape.hold(f"{label} update", shape, "fp32")
            del _roots
        tape.enter(WINDOW)
    return state
