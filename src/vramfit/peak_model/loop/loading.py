"""from_pretrained: the weights reach the card."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import WINDOWS
from vramfit.models.weights.modules import Module
from vramfit.peak_model.core.tape import Storage, Tape
from vramfit.peak_model.formats.record import quantize
from vramfit.peak_model.layers.network import Group, Network, Weights, parameter
from vramfit.peak_model.loop.buffers import load_buffers
from vramfit.run.checkpoint import (
    expert_conversion,
    is_kept_wide,
    is_prequantized,
    is_quantized,
    transposes_on_card,
    unknown_skipped_bytes,
    warms_allocator,
)
from vramfit.units import ITEM_BYTES

_WINDOW = WINDOWS[0]


def _is_quantized(module: Module, network: Network) -> bool:
    return network.spec is network.tape.job.model.spec and is_quantized(network.tape.job, module)


def warm_up_bytes(network: Network, card: int = 0) -> int:
    """The block that caching_allocator_warmup reserves."""
    run, behaviours, format = network.tape.run, network.tape.behaviours, network.tape.job.format
    if not warms_allocator(network.tape.job):
        return 0
    total = 0.0
    for weights, count in network.counted():
        module = weights.module
        if weights.card != card:
            continue
        total += count * module.parameters * ITEM_BYTES[run.dtype]
        if format and _is_quantized(module, network) and behaviours.warm_up_counts_quantized_bytes:
            total -= count * prod(module.shape) * (ITEM_BYTES[run.dtype] - (run.quant_bits or format.bits) / 8)
    halved = run.method == "qlora" and not behaviours.warm_up_counts_quantized_bytes
    return int(total / 2 if halved else total)


def _in_checkpoint_order(network: Network) -> list[Group]:
    """Tensors arrive in the order of their names. Each module outside the layers is a group of its own."""

    def path_of(module: Module) -> str:
        renamed = module.former_names and network.tape.history.head_has_former_name
        return module.former_names[0] if renamed else module.path

    def by_name(group: Group) -> Group:
        return replace(group, modules=dict(sorted(group.modules.items(), key=lambda item: item[1].module.path)))

    def ordered(groups: Iterable[Group]) -> list[Group]:
        parts: list[Group] = []
        for group in groups:
            alone = (Group((), {role: each}, path_of(each.module)) for role, each in group.modules.items())
            parts += [by_name(group)] if group.layers else alone
        return sorted(parts, key=lambda part: part.list_path)

    return [*ordered([network.before, network.after, *network.layers]), *ordered(network.towers)]


def _arriving(network: Network) -> Iterator[Weights]:
    tape, list_path = network.tape, None
    for group in _in_checkpoint_order(network):
        if group.list_path != list_path or not group.list_path:
            tape.enter(_WINDOW)
        list_path = group.list_path
        tape.enter(_WINDOW, group.layers)
        yield from network.modules_of(group)
    tape.enter(_WINDOW)
    tape.card = 0


def _unquantized(tape: Tape, module: Module) -> Storage:
    return tape.hold(f"{module.name} weight before quantization", module.shape, tape.run.dtype)


def _quantize(network: Network, weights: Weights, whole: Storage | None) -> None:
    """`whole` is held until its parts are made. A checkpoint that is already quantized has none."""
    tape, module = network.tape, weights.module
    transposed = whole and network.spec.conv1d and transposes_on_card(tape.job)
    with keep_alive(transposed and tape.hold(f"{module.name} weight, transposed", module.shape, tape.run.dtype)):
        weights.quantized = quantize(tape, module.name, module.shape)


def _load(network: Network, weights: Weights, *, trainable: bool) -> None:
    """What is not quantized of one module."""
    tape, run, module = network.tape, network.tape.run, weights.module
    keeps_wide = run.dtype == "fp16" or (run.method == "qlora" and tape.history.quantizing_keeps_modules_wide)
    always_wide = module.role == "router" and network.spec.routing.startswith("wide")
    dtype = "fp32" if always_wide or (keeps_wide and is_kept_wide(module, network.spec)) else run.dtype
    if module.bias:
        weights.bias = parameter(tape, f"{module.name} bias", module.shape[:1], dtype, "weights", trainable=trainable)
    if not (module.tied or _is_quantized(module, network)):
        with keep_alive(module.group == "experts" and _convert_experts(tape, module)):
            label = f"{module.name} weight"
            weights.weight = parameter(tape, label, module.shape, dtype, "weights", trainable=trainable)


def _convert_experts(tape: Tape, module: Module) -> list[Storage]:
    conversion = expert_conversion(tape.job, module.shape)
    held = [tape.hold(*each) for each in conversion.held]
    with keep_alive([tape.hold(*each) for each in conversion.passing]):
        return held


def load_weights(network: Network, *, trainable: bool) -> None:
    tape, run, spec = network.tape, network.tape.run, network.spec
    # bitsandbytes keeps the original that each weight copies, once for the process.
    if run.double_quant and not spec.prequantized and not tape.prefix:
        network.buffers.append(tape.hold("8-bit code", (256,), "fp32", "weights"))
    saved = is_prequantized(tape.job)
    for weights in _arriving(network):
        _load(network, weights, trainable=trainable)
        if _is_quantized(weights.module, network):
            with keep_alive(weights.module.group == "experts" and not saved and _convert_experts(tape, weights.module)):
                _quantize(network, weights, None if saved else _unquantized(tape, weights.module))
    for weights in (*network.before.modules.values(), *network.after.modules.values()):
        if weights.module.tied:
            weights.weight = network.before["embed"].weight
    extra_bytes, is_known = unknown_skipped_bytes(tape.job)
    if extra_bytes and is_known and spec is tape.job.model.spec:
        network.buffers.append(tape.hold("modules left in 16 bits", (extra_bytes,), "uint8", "weights"))
    load_buffers(network, _WINDOW)
