"""What Unsloth does to a run, as read from its source. No GPU run pins these figures."""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.gpus.capacity import Capacity
from vramfit.models.catalog import own_name
from vramfit.models.model import Model
from vramfit.options.declared import Options
from vramfit.options.draft import Draft
from vramfit.options.objectives import OBJECTIVES, ON_THE_CARD
from vramfit.options.workload import Workload
from vramfit.trainers.record import Trainer
from vramfit.trainers.trl.rules import require_kto_batch
from vramfit.units import GIB

_HAND_WRITTEN = ("llama", "mistral", "gemma", "gemma2", "qwen2", "qwen3")
_NEVER_DYNAMIC = ("qwen3-32b", "qwen3-30b-a3b")  # its BAD_MAPPINGS
_STANDBY_SHARES = ((40, 0.925), (25, 0.9), (20, 0.825), (14, 0.8), (10, 0.775), (0, 0.75))  # by the card's GiB
_STANDBY_MARGIN = 0.95
_OVERFLOW_IN_FP16 = ("gemma3", "gpt_oss", "gemma4", "qwen3_5")


@cache
def _dynamic_checkpoints() -> dict[str, int | None]:
    """The models whose name it swaps for a dynamic checkpoint, with that one's size where it is published."""
    with Path(__file__).with_name("dynamic.csv").open(encoding="utf-8") as file:
        return {row["model"]: round(float(row["gb"]) * 1e9) if row["gb"] else None for row in csv.DictReader(file)}


def _checkpoint_for(model: Model, run: Options[None]) -> Model:
    """For QLoRA, Unsloth swaps a model name that it knows for one of its own quantized repositories."""
    spec = model.spec
    if spec and spec.prequantized and run.method == "full" and not model.origin:  # full training undoes that
        return replace(model, spec=replace(spec, prequantized=False, dynamic=False), stands_for=model)
    if spec is None or run.method != "qlora" or run.quant not in (None, "nf4") or model.origin:
        return model
    name, sizes = own_name(model.name).removesuffix("-unsloth-bnb-4bit"), _dynamic_checkpoints()
    dynamic = (spec.dynamic or (name in sizes and not spec.prequantized)) and name not in _NEVER_DYNAMIC
    return replace(
        model,
        spec=replace(spec, prequantized=True, dynamic=dynamic, published_bytes=sizes.get(name) if dynamic else None),
        stands_for=model,
    )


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
    run, spec = draft.run, draft.model.spec
    if run.strategy not in ("single", "ddp"):
        raise VramfitError(f"Unsloth does not shard weights, so --strategy {run.strategy} does not apply. Use ddp.")
    if run.checkpointing is None:
        run.checkpointing = "offloaded"
    elif run.checkpointing is True:
        run.checkpointing = "reentrant"
    draft.default(
        expandable_segments=run.platform == "linux" and run.generation != "vllm-sleep", optimizer="adamw_8bit"
    )
    draft.default(loss="unsloth" if run.task in ("sft", "grpo") else "full", use_cache=False)
    if draft.objective.generates:
        samples = run.batch_size * run.grad_accum * run.gpus
        if "grad_accum" in draft.given and run.num_generations and samples % run.num_generations:
            run.batch_size = run.num_generations
            draft.notes.append("Unsloth raises the batch to the number of generations, which must divide an update.")
        draft.default(kl=True, vllm_share=0.5 if run.generation in ON_THE_CARD else None)
        if run.generation in ON_THE_CARD:  # its loader has started vLLM, before TRL's keys are read
            run.vllm_max_model_length = run.vllm_gpus = None
        if run.generation == "vllm-sleep" and draft.capacity.free_bytes:
            run.vllm_share = _standby_share(draft.capacity)
    if run.method != "full":
        draft.default(adapter_dtype="fp32")
    if run.method == "qlora":
        draft.default(
            kbit_prep="none", async_load=False, quantize_experts=bool(spec and spec.model_type == "gpt_oss") or None
        )
    if run.modules_to_save and run.dtype == "fp16":
        draft.default(saved_modules_dtype="fp32")
    if spec and _is_hand_written(draft.model, run.method, run.quant):
        draft.default(lora_kernels=not run.lora_dropout, attention="eager" if spec.attention_softcap else "xformers")
        draft.notes.append("Unsloth's layers are followed from its source. No GPU run pins this estimate.")
    else:
        run.lora_kernels = None
        draft.notes.append("Unsloth compiles this run. It is counted uncompiled, which is an upper bound.")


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
    script="unsloth",
    own_options=("quantize_experts",),
    optimizations=("loss", "checkpointing", "lora_kernels", "tiled_mlp"),
    checkpoints_force_gradients=True,  # requires_grad_for_gradient_checkpointing
    checkpoint_for=_checkpoint_for,
    replaces_layers=lambda job: _is_hand_written(job.model, job.run.method, job.run.quant),
    upcasts_residual=_upcasts_residual,
    shares_vllm_weights=True,
    mlp_tile_tokens=lambda spec: spec.model_dim,
    turns_cache_off=lambda behaviours: True,
    memory_efficient_loss=lambda behaviours: "unsloth",
    set_defaults=_set_defaults,
    finish=_finish,
    loads_with_device_map=True,
)
