"""The arguments of `swift sft`, `pt` and `rlhf`: how ms-swift reads each, and how an option is written."""

import re
from dataclasses import replace
from math import ceil

from vramfit.documents.keys import Keys
from vramfit.models.weights.modules import modules_of
from vramfit.options.declared import FLASH
from vramfit.options.targets import ALL_LINEAR
from vramfit.trainers.common import adapters, arguments
from vramfit.trainers.common.checkpoint import checkpoint_dtype
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.data_file import HELD_OUT
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.table import (
    ARGUMENT_KEYS,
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
from vramfit.trainers.common.worst_cases import ROUTER_LOSS, resized, whole_context, worst_of
from vramfit.trainers.swift import checks, data, deepspeed
from vramfit.trainers.swift.checks import RLHF_TYPES, mapping, variable
from vramfit.trainers.swift.grpo import read_grpo, write_grpo
from vramfit.trainers.swift.media import read_media
from vramfit.trainers.swift.rules import TITLE

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_DTYPE_NAMES = {ours: name for name, ours in _DTYPES.items()}
_ONLY_RLHF = ("rlhf_type", "beta", "rpo_alpha", "ref_model", "ref_adapters", "label_smoothing", "ld_alpha")
_BINARY_SCALES = {"default", "last_round", "all", "ignore_empty_think", "ignore_think_prefix"}
_SAMPLES_PER_UPDATE = 16  # which accumulation makes up, unless it is set
_WORDS_MULTIPLE = 128  # of a vocabulary that has grown


def _dtype(keys: Keys, key: str) -> str | None:
    return keys.choice(key, _DTYPES, "") if keys.has(key) else None


def _read_task(reading: Reading, keys: Keys) -> None:
    """A file does not name its command, so the keys that only `swift rlhf` has stand for that."""
    is_rlhf = any(map(keys.has, _ONLY_RLHF))
    reading.take("task", keys, "rlhf_type", keys.choice("rlhf_type", RLHF_TYPES, "dpo") if is_rlhf else "sft")
    if keys.has("ref_model") and keys.get("ref_model") != keys.get("model"):
        reading.errs("ref_model", LOW, "names another model, which is taken to be as large as the trained one")


def _read_quantization(reading: Reading, keys: Keys) -> None:
    library = keys.text("quant_method")
    if library in ("", "awq", "gptq", "gptq_v2"):  # the checkpoint decides
        reading.note_idle(keys, ("quant_bits",), "without quant_method: bnb")
        return
    if reading.options["method"] == "full":
        raise keys.refuse("quant_method", "quantized weights cannot be trained. Use tuner_type: lora.")
    if library != "bnb":
        reading.errs("quant_method", LOW, f"is {library[:80]}, estimated as bitsandbytes")
    elif keys.integer("quant_bits") not in (4, 8):
        raise keys.refuse("quant_bits", "bitsandbytes takes 4 or 8.")
    reading.take("method", keys, "quant_method", "qlora")
    if keys.text("quant_bits") not in ("1", "2", "3", "4"):
        reading.take("quant", keys, "quant_bits", "int8")
    else:
        usual = "bf16" if reading.options["dtype"] == "bf16" else "fp32"
        reading.take("compute_dtype", keys, "bnb_4bit_compute_dtype", _dtype(keys, "bnb_4bit_compute_dtype") or usual)


def _module_names(reading: Reading, keys: Keys, key: str, *usual: str) -> list[str]:
    """With all-embedding and all-norm spelled out."""
    modules = [each for each, _ in modules_of(reading.model.spec).counted()] if reading.model.spec else []
    groups = {
        "all-embedding": [each.name for each in modules if each.group == "embedding"] or ["embed_tokens"],
        "all-norm": [each.name for each in modules if each.kind == "norm"] or ["norm"],
    }
    if any(each.group == "experts" for each in modules) and reading.behaviours.experts_are_fused:
        # find_all_linears goes by class, so unlike peft it passes over stacked experts and their router.
        groups[ALL_LINEAR] = [each.name for each in modules if each.kind == "linear" and each.group != "head"]
    return list(dict.fromkeys(name for each in keys.names(key) or usual for name in groups.get(each, [each])))


def _read_lora(reading: Reading, keys: Keys) -> None:
    if keys.has("target_regex"):
        adapters.read_targets(reading, keys, "target_regex", keys.text("target_regex"))
    else:
        names = _module_names(reading, keys, "target_modules", ALL_LINEAR)
        adapters.read_targets(reading, keys, "target_modules", names)
    adapters.read_parameters(reading, keys, "target_parameters")
    adapters.read_saved_modules(reading, keys, "modules_to_save", _module_names(reading, keys, "modules_to_save"))
    if keys.is_on("init_weights"):
        adapters.note_initialization(reading, keys, "init_weights")
    reading.take("adapter_dtype", keys, "lora_dtype", _dtype(keys, "lora_dtype") or "fp32")
    if keys.text("lora_bias", "none") != "none":
        reading.errs("lora_bias", LOW, "trains the biases")


def _tuner_key(keys: Keys) -> str:
    return keys.first("tuner_type", "train_type")


def _read_method(reading: Reading, keys: Keys) -> None:
    kind = keys.text(key := _tuner_key(keys), "lora")
    if kind not in ("lora", "full"):
        reading.errs(key, LOW, f"is {kind[:80]}, estimated as LoRA")
    if keys.text("tuner_backend", "peft") != "peft":
        reading.errs("tuner_backend", LOW, "loads and adapts the model with another library")
    reading.take("method", keys, key, "full" if kind == "full" else "lora")
    _read_quantization(reading, keys)
    if kind == "full":
        reading.note_idle(keys, lora_keys(KEYS), f"with {key}: full")
    else:
        _read_lora(reading, keys)


def _read_precision(reading: Reading, keys: Keys) -> None:
    """_init_mixed_precision sets each switch that is unset from the weights' type. That of fp32 weights is fp16."""
    dtype = _dtype(keys, "torch_dtype") or checkpoint_dtype(reading.model) or "bf16"
    reading.take("dtype", keys, "torch_dtype", dtype)
    switches = {"bf16": keys.boolean("bf16", dtype == "bf16"), "fp16": keys.boolean("fp16", dtype != "bf16")}
    if all(switches.values()):
        reading.rejects(TITLE, f"bf16 with fp16, and with {dtype} weights one is on unless it is set to false")
    autocast = next((name for name, is_on in switches.items() if is_on), "none")
    reading.take("autocast", keys, "fp16" if autocast == "fp16" else "bf16", autocast)


def _read_length(reading: Reading, keys: Keys) -> None:
    """A sample that is longer than packing_length gets a row to itself."""
    limits = ("max_length", "packing_length") if keys.boolean("packing") else ("max_length",)
    key, spec = max(limits, key=lambda each: keys.integer(each) or 0), reading.model.spec
    if keys.has("max_length"):
        reading.take("sequence_len", keys, key, keys.integer(key))
    elif keys.has("max_model_len") or (spec and keys.boolean("packing")):
        reading.take("sequence_len", keys, "max_model_len", keys.integer("max_model_len") or (spec and spec.max_length))
    else:
        reading.leave("sequence_len", "max_length")
        worst = None if keys.has("rope_scaling") else whole_context(spec)
        reading.errs("max_length", LOW, "is unset, so a sample can be as long as the model's context", worst)
    if keys.is_on("cached_dataset") and keys.text("truncation_strategy", "delete") == "split":
        reading.errs("cached_dataset", LOW, "holds rows that were split when it was saved, perhaps at another length")


def _processes(keys: Keys) -> int | None:
    key = variable(keys, "NPROC_PER_NODE")
    return keys.integer(key) if keys.text(key).isdecimal() else None


def _is_one_process(keys: Keys) -> bool:
    return "," in keys.text(variable(keys, "CUDA_VISIBLE_DEVICES")) and not keys.has(variable(keys, "NPROC_PER_NODE"))


def _read_batches(reading: Reading, keys: Keys) -> None:
    if keys.has("ENV.NPROC_PER_NODE") or keys.has("ENV.NNODES"):
        gpus = (_processes(keys) or 1) * (keys.integer("ENV.NNODES") or 1)
        reading.take("gpus", keys, keys.first("ENV.NPROC_PER_NODE", "ENV.NNODES"), gpus)
    if not keys.has(key := "gradient_accumulation_steps") and reading.options["task"] != "grpo":
        rows = reading.options["batch_size"] * (1 if _is_one_process(keys) else reading.known("gpus", 1))
        reading.take("grad_accum", keys, key, ceil(_SAMPLES_PER_UPDATE / rows))
    for key in filter(keys.has, ("ENV.PYTORCH_CUDA_ALLOC_CONF", "ENV.PYTORCH_ALLOC_CONF")):
        reading.take("expandable_segments", keys, key, bool(re.search(r"expandable_segments:\s*True", keys.text(key))))


def _takes_own_loss(keys: Keys) -> bool:
    """Seq2SeqTrainer.compute_loss then withholds the labels, so the model returns whole logits even under Liger."""
    is_binary = keys.boolean("is_binary_loss_scale", {*keys.text("loss_scale", "all").split("+")} <= _BINARY_SCALES)
    return not is_binary or any(map(keys.is_on, ("enable_dft_loss", "enable_channel_loss", "loss_type")))


def _read_kernels(reading: Reading, keys: Keys) -> None:
    name = keys.text("attn_impl")
    arguments.read_attention(reading, keys, "attn_impl", "flash_attention_2" if name == "flash_attn" else name)
    if name not in ("flash_attn", *FLASH):
        for key in filter(keys.boolean, ("packing", "padding_free")):
            reading.rejects(TITLE, f"{key} without a flash attn_impl")
    reading.leave("loss", "use_liger_kernel")
    if keys.boolean("use_liger_kernel"):
        is_fused = reading.options["task"] == "sft" and not _takes_own_loss(keys)
        reading.take("loss", keys, "use_liger_kernel", "liger" if is_fused else "full")
        reading.note_unmodelled(keys, {"liger_kernel_config": (LOW, "chooses among Liger's kernels")})
    mode: bool | str = keys.boolean("gradient_checkpointing", True)
    if mode and (more := mapping(keys, "gradient_checkpointing_kwargs")).has("use_reentrant"):
        mode = "reentrant" if more.boolean("use_reentrant") else "nonreentrant"
    reading.take("checkpointing", keys, "gradient_checkpointing", mode)


def _note_values(reading: Reading, keys: Keys) -> None:
    """The arguments that are not modelled at some of their values."""
    spec = reading.model.spec
    if keys.number("sequence_parallel_size") > 1:
        reading.divides("sequence_parallel_size", "shares each sequence among GPUs, in a way of its own")
    if keys.is_on("loss_type") and reading.options["task"] == "sft":
        reading.errs("loss_type", LOW, "takes another loss")
    if keys.number("router_aux_loss_coef") > 0 and (not spec or spec.num_experts):
        reading.errs("router_aux_loss_coef", LOW, "keeps every layer's router logits for a second loss", ROUTER_LOSS)
    if keys.text("experts_impl", "grouped_mm") != "grouped_mm":
        reading.errs("experts_impl", LOW, "runs the experts in another way")
    if keys.text("optimizer", "default") not in ("default", "lorap", "multimodal", "galore"):
        reading.errs("optimizer", LOW, "replaces the optimizer")
    if keys.boolean("use_galore") or keys.get("optimizer") == "galore":
        ranked = replace(keys, values={"galore_rank": keys.integer("galore_rank", 128)})
        reading.errs("use_galore", LOW, "projects the gradients", worst_of("use_galore", ranked))
    if words := keys.names("new_special_tokens"):
        worst = None if any(each.endswith(".txt") for each in words) else resized(len(words) + _WORDS_MULTIPLE - 1)
        reading.errs("new_special_tokens", LOW, "can grow the vocabulary", worst)
    if keys.number("lisa_activated_layers") > 0:
        reading.errs("lisa_activated_layers", HIGH, "trains a few layers at a time")
    others = mapping(keys, "model_kwargs")
    arguments.note_other_keys(
        reading, others, tuple(filter(re.compile("(?i).*max_(pix|tok|fra)").match, others.values))
    )


def read(keys: Keys, reading: Reading) -> None:
    _read_task(reading, keys)
    _read_precision(reading, keys)
    _read_method(reading, keys)
    samples = reading.options["task"] == "grpo"
    if not samples:
        _read_length(reading, keys)
    reading.read(keys, KEYS)
    _read_batches(reading, keys)
    if samples:
        read_grpo(reading, keys)
    elif keys.is_on("use_vllm"):
        reading.errs("use_vllm", LOW, "starts vLLM")
    _read_kernels(reading, keys)
    arguments.read_arguments(reading, keys, evaluation="val_dataset or split_dataset_ratio")
    arguments.note_revision(reading, keys, "model_revision")
    arguments.note_remote_code(reading, replace(keys, values={"trust_remote_code": True}))  # it always does
    read_media(reading, keys)
    _note_values(reading, keys)
    reading.note_unmodelled(keys, key_list("swift").unmodelled)
    checks.note_unknown_keys(reading, keys)


def _read_split(reading: Reading, keys: Keys) -> None:
    """is_mp: a process that has two cards or more spreads its layers over them."""
    key, processes = variable(keys, "CUDA_VISIBLE_DEVICES"), _processes(keys)
    cards = len(keys.text(key).split(","))
    if cards < 2 * (processes or 1) or "strategy" in reading.flags:
        return
    if not _is_one_process(keys):
        reading.divides(key, "shows more cards than NPROC_PER_NODE starts processes, so each splits its layers")
    elif reading.known("gpus", cards) > 1:
        for each in filter(keys.is_on, ("deepspeed", "use_liger_kernel")):
            reading.rejects(TITLE, f"{each} on several cards without NPROC_PER_NODE")
        reading.take("gpus", keys, key, cards)
        reading.take("strategy", keys, key, "split")


def finish(keys: Keys, reading: Reading) -> None:
    spec = reading.model.spec
    _read_split(reading, keys)
    if reading.known("strategy") != "zero3":
        return
    if reading.known("method") == "qlora" and not keys.has("bnb_4bit_quant_storage"):
        reading.errs("bnb_4bit_quant_storage", LOW, "is unset, so ZeRO-3 may not shard the quantized weights")
    if spec and spec.num_experts and not reading.behaviours.experts_are_fused:  # _deepspeed_set_z3_leaf_modules
        reading.errs("deepspeed", LOW, "gathers all of a layer's experts at once")


def _write_method(writing: Writing) -> None:
    options = writing.options
    if method := options.get("method", "qlora" if "quant" in options else None):
        writing.edits[_tuner_key(writing.keys)] = "full" if method == "full" else "lora"
        bits = {"int8": 8, "nf4": 4, "fp4": 4}.get(options.get("quant", ""), writing.get("quant_bits") or 4)
        writing.edits |= {"quant_method": "bnb", "quant_bits": bits} if method == "qlora" else _UNQUANTIZED


_UNQUANTIZED = dict.fromkeys(("quant_method", "quant_bits"))


def _write_precision(writing: Writing) -> None:
    if autocast := writing.options.get("autocast"):
        writing.edits |= {name: autocast == name for name in ("bf16", "fp16")}
    if writing.options.get("strategy") == "zero3" and writing.get("quant_bits") == 4:
        writing.edits["bnb_4bit_quant_storage"] = writing.get("torch_dtype") or "bfloat16"


def _write_targets(writing: Writing) -> None:
    if names := writing.options.get("lora_targets"):
        writing.edits |= {"target_modules": list(names), "target_regex": None}


def _write_reentrance(writing: Writing) -> None:
    if (mode := writing.options.get("checkpointing")) in REENTRANT:
        writing.edits["gradient_checkpointing_kwargs"] = {"use_reentrant": REENTRANT[mode]}


def _has_held_out_rows(keys: Keys) -> bool:
    return keys.is_on("val_dataset") or keys.is_on("cached_val_dataset") or keys.number("split_dataset_ratio") > 0


def _write_held_out(writing: Writing) -> None:
    if "eval_batch_size" in writing.options and not _has_held_out_rows(writing.keys):
        writing.edits["split_dataset_ratio"] = HELD_OUT


def _evaluates(keys: Keys, options: Options) -> bool:
    """_init_eval_strategy: as often as it saves, if there are rows for that."""
    return _has_held_out_rows(keys) and keys.get(keys.first("eval_strategy", "save_strategy")) not in ("no", False)


KEYS: Table = {
    "task": Key("rlhf_type", values={task: name for name, task in RLHF_TYPES.items()} | {"sft": None}),
    "method": Key(write=_write_method),
    "dtype": Key("torch_dtype", values=_DTYPE_NAMES),
    "quant": Key("bnb_4bit_quant_type", "nf4", when=arguments.in_4_bits, values=same("nf4", "fp4")),
    "double_quant": Key("bnb_4bit_use_double_quant", True, when=arguments.in_4_bits),
    "compute_dtype": Key("bnb_4bit_compute_dtype", values=_DTYPE_NAMES),
    "lora_r": Key("lora_rank", 8, when=with_adapters),
    "lora_dropout": Key("lora_dropout", 0.05, when=with_adapters),
    "dora": Key("use_dora", False, when=with_adapters),
    "lora_targets": Key("target_modules", write=_write_targets),
    "modules_to_save": Key("modules_to_save"),
    "adapter_dtype": Key("lora_dtype", values=_DTYPE_NAMES),
    "sequence_len": Key("max_length"),
    "generation": Key(write=write_grpo),
    **ARGUMENT_KEYS,
    "batch_size": replace(ARGUMENT_KEYS["batch_size"], default=1),
    "eval_batch_size": replace(ARGUMENT_KEYS["eval_batch_size"], default=1, when=_evaluates),
    **{option: key for option, key in arguments.LOOP_KEYS.items() if option != "use_cache"},
    "autocast": Key(write=_write_precision),
    "held_out": Key(write=_write_held_out),
    "checkpointing": Key("gradient_checkpointing", values=CHECKPOINTS),
    "reentrant": Key(write=_write_reentrance),
    "packing": Switch("packing"),
    "padding_free": Switch("padding_free"),
    "image_size": arguments.media_keys("max_pixels", "freeze_vit", "freeze_aligner"),
    "attention": Key("attn_impl", values=arguments.NAMED_ATTENTION),
    "liger": arguments.liger_switch("use_liger_kernel"),
}


CONFIG_FORMAT = ConfigFormat(
    name="swift",
    title=TITLE,
    conversion="argparse",
    keys=KEYS,
    model_key="model",
    parameters_key="target_parameters",
    key_lists=("swift",),
    could_be_own=checks.is_own,
    read=read,
    write=lambda options, keys, behaviours: Writing(options, keys, behaviours).write(KEYS, keeps_nulls=False),
    refuse_task=checks.refuse_task,
    finish=finish,
    boilerplate=data.boilerplate,
    data_steps=data.data_steps,
    command=data.command,
    as_arguments=data.as_arguments,
    stock_deepspeed=deepspeed.NAMED,
    for_zero_on_one_gpu="export NPROC_PER_NODE=1",
)
