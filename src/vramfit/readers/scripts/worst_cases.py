"""The most that a setting or a call of a script can cost, where it could not be followed."""

from typing import Any

from vramfit.doubt import Worst
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import modules_of
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.values import Unknown, Value
from vramfit.releases.behaviours import behaviours_of
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.worst_cases import COMPILED, FAKE_QUANTIZED, WORST_CASES, whole_context

# The options that have a costliest value. A batch size, a rank or an optimizer has none.
_COSTLIEST: dict[str, Any] = {
    "checkpointing": False,
    "double_quant": False,
    "dtype": "fp32",
    "compute_dtype": "fp32",
    "lora_dropout": 0.5,  # any share keeps the same tensors
    **dict.fromkeys(("dora", "neftune", "label_smoothing", "resume", "load_best_model", "kl"), True),
}
# The options with which memory only grows.
_SIZES = ("batch_size", "eval_batch_size", "sequence_len", "lora_r", "grad_accum")


def of_setting(name: str, value: Value, spec: ModelSpec | None) -> Worst | None:
    """`name` is an option's, or else a key's."""
    if spec is None:
        return None
    if name in _SIZES and isinstance(value.data, Unknown) and (most := value.data.most):
        return Worst(f"{name} could be up to {most:,}", {name: most})
    if name == "sequence_len":
        return whole_context(spec)
    if name in _COSTLIEST:
        return Worst(f"{name} could not be worked out", {name: _COSTLIEST[name]})
    return WORST_CASES.get(name)


def of_targets(name: str, found: Found, reading: Reading) -> Worst | None:
    """peft also adapts convolutions, which are not modelled, and other loaders may train a vocabulary table whole."""
    spec = reading.model.spec
    if name != "lora_targets" or spec is None or found.trainer not in ("trl", "transformers", "manual"):
        return None
    modules = modules_of(spec)
    weights = [each for each, _ in modules.counted() if each.kind != "norm"]
    if modules.towers or spec.num_experts or not all(each.takes_adapter for each in weights):
        return None
    if found.trainer == "trl" and behaviours_of(reading.versions).trl_fuses_head:  # it refuses an adapter there
        weights = [each for each in weights if each.group != "head"]
    return Worst("any module could get an adapter", {name: tuple(dict.fromkeys(each.name for each in weights))})


def of_call(name: str, found: Found) -> Worst | None:
    if name in ("torch.compile", "model.compile"):
        return COMPILED
    return found.worst.get(name, FAKE_QUANTIZED if is_torchao(name) else None)


def is_torchao(name: str) -> bool:
    return name.rpartition(".")[2] == "quantize_"
