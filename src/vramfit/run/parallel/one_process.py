"""The options of one process on several cards, and the runs that are not modelled there."""

from collections.abc import Iterator

from vramfit.errors import VramfitError
from vramfit.options.declared import ONE_PROCESS, flag
from vramfit.options.draft import Draft
from vramfit.trainers import trainer_named

_MOST_CARDS = 16


def resolve_one_process(draft: Draft) -> None:
    run = draft.run
    is_alone = run.strategy == "single" and len(run.max_memory or ()) == 1
    if is_alone and any(_not_split(draft)):
        draft.notes.append("Whether max_memory leaves room for all of this model's weights is not checked.")
        run.max_memory = None
    for name in ("device_map", *["max_memory"] * (not is_alone)):
        if run.strategy != "split" and getattr(run, name) is not None:
            raise VramfitError(f"{flag(name)} applies to --strategy split. Add that, or drop it.")
    if run.strategy not in ONE_PROCESS:
        return
    asked, trainer = f"--strategy {run.strategy}", trainer_named(run.trainer)
    if not 1 < run.gpus <= _MOST_CARDS:
        raise VramfitError(f"{asked} takes from 2 to {_MOST_CARDS} cards of one machine. Give --gpus in that range.")
    if run.strategy not in trainer.one_process(draft.behaviours):
        raise VramfitError(f"{asked} is not for {trainer.title}. Use ddp with a launcher, or --trainer transformers.")
    if what := next(_not_split(draft) if run.strategy == "split" else _not_replicated(draft), None):
        raise VramfitError(f"{asked} is not modelled for {what}. Use one card, or ddp, fsdp2 or zero3 with a launcher.")
    run.gpus_per_node = run.gpus
    if run.strategy == "split":
        draft.default(device_map="auto")
        if run.max_memory and len(run.max_memory) not in (1, run.gpus):
            raise VramfitError(f"--max-memory has {len(run.max_memory)} sizes for {run.gpus} GPUs. Give one for each.")
    elif run.autocast != "none" and not trainer.bare_loop:  # Trainer does not hand a wrapped model to accelerate
        draft.notes.append(f"Under DataParallel, Trainer applies no {run.autocast} autocast, so none is counted.")
        run.autocast = "none"


def _of_both(draft: Draft) -> Iterator[str]:
    run = draft.run
    if run.engine == "trace":
        yield "a model that is traced"
    if run.context_parallel > 1:
        yield "--context-parallel"
    if run.images:
        yield "batches with --images"
    if draft.objective.generates:
        yield f"--task {run.task}"


def _not_split(draft: Draft) -> Iterator[str]:
    yield from _of_both(draft)
    run, spec = draft.run, draft.model.spec
    assert spec
    # Gemma 4's layers share tensors across cards, and a square mask among the buffers would shift the placement.
    is_unusual = spec.vocab_cutoffs or spec.block == "gemma4" or spec.causal_buffer in ("layers", "model")
    if is_unusual or spec.architecture != "decoder" or spec.positions == "shifted":
        yield f"{spec.model_type} models"
    if run.head == "classification":
        yield "--head classification"
    if run.dpo_reference == "model":
        yield "a second model as the reference (--dpo-reference model)"


def _not_replicated(draft: Draft) -> Iterator[str]:
    yield from _of_both(draft)
    run = draft.run
    if not draft.objective.supervised:
        yield f"--task {run.task}"
    if run.quant == "int8":
        yield "int8 weights, which Trainer keeps on one card"
    if run.loss not in ("full", "liger") or run.label_smoothing:
        yield "--label-smoothing" if run.label_smoothing else f"--loss {run.loss}"
    if run.eval_samples:
        yield "logits that are gathered for compute_metrics (--eval-samples)"
