"""What Unsloth does to a run, as read from its source."""

from vramfit.errors import VramfitError
from vramfit.gpus.capacity import Capacity
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.options.draft import Draft
from vramfit.options.objectives import OBJECTIVES, ON_THE_CARD
from vramfit.options.workload import Workload
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.record import Trainer
from vramfit.trainers.trl.rules import require_kto_batch
from vramfit.trainers.unsloth.checkpoints import checkpoint_for
from vramfit.units import GIB

_HAND_WRITTEN = ("llama", "mistral", "gemma", "gemma2", "qwen2", "qwen3")
_WITH_ARM_HOST = ("DGX Spark", "GH200")  # it installs xformers only on x86
_MLP_NAMES = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")
_STANDBY_SHARES = ((40, 0.925), (25, 0.9), (20, 0.825), (14, 0.8), (10, 0.775), (0, 0.75))  # by the card's GiB
VLLM_SHARE = 0.5
_STANDBY_MARGIN = 0.95
# The families of FORCE_FLOAT32, by how their names begin.
_OVERFLOW_IN_FP16 = ("embedding_gemma2", "gemma3", "gemma4", "glm4_moe", "gpt_oss", "qwen3_5", "qwen3_moe")


def _is_hand_written(model: Model, method: str, quant: str | None) -> bool:
    return (
        bool(model.spec and model.spec.model_type in _HAND_WRITTEN)
        and method != "full"
        and quant in (None, "nf4", "fp4")
    )


def _standby_share(capacity: Capacity) -> float:
    """In standby mode, load_vllm replaces the requested share with one that depends on the card's size."""
    size = capacity.known_card.total_bytes if capacity.known_card else capacity.free_bytes or 0
    return round(_STANDBY_MARGIN * next(share for least, share in _STANDBY_SHARES if size >= least * GIB), 4)


def _set_defaults(draft: Draft) -> None:
    run = draft.run
    _check_strategy(draft)
    if run.checkpointing is None:
        run.checkpointing = "offloaded"
    elif run.checkpointing is True:
        run.checkpointing = "reentrant"
    if run.checkpoint_skip_layers and draft.model.spec and draft.model.spec.kv_shared_layers:
        run.checkpointing, run.checkpoint_skip_layers = False, None
        draft.notes.append("Its layers share keys, so with some checkpoints skipped, the run is counted with none.")
    draft.default(
        expandable_segments=run.platform == "linux" and run.generation != "vllm-sleep", optimizer="adamw_8bit"
    )
    draft.default(loss="unsloth" if run.task in ("sft", "grpo") else "full", use_cache=False)
    if run.eval_samples and run.task == "sft" and not draft.behaviours.adaptive_loss_is_kept_for_evaluation:
        run.loss = "full"  # compute_metrics has its trainer set UNSLOTH_RETURN_LOGITS for training too
    if draft.objective.generates:
        _set_sampling(draft)
    if run.method != "full":
        draft.default(adapter_dtype="fp32")
    if run.method == "qlora":
        draft.default(kbit_prep="none", async_load=False)
    if run.modules_to_save and run.dtype == "fp16":
        draft.default(saved_modules_dtype="fp32")
    if draft.model.spec and draft.model.spec.num_experts:
        _set_experts(draft, draft.model.spec)
    _set_layers(draft)


def _check_strategy(draft: Draft) -> None:
    run = draft.run
    if run.strategy == "fsdp2" and draft.behaviours.unsloth_has_fsdp2:
        draft.notes.append("Unsloth's FSDP2 is counted as accelerate's, which a launcher's FSDP config gives it.")
    elif run.strategy not in ("single", "ddp", "split"):
        raise VramfitError(
            f"Unsloth {run.versions.trainer} has no --strategy {run.strategy}. "
            "Use ddp or split, or fsdp2 from 2026.10 on."
        )


def has_kl_by_default(behaviours: Behaviours, loss_type: str = "") -> bool:
    """Whether its GRPOConfig, given no beta, takes 0.001 and not 0."""
    loss_type = loss_type or ("dapo" if behaviours.grpo_has_dapo else "bnpo")
    return not (behaviours.unsloth_drops_kl and loss_type.lower() in ("dapo", "dr_grpo"))


def _set_sampling(draft: Draft) -> None:
    run = draft.run
    samples = run.batch_size * run.grad_accum * run.gpus
    if "grad_accum" in draft.given and run.num_generations and samples % run.num_generations:
        run.batch_size = run.num_generations
        draft.notes.append("Unsloth raises the batch to the number of generations, which must divide an update.")
    draft.default(kl=bool(run.dpo_reference) or has_kl_by_default(draft.behaviours))
    if run.generation not in ON_THE_CARD:
        run.vllm_lora_rank = None
        return
    draft.default(vllm_share=VLLM_SHARE)
    run.vllm_max_model_length = run.vllm_gpus = None  # its loader has started vLLM, before TRL's keys are read
    if run.generation == "vllm-sleep" and draft.capacity.free_bytes:
        run.vllm_share = _standby_share(draft.capacity)


def _set_experts(draft: Draft, spec: ModelSpec) -> None:
    run, is_gpt_oss = draft.run, spec.model_type == "gpt_oss"
    by_bitsandbytes = bool(draft.format and not draft.format.saved_only)
    if run.generation in ON_THE_CARD and (by_bitsandbytes or is_gpt_oss):
        remedy = "--generation transformers" + ("" if is_gpt_oss else ", or --method lora")
        what = "gpt-oss" if is_gpt_oss else "experts that bitsandbytes quantized"
        raise VramfitError(f"Unsloth's fast_inference cannot serve {what}. Use {remedy}.")
    if draft.format and draft.format.has_blocks:  # replace_expert_params_with_bnb_params, or gpt-oss's own checkpoint
        draft.default(quantize_experts=is_gpt_oss or draft.behaviours.unsloth_quantizes_stacked_experts or None)
    if is_gpt_oss:
        draft.default(attention="flex_attention")  # flex_attention_with_sink
        if run.method != "full":
            _target_gpt_oss_experts(draft)


def _target_gpt_oss_experts(draft: Draft) -> None:
    """Llama's names for an MLP stand for the experts' own, in the releases that adapt them at all."""
    run = draft.run
    are_adapted = run.method == "lora" or draft.behaviours.four_bit_experts_take_adapters
    if others := tuple(name for name in run.lora_targets or () if name not in _MLP_NAMES):
        if others != run.lora_targets:
            run.lora_targets, run.lora_mlp = others + ("gate_up_proj", "down_proj") * are_adapted, are_adapted
    elif not (run.lora_targets or are_adapted):
        run.lora_mlp = False


def _set_layers(draft: Draft) -> None:
    run, spec = draft.run, draft.model.spec
    if not (spec and _is_hand_written(draft.model, run.method, run.quant)):
        run.lora_kernels = None
        draft.notes.append("Unsloth compiles this run. It is counted uncompiled, which is an upper bound.")
        return
    draft.default(lora_kernels=not run.lora_dropout, attention="eager" if spec.attention_softcap else None)
    card = draft.capacity.known_card
    if run.attention is None and card and card.name in _WITH_ARM_HOST:
        # Its SFTTrainer joins a batch's rows, for which SDPA needs a mask.
        draft.default(attention="sdpa", padding_free=run.task == "sft" or None)
    draft.default(attention="xformers")
    draft.notes.append("Unsloth's layers are followed from its source. Few GPU runs pin this estimate.")


def _finish(draft: Draft) -> None:
    if draft.run.lora_kernels and draft.run.lora_dropout:  # patch_peft_model fuses only adapters without dropout
        draft.run.lora_kernels = False
        draft.note_ignored("lora_kernels")
    require_kto_batch(draft)


def _upcasts_residual(job: Workload) -> bool:
    return job.run.autocast == "fp16" and bool(
        job.model.spec and job.model.spec.model_type.startswith(_OVERFLOW_IN_FP16)
    )


TRAINER = Trainer(
    name="unsloth",
    title="Unsloth",
    objectives=tuple(OBJECTIVES),
    one_process=lambda behaviours: ("split",),
    script="unsloth",
    own_options=("quantize_experts", "checkpoint_skip_layers", "vllm_lora_rank"),
    rewrites_libraries=True,
    infers_sinks_eagerly=True,
    optimizations=("loss", "checkpointing", "lora_kernels", "tiled_mlp"),
    checkpoints_force_gradients=True,  # requires_grad_for_gradient_checkpointing
    checkpoint_for=checkpoint_for,
    replaces_layers=lambda job: _is_hand_written(job.model, job.run.method, job.run.quant),
    upcasts_residual=_upcasts_residual,
    shares_vllm_weights=True,
    mlp_tile_tokens=lambda spec: spec.model_dim,
    turns_cache_off=lambda behaviours: True,
    memory_efficient_loss=lambda behaviours: "unsloth",
    set_defaults=_set_defaults,
    finish=_finish,
    loads_with_device_map=True,
    own_device_map="sequential",
)
