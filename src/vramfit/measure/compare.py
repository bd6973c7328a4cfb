"""Predicts a run, then makes it. torch is imported only once the options are known to be sound."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from vramfit.errors import VramfitError
from vramfit.estimator import assess, paddings
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.measure.result import EVALUATION, LOADING, STEPS, TRAINING, Measurement
from vramfit.memory.peaks import Pricer
from vramfit.memory.timeline import WINDOWS
from vramfit.models.model import Model
from vramfit.options.declared import CARD, RUN_OPTIONS, SHARDING
from vramfit.options.layering import with_model_defaults
from vramfit.releases.environment import importable
from vramfit.releases.versions import parse_versions
from vramfit.result import Verdict
from vramfit.run.caveats import caveats
from vramfit.run.job import Job
from vramfit.run.resolve import resolve
from vramfit.trace.engine import library_errors, trace
from vramfit.units import ITEM_BYTES, format_bytes

# The card, the libraries and the loss that they bring are this machine's, and are not for choosing.
OPTIONS = {
    name: option
    for name, option in RUN_OPTIONS.items()
    if name == "expandable_segments" or not (option.group in (CARD, SHARDING) or name in ("versions", "loss", "liger"))
}
_RUNNABLE = ("transformers", "trl", "manual")
_ON_CPU = "There is no CUDA device, so this checks the tracer against the libraries, and says nothing of a GPU."
_CPU_KERNELS = "bitsandbytes has other kernels on the CPU, whose temporaries are measured but not predicted."


@dataclass(frozen=True)
class _Prediction:
    job: Job  # with its padding settled
    device: Literal["cuda", "cpu"]
    peaks: dict[str, int]
    warnings: tuple[str, ...]
    verdict: Verdict | None = None
    reserved_bytes: int | None = None


def measure(model: Model, given: Mapping[str, Any], progress: Callable[[str], None] = lambda _: None) -> Measurement:
    options = {name: value for name, value in with_model_defaults(model, given).items() if name in OPTIONS}
    options |= {"versions": parse_versions(importable())} if importable() else {}
    job = resolve(model, options, Capacity("none", None))
    _refuse_unmeasurable(job)
    if job.run.expandable_segments:  # torch reads this as CUDA starts
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with library_errors(job, "measured"):
        import torch

    on_cuda = torch.cuda.is_available()
    predicted = _on_cuda(resolve(model, options, capacity_for(None, None))) if on_cuda else _on_cpu(job)
    progress(f"Running {STEPS} steps of {job.run.batch_size} × {job.run.sequence_len:,} tokens on {predicted.device}…")
    return _beside(predicted)


def _refuse_unmeasurable(job: Job) -> None:
    run = job.run
    refusals = {
        f"--trainer {run.trainer}. Use transformers, trl or manual": job.trainer.name not in _RUNNABLE,
        f"--task {run.task}. Use sft or dpo": run.task not in ("sft", "dpo"),
        "--task dpo outside TRL. Use --trainer trl": run.task == "dpo" and run.trainer != "trl",
        "--keep-logits in a trainer. Use --trainer manual": run.keep_logits and run.trainer != "manual",
        "--eval-samples in a plain loop. Use another --trainer": run.eval_samples and run.trainer == "manual",
    }
    for refusal, asked in refusals.items():
        if asked:
            raise VramfitError(f"vramfit measure cannot run {refusal}.")


def _on_cuda(job: Job) -> _Prediction:
    estimate = assess(job)
    _require_host_ram(job, estimate.parameters * ITEM_BYTES[job.run.dtype])
    facts = _by_phase(estimate.peaks), estimate.warnings, estimate.verdict, estimate.reserved_bytes
    return _Prediction(replace(job, run=estimate.run), "cuda", *facts)


def _on_cpu(job: Job) -> _Prediction:
    run = job.run
    needs_cuda = {
        f"--attention {run.attention}": run.attention not in ("sdpa", "sdpa_math", "eager"),
        "--autocast fp16": run.autocast == "fp16",
        f"--optimizer {run.optimizer}": run.optimizer.startswith("paged"),
    }
    for option, asked in needs_cuda.items():
        if asked:
            raise VramfitError(f"{option} needs a CUDA device, and torch sees none here. Drop it.")
    traces = [(each, trace(each, cuda=False)) for each in paddings(replace(job, run=replace(run, engine="trace")))]
    predictions = [(each, timeline, _by_phase(Pricer(timeline).peaks(job.point))) for each, timeline in traces]
    job, timeline, predicted = max(predictions, key=lambda prediction: prediction[2][TRAINING])
    _require_host_ram(job, max(*predicted.values(), timeline.parameters * ITEM_BYTES[run.dtype]))
    del predicted[LOADING]  # host and device are one here, so the weights' first copy would count too
    uses_bitsandbytes = run.method == "qlora" or run.optimizer.endswith("bit")
    warnings = (_ON_CPU, *[_CPU_KERNELS] * uses_bitsandbytes, *caveats(job), *timeline.warnings)
    return _Prediction(job, "cpu", predicted, warnings)


def _by_phase(peaks: Mapping[str, int]) -> dict[str, int]:
    phases: dict[str, int] = {}
    for window, size in peaks.items():
        phase = {WINDOWS[0]: LOADING, "evaluation": EVALUATION}.get(window, TRAINING)
        phases[phase] = max(phases.get(phase, 0), size)
    return phases


def _require_host_ram(job: Job, needed_bytes: int) -> None:
    """Running out of it would end the process without a word."""
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed_bytes > ram_bytes:
            raise VramfitError(
                f"Measuring {job.model.name} needs {format_bytes(needed_bytes)} of host RAM, and this machine has "
                f"{format_bytes(ram_bytes)}. Use a smaller run, or fewer layers, such as --set num_layers=2."
            )


def _beside(predicted: _Prediction) -> Measurement:
    job, device, failed_in = predicted.job, predicted.device, None
    with library_errors(job, "measured"), ExitStack() as stack:
        import torch

        from vramfit.measure.counters import CpuCounter, CudaCounter
        from vramfit.measure.steps import train
        from vramfit.trace.fake.patching import silence

        silence(stack)
        with CudaCounter() if device == "cuda" else CpuCounter() as counter:
            try:
                train(job, device, counter)
            except torch.cuda.OutOfMemoryError:
                failed_in = counter.phase or TRAINING
    return Measurement(
        model=job.model.name,
        run=job.run,
        device=device,
        outcome="oom" if failed_in else "ok",
        failed_in=failed_in,
        verdict=predicted.verdict,
        predicted_bytes=predicted.peaks,
        measured_bytes={phase: size for phase, size in counter.peaks.items() if phase in predicted.peaks},
        predicted_reserved_bytes=predicted.reserved_bytes,
        measured_reserved_bytes=counter.reserved_bytes,
        warnings=predicted.warnings,
    )
