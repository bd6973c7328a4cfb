"""The lines of a script that load the model and add its adapters."""

from typing import Any

from vramfit.models.media import has_tower
from vramfit.options.declared import SHARDS_WEIGHTS, Run
from vramfit.options.objectives import ON_THE_CARD
from vramfit.options.targets import for_peft
from vramfit.readers.emit.checkpoint import other_tokenizer
from vramfit.readers.emit.code import Code, call, torch_dtype
from vramfit.run.job import Job


def quantization_class(job: Job) -> str | None:
    """A checkpoint that is saved quantized has its own config, but one in mxfp4 must be told to dequantize."""
    if job.format:
        return None if job.format.saved_only else "BitsAndBytesConfig"
    return "Mxfp4Config" if job.model.spec and job.model.spec.checkpoint_dtype == "mxfp4" else None


def auto_class(job: Job) -> str:
    if job.objective.scores:
        return "AutoModelForSequenceClassification"
    return "AutoModelForImageTextToText" if has_tower(job.model) else "AutoModelForCausalLM"


def _quantization(run: Run) -> str:
    if run.quant is None:
        return call("quantization", "Mxfp4Config", dequantize=True)
    if run.quant == "int8":
        return call("quantization", "BitsAndBytesConfig", load_in_8bit=True)
    return call(
        "quantization",
        "BitsAndBytesConfig",
        load_in_4bit=True,
        bnb_4bit_quant_type=run.quant,
        bnb_4bit_use_double_quant=run.double_quant,
        bnb_4bit_compute_dtype=torch_dtype(run.compute_dtype or run.dtype),
        bnb_4bit_quant_storage=torch_dtype(run.dtype) if run.strategy in SHARDS_WEIGHTS else None,
    )


def transformers_model(job: Job) -> list[str]:
    run, trl = job.run, job.run.trainer == "trl"
    dtype_key = "dtype" if job.behaviours.loading_follows_checkpoint_dtype else "torch_dtype"
    loading: dict[str, Any] = {dtype_key: torch_dtype(run.dtype), "attn_implementation": run.attention}
    loading |= {
        "trust_remote_code": run.trust_remote_code or None,
        "revision": job.model.revision,
        "num_labels": 1 if job.objective.scores else None,
        "quantization_config": Code("quantization") if quantization_class(job) else None,
    }
    lines = [_quantization(run)] if quantization_class(job) else []
    lines.append(call("model", f"{auto_class(job)}.from_pretrained", "MODEL", **loading))
    if run.kbit_prep == "all" and not trl:
        lines.append("model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)")
    if run.method == "full":
        return lines
    lines.append(
        call(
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


def tokenizer_lines(job: Job) -> list[str]:
    """The tokenizer that the data was measured with."""
    run, other = job.run, other_tokenizer(job)
    name = ascii(other) if other else "MODEL"
    loading = {
        "trust_remote_code": run.trust_remote_code or None,
        "revision": None if other else job.model.revision,
        "padding_side": "left" if job.objective.generates else None,
    }
    return [
        call("tokenizer", "AutoTokenizer.from_pretrained", name, **loading),
        "if tokenizer.pad_token is None:",
        "    tokenizer.pad_token = tokenizer.eos_token",
    ]


def _adapter_arguments(job: Job) -> dict[str, object]:
    """Those that peft and Unsloth name alike."""
    run, (modules, parameters) = job.run, for_peft(job.model.spec, job.run)
    return {
        "r": run.lora_r,
        "lora_alpha": 2 * (run.lora_r or 0),
        "lora_dropout": run.lora_dropout,
        "target_modules": modules,
        "target_parameters": parameters or None,
        "modules_to_save": list(run.modules_to_save or ()) or None,
        "use_dora": run.dora or None,
    }


def unsloth_model(job: Job) -> list[str]:
    run, in_vllm = job.run, job.run.generation in ON_THE_CARD
    checkpointing = "unsloth" if run.checkpointing == "offloaded" else bool(run.checkpointing)
    loading = call(
        "model, tokenizer",
        "FastLanguageModel.from_pretrained",
        "MODEL",
        tokenizer_name=other_tokenizer(job),
        max_seq_length=run.sequence_len,
        dtype=torch_dtype(run.dtype),
        load_in_4bit=run.quant == "nf4",
        load_in_8bit=run.quant == "int8" or None,
        full_finetuning=run.method == "full" or None,
        use_gradient_checkpointing=checkpointing,
        unsloth_tiled_mlp=run.tiled_mlp or None,
        fast_inference=in_vllm or None,
        gpu_memory_utilization=run.vllm_share,
        max_lora_rank=run.lora_r if in_vllm else None,
        num_labels=1 if job.objective.scores else None,
        revision=job.model.revision,
        trust_remote_code=run.trust_remote_code or None,
    )
    if run.method == "full":
        return [loading]
    adapters = call(
        "model",
        "FastLanguageModel.get_peft_model",
        "model",
        **_adapter_arguments(job),
        use_gradient_checkpointing=checkpointing,
    )
    return [loading, adapters]
