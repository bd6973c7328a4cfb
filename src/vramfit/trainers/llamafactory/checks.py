"""What LLaMA-Factory's parser and argument classes refuse."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.errors import did_you_mean
from vramfit.options.declared import FLASH, SHARDS_WEIGHTS
from vramfit.options.quantization import is_saved_by_bitsandbytes
from vramfit.releases.behaviours import is_within
from vramfit.trainers.common.arguments import note_refused
from vramfit.trainers.common.key_lists import known_keys
from vramfit.trainers.common.reading import Reading

TITLE = "LLaMA-Factory"

# The keys that each release dropped.
DROPPED = {
    "0.9.0": "visual_inputs",
    "0.9.2": "image_dir image_resolution train_mm_proj_only video_resolution",
    "0.9.3": "new_special_tokens",
    "0.9.5": """
        chunk_size cpu_infer kt_force_think kt_maxlen kt_mode kt_optimize_rule kt_use_cuda_graph mode
        placement_strategy ray_run_name ray_storage_filesystem ray_storage_path resources_per_worker""",
}
# Of the TrainingArguments of all releases, those that transformers 5.6 lacks.
NOT_IN_5_6 = """
    activation_checkpointing activation_checkpointing_kwargs adafactor dataloader_in_order
    dataloader_multiprocessing_context dispatch_batches evaluation_strategy fp16_backend fp16_opt_level
    fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap group_by_length half_precision_backend
    include_inputs_for_metrics include_tokens_per_second jit_mode_eval mp_parameters no_cuda past_index
    per_gpu_eval_batch_size per_gpu_train_batch_size push_to_hub_model_id push_to_hub_organization push_to_hub_token
    ray_scope save_safetensors split_batches torchdynamo tpu_metrics_debug tpu_num_cores use_ipex
    use_legacy_prediction_loop use_mps_device"""
# Pairs of switches that exclude each other, and the first release in which they do.
_EXCLUSIVE = (
    ("mask_history", "train_on_prompt", "0.9.0"),
    ("predict_with_generate", "compute_accuracy", "0.8.3"),
    ("streaming", "max_samples", "0.7"),
    ("val_size", "eval_dataset", "0.8.3"),
    ("use_galore", "use_apollo", "0.9.2"),
    ("use_galore", "use_badam", "0.7"),
    ("use_apollo", "use_badam", "0.9.2"),
    ("resize_vocab", "quantization_bit", "0.7"),
    ("pissa_init", "quantization_bit", "0.8.2"),
    ("fp8", "quantization_bit", "0.9.4"),
)
# Switches with the first release that refuses each: outside SFT, with LoRA, without it, and under ZeRO-3.
_ONLY_SFT = {"predict_with_generate": "0.7", "neat_packing": "0.8.3", "train_on_prompt": "0.9", "mask_history": "0.9"}
_NOT_LORA = {"use_galore": "0.7", "use_badam": "0.8", "use_apollo": "0.9.2"}
_ONLY_LORA = {
    **dict.fromkeys(("adapter_name_or_path", "loraplus_lr_ratio"), "0.7"),
    **dict.fromkeys(("use_rslora", "use_dora", "pissa_init"), "0.8.3"),
}
_NOT_ZERO3 = {
    "use_unsloth": "0.8",
    "pure_bf16": "0.8.3",
    "pissa_init": "0.8.3",
    "predict_with_generate": "0.9",
    "use_kt": "0.9.4",
}
_INTERPOLATION = re.compile(r"\$\{\s*([\w.]+)\s*\}")


def refuse_interpolation(keys: Keys, of_text: tuple[str, ...]) -> None:
    """read_args calls OmegaConf.to_container without resolve, so `${name}` reaches the trainer as it is written.

    That is harmless in a free text such as run_name, and fatal in any of `of_text` or in the place of a number.
    """
    for key, value in keys.values.items():
        if isinstance(value, str) and "${" in value:
            named = _INTERPOLATION.fullmatch(value)
            meant: Any = keys.get(named[1]) if named else None
            if key in of_text or isinstance(meant, int | float):
                remedy = f"Write {str(meant)[:80]}." if isinstance(meant, str | int | float) else "Write the value."
                raise keys.refuse(key, f"{TITLE} does not resolve ${{...}}, and stops at the text. {remedy}")


def _unknown_keys(reading: Reading, keys: Keys) -> Iterator[str]:
    """HfArgumentParser.parse_dict refuses even a key without a value."""
    versions, known = reading.versions, known_keys("training_arguments") | known_keys("llamafactory")
    dropped = {key: release for release, names in DROPPED.items() for key in names.split()}
    lacked = NOT_IN_5_6.split() if reading.behaviours.arguments_are_those_of_5_6 else []
    for key in keys.values:
        if key in dropped and not is_within(versions.trainer, dropped[key]):
            reading.warnings.append(f"{key} is gone from {TITLE} {dropped[key]} on, and is not counted.")
        elif key in dropped:
            yield f"{key}, which it dropped in {dropped[key]}. Remove it, or name your release with --versions"
        elif key in lacked:
            yield f"{key}, which transformers {versions.transformers} lacks. Remove it, or name yours with --versions"
        elif key not in known:
            yield f"the unknown key {key[:80]} ({keys.place(key)}).{did_you_mean(key[:80], sorted(known))}".rstrip(".")


def _refused(switches: dict[str, str], reading: Reading, keys: Keys) -> list[str]:
    return [key for key, since in switches.items() if keys.is_on(key) and is_within(reading.versions.trainer, since)]


def _combinations(reading: Reading, keys: Keys) -> Iterator[str]:
    versions, stage, kind = reading.versions, keys.text("stage", "sft"), keys.text("finetuning_type", "lora")
    for first, second, since in _EXCLUSIVE:
        if keys.is_on(first) and keys.is_on(second) and is_within(versions.trainer, since):
            yield f"{first} with {second}"
    if stage != "sft":
        yield from (f"{key} with stage: {stage}" for key in _refused(_ONLY_SFT, reading, keys))
    elif keys.is_on("do_predict") and not keys.is_on("predict_with_generate"):
        yield "do_predict without predict_with_generate"
    if stage == "dpo":
        loss = keys.text("pref_loss", "sigmoid")
        if keys.is_on("pissa_init") and loss not in ("orpo", "simpo") and reading.behaviours.llamafactory_checks_pissa:
            yield "pissa_init with a reference model"
        if keys.is_on("dpo_label_smoothing") and loss != "sigmoid":
            yield "dpo_label_smoothing unless pref_loss is sigmoid"
    unsuited = _NOT_LORA if kind == "lora" else _ONLY_LORA | ({"use_llama_pro": "0.7"} if kind == "full" else {})
    for key in _refused(unsuited, reading, keys):
        yield f"{key} with finetuning_type: {kind}"
    several_adapters = keys.is_on("create_new_adapter") or "," in keys.text("adapter_name_or_path")
    if keys.has("quantization_bit") and keys.has("adapter_name_or_path") and several_adapters:
        yield "a second adapter on a quantized model"
    if keys.get("quantization_device_map") == "auto":
        yield "quantization_device_map: auto in training"
    if keys.text("infer_backend", "huggingface") != "huggingface":
        yield "infer_backend in training"
    if keys.get("flash_attn") == "fa3" and reading.model.family != "gpt_oss":
        yield "flash_attn: fa3 for any model but gpt-oss. Use fa2"
    if keys.is_on("streaming") and keys.number("max_steps", -1) == -1:
        yield "streaming without max_steps"
    if keys.is_on("streaming") and 0 < keys.number("val_size") < 1:
        yield "streaming with a val_size below 1"
    concatenates = keys.text("mix_strategy", "concat") == "concat"
    if keys.has("interleave_probs") and concatenates and reading.behaviours.llamafactory_checks_mixing:
        yield "interleave_probs with mix_strategy: concat"


def _of_the_launch(reading: Reading, keys: Keys) -> Iterator[str]:
    strategy, behaviours = reading.known("strategy", ""), reading.behaviours
    if strategy == "zero3":
        for key in _refused(_NOT_ZERO3, reading, keys):
            yield f"{key} with ZeRO-3"
    is_four_bit = is_saved_by_bitsandbytes(reading.model)  # no other format shards at all
    if is_four_bit and strategy in SHARDS_WEIGHTS and behaviours.llamafactory_refuses_sharded_4bit_checkpoints:
        yield f"a checkpoint that is saved quantized with {strategy}. Name the unquantized model"
    if strategy.startswith("zero"):
        yield from (f"{key} with DeepSpeed" for key in filter(keys.is_on, ("use_galore", "use_apollo")))
    if reading.known("gpus", 1) > 1:
        for name in ("galore", "apollo"):
            if keys.is_on(f"use_{name}") and keys.is_on(f"{name}_layerwise"):
                yield f"{name}_layerwise on several GPUs"
        by_ratio = keys.get("badam_mode") == "ratio"
        if keys.is_on("use_badam") and behaviours.llamafactory_shards_badam and (strategy != "zero3" or by_ratio):
            yield "use_badam on several GPUs, except by layer under ZeRO-3"
        elif keys.is_on("use_badam") and not (by_ratio or behaviours.llamafactory_shards_badam):
            yield "use_badam by layer on several GPUs"
    if keys.is_on("neat_packing") and behaviours.llamafactory_checks_neat_packing and behaviours.masks_have_one_builder:
        yield "neat_packing from transformers 4.53 on"
    joins = keys.is_on("neat_packing") and reading.known("attention") in FLASH
    if joins and behaviours.llamafactory_joins_one_row and reading.known("batch_size") > 1:
        yield "neat_packing with fa2 unless per_device_train_batch_size is 1"


def note_refusals(reading: Reading, keys: Keys) -> None:
    """Call it once the GPUs and the strategy are known."""
    note_refused(reading, keys, TITLE)
    for what in islice(
        chain(_unknown_keys(reading, keys), _combinations(reading, keys), _of_the_launch(reading, keys)), 20
    ):
        reading.rejects(TITLE, what)
    # The data is often named on the command line, after the file.
    if reading.known("eval_batch_size") and not (keys.is_on("eval_dataset") or keys.is_on("val_size")):
        reading.warnings.append(f"{TITLE} will not start this run's evaluation without eval_dataset or val_size.")
    if keys.document.path.suffix == ".json" and reading.behaviours.llamafactory_fails_on_json:
        reading.warnings.append(f"{TITLE} 0.9.5 fails to open a .json file. Rename it to .yaml, which reads the same.")
