"""Runs that torch, transformers, peft, vLLM or an attention kernel would stop at their first step."""

from collections.abc import Iterator

from vramfit.errors import VramfitError
from vramfit.models.layers import layers_of
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import FLASH, WITHOUT_ENGINE
from vramfit.options.targets import adapted_modules
from vramfit.run.job import Job
from vramfit.run.parallel.context import context_refusals
from vramfit.run.vllm import vllm_refusals

_FLASH_CARDS = {
    "flash_attention_2": "an Ampere or newer",
    "flash_attention_3": "an Ampere, Ada or Hopper",
    "flash_attention_4": "a Hopper or newer",
}
WIDEST_FLASH_HEAD = 256
_NARROWEST_FLEX_HEAD = 16  # of Triton's tl.dot
# The families whose classes lack _supports_flex_attn.
WITHOUT_FLEX = (
    *("gpt2", "gpt_bigcode", "gpt_neo", "deberta", "xlnet", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_next"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)


def require_a_start(job: Job) -> None:
    for refusals in (_of_flash, _of_flex, _of_quantized, _of_scans, _of_scaler, vllm_refusals, context_refusals):
        if reason := next(refusals(job), None):
            raise VramfitError(reason)


def _head_sizes(spec: ModelSpec | None) -> list[int]:
    return [each.sizes.head_size for each in layers_of(spec) if each.mixer in ("attention", "latent")] if spec else []


def _of_flash(job: Job) -> Iterator[str]:
    run, spec, capacity = job.run, job.model.spec, job.capacity
    if run.attention not in FLASH:
        return
    asked = f"--attention {run.attention}"
    remedy = "Use sdpa." if not spec or spec.supports_sdpa else "Use eager."
    if capacity.card and int(run.attention[-1]) not in capacity.architecture.flash_versions:
        yield f"{asked} needs {_FLASH_CARDS[run.attention]} card, and {capacity.card} is not one. {remedy}"
    if run.dtype == "fp32" and run.autocast == "none":
        yield f"{asked} cannot run in fp32. Use a 16-bit --dtype or --autocast."
    if (widest := max(_head_sizes(spec), default=0)) > WIDEST_FLASH_HEAD:
        yield f"{asked} takes heads of up to {WIDEST_FLASH_HEAD}, and {job.model.name} has some of {widest}. {remedy}"
    if spec and (spec.images_look_ahead or spec.model_type == "gemma3") and job.behaviours.image_masks_refuse_flash:
        yield f"transformers {run.versions.transformers} has no {asked} for {spec.name}'s masks of images. {remedy}"


def _of_flex(job: Job) -> Iterator[str]:
    """_flex_attn_can_dispatch and flex_attention_forward, then Inductor's lowering."""
    spec, name = job.model.spec, job.model.name
    if job.run.attention != "flex_attention":
        return
    remedy = "Use sdpa." if not spec or spec.supports_sdpa else "Use eager."
    if job.capacity.capability < (7, 0):
        yield f"--attention flex_attention needs Triton, which does not run on {job.capacity.card}. {remedy}"
    if spec and spec.model_type in WITHOUT_FLEX:
        yield f"transformers has no --attention flex_attention for {name}. {remedy}"
    if spec and spec.attention_dropout:
        yield f"--attention flex_attention cannot train with {name}'s attention dropout. {remedy}"
    if any(size < _NARROWEST_FLEX_HEAD for size in _head_sizes(spec)):
        yield f"--attention flex_attention needs heads of {_NARROWEST_FLEX_HEAD} or more, unlike {name}'s. {remedy}"


def _of_quantized(job: Job) -> Iterator[str]:
    """peft's AwqLoraLinear and GPTQLoraLinear, and transformers' validate_quantization_for_training."""
    run, model = job.run, job.model
    if run.dora and run.quant in ("gptq", "awq"):
        yield f"peft has no --dora for {run.quant} weights. Drop it, or name the unquantized model."
    if run.method == "full" and model.spec and model.spec.prequantized:
        yield f"{model.name} is saved quantized, so only adapters can train it. Name the unquantized model."


def _of_scans(job: Job) -> Iterator[str]:
    """_check_lora_target_modules_mamba. The scan's kernel reads this weight itself, past any adapter."""
    spec = job.model.spec
    if not (spec and "m" in spec.mixer_pattern and job.behaviours.mamba_outputs_refuse_adapters):
        return
    if any(module.name == "out_proj" for module in adapted_modules(spec, job.run)):
        others = ",".join(name for name in job.run.lora_targets or () if not name.endswith("out_proj")) or "in_proj"
        yield f"peft refuses an adapter on the out_proj of {spec.name}'s Mamba layers. Use --lora-targets {others}."


def _of_scaler(job: Job) -> Iterator[str]:
    """GradScaler.unscale_ takes only fp32 gradients. DeepSpeed keeps fp32 master weights and a scaler of its own."""
    run = job.run
    if run.autocast != "fp16" or run.strategy.startswith("zero"):
        return
    # GradScaler.step leaves unscaling to a fused optimizer. Trainer calls unscale_ all the same, to clip.
    passing = ("fp32", "fp16") if job.trainer.bare_loop and run.optimizer == "adamw_torch_fused" else ("fp32",)
    cause = "under fp16 autocast: the gradient scaler rejects 16-bit weights."
    if run.method == "full" and run.dtype not in passing:
        remedy = "Use --dtype fp32 --autocast fp16, or --autocast none."
        yield f"--method full cannot use --dtype {run.dtype} {cause} {remedy}"
    if run.method == "lora" and run.strategy in WITHOUT_ENGINE:  # accelerate upcasts what FSDP shards
        if run.adapter_dtype not in passing:
            yield f"Adapters cannot be in {run.adapter_dtype} {cause} Use --adapter-dtype fp32."
        # peft upcasts its adapters, but not its copies of whole modules.
        is_cast = any(job.casts_before_adapters()) or any(job.casts_after_adapters())
        if run.modules_to_save and run.dtype not in passing and not is_cast:
            yield f"--modules-to-save cannot stay in {run.dtype} {cause} Use --saved-modules-dtype fp32."
