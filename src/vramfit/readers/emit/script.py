"""A run as a Python script for Trainer, TRL or Unsloth."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.options.declared import RUN_OPTIONS
from vramfit.options.targets import SWITCHES
from vramfit.readers.changes import python_settings
from vramfit.readers.emit.code import Code, call
from vramfit.readers.emit.script_data import filler, real_data
from vramfit.readers.emit.script_model import (
    auto_class,
    quantization_class,
    tokenizer_lines,
    transformers_model,
    unsloth_model,
)
from vramfit.run.job import Job
from vramfit.run.resolve import resolve
from vramfit.trainers.common.arguments import SWITCHED
from vramfit.trainers.common.data_file import data_file
from vramfit.trainers.common.sampling import write_sampling
from vramfit.trainers.common.schedule import saving, schedule
from vramfit.trainers.common.table import ARGUMENT_KEYS, renamed
from vramfit.trainers.launch.configs import blank_document
from vramfit.trainers.trl.tasks import SFT_LOSS_TYPES

_COLLATION = ("packing", "padding_free", "pad_to_multiple_of")  # TRL has a key of each name
# The script leaves these to the libraries.
_UNSAID = (
    *("adapter_dtype", "saved_modules_dtype", "upcast_norms", "kbit_prep", "keep_logits", "use_cache", "loss"),
    *("eval_samples", "dpo_reference", "optimizer_foreach", "load_best_model", *_COLLATION),
)
_UNSAID_TO_UNSLOTH = ("attention", "lora_kernels", "double_quant", "compute_dtype", "quant", "expandable_segments")
_REWARD = [
    "def reward(completions, **columns):",
    '    """Put your own here."""',
    "    return [float(len(each)) for each in completions]",
]
_GATHER = [
    "# With a sharded state dict, save_model writes nothing.",
    "if trainer.is_fsdp_enabled:",
    '    trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")',
]
_STEPS = 3  # the optimizer's state first meets the activations in the second


def _is_unsloth(job: Job) -> bool:
    return job.trainer.script == "unsloth"


def _uses_trl(job: Job) -> bool:
    return job.run.trainer == "trl" or _is_unsloth(job)


def _tokenizes(job: Job) -> bool:
    return bool(job.data) and not _uses_trl(job)


def _has_tokenizer(job: Job) -> bool:
    """ORPO's is the one trainer of TRL's that loads none by itself."""
    return bool(job.data) or job.run.task == "orpo" or _is_unsloth(job)


def _arguments(job: Job) -> Mapping[str, Any]:
    run, behaviours = job.run, job.behaviours
    arguments = {
        **saving(job),
        **({} if job.data else {"max_steps": _STEPS}),
        **schedule(job),
        **renamed(vars(run), ARGUMENT_KEYS),
        "eval_strategy": run.eval_batch_size and "epoch",
        "bf16": run.autocast == "bf16",
        "fp16": run.autocast == "fp16",
        "use_liger_kernel": run.liger or None,
        **python_settings({"sync_each_batch": run.sync_each_batch}),
        "use_cpu": Code("not torch.cuda.is_available()"),
        **{key: on for name, (key, on, _) in SWITCHED.items() if getattr(run, name) and name != "resume"},
        "report_to": "none",
    }
    if not _is_unsloth(job):  # its loader is told
        key = "activation_checkpointing" if behaviours.checkpointing_has_new_name else "gradient_checkpointing"
        arguments[key] = bool(run.checkpointing)
        if run.checkpointing == "offloaded":
            arguments[f"{key}_kwargs"] = {"offload": True}
        elif run.checkpointing:
            arguments[f"{key}_kwargs"] = {"use_reentrant": run.checkpointing == "reentrant"}
    if job.objective.generates:
        said = {name: value for name, value in vars(run).items() if value is not None}
        if _is_unsloth(job) and run.generation != "server":
            said = {name: value for name, value in said.items() if name not in ("generation", "vllm_share")}
        arguments |= write_sampling(said, Keys.of(blank_document("trl"), "none"), behaviours)
    elif _uses_trl(job):
        older = run.task == "sft" and not behaviours.trl_reads_max_length
        arguments["max_seq_length" if older else "max_length"] = run.sequence_len
    if _uses_trl(job):
        arguments["activation_offloading"] = run.activation_offload or None
        arguments["precompute_ref_log_probs"] = run.dpo_reference == "precomputed" or None
        arguments |= {name: getattr(run, name) or None for name in _COLLATION}
        if _chooses_loss(job):
            arguments["loss_type"] = SFT_LOSS_TYPES[run.loss]
    return arguments


def _chooses_loss(job: Job) -> bool:
    run = job.run
    has_choice = (run.trainer, run.task) == ("trl", "sft") and job.behaviours.trl_offers_chunked_loss
    return has_choice and run.loss in SFT_LOSS_TYPES and not run.liger


def _unsaid(job: Job) -> list[str]:
    """The options whose values the script would not give."""
    run, trl = job.run, _uses_trl(job)
    said = {
        "kbit_prep": run.kbit_prep in ("all", "none") and not trl,
        "dpo_reference": run.dpo_reference == "precomputed",
        "loss": _chooses_loss(job),
        "quant": run.quant != "fp4",
        "load_best_model": bool(run.eval_batch_size),
        **dict.fromkeys(_COLLATION, trl),
        "padding_free": trl and (run.packing or not job.behaviours.trl_cannot_truncate_joined_rows),
    }
    free = [name for name in (*_UNSAID, *_UNSAID_TO_UNSLOTH * _is_unsloth(job)) if not said.get(name)]
    given = {name: value for name in RUN_OPTIONS if name not in free and (value := getattr(run, name)) is not None}
    usual = resolve(job.model, given, job.capacity).run
    unsaid = [name for name in free if getattr(usual, name) != getattr(run, name)]
    if (
        run.method != "full"
        and not run.lora_targets
        and (run.lora_embed, run.lora_attn, run.lora_mlp) != (False, True, True)
    ):
        unsaid += SWITCHES
    return unsaid + ["images"] * bool(run.images) + ["attention"] * run.attention.startswith("sdpa_")


def _imports(job: Job, config: str, trainer: str) -> list[str]:
    run, trl = job.run, _uses_trl(job)
    peft = ["LoraConfig", *([] if trl else ["get_peft_model"])]
    peft += ["prepare_model_for_kbit_training"] * (run.kbit_prep == "all" and not trl)
    loading = {
        "peft": peft * (run.method != "full"),
        "transformers": [
            auto_class(job),
            *["AutoTokenizer"] * _has_tokenizer(job),
            *filter(None, [quantization_class(job)]),
            *["DataCollatorForSeq2Seq"] * _tokenizes(job),
            *[trainer, config] * (not trl),
        ],
    }
    is_experimental = run.task == "orpo" and job.behaviours.orpo_is_experimental
    imports = {
        "datasets": ["load_dataset"] if job.data else ["Dataset"] * trl,
        **({} if _is_unsloth(job) else loading),
        "trl.experimental.orpo" if is_experimental else "trl": [config, trainer] * trl,
    }
    return [
        *["from unsloth import FastLanguageModel  # before the libraries that it patches"] * _is_unsloth(job),
        *["import json"] * _tokenizes(job),
        "import torch",
        *(f"from {module} import {', '.join(names)}" for module, names in imports.items() if names),
    ]


def _trainer(job: Job, name: str) -> str:
    run, unsloth = job.run, _is_unsloth(job)
    return call(
        "trainer",
        name,
        model=Code("model"),
        args=Code("arguments"),
        processing_class=Code("tokenizer") if _has_tokenizer(job) else None,
        data_collator=Code("DataCollatorForSeq2Seq(tokenizer)") if _tokenizes(job) else None,
        reward_funcs=(run.reward_model or Code("reward")) if job.objective.generates else None,
        train_dataset=Code("dataset"),
        eval_dataset=run.eval_batch_size and Code("held_out" if job.data else "dataset"),
        peft_config=Code("adapters") if _uses_trl(job) and not unsloth and run.method != "full" else None,
    )


def python_script(job: Job, checkpoint: str) -> tuple[str, list[str]]:
    """With the options that it cannot say."""
    run, title, unsloth = job.run, job.objective.title, _is_unsloth(job)
    config, trainer = (f"{title}Config", f"{title}Trainer") if _uses_trl(job) else ("TrainingArguments", "Trainer")
    imports, model = _imports(job, config, trainer), unsloth_model(job) if unsloth else transformers_model(job)
    if _has_tokenizer(job) and not unsloth:
        model += tokenizer_lines(job)
    file = data_file(job)
    launch = (
        "accelerate launch --config_file FILE, which `--emit accelerate` writes"
        if run.strategy != "single"
        else "CUDA_VISIBLE_DEVICES=0 python"  # Trainer takes every card that it sees
    )
    settings = {
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"): run.expandable_segments and not unsloth,
        ("HF_DEACTIVATE_ASYNC_LOAD", "1"): not run.async_load and not unsloth,
        ("UNSLOTH_VLLM_STANDBY", "1"): unsloth and run.generation == "vllm-sleep",
    }
    variables = [f'os.environ["{name}"] = "{value}"' for (name, value), is_set in settings.items() if is_set]
    parts = [
        [
            f"# Trains{'' if file else f' for {_STEPS} steps'} with the settings that vramfit estimated.",
            f"# Run it with {launch}.",
            *[f"# vramfit: --prompt-len {run.prompt_len}"] * bool(run.prompt_len),
        ],
        [
            *(["import os", "", *variables, ""] if variables else []),
            *imports,
        ],
        [f"MODEL = {checkpoint!a}"],
        # Under ZeRO-3 and FSDP the arguments set up how the model is loaded, so they come first.
        [call("arguments", config, **_arguments(job))],
        model,
        real_data(job, file, for_trl=_uses_trl(job)) if file else filler(job, for_trl=_uses_trl(job)),
        *[_REWARD] * (job.objective.generates and not run.reward_model),
        [
            _trainer(job, trainer),
            "trainer.train(resume_from_checkpoint=True)" if run.resume else "trainer.train()",
            *_GATHER * run.strategy.startswith("fsdp"),
            "trainer.save_model()",
            "if torch.cuda.is_available():",
            '    print(f"Peak: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")',
        ],
    ]
    return "\n\n".join("\n".join(part) for part in parts) + "\n", _unsaid(job)
