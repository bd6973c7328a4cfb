"""The worst batch that packing allows. Both engines follow these facts."""

from vramfit.options.declared import FLASH
from vramfit.run.job import Job
from vramfit.run.kernels import sdpa_kernel


def separates_by_position(job: Job) -> bool:
    """The collator gives position ids that restart with each sample, and no padding mask."""
    return job.run.packing or job.run.padding_free


def rows_hold_several_samples(job: Job) -> bool:
    """Whether the worst packed row has several samples, which need a mask.

    One long sample needs none. That is worse if SDPA then picks the math kernel, which keeps its scores.
    """
    run, spec = job.run, job.model.spec
    if not run.packing:
        return False
    if run.padded or run.attention != "sdpa" or spec is None:
        return True
    grouped = spec.num_kv_heads < spec.num_query_heads and job.behaviours.attention_passes_grouped_heads
    dtype = run.dtype if run.autocast == "none" else run.autocast
    return sdpa_kernel(job, dtype, spec.head_size, masked=False, grouped=grouped, dropout=False) != "math"


def collated_mask_dtype(job: Job) -> str | None:
    """The type of the square mask that LLaMA-Factory's collator makes under neat_packing. Others make none."""
    run = job.run
    if not job.trainer.masks_packed_rows or not (run.packing and run.padded) or run.attention in FLASH:
        return None
    return run.dtype if run.autocast == "none" else run.autocast
