"""What is not known of a run under ROCm, whose builds of torch differ. The architecture's record says which apply."""

from collections.abc import Iterator

from vramfit.doubt import Doubt, Extra, Worst
from vramfit.options.declared import FLASH
from vramfit.options.objectives import ON_THE_CARD
from vramfit.options.workload import RunSizes
from vramfit.releases.versions import NEWEST
from vramfit.run.job import Job

_THROUGH_SDPA = ("sdpa", "sdpa_flash", "sdpa_efficient", "xformers")  # a missing xformers falls back to SDPA


def _channels(sizes: RunSizes) -> Iterator[Extra]:
    capacity = sizes.job.capacity
    yield Extra("RCCL's further channels", capacity.most_communicator_bytes - capacity.communicator_bytes)


def rocm_doubts(job: Job) -> Iterator[Doubt]:
    run, card = job.run, job.capacity.architecture
    is_settled = {"by build": False, "recent": job.behaviours.aotriton_is_recent}.get(card.fused_attention, True)
    if not is_settled and run.attention in _THROUGH_SDPA:
        yield Doubt(
            "aotriton",
            f"Some builds of torch give {run.gpu} only the math attention kernel, which keeps every score. "
            "Set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1, which rules that out.",
            Worst("some builds of torch have no fused attention for this card", {"attention": "sdpa_math"}),
        )
    if run.expandable_segments and not card.expands_in_every_build:
        yield Doubt(
            "expandable_segments",
            "This needs expandable segments, which torch ignores, with a warning, unless it is a recent build for "
            "ROCm 7 or later.",
            Worst("some builds for ROCm ignore expandable segments", {"expandable_segments": False}),
        )
    if run.gpus > 1 and card.most_channel_mib:
        yield Doubt(
            "rccl",
            "RCCL's buffers were measured on an MI250X, and it opens more channels on this card. "
            "NCCL_MAX_NCHANNELS lowers their number.",
            Worst("RCCL's buffers are not measured on this card", tensors=_channels),
        )
    if card.runtime.is_reference:
        return
    if job.format and job.format.saved_only:
        yield Doubt("quant", f"Only CUDA's kernels for {run.quant} weights are followed. Name the unquantized model.")
    if run.generation in ON_THE_CARD:
        yield Doubt("generation", "What vLLM holds beside its weights and its cache is known only under CUDA.")


def rocm_notes(job: Job) -> Iterator[str]:
    card = job.capacity.architecture
    yield from job.capacity.notes
    if card.fused_attention == "recent" and job.run.versions == NEWEST and job.run.attention in _THROUGH_SDPA:
        yield (
            "Before torch 2.14 this card can get the math attention kernel, which needs far more memory. If your torch "
            "is older, set TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1."
        )
    if card.flash_trains_only_in_triton and job.run.attention in FLASH:
        yield f"On {card.generation}, FlashAttention trains only with FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE."
    if not card.runtime.is_reference:
        times = " Step times assume that it reaches the same share of its rates as NVIDIA's cards."
        yield "ROCm is followed from source, and checked only against five runs on an MI50." + (
            times if job.capacity.timed_card else ""
        )
