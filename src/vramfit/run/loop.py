"""The options of the training loop that the user and the trainer left open."""

from vramfit.errors import VramfitError, either
from vramfit.options.declared import flag
from vramfit.options.draft import Draft
from vramfit.run.job import leaves_cache_on
from vramfit.trainers import trainer_named

_EVAL_BATCH_SIZE = 8  # TrainingArguments' own


def resolve_loop(draft: Draft) -> None:
    run, behaviours = draft.run, draft.behaviours
    if run.checkpointing in (None, True):
        run.checkpointing = "nonreentrant" if behaviours.checkpointing_is_nonreentrant else "reentrant"
    fused = behaviours.trainer_prefers_fused_adamw and behaviours.fused_adamw_is_stable
    draft.default(optimizer="adamw_torch_fused" if fused else "adamw_torch")
    if run.optimizer == "adamw_torch":
        draft.default(optimizer_foreach=True)
    else:
        run.optimizer_foreach = None
    draft.default(expandable_segments=False, async_load=True, padding_free=False)
    draft.default(keep_logits=bool(run.keep_last_output))
    run.keep_last_output = bool(run.keep_logits) and run.keep_last_output is not False
    draft.default(kbit_prep="all" if run.method == "qlora" else None)
    if run.images:
        draft.default(train_vision=run.method == "full")
    draft.default(loss="liger" if run.liger and "liger" in draft.objective.losses else "full")
    draft.default(liger=run.loss == "liger")
    if run.loss != "full" and "lm_head" in (run.lora_targets or ()):
        raise VramfitError(
            f"The {run.loss} loss reads the head's weight directly, so lm_head cannot be a LoRA target. "
            "Use --modules-to-save lm_head, or --loss full."
        )


def resolve_collation(draft: Draft) -> None:
    """Packing and label smoothing."""
    run, spec = draft.run, draft.model.spec
    is_causal = run.head == "lm" and (spec is None or spec.architecture == "decoder")
    for name, is_on in (("packing", run.packing), ("padding_free", run.padding_free)):
        if is_on and not is_causal:
            raise VramfitError(f"{flag(name)} applies to causal language models, and {draft.model.name} is not one.")
    for name, is_on in (("packing", run.packing), ("label_smoothing", run.label_smoothing)):
        if is_on and not draft.objective.supervised:
            raise VramfitError(f"{flag(name)} applies to --task sft. Drop it.")
    if run.label_smoothing:  # the model is not given the labels, so no loss of its own can spare the logits
        run.loss = "full"


def resolve_cache(draft: Draft) -> None:
    run, behaviours, trainer = draft.run, draft.behaviours, trainer_named(draft.run.trainer)
    if run.checkpointing:  # transformers turns the cache off
        run.use_cache = False
    elif trainer.bare_loop and behaviours.bare_calls_get_a_mask and not run.padded:
        draft.default(use_cache=False)  # a loop may do either, and here the worse is the mask that no cache brings
    draft.default(use_cache=leaves_cache_on(draft.model, trainer, draft.objective, behaviours))


def resolve_task(draft: Draft) -> None:
    run, objective = draft.run, draft.objective
    if run.eval_dataset:
        draft.default(eval_batch_size=_EVAL_BATCH_SIZE)
    if run.eval_samples and not run.eval_batch_size:
        raise VramfitError("--eval-samples needs --eval-batch-size, which turns evaluation on.")
    if run.loss not in objective.losses:
        raise VramfitError(
            f"--loss {run.loss} is not modelled for --task {objective.name}. Use --loss {either(objective.losses)}."
        )
    if objective.generates and not run.kl:
        run.dpo_reference = None
        return
    if not objective.has_reference:
        if run.dpo_reference:
            raise VramfitError("--dpo-reference applies to a task with a reference. Drop it, or add --task dpo.")
        return
    draft.default(dpo_reference="model" if run.method == "full" else "adapters")
    if run.dpo_reference == "adapters" and run.method == "full":
        raise VramfitError("--method full has no adapters to turn off. Use --dpo-reference model or precomputed.")
