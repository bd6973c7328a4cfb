"""A run's options in the libraries' own terms. The tracer and `vramfit measure` both follow it."""

from copy import deepcopy
from typing import Any

import peft
import torch
import transformers

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.run.job import Job
from vramfit.run.options import Run, flag
from vramfit.run.targets import ALL_LINEAR, SWITCHES
from vramfit.trace.anatomy import is_linear, paths_by_group
from vramfit.trace.document import config_document
from vramfit.trace.storage import DTYPES

IGNORED_LABEL = -100


def model_config(job: Job) -> Any:
    document, model = deepcopy(dict(config_document(job))), job.model
    document.pop("quantization_config", None)  # the run's options say how it is quantized
    model_type = document.get("model_type")
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type].from_dict(document)
    if "auto_map" not in document or model.origin is None:
        raise VramfitError(
            f"transformers {transformers.__version__} has no model type {quoted(model_type)}, which {model.name} "
            f"needs. Upgrade transformers.{did_you_mean(str(model_type), transformers.CONFIG_MAPPING.keys())}"
        )
    if not job.run.trust_remote_code:
        raise VramfitError(
            f"{model.name} is defined by code in its own repository. Read that code, then pass --trust-remote-code "
            "to run it."
        )
    return transformers.AutoConfig.from_pretrained(model.origin, trust_remote_code=True)


def build(job: Job) -> Any:
    """The model with fresh weights, unquantized."""
    run, config = job.run, model_config(job)
    native = config.model_type in transformers.CONFIG_MAPPING
    builder = transformers.AutoModelForCausalLM
    if native and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) not in getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ()):
            raise VramfitError(f"{job.model.name} is a {config.model_type} model, not a causal language model.")
        builder = transformers.AutoModelForImageTextToText
    # Left to itself, transformers takes SDPA where the model has it.
    attention = None if run.attention.startswith("sdpa") else run.attention
    dtype_key = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    options = {dtype_key: DTYPES[run.dtype], "attn_implementation": attention}
    return builder.from_config(config, trust_remote_code=run.trust_remote_code and not native, **options)


def quantization_config(job: Job) -> Any:
    run, saved = job.run, config_document(job).get("quantization_config") or {}
    skipped = saved.get("llm_int8_skip_modules")
    if run.quant == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return transformers.BitsAndBytesConfig(
        llm_int8_skip_modules=skipped,
        load_in_4bit=True,
        bnb_4bit_quant_type=run.quant,
        bnb_4bit_use_double_quant=run.double_quant,
        bnb_4bit_compute_dtype=DTYPES[run.compute_dtype or run.dtype],
    )


def widens_everything(run: Run) -> bool:
    return run.kbit_prep == "all" or (run.kbit_prep == "norms" and run.trainer in ("trl", "axolotl"))


def widen(model: Any, run: Run) -> None:
    if widens_everything(run):
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)


def keep_only_norms_wide(model: Any, run: Run) -> None:
    """TRL's peft_module_casting_to_bf16, and its like in the other trainers."""
    for module in model.modules():
        dtype = torch.float32 if _is_norm(module) else DTYPES[run.dtype]
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)


def _is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()


def _targets(model: Any, job: Job) -> list[str]:
    run, groups = job.run, paths_by_group(model)
    if run.lora_targets is None:
        paths = [path for name, group in SWITCHES.items() if getattr(run, name) for path in groups[group]]
        if not paths:
            raise VramfitError(f"{job.model.name} has no layer that the LoRA switches select. Use --lora-targets.")
        return paths
    head = model.get_output_embeddings()
    linear = [path for path, module in model.named_modules() if is_linear(module) and module is not head]
    targets = []
    for name in run.lora_targets:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            targets += linear
        else:
            targets.append(_require_module(model, job, "lora_targets", name))
    return targets


def _require_module(model: Any, job: Job, option: str, name: str) -> str:
    """peft passes over a name that matches nothing, as long as another does."""
    paths = [path for path, _ in (*model.named_modules(), *model.named_parameters())]
    if not any(f".{path}".endswith(f".{name}") for path in paths):
        holders = (path for path, module in model.named_modules() if hasattr(module, "weight"))
        known = list(dict.fromkeys(path.rpartition(".")[2] for path in holders))
        raise VramfitError(
            f"{flag(option)}: {job.model.name} has no module {quoted(name)}. "
            f"It has {', '.join(known)}.{did_you_mean(name, known)}"
        )
    return name


def add_adapters(model: Any, job: Job) -> Any:
    run = job.run
    saved = [_require_module(model, job, "modules_to_save", name) for name in run.modules_to_save or ()]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None,
        r=run.lora_r,
        target_modules=_targets(model, job),
        lora_dropout=run.lora_dropout,
        use_dora=run.dora,
        modules_to_save=saved or None,
    )
    adapted = peft.get_peft_model(model, config)
    # SFTTrainer narrows every trainable weight of a quantized model, not only the adapters.
    narrows_all = run.trainer == "trl" and run.method == "qlora" and run.adapter_dtype == "bf16"
    for name, weight in adapted.named_parameters():
        if weight.requires_grad and (narrows_all or "lora_" in name):
            weight.data = weight.data.to(DTYPES[run.adapter_dtype or run.dtype])
    return adapted


def enable_checkpointing(model: Any, run: Run) -> None:
    if not model.supports_gradient_checkpointing:
        raise VramfitError(f"{type(model).__name__} has no gradient checkpointing. Use --checkpointing false.")
    reentrant = run.checkpointing == "reentrant"
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    if reentrant and run.method != "full":  # or no gradient would reach the adapters
        model.enable_input_require_grads()


def set_cache(model: Any, wanted: bool) -> None:
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = wanted


def batch_of(job: Job, sequences: int) -> dict[str, torch.Tensor]:
    """A padded batch is the worst one: it needs a mask, and all but one of its tokens are real."""
    run = job.run
    batch = {"input_ids": torch.full((sequences, run.sequence_len), 5)}
    batch["labels"] = batch["input_ids"] if run.trainer == "manual" else batch["input_ids"].clone()
    if run.padded or run.trainer != "manual":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if run.padded and run.sequence_len > 1:
        batch["attention_mask"][-1, -1] = 0
        if run.trainer != "manual":
            batch["labels"][-1, -1] = IGNORED_LABEL
    return batch


def optimizer_for(model: Any, run: Run, *, foreach: bool) -> Any:
    """Trainer.create_optimizer: biases and norms, which do not decay, form a second group."""
    groups: tuple[list[Any], list[Any]] = [], []
    norms = {weight for module in model.modules() if _is_norm(module) for weight in module.parameters()}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            groups[run.trainer != "manual" and (weight in norms or "bias" in name)].append(weight)
    weights = [{"params": group} for group in groups if group]
    if run.optimizer == "adamw_torch":
        return torch.optim.AdamW(weights, foreach=foreach)
    if run.optimizer == "adamw_torch_fused":
        return torch.optim.AdamW(weights, fused=True)
    if run.optimizer == "sgd":
        return torch.optim.SGD(weights, lr=1e-3, foreach=foreach)
    if run.optimizer == "adafactor":
        return transformers.Adafactor(weights, lr=1e-3, scale_parameter=False, relative_step=False)
    import bitsandbytes

    bits = 8 if run.optimizer.endswith("8bit") else 32
    kinds = {8: bitsandbytes.optim.AdamW8bit, 32: bitsandbytes.optim.AdamW32bit}
    return kinds[bits](weights, is_paged=run.optimizer.startswith("paged"))


def keep_embeddings_32bit(model: Any, job: Job) -> None:
    """Trainer's exception to 8-bit state."""
    run = job.run
    if run.optimizer.endswith("8bit") and run.trainer != "manual" and job.behaviours.embeddings_keep_32bit_state:
        import bitsandbytes

        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                manager.register_module_override(module, "weight", {"optim_bits": 32})
