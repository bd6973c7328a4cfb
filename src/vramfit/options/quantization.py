"""The options of quantized weights: those that the user chooses, and those that a checkpoint fixes."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS, SHARDS_WEIGHTS, flag
from vramfit.options.draft import Draft
from vramfit.options.formats import FORMATS
from vramfit.releases.behaviours import is_within

_OF_BITSANDBYTES = ("quant", "double_quant", "compute_dtype", "quantize_experts", "upcast_linears", "upcast_norms")


def is_saved_by_bitsandbytes(model: Model) -> bool:
    format = FORMATS.get(str(model.defaults.get("quant")))
    return bool(format and not format.saved_only and model.spec and model.spec.prequantized)


def saved_quantization(model: Model) -> Mapping[str, object]:
    """The quantization options that a checkpoint fixes, whatever a trainer's file says."""
    format = FORMATS.get(str(model.defaults.get("quant")))
    is_saved = (format and format.saved_only) or is_saved_by_bitsandbytes(model)
    names = ("method", "quant", "quant_bits", "quant_group", "double_quant") if is_saved else ()
    return {name: model.defaults[name] for name in names if name in model.defaults}


def over_checkpoint(model: Model, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drops the options that a quantized checkpoint overrules. On such a checkpoint, LoRA means QLoRA."""
    format = FORMATS.get(saved.get("quant", ""))
    # Asked for 16 bits, Unsloth loads the unquantized checkpoint instead.
    keeps_bits = is_saved_by_bitsandbytes(model) and given.get("method") == "lora" and given.get("trainer") != "unsloth"
    if format is None or not (format.saved_only or keeps_bits):
        return given
    if keeps_bits and given.get("strategy", "").startswith("fsdp"):  # bitsandbytes saves integers by default
        given = {"fsdp_shard_quantized": False, **given}
    if given.get("method") == "full":
        raise VramfitError(
            f"{model.name} is saved in {format.name}, which only adapters can train. Name the unquantized model."
        )
    return {option: value for option, value in given.items() if option not in ("method", *_OF_BITSANDBYTES)}


def resolve_quantization(draft: Draft) -> None:
    run = draft.run
    if run.method != "qlora":
        return
    run.quant = run.quant or "nf4"
    format = FORMATS[run.quant]
    if format.least_capability is None or draft.capacity.capability < format.least_capability:
        where = "" if format.least_capability is None else " on this card"
        draft.notes.append(
            f"{format.name} cannot be trained{where}, so the weights are counted dequantized to {run.dtype}."
        )
        vars(run).update({name: None for name, each in RUN_OPTIONS.items() if each.methods == ("qlora",)})
        run.method = "lora"
        return
    if not (is_within(run.versions.transformers, format.trains_since) or draft.behaviours.trainer_has_fp8_backward):
        raise VramfitError(
            f"transformers {run.versions.transformers} cannot train on {format.name} weights. "
            f"Use {format.trains_since} or later, or name the unquantized model."
        )
    if format.has_blocks:
        draft.default(double_quant=True, compute_dtype=run.dtype)
    elif run.double_quant:
        raise VramfitError("--double-quant applies to bitsandbytes' 4-bit weights. Drop it, or use --quant nf4.")
    else:
        run.double_quant = run.compute_dtype = None
    if format.group:
        draft.default(quant_bits=format.bits, quant_group=format.group)
    elif stray := [name for name in ("quant_bits", "quant_group") if getattr(run, name)]:
        raise VramfitError(f"{flag(stray[0])} does not apply to --quant {format.name}. Drop it.")
    if run.strategy in SHARDS_WEIGHTS:
        if not format.shardable:
            raise VramfitError(
                f"--strategy {run.strategy} cannot shard {format.name} weights. Use --quant nf4, or ddp."
            )
        draft.default(kbit_prep="none")  # a unit's weights must share one dtype, so trainers skip the upcast
