"""The options that a model's architecture decides or refuses."""

from vramfit.errors import VramfitError, either
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import FLASH
from vramfit.options.draft import Draft
from vramfit.releases.history import history_of
from vramfit.trainers import trainer_named

_TEXT_HEADS = ("lm", "mlm", "classification")


def resolve_head(draft: Draft) -> None:
    run, model = draft.run, draft.model
    if model.spec:
        architecture = model.spec.architecture
        _fit_to_architecture(draft, model.spec)
    elif model.config and model.config.get("is_encoder_decoder"):
        architecture = "encoder_decoder"
    else:  # only the tracer knows
        architecture = "encoder" if run.head in ("mlm", "classification") else "decoder"
    heads = ("mlm", "classification") if architecture == "encoder" else ("lm",)
    if draft.objective.scores and trainer_named(run.trainer).reward_head == "score":
        heads = ("score",)
    if model.saved_as and run.head is None and not draft.objective.scores:
        raise VramfitError(
            f"{model.name} is {model.saved_as}, and vramfit does not size that. If you train it with a language or "
            f"classification head in its place, say so with --head {either(heads if model.spec else _TEXT_HEADS)}."
        )
    draft.default(head=heads[0])
    if run.head not in heads:
        raise VramfitError(f"--head {run.head} does not apply to {model.name}. Use {' or '.join(heads)}.")
    if run.head == "classification":
        draft.default(num_labels=2)
    elif run.num_labels:
        raise VramfitError("--num-labels applies to --head classification. Drop it, or add that.")
    # Left as None, the target is as long as the input, at every length of a sweep.
    if run.target_len and architecture != "encoder_decoder":
        raise VramfitError(f"--target-len applies to an encoder-decoder, and {model.name} is not one. Drop it.")
    supervised = draft.objective.supervised
    if architecture != "decoder" and not (supervised and run.loss in (None, "full")):
        given = f"--loss {run.loss}" if supervised else f"--task {run.task}"
        raise VramfitError(f"{given} is modelled for causal language models, and {model.name} is not one. Drop it.")
    if architecture != "decoder":
        draft.default(loss="full")


def _fit_to_architecture(draft: Draft, spec: ModelSpec) -> None:
    run = draft.run
    if not spec.supports_checkpointing:
        if run.checkpointing:
            raise VramfitError(
                f"transformers has no gradient checkpointing for {spec.name}. Use --checkpointing false."
            )
        run.checkpointing = False
    if history_of(spec.model_type, run.versions.transformers).ignores_checkpointing:
        run.checkpointing = False
    attention = run.attention or ""
    # Gemma 2 has SDPA in some releases, and elsewhere it can be forced.
    no_sdpa = attention.startswith("sdpa") and not (spec.supports_sdpa or spec.attention_softcap)
    if no_sdpa or (attention in FLASH and not spec.supports_flash_attention):
        remedy = "sdpa or eager" if spec.supports_sdpa else "eager"
        raise VramfitError(f"transformers has no --attention {attention} for {spec.name}. Use {remedy}.")
    # GPT-J reads its rotation from a table of fixed length.
    if spec.positions.startswith("learned") or (spec.positions == "rotary" and spec.rotary_style == "pairs"):
        for flag, length in (("--sequence-len", run.sequence_len), ("--target-len", run.target_len)):
            if (length or 0) > spec.max_length:
                raise VramfitError(
                    f"{flag} {length} is past the {spec.max_length:,} positions that {spec.name} has embeddings for. "
                    f"Shorten it, or use --set max_length={length}."
                )
    if spec.vocab_cutoffs:
        if not draft.objective.supervised or run.loss not in (None, "full"):
            raise VramfitError(f"{spec.name} has an adaptive softmax, so only --task sft with --loss full is modelled.")
        if run.eval_samples:
            raise VramfitError(f"{spec.name} returns no logits for compute_metrics to gather. Drop --eval-samples.")
        run.loss = "full"


def resolve_attention(draft: Draft) -> None:
    spec, behaviours = draft.model.spec, draft.behaviours
    has_sdpa = (
        not spec or spec.supports_sdpa or (spec.attention_softcap and behaviours.soft_capped_attention_takes_sdpa)
    )
    draft.default(attention="sdpa" if has_sdpa else "eager")
