"""What peft and the trainer do to a loaded model: conversions, adapters and trained copies."""

from collections.abc import Iterable
from dataclasses import replace

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import LENGTH, RANK, WINDOWS, Shape
from vramfit.models.weights.modules import Module
from vramfit.options.targets import excluded_paths, is_frozen_tower
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import product
from vramfit.peak_model.core.tape import Tape, Tensor
from vramfit.peak_model.layers.network import Group, Network, Weights, parameter
from vramfit.peak_model.layers.parameters import whole_weight
from vramfit.peak_model.layers.projections import dora_weight_norm
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.objectives.forward import forward
from vramfit.trainers.record import Cast, Parameter

_WINDOW = WINDOWS[0]


def _convert(tensor: Tensor | None, dtype: str, category: str = "weights") -> None:
    """param.data = param.data.to(dtype): both copies are alive for a moment."""
    if tensor and tensor.dtype != dtype:
        tensor.storage, tensor.dtype = tensor.tape.hold(tensor.label, tensor.shape, dtype, category), dtype


def _described(weights: Weights, tensor: Tensor) -> Parameter:
    module, trained = weights.module, tensor.node is not None
    if tensor in weights.adapters():
        return Parameter(module.name, "magnitude" if tensor is weights.magnitude else "adapter", trained)
    if module.kind == "norm" or module.kind == "embedding":
        return Parameter(module.name, module.kind, trained)
    return Parameter(module.name, "head" if module.group == "head" else "other", trained)


def apply_casts(network: Network, casts: Iterable[Cast]) -> None:
    for cast in casts:
        for weights in network.each(_WINDOW):
            for each in weights.parameters():
                if cast.selects(_described(weights, each)):
                    _convert(each, cast.dtype, each.storage.kind.category)


def prepare_quantized(network: Network) -> None:
    """prepare_model_for_kbit_training, and what a trainer takes back of it."""
    tape, run = network.tape, network.tape.run
    upcasts_all = run.kbit_prep == "all" or (run.kbit_prep == "norms" and tape.trainer.undoes_kbit_upcast)
    for weights in network.each(_WINDOW):
        if upcasts_all or (run.kbit_prep == "norms" and weights.module.kind == "norm"):
            _convert(weights.weight, "fp32")
            _convert(weights.bias, "fp32")
    if upcasts_all and tape.behaviours.kbit_prep_empties_cache:
        tape.recorder.empty_cache()
    for weights in network.each(_WINDOW):
        if run.kbit_prep == "norms" and weights.module.kind != "norm":
            _convert(weights.weight, run.dtype)
            _convert(weights.bias, run.dtype)
    _convert_4bit_biases(network)


def _convert_4bit_biases(network: Network) -> None:
    """Linear4bit does so in its first forward."""
    if dtype := network.tape.run.compute_dtype:
        for weights in network.each(_WINDOW):
            if weights.quantized and network.runs(weights):
                _convert(weights.bias, dtype)


def prepare_for_training(network: Network) -> None:
    job = network.tape.job
    if job.run.method == "qlora":
        prepare_quantized(network)
    apply_casts(network, job.casts_before_adapters())
    if job.run.method != "full":
        add_adapters(network)
    for weights, _ in network.counted():
        for each in weights.parameters() if is_frozen_tower(weights.module, job.run.train_vision) else ():
            each.node = None
    apply_casts(network, job.casts_after_adapters())
    _convert_4bit_biases(network)
    if any(each.quantized and each.quantized.format.bias_follows_input and each.bias for each, _ in network.counted()):
        _convert_biases_to_inputs(network)


def _in_module_order(network: Network) -> list[Group] | None:
    """An encoder-decoder registers its decoder's embedding between its two stacks."""
    if not network.spec.decoder_layers:
        return None

    def stack(decoder: bool) -> list[Group]:
        inputs = {role: each for role, each in network.before.modules.items() if role.startswith("decoder_") == decoder}
        return [
            Group((), inputs),
            *(each for each in network.layers if each.spec.crosses == decoder),
        ]

    return [*stack(False), *stack(True), network.after]


def add_adapters(network: Network) -> None:
    tape, run = network.tape, network.tape.run

    spared = excluded_paths(network.spec, run.lora_targets, run.lora_attn)

    def is_saved(module: Module) -> bool:
        return (
            any(map(module.matches, run.modules_to_save or ())) or "classifier" in module.path or module.role == "score"
        )

    for weights in network.each(_WINDOW, _in_module_order(network)):
        module = weights.module
        if (
            module.takes_adapter
            and any(map(module.matches, run.lora_targets or ()))
            and not (is_saved(module) or module.path in spared or is_frozen_tower(module, run.train_vision))
        ):
            _add_lora(tape, weights)
    if run.modules_to_save or run.head in ("classification", "score"):
        for _ in range(2 if tape.behaviours.saved_modules_are_copied_twice else 1):
            for weights in network.each(_WINDOW):
                if is_saved(weights.module):
                    _train_a_copy(tape, weights)
    # Adapters start in their base layer's dtype. peft then upcasts them all, and a trainer may narrow them again.
    for weights in network.each(_WINDOW) if tape.behaviours.adapters_are_upcast else ():
        for adapter in weights.adapters():
            _convert(adapter, "fp32", "adapters")
    for weights in network.each(_WINDOW):
        for each in weights.adapters():
            # TRL, the one trainer that narrows adapters to bf16 by itself, passes over DoRA's magnitudes.
            if not (
                each is weights.magnitude
                and tape.trainer.undoes_kbit_upcast
                and run.quant
                and run.adapter_dtype == "bf16"
            ):
                _convert(each, run.adapter_dtype or run.dtype, "adapters")


def _convert_biases_to_inputs(network: Network) -> None:
    """Linear8bitLt gives its bias the dtype of its input, for good. A pass that takes no memory finds each one."""
    tape, run = network.tape, network.tape.run
    with tape.unrecorded(), tape.grad_mode(False), tape.autocasting(None if run.autocast == "none" else run.autocast):
        ids = tape.new("input ids", (1, LENGTH), "int64")
        decode(network, ids, None) if run.head == "score" else forward(network, ids)
    for weights in network.each(_WINDOW):
        if weights.quantized and weights.quantized.input_dtype:
            _convert(weights.bias, weights.quantized.input_dtype)


def _add_lora(tape: Tape, weights: Weights) -> None:
    compute_dtype = tape.run.compute_dtype if tape.behaviours.adapters_start_in_compute_dtype else None
    module, dtype = weights.module, weights.weight.dtype if weights.weight else compute_dtype or "fp32"
    *experts, outputs, inputs = reversed(module.shape) if module.kind == "embedding" else module.shape
    # Each expert has an adapter. Where two projections were fused, peft doubles the rank.
    fused = max(1, sum(name in (tape.run.lora_targets or ()) for name in module.former_names))
    rank = product(RANK, experts[0] * fused) if experts else RANK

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
    with keep_alive([ops.cast(each, wide) for each in weights.adapters()]):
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
