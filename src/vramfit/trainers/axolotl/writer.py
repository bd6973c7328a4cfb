"""Options in Axolotl's own keys."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.options.declared import FLASH
from vramfit.options.targets import ALL_LINEAR
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.axolotl.kernels import OLDER_ATTENTION, write_kernels
from vramfit.trainers.axolotl.reader import SWITCHED_BY, VLLM_SECTION, task_of
from vramfit.trainers.axolotl.table import KEYS
from vramfit.trainers.common import arguments
from vramfit.trainers.common.sampling import GATHER, VLLM_KEYS, write_sampling
from vramfit.trainers.common.table import renamed


def _write_batches(options: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    edits = {}
    packs = options.get("packing", keys.is_on("sample_packing"))
    if packs != keys.is_on("sample_packing"):
        edits["sample_packing"] = packs
    if "padding_free" in options and packs:
        edits["multipack_real_batches"] = not options["padding_free"]
    elif options.get("padding_free") or ("padding_free" in options and keys.has("batch_flattening")):
        edits["batch_flattening"] = options["padding_free"]
    if edits.get("sample_packing") and options.get("padded") is not False:
        edits["pad_to_sequence_len"] = False
    return edits


def _write_loop(options: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    if options.get("resume") and not any(map(keys.is_on, SWITCHED_BY["resume"])):
        edits["auto_resume_from_checkpoints"] = True
    if options.get("neftune") and not any(map(keys.is_on, SWITCHED_BY["neftune"])):
        edits["neftune_noise_alpha"] = 5
    for name in (name for name in SWITCHED_BY if options.get(name) is False):
        edits |= dict.fromkeys(filter(keys.is_on, SWITCHED_BY[name]))
    if options.get("load_best_model") is False and (keys.is_on("save_steps") or keys.is_on("saves_per_epoch")):
        edits["load_best_model_at_end"] = False
    return edits


def _write_task(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    if (task := options.get("task", task_of(keys))) != task_of(keys):
        edits = {"rl": None if task in ("sft", "reward") else task, "reward_model": task == "reward" or None}
        edits |= {"num_labels": 1, "model_type": "AutoModelForSequenceClassification"} if task == "reward" else {}
        edits |= {"remove_unused_columns": False} if task in ("kto", "orpo", "reward") else {}
    if task == "grpo":
        sampling = write_sampling(options, keys.section("trl"), behaviours)
        moved = {VLLM_KEYS[name]: key for name, key in VLLM_SECTION.items()}
        edits |= {moved.get(key, f"trl.{key}"): value for key, value in sampling.items() if key != GATHER}
    return edits


def write(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits: dict[str, Any] = dict(bits := arguments.write_quantization(options, keys))
    if "method" in options or "quant" in options:
        four = bits.get("load_in_4bit", keys.is_on("load_in_4bit"))
        edits["adapter"] = None if options.get("method") == "full" else "qlora" if four else "lora"
    if edits.get("adapter") and not keys.has("adapter"):  # Axolotl has no default for these
        needed = {"lora_r": 16, "lora_alpha": 32}
        if not keys.has("lora_target_modules") and "lora_targets" not in options:
            needed["lora_target_linear"] = True
        edits |= {key: value for key, value in needed.items() if not keys.has(key)}
    edits |= renamed(options, KEYS)
    if "lora_targets" in options:
        names = [name for name in options["lora_targets"] if name != ALL_LINEAR]
        edits["lora_target_modules"] = names or None
        if ALL_LINEAR in options["lora_targets"] or keys.has("lora_target_linear"):
            edits["lora_target_linear"] = ALL_LINEAR in options["lora_targets"]
    if "quant" in options and (options["quant"] == "fp4" or keys.has("bnb_config_kwargs.bnb_4bit_quant_type")):
        edits["bnb_config_kwargs.bnb_4bit_quant_type"] = options["quant"]
    if "grad_accum" in options and keys.has("batch_size"):
        edits["batch_size"] = None
    if "eval_batch_size" in options and not (keys.is_on("val_set_size") or keys.is_on("test_datasets")):
        edits["val_set_size"] = 0.05
        if not (keys.is_on("eval_steps") or keys.is_on("evals_per_epoch")):  # Axolotl takes one schedule
            edits["eval_strategy"] = "epoch"
    if dtype := options.get("dtype", options.get("autocast")):
        edits |= arguments.write_mixed_precision(dtype, keys)
    if "checkpointing" in options:
        edits["gradient_checkpointing"] = bool(options["checkpointing"])
        if options["checkpointing"] in ("reentrant", "nonreentrant"):
            edits["gradient_checkpointing_kwargs.use_reentrant"] = options["checkpointing"] == "reentrant"
    if options.get("attention") in ("eager", "sdpa", *FLASH):
        edits |= {"attn_implementation": options["attention"]} | {
            key: False for key in OLDER_ATTENTION if keys.is_on(key)
        }
    edits |= _write_batches(options, keys) | _write_loop(options, keys)
    if size := options.get("image_size"):
        width, height = map(int, size.split("x"))
        edits["image_size"] = width if width == height else [width, height]
    if options.get("images") and not keys.has("processor_type"):
        edits |= {"processor_type": "AutoProcessor", "skip_prepare_dataset": True, "remove_unused_columns": False}
    if options.get("quantize_experts"):
        edits["quantize_moe_experts"] = True
    if options.get("upcast_linears"):
        edits["load_in_4bit"] = True
    edits |= write_kernels(options, keys) | _write_task(options, keys, behaviours)
    if options.get("dpo_reference") == "precomputed":
        edits["precompute_ref_log_probs"] = True
    return {key: value for key, value in edits.items() if value is not None or keys.has(key)}
