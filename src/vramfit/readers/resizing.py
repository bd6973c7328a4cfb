"""Whether the card has room for resize_token_embeddings, which runs once, before training."""

from vramfit.doubt import Doubt
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.job import Job
from vramfit.trainers.common.reading import Resizing
from vramfit.trial import usable_bytes
from vramfit.units import ITEM_BYTES, format_bytes


def resizing_doubts(job: Job, resizing: Resizing | None) -> tuple[Doubt, ...]:
    if not (resizing and (spec := job.model.spec) and job.capacity.free_bytes):
        return ()
    # The new table, and the two fp32 copies of the old one from which its new rows' covariance is taken.
    copies = spec.vocab_size * spec.model_dim * (ITEM_BYTES[job.run.dtype] + 2 * ITEM_BYTES["fp32"])
    if not 0 <= usable_bytes(job) - stored_bytes(job, job.run.dtype) < copies:
        return ()
    reason = f"{resizing.cause} resizing the embeddings takes {format_bytes(copies)} more. {resizing.remedy}"
    return (Doubt(resizing.about, reason),)
