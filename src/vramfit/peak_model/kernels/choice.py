"""Which kernels a job's options put in the place of the stock ones."""

from dataclasses import replace

from vramfit.peak_model.core.kernels import Kernels
from vramfit.releases import liger as support
from vramfit.run.job import Job


def _drops_mask(job: Job) -> bool:
    """Hand-written layers ignore padding in training. SDPA still needs a mask for a window, or for joined rows."""
    run, spec = job.run, job.model.spec
    is_causal = not (run.packing or run.padding_free or (spec and spec.sliding_window))
    return run.attention == "xformers" or (run.attention == "sdpa" and is_causal)


def kernels_of(job: Job) -> Kernels:
    spec = job.model.spec
    kernels = Kernels(fuses_scans=bool(job.run.scan_kernels), wide_residual=job.trainer.upcasts_residual(job))
    if job.run.lora_kernels:
        kernels = replace(kernels, lora=True)
    if job.trainer.replaces_layers(job):  # its norm and its rotation keep what Liger's do
        return replace(kernels, rms_norm=True, rotary=True, needs_no_mask=_drops_mask(job))
    if not (spec and job.run.liger and support.patches_layers(spec, job.run.versions)):
        return kernels
    has_kernel = job.behaviours.experts_are_fused and job.behaviours.liger_fuses_experts
    fuses_experts = support.replaces_experts(spec) and has_kernel and not job.run.quantize_experts
    return replace(
        kernels,
        rms_norm=True,
        gated_product=True,
        rotary=support.rotates(spec),
        experts=fuses_experts,
    )
