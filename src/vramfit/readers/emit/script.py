"""A run as a Python script for Trainer or TRL, with the loader of the run's library."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.models.media import has_tower
from vramfit.options.declared import ONE_PROCESS, RUN_OPTIONS, SHARDS_WEIGHTS, Run
from vramfit.options.targets import SWITCHES, for_peft
from vramfit.readers.emit.checkpoint import other_tokenizer
from vramfit.readers.emit.launcher import launch_command
from vramfit.readers.emit.script_data import datasets_imports, filler, real_data
from vramfit.run.job import Job
from vramfit.run.resolve import resolve
from vramfit.trainers.common.arguments import LOOP_SWITCHES
from vramfit.trainers.common.sampling import write_sampling
from vramfit.trainers.common.schedule import saving, schedule
from vramfit.trainers.launch.configs import blank_document
from vramfit.trainers.python.keywords import (
    ARGUMENTS,
    FOUR_BIT,
    LORA,
    PYTHON,
    Code,
    Keywords,
    as_named_by,
    call_source,
    keywords_of,
)
from vramfit.trainers.trl.tasks import SFT_LOSS_TYPES
from vramfit.units import TORCH_DTYPES

_COLLATION = ("packing", "padding_free", "pad_to_multiple_of")  # TRL has a key of each name
# The script leaves these to the libraries.
_UNSAID = (
    *("adapter_dtype", "saved_modules_dtype", "upcast_norms", "kbit_prep", "keep_logits", "use_cache", "loss"),
    *("eval_samples", "dpo_reference", "optimizer_foreach", "load_best_model", *_COLLATION),
)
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


def _keywords(job: Job) -> Keywords:
    return keywords_of(job.run.trainer)


def _has_loader(job: Job) -> bool:
    """Whether a class of its own library loads the model and the tokenizer, and adds the adapters."""
    return bool(_keywords(job).loader)


def _said(job: Job, *names: str) -> dict[str, Any]:
    """The keywords for these options. A switch that is off is left to its default."""
    return PYTHON.write({name: getattr(job.run, name) or None for name in names}, *names)


def _uses_trl(job: Job) -> bool:
    return job.run.trainer == "trl" or _has_loader(job)


def _tokenizes(job: Job) -> bool:
    return bool(job.data) and not _uses_trl(job)


def _has_tokenizer(job: Job) -> bool:
    """ORPO's is the one trainer of TRL's that loads none by itself."""
    return bool(job.data) or job.run.task == "orpo" or _has_loader(job)


def _quantization_class(job: Job) -> str | None:
    """A checkpoint that is saved quantized has its own config, but one in mxfp4 must be told to dequantize."""
    if job.format:
        return None if job.format.saved_only else "BitsAndBytesConfig"
    return "Mxfp4Config" if job.model.spec and job.model.spec.checkpoint_dtype == "mxfp4" else None


def _auto_class(job: Job) -> str:
    if job.objective.scores:
        return "AutoModelForSequenceClassification"
    return "AutoModelForImageTextToText" if has_tower(job.model) else "AutoModelForCausalLM"


def _quantization(run: Run) -> str:
    if run.quant is None:
        return call_source("quantization", "Mxfp4Config", dequantize=True)
    if run.quant not in FOUR_BIT:
        return call_source("quantization", "BitsAndBytesConfig", **PYTHON.write(vars(run), "method"))
    options = vars(run) | {"compute_dtype": run.compute_dtype or run.dtype}
    return call_source(
        "quantization",
        "BitsAndBytesConfig",
        **PYTHON.write(options, "method", "quant", "double_quant", "compute_dtype"),
        bnb_4bit_quant_storage=TORCH_DTYPES[run.dtype] if run.strategy in SHARDS_WEIGHTS else None,
    )


def _transformers_model(job: Job) -> list[str]:
    run, trl = job.run, job.run.trainer == "trl"
    loading = PYTHON.loading(vars(run))
    if not job.behaviours.loading_follows_checkpoint_dtype:
        loading = {"torch_dtype": loading.pop("dtype"), **loading}
    loading |= {
        "trust_remote_code": run.trust_remote_code or None,
        "revision": job.model.revision,
        "num_labels": 1 if job.objective.scores else None,
        "quantization_config": Code("quantization") if _quantization_class(job) else None,
    }
    lines = [_quantization(run)] if _quantization_class(job) else []
    lines.append(call_source("model", f"{_auto_class(job)}.from_pretrained", "MODEL", **loading))
    if run.kbit_prep == "all" and not trl:
        lines.append("model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)")
    if run.method == "full":
        return lines
    lines.append(
        call_source(
            "adapters",
            "LoraConfig",
            task_type="SEQ_CLS" if job.objective.scores else "CAUSAL_LM",
            **_adapter_arguments(job),
        )
    )
    if not trl:
        lines += ["model.enable_input_require_grads()"] * (run.checkpointing == "reentrant")
        lines.append("model = get_peft_model(model, adapters)")
    return lines


def _tokenizer_lines(job: Job) -> list[str]:
    """The tokenizer that the data was measured with."""
    run, other = job.run, other_tokenizer(job)
    name = ascii(other) if other else "MODEL"
    loading = {
        "trust_remote_code": run.trust_remote_code or None,
        "revision": None if other else job.model.revision,
        "padding_side": "left" if job.objective.generates else None,
    }
    return [
        call_source("tokenizer", "AutoTokenizer.from_pretrained", name, **loading),
        "if tokenizer.pad_token is None:",
        "    tokenizer.pad_token = tokenizer.eos_token",
    ]


def _adapter_arguments(job: Job) -> dict[str, object]:
    run, (modules, parameters) = job.run, for_peft(job.model.spec, job.run)
    return {
        **_said(job, "lora_r"),
        "lora_alpha": 2 * (run.lora_r or 0),
        **PYTHON.write({**vars(run), "lora_targets": modules}, "lora_dropout", "lora_targets"),
        "target_parameters": parameters or None,
        **_said(job, "modules_to_save", "dora"),
    }


def _own_model(job: Job) -> list[str]:
    run, keywords = job.run, _keywords(job)
    loading = call_source(
        "model, tokenizer",
        f"{keywords.loader}.from_pretrained",
        "MODEL",
        tokenizer_name=other_tokenizer(job),
        **keywords.loading(vars(run)),
        num_labels=1 if job.objective.scores else None,
        revision=job.model.revision,
        trust_remote_code=run.trust_remote_code or None,
    )
    if run.method == "full":
        return [loading]
    adapters = _adapter_arguments(job) | keywords.write(vars(run), "checkpointing", "checkpoint_skip_layers", call=LORA)
    return [loading, call_source("model", f"{keywords.loader}.get_peft_model", "model", **adapters)]


def _arguments(job: Job) -> Mapping[str, Any]:
    run, behaviours = job.run, job.behaviours
    arguments = {
        **saving(job),
        **({} if job.data else {"max_steps": _STEPS}),
        **schedule(job),
        **_said(job, "batch_size", "grad_accum", "eval_batch_size", "optimizer"),
        "eval_strategy": run.eval_batch_size and "epoch",
        **_said(job, "autocast", "liger", "sync_each_batch"),
        "use_cpu": Code("not torch.cuda.is_available()"),
        **{key.name: key.on for name, key in LOOP_SWITCHES.items() if getattr(run, name) and name != "resume"},
        "report_to": "none",
    }
    if not _has_loader(job):
        arguments |= as_named_by(behaviours, PYTHON.write(vars(run), "checkpointing", call=ARGUMENTS))
    if job.objective.generates:
        said = {name: value for name, value in vars(run).items() if value is not None}
        if _has_loader(job) and run.generation != "server":
            said = {name: value for name, value in said.items() if name not in ("generation", "vllm_share")}
        arguments |= write_sampling(said, Keys.of(blank_document("trl"), "none"), behaviours)
    elif _uses_trl(job):
        older = run.task == "sft" and not behaviours.trl_reads_max_length
        arguments["max_seq_length" if older else "max_length"] = run.sequence_len
    if _uses_trl(job):
        arguments |= _said(job, "activation_offload", "dpo_reference", *_COLLATION)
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
    free = [name for name in (*_UNSAID, *_keywords(job).decides) if not said.get(name)]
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
    run, trl, own = job.run, _uses_trl(job), _keywords(job)
    peft = ["LoraConfig", *([] if trl else ["get_peft_model"])]
    peft += ["prepare_model_for_kbit_training"] * (run.kbit_prep == "all" and not trl)
    loading = {
        "peft": peft * (run.method != "full"),
        "transformers": [
            _auto_class(job),
            *["AutoTokenizer"] * _has_tokenizer(job),
            *filter(None, [_quantization_class(job)]),
            *["DataCollatorForSeq2Seq"] * _tokenizes(job),
            *[trainer, config] * (not trl),
        ],
    }
    is_experimental = run.task == "orpo" and job.behaviours.orpo_is_experimental
    imports = {
        "datasets": datasets_imports(job) if job.data else ["Dataset"] * trl,
        **({} if _has_loader(job) else loading),
        "trl.experimental.orpo" if is_experimental else "trl": [config, trainer] * trl,
    }
    return [
        *[f"from {own.name} import {own.loader}  # before the libraries that it patches"] * _has_loader(job),
        *["import json"] * _tokenizes(job),
        "import torch",
        *(f"from {module} import {', '.join(names)}" for module, names in imports.items() if names),
    ]


def _trainer(job: Job, name: str) -> str:
    run, has_loader = job.run, _has_loader(job)
    return call_source(
        "trainer",
        name,
        model=Code("model"),
        args=Code("arguments"),
        processing_class=Code("tokenizer") if _has_tokenizer(job) else None,
        data_collator=Code("DataCollatorForSeq2Seq(tokenizer)") if _tokenizes(job) else None,
        reward_funcs=(run.reward_model or Code("reward")) if job.objective.generates else None,
        train_dataset=Code("dataset"),
        eval_dataset=run.eval_batch_size and Code("held_out" if job.data else "dataset"),
        peft_config=Code("adapters") if _uses_trl(job) and not has_loader and run.method != "full" else None,
    )


def python_script(job: Job, checkpoint: str) -> tuple[str, list[str]]:
    """With the options that it cannot say."""
    run, title, has_loader = job.run, job.objective.title, _has_loader(job)
    config, trainer = (f"{title}Config", f"{title}Trainer") if _uses_trl(job) else ("TrainingArguments", "Trainer")
    imports, model = _imports(job, config, trainer), _own_model(job) if has_loader else _transformers_model(job)
    if _has_tokenizer(job) and not has_loader:
        model += _tokenizer_lines(job)
    variables = [f'os.environ["{name}"] = "{value}"' for name, value in _keywords(job).variables(vars(run)).items()]
    parts = [
        [
            f"# Trains{'' if job.data else f' for {_STEPS} steps'} with the settings that vramfit estimated.",
            f"# Run it: {launch_command(run)}",
            *[f"# vramfit: --gpus {run.gpus} --strategy {run.strategy}"] * (run.strategy in ONE_PROCESS),
            *[f"# vramfit: --prompt-len {run.prompt_len}"] * bool(run.prompt_len),
            *[f"# vramfit: --context-parallel {run.context_parallel}"] * (run.context_parallel > 1),
        ],
        [
            *(["import os", "", *variables, ""] if variables else []),
            *imports,
        ],
        [f"MODEL = {checkpoint!a}"],
        # Under ZeRO-3 and FSDP the arguments set up how the model is loaded, so they come first.
        [call_source("arguments", config, **_arguments(job))],
        model,
        real_data(job, for_trl=_uses_trl(job)) if job.data else filler(job, for_trl=_uses_trl(job)),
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
