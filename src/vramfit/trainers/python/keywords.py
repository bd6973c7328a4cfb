"""The keywords of a training script, by the call that takes them. Reading, writing, fixes and reports follow it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vramfit import values
from vramfit.documents.keys import Keys
from vramfit.doubt import Worst
from vramfit.options.objectives import OBJECTIVES
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.key_lists import HIGH, LOW, Unmodelled, key_list
from vramfit.units import TORCH_DTYPES

LOADER, QUANTIZATION, LORA, ARGUMENTS, TRAINER = "loader", "quantization", "lora", "arguments", "trainer"
# No one call takes these: what was done to the loaded model, its config, an image processor's limits, and variables.
MODEL, CONFIG, PROCESSOR, ENVIRONMENT = "model", "config", "processor", "environment"
LOOP = "loop"  # stands for the trainer's class, in a loop written by hand
VISIBLE = "CUDA_VISIBLE_DEVICES"
PREPARED, MODEL_LENGTH = "prepare_model_for_kbit_training", "model_max_length"
DTYPE_KEYWORDS = ("dtype", "torch_dtype", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")
FOUR_BIT = ("nf4", "fp4")
Options = Mapping[str, Any]
T = TypeVar("T")


class Keyword(NamedTuple):
    option: str = ""  # that it bears on
    write: Callable[[Options], Any] | None = None  # its value, or None to leave it out; by default the option's own
    key: str = ""  # under which it is read, where that is another name. Keys are TRL's, as far as TRL has them.
    settled: bool = True  # in any run, a value that could not be worked out is a doubt that the option's flag settles
    unmodelled: tuple[str, str] | None = None  # which way the estimate errs when it is on, and what it does
    worst: Callable[[Keys], Worst] | None = None  # of one that is not modelled


def _left_out(options: Options) -> None:
    return None


def _read_only(option: str, key: str = "") -> Keyword:
    return Keyword(option, _left_out, key)


def _dtype(option: str) -> Keyword:
    return Keyword(option, lambda run: TORCH_DTYPES[run[option]])


def _by_card(run: Options) -> dict[int, int]:
    sizes = run["max_memory"]
    return {card: values.size(sizes[card % len(sizes)]) for card in range(run["gpus"])}


_CHECKPOINTING_KWARGS = {
    "offloaded": {"offload": True},
    "reentrant": {"use_reentrant": True},
    "nonreentrant": {"use_reentrant": False},
}
_SYNC_EACH_BATCH = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
_TABLE: Mapping[str, Mapping[str, Keyword]] = {
    LORA: {
        "r": Keyword("lora_r", key="lora_r"),
        "target_modules": Keyword("lora_targets", key="lora_target_modules"),
        "modules_to_save": Keyword("modules_to_save", key="lora_modules_to_save"),
        "target_parameters": Keyword(key="lora_target_parameters"),
        "lora_dropout": Keyword("lora_dropout"),
        "use_dora": Keyword("dora"),
        "bias": Keyword(),
        "rank_pattern": Keyword(unmodelled=(LOW, "gives some modules another rank")),
        "init_lora_weights": Keyword(),
    },
    QUANTIZATION: {
        "load_in_4bit": Keyword("method", lambda run: run.get("quant") in FOUR_BIT or None),
        "load_in_8bit": Keyword("method", lambda run: run.get("quant") == "int8" or None),
        "llm_int8_skip_modules": Keyword(unmodelled=(LOW, "leaves some weights unquantized")),
        "bnb_4bit_quant_type": Keyword("quant"),
        "bnb_4bit_compute_dtype": _dtype("compute_dtype"),
        "bnb_4bit_quant_storage": Keyword(),
        "bnb_4bit_use_double_quant": Keyword("double_quant", key="use_bnb_nested_quant"),
    },
    LOADER: {
        "model_name": Keyword(key="model_name_or_path"),
        "revision": Keyword(key="model_revision"),
        "torch_dtype": _read_only("dtype", key="dtype"),
        "dtype": _dtype("dtype"),
        "_attn_implementation": _read_only("attention", key="attn_implementation"),
        "attn_implementation": Keyword("attention"),
        "load_in_4bit": _read_only("method"),
        "load_in_8bit": _read_only("method"),
        # Before 5, transformers made a BitsAndBytesConfig of these.
        "bnb_4bit_quant_type": _read_only("quant"),
        "bnb_4bit_compute_dtype": _read_only("compute_dtype"),
        "bnb_4bit_use_double_quant": _read_only("double_quant", key="use_bnb_nested_quant"),
        "trust_remote_code": Keyword(),
        "num_labels": Keyword(),
        "use_cache": Keyword(),
        "device_map": Keyword("device_map", settled=False),
        "max_memory": Keyword("max_memory", _by_card, settled=False),
        "use_kernels": Keyword(unmodelled=(HIGH, "swaps in fused kernels")),
    },
    CONFIG: {"use_cache": Keyword(), "num_labels": Keyword(), "attn_implementation": _read_only("attention")},
    MODEL: {
        "loader": Keyword(),  # the class that loaded it
        "words": _read_only("set vocab_size=N"),
        "added_words": _read_only("set vocab_size=N"),
        "words_multiple": Keyword(),
        "prepared": _read_only("kbit_prep", key=PREPARED),
    },
    # TRL's reader takes every one of these under its own name, and the .ini files sort those that are not here.
    ARGUMENTS: {
        "per_device_train_batch_size": Keyword("batch_size"),
        "gradient_accumulation_steps": Keyword("grad_accum"),
        "per_device_eval_batch_size": Keyword("eval_batch_size"),
        "eval_strategy": _read_only("eval_batch_size"),
        "evaluation_strategy": _read_only("eval_batch_size"),
        "optim": Keyword("optimizer"),
        "bf16": Keyword("autocast", lambda run: run["autocast"] == "bf16"),
        "fp16": Keyword("autocast", lambda run: run["autocast"] == "fp16"),
        "use_liger_kernel": Keyword("liger"),
        "accelerator_config": Keyword(
            "sync_each_batch", lambda run: _SYNC_EACH_BATCH if run["sync_each_batch"] else None, settled=False
        ),
        "gradient_checkpointing": Keyword("checkpointing", lambda run: bool(run["checkpointing"])),
        "gradient_checkpointing_kwargs": Keyword(
            "checkpointing", lambda run: _CHECKPOINTING_KWARGS.get(run["checkpointing"])
        ),
        "activation_checkpointing": _read_only("checkpointing"),
        "resume_from_checkpoint": _read_only("resume"),
        "max_length": Keyword("sequence_len"),
        "activation_offloading": Keyword("activation_offload", settled=False),
        "precompute_ref_log_probs": Keyword(
            "dpo_reference", lambda run: run["dpo_reference"] == "precomputed" or None, settled=False
        ),
        "packing": Keyword("packing", settled=False),
        "padding_free": Keyword("padding_free", settled=False),
        "pad_to_multiple_of": Keyword("pad_to_multiple_of", settled=False),
        "max_completion_length": _read_only("completion_len"),
        "max_prompt_length": _read_only("prompt_len"),
        "beta": _read_only("kl"),
        "vllm_tensor_parallel_size": _read_only("vllm_gpus"),
        "vllm_max_model_length": Keyword("vllm_max_model_length", settled=False),
        "ds3_gather_for_generation": Keyword("gather_for_generation"),
    },
    # Older trainers took these themselves.
    TRAINER: dict.fromkeys(
        (
            *("max_seq_length", "max_length", "max_prompt_length", "packing", "neftune_noise_alpha"),
            *("model_init_kwargs", "dataset_kwargs", "resume_from_checkpoint", "loss_type", "beta"),
            *("disable_dropout", "force_use_ref_model", "precompute_ref_log_probs"),
        ),
        Keyword(),
    ),
    PROCESSOR: {"max_seq_length": _read_only("sequence_len", key=MODEL_LENGTH), "max_pixels": _read_only("image_size")},
    ENVIRONMENT: {VISIBLE: Keyword()},
}
_IN_FIXES = (
    *("batch_size", "grad_accum", "eval_batch_size", "optimizer", "lora_r", "lora_targets", "lora_dropout", "dora"),
    *("modules_to_save", "checkpointing", "attention", "sequence_len", "double_quant", "vllm_max_model_length"),
    "gather_for_generation",
)


@dataclass(frozen=True, kw_only=True)
class Keywords:
    name: str  # of its folder
    table: Mapping[str, Mapping[str, Keyword]]
    positional: Mapping[str, tuple[str, ...]]  # by call, the keywords that its first arguments stand for
    # By class: the trainer that it is, its task, and whether it cuts rows to a length.
    trainers: Mapping[str, tuple[str, str, bool]]
    # The words of a fix that is more than a keyword: by key for a script's text, and by option for any run.
    by_hand: Mapping[str, str]
    instructions: Mapping[str, str]
    # The rest is for a library whose own class loads the model, quantizes it, checkpoints it and adds the adapters.
    loader: str = ""  # the one that an emitted script uses
    loaders: str = ""  # a pattern for all of them
    harmless: Mapping[str, str] = field(default_factory=dict)  # by call, beside those of `signatures.py`
    passing_on: tuple[str, ...] = ()  # its functions that return the model, tokenizer or trainer that they are given
    row_functions: str = ""  # a pattern for those that reword a data set
    train_function: str = ""  # stands for trainer.train
    image_collators: tuple[str, ...] = ()
    servers: tuple[str, ...] = ()  # its classes that keep a process on the card until their cleanup() is called
    decides: tuple[str, ...] = ()  # the options that a script cannot choose

    def keys(self, call: str) -> dict[str, str]:
        """The key of each keyword that is read."""
        found = {name: row.key or name for name, row in self.table[call].items()}
        return found | {name: name for name in _peft_unmodelled()} if call == LORA else found

    def read(self, call: str, given: Mapping[str, T]) -> dict[str, tuple[str, T]]:
        """One call's keywords by their keys, each with its own name and its value."""
        keys = {name: name for name in given} if call == ARGUMENTS else self.keys(call)
        return {key: (name, given[name]) for name, key in keys.items() if name in given}

    def write(self, options: Options, *names: str, call: str | None = None) -> dict[str, Any]:
        """The keywords that say the named options, in that order. An option that is None gives None."""
        found: dict[str, Any] = {}
        rows = [row for each, rows in self.table.items() if call in (None, each) for row in rows.items()]
        for option in filter(options.__contains__, names):
            value = options[option]
            for name, row in (each for each in rows if each[1].option == option):
                if row.write is None:
                    found[name] = (list(value) or None) if isinstance(value, tuple) else value
                elif value is not None and (written := row.write(options)) is not None:
                    found[name] = written
        return found

    def fix(self, change: Options) -> dict[str, Any]:
        """The keywords that make a change to a run."""
        implied = {**change, "liger": True} if change.get("loss") == "liger" else {}
        method = {
            "lora": PYTHON.write({"lora_r": 16, "lora_targets": "all-linear"}, "lora_r", "lora_targets"),
            "qlora": PYTHON.write(change, "method", "quant"),
        }
        return (
            self._fix_settings(change)
            | PYTHON.write(change, "dtype")
            | PYTHON.write(implied, "liger")
            | PYTHON.write(change, "sync_each_batch", "dpo_reference")
            | method.get(change.get("method", ""), {})
        )

    def _fix_settings(self, change: Options) -> dict[str, Any]:
        return PYTHON.write(change, *_IN_FIXES)

    def loading(self, run: Options) -> dict[str, Any]:
        """What an emitted script gives its loader."""
        return self.write(run, "dtype", "attention", "device_map", "max_memory", call=LOADER)

    def variables(self, run: Options) -> dict[str, str]:
        """Those that an emitted script sets."""
        found = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if run["expandable_segments"] else {}
        return found if run["async_load"] else found | {"HF_DEACTIVATE_ASYNC_LOAD": "1"}


PYTHON = Keywords(
    name="python",
    table=_TABLE,
    positional={LOADER: ("model_name",)},
    trainers={
        **dict.fromkeys(("Trainer", "Seq2SeqTrainer"), ("transformers", "sft", False)),
        LOOP: ("manual", "sft", False),
        **{f"{each.title}Trainer": ("trl", task, True) for task, each in OBJECTIVES.items()},
    },
    by_hand={
        PREPARED: f"leave out {PREPARED}",
        "use_peft": "add adapters with LoraConfig",
        "load_in_4bit": "load the model with BitsAndBytesConfig(load_in_4bit=True)",
    },
    instructions={
        "expandable_segments": "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "scan_kernels": "pip install flash-linear-attention",
        "image_size": "resize the images, or lower the processor's limit",
        "keep_logits": "keep only the loss of the model's output, before backward",
        "kbit_prep": f"leave out {PREPARED}",
        "eval_samples": "reduce the logits with preprocess_logits_for_metrics",
    },
)
# The fixes for a loop written by hand, which brings its own kernels. {} stands for the trainers that have one.
LOOP_KERNELS = {
    "loss": "take the loss from cut_cross_entropy.linear_cross_entropy",
    "lora_kernels": "apply {} LoRA kernels",
    "tiled_mlp": "wrap each MLP in DeepSpeed's TiledMLP",
}


@cache
def extensions() -> tuple[Keywords, ...]:
    """The keywords of each library that has a loader of its own."""
    folders = sorted(path.parent.name for path in Path(__file__).parents[1].glob("*/keywords.py"))
    return tuple(import_module(f"vramfit.trainers.{name}.keywords").KEYWORDS for name in folders if name != PYTHON.name)


def extension_names() -> tuple[str, ...]:
    return tuple(each.name for each in extensions())


def extension_for(loader: str) -> Keywords | None:
    """The library that has a loader of this name, unless that is transformers."""
    return next((each for each in extensions() if re.fullmatch(each.loaders, loader)), None)


def keywords_of(trainer: str) -> Keywords:
    return next((each for each in extensions() if each.name == trainer), PYTHON)


def _rows() -> list[tuple[str, Keyword]]:
    """Every library's, by key. A script may mix one's loader with another's adapters."""
    tables = (rows for each in (PYTHON, *extensions()) for rows in each.table.values())
    return [(row.key or name, row) for rows in tables for name, row in rows.items()]


def _peft_unmodelled() -> Unmodelled:
    return {key: what for key, what in key_list("peft").unmodelled.items() if key != "target_parameters"}


def worst_cases(keys: Keys) -> dict[str, Worst]:
    return {key: row.worst(keys) for key, row in _rows() if row.worst and keys.has(key)}


def unmodelled() -> Unmodelled:
    return {**_peft_unmodelled(), **{key: row.unmodelled for key, row in _rows() if row.unmodelled}}


@cache
def options_by_keyword() -> dict[str, str]:
    """The option to suggest to whoever types a keyword. One that is only read has other values than its option."""
    rows = (row for each in (*extensions(), PYTHON) for rows in each.table.values() for row in rows.items())
    return {
        name: row.option
        for name, row in rows
        if row.option and (row.settled or not row.write) and row.write is not _left_out
    }


def added_keywords() -> set[str]:
    """Those that bear on memory, and that only a library with a loader of its own takes."""
    tables = (each.table.items() for each in extensions())
    return {name for table in tables for call, rows in table for name in rows.keys() - PYTHON.table[call].keys()}


def settling_options() -> dict[str, str]:
    """By key, the option whose flag makes up for a value that could not be worked out."""
    return {key: row.option for key, row in _rows() if row.option and row.settled}


def as_named_by(behaviours: Behaviours, keywords: Mapping[str, T]) -> dict[str, T]:
    """Under the names that a release of transformers has for them."""
    name = "activation_checkpointing" if behaviours.checkpointing_has_new_name else "gradient_checkpointing"
    return {re.sub("^gradient_checkpointing", name, key): value for key, value in keywords.items()}


def is_of_arguments(key: str) -> bool:
    """Whether the trainer's arguments take it, and not the loader or a config."""
    return key not in key_list("trl").known and key != "bnb_4bit_compute_dtype"


class Code(str):
    """An expression, where a plain string would be written as a literal."""

    def __repr__(self) -> str:
        return str(self)


def call_source(target: str, function: str, *positional: str, **keywords: Any) -> str:
    """An assignment from a call, less the keywords that are None. Values go through repr, so text stays text."""
    given = {name: value for name, value in keywords.items() if value is not None}
    given |= {name: Code(f"torch.{given[name]}") for name in DTYPE_KEYWORDS if name in given}
    lines = [*positional, *(f"{name}={value!r}" for name, value in given.items())]
    return f"{target} = {function}(\n" + "".join(f"    {line},\n" for line in lines) + ")"
