"""Says when the libraries installed here would change an answer that was given for the newest ones."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import assess, worst_trial
from vramfit.result import Estimate
from vramfit.run.behaviours import behaviours_of
from vramfit.run.job import Job
from vramfit.run.kernels import sdpa_kernel
from vramfit.run.resolve import resolve, with_model_defaults
from vramfit.run.versions import installed, parse_versions
from vramfit.units import format_bytes

_NOTICEABLE = 0.005  # of the peak


def _unpadded_attention_is_quadratic(job: Job) -> bool:
    spec, run = job.model.spec, job.run
    assert spec is not None
    dtype = run.dtype if run.autocast == "none" else run.autocast
    grouped = spec.num_kv_heads < spec.num_query_heads
    return sdpa_kernel(job, dtype, spec.head_size, masked=False, grouped=grouped, dropout=False) == "math"


def installed_notes(estimate: Estimate, given: Mapping[str, Any], subject: str = "the peak") -> list[str]:
    """`given` holds the parsed options that the estimate came from."""
    job = estimate.workings.job
    options = with_model_defaults(job.model, given)
    if "versions" in options or job.run.engine == "trace" or not installed():
        return []
    try:
        versions = parse_versions("installed")
    except ValueError as error:
        return [f"This answer is for the newest libraries. Of those installed here, {error}"]
    here, assumed = behaviours_of(versions), job.behaviours
    if here == assumed:
        return []
    differing = {
        each.metadata["library"] for each in fields(here) if getattr(here, each.name) != getattr(assumed, each.name)
    }
    named = ", ".join(f"{library} {version}" for library, version in installed().items() if library in differing)
    opening = f"With the libraries installed here ({named or versions})"
    try:
        other = resolve(job.model, options | {"versions": versions}, job.capacity)
        # Trying one padding halves the work. The padded batch stays the worse, unless the other's kernel changes that.
        stays_padded = estimate.run.padded and not _unpadded_attention_is_quadratic(other)
        trial = worst_trial(replace(other, run=replace(other.run, padded=True)) if stays_padded else other)
        if trial.peaks == estimate.peaks:
            return []
        changed = assess(other, trial)
    except VramfitError as error:
        return [f"{opening} this run is refused: {error}"]
    if changed.verdict == estimate.verdict and abs(changed.peak_bytes / estimate.peak_bytes - 1) < _NOTICEABLE:
        return []
    peak = format_bytes(changed.peak_bytes) + (f" ({changed.verdict})" if changed.verdict else "")
    return [f"{opening} {subject} is {peak}. Add --versions installed to plan for them."]
