"""transformers' TrainingArguments, which TRL and LLaMA-Factory take as they are and Axolotl under other names."""

import os
from math import prod

from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.errors import TrainerRefuses
from vramfit.gpus.cards import matching_cards
from vramfit.models.files.foreign import own_classes
from vramfit.options.declared import FLASH, RUN_OPTIONS
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.table import (
    ARGUMENT_KEYS,
    Key,
    Options,
    Switch,
    Writing,
    same,
)
from vramfit.trainers.common.worst_cases import MUON

_HUB_ARGUMENTS = ("revision", "trust_remote_code", "token", "cache_dir", "local_files_only", "use_safetensors")

# Optimizers that hold no more than a modelled one.
_SMALLER_THAN = {
    **dict.fromkeys(("lion_8bit", "rmsprop_bnb_8bit"), "adamw_8bit"),
    **dict.fromkeys(("rmsprop", "adagrad"), "adamw_torch"),
    **dict.fromkeys(("paged_lion_32bit", "paged_lion_8bit"), "paged_adamw_32bit"),
}


def read_optimizer(reading: Reading, keys: Keys, key: str) -> None:
    if not keys.has(key):
        reading.leave("optimizer", key)
        return
    name = keys.text(key)
    try:
        stand_in = RUN_OPTIONS["optimizer"].parse(name)
    except ValueError:
        stand_in = _SMALLER_THAN.get(name, "adamw_8bit" if "8bit" in name and "torch" not in name else "adamw_torch")
        way = HIGH if name in _SMALLER_THAN else LOW
        reading.errs(key, way, f"is {name[:80]}, estimated as {stand_in}", MUON if name == "muon" else None)
    reading.take("optimizer", keys, key, stand_in)


def read_attention(reading: Reading, keys: Keys, key: str, name: str) -> None:
    """`name` is an attn_implementation."""
    if name in ("eager", "sdpa", "flex_attention", "xformers", *FLASH):
        reading.take("attention", keys, key, name)
    elif "flash" in name and reading.model.spec and not reading.model.spec.supports_flash_attention:
        reading.take("attention", keys, key, "eager")
        reading.errs(key, HIGH, f"selects {name[:80]}, which for this model is estimated as eager attention")
    elif "flash" in name:  # later versions and Hub kernels keep the same tensors
        reading.take("attention", keys, key, "flash_attention_2")
    elif name:
        reading.take("attention", keys, key, "sdpa_efficient")
        reading.errs(key, LOW, f"selects {name[:80]}, estimated as PyTorch's memory-efficient kernel")
    else:
        reading.leave("attention", key)


def note_other_keys(reading: Reading, section: Keys, harmless: tuple[str, ...]) -> None:
    """Doubt the unknown keys of a section that goes to from_pretrained, which sets them on the model's config."""
    for key in [key for key in section.values if key not in (*harmless, *_HUB_ARGUMENTS) and section.is_on(key)][:20]:
        reading.errs(section.prefix + key[:80], LOW, "changes how the model is built")


def note_revision(reading: Reading, keys: Keys, key: str) -> None:
    """Doubt a revision that could not be fetched, so that the model was read from its main branch."""
    revision, origin = keys.text(key, "main"), reading.model.origin
    if revision not in ("main", reading.model.revision) and not (origin and os.path.exists(origin)):
        reading.doubts.append(
            Doubt(
                keys.prefix + key,
                f"{keys.prefix}{key} is {revision[:80]}, and the model was read from its main branch, so the estimate "
                "could be too low. Give that revision's config.json with --model.",
            )
        )


def note_remote_code(reading: Reading, keys: Keys) -> None:
    if reading.model.spec and own_classes(reading.model.config or {}) and keys.boolean("trust_remote_code"):
        reading.errs("trust_remote_code", LOW, "runs the repository's code, though transformers has this model")


def read_ray_workers(reading: Reading, keys: Keys) -> None:
    """Each worker takes a GPU."""
    if (workers := keys.integer("ray_num_workers") or 1) > 1:
        reading.take("gpus", keys, "ray_num_workers", workers)


def mixed_precision(keys: Keys, bf16_by_default: bool = False) -> tuple[str, str]:
    """The key that sets mixed precision, and the type that it sets."""
    fp16 = keys.boolean("fp16")
    bf16 = keys.boolean("bf16", bf16_by_default and not fp16)
    if fp16 and bf16:
        raise keys.refuse("fp16", "bf16 is true too, which the trainer refuses. Keep one.", TrainerRefuses)
    return ("fp16", "fp16") if fp16 else ("bf16", "bf16" if bf16 else "none")


def read_arguments(reading: Reading, keys: Keys, evaluation: str = "eval_strategy") -> None:
    """Read the arguments that need more than their row. Call it after reading the table."""
    read_optimizer(reading, keys, "optim")
    if reading.behaviours.trainer_has_adafactor_switch and keys.boolean("adafactor"):
        reading.take("optimizer", keys, "adafactor", "adafactor")
    if "eval_batch_size" in reading.options:
        _note_gathered_inputs(reading, keys)
    else:
        reading.note_idle(keys, (ARGUMENT_KEYS["eval_batch_size"].name,), f"without {evaluation}")
    _note_unmodelled_values(reading, keys)
    reading.note_unmodelled(keys, key_list("training_arguments").unmodelled)


def _note_gathered_inputs(reading: Reading, keys: Keys) -> None:
    """evaluation_loop gathers the inputs even without a compute_metrics."""
    key = "include_for_metrics" if "inputs" in str(keys.get("include_for_metrics")) else "include_inputs_for_metrics"
    if keys.is_on(key) and not keys.is_on("eval_accumulation_steps"):
        reading.errs(key, LOW, "gathers every evaluation sample on the GPU, unless eval_accumulation_steps is set")


def _note_unmodelled_values(reading: Reading, keys: Keys) -> None:
    if keys.number("past_index") > 0:
        reading.errs("past_index", LOW, "keeps one of the model's outputs until the next step")
    if "underflow_overflow" in str(keys.get("debug")):
        reading.errs("debug", LOW, "takes the absolute value of every weight and activation")
    for key in ("half_precision_backend", "fp16_backend"):
        if keys.get(key) == "apex":
            reading.errs(key, LOW, "hands mixed precision to Apex")
    if keys.text("train_sampling_strategy", "random") not in ("random", "sequential", "group_by_length"):
        reading.errs("train_sampling_strategy", LOW, "lets a batch hold more sequences than the batch size")


def _evaluation(writing: Writing) -> str | None:
    strategy = writing.edits.get("eval_strategy") or writing.get(
        writing.keys.first("eval_strategy", "evaluation_strategy")
    )
    return None if strategy == "no" else strategy


def _write_evaluation(writing: Writing) -> None:
    if "eval_batch_size" in writing.options and _evaluation(writing) is None and not writing.is_on("do_eval"):
        writing.edits["eval_strategy"] = "epoch"


def _align_saving(writing: Writing) -> None:
    """To load the best model, TrainingArguments wants a checkpoint at each evaluation."""
    if writing.edits.get("load_best_model_at_end"):
        if (evaluation := _evaluation(writing)) is None:
            del writing.edits["load_best_model_at_end"]
        else:
            writing.edits["save_strategy"] = evaluation


def write_mixed_precision(writing: Writing, dtype: str | None) -> None:
    if dtype:
        writing.edits["bf16"] = dtype == "bf16"
        writing.override("fp16", dtype == "fp16")


def liger_switch(key: str) -> Switch:
    """For a trainer with one switch for all of Liger."""

    def write(writing: Writing) -> None:
        if "liger" in writing.options or "loss" in writing.options:
            writing.switch(key, writing.options.get("liger", writing.options.get("loss") == "liger"))

    return Switch(key, write=write)


def media_keys(pixels: str, *frozen: str) -> Key:
    """For a trainer that limits an image by its pixels, and has switches that freeze the tower and its projector."""

    def write(writing: Writing) -> None:
        if size := writing.options.get("image_size"):
            writing.edits[pixels] = prod(map(int, size.split("x")))
        if (trains := writing.options.get("train_vision")) is not None:
            writing.edits |= dict.fromkeys(frozen, not trains)

    return Key(write=write)


def in_4_bits(keys: Keys, options: Options) -> bool:
    """For a trainer whose method and format are read before their details."""
    return options["method"] == "qlora" and options.get("quant") != "int8"


def write_quantization(writing: Writing) -> None:
    """load_in_4bit and load_in_8bit, for TRL and Axolotl."""
    options = writing.options
    if "method" in options or "quant" in options:
        quantized = options.get("method", "qlora") == "qlora"
        eight = quantized and (options["quant"] == "int8" if "quant" in options else writing.is_on("load_in_8bit"))
        writing.switch("load_in_4bit", quantized and not eight)
        writing.switch("load_in_8bit", eight)


NAMED_ATTENTION = same("eager", "sdpa", *FLASH)
LOOP_SWITCHES = {
    "neftune": Switch("neftune_noise_alpha", on=5.0, off=None, test=Keys.number),
    "label_smoothing": Switch(  # the other tasks' losses never call Trainer's label smoother
        "label_smoothing_factor", on=0.1, off=0.0, test=Keys.number, when=lambda _, options: options["task"] == "sft"
    ),
    "resume": Switch("resume_from_checkpoint", off=None, test=Keys.is_on),
    "load_best_model": Switch("load_best_model_at_end", test=Keys.is_on),
}
LOOP_KEYS = {
    "evaluation": Key(write=_write_evaluation),
    **LOOP_SWITCHES,
    "saving": Key(write=_align_saving),
    "autocast": Key(write=lambda writing: write_mixed_precision(writing, writing.options.get("autocast"))),
    "use_cache": Switch("use_cache", values={}),
}


_INTERVALS = "no steps epoch"
# Each key's values in any release.
CHOICES = {
    "logging_strategy": _INTERVALS,
    "save_strategy": f"{_INTERVALS} best",
    "hub_strategy": "end every_save checkpoint all_checkpoints",
    "lr_scheduler_type": """
        linear cosine cosine_with_restarts polynomial constant constant_with_warmup inverse_sqrt reduce_lr_on_plateau
        cosine_with_min_lr cosine_warmup_with_min_lr warmup_stable_decay greedy""",
    "optim": """
        adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_torch_4bit adamw_torch_8bit adamw_hf
        adamw_apex_fused adamw_anyprecision adamw_bnb_8bit adamw_8bit adafactor adagrad sgd ademamix ademamix_8bit
        lion_8bit lion_32bit paged_adamw_32bit paged_adamw_8bit paged_ademamix_32bit paged_ademamix_8bit
        paged_lion_32bit paged_lion_8bit rmsprop rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit galore_adamw
        galore_adamw_8bit galore_adafactor galore_adamw_layerwise galore_adamw_8bit_layerwise galore_adafactor_layerwise
        lomo adalomo grokadamw schedule_free_radam schedule_free_adamw schedule_free_sgd apollo_adamw
        apollo_adamw_layerwise stable_adamw""",
}
_NUMBERS = ("learning_rate", "weight_decay", "max_grad_norm", "num_train_epochs", "max_steps", "adam_epsilon")


def note_refused(reading: Reading, keys: Keys, title: str) -> None:
    """`title` names the trainer that builds the arguments."""
    for key, names in CHOICES.items():
        if keys.has(key):
            keys.choice(key, dict.fromkeys(names.split()), "")
    evaluation = keys.text(keys.first("eval_strategy", "evaluation_strategy"), "no")
    for key in _NUMBERS:
        if isinstance(keys.get(key), str) and keys.conversion == "argparse":
            keys.number(key)
    _note_bad_intervals(reading, keys, title, evaluation)
    if keys.is_on("load_best_model_at_end"):
        _note_unaligned_saves(reading, keys, title, evaluation)
    if keys.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy") and evaluation == "no":
        reading.rejects(title, f"lr_scheduler_type {keys.get('lr_scheduler_type')} without eval_strategy")
    if keys.is_on("bf16_full_eval") and keys.is_on("fp16_full_eval"):
        reading.rejects(title, "bf16_full_eval with fp16_full_eval")
    if keys.has("dataloader_prefetch_factor") and not keys.is_on("dataloader_num_workers"):
        reading.rejects(title, "dataloader_prefetch_factor without dataloader_num_workers")
    if keys.is_on("tf32"):
        note_tf32(reading, title)


def note_tf32(reading: Reading, title: str) -> None:
    cards = matching_cards(reading.flags["gpu"]) if "gpu" in reading.flags else []
    if cards and not any(card.architecture.has_tf32 for card in cards):
        reading.rejects(title, "tf32 on a card older than Ampere, or on one of AMD's")


def _note_unaligned_saves(reading: Reading, keys: Keys, title: str, evaluation: str) -> None:
    saving = keys.text("save_strategy", "steps")
    if saving not in (evaluation, "best"):
        reading.rejects(title, "load_best_model_at_end unless save_strategy equals eval_strategy")
    elif saving == "steps":
        saves = keys.number("save_steps", 500)
        # Trainer and TRL differ in their default logging_steps, which eval_steps falls back on.
        if evaluations := keys.number("eval_steps") or keys.number("logging_steps"):
            scale = 1_000_000 if max(saves, evaluations) < 1 else 1  # as TrainingArguments compares shares of the run
            mixed = min(saves, evaluations) < 1 <= max(saves, evaluations)
            if saves % evaluations and (mixed or (saves * scale) % (evaluations * scale)):
                reading.rejects(title, "load_best_model_at_end unless save_steps is a multiple of eval_steps")


def _note_bad_intervals(reading: Reading, keys: Keys, title: str, evaluation: str) -> None:
    strategies = {"eval": evaluation, **{each: keys.text(f"{each}_strategy", "steps") for each in ("logging", "save")}}
    for each, strategy in strategies.items():
        if strategy == "steps" and (steps := keys.number(f"{each}_steps")) > 1 and steps % 1:
            reading.rejects(title, f"{each}_steps above 1 that is not a whole number")
    if strategies["logging"] == "steps" and not keys.number("logging_steps", 1):
        reading.rejects(title, "logging_steps: 0")
    if keys.number("warmup_steps") < 0:
        reading.rejects(title, "negative warmup_steps")
    if keys.number("torch_empty_cache_steps", 1) < 1:
        reading.rejects(title, "torch_empty_cache_steps below 1")
