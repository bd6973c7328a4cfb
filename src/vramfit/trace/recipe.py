"""A run's options in the libraries' own terms. The tracer and `vramfit measure` both follow it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.files.saved_head import saved_class
from vramfit.options.declared import FLASH, Run
from vramfit.run.job import Job
from vramfit.trace.batches import FIRST_WORD
from vramfit.trace.document import config_document
from vramfit.trace.fake.storage import DTYPES
from vramfit.trainers import trainer_named

# For each head: what a model with it is called, and the Auto classes to try, each with its table of configs.
# Those that keep a model's towers come first: the causal class of Mllama is its decoder alone.
_BUILDERS = {
    "lm": (
        "a causal language model",
        [
            ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
            ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
        ],
    ),
    "seq2seq": ("a text-to-text model", [("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING")]),
    "mlm": ("a masked language model", [("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING")]),
    "classification": (
        "a text classifier",
        [("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING")],
    ),
}


def _without_kernels(document: Mapping[str, Any]) -> dict[str, Any]:
    """A config may name a Hub repository as its kernel, which transformers would download and run."""
    return {
        key: _without_kernels(value) if isinstance(value, Mapping) else deepcopy(value)
        for key, value in document.items()
        if not any(name in str(key) for name in ("attn_implementation", "experts_implementation"))
    }


def model_config(job: Job) -> Any:
    document, model = _without_kernels(config_document(job)), job.model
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


def is_encoder_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def _builder(job: Job, config: Any, native: bool) -> Any:
    head = "seq2seq" if job.run.head == "lm" and is_encoder_decoder(config) else job.run.head
    # XLNet predicts masked words with its one language head.
    kind, builders = _BUILDERS["lm" if (head, config.model_type) == ("mlm", "xlnet") else head]
    if not native:
        return getattr(transformers, builders[-1][0])
    tables = {builder: getattr(transformers, table, {}) for builder, table in builders}
    classes = {builder: table[type(config)] for builder, table in tables.items() if type(config) in table}
    classes = {builder: each for builder, each in classes.items() if each.main_input_name == "input_ids"}
    if not classes:
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        remedy = "Use --head mlm." if masked else "vramfit sizes only models that are trained on text."
        raise VramfitError(
            f"transformers cannot build {job.model.name}, a {config.model_type} model, as {kind}. {remedy}"
        )
    saved = saved_class(config_document(job))
    if job.model.spec or job.model.saved_as or head != "lm" or "head" in job.model.defaults or not saved:
        return getattr(transformers, next(iter(classes)))
    for builder, each in classes.items():
        if each.__name__.lower() == saved.lower().removeprefix("fsdp"):  # FSDP2 puts its name in front
            return getattr(transformers, builder)
    raise VramfitError(
        f"{job.model.name} is saved as {quoted(saved)}, and from its config transformers builds "
        f"{next(iter(classes.values())).__name__} as {kind}. If that is the one you train, name it under architectures."
    )


def _fill_token_ids(config: Any, run: Run) -> None:
    """A script takes these from its tokenizer where the config has none."""
    needed = ["pad_token_id"] * (run.head == "classification" or is_encoder_decoder(config))
    for name in needed + ["decoder_start_token_id"] * is_encoder_decoder(config):
        if getattr(config, name, None) is None:
            setattr(config, name, 0)


def _bring_image_token_in(config: Any) -> None:
    """A spec names no such token, and the config's default can lie past the end of its vocabulary."""
    if getattr(config, "image_token_id", 0) >= config.get_text_config().vocab_size:
        config.image_token_id = FIRST_WORD - 1


def build(job: Job) -> Any:
    """The model with fresh weights, unquantized."""
    run, config = job.run, model_config(job)
    native = config.model_type in transformers.CONFIG_MAPPING
    builder = _builder(job, config, native)
    _fill_token_ids(config, run)
    if run.images and job.model.config is None:
        _bring_image_token_in(config)
    if run.num_labels:
        config.num_labels, config.problem_type = run.num_labels, None
    trusted = run.trust_remote_code and not native
    model = builder.from_config(config, trust_remote_code=trusted, **loading_options(config, run))
    if run.attention == "flex_attention" and not getattr(model, "_supports_flex_attn", False):
        raise VramfitError(f"transformers has no --attention flex_attention for {job.model.name}. Use sdpa or eager.")
    if config_document(job).get("tie_word_embeddings") is False:
        _untie(model)
    return model


def _untie(model: Any) -> None:
    """T5Config ties the head whatever it is told, and from_pretrained unties it on finding two weights."""
    head = model.get_output_embeddings()
    if hasattr(head, "weight") and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight).normal_(std=0.02))


def loading_options(config: Any, run: Run) -> dict[str, Any]:
    # Left to itself, transformers takes SDPA where the model has it.
    attention = {"eager": "eager", **dict.fromkeys(FLASH, FLASH[0])}.get(run.attention)
    return {"dtype" if hasattr(config, "dtype") else "torch_dtype": DTYPES[run.dtype], "attn_implementation": attention}


def quantization_config(job: Job) -> Any:
    run, saved = job.run, config_document(job).get("quantization_config") or {}
    skipped = saved.get("llm_int8_skip_modules") or list(job.model.spec.unquantized if job.model.spec else ()) or None
    if run.head == "classification":  # peft trains these, and fails unless they are kept from quantizing
        skipped = [*(skipped or ()), "classifier", "pre_classifier", "score", "logits_proj"]
    if run.quant == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return transformers.BitsAndBytesConfig(
        llm_int8_skip_modules=skipped,
        load_in_4bit=True,
        bnb_4bit_quant_type=run.quant,
        bnb_4bit_use_double_quant=run.double_quant,
        bnb_4bit_compute_dtype=DTYPES[run.compute_dtype or run.dtype],
    )


def upcasts_everything(run: Run) -> bool:
    return run.kbit_prep == "all" or (run.kbit_prep == "norms" and trainer_named(run.trainer).undoes_kbit_upcast)


def upcast(model: Any, run: Run) -> None:
    if upcasts_everything(run):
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


def enable_checkpointing(model: Any, run: Run) -> None:
    if not model.supports_gradient_checkpointing:
        raise VramfitError(f"{type(model).__name__} has no gradient checkpointing. Use --checkpointing false.")
    reentrant = run.checkpointing == "reentrant"
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    if reentrant and run.method != "full":  # or no gradient would reach the adapters
        model.enable_input_require_grads()


def set_cache(model: Any, wanted: bool) -> None:
    """T5's encoder has a config of its own, and refuses a cache."""
    encoder = model.get_encoder() if is_encoder_decoder(model.config) else None
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    for config in configs.values():
        if hasattr(config, "use_cache") and (config is model.config or config is not getattr(encoder, "config", None)):
            config.use_cache = wanted


def forced_kernel(run: Run) -> AbstractContextManager[Any]:
    backends = {"sdpa_math": SDPBackend.MATH, "sdpa_efficient": SDPBackend.EFFICIENT_ATTENTION}
    return sdpa_kernel(backends[run.attention]) if run.attention in backends else nullcontext()


def optimizer_for(model: Any, run: Run, *, foreach: bool) -> Any:
    """Trainer.create_optimizer: biases and norms, which do not decay, form a second group."""
    groups: tuple[list[Any], list[Any]] = [], []
    norms = {weight for module in model.modules() if _is_norm(module) for weight in module.parameters()}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            groups[not trainer_named(run.trainer).bare_loop and (weight in norms or "bias" in name)].append(weight)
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
    if run.optimizer.endswith("8bit") and not job.trainer.bare_loop and job.behaviours.embeddings_keep_32bit_state:
        import bitsandbytes

        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                manager.register_module_override(module, "weight", {"optim_bits": 32})
