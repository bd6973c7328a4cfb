"""Options in TRL's own keys."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.models.files.hf_config import DTYPES
from vramfit.options.declared import FLASH, SHARDS_WEIGHTS
from vramfit.options.objectives import OBJECTIVES
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common import arguments
from vramfit.trainers.common.sampling import write_sampling
from vramfit.trainers.common.table import Key, renamed
from vramfit.trainers.trl.objectives import packs_by_position
from vramfit.trainers.trl.reader import (
    STORAGE,
    attention_key,
    checkpointing_key,
    dtype_key,
    length_key,
)
from vramfit.trainers.trl.table import KEYS
from vramfit.trainers.trl.task import MARKS, SFT_LOSS_TYPES, task_of
from vramfit.units import TORCH_DTYPES


def write(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    task = options.get("task", task_of(keys)[1])
    if "dtype" in options:
        edits[dtype_key(keys, behaviours)] = TORCH_DTYPES[options["dtype"]]
    if options.get("attention") in ("eager", "sdpa", *FLASH):
        edits[attention_key(keys, behaviours)] = options["attention"]
    if "method" in options and keys.is_on("use_peft") != (options["method"] != "full"):
        edits["use_peft"] = options["method"] != "full"
    edits |= arguments.write_quantization(options, keys)
    if options.get("quant") in ("nf4", "fp4"):
        edits["bnb_4bit_quant_type"] = options["quant"]
    shards = options.get("strategy") in SHARDS_WEIGHTS or options.get("fsdp_shard_quantized")
    if shards and edits.get("load_in_4bit", keys.is_on("load_in_4bit")):
        dtype = edits.get(key := dtype_key(keys, behaviours), keys.get(key))
        edits[STORAGE] = dtype if dtype in DTYPES else "float32" if dtype is None else "bfloat16"
    if "fsdp_shard_quantized" in options and not options["fsdp_shard_quantized"]:
        edits[STORAGE] = "uint8"
    edits |= renamed(options, KEYS)
    if OBJECTIVES[task].generates:
        edits |= write_sampling(options, keys, behaviours)
        edits |= renamed(options, {"reward_model": Key("reward_model_name_or_path")})
    else:
        edits |= renamed(options, {"sequence_len": Key(length_key(keys, behaviours, task))})
    edits |= arguments.write_arguments(options, keys)
    edits |= _write_checkpointing(options, keys, behaviours)
    edits |= arguments.write_liger(options, keys, "use_liger_kernel")
    if task == "sft" and behaviours.trl_offers_chunked_loss and options.get("loss") in SFT_LOSS_TYPES:
        edits["loss_type"] = SFT_LOSS_TYPES[options["loss"]]
    edits |= _write_collation(options, keys, behaviours)
    if options.get("dpo_reference") == "model" and edits.get("use_peft", keys.is_on("use_peft")):
        edits |= {"force_use_ref_model": True} if behaviours.dpo_can_force_reference else {}
    elif options.get("dpo_reference") == "adapters" and keys.is_on("force_use_ref_model"):
        edits["force_use_ref_model"] = False
    if task != task_of(keys)[1]:
        edits |= MARKS.get(task, {})
    if options.get("dpo_reference") == "precomputed" or (
        "dpo_reference" in options and keys.has("precompute_ref_log_probs")
    ):
        edits["precompute_ref_log_probs"] = options["dpo_reference"] == "precomputed"
    if options.get("expandable_segments"):
        variable = keys.first("env.PYTORCH_CUDA_ALLOC_CONF", "env.PYTORCH_ALLOC_CONF")
        others = [each for each in keys.text(variable).split(",") if each and "expandable_segments" not in each]
        edits[variable] = ",".join([*others, "expandable_segments:True"])
    return edits


def _write_checkpointing(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    if "checkpointing" in options:
        mode, more = options["checkpointing"], checkpointing_key(keys, behaviours, "_kwargs")
        edits[checkpointing_key(keys, behaviours)] = bool(mode)
        if mode == "offloaded" or keys.has(f"{more}.offload"):
            edits[f"{more}.offload"] = mode == "offloaded"
        if mode in ("reentrant", "nonreentrant"):
            edits[f"{more}.use_reentrant"] = mode == "reentrant"
    return edits | arguments.write_switch(options, "activation_offload", keys, "activation_offloading")


def _write_collation(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits = {}
    if "packing" in options and options["packing"] != packs_by_position(keys):
        edits["packing"] = options["packing"]
        if options["packing"] and keys.has("packing_strategy"):
            edits["packing_strategy"] = "bfd"
    implied = options.get("packing") and behaviours.trl_joins_packed_rows
    if "padding_free" in options and options["padding_free"] != keys.is_on("padding_free") and not implied:
        edits["padding_free"] = options["padding_free"]
    return edits
