"""A change as transformers and peft take it in Python, and the parts of one that no trainer's file can say."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.yaml_text import as_yaml
from vramfit.options.declared import Run
from vramfit.run.savers import SAVERS
from vramfit.trainers import trainer_named
from vramfit.trainers.common.table import ARGUMENT_KEYS, Key, renamed
from vramfit.trainers.launch.accelerate import accelerate_config
from vramfit.trainers.peft.keys import KEYS as PEFT_KEYS
from vramfit.units import TORCH_DTYPES

SHARDING = ("gpus", "strategy", "cpu_offload")
# The keywords of from_pretrained, BitsAndBytesConfig, LoraConfig and TrainingArguments.
_KEYWORDS = {
    **ARGUMENT_KEYS,
    **PEFT_KEYS,
    "checkpointing": Key("gradient_checkpointing"),
    "attention": Key("attn_implementation"),
    "sequence_len": Key("max_length"),
    "double_quant": Key("bnb_4bit_use_double_quant"),
    "vllm_max_model_length": Key("vllm_max_model_length"),
    "gather_for_generation": Key("ds3_gather_for_generation"),
}
_UNSLOTH_KEYWORDS = {"tiled_mlp": Key("unsloth_tiled_mlp"), "vllm_share": Key("gpu_memory_utilization")}
_INSTRUCTIONS = {
    "generation": "set UNSLOTH_VLLM_STANDBY=1 before importing Unsloth",
    "expandable_segments": "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    "scan_kernels": "pip install flash-linear-attention",
    "image_size": "resize the images, or lower the processor's limit",
    "keep_logits": "keep only the loss of the model's output, before backward",
    "kbit_prep": "leave out prepare_model_for_kbit_training",
    "eval_samples": "reduce the logits with preprocess_logits_for_metrics",
}
# For a loop written by hand, which brings its own.
_KERNELS = {
    "loss": "take the loss from cut_cross_entropy.linear_cross_entropy",
    "lora_kernels": "apply Axolotl's or Unsloth's LoRA kernels",
    "tiled_mlp": "wrap each MLP in DeepSpeed's TiledMLP",
}


def python_settings(change: Mapping[str, Any], trainer: str = "") -> dict[str, Any]:
    settings = renamed(change, _KEYWORDS)
    if change.get("checkpointing") == "offloaded":
        settings |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"offload": True}}
    if trainer == "unsloth":
        settings = {key: value for key, value in settings.items() if not key.startswith("gradient_checkpointing")}
        settings |= renamed(change, _UNSLOTH_KEYWORDS)
        settings |= {"use_gradient_checkpointing": "unsloth"} if "checkpointing" in change else {}
    if "dtype" in change:
        settings["dtype"] = TORCH_DTYPES[change["dtype"]]
    if change.get("loss") == "liger":
        settings["use_liger_kernel"] = True
    if change.get("sync_each_batch"):
        settings["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if change.get("dpo_reference") == "precomputed":
        settings["precompute_ref_log_probs"] = True
    if change.get("method") == "lora":
        settings |= {"r": 16, "target_modules": "all-linear"}
    if change.get("method") == "qlora":
        settings |= {"load_in_4bit": True, "bnb_4bit_quant_type": change["quant"]}
    return settings


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for key, each in values.items()
        for name, value in (each.items() if isinstance(each, Mapping) else [(key, each)])
    }


def instructions(unsaid: Mapping[str, Any], before: Run, after: Run) -> tuple[str, ...]:
    found = [words for name, words in _INSTRUCTIONS.items() if name in unsaid]
    if trainer_named(after.trainer).bare_loop:
        found += [words for name, words in _KERNELS.items() if unsaid.get(name) == SAVERS[name]]
    if (before.strategy, before.cpu_offload) != (after.strategy, after.cpu_offload) and {*SHARDING[1:]} & {*unsaid}:
        old = _flat(accelerate_config(before))
        changed = (
            f"{key}: {as_yaml(value)}"
            for key, value in _flat(accelerate_config(after)).items()
            if old.get(key) != value
        )
        found.append(f"in accelerate's file, {', '.join(changed)}")
    elif "gpus" in unsaid:
        found.append(f"launch {after.gpus:,} processes, one on each GPU")
    newly_zero = after.strategy.startswith("zero") and not before.strategy.startswith("zero")
    if after.trainer == "llamafactory" and newly_zero and after.gpus == 1:  # it refuses DeepSpeed without torchrun
        found.append("export FORCE_TORCHRUN=1")
    return tuple(found)
