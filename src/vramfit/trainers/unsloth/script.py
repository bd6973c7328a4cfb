"""The keywords of an Unsloth script that interact, and its defaults."""

import os
import re
from collections.abc import Callable
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.sampling import COMPLETION, PROMPT, SHARE
from vramfit.trainers.python import script
from vramfit.trainers.python.keywords import LOADER, MODEL_LENGTH, PREPARED, Options
from vramfit.trainers.trl.tasks import SUBCOMMAND
from vramfit.trainers.unsloth.keywords import (
    CHECKPOINTING,
    FLOAT32,
    FP8,
    KEYWORDS,
    MOST_RANK,
    RETURN_LOGITS,
    SKIPPED,
    STANDBY,
    VISION_COLLATOR,
)
from vramfit.trainers.unsloth.rules import VLLM_SHARE, has_kl_by_default

_USUAL = {"batch_size": 4, "grad_accum": 2, "optimizer": "adamw_8bit"}
_DEFAULTS = KEYWORDS.write(_USUAL, *_USUAL)
_IMAGE_SIDE = 512  # to which its collator shrinks an image, where the model's config names no size
_MODEL_LENGTH, _MOST_RANK = 2048, 64  # from_pretrained's defaults
_TRL_LENGTH = 1024  # SFTConfig's default
_TABLES = ("embed_tokens", "lm_head")


def _is_forced_to_16_bits(keys: Keys) -> bool:
    """from_pretrained drops its own quantization for a Hub name that ends in -bf16, and keeps a BitsAndBytesConfig."""
    name = keys.text("model_name_or_path")
    is_named_so = name.lower().endswith("-bf16") and not os.path.isdir(os.path.expanduser(name))
    return is_named_so and not keys.has("bnb_4bit_quant_type")


def _length(keys: Keys, behaviours: Behaviours) -> int:
    """The model's limit, unless the trainer's arguments have a lower one that Unsloth heeds."""
    longest, asked = keys.integer(MODEL_LENGTH) or _MODEL_LENGTH, keys.integer("max_length")
    # It cannot tell TRL's default from the same number written out.
    if keys.text(SUBCOMMAND) == "sft" and (asked == _TRL_LENGTH or not behaviours.unsloth_heeds_max_length):
        asked = None
    return min(longest, keys.integer("max_seq_length") or asked or longest)


def _read_skipped(keys: Keys, reading: Reading) -> None:
    """With "auto" it skips only as many as it measures room for."""
    if keys.get(SKIPPED) == "auto":
        reading.warnings.append(f"{SKIPPED} fills the room that is left, so the run will use more than this.")
    elif keys.is_on(SKIPPED) and reading.model.spec:
        count = reading.model.spec.num_layers if keys.get(SKIPPED) == "max" else keys.integer(SKIPPED)
        reading.take(SKIPPED, keys, SKIPPED, count)


def _read_logits(keys: Keys, reading: Reading) -> None:
    """Its trainer once set the variable for metrics, whether or not it ever evaluated."""
    causes = [RETURN_LOGITS, "return_logits"]
    if not reading.behaviours.adaptive_loss_is_kept_for_evaluation:
        causes += ["compute_metrics", "preprocess_logits_for_metrics"]
    if reading.options["task"] == "sft" and (key := next(filter(keys.is_on, causes), None)):
        reading.take("loss", keys, key, "full")


def _read_vllm_rank(keys: Keys, reading: Reading) -> None:
    rank = keys.integer(MOST_RANK) or _MOST_RANK
    if rank != reading.known("lora_r"):
        reading.take("vllm_lora_rank", keys, MOST_RANK, rank)


def _read_generation(keys: Keys, reading: Reading) -> None:
    by_default = has_kl_by_default(reading.behaviours, keys.text("loss_type"))
    reading.take("kl", keys, "beta", keys.number("beta", by_default) != 0)
    if keys.is_on("fast_inference"):
        reading.take("generation", keys, "fast_inference", "vllm-sleep" if keys.is_on(STANDBY) else "vllm")
        reading.take("vllm_share", keys, "gpu_memory_utilization", keys.number("gpu_memory_utilization", VLLM_SHARE))
        _read_vllm_rank(keys, reading)
    if not keys.has(COMPLETION) and keys.has(MODEL_LENGTH) and keys.has("completion_is_unknown"):
        # The model's limit holds for the two together. `opening` also tries the longest prompt.
        del reading.options["completion_len"]
        reading.take("sequence_len", keys, MODEL_LENGTH, keys.integer(MODEL_LENGTH))
        if not keys.has(PROMPT):
            reading.take("prompt_len", keys, PROMPT, 1)
    elif not keys.has(PROMPT) and keys.has(MODEL_LENGTH):
        room = (keys.integer(MODEL_LENGTH) or 0) - reading.known("completion_len")
        reading.take("prompt_len", keys, MODEL_LENGTH, max(1, room))


class Script(script.Script):
    def values(self, keys: Keys, reading: Reading) -> dict[str, Any]:
        values = {key: value for key, value in keys.values.items() if value is not None}
        whole = keys.is_on("full_finetuning")
        if _is_forced_to_16_bits(keys):
            values |= {"load_in_16bit": True, "load_in_8bit": False, FP8: False}
        quantized = keys.boolean("load_in_4bit", True) and not any(
            values.get(key) for key in ("load_in_8bit", "load_in_16bit", FP8)
        )
        dtype = values.get("dtype", "bfloat16" if self.half == "bf16" else "float16")
        fp16 = keys.is_on("fp16") or (dtype == "float16" and not keys.is_on("bf16"))
        values |= {"load_in_4bit": quantized and not whole, "use_peft": not whole, "fp16": fp16, "bf16": not fp16}
        values["dtype"] = "float32" if whole and (fp16 or keys.is_on(FLOAT32)) else dtype
        values.pop("attn_implementation", None)
        values["max_length"] = _length(keys, reading.behaviours)
        if keys.text("images").startswith(VISION_COLLATOR):  # its collator cuts each sample at the model's limit
            values["max_length"] = keys.integer(MODEL_LENGTH) or _MODEL_LENGTH
            values.pop("dataset_kwargs", None)
        if whole:
            return _DEFAULTS | {key: value for key, value in values.items() if not key.startswith("lora_")}
        # It trains the vocabulary tables in full where they are named as targets.
        targets = values.pop("lora_target_modules", "all-linear")
        saved = [name for name in _TABLES if isinstance(targets, list) and name in targets]
        values["lora_target_modules"] = [name for name in targets if name not in saved] if saved else targets
        values |= {"lora_modules_to_save": [*keys.names("lora_modules_to_save"), *saved]} if saved else {}
        quantization = {"bnb_4bit_quant_type": "nf4", "use_bnb_nested_quant": True} if values["load_in_4bit"] else {}
        return _DEFAULTS | {"lora_dropout": 0.0} | quantization | values

    def read_own(self, keys: Keys, reading: Reading) -> None:
        if reading.options["method"] == "qlora" and keys.is_on(PREPARED):
            reading.take("kbit_prep", keys, PREPARED, "all")
        mode = keys.get(CHECKPOINTING, "unsloth")
        reading.take("checkpointing", keys, CHECKPOINTING, "offloaded" if mode == "unsloth" else bool(mode))
        if keys.is_on("unsloth_tiled_mlp"):
            reading.take("tiled_mlp", keys, "unsloth_tiled_mlp", True)
        if keys.is_on(FP8) and reading.options["method"] == "lora" and not _is_forced_to_16_bits(keys):
            reading.take("method", keys, FP8, "qlora")
            reading.take("quant", keys, FP8, "fp8")
        _read_skipped(keys, reading)
        _read_logits(keys, reading)
        spec, is_whole = reading.model.spec, reading.options.get("lora_targets") == ("all-linear",)
        if spec and is_whole:  # its own choice leaves the tower out, unless it is asked for
            parts = {"lora_attn": "finetune_attention_modules", "lora_mlp": "finetune_mlp_modules"}
            del reading.options["lora_targets"], reading.origins["lora_targets"]
            for name, key in parts.items():
                reading.take(name, keys, key, keys.boolean(key, True))
        if reading.options["task"] == "grpo":
            _read_generation(keys, reading)
        elif keys.get(MODEL_LENGTH) == reading.options["sequence_len"] != keys.get("max_length"):
            reading.take("sequence_len", keys, MODEL_LENGTH, keys.integer(MODEL_LENGTH))

    def implies_images(self, keys: Keys) -> bool:
        return bool(keys.get("loader") == "FastVisionModel")

    def read_images(self, keys: Keys, reading: Reading, side: int | None) -> None:
        spec = reading.model.spec
        tower = spec.vision_tower if spec else None
        shrinks = keys.get("images") == VISION_COLLATOR and tower and tower.kind.startswith("qwen")
        super().read_images(keys, reading, _IMAGE_SIDE if shrinks else side)
        if spec and reading.known("images"):
            reading.take("train_vision", keys, "finetune_vision_layers", keys.boolean("finetune_vision_layers", True))

    def idle_vllm_share(self, get: Callable[[str, Any], Any]) -> float | None:
        is_awake = get("fast_inference", False) and not get(STANDBY, False)
        return get("gpu_memory_utilization", VLLM_SHARE) if is_awake else None

    def write(self, options: Options, keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
        edits = super().write(options, keys, behaviours)
        edits = {key: value for key, value in edits.items() if not re.match("gradient_checkpointing|.*bnb_", key)}
        edits |= KEYWORDS.write(options, "checkpointing", call=LOADER)
        if "max_length" in edits:
            edits[MODEL_LENGTH] = edits["max_length"] if keys.has("max_length") else edits.pop("max_length")
        if "method" in options:
            edits["load_in_4bit"] = options["method"] == "qlora"
        edits |= KEYWORDS.write(options, "tiled_mlp")
        if options.get("generation") == "vllm-sleep":
            edits = {key: value for key, value in edits.items() if "vllm" not in key or key == SHARE} | {STANDBY: "1"}
        return {"gpu_memory_utilization" if key == SHARE else key: value for key, value in edits.items()}
