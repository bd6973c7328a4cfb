"""What Axolotl's validators in utils/schemas refuse, and the settings that vramfit does not model.

axolotl.ini lists the unmodelled keys that need no code. A file that names no data is still read, so that a run can be
sized before its data exists.
"""

from collections.abc import Iterator
from itertools import chain

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import is_within
from vramfit.trainers.axolotl.kernels import KERNELS, LOSSES, OLDER_ATTENTION
from vramfit.trainers.common import arguments
from vramfit.trainers.common.adapters import note_initialization, vocabulary_tables
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading, Resizing

# By the first release that refuses them: each key, with those that may not be on beside it.
EXCLUDES: dict[str, dict[str, tuple[str, ...]]] = {
    "0.5": {
        "test_datasets": ("val_set_size",),
        "warmup_steps": ("warmup_ratio",),
        "saves_per_epoch": ("save_steps",),
        "evals_per_epoch": ("eval_steps",),
        "sample_packing": ("rl",),
        "flash_attn_fuse_mlp": ("adapter",),
        "max_memory": ("gpu_memory_limit",),
        "gptq": ("revision_of_model",),
    },
    "0.7": dict.fromkeys(KERNELS[:3], ("load_in_8bit",)),
    "0.8": {"lr_groups": ("loraplus_lr_ratio",)},
    "0.10": {
        "qat": ("load_in_4bit", "load_in_8bit"),
        "tokenizer_use_mistral_common": ("added_tokens_overrides", "special_tokens", "tokens", "chat_template"),
    },
    "0.11": {"noisy_embedding_alpha": ("neftune_noise_alpha",)},
    "0.12": {
        "model_quantization_config": ("load_in_4bit", "load_in_8bit"),
        "relora": ("deepspeed", "fsdp", "fsdp_config"),
    },
    "0.13": {
        "val_set_size": ("pretraining_dataset", "streaming"),
        "dataset_exact_deduplication": ("pretraining_dataset", "streaming"),
        **{key: LOSSES[at + 1 :] for at, key in enumerate(LOSSES)},
    },
    "0.15": {
        "dataset_exact_deduplication": ("skip_prepare_dataset",),
        "quantize_moe_experts": ("lora_target_linear",),
        "lora_target_parameters": ("lora_dropout",),
        **dict.fromkeys(KERNELS[:3], ("trust_remote_code",)),
    },
    "0.17": {"use_onebitllms": ("adapter",)},
}
# Each key, with the one that it cannot do without.
NEEDS = {
    "0.5": {
        "peft_layers_pattern": "peft_layers_to_transform",
        "pretraining_dataset": "max_steps",
        "push_dataset_to_hub": "hf_use_auth_token",
    },
    "0.12": {
        "activation_offloading": "gradient_checkpointing",
        "deepcompile": "deepspeed",
        "relora": "jagged_restart_steps",
    },
    "0.13": {"streaming": "max_steps"},
    "0.15": {"quantize_moe_experts": "adapter"},
    "0.17": {"dpo_loss_type": "rl", "dpo_loss_weights": "dpo_loss_type"},
    "0.18": {"selective_checkpointing": "gradient_checkpointing"},
}
REMOVED = {
    "0.5": ("max_packed_sequence_len", "rope_scaling"),
    "0.15": ("dpo_use_logits_to_keep", "dpo_generate_during_eval"),
    "0.16": ("dpo_norm_loss", "rpo_alpha"),
    "0.17": ("s2_attention", "flash_attn_rms_norm"),
}
_NOT_WITH_DEEPSPEED = {"muon": "0.8", "flash_": "0.16", "q_galore": "0.17", "polora": "0.19"}

# What is refused, the first release that does so, and the first that no longer does.
Refusal = tuple[str, str] | tuple[str, str, str]


def _of_tables(keys: Keys) -> Iterator[Refusal]:
    on = keys.is_on
    for since, pairs in EXCLUDES.items():
        yield from ((f"{key} beside {other}", since) for key in filter(on, pairs) for other in filter(on, pairs[key]))
    for since, needs in NEEDS.items():
        yield from ((f"{key} without {needs[key]}", since) for key in filter(on, needs) if not on(needs[key]))
    for since, removed in REMOVED.items():
        yield from ((f"{key}, which it has removed", since) for key in filter(on, removed))


def _of_schedule(keys: Keys) -> Iterator[Refusal]:
    on = keys.is_on
    for schedule, steps in (
        ("save_strategy", "save_steps"),
        ("eval_strategy", "eval_steps"),
        ("eval_strategy", "evals_per_epoch"),
    ):
        if on(steps) and keys.get(schedule) not in (None, False, "steps"):
            yield f"{steps} unless {schedule} is steps", "0.5"
    scheduled = (on("eval_steps") or on("eval_strategy")) and keys.get("eval_strategy") != "no"
    if scheduled and keys.get("val_set_size") == 0 and not on("test_datasets"):
        yield "eval_steps and eval_strategy with val_set_size: 0", "0.5"
    if on("early_stopping_patience") and not (on("save_steps") and on("eval_steps")):
        yield "early_stopping_patience without save_steps and eval_steps", "0.5"
    if on("batch_size") and not on("micro_batch_size"):
        yield "batch_size without micro_batch_size", "0.5"
    if keys.get("save_safetensors") is False:
        yield "save_safetensors: false", "0.14"


def _of_training(keys: Keys, reading: Reading) -> Iterator[Refusal]:
    strategy, optimizer, on = reading.known("strategy", ""), keys.text("optimizer"), keys.is_on
    for start, since in _NOT_WITH_DEEPSPEED.items():
        if strategy.startswith("zero") and optimizer.startswith(start):
            yield f"{optimizer[:80]} with DeepSpeed", since
    if strategy == "fsdp" and "8bit" in optimizer and reading.known("cpu_offload") == "all":
        yield "8-bit optimizers with FSDP1's offload_params", "0.5"
    if on("unfrozen_parameters") and on("gradient_checkpointing_kwargs.use_reentrant"):
        yield "unfrozen_parameters with use_reentrant: true", "0.5"
    if keys.get("rl") == "kto" and keys.get("remove_unused_columns") is not False:
        yield "rl: kto without remove_unused_columns: false", "0.6"
    if on("deepspeed") and on("torch_compile"):
        yield "torch_compile with DeepSpeed", "0.5", "0.13"
    if on("tiled_mlp") and not strategy.startswith("zero"):
        yield "tiled_mlp without DeepSpeed", "0.11", "0.12"


def _of_kernels(keys: Keys, reading: Reading) -> Iterator[Refusal]:
    on = keys.is_on
    if keys.has("liger_swiglu") and keys.has("liger_glu_activation") and "LigerPlugin" in str(keys.get("plugins")):
        yield "liger_swiglu beside liger_glu_activation", "0.5"
    for kernel in filter(on, KERNELS[:3]):
        if on("rl"):
            yield f"{kernel} beside rl", "0.10", "0.16"
        if on("peft_use_dora"):
            yield f"{kernel} beside peft_use_dora", "0.12", "0.16"
    older = [key for key in OLDER_ATTENTION if on(key)]
    if older and keys.has("attn_implementation"):
        yield f"{older[0]} beside attn_implementation. Keep one", "0.17"
    if len(rivals := [key for key in older if key != "eager_attention"]) > 1:
        yield f"{rivals[0]} beside {rivals[1]}. Keep one", "0.8.1", "0.17"
    if on("batch_flattening") and keys.get("batch_flattening") != "auto":
        if on("sample_packing"):
            yield "batch_flattening beside sample_packing. Keep one", "0.7"
        elif not reading.known("padding_free"):
            yield "batch_flattening without attn_implementation: flash_attention_2", "0.7"


def _of_fsdp1(keys: Keys) -> Iterator[Refusal]:
    names = [
        f"fsdp_config.{start}{name}" for name in ("sharding_strategy", "forward_prefetch") for start in ("", "fsdp_")
    ]
    for key in [*filter(keys.is_on, ["fsdp"]), *filter(keys.has, names)][:1]:
        yield (
            f"{key}, since FSDP1 went in 0.20. Remove it and use fsdp_version: 2, or add --versions axolotl=0.19",
            "0.20",
        )


def note_refusals(reading: Reading, keys: Keys) -> None:
    release = str(reading.versions.trainer)
    found = (_of_tables(keys), _of_schedule(keys), _of_training(keys, reading), _of_kernels(keys, reading))
    for what, *releases in chain(*found, _of_fsdp1(keys)):
        if is_within(release, *releases):
            reading.rejects(f"Axolotl {release}", what)
    if keys.get("tf32") is True:  # `auto` asks the card
        arguments.note_tf32(reading, f"Axolotl {release}")


_OWN_RING = "shares each sequence through Axolotl's own ringmaster or ring-flash-attn, and not through accelerate"
_OTHER_MESH = "divides the GPUs in another way than plain sharding"
_DEGREES = {
    **dict.fromkeys(("tensor_parallel_size", "expert_parallel_size"), _OTHER_MESH),
    **dict.fromkeys(("context_parallel_size", "sequence_parallel_degree"), _OWN_RING),
}
_PARTS = {"unfrozen_parameters": "weights", "lisa_n_layers": "layers at a time"}


def _note_trained_weights(reading: Reading, keys: Keys) -> None:
    """freeze_layers_except and LISA turn gradients on as well as off, whatever peft has frozen."""
    is_full = reading.known("method") == "full"
    for key in filter(keys.is_on, _PARTS):
        if is_full:
            reading.errs(key, HIGH, f"trains only some {_PARTS[key]}")
        else:
            reading.errs(key, LOW, "can train the model's own weights beside the adapters")
    if is_full or not keys.is_on(key := "peft_ensure_weight_tying"):
        return
    if set(vocabulary_tables(reading)) <= set(reading.known("modules_to_save") or ()):
        reading.errs(key, HIGH, "lets the embedding and a tied head share their trained copy")
    else:
        reading.errs(key, LOW, "extends the training of a vocabulary table to the one that is tied to it")


def _note_vocabulary(reading: Reading, keys: Keys) -> None:
    """ModelLoader._resize_token_embeddings grows the tables to the tokenizer's length."""
    if keys.is_on(key := "tokenizer_config") and keys.get(key) != keys.get("base_model"):
        reading.errs(key, LOW, "names another tokenizer, to whose size the vocabulary grows")
    if keys.is_on(key := "special_tokens") and keys.boolean("mean_resizing_embeddings", True):
        reading.resizing = Resizing(key, f"If {key} adds a token,", "Set mean_resizing_embeddings: false.")


def _note_patches(reading: Reading, keys: Keys) -> None:
    arguments.note_remote_code(reading, keys)
    if keys.is_on("tiled_mlp") and not keys.boolean(key := "tiled_mlp_use_original_mlp", True):
        reading.errs(key, LOW, "is off, so each MLP is compiled, which changes what is kept")
    if keys.is_on(key := "processor_kwargs") and reading.known("images"):
        reading.errs(key, LOW, "can change how many tokens an image makes")
    second_loss = "sft" in keys.names(key := "dpo_loss_type") and reading.known("task") == "dpo"
    if second_loss and not reading.behaviours.trl_fuses_head:
        reading.errs(key, LOW, "holds sft, a second loss over the logits")
    if keys.get(key := "wandb_watch") in ("all", "gradients", "parameters"):  # wandb's log_tensor_stats
        reading.errs(key, LOW, "takes histograms on the GPU, from an fp32 copy of each tensor")


def _asks_for_what_is_counted(reading: Reading, keys: Keys) -> dict[str, bool]:
    """The keys that are otherwise not modelled, and whether each has the one value that is."""
    is_mxfp4 = bool(reading.model.spec and reading.model.spec.checkpoint_dtype == "mxfp4")
    unpacks = keys.get("model_quantization_config_kwargs") == {"dequantize": True}
    return {
        "model_quantization_config": is_mxfp4 and unpacks and keys.get("model_quantization_config") == "Mxfp4Config",
        "experts_implementation": keys.get("experts_implementation") == "grouped_mm",
        "cls_model_config": str(keys.get("cls_model_config")).endswith("TextConfig"),  # which leaves the towers out
    }


def note_unmodelled(reading: Reading, keys: Keys) -> None:
    counted, table = _asks_for_what_is_counted(reading, keys), key_list("axolotl").unmodelled
    reading.note_unmodelled(keys, {key: each for key, each in table.items() if not counted.get(key)})
    _note_trained_weights(reading, keys)
    _note_vocabulary(reading, keys)
    _note_patches(reading, keys)
    for key, what in _DEGREES.items():
        if (keys.integer(key) or 1) > 1:
            reading.divides(key, what)
    if (keys.integer(key := "dp_replicate_size") or 1) > 1:
        reading.errs(key, LOW, _OTHER_MESH)
    for key in ("overrides_of_model_kwargs", "model_kwargs"):
        arguments.note_other_keys(reading, keys.section(key), ("use_cache",))
    arguments.note_revision(reading, keys, keys.first("revision_of_model", "model_revision"))
    if keys.text("nf4_backend") == "torchao":
        reading.errs("nf4_backend", LOW, "keeps the 4-bit weights in torchao's format, with other temporaries")
    if not keys.boolean("experimental_skip_move_to_device", True) and reading.known("strategy") == "fsdp2":
        reading.errs("experimental_skip_move_to_device", LOW, "is off, so each GPU can first hold the whole model")
    reading.note_unmodelled(keys.section("peft"), {"loftq_config": (LOW, "decomposes every weight while loading")})
    note_initialization(reading, keys, "peft_init_lora_weights")
