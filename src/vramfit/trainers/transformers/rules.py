"""What transformers' Trainer does to a run. The defaults in record.py describe most of it."""

from vramfit.errors import VramfitError
from vramfit.options.draft import Draft
from vramfit.trainers.record import Trainer


def require_offloading(draft: Draft) -> None:
    if draft.run.checkpointing == "offloaded" and not draft.behaviours.checkpointing_has_new_name:
        raise VramfitError(
            f"transformers {draft.run.versions.transformers} has no --checkpointing offloaded. "
            "Upgrade it, or use TRL's --activation-offload."
        )


def _refuse_what_it_lacks(draft: Draft) -> None:
    require_offloading(draft)
    if draft.run.loss in ("fused", "chunked"):
        raise VramfitError(
            f"Trainer has no --loss {draft.run.loss}. Use --trainer trl or --loss liger, "
            "or --trainer manual if you bring your own."
        )


TRAINER = Trainer(
    name="transformers",
    title="Trainer",
    objectives=("sft",),
    one_process=lambda behaviours: ("split", "dp"),
    script="python",
    own_options=("context_parallel",),
    optimizations=("checkpointing",),
    finish=_refuse_what_it_lacks,
)
