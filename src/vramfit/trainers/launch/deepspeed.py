"""DeepSpeed's config, as transformers' HfTrainerDeepSpeedConfig fills it in."""

from collections.abc import Mapping
from math import prod
from typing import Any

from vramfit.documents.edit import edited_values
from vramfit.documents.keys import Keys
from vramfit.options.declared import Run
from vramfit.trainers.common.key_lists import HIGH, LOW, Unmodelled, key_list
from vramfit.trainers.common.reading import Reading, note_unknown

_BATCHES = {"train_micro_batch_size_per_gpu": "batch_size", "gradient_accumulation_steps": "grad_accum"}
_SIZES = {"zero_bucket_size": "reduce_bucket_size", "zero_overlap": "overlap_comm"}
_STAGE3_SIZES = {
    "zero_sub_group_size": "sub_group_size",
    "zero_persistence_threshold": "stage3_param_persistence_threshold",
    "zero_prefetch_size": "stage3_prefetch_bucket_size",
    "zero_max_live": "stage3_max_live_parameters",
    "zero_reuse_distance": "stage3_max_reuse_distance",
}
_TYPES = {"reduce_dtype": "communication_data_type", "zero_accum_dtype": "data_types.grad_accum_dtype"}
_GATHER = "stage3_gather_16bit_weights_on_model_save"  # without it Trainer saves shards in place of the model
_UNMODELLED: Unmodelled = {
    "torch_autocast.enabled": (LOW, "keeps the weights in fp32"),
    "data_types.param_dtype": (LOW, "sets the type of the weights"),
    "zero_optimization.offload_optimizer.super_offload": (LOW, "keeps part of the optimizer on the card"),
}
# A new config inside a trainer's file, which defers to the trainer.
_DEFERRING: dict[str, Any] = {
    **dict.fromkeys((*_BATCHES, "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}


def _is_set(keys: Keys, key: str) -> bool:
    return keys.get(key) not in (None, "auto")


def _offloads(keys: Keys, key: str) -> bool:
    return keys.has(key) and keys.choice(key, {"none": False, "cpu": True, "nvme": True}, "none")


def read_stage(reading: Reading, keys: Keys, stage_key: str, default: int, optimizer: str, weights: str) -> int:
    """Read the ZeRO stage and the two offload devices, whose keys accelerate and DeepSpeed name differently."""
    stage = keys.integer(stage_key) if _is_set(keys, stage_key) else default
    if stage not in (0, 1, 2, 3):
        raise keys.refuse(stage_key, "use 0, 1, 2 or 3.")
    assert stage is not None
    reading.take("strategy", keys, stage_key, f"zero{stage}")
    if not stage:
        return stage
    if stage < 3 and _offloads(keys, weights):
        reading.note_idle(keys, (weights,), "below stage 3")
    all_weights = stage == 3 and _offloads(keys, weights)
    if _offloads(keys, optimizer) or keys.is_on("cpu_offload"):
        reading.take("cpu_offload", keys, weights if all_weights else optimizer, "all" if all_weights else "optimizer")
    elif all_weights:
        reading.errs(keys.prefix + weights, HIGH, "offloads the weights without the optimizer")
    return stage


def _read_size(reading: Reading, zero: Keys, option: str, key: str) -> None:
    """trainer_config_finalize works out three sizes from the model's width, where they are auto."""
    key, spec = zero.first(key, key.removeprefix("stage3_")), reading.model.spec
    if zero.get(key) == "auto" and spec:
        width = spec.model_dim
        sizes = {
            "zero_bucket_size": width**2,
            "zero_prefetch_size": 0.9 * width**2,
            "zero_persistence_threshold": 10 * width,
        }
        if option in sizes:
            reading.take(option, zero, key, int(sizes[option]))
    elif _is_set(zero, key):  # at 0, as at 1, each weight is a sub-group
        reading.take(option, zero, key, min(int(zero.number(key)), 2**60) or int(option == "zero_sub_group_size"))


def _read_sizes(reading: Reading, zero: Keys, stage: int) -> None:
    _read_size(reading, zero, "zero_bucket_size", "reduce_bucket_size")
    if _is_set(zero, "overlap_comm"):
        reading.take("zero_overlap", zero, "overlap_comm", zero.boolean("overlap_comm"))
    if _is_set(zero, "contiguous_gradients") and not zero.boolean("contiguous_gradients"):
        reading.errs(zero.prefix + "contiguous_gradients", LOW, "is off, so gradients are reduced where they lie")
    if _is_set(zero, "offload_optimizer.ratio") and zero.number("offload_optimizer.ratio") < 1:
        reading.errs(zero.prefix + "offload_optimizer.ratio", LOW, "leaves part of the state on the card")
    if stage < 3:
        return
    for option, key in _STAGE3_SIZES.items():
        _read_size(reading, zero, option, key)
    gather = zero.first(_GATHER, _GATHER.removeprefix("stage3_"), _GATHER.replace("16bit", "fp16"))
    reading.take("saving", zero, gather, "full" if zero.is_on(gather) else "sharded")
    if _is_set(zero, key := "memory_efficient_linear") and not zero.boolean(key):  # zero3_linear_wrap
        reading.errs(zero.prefix + key, LOW, "is off, so autograd keeps each gathered weight until backward")
    if zero.number("zero_hpz_partition_size") > 1:
        reading.errs(zero.prefix + "zero_hpz_partition_size", LOW, "keeps a second shard of the weights")


def _note_mismatches(reading: Reading, config: Keys) -> None:
    """HfTrainerDeepSpeedConfig stops the run where a number differs from the trainer's."""
    sizes = {key: reading.known(option, 1) for key, option in _BATCHES.items()}
    if reading.known("gpus"):
        sizes["train_batch_size"] = prod(sizes.values()) * reading.known("gpus")
    for key, size in sizes.items():
        if _is_set(config, key) and config.integer(key) != size:
            reading.rejects("Trainer", f"DeepSpeed's {key} ({config.place(key)}) unless it is {size} or auto")


def read_deepspeed(reading: Reading, config: Keys, default_stage: int = 0) -> None:
    zero = config.section("zero_optimization")
    default_stage = 2 if zero.get("stage") == "auto" else default_stage  # accelerate's
    if stage := read_stage(reading, zero, "stage", default_stage, "offload_optimizer.device", "offload_param.device"):
        _read_sizes(reading, zero, stage)
    for section, dtype in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        if _is_set(config, key := f"{section}.enabled") and config.boolean(key) and reading.known("autocast") != dtype:
            reading.take("autocast", config, key, dtype)
    for option, key in _TYPES.items():
        if _is_set(config, key):
            reading.take(option, config, key, config.text(key).replace("bfp16", "bf16"))
    _note_mismatches(reading, config)
    if config.has("optimizer.type"):  # DeepSpeed then builds its own
        reading.take("optimizer", config, "optimizer.type", "adamw_torch_fused")
        if config.text("optimizer.type").lower() not in ("adam", "adamw"):
            reading.errs(config.prefix + "optimizer.type", LOW, "is estimated as Adam")
    listed = key_list("deepspeed")
    reading.note_unmodelled(config, {**_UNMODELLED, **listed.unmodelled})
    note_unknown(reading, config, listed.known, "not among DeepSpeed's keys, so it ignores that.")
    note_unknown(reading, zero, listed.within("zero_optimization"), "not among the keys of ZeRO in DeepSpeed 0.20.")


def _zero_edits(options: Mapping[str, Any], zero: Mapping[str, Any]) -> dict[str, Any]:
    stage = int(options["strategy"][-1]) if "strategy" in options else zero.get("stage")
    sizes = _SIZES | (_STAGE3_SIZES if stage == 3 else {})
    edits: dict[str, Any] = {"stage": stage} if "strategy" in options else {}
    edits |= {key: options[name] for name, key in sizes.items() if options.get(name) is not None}
    if stage == 3 and (options.get("saving") or zero.get("stage") != 3):
        bare = _GATHER.removeprefix("stage3_")
        edits[bare if bare in zero else _GATHER] = options.get("saving") != "sharded"
    if offload := options.get("cpu_offload"):
        for key, on in (("offload_optimizer", offload != "none"), ("offload_param", offload == "all")):
            if on or key in zero:
                edits[key] = {"device": "cpu" if on else "none"}
    return edits


def _type_edits(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[name] for name, key in _TYPES.items() if options.get(name)}


def write_deepspeed(options: Mapping[str, Any], config: Keys | None) -> dict[str, Any]:
    """Edits of a trainer's file. A config in a file of its own is never touched: a changed copy goes inline."""
    values = config.values if config else _DEFERRING
    zero = dict(config.section("zero_optimization").values) if config else {}
    edits = _zero_edits(options, zero)
    # Numbers that the trainer's must equal.
    stale = [
        key
        for key, name in _BATCHES.items()
        if name in options and values.get(key) not in (None, "auto", options[name])
    ]
    if {"gpus", *_BATCHES.values()} & set(options) and values.get("train_batch_size") not in (None, "auto"):
        stale.append("train_batch_size")
    outer = dict.fromkeys(stale, "auto") | _type_edits(options)
    if not (edits := {key: value for key, value in edits.items() if zero.get(key) != value}) and not outer:
        return {}
    if config and config.prefix:
        dotted = {f"zero_optimization.{key}": value for key, value in edits.items()} | outer
        return {f"deepspeed.{key}": value for key, value in dotted.items()}
    return {
        "deepspeed": edited_values({"zero_optimization": None, **values}, outer | {"zero_optimization": zero | edits})
    }


def deepspeed_config(run: Run) -> dict[str, Any]:
    """A whole config, with numbers in place of auto, so that it also works without Trainer."""
    return {
        **{key: getattr(run, option) for key, option in _BATCHES.items()},
        **({} if run.autocast == "none" else {run.autocast: {"enabled": True}}),
        **edited_values({}, _type_edits(vars(run))),
        "zero_optimization": _zero_edits(vars(run), {}),
    }
