"""What TRL's trainers do to a run."""

from collections.abc import Iterator

from vramfit.errors import TrainerRefuses, VramfitError
from vramfit.options.draft import Draft
from vramfit.options.objectives import OBJECTIVES
from vramfit.options.workload import Workload
from vramfit.trainers.record import Cast, Trainer
from vramfit.trainers.transformers.rules import require_offloading


def _set_defaults(draft: Draft) -> None:
    run, behaviours = draft.run, draft.behaviours
    if run.checkpointing in (None, True) and behaviours.trl_is_nonreentrant:
        run.checkpointing = "nonreentrant"
    if run.label_smoothing and run.task == "sft":
        draft.default(loss="full")
    if run.task == "sft" and behaviours.trl_joins_packed_rows and run.packing:
        run.padding_free = True
    if behaviours.trl_fuses_head and "fused" in draft.objective.losses:
        draft.default(loss="fused")
    elif run.task == "sft" and behaviours.trl_chunks_loss:
        draft.default(loss="liger" if run.liger else "chunked")
    if run.method == "qlora":
        _set_quantized_defaults(draft)


def _set_quantized_defaults(draft: Draft) -> None:
    run, behaviours = draft.run, draft.behaviours
    if draft.format and draft.format.saved_only:  # what follows is for bitsandbytes alone
        return draft.default(kbit_prep="none")
    prepares = (
        behaviours.dpo_prepares_kbit or run.task == "orpo"
        if run.task in ("dpo", "kto", "orpo")
        else behaviours.trl_prepares_kbit
    )
    # peft_module_casting_to_bf16 then takes back the upcast of all but the norms.
    narrows = run.quant != "int8" and run.autocast == "bf16"
    draft.default(kbit_prep="none" if not prepares else "norms" if narrows else "all")
    if run.autocast == "bf16" and (not prepares or (narrows and behaviours.trl_preparation_narrows_adapters)):
        draft.default(adapter_dtype="bf16")


def require_kto_batch(draft: Draft) -> None:
    """KTOTrainer estimates its KL term by pairing each prompt with another row's completion."""
    if draft.run.task == "kto" and draft.run.batch_size == 1:
        if "batch_size" in draft.given:
            raise TrainerRefuses("TRL's KTOTrainer refuses --batch-size 1. Use 2 or more.")
        draft.run.batch_size = 2


def _finish(draft: Draft) -> None:
    run, behaviours = draft.run, draft.behaviours
    if run.task != "sft":
        run.padding_free = run.padding_free and behaviours.dpo_joins_rows and run.task == "dpo"
    elif not behaviours.trl_packs_by_position:  # the samples are only concatenated, so the rows are ordinary ones
        run.packing = False
    if behaviours.trl_disables_cache:
        run.use_cache = False
    if behaviours.trl_fuses_head and run.loss == "liger":  # use_liger_kernel keeps all of Liger but its loss
        run.loss = "fused"
    require_offloading(draft)
    require_kto_batch(draft)
    if lacked := next(_lacks(draft), None):
        raise VramfitError(f"TRL {run.versions.trl} {lacked}")
    if refused := next(_refused(draft), None):
        raise TrainerRefuses(f"TRL {run.versions.trl} {refused}")


def _lacks(draft: Draft) -> Iterator[str]:
    run, behaviours = draft.run, draft.behaviours
    if run.loss == "fused" and not behaviours.trl_fuses_head:
        yield "has no --loss fused, which came in 1.15. Drop it, or use --versions trl=1.15."
    if run.loss == "chunked" and not behaviours.trl_offers_chunked_loss:
        yield "has no --loss chunked, which only 1.4 to 1.14 have. Drop it, or use --versions trl=1.14."
    if run.activation_offload and not behaviours.trl_offloads_activations:
        yield "has no --activation-offload, which came in 0.18. Drop it, or use --versions trl=0.18."
    if run.activation_offload and run.task in ("grpo", "orpo"):
        yield f"has no --activation-offload for --task {run.task}. Use --checkpointing offloaded."


def _refused(draft: Draft) -> Iterator[str]:
    run, behaviours = draft.run, draft.behaviours
    if run.loss == "chunked" and run.liger:
        yield "refuses --loss chunked with --liger. Keep one."
    if behaviours.trl_fuses_head and "lm_head" in (run.lora_targets or ()):
        yield "refuses lm_head among --lora-targets, whatever the loss. Use --modules-to-save lm_head."
    if run.dpo_reference == "precomputed" and run.liger and behaviours.dpo_liger_needs_reference:
        yield "refuses --dpo-reference precomputed with --liger. Keep one."


def _casts_after_adapters(job: Workload) -> Iterator[Cast]:
    """Every trained weight of a quantized model is narrowed, except DoRA's magnitudes."""
    if job.run.method == "qlora" and job.run.adapter_dtype == "bf16":
        yield Cast(lambda each: each.trained and each.role != "magnitude", "bf16")


def _pads_to_multiple(job: Workload) -> int:
    cudnn = job.run.attention == "sdpa" and job.capacity.architecture.prefers_cudnn
    return 128 if cudnn and job.behaviours.trl_pads_for_cudnn else 1


TRAINER = Trainer(
    name="trl",
    title="TRL",
    objectives=tuple(OBJECTIVES),
    one_process=lambda behaviours: ("split",) if behaviours.trl_refuses_data_parallel else ("split", "dp"),
    own_options=("context_parallel",),
    optimizations=("activation_offload", "checkpointing"),
    undoes_kbit_upcast=True,
    turns_cache_off=lambda behaviours: behaviours.trainer_disables_cache or behaviours.trl_disables_cache,
    uses_trl_loss=True,
    memory_efficient_loss=lambda has: "fused" if has.trl_fuses_head else "chunked" if has.trl_chunks_loss else "liger",
    set_defaults=_set_defaults,
    finish=_finish,
    casts_after_adapters=_casts_after_adapters,
    pads_to_multiple=_pads_to_multiple,
    loads_with_device_map=True,  # create_model_from_path defaults it to auto
)
