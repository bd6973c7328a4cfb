"""from_pretrained, then peft's preparation and adapters."""

from dataclasses import replace
from math import prod

from vramfit.memory.timeline import RANK, WINDOWS, Shape
from vramfit.models.modules import Module
from vramfit.peak_model.network import Group, Network, Weights, parameter
from vramfit.peak_model.projections import dora_weight_norm
from vramfit.peak_model.quantization import quantize
from vramfit.peak_model.tape import Tape, Tensor
from vramfit.run.options import Run
from vramfit.units import ITEM_BYTES

_WINDOW = WINDOWS[0]


def _is_quantized(module: Module, run: Run) -> bool:
    return run.method == "qlora" and module.kind == "linear" and module.group != "head"


def warm_up_bytes(network: Network) -> int:
    """caching_allocator_warmup runs under a device map, which quantization implies and TRL sets."""
    run, behaviours = network.tape.run, network.tape.behaviours
    if not behaviours.loading_warms_allocator or not (run.method == "qlora" or run.trainer == "trl"):
        return 0
    total = 0.0
    for weights, count in network.counted():
        module = weights.module
        total += count * module.parameters * ITEM_BYTES[run.dtype]
        if _is_quantized(module, run) and behaviours.warm_up_counts_quantized_bytes:
            total -= count * prod(module.shape) * (ITEM_BYTES[run.dtype] - (1 if run.quant == "int8" else 0.5))
    halved = run.method == "qlora" and not behaviours.warm_up_counts_quantized_bytes
    return int(total / 2 if halved else total)


def load_weights(network: Network, *, trainable: bool) -> None:
    """Tensors arrive in the order of their names: the head, the embedding, the layers, the final norm."""
    tape, run, spec = network.tape, network.tape.run, network.spec

    def by_name(group: Group, *, head: bool = False) -> Group:
        ordered = sorted(group.modules.items(), key=lambda item: item[1].module.path)
        return Group(group.layers, {role: each for role, each in ordered if (each.module.group == "head") == head})

    def load(weights: Weights) -> None:
        module = weights.module
        if module.bias:
            label = f"{module.name} bias"
            weights.bias = parameter(tape, label, module.shape[:1], run.dtype, "weights", trainable=trainable)
        if _is_quantized(module, run):
            weights.quantized = quantize(tape, module.name, module.shape)
        elif not module.tied:
            label = f"{module.name} weight"
            weights.weight = parameter(tape, label, module.shape, run.dtype, "weights", trainable=trainable)

    if run.double_quant and not spec.prequantized:  # bitsandbytes keeps the original that each weight copies
        network.buffers.append(tape.hold("8-bit code", (256,), "fp32", "weights"))
    for group in (by_name(network.after, head=True), *map(by_name, (network.before, *network.layers, network.after))):
        tape.enter(_WINDOW, group.layers)
        for weights in group.modules.values():
            load(weights)
    for weights in network.each(_WINDOW, network.unused) if network.unused else ():
        load(weights)
    for weights in network.after.modules.values():
        if weights.module.tied:
            weights.weight = network.before["embed"].weight

    frequencies = ((spec.rotary_dim or spec.head_size) // 2,)
    tables = spec.rotary_tables * (2 if tape.behaviours.rotary_keeps_original_frequencies else 1)
    network.buffers += [tape.hold("rotary frequencies", frequencies, "fp32", "weights") for _ in range(tables)]
    if spec.embedding_scale:
        network.buffers.append(tape.hold("embedding scale", (1,), run.dtype, "weights"))


def _convert(tensor: Tensor | None, dtype: str, category: str = "weights") -> None:
    """param.data = param.data.to(dtype): both copies are alive for a moment."""
    if tensor and tensor.dtype != dtype:
        tensor.storage, tensor.dtype = tensor.tape.hold(tensor.label, tensor.shape, dtype, category), dtype


def prepare_quantized(network: Network) -> None:
    """prepare_model_for_kbit_training, and what a trainer takes back of it."""
    tape, run = network.tape, network.tape.run
    widens_all = run.kbit_prep == "all" or (run.kbit_prep == "norms" and run.trainer in ("trl", "axolotl"))
    for weights in network.each(_WINDOW):
        if widens_all or (run.kbit_prep == "norms" and weights.module.kind == "norm"):
            _convert(weights.weight, "fp32")
            _convert(weights.bias, "fp32")
    if widens_all and tape.behaviours.kbit_prep_empties_cache:
        tape.recorder.empty_cache()
    for weights in network.each(_WINDOW):
        if run.kbit_prep == "norms" and weights.module.kind != "norm":
            _convert(weights.weight, run.dtype)
            _convert(weights.bias, run.dtype)
        if weights.quantized and run.compute_dtype and weights.module.group != "other":
            _convert(weights.bias, run.compute_dtype)  # Linear4bit does so in its first forward


def add_adapters(network: Network) -> None:
    tape, run = network.tape, network.tape.run
    for weights in network.each(_WINDOW):
        module = weights.module
        if any(map(module.matches, run.modules_to_save or ())):
            _train_a_copy(tape, weights)
        elif module.kind in ("linear", "embedding") and any(map(module.matches, run.lora_targets or ())):
            _add_lora(tape, weights)
    # Adapters start in their base layer's dtype. peft then widens them all, and a trainer may narrow them again.
    for weights in network.each(_WINDOW) if tape.behaviours.adapters_are_upcast else ():
        for adapter in weights.adapters():
            _convert(adapter, "fp32", "adapters")
    narrows_all = run.trainer == "trl" and run.method == "qlora" and run.adapter_dtype == "bf16"
    for weights in network.each(_WINDOW):
        for each in weights.trainable() if narrows_all else weights.adapters():
            _convert(each, run.adapter_dtype or run.dtype, "adapters")


def _add_lora(tape: Tape, weights: Weights) -> None:
    module, dtype = weights.module, weights.weight.dtype if weights.weight else tape.run.compute_dtype or "fp32"
    outputs, inputs = module.shape if module.kind == "linear" else reversed(module.shape)

    def adapter(name: str, shape: Shape) -> Tensor:
        return parameter(tape, f"{module.name} {name}", shape, dtype, "adapters", trainable=True)

    weights.lora_a, weights.lora_b = adapter("lora_A", (RANK, inputs)), adapter("lora_B", (outputs, RANK))
    if tape.run.dora:
        with tape.grad_mode(False):
            dora_weight_norm(weights, tape.new("DoRA's B × A", module.shape, dtype, "temporaries"))
        weights.magnitude = adapter("DoRA magnitude", (outputs,))


def _train_a_copy(tape: Tape, weights: Weights) -> None:
    """ModulesToSaveWrapper keeps the frozen original too, and a tied head's copy is no longer tied."""

    def trainable_copy(original: Tensor | None, part: str) -> Tensor | None:
        if original is None:
            return None
        label = f"{weights.module.name} trained {part}"
        return parameter(tape, label, original.shape, original.dtype, "adapters", trainable=True)

    weights.frozen = replace(weights)
    weights.weight, weights.bias = trainable_copy(weights.weight, "weight"), trainable_copy(weights.bias, "bias")
