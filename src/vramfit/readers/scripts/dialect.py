"""Reads a script's keys with TRL's reader, under the defaults of the libraries that the script really calls."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import isqrt
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.models.media import has_tower
from vramfit.readers.scripts.gather import PEFT_UNMODELLED
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers import trainer_named
from vramfit.trainers.common.adapters import note_initialization
from vramfit.trainers.common.images import read_images
from vramfit.trainers.common.key_lists import HIGH, LOW, known_keys
from vramfit.trainers.common.language import Dialect
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.sampling import COMPLETION, PROMPT, SHARE
from vramfit.trainers.trl.dialect import DIALECT as TRL
from vramfit.trainers.trl.task import SUBCOMMAND

PREPARED, CHECKPOINTING = "prepare_model_for_kbit_training", "use_gradient_checkpointing"
_HEADS = {"SequenceClassification": "classification", "MaskedLM": "mlm"}
_OTHER_HEADS = re.compile(
    r"^AutoModel$|(Classification|QuestionAnswering|MultipleChoice|PreTraining|Prediction|CTC|SpeechSeq2Seq|Encoding)$"
)
_PEFT_DEFAULTS = {"lora_r": 8, "lora_dropout": 0.0}
_UNSLOTH_DEFAULTS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "adamw_8bit"}
_UNSLOTH_IMAGE_SIDE = 512  # to which its collator shrinks an image, where the model's config names no size
_TWINS = {"dtype": "torch_dtype", "max_length": "max_seq_length"}
_TABLES = ("embed_tokens", "lm_head")
_UNMODELLED = {
    **PEFT_UNMODELLED,
    "rank_pattern": (LOW, "gives some modules another rank"),
    "llm_int8_skip_modules": (LOW, "leaves some weights unquantized"),
    "qat_scheme": (LOW, "keeps fake-quantized copies of weights"),
    "load_in_fp8": (LOW, "converts the weights to FP8 with kernels of its own"),
    "use_kernels": (HIGH, "swaps in fused kernels"),
}


def _defaults(keys: Keys, reading: Reading) -> dict[str, Any]:
    """Those of from_pretrained, BitsAndBytesConfig, LoraConfig and TrainingArguments, where TRL's differ."""
    defaults: dict[str, Any] = dict(_PEFT_DEFAULTS) if keys.is_on("use_peft") else {}
    if keys.is_on("load_in_4bit"):
        defaults["bnb_4bit_quant_type"] = "fp4"
    if keys.has("loader") or keys.is_null("dtype"):
        is_quantized = keys.is_on("load_in_4bit") or keys.is_on("load_in_8bit")
        follows = reading.behaviours.loading_follows_checkpoint_dtype
        defaults["dtype"] = "auto" if follows else "float16" if is_quantized else "float32"
    return defaults


def _unsloth_values(keys: Keys, half: str) -> dict[str, Any]:
    values = {key: value for key, value in keys.values.items() if value is not None}
    whole = keys.is_on("full_finetuning")
    quantized = keys.boolean("load_in_4bit", True) and not (keys.is_on("load_in_8bit") or keys.is_on("load_in_16bit"))
    dtype = values.get("dtype", "bfloat16" if half == "bf16" else "float16")
    fp16 = keys.is_on("fp16") or (dtype == "float16" and not keys.is_on("bf16"))
    values |= {"load_in_4bit": quantized and not whole, "use_peft": not whole, "fp16": fp16, "bf16": not fp16}
    values["dtype"] = "float32" if whole and fp16 else dtype
    values.pop("attn_implementation", None)
    longest = keys.integer("model_max_length") or 2048
    values["max_length"] = min(longest, keys.integer("max_length") or longest)
    if keys.text("images").startswith("Unsloth"):  # its collator cuts each sample at the model's limit
        values["max_length"] = longest
        values.pop("dataset_kwargs", None)
    if whole:
        return _UNSLOTH_DEFAULTS | {key: value for key, value in values.items() if not key.startswith("lora_")}
    # It trains the vocabulary tables in full where they are named as targets.
    targets = values.pop("lora_target_modules", "all-linear")
    saved = [name for name in _TABLES if isinstance(targets, list) and name in targets]
    values["lora_target_modules"] = [name for name in targets if name not in saved] if saved else targets
    values |= {"lora_modules_to_save": [*keys.names("lora_modules_to_save"), *saved]} if saved else {}
    quantization = {"bnb_4bit_quant_type": "nf4", "use_bnb_nested_quant": True} if values["load_in_4bit"] else {}
    return _UNSLOTH_DEFAULTS | {"lora_dropout": 0.0} | quantization | values


def _for_trl(keys: Keys, reading: Reading, trainer: str, half: str) -> Keys:
    if trainer == "unsloth":
        values = _unsloth_values(keys, half)
    else:
        defaults = _defaults(keys, reading)
        defaults |= {} if trainer == "trl" else {"bf16": False, "gradient_checkpointing": False}
        values = defaults | {key: value for key, value in keys.values.items() if value is not None}
    # A script hands these over itself, whichever spelling this release of TRL reads.
    values |= {twin: values[key] for key, twin in _TWINS.items() if key in values}
    task = keys.text(SUBCOMMAND)
    known = known_keys("training_arguments") | known_keys("trl") | known_keys(f"trl_{task}") | {SUBCOMMAND}
    return replace(keys, values={key: value for key, value in values.items() if key in known and key != "use_cache"})


def _read_loading(keys: Keys, reading: Reading, trainer: str) -> None:
    loader = keys.text("loader")
    if reading.options.get("quant") in ("nf4", "fp4") and trainer != "unsloth":
        reading.take("compute_dtype", keys, "bnb_4bit_compute_dtype", keys.text("bnb_4bit_compute_dtype", "float32"))
    if reading.options["method"] == "qlora" and (keys.is_on(PREPARED) or trainer in ("transformers", "manual")):
        reading.take("kbit_prep", keys, PREPARED, "all" if keys.is_on(PREPARED) else "none")
    elif keys.is_on(PREPARED) and trainer != "unsloth":  # it widens an unquantized model all the same
        reading.take("dtype", keys, PREPARED, "fp32")
    if keys.has("use_cache"):
        reading.take("use_cache", keys, "use_cache", keys.boolean("use_cache"))
    if "Liger" in loader:
        reading.take("liger", keys, "loader", True)
    head = next((head for ending, head in _HEADS.items() if loader.endswith(ending)), None)
    if head and reading.options["task"] == "sft":
        reading.take("head", keys, "loader", head)
        if head == "classification":
            reading.take("num_labels", keys, "num_labels", keys.integer("num_labels", 2))
    elif _OTHER_HEADS.search(loader) and reading.options["task"] == "sft":
        raise keys.refuse(
            "loader", f"vramfit sizes language models and text classifiers, and not what {loader} builds."
        )
    elif (reading.model.saved_as or "head" in reading.model.defaults) and loader.endswith("CausalLM"):
        reading.take("head", keys, "loader", "lm")
    if keys.text("bias", "none") != "none":
        reading.errs("bias", LOW, "trains the model's biases")
    note_initialization(reading, keys, "init_lora_weights")
    reading.note_unmodelled(keys, _UNMODELLED)


def _read_unsloth(keys: Keys, reading: Reading) -> None:
    mode = keys.get(CHECKPOINTING, "unsloth")
    reading.take("checkpointing", keys, CHECKPOINTING, "offloaded" if mode == "unsloth" else bool(mode))
    if keys.is_on("unsloth_tiled_mlp"):
        reading.take("tiled_mlp", keys, "unsloth_tiled_mlp", True)
    if keys.is_on("UNSLOTH_RETURN_LOGITS") and reading.options["task"] == "sft":
        reading.take("loss", keys, "UNSLOTH_RETURN_LOGITS", "full")
    spec, is_whole = reading.model.spec, reading.options.get("lora_targets") == ("all-linear",)
    if spec and is_whole:  # its own choice leaves the tower out, unless it is asked for
        parts = {"lora_attn": "finetune_attention_modules", "lora_mlp": "finetune_mlp_modules"}
        del reading.options["lora_targets"], reading.origins["lora_targets"]
        for name, key in parts.items():
            reading.take(name, keys, key, keys.boolean(key, True))
    if reading.options["task"] != "grpo":
        if keys.get("model_max_length") == reading.options["sequence_len"] and not keys.has("max_length"):
            reading.take("sequence_len", keys, "model_max_length", keys.integer("model_max_length"))
        return
    reading.take("kl", keys, "beta", keys.number("beta", 0.001) != 0)
    if keys.is_on("fast_inference"):
        reading.take(
            "generation", keys, "fast_inference", "vllm-sleep" if keys.is_on("UNSLOTH_VLLM_STANDBY") else "vllm"
        )
        reading.take("vllm_share", keys, "gpu_memory_utilization", keys.number("gpu_memory_utilization", 0.5))
    if not keys.has(COMPLETION) and keys.has("model_max_length") and keys.has("completion_is_unknown"):
        # The model's limit holds for the two together. `opening` also tries the longest prompt.
        del reading.options["completion_len"]
        reading.take("sequence_len", keys, "model_max_length", keys.integer("model_max_length"))
        if not keys.has(PROMPT):
            reading.take("prompt_len", keys, PROMPT, 1)
    elif not keys.has(PROMPT) and keys.has("model_max_length"):
        room = (keys.integer("model_max_length") or 0) - reading.known("completion_len")
        reading.take("prompt_len", keys, "model_max_length", max(1, room))


def _read_images(keys: Keys, reading: Reading, trainer: str) -> None:
    """TRL loads a processor by itself for a model that takes images, and only the data says whether there are any."""
    spec = reading.model.spec
    is_implied = (trainer == "trl" and not keys.has("loader")) or keys.get("loader") == "FastVisionModel"
    if not has_tower(reading.model) or not (keys.has("images") or is_implied):
        return
    side = isqrt(keys.integer("max_pixels") or 0) or None
    tower = spec.vision_tower if spec else None
    if keys.get("images") == "UnslothVisionDataCollator" and tower and tower.kind.startswith("qwen"):
        side = _UNSLOTH_IMAGE_SIDE
    room = reading.known("sequence_len") or reading.known("prompt_len", 0)
    if read_images(reading, keys, "images", side, within=room):
        reading.warnings.append("Each sample is taken to have one image. Give --images if yours have more, or none.")
    if trainer == "unsloth" and spec and reading.known("images"):
        reading.take("train_vision", keys, "finetune_vision_layers", keys.boolean("finetune_vision_layers", True))


def _read_metrics(keys: Keys, reading: Reading) -> None:
    """Trainer.evaluation_loop makes each batch's logits for compute_metrics, however few it keeps."""
    if reading.options.get("head") == "classification":
        return
    if key := next(filter(keys.is_on, ("preprocess_logits_for_metrics", "batch_eval_metrics")), None):
        reading.take("eval_samples", keys, key, 1)
    elif steps := keys.integer("eval_accumulation_steps"):
        samples = steps * reading.known("eval_batch_size") * reading.known("gpus", 1)
        reading.take("eval_samples", keys, "eval_accumulation_steps", samples)
    else:
        reading.errs("compute_metrics", LOW, "gathers every evaluation sample's logits; give --eval-samples")


def _read(trainer: str, half: str, keys: Keys, reading: Reading) -> None:
    TRL.read(_for_trl(keys, reading, trainer, half), reading)
    _read_loading(keys, reading, trainer)
    if trainer == "unsloth":
        _read_unsloth(keys, reading)
    _read_images(keys, reading, trainer)
    if keys.has("ref_model") and reading.options["task"] in ("dpo", "kto"):
        reading.take("dpo_reference", keys, "ref_model", "model")
    if keys.has("foreach"):
        reading.take("optimizer_foreach", keys, "foreach", keys.boolean("foreach"))


def _finish(keys: Keys, reading: Reading) -> None:
    """What depends on the number of GPUs."""
    TRL.finish(keys, reading)
    if keys.has("compute_metrics") and "eval_batch_size" in reading.options and "eval_samples" not in reading.flags:
        _read_metrics(keys, reading)


def _write(trainer: str, options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits = TRL.write(options, keys, behaviours)
    edits = {key: value for key, value in edits.items() if not key.startswith("env.")}
    edits = {{twin: key for key, twin in _TWINS.items()}.get(key, key): value for key, value in edits.items()}
    if options.get("kbit_prep") in ("all", "none"):
        edits[PREPARED] = options["kbit_prep"] == "all"
    if options.get("quant") in ("nf4", "fp4") and not keys.is_on("load_in_4bit") and trainer != "unsloth":
        edits["bnb_4bit_compute_dtype"] = "float16" if keys.is_on("fp16") else "bfloat16"
    if trainer != "unsloth":
        return edits
    edits = {key: value for key, value in edits.items() if not re.match("gradient_checkpointing|.*bnb_", key)}
    if "checkpointing" in options:
        mode = options["checkpointing"]
        edits[CHECKPOINTING] = "unsloth" if mode == "offloaded" else bool(mode)
    if "max_length" in edits:
        edits["model_max_length"] = edits["max_length"] if keys.has("max_length") else edits.pop("max_length")
    if "method" in options:
        edits |= {"load_in_4bit": options["method"] == "qlora"}
    if "tiled_mlp" in options:
        edits["unsloth_tiled_mlp"] = options["tiled_mlp"]
    if options.get("generation") == "vllm-sleep":
        edits = {key: value for key, value in edits.items() if "vllm" not in key or key == SHARE}
        edits["UNSLOTH_VLLM_STANDBY"] = "1"
    return {"gpu_memory_utilization" if key == SHARE else key: value for key, value in edits.items()}


def script_dialect(trainer: str, half: str) -> Dialect:
    """`half` is the card's 16-bit type."""
    title, read, write = trainer_named(trainer).title, partial(_read, trainer, half), partial(_write, trainer)
    return replace(
        TRL,
        name=trainer,
        title=title,
        read=read,
        finish=_finish,
        write=write,
        sets_environment=False,
        refuse_task=lambda _: None,
    )
