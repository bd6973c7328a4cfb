"""A file for `llamafactory-cli train`: how LLaMA-Factory reads each key, and how an option is written."""

import glob
import os
import re
from dataclasses import replace
from math import ceil, sqrt

from vramfit.documents.keys import Keys
from vramfit.errors import TrainerRefuses
from vramfit.models.media import has_tower
from vramfit.options.objectives import OBJECTIVES
from vramfit.options.targets import ALL_LINEAR
from vramfit.trainers.common import arguments
from vramfit.trainers.common.adapters import read_saved_modules, read_targets, vocabulary_tables
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading, unsupported_task
from vramfit.trainers.common.rows import read_images
from vramfit.trainers.common.table import (
    ARGUMENT_KEYS,
    CHECKPOINTS,
    REENTRANT,
    Key,
    Options,
    Table,
    Writing,
    evaluates,
    lora_keys,
    same,
    with_adapters,
)
from vramfit.trainers.common.worst_cases import orthogonal
from vramfit.trainers.llamafactory.checks import note_refusals, refuse_interpolation
from vramfit.trainers.llamafactory.data import boilerplate, data_steps, named_data, read_rows

ATTENTION = {"auto": "", "disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2", "fa3": "flash_attention_3"}
STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_QUANTIZATION = ("quantization_method", "quantization_type", "double_quantization")
_NEW_TOKENS = ("resize_vocab", "add_tokens", "add_special_tokens", "new_special_tokens_config")
_IMAGE_PIXELS = 768 * 768  # the default of image_max_pixels
_VIDEO = ("video_fps", "video_maxlen", "use_audio_in_video")
# The keys whose text must name something.
_NAMING = (
    *("model_name_or_path", "ref_model", "stage", "finetuning_type", "lora_target", "additional_target"),
    *("template", "dataset", "eval_dataset", "flash_attn", "optim", "deepspeed", "fsdp", "fsdp_config"),
)


def _names(keys: Keys, key: str, default: str = "") -> list[str]:
    """split_arg"""
    if isinstance(keys.get(key), list):
        return keys.names(key)
    return [name.strip() for name in keys.text(key, default).split(",") if name.strip()]


def refuse_task(keys: Keys) -> None:
    refuse_interpolation(keys, _NAMING)
    if (stage := keys.text("stage", "sft")) not in STAGES:
        raise unsupported_task(keys, "stage", stage[:80].upper())
    if not keys.is_on("do_train") and keys.has(key := keys.first("export_dir", "infer_backend")):
        raise unsupported_task(keys, key, "an export" if key == "export_dir" else "inference")


def _read_task(reading: Reading, keys: Keys) -> None:
    task = keys.choice("stage", STAGES, "sft")
    task = "orpo" if task == "dpo" and keys.text("pref_loss") == "orpo" else task
    reading.take("task", keys, "pref_loss" if task == "orpo" else "stage", task)
    if task not in ("dpo", "kto"):
        return
    if task == "dpo" and keys.text("pref_loss") == "simpo":  # no reference at all, as when its scores are known
        reading.take("dpo_reference", keys, "pref_loss", "precomputed")
    elif keys.has("ref_model"):
        reading.take("dpo_reference", keys, "ref_model", "model")
        if keys.get("ref_model") != keys.get("model_name_or_path"):
            reading.errs("ref_model", LOW, "names another model, which is taken to be as large as the trained one")
        elif keys.get("ref_model_quantization_bit") != keys.get("quantization_bit"):
            reading.errs("ref_model_quantization_bit", LOW, "differs from quantization_bit")


def _read_quantization(reading: Reading, keys: Keys) -> None:
    bits, library = keys.integer("quantization_bit"), keys.text("quantization_method", "bnb")
    if library not in ("bnb", "bitsandbytes"):
        reading.errs("quantization_method", LOW, f"is {library[:80]}, estimated as bitsandbytes")
    elif bits not in (4, 8):
        raise keys.refuse("quantization_bit", "bitsandbytes takes 4 or 8.")
    reading.take("method", keys, "quantization_bit", "qlora")
    if (bits or 0) > 4:
        reading.take("quant", keys, "quantization_bit", "int8")
    elif keys.boolean("pure_bf16"):
        reading.take("compute_dtype", keys, "pure_bf16", "bf16")
    reading.take("kbit_prep", keys, "upcast_layernorm", "norms" if keys.boolean("upcast_layernorm") else "none")


def _read_lora(reading: Reading, keys: Keys) -> None:
    targets = _names(keys, "lora_target", "all")
    read_targets(reading, keys, "lora_target", [ALL_LINEAR] if targets == ["all"] else targets)
    adding = next((key for key in _NEW_TOKENS if keys.is_on(key)), None)
    if adding and not keys.has("additional_target"):
        read_saved_modules(reading, keys, adding, vocabulary_tables(reading))
        reading.warnings.append(f"{adding} makes both vocabulary tables trainable, since additional_target is unset.")
    else:
        read_saved_modules(reading, keys, "additional_target", _names(keys, "additional_target"))
    if reading.options["modules_to_save"] and keys.boolean("pure_bf16"):
        reading.take("saved_modules_dtype", keys, "pure_bf16", "bf16")


def _read_method(reading: Reading, keys: Keys) -> None:
    kind = keys.choice("finetuning_type", {name: name for name in ("lora", "full", "freeze", "oft")}, "lora")
    if kind == "freeze":
        reading.errs("finetuning_type", HIGH, "is freeze, which trains only some layers, and is estimated as full")
    if kind == "oft":
        reading.errs("finetuning_type", LOW, "is oft, estimated as LoRA", orthogonal(keys))
    full = kind in ("full", "freeze")
    reading.take("method", keys, "finetuning_type", "full" if full else "lora")
    if not keys.has("quantization_bit"):
        reading.note_idle(keys, _QUANTIZATION, "without quantization_bit, so no weight is quantized")
        if keys.boolean("upcast_layernorm") and not full:
            reading.take("upcast_norms", keys, "upcast_layernorm", True)
        elif keys.boolean("upcast_layernorm") and keys.boolean("pure_bf16"):
            reading.errs("upcast_layernorm", LOW, "upcasts the norms, and so their outputs")
    elif full:
        raise keys.refuse("quantization_bit", "quantized weights cannot be trained. Use finetuning_type: lora.")
    else:
        _read_quantization(reading, keys)
    if full:
        reading.note_idle(keys, lora_keys(KEYS), f"with finetuning_type: {kind}")
    else:
        _read_lora(reading, keys)


def _read_precision(reading: Reading, keys: Keys) -> None:
    """The trainer's record decides the weights' type, from the checkpoint's, the method and the strategy."""
    key, autocast = arguments.mixed_precision(keys)
    reading.take("autocast", keys, key, autocast)
    is_full = reading.options["method"] == "full"
    if keys.boolean("pure_bf16") and (is_full or not reading.behaviours.llamafactory_loads_as_saved):
        reading.take("dtype", keys, "pure_bf16", "bf16")
    else:
        reading.leave("dtype", "pure_bf16" if is_full else "model_name_or_path")


def _read_checkpointing(reading: Reading, keys: Keys) -> None:
    off = keys.boolean("disable_gradient_checkpointing")
    reentrant: bool | None
    if keys.boolean("gradient_checkpointing"):
        # Trainer turns it on again, with its own arguments, through the method that LLaMA-Factory has replaced.
        more = keys.section("gradient_checkpointing_kwargs")
        usual = not (off and reading.behaviours.checkpointing_is_nonreentrant)
        key, reentrant = "gradient_checkpointing", more.boolean("use_reentrant", usual)
    else:
        key, reentrant = "disable_gradient_checkpointing", None if off else keys.boolean("use_reentrant_gc", True)
        if not off and keys.has("gradient_checkpointing"):
            reading.note_idle(keys, ("gradient_checkpointing",), "here: disable_gradient_checkpointing turns it off")
    reading.take("checkpointing", keys, key, {True: "reentrant", False: "nonreentrant", None: False}[reentrant])
    if keys.boolean("use_unsloth_gc") and not off:
        reading.take("checkpointing", keys, "use_unsloth_gc", "offloaded")


def _read_unsloth(reading: Reading, keys: Keys) -> None:
    """Unsloth loads the model and adds the adapters. The loop stays Trainer's, with its defaults."""
    if not keys.boolean("use_unsloth"):
        return
    if reading.options["task"] != "sft" or reading.known("strategy", "ddp") not in ("single", "ddp"):
        reading.errs("use_unsloth", HIGH, "swaps in Unsloth's kernels")
        return
    for name in ("attention", "liger", "upcast_norms", "saved_modules_dtype", "compute_dtype"):
        reading.options.pop(name, None)
    reading.take("trainer", keys, "use_unsloth", "unsloth")
    reading.take("checkpointing", keys, "use_unsloth", "offloaded")
    reading.options.setdefault("optimizer", "adamw_torch")


def _read_kernels(reading: Reading, keys: Keys) -> None:
    attention = keys.choice("flash_attn", ATTENTION, "auto")
    if not attention and reading.model.family == "gemma2":
        reading.warnings.append(
            "Gemma 2 runs eager attention unless flash-attn is installed; then set flash_attn: fa2."
        )
    arguments.read_attention(reading, keys, "flash_attn", attention)
    reading.leave("loss", "enable_liger_kernel")
    if "liger" not in reading.options and keys.boolean("use_liger_kernel"):
        reading.errs("use_liger_kernel", HIGH, "leaves Liger to Trainer, where enable_liger_kernel is counted")


def _read_packing(reading: Reading, keys: Keys) -> None:
    if keys.has("tokenized_path"):
        reading.warnings.append("Data already saved in tokenized_path is not cut again: cutoff_len must be its length.")
    if keys.text("stage", "sft") != "sft":  # pretraining cuts a stream of text into ordinary rows; DPO never packs
        return
    if keys.boolean("neat_packing"):
        reading.take("packing", keys, "neat_packing", True)
        reading.take("padded", keys, "neat_packing", True)
    elif keys.boolean("packing"):
        reading.take("packing", keys, "packing", True)


def _read_unasked_resume(reading: Reading, keys: Keys) -> None:
    """get_train_args resumes from whatever checkpoint output_dir holds. A file that is only being emitted has none."""
    if keys.has("resume_from_checkpoint") or keys.boolean("overwrite_output_dir") or not keys.has("output_dir"):
        return
    pattern = os.path.join(glob.escape(keys.text("output_dir")), "checkpoint-[0-9]*")
    if os.path.exists(keys.document.path) and glob.glob(pattern):
        reading.take("resume", keys, "output_dir", True)


def _read_own_optimizers(reading: Reading, keys: Keys) -> None:
    """create_custom_optimizer. These two ignore optim, which may name something smaller."""
    if keys.boolean("use_adam_mini") and keys.has("optim"):
        reading.take("optimizer", keys, "use_adam_mini", "adamw_torch")
    if keys.boolean("use_badam") and keys.text("badam_mode") == "ratio":
        reading.errs("badam_mode", LOW, "is ratio, which replaces the optimizer with one of its own")


def _read_media(reading: Reading, keys: Keys) -> None:
    """Only the data says whether it has images, so a model that takes them is counted with them."""
    if not has_tower(reading.model):
        return
    # Its adapters never reach the projector.
    trains = not keys.boolean("freeze_vision_tower", True)
    trains |= reading.options["method"] == "full" and not keys.boolean("freeze_multi_modal_projector", True)
    key, side = "image_max_pixels", ceil(sqrt(max(1, keys.integer("image_max_pixels") or _IMAGE_PIXELS)))
    if reading.model.spec:
        reading.take("train_vision", keys, "freeze_vision_tower", trains and reading.flags.get("images") != 0)
    if read_images(reading, keys, key, min(side, 2**16), within=reading.known("sequence_len"), fill=True):
        reading.warnings.append(
            f"Each sample is taken to hold as many images of {key} as cutoff_len allows. "
            "Give --images N if yours have fewer, or --images 0 for text."
        )
    reading.note_unmodelled(keys, {"image_do_pan_and_scan": (LOW, "adds crops of each image")})
    named = re.search("video|audio", str(keys.get("dataset"))) and "dataset"
    only_video = keys.has("video_max_pixels") and not keys.has(key) and "video_max_pixels"
    if video := next(filter(keys.is_on, _VIDEO), None) or named or only_video:
        reading.errs(video, LOW, "suggests video or sound")
    if keys.boolean("freeze_language_model"):
        reading.errs("freeze_language_model", HIGH, "trains only the tower, and is counted with the rest")


def read(keys: Keys, reading: Reading) -> None:
    if reading.behaviours.llamafactory_reads_with_omegaconf:
        for key, line in keys.document.duplicates:
            raise keys.refuse(
                key, f"it is set again on line {line}, which LLaMA-Factory refuses. Keep one.", TrainerRefuses
            )
    _read_task(reading, keys)
    _read_method(reading, keys)
    _read_precision(reading, keys)
    _read_packing(reading, keys)
    reading.read(keys, KEYS)
    arguments.read_arguments(reading, keys)
    _read_own_optimizers(reading, keys)
    _read_unasked_resume(reading, keys)
    _read_checkpointing(reading, keys)
    _read_kernels(reading, keys)
    arguments.note_revision(reading, keys, "model_revision")
    arguments.note_remote_code(reading, keys)
    arguments.read_ray_workers(reading, keys)
    _read_media(reading, keys)
    reading.note_unmodelled(keys, key_list("llamafactory").unmodelled)


def finish(keys: Keys, reading: Reading) -> None:
    note_refusals(reading, keys)
    _read_unsloth(reading, keys)
    sharded_by_file = keys.is_on("deepspeed") or keys.is_on("fsdp")
    if "gpus" in reading.origins or ("strategy" in reading.options and not sharded_by_file):
        # `accelerate launch` starts the run, so LLaMA-Factory's own launcher does not set the allocator up.
        reading.take("expandable_segments", keys, "OPTIM_TORCH", False)
        # prepare_model_for_training sees the FSDP_VERSION that it exports.
        overrides = reading.behaviours.llamafactory_overrides_fsdp2_checkpointing and not keys.boolean(
            "gradient_checkpointing"
        )
        if overrides and reading.options.get("strategy") == "fsdp2" and reading.options["checkpointing"] == "reentrant":
            reading.take("checkpointing", keys, "use_reentrant_gc", "nonreentrant")
    else:
        reading.leave("expandable_segments", "OPTIM_TORCH")


def _write_method(writing: Writing) -> None:
    options = writing.options
    if method := options.get("method", "qlora" if "quant" in options else None):
        writing.edits["finetuning_type"] = "full" if method == "full" else "lora"
        bits = {"int8": 8, "nf4": 4, "fp4": 4}.get(options.get("quant", ""), writing.get("quantization_bit") or 4)
        writing.edits["quantization_bit"] = bits if method == "qlora" else None


def _write_upcast(writing: Writing) -> None:
    options = writing.options
    if "kbit_prep" in options or "upcast_norms" in options:
        writing.override("upcast_layernorm", options.get("kbit_prep") == "norms" or bool(options.get("upcast_norms")))


def _listing(option: str, key: str) -> Key:
    """It takes a list as one text."""

    def write(writing: Writing) -> None:
        if (names := writing.options.get(option)) is not None:
            writing.edits[key] = "all" if names == (ALL_LINEAR,) else ",".join(names) or None

    return Key(key, write=write)


def _write_held_out(writing: Writing) -> None:
    if "eval_strategy" in writing.edits and not writing.keys.has("eval_dataset") and not writing.is_on("val_size"):
        writing.edits["val_size"] = 0.05


def _write_pure_bf16(writing: Writing) -> None:
    """It keeps whatever is trained in full in the type that it was loaded in."""
    options = writing.options
    trained = "dtype" if writing.get("finetuning_type") in ("full", "freeze") else "saved_modules_dtype"
    pure = options[trained] != "fp32" if trained in options else writing.is_on("pure_bf16")
    if options.get("strategy") == "zero3" and pure:  # LLaMA-Factory refuses the pair, and then upcasts nothing anyway
        writing.edits |= {"pure_bf16": False} | ({} if writing.is_on("fp16") else {"bf16": True})
    elif trained in options:
        writing.edits["pure_bf16"] = pure


def _write_offloading(writing: Writing) -> None:
    if (mode := writing.options.get("checkpointing", True)) is not True:
        writing.override("use_unsloth_gc", mode == "offloaded")
        if writing.is_on("gradient_checkpointing"):  # Trainer's switch would override LLaMA-Factory's own
            writing.edits["gradient_checkpointing"] = None


def _write_packing(writing: Writing) -> None:
    if (packs := writing.options.get("packing")) is not None:
        writing.switch("packing", packs)
        writing.switch("neat_packing", packs and writing.options.get("padded", writing.is_on("neat_packing")))


def _evaluates(keys: Keys, options: Options) -> bool:
    predicts = keys.boolean("do_predict") and options["task"] in ("sft", "reward")
    return any((keys.boolean("do_eval"), predicts, evaluates(keys, options)))


KEYS: Table = {
    "method": Key(write=_write_method),
    "quant": Key("quantization_type", "nf4", when=arguments.in_4_bits, values=same("nf4", "fp4")),
    "kbit_prep": Key(write=_write_upcast),
    "task": Key("stage", values=same(*OBJECTIVES) | {"reward": "rm", "orpo": "dpo"}),
    "double_quant": Key("double_quantization", True, when=arguments.in_4_bits),
    "lora_r": Key("lora_rank", 8, when=with_adapters),
    "lora_dropout": Key("lora_dropout", 0.0, when=with_adapters),
    "dora": Key("use_dora", False, when=with_adapters),
    "lora_targets": _listing("lora_targets", "lora_target"),
    "modules_to_save": _listing("modules_to_save", "additional_target"),
    "sequence_len": Key("cutoff_len", 2048),
    **ARGUMENT_KEYS,
    "eval_batch_size": replace(ARGUMENT_KEYS["eval_batch_size"], when=_evaluates),
    "preference": Key("pref_loss", of="task", values=same("orpo")),
    "trainer": Key("use_unsloth", values={"unsloth": True}),
    **arguments.LOOP_KEYS,
    "held_out": Key(write=_write_held_out),
    "dtype": Key(write=_write_pure_bf16),
    "checkpointing": Key("disable_gradient_checkpointing", values={mode: not on for mode, on in CHECKPOINTS.items()}),
    "reentrant": Key("use_reentrant_gc", of="checkpointing", values=REENTRANT),
    "offloading": Key(write=_write_offloading),
    "packing": Key(write=_write_packing),
    "image_size": arguments.media_keys("image_max_pixels", "freeze_vision_tower", "freeze_multi_modal_projector"),
    "attention": Key("flash_attn", values={name: word for word, name in ATTENTION.items()}),
    "liger": arguments.liger_switch("enable_liger_kernel"),
}


CONFIG_FORMAT = ConfigFormat(
    name="llamafactory",
    title="LLaMA-Factory",
    conversion="none",
    keys=KEYS,
    model_key="model_name_or_path",
    key_lists=("llamafactory",),
    hosts=("unsloth",),
    read=read,
    write=lambda options, keys, behaviours: Writing(options, keys, behaviours).write(KEYS, keeps_nulls=False),
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    named_data=named_data,
    read_rows=read_rows,
    command=lambda run: "FORCE_TORCHRUN=1 " * run.strategy.startswith("zero") + "llamafactory-cli train",
    launcher_expands_segments=True,
    for_zero_on_one_gpu="export FORCE_TORCHRUN=1",
)
