"""A file for `trl sft --config` and its like: how trl/scripts reads each key, and how an option is written."""

import re

from vramfit.documents.keys import Keys
from vramfit.doubt import Worst
from vramfit.errors import LacksAdapters, TrainerRefuses
from vramfit.models.files.hf_config import DTYPES
from vramfit.options.declared import SHARDS_WEIGHTS
from vramfit.options.objectives import OBJECTIVES
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common import arguments
from vramfit.trainers.common.adapters import read_parameters, read_saved_modules, read_targets
from vramfit.trainers.common.arguments import note_refused
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import HIGH, LOW, Unmodelled, key_list, known_keys
from vramfit.trainers.common.reading import Reading, note_unknown
from vramfit.trainers.common.sampling import write_sampling
from vramfit.trainers.common.table import (
    ARGUMENT_KEYS,
    Key,
    Options,
    Switch,
    Table,
    Writing,
    lora_keys,
    same,
    with_adapters,
)
from vramfit.trainers.common.worst_cases import ROUTER_LOSS
from vramfit.trainers.trl.data import boilerplate, data_steps, named_data, read_rows
from vramfit.trainers.trl.tasks import (
    MARKS,
    READERS,
    SFT_LOSS_TYPES,
    SUBCOMMAND,
    packs_by_position,
    read_task,
    refuse_task,
    task_of,
)
from vramfit.units import TORCH_DTYPES

STORAGE = "bnb_4bit_quant_storage"
_ALLOCATOR = ("env.PYTORCH_CUDA_ALLOC_CONF", "env.PYTORCH_ALLOC_CONF")
_WITH_LENGTH = tuple(name for name, objective in OBJECTIVES.items() if not objective.generates)
_LAUNCHER_KEYS = frozenset((SUBCOMMAND, "env", "accelerate_config", "config_file", "num_processes", "nproc_per_node"))
_UNMODELLED: Unmodelled = {
    "model_init_kwargs.quantization_config": (HIGH, "quantizes the model"),
    "model_init_kwargs.use_kernels": (HIGH, "swaps in fused kernels"),
    "model_init_kwargs.device_map": (HIGH, "can spread the model over devices"),
    "dynamo_backend": (LOW, "has the launcher compile the model, which changes what is kept"),
}
_MODEL_ARGUMENTS = (  # those that are read, or have a warning of their own
    *("dtype", "torch_dtype", "attn_implementation", "quantization_config", "use_kernels", "device_map"),
    *("use_cache", "low_cpu_mem_usage"),
)
_CHECKPOINTING_UNMODELLED: Unmodelled = {
    "selective": (LOW, "keeps attention's outputs"),
}


def dtype_key(keys: Keys, behaviours: Behaviours, task: str = "") -> str:
    names = {"dtype": behaviours.trl_reads_dtype, "torch_dtype": behaviours.trl_reads_torch_dtype}
    read = [key for key, is_read in names.items() if is_read]
    within = keys.first("model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")
    return within if behaviours.trl_merges_model_kwargs and keys.has(within) else keys.first(*read)


def length_key(keys: Keys, behaviours: Behaviours, task: str) -> str:
    if task != "sft" or not behaviours.trl_reads_max_seq_length:
        return "max_length"
    return keys.first("max_length", "max_seq_length") if behaviours.trl_reads_max_length else "max_seq_length"


def attention_key(keys: Keys, behaviours: Behaviours, task: str = "") -> str:
    within = "model_init_kwargs.attn_implementation"
    return within if behaviours.trl_merges_model_kwargs and keys.has(within) else "attn_implementation"


def checkpointing_key(keys: Keys, behaviours: Behaviours, suffix: str = "") -> str:
    newer = f"activation_checkpointing{suffix}"
    return newer if behaviours.checkpointing_has_new_name and keys.has(newer) else f"gradient_checkpointing{suffix}"


def _read_dtype(reading: Reading, keys: Keys) -> None:
    key = dtype_key(keys, reading.behaviours)
    unset = keys.is_null(key) or (not keys.has(key) and reading.behaviours.trl_reads_torch_dtype)
    default = "auto" if unset and reading.behaviours.loading_follows_checkpoint_dtype else "float32"
    dtype = keys.choice(key, {**DTYPES, "auto": None}, default)
    if dtype is None:
        spec, config = reading.model.spec, reading.model.config or {}
        dtype = spec.checkpoint_dtype if spec else DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
        if dtype is None:
            is_quantized = keys.is_on("load_in_4bit") or keys.is_on("load_in_8bit")
            worst = None if is_quantized else Worst("the checkpoint may be in fp32", {"dtype": "fp32"})
            cause = "leaves the type to the checkpoint, taken as bfloat16 though some are float32"
            reading.errs(key, LOW, cause, worst)
    reading.take("dtype", keys, key, dtype or "bf16")
    if unset and keys.boolean("load_in_4bit"):  # BitsAndBytesConfig's own default
        reading.take("compute_dtype", keys, key, "fp32")


def _read_method(reading: Reading, keys: Keys) -> None:
    four, eight, peft = (keys.boolean(key) for key in ("load_in_4bit", "load_in_8bit", "use_peft"))
    bits = "load_in_4bit" if four else "load_in_8bit"
    if four and eight:
        raise keys.refuse("load_in_8bit", "load_in_4bit is true too, which TRL refuses. Keep one.", TrainerRefuses)
    if (four or eight) and not peft:
        raise keys.refuse(bits, "quantized weights cannot be trained in full. Add use_peft: true.", LacksAdapters)
    reading.take(
        "method", keys, bits if four or eight else "use_peft", "qlora" if four or eight else "lora" if peft else "full"
    )
    if not four:
        reading.note_idle(keys, ("bnb_4bit_quant_type", "use_bnb_nested_quant"), "without load_in_4bit")
    if eight:
        reading.take("quant", keys, bits, "int8")
    if not peft:
        reading.note_idle(keys, lora_keys(KEYS), "without use_peft: true, so every weight is trained")
        return
    names = keys.names("lora_target_modules")
    is_pattern = len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0])
    read_targets(reading, keys, "lora_target_modules", names[0] if is_pattern else names)
    read_parameters(reading, keys, "lora_target_parameters")
    read_saved_modules(reading, keys, "lora_modules_to_save", keys.names("lora_modules_to_save"))


def _read_checkpointing(reading: Reading, keys: Keys) -> None:
    key = checkpointing_key(keys, reading.behaviours)
    mode: str | bool = keys.boolean(key, reading.behaviours.trl_checkpoints_by_default)
    more = keys.section(checkpointing_key(keys, reading.behaviours, "_kwargs"))
    if mode:
        if more.has("use_reentrant"):
            mode = "reentrant" if more.get("use_reentrant") else "nonreentrant"
        if (more.integer("every_n_layers") or 1) > 1:
            reading.errs(more.prefix + "every_n_layers", LOW, "keeps the activations of the other layers")
        if mode == "reentrant" and more.is_on("selective"):
            reading.rejects("TRL", "selective checkpointing with use_reentrant")
        mode = "offloaded" if more.is_on("offload") else mode
        reading.note_unmodelled(more, _CHECKPOINTING_UNMODELLED)
    reading.take("checkpointing", keys, key, mode)


def _read_padding(reading: Reading, keys: Keys) -> None:
    key = "pad_to_multiple_of"
    if keys.get(key) == "auto":
        if reading.behaviours.trl_refuses_auto_padding:
            reading.rejects("This release of TRL", f"{key}: auto")
    elif str(keys.get(key)).lower() not in ("none", "null"):
        reading.take(key, keys, key, keys.integer(key))
    elif key in keys.values and reading.behaviours.trl_pads_for_cudnn:
        reading.take(key, keys, key, 1)


def _note_liger(reading: Reading, keys: Keys) -> None:
    if not keys.boolean("use_liger_kernel"):
        return
    reading.note_unmodelled(keys, {"liger_kernel_config": (LOW, "chooses among Liger's kernels")})
    if reading.behaviours.trl_fuses_head and keys.is_on(key := "liger_kernel_config.fused_linear_cross_entropy"):
        reading.rejects("TRL", key)


def _read_loading(reading: Reading, keys: Keys) -> None:
    attention = attention_key(keys, reading.behaviours)
    arguments.read_attention(reading, keys, attention, keys.text(attention))
    arguments.note_revision(reading, keys, keys.first("model_init_kwargs.revision", "model_revision"))
    arguments.note_remote_code(reading, keys)
    arguments.note_other_keys(reading, keys.section("model_init_kwargs"), _MODEL_ARGUMENTS)


def _note_router_loss(reading: Reading, keys: Keys) -> None:
    """The engines count the load-balancing loss where the model's own config gives it a weight."""
    key, spec = "router_aux_loss_coef", reading.model.spec
    if not keys.number(key) or not reading.behaviours.trl_fuses_head:
        return
    if spec and not spec.num_experts:
        reading.rejects("TRL", f"{key} for a model without experts")
    elif not (spec.router_loss if spec else (reading.model.config or {}).get(key)):
        reading.errs(key, LOW, "adds a load-balancing loss, which keeps each router's softmax", ROUTER_LOSS)


def _note_ignored(reading: Reading, keys: Keys, task: str) -> None:
    behaviours = reading.behaviours
    renames = {
        ("dtype", "torch_dtype"): dtype_key(keys, behaviours),
        ("max_length", "max_seq_length"): length_key(keys, behaviours, task),
    }
    for spellings, read in renames.items():
        for key in spellings:
            if keys.has(key) and key != read and not keys.has(read):
                reading.warnings.append(
                    f"This release of TRL ignores {key}, and uses the default of {read}. "
                    f"Rename it, or name your release with --versions trl=X.Y."
                )
    known = known_keys("training_arguments") | known_keys("trl") | known_keys(f"trl_{task}") | _LAUNCHER_KEYS
    known |= {key for spellings in renames for key in spellings}
    consequence = f"not among TRL's {task.upper()} keys. Scripts ignore that; `trl {task}` hands it to the launcher."
    note_unknown(reading, keys, known, consequence)


def read(keys: Keys, reading: Reading) -> None:
    read_task(reading, keys)
    behaviours, task = reading.behaviours, reading.known("task")
    _read_method(reading, keys)
    _read_dtype(reading, keys)
    reading.take("autocast", keys, *arguments.mixed_precision(keys, behaviours.trl_mixes_bf16_by_default))
    if task in _WITH_LENGTH and keys.is_null(key := length_key(keys, behaviours, task)):
        raise keys.refuse(key, "null turns truncation off, so your longest sample decides. Give its length with -s.")
    reading.read(keys, KEYS)
    arguments.read_arguments(reading, keys)
    if keys.is_on("do_eval") and "eval_batch_size" not in reading.options:
        reading.note_idle(keys, ("do_eval",), "without eval_strategy")
    _read_checkpointing(reading, keys)
    _read_loading(reading, keys)
    _note_liger(reading, keys)
    _read_padding(reading, keys)
    _note_router_loss(reading, keys)
    READERS[task](reading, keys)
    for variable in _ALLOCATOR:
        if keys.has(variable):
            reading.take("expandable_segments", keys, variable, "expandable_segments:True" in keys.text(variable))
    for table in (_UNMODELLED, key_list("trl").unmodelled, key_list(f"trl_{task}").unmodelled):
        reading.note_unmodelled(keys, table)
    note_refused(reading, keys, "TRL")
    _note_ignored(reading, keys, task)


def finish(keys: Keys, reading: Reading) -> None:
    strategy = reading.known("strategy")
    if strategy not in SHARDS_WEIGHTS or not keys.boolean("load_in_4bit") or keys.text(STORAGE) in DTYPES:
        return
    if strategy == "zero3":
        reading.errs(STORAGE, LOW, "is not a floating-point type, so the 4-bit weights cannot be sharded")
    else:
        reading.take("fsdp_shard_quantized", keys, STORAGE, False)


def _write_method(writing: Writing) -> None:
    if "method" in writing.options:
        writing.switch("use_peft", writing.options["method"] != "full")
    arguments.write_quantization(writing)


def _write_storage(writing: Writing) -> None:
    """4-bit weights can be sharded only if they are stored in the model's floating-point type."""
    wanted = writing.options.get("fsdp_shard_quantized")
    if wanted is False:
        writing.edits[STORAGE] = "uint8"
    elif (wanted or writing.options.get("strategy") in SHARDS_WEIGHTS) and writing.is_on("load_in_4bit"):
        dtype = writing.get(dtype_key(writing.keys, writing.behaviours))
        writing.edits[STORAGE] = dtype if dtype in DTYPES else "float32" if dtype is None else "bfloat16"


def _write_sampling(writing: Writing) -> None:
    if writing.task not in _WITH_LENGTH:
        writing.edits |= write_sampling(writing.options, writing.keys, writing.behaviours)


def _write_checkpointing(writing: Writing) -> None:
    if (mode := writing.options.get("checkpointing")) is not None:
        more = checkpointing_key(writing.keys, writing.behaviours, "_kwargs")
        writing.edits[checkpointing_key(writing.keys, writing.behaviours)] = bool(mode)
        writing.override(f"{more}.offload", mode == "offloaded")
        if mode in ("reentrant", "nonreentrant"):
            writing.edits[f"{more}.use_reentrant"] = mode == "reentrant"


def _write_loss(writing: Writing) -> None:
    loss = SFT_LOSS_TYPES.get(writing.options.get("loss", ""))
    if loss and writing.task == "sft" and writing.behaviours.trl_offers_chunked_loss:
        writing.edits["loss_type"] = loss


def _write_collation(writing: Writing) -> None:
    packs, joins = writing.options.get("packing"), writing.options.get("padding_free")
    if packs is not None and packs != packs_by_position(writing.keys):
        writing.edits["packing"] = packs
        if packs and writing.keys.has("packing_strategy"):
            writing.edits["packing_strategy"] = "bfd"
    if joins is not None and not (packs and writing.behaviours.trl_joins_packed_rows):
        writing.switch("padding_free", joins)


def _write_task(writing: Writing) -> None:
    reference, can_force = writing.options.get("dpo_reference"), writing.behaviours.dpo_can_force_reference
    if reference == "model" and writing.is_on("use_peft") and can_force:
        writing.edits["force_use_ref_model"] = True
    elif reference == "adapters":
        writing.switch("force_use_ref_model", False)
    if writing.task != task_of(writing.keys)[1]:
        writing.edits |= MARKS.get(writing.task, {})
    if reference:
        writing.override("precompute_ref_log_probs", reference == "precomputed")


def _write_allocator(writing: Writing) -> None:
    if writing.options.get("expandable_segments"):
        variable = writing.keys.first(*_ALLOCATOR)
        others = [each for each in writing.keys.text(variable).split(",") if each and "expandable_segments" not in each]
        writing.edits[variable] = ",".join([*others, "expandable_segments:True"])


def _in_4_bits(keys: Keys, options: Options) -> bool:
    return keys.boolean("load_in_4bit")


KEYS: Table = {
    "dtype": Key("dtype", spelled=dtype_key, values=TORCH_DTYPES),
    "attention": Key("attn_implementation", spelled=attention_key, values=arguments.NAMED_ATTENTION),
    "method": Key(write=_write_method),
    "quant": Key("bnb_4bit_quant_type", "nf4", when=_in_4_bits, values=same("nf4", "fp4")),
    "fsdp_shard_quantized": Key(write=_write_storage),
    "double_quant": Key("use_bnb_nested_quant", False, when=_in_4_bits),
    "lora_r": Key("lora_r", 16, when=with_adapters),
    "lora_targets": Key("lora_target_modules"),
    "lora_dropout": Key("lora_dropout", 0.05, when=with_adapters),
    "dora": Key("use_dora", False, when=with_adapters),
    "modules_to_save": Key("lora_modules_to_save"),
    "pad_to_multiple_of": Key("pad_to_multiple_of"),
    **ARGUMENT_KEYS,
    "generation": Key(write=_write_sampling),
    "reward_model": Key("reward_model_name_or_path", str, tasks=("grpo",)),
    "sequence_len": Key("max_length", 1024, spelled=length_key, tasks=_WITH_LENGTH),
    **arguments.LOOP_KEYS,
    "checkpointing": Key(write=_write_checkpointing),
    "activation_offload": Switch("activation_offloading"),
    "liger": arguments.liger_switch("use_liger_kernel"),
    "loss": Key(write=_write_loss),
    "padding_free": Switch("padding_free", write=_write_collation),
    "task": Key(write=_write_task),
    "expandable_segments": Key(write=_write_allocator),
}


CONFIG_FORMAT = ConfigFormat(
    name="trl",
    title="TRL",
    conversion="argparse",
    keys=KEYS,
    model_key="model_name_or_path",
    parameters_key="lora_target_parameters",
    key_lists=("trl", *(f"trl_{task}" for task in OBJECTIVES)),
    read=read,
    write=lambda options, keys, behaviours: Writing(
        options, keys, behaviours, options.get("task", task_of(keys)[1])
    ).write(KEYS),
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    named_data=named_data,
    read_rows=read_rows,
    command=lambda run: f"trl {run.task} --config",
    gpu_count_keys=("nproc_per_node", "num_processes"),  # it hands these to its launcher
    sets_environment=True,
)
