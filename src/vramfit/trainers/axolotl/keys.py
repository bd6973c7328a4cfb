"""A file for `axolotl train`: how Axolotl reads each key, and how an option is written."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.errors import TrainerRefuses
from vramfit.options.declared import FLASH
from vramfit.options.objectives import OBJECTIVES, USUAL_SHARE
from vramfit.options.quantization import is_saved_by_bitsandbytes, saved_quantization
from vramfit.options.targets import ALL_LINEAR, modules_for
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.axolotl.checks import note_refusals, note_unmodelled
from vramfit.trainers.axolotl.data import boilerplate, data_steps, named_data, read_rows
from vramfit.trainers.axolotl.deepspeed import STOCK_DEEPSPEED
from vramfit.trainers.axolotl.kernels import OLDER_ATTENTION, read_kernels, write_kernels, write_plugins
from vramfit.trainers.axolotl.rules import embedding_upcast, prefers_reentrant
from vramfit.trainers.common import arguments
from vramfit.trainers.common.adapters import read_parameters, read_saved_modules, read_targets
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import LOW, key_list, known_keys
from vramfit.trainers.common.reading import Reading, note_unknown, unsupported_task
from vramfit.trainers.common.rows import read_images
from vramfit.trainers.common.sampling import (
    COMPLETION,
    GATHER,
    VLLM_KEYS,
    note_endless,
    note_vllm_dtype,
    read_sampling,
    read_vllm,
    write_sampling,
)
from vramfit.trainers.common.table import (
    CHECKPOINTS,
    REENTRANT,
    Key,
    Options,
    Switch,
    Table,
    Writing,
    lora_keys,
    same,
    with_adapters,
)
from vramfit.trainers.common.worst_cases import reward_models
from vramfit.trainers.launch.fsdp import (
    BY_LAYER,
    FsdpSpelling,
    Section,
    config_edits,
    in_config,
    spelled,
    version_of,
    words_of,
)

VLLM_SECTION = {
    "vllm_share": Key("vllm.gpu_memory_utilization", float),
    "vllm_max_model_length": Key("vllm.max_model_len", int),
    "vllm_gpus": Key("vllm.tensor_parallel_size", int),
}
_ASYNC_GRPO = dict.fromkeys(("async_prefetch", "use_data_producer"), (LOW, "samples ahead of training"))


def task_of(keys: Keys) -> str:
    written = keys.text("rl")
    return "reward" if keys.boolean("reward_model") else {"": "sft", "ipo": "dpo"}.get(written, written)


def refuse_task(keys: Keys) -> None:
    if keys.boolean("process_reward_model"):
        raise unsupported_task(keys, "process_reward_model", "process reward modelling")
    if "Classification" in keys.text(key := keys.first("model_type", "type_of_model")) and task_of(keys) != "reward":
        raise unsupported_task(keys, key, "classification")
    if task_of(keys) not in OBJECTIVES:
        raise unsupported_task(keys, "rl", task_of(keys)[:80].upper())


def _read_task(reading: Reading, keys: Keys) -> None:
    task = task_of(keys)
    reading.take("task", keys, "reward_model" if task == "reward" else "rl", task)
    if task != "grpo":
        reading.note_idle(keys, ("trl", "vllm"), "without rl: grpo")


def _read_grpo(reading: Reading, keys: Keys) -> None:
    """Axolotl hands sequence_len to no GRPO trainer. A reward's name is a function's path, or a model's."""
    del reading.options["sequence_len"], reading.origins["sequence_len"]
    section = keys.section("trl")
    read_sampling(reading, section)
    if keys.has(beta := keys.first("rl_beta", "dpo_beta")) and not section.has("beta"):
        reading.take("kl", keys, beta, keys.number(beta) != 0)
    if reading.behaviours.grpo_starts_vllm_on_a_device:  # its keys were TRL's own then
        read_vllm(reading, section)
    elif section.boolean("use_vllm"):
        _read_vllm(reading, keys, section)
    reading.note_unmodelled(section, {**key_list("trl_grpo").unmodelled, **_ASYNC_GRPO})
    models = [name for name in section.names("reward_funcs") if "/" in name]
    if models:
        reading.take("reward_model", section, "reward_funcs", models[0])
    if models[1:]:
        reading.errs("trl.reward_funcs", LOW, "names more than one reward model", reward_models(models))


def _read_vllm(reading: Reading, keys: Keys, section: Keys) -> None:
    """GRPOStrategy passes vLLM's settings on only where the mode is written. Its server reads the same section."""
    if not section.has(COMPLETION):
        note_endless(reading, section)
    if section.has("vllm_mode") or reading.known("generation") == "server":
        reading.read(keys, VLLM_SECTION)
        if reading.known("generation") == "server":
            note_vllm_dtype(reading, keys, "vllm.dtype")
        return
    reading.take("generation", section, "use_vllm", "vllm")
    reading.take("vllm_share", section, "vllm_mode", USUAL_SHARE)
    names = (key.name for key in VLLM_SECTION.values())
    reading.note_idle(keys, (*names, "trl.vllm_enable_sleep_mode"), "without trl.vllm_mode")


def _read_precision(reading: Reading, keys: Keys) -> None:
    """resolve_dtype. torch counts emulated bf16 as support, so auto is bf16 on every card."""
    fp16, written = keys.boolean("fp16"), keys.get("bf16", "auto")
    bf16 = (not fp16 if written == "auto" else written == "full" or keys.boolean("bf16")) or keys.boolean("bfloat16")
    narrow = fp16 or keys.boolean("float16") or keys.boolean("load_in_8bit")
    key = "fp16" if fp16 and not bf16 else "bf16"
    reading.take("dtype", keys, key, "bf16" if bf16 else "fp16" if narrow else "fp32")
    reading.take("autocast", keys, key, "none" if written == "full" else "bf16" if bf16 else "fp16" if fp16 else "none")


def _read_quantization(reading: Reading, keys: Keys, adapter: str) -> None:
    four, eight = keys.boolean("load_in_4bit"), keys.boolean("load_in_8bit")
    if adapter == "full" and (four or eight):
        raise keys.refuse(
            "load_in_4bit" if four else "load_in_8bit", "Axolotl refuses that without an adapter.", TrainerRefuses
        )
    if adapter == "qlora" and (eight or not four):
        raise keys.refuse("adapter", "Axolotl then needs load_in_4bit: true, and no load_in_8bit.")
    reading.take("method", keys, "load_in_8bit" if eight else "adapter", "qlora" if eight else adapter)
    if eight:
        reading.take("quant", keys, "load_in_8bit", "int8")
    if adapter != "qlora":
        reading.note_idle(keys, ("bnb_config_kwargs",), "without adapter: qlora, so no weight is in 4 bits")
        return
    reading.note_unmodelled(
        keys.section("bnb_config_kwargs"), {"llm_int8_skip_modules": (LOW, "leaves some weights unquantized")}
    )


def _linear_names(reading: Reading) -> list[str]:
    """find_all_linear_names. Unlike peft's all-linear, it does not see stacked experts or their router."""
    spec = reading.model.spec
    modules = modules_for(spec, {"trainer": "axolotl", "versions": reading.versions}) if spec else []
    if not any(each.group == "experts" and each.kind != "linear" for each in modules):
        return [ALL_LINEAR]
    return list(dict.fromkeys(each.name for each in modules if each.kind == "linear" and each.group != "head"))


def _read_lora(reading: Reading, keys: Keys) -> None:
    if not keys.has("lora_r"):
        raise keys.refuse("lora_r", "an adapter needs a rank, and Axolotl has no default. Set it, or give -r.")
    names = keys.names("lora_target_modules")
    if keys.boolean("lora_target_linear"):
        read_targets(reading, keys, "lora_target_linear", [*_linear_names(reading), *names])
    else:
        is_pattern = isinstance(keys.get("lora_target_modules"), str)
        read_targets(reading, keys, "lora_target_modules", names[0] if is_pattern else names)
    read_parameters(reading, keys, "lora_target_parameters")
    read_saved_modules(reading, keys, "lora_modules_to_save", keys.names("lora_modules_to_save"))
    if keys.boolean("lora_fp32_gradients"):
        reading.take("adapter_dtype", keys, "lora_fp32_gradients", "fp32")
    elif not keys.boolean("peft_autocast_adapter_dtype", True) and not keys.has("rl"):  # DPOTrainer is not told
        reading.take("adapter_dtype", keys, "peft_autocast_adapter_dtype", reading.options["dtype"])


def _read_batches(reading: Reading, keys: Keys) -> None:
    if keys.has("batch_size") and keys.has("gradient_accumulation_steps"):
        raise keys.refuse(
            "batch_size", "Axolotl refuses that beside gradient_accumulation_steps. Keep one.", TrainerRefuses
        )
    if keys.has("pad_to_multiple_of"):
        reading.take("pad_to_multiple_of", keys, "pad_to_multiple_of", keys.integer("pad_to_multiple_of") or 1)
    if keys.has("batch_size"):
        steps = (keys.integer("batch_size") or 0) // reading.options["batch_size"]
        reading.take("grad_accum", keys, "batch_size", steps or 1)
    schedule = keys.get(keys.first("evals_per_epoch", "eval_steps", "eval_strategy", "evaluation_strategy"))
    evaluates = schedule not in (None, False, "no") or keys.boolean("eval_on_start")
    if (keys.number("val_set_size") or keys.is_on("test_datasets")) and evaluates:
        size = keys.integer("eval_batch_size") or reading.options["batch_size"]
        reading.take("eval_batch_size", keys, "eval_batch_size", size)
        if (keys.integer("eval_sequence_len") or 0) > reading.options["sequence_len"]:
            reading.errs("eval_sequence_len", LOW, "is longer than sequence_len")


def _saves_by_steps(keys: Keys) -> bool:
    return keys.is_on("save_steps") or keys.is_on("saves_per_epoch")


def _read_best_model(reading: Reading, keys: Keys) -> None:
    """Unless it is told not to, Axolotl loads the best model whenever it saves at steps at which it evaluates."""
    wanted = keys.boolean("load_best_model_at_end", True) or keys.is_on("early_stopping_patience")
    if wanted and _saves_by_steps(keys) and "eval_batch_size" in reading.options:
        reading.take("load_best_model", keys, "load_best_model_at_end", True)


def _read_checkpointing(reading: Reading, keys: Keys) -> None:
    if "checkpointing" in reading.options:  # offloaded, or FSDP's activation_checkpointing
        return
    key = "gradient_checkpointing"
    offloads = keys.get(key) in ("offload", "offload_disk")
    mode: str | bool = offloads or keys.boolean(key) or keys.is_on("activation_offloading")
    if mode:  # normalize_config
        written = f"{key}_kwargs.use_reentrant"
        usual = not any(map(keys.has, (written, "unfrozen_parameters", "rl")))
        usual &= prefers_reentrant(reading.behaviours, reading.known("strategy"))
        mode = "reentrant" if usual or keys.is_on(written) else "nonreentrant"
    reading.take("checkpointing", keys, key, mode)


def _read_attention(reading: Reading, keys: Keys) -> None:
    older = [key for key in OLDER_ATTENTION if keys.is_on(key)]
    # Up to 0.16 both may be set, and attn_implementation wins from 0.12, which brought it.
    is_named = keys.has("attn_implementation") and reading.behaviours.axolotl_reads_attn_implementation
    key = older[0] if older and not is_named else "attn_implementation"
    if keys.is_on("gemma4_hybrid_attn_impl"):  # its wide heads take SDPA with a mask, and the others FlashAttention
        reading.take("attention", keys, "gemma4_hybrid_attn_impl", "sdpa_efficient")
    else:
        arguments.read_attention(reading, keys, key, OLDER_ATTENTION.get(key) or keys.text(key))


def _read_packing(reading: Reading, keys: Keys) -> None:
    attention = reading.options.get("attention", "sdpa")
    separates = attention not in ("sdpa", "eager")  # attn_supports_packing
    if keys.boolean("sample_packing"):
        reading.take("packing", keys, "sample_packing", True)
        if stream := next(filter(keys.is_on, ("pretraining_dataset", "streaming")), None):
            # encode_packed_streaming fills one row of micro_batch_size * sequence_len, whatever the attention.
            reading.take("padding_free", keys, stream, True)
            if reading.flags.get("padding_free") is False:
                reading.rejected.append(f"With {stream} and sample_packing, Axolotl always joins a batch into one row.")
        else:
            joined = not keys.boolean("multipack_real_batches", not separates)
            reading.take("padding_free", keys, "multipack_real_batches", joined)
        if attention in FLASH and keys.boolean("pad_to_sequence_len", True):
            reading.take("padded", keys, "sample_packing", False)  # every batch has the full length, and no mask
    elif keys.is_on("batch_flattening") and separates:
        reading.take("padding_free", keys, "batch_flattening", True)


def _read_model(reading: Reading, keys: Keys) -> None:
    spec = reading.model.spec
    if keys.is_on("gptq") and (is_saved_by_bitsandbytes(reading.model) or not saved_quantization(reading.model)):
        reading.errs("gptq", LOW, "uses GPTQ's kernels, and the checkpoint is not known to be in that format")
    if keys.is_on("llama4_linearized_experts") and not (spec and spec.linear_experts):
        reading.errs("llama4_linearized_experts", LOW, "gives each expert linear layers of its own")
    key = keys.first("image_size", "processor_type")
    # A processor with the usual preparation of data gets text alone.
    if not (keys.is_on("image_size") or (keys.is_on(key) and keys.is_on("skip_prepare_dataset"))):
        return
    sides = keys.get("image_size")
    size = "x".join(map(str, sides)) if isinstance(sides, list) else sides
    if read_images(reading, keys, key, size):
        reading.warnings.append(
            "Each sample is taken to have one image, within sequence_len. Axolotl cuts no sample with images short, "
            "so give --images and -s if yours have more."
        )


def _read_upcasts(reading: Reading, keys: Keys) -> None:
    strategy, adapter = reading.known("strategy", ""), keys.text("adapter", "full") or "full"
    cuts = "CutCrossEntropyPlugin" in str(keys.get("plugins")) and keys.boolean("cut_cross_entropy", True)
    narrow = reading.known("attention", "sdpa") not in ("sdpa", "eager", "sdpa_math")
    upcast = embedding_upcast(reading.behaviours, adapter, strategy, needs_16_bits=narrow, cuts_loss=cuts)
    four, skip = keys.boolean("load_in_4bit"), "embeddings_skip_upcast"
    if four and keys.boolean(skip):
        upcast = "never"
    elif upcast == "never" and not keys.boolean(skip, True) and reading.known("method") == "qlora":
        upcast = "never" if strategy.startswith("fsdp") else "loading"
    if upcast != embedding_upcast(reading.behaviours, adapter, strategy, needs_16_bits=narrow):
        reading.take("upcast_embeddings", keys, skip if keys.has(skip) else "plugins", upcast)
    if four and reading.known("method") == "lora":
        reading.take("upcast_linears", keys, "load_in_4bit", True)
        reading.warnings.append(
            "load_in_4bit quantizes nothing without adapter: qlora, and makes Axolotl upcast the weights to fp32."
        )


def _read_loading(reading: Reading, keys: Keys) -> None:
    if reading.known("method") != "qlora" or not reading.known("strategy", "").startswith("fsdp"):
        return
    efficient = "fsdp_config.cpu_ram_efficient_loading"
    if keys.has("fsdp_config"):  # otherwise the launcher's file has the say
        key = keys.first(efficient, "fsdp_config.fsdp_cpu_ram_efficient_loading")
        reading.take("efficient_loading", keys, key, keys.boolean(key))
        staged = keys.boolean("qlora_sharded_model_loading", True)
        if keys.boolean(key) and not staged and reading.known("strategy") == "fsdp2":
            raise keys.refuse("qlora_sharded_model_loading", f"Axolotl refuses that beside {key}.", TrainerRefuses)


def finish(keys: Keys, reading: Reading) -> None:
    """What depends on the strategy."""
    if reading.options["task"] == "grpo":
        _read_grpo(reading, keys)
    _read_checkpointing(reading, keys)
    _read_upcasts(reading, keys)
    _read_loading(reading, keys)
    note_unmodelled(reading, keys)
    note_refusals(reading, keys)


def read(keys: Keys, reading: Reading) -> None:
    _read_task(reading, keys)
    _read_precision(reading, keys)
    adapter = keys.choice("adapter", {"": "full", "lora": "lora", "qlora": "qlora"}, "")
    _read_quantization(reading, keys, adapter)
    if adapter == "full":
        idle = (*lora_keys(KEYS), "lora_target_linear")
        reading.note_idle(keys, idle, "without an adapter, so every weight is trained")
    else:
        _read_lora(reading, keys)
    reading.read(keys, KEYS)
    _read_batches(reading, keys)
    arguments.read_optimizer(reading, keys, "optimizer")
    _read_best_model(reading, keys)
    _read_attention(reading, keys)
    _read_packing(reading, keys)
    _read_model(reading, keys)
    read_kernels(reading, keys)
    if keys.boolean("use_ray"):
        arguments.read_ray_workers(reading, keys)
    note_unknown(reading, keys, known_keys("axolotl"), "not among Axolotl's keys, so it ignores that.")


def _write_method(writing: Writing) -> None:
    options, keys = writing.options, writing.keys
    arguments.write_quantization(writing)
    if "method" in options or "quant" in options:
        adapter = "qlora" if writing.is_on("load_in_4bit") else "lora"
        writing.edits["adapter"] = None if options.get("method") == "full" else adapter
    if writing.edits.get("adapter") and not keys.has("adapter"):  # Axolotl has no default for these
        needed = {"lora_r": 16, "lora_alpha": 32}
        if not keys.has("lora_target_modules") and "lora_targets" not in options:
            needed["lora_target_linear"] = True
        writing.edits |= {key: value for key, value in needed.items() if not keys.has(key)}


def _write_all_linear(writing: Writing) -> None:
    if (targets := writing.options.get("lora_targets")) is not None:
        writing.edits["lora_target_modules"] = [name for name in targets if name != ALL_LINEAR] or None
        writing.override("lora_target_linear", ALL_LINEAR in targets)


def _write_quant(writing: Writing) -> None:
    if (quant := writing.options.get("quant")) and (quant == "fp4" or writing.keys.has(KEYS["quant"].name)):
        writing.edits[KEYS["quant"].name] = quant


def _write_batches(writing: Writing) -> None:
    if "grad_accum" in writing.options:
        writing.edits["batch_size"] = None
    if "eval_batch_size" in writing.options and not (writing.is_on("val_set_size") or writing.is_on("test_datasets")):
        writing.edits["val_set_size"] = 0.05
        if not (writing.is_on("eval_steps") or writing.is_on("evals_per_epoch")):  # Axolotl takes one schedule
            writing.edits["eval_strategy"] = "epoch"


def _write_precision(writing: Writing) -> None:
    arguments.write_mixed_precision(writing, writing.options.get("dtype", writing.options.get("autocast")))


def _clear_older_attention(writing: Writing) -> None:
    if "attn_implementation" in writing.edits:
        writing.edits |= dict.fromkeys(filter(writing.is_on, OLDER_ATTENTION), False)


def _write_packing(writing: Writing) -> None:
    options = writing.options
    if "packing" in options:
        writing.switch("sample_packing", options["packing"])
    if "padding_free" in options and writing.is_on("sample_packing"):
        writing.edits["multipack_real_batches"] = not options["padding_free"]
    elif "padding_free" in options:
        writing.override("batch_flattening", options["padding_free"])
    if writing.edits.get("sample_packing") and options.get("padded") is not False:
        writing.edits["pad_to_sequence_len"] = False


def _write_best_model(writing: Writing) -> None:
    if writing.options.get("load_best_model") is False and _saves_by_steps(writing.keys):
        writing.edits["load_best_model_at_end"] = False


def _write_images(writing: Writing) -> None:
    if size := writing.options.get("image_size"):
        width, height = map(int, size.split("x"))
        writing.edits["image_size"] = width if width == height else [width, height]
    if writing.options.get("images") and not writing.keys.has("processor_type"):
        writing.edits |= {"processor_type": "AutoProcessor", "skip_prepare_dataset": True}
        writing.edits["remove_unused_columns"] = False


def _write_task(writing: Writing) -> None:
    edits, task = writing.edits, writing.options.get("task", task_of(writing.keys))
    if task != task_of(writing.keys):
        edits |= {"rl": None if task in ("sft", "reward") else task, "reward_model": task == "reward" or None}
        edits |= {"num_labels": 1, "model_type": "AutoModelForSequenceClassification"} if task == "reward" else {}
        edits |= {"remove_unused_columns": False} if task in ("kto", "orpo", "reward") else {}
    if task == "grpo":
        sampling = write_sampling(writing.options, writing.keys.section("trl"), writing.behaviours)
        moved = {VLLM_KEYS[name].name: key.name for name, key in VLLM_SECTION.items()}
        edits |= {moved.get(key, f"trl.{key}"): value for key, value in sampling.items() if key != GATHER}


def _in_4_bits(keys: Keys, options: Options) -> bool:
    return keys.text("adapter") == "qlora"


_RESUME = ("resume_from_checkpoint", "auto_resume_from_checkpoints")
_NEFTUNE = ("neftune_noise_alpha", "noisy_embedding_alpha")
KEYS: Table = {
    "method": Key(write=_write_method),
    "lora_r": Key("lora_r", int, when=with_adapters),
    "lora_dropout": Key("lora_dropout", 0.0, when=with_adapters),
    "dora": Key("peft_use_dora", False, when=with_adapters),
    "modules_to_save": Key("lora_modules_to_save"),
    "lora_targets": Key("lora_target_modules"),
    "double_quant": Key("bnb_config_kwargs.bnb_4bit_use_double_quant", True, when=_in_4_bits),
    "compute_dtype": Key("bnb_config_kwargs.bnb_4bit_compute_dtype", str, when=_in_4_bits, values={}),
    "sequence_len": Key("sequence_len", 512),
    "batch_size": Key("micro_batch_size", 1),
    "grad_accum": Key("gradient_accumulation_steps", 1),
    "eval_batch_size": Key("eval_batch_size"),
    "optimizer": Key("optimizer"),
    "pad_to_multiple_of": Key("pad_to_multiple_of"),
    "all_linear": Key(write=_write_all_linear),
    "quant": Key("bnb_config_kwargs.bnb_4bit_quant_type", "nf4", when=_in_4_bits, write=_write_quant),
    "batches": Key(write=_write_batches),
    "dtype": Key(write=_write_precision),
    "checkpointing": Key("gradient_checkpointing", values=CHECKPOINTS),
    "reentrant": Key("gradient_checkpointing_kwargs.use_reentrant", of="checkpointing", values=REENTRANT),
    "attention": Key("attn_implementation", values=arguments.NAMED_ATTENTION),
    "older_attention": Key(write=_clear_older_attention),
    "packing": Key(write=_write_packing),
    "resume": Switch(_RESUME[1], spellings=_RESUME, off=None, test=Keys.is_on),
    "neftune": Switch(_NEFTUNE[0], spellings=_NEFTUNE, on=5, off=None, test=Keys.is_on),
    "load_best_model": Key(write=_write_best_model),
    "images": Key(write=_write_images),
    "quantize_experts": Switch(
        "quantize_moe_experts", when=lambda _, options: options["method"] == "qlora", values=same(True)
    ),
    "upcast": Key("load_in_4bit", of="upcast_linears", values=same(True)),  # all that it does without adapter: qlora
    "loss": Key(write=write_plugins),
    "tiled_mlp": Switch("tiled_mlp", when=lambda keys, _: not keys.has("tiled_mlp_num_shards")),
    "lora_kernels": Key(write=write_kernels),
    "task": Key(write=_write_task),
    "dpo_reference": Switch(
        "precompute_ref_log_probs",
        means="precomputed",
        test=lambda keys, name: task_of(keys) in ("dpo", "kto") and keys.boolean(name),
        values={"precomputed": True},
    ),
}


def _fsdp_section(keys: Keys, config: Keys, reading: Reading) -> Section:
    """setup_fsdp_envs hands the section to accelerate, and Trainer's own defaults fill the gaps."""
    words, version = words_of(keys), 1 if reading.behaviours.axolotl_has_fsdp1 else 2
    wraps = reading.behaviours.trainer_prefers_fsdp2 or "auto_wrap" in words
    return Section(config, keys.integer("fsdp_version") or version, wraps, "offload_params", words)


def _write_fsdp(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    if isinstance(keys.get("fsdp_config"), str):
        return {}
    config = keys.section("fsdp_config")
    version = version_of(options, keys.integer("fsdp_version") or 1)
    inside = {"auto_wrap_policy": BY_LAYER, "reshard_after_forward": True} if not config.values else {}
    inside |= config_edits(options, config, version)
    if "fsdp_wrap" in options:
        inside["auto_wrap_policy"] = BY_LAYER if options["fsdp_wrap"] == "layers" else "NO_WRAP"
    if "strategy" in options and config.has(spelled(config, "version")):
        inside["version"] = version
    if "cpu_offload" in options and (options["cpu_offload"] == "all") != config.is_on(
        spelled(config, "offload_params")
    ):
        inside["offload_params"] = options["cpu_offload"] == "all"
    return ({"fsdp_version": version} if "strategy" in options else {}) | in_config(config, inside)


FSDP = FsdpSpelling(lambda keys: keys.is_on("fsdp") or keys.is_on("fsdp_config"), _fsdp_section, _write_fsdp)


CONFIG_FORMAT = ConfigFormat(
    name="axolotl",
    title="Axolotl",
    conversion="pydantic",
    keys=KEYS,
    model_key="base_model",
    parameters_key="lora_target_parameters",
    key_lists=("axolotl",),
    read=read,
    write=lambda options, keys, behaviours: Writing(options, keys, behaviours).write(KEYS, keeps_nulls=False),
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    named_data=named_data,
    read_rows=read_rows,
    command=lambda run: "axolotl train",
    revision_keys=("revision_of_model", "model_revision"),
    tokenizer_key="tokenizer_config",
    config_key="base_model_config",
    gpu_count_keys=("dp_shard_size",),  # it must equal their number where nothing else divides them
    takes_launchers_precision=False,
    stock_deepspeed=STOCK_DEEPSPEED,
    fsdp=FSDP,
)
