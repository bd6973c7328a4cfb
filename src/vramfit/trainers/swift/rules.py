"""What ms-swift does to a run."""

from vramfit.data.lengths import Preparation
from vramfit.errors import TrainerRefuses, VramfitError
from vramfit.options.declared import FLASH
from vramfit.options.draft import Draft
from vramfit.options.objectives import ON_THE_CARD
from vramfit.trainers.record import Reference, Trainer

TITLE = "ms-swift"
USUAL_SHARE = 0.9  # of the card, which it gives a vLLM beside the model
NO_FSDP = f"FSDP under {TITLE} is not modelled. Use DeepSpeed's ZeRO-3."


def _set_defaults(draft: Draft) -> None:
    run = draft.run
    if run.checkpointing in (None, True):  # _fix_gradient_checkpointing
        run.checkpointing = "nonreentrant" if run.strategy == "ddp" else "reentrant"
    if run.method == "qlora":
        draft.default(kbit_prep="none")
    if run.method != "full":
        draft.default(adapter_dtype="fp32")
    if run.task != "sft":  # a packed pair is no longer than two rows
        draft.note_ignored("packing" if run.packing else "padding_free")
        run.packing = run.padding_free = False
        draft.default(loss="full")
    if run.task == "grpo":
        draft.default(kl=True)
    if run.generation in ON_THE_CARD:
        draft.default(vllm_share=USUAL_SHARE)
        if draft.behaviours.grpo_limits_vllm_context and draft.model.spec:  # TRL's limit does not reach it
            draft.default(vllm_max_model_length=draft.model.spec.max_length)
    if run.packing:
        run.padding_free = True
    if run.padding_free:
        draft.default(attention="flash_attention_2")
    if draft.model.family in ("gemma3", "gemma3_text"):  # Gemma3TextLoader and Gemma3VisionLoader
        draft.default(attention="eager")


def _finish(draft: Draft) -> None:
    run = draft.run
    if run.strategy.startswith("fsdp"):
        raise VramfitError(NO_FSDP)
    if run.strategy == "split" and run.liger:
        raise TrainerRefuses(f"{TITLE} refuses --liger with --strategy split. Drop one.")
    if run.task == "grpo" and run.liger:
        raise VramfitError(f"Liger's GRPO loss, which {TITLE} takes with --liger, is not modelled. Drop it.")
    if run.task == "grpo" and run.reward_model:
        raise VramfitError(f"A reward model under {TITLE} is not modelled. Drop --reward-model.")
    if run.checkpointing == "offloaded":
        raise VramfitError(f"{TITLE} has no --checkpointing offloaded. Use true.")
    if run.loss not in (("full", "liger") if run.task == "sft" else ("full",)):
        raise VramfitError(f"{TITLE} has no --loss {run.loss} for --task {run.task}. Use full.")
    if run.padding_free and run.attention not in FLASH:
        raise TrainerRefuses(f"{TITLE} refuses --packing and --padding-free without a flash --attention.")
    # TunerMixin.prepare_model upcasts whatever it would train in fp16 beside frozen weights.
    if run.adapter_dtype == "fp16":
        run.adapter_dtype = "fp32"
    if run.modules_to_save:
        run.saved_modules_dtype = "bf16" if run.dtype == "bf16" else "fp32"


TRAINER = Trainer(
    name="swift",
    title=TITLE,
    objectives=("sft", "dpo", "grpo", "kto", "orpo", "reward"),
    optimizations=("checkpointing",),
    one_process=lambda behaviours: ("split",),  # get_default_device_map
    set_defaults=_set_defaults,
    finish=_finish,
    loads_with_device_map=True,
    reference=lambda job: Reference(frozen_dtype=job.run.dtype),
    # Its templates are its own and not the tokenizer's, so no data set is taken to shorten the rows.
    preparation=lambda job: Preparation(fills_rows=True),
    turns_cache_off=lambda behaviours: True,
    selects_labelled_states=True,
    scores_unshifted_logits=True,
    has_own_grpo=True,
    vllm_batch_tokens=16384,  # it leaves that to vLLM, whose largest default this is
)
