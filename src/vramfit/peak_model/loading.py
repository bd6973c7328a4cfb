"""from_pretrained, then peft's preparation and adapters."""

from dataclasses import replace
from math import prod

from vramfit.memory.timeline import LENGTH, RANK, WINDOWS, Shape
from vramfit.models.modules import Module
from vramfit.models.spec import ModelSpec
from vramfit.peak_model import ops
from vramfit.peak_model.buffers import load_buffers
from vramfit.peak_model.dims import product
from vramfit.peak_model.forward import forward
from vramfit.peak_model.network import Group, Network, Weights, parameter
from vramfit.peak_model.projections import dora_weight_norm, whole_weight
from vramfit.peak_model.quantization import quantize
from vramfit.peak_model.tape import Tape, Tensor
from vramfit.run.targets import excluded_paths
from vramfit.units import ITEM_BYTES

_WINDOW = WINDOWS[0]


def _is_kept_wide(module: Module, spec: ModelSpec) -> bool:
    """_keep_in_fp32_modules, which are also never quantized."""
    return (
        module.kind == "norm"
        if spec.kept_from_fp16 == "norms"
        else spec.kept_from_fp16 == "mlp_output" and module.role == "down"
    )


def _is_classifier(module: Module) -> bool:
    """peft trains a copy of whatever is named so, so it must not be quantized."""
    return module.role == "classifier" or "classifier" in module.path


def _is_quantized(module: Module, network: Network) -> bool:
    if network.tape.run.method != "qlora" or module.kind != "linear":
        return False
    return not (module.group == "head" or _is_classifier(module) or _is_kept_wide(module, network.spec))


def warm_up_bytes(network: Network) -> int:
    """caching_allocator_warmup runs under a device map, which quantization implies and TRL sets."""
    run, behaviours = network.tape.run, network.tape.behaviours
    if not behaviours.loading_warms_allocator or not (run.method == "qlora" or run.trainer == "trl"):
        return 0
    total = 0.0
    for weights, count in network.counted():
        module = weights.module
        total += count * module.parameters * ITEM_BYTES[run.dtype]
        if _is_quantized(module, network) and behaviours.warm_up_counts_quantized_bytes:
            total -= count * prod(module.shape) * (ITEM_BYTES[run.dtype] - (1 if run.quant == "int8" else 0.5))
    halved = run.method == "qlora" and not behaviours.warm_up_counts_quantized_bytes
    return int(total / 2 if halved else total)


def _in_checkpoint_order(network: Network) -> list[Group]:
    """Tensors arrive in the order of their names. Each module outside the layers is a group of its own."""

    def path_of(module: Module) -> str:
        renamed = module.former_names and network.tape.history.head_has_former_name
        return module.former_names[0] if renamed else module.path

    def by_name(group: Group) -> Group:
        return replace(group, modules=dict(sorted(group.modules.items(), key=lambda item: item[1].module.path)))

    outer = [
        Group((), {role: each}, path_of(each.module))
        for group in (network.before, network.after)
        for role, each in group.modules.items()
    ]
    return [
        *sorted([*outer, *map(by_name, network.layers)], key=lambda group: group.list_path),
        *map(by_name, network.unused),
    ]


def load_weights(network: Network, *, trainable: bool) -> None:
    tape, run, spec = network.tape, network.tape.run, network.spec
    # bitsandbytes keeps the original that each weight copies, once for the process.
    if run.double_quant and not spec.prequantized and not tape.prefix:
        network.buffers.append(tape.hold("8-bit code", (256,), "fp32", "weights"))
    keeps_wide = run.dtype == "fp16" or (run.method == "qlora" and tape.history.quantizing_keeps_modules_wide)
    list_path = None
    for group in _in_checkpoint_order(network):
        if group.list_path != list_path or not group.list_path:
            tape.enter(_WINDOW)
        list_path = group.list_path
        tape.enter(_WINDOW, group.layers)
        for weights in group.modules.values():
            module = weights.module
            dtype = "fp32" if keeps_wide and _is_kept_wide(module, spec) else run.dtype
            if module.bias:
                label = f"{module.name} bias"
                weights.bias = parameter(tape, label, module.shape[:1], dtype, "weights", trainable=trainable)
            if _is_quantized(module, network):
                weights.quantized = quantize(tape, module.name, module.shape)
            elif not module.tied:
                label = f"{module.name} weight"
                weights.weight = parameter(tape, label, module.shape, dtype, "weights", trainable=trainable)
    tape.enter(_WINDOW)
    for weights in (*network.before.modules.values(), *network.after.modules.values()):
        if weights.module.tied:
            weights.weight = network.before["embed"].weight
    load_buffers(network, _WINDOW)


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
        if weights.quantized and run.compute_dtype and network.runs(weights):
            _convert(weights.bias, run.compute_dtype)  # Linear4bit does so in its first forward


def _in_module_order(network: Network) -> list[Group] | None:
    """An encoder-decoder registers its decoder's embedding between its two stacks."""
    if not network.spec.decoder_layers:
        return None

    def stack(decoder: bool) -> list[Group]:
        inputs = {role: each for role, each in network.before.modules.items() if role.startswith("decoder_") == decoder}
        return [
            Group((), inputs),
            *(each for each in network.layers if network.spec.crosses(each.layers[0]) == decoder),
        ]

    return [*stack(False), *stack(True), network.after]


def add_adapters(network: Network) -> None:
    tape, run = network.tape, network.tape.run

    spared = excluded_paths(network.spec, run.lora_targets, run.lora_attn)

    def is_saved(module: Module) -> bool:
        return any(map(module.matches, run.modules_to_save or ())) or "classifier" in module.path

    for weights in network.each(_WINDOW, _in_module_order(network)):
        module = weights.module
        if (
            module.takes_adapter
            and any(map(module.matches, run.lora_targets or ()))
            and not (is_saved(module) or module.path in spared)
        ):
            _add_lora(tape, weights)
    if run.modules_to_save or run.head == "classification":
        for _ in range(2 if tape.behaviours.saved_modules_are_copied_twice else 1):
            for weights in network.each(_WINDOW):
                if is_saved(weights.module):
                    _train_a_copy(tape, weights)
    # Adapters start in their base layer's dtype. peft then widens them all, and a trainer may narrow them again.
    for weights in network.each(_WINDOW) if tape.behaviours.adapters_are_upcast else ():
        for adapter in weights.adapters():
            _convert(adapter, "fp32", "adapters")
    narrows_all = run.trainer == "trl" and run.method == "qlora" and run.adapter_dtype == "bf16"
    for weights in network.each(_WINDOW):
        for each in weights.trainable() if narrows_all else weights.adapters():
            if not (narrows_all and each is weights.magnitude):
                _convert(each, run.adapter_dtype or run.dtype, "adapters")
    if run.quant == "int8" and any(weights.quantized and weights.bias for weights, _ in network.counted()):
        _convert_int8_biases(network)


def _convert_int8_biases(network: Network) -> None:
    """Linear8bitLt gives its bias the dtype of its input, for good. A pass that takes no memory finds each one."""
    tape, run = network.tape, network.tape.run
    with tape.unrecorded(), tape.grad_mode(False), tape.autocasting(None if run.autocast == "none" else run.autocast):
        forward(network, tape.new("input ids", (1, LENGTH), "int64"))
    for weights in network.each(_WINDOW):
        if weights.quantized and weights.quantized.input_dtype:
            _convert(weights.bias, weights.quantized.input_dtype)


def _add_lora(tape: Tape, weights: Weights) -> None:
    compute_dtype = tape.run.compute_dtype if tape.behaviours.adapters_start_in_compute_dtype else None
    module, dtype = weights.module, weights.weight.dtype if weights.weight else compute_dtype or "fp32"
    *experts, outputs, inputs = reversed(module.shape) if module.kind == "embedding" else module.shape
    # Each expert has an adapter. Where two projections were fused, peft doubles the rank.
    rank = product(RANK, experts[0] * max(1, len(module.former_names))) if experts else RANK

    def adapter(name: str, shape: Shape) -> Tensor:
        return parameter(tape, f"{module.name} {name}", shape, dtype, "adapters", trainable=True)

    weights.lora_a, weights.lora_b = adapter("lora_A", (rank, inputs)), adapter("lora_B", (outputs, rank))
    if tape.run.dora:
        with tape.grad_mode(False):
            _measure_magnitude(tape, weights, dtype)
        weights.magnitude = adapter("DoRA magnitude", (outputs,))


def _measure_magnitude(tape: Tape, weights: Weights, dtype: str) -> None:
    """DoraLinearLayer.update_layer, which multiplies fp16 factors in fp32."""
    wide = "fp32" if dtype == "fp16" else dtype
    _factors = [ops.cast(each, wide) for each in weights.adapters()]
    weight = whole_weight(tape, weights)
    dora_weight_norm(weight, ops.cast(tape.new("DoRA's B × A", weights.module.shape, wide, "temporaries"), dtype))


def _train_a_copy(tape: Tape, weights: Weights) -> None:
    """ModulesToSaveWrapper keeps the frozen original too, and a tied head's copy is no longer tied."""

    def trainable_copy(original: Tensor | None, part: str) -> Tensor | None:
        if original is None:
            return None
        label = f"{weights.module.name} trained {part}"
        return parameter(tape, label, original.shape, original.dtype, "adapters", trainable=True)

    weights.frozen = weights.frozen or replace(weights)
    weights.weight, weights.bias = trainable_copy(weights.weight, "weight"), trainable_copy(weights.bias, "bias")
