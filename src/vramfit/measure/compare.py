"""Predicts a run, then makes it. torch is imported only once the options are known to be sound."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from vramfit.errors import VramfitError
from vramfit.estimator import assess, paddings, timeline_of
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.measure.result import EVALUATION, LOADING, STEPS, TRAINING, Measurement
from vramfit.memory.peaks import Pricer
from vramfit.memory.timeline import WINDOWS
from vramfit.models.model import Model
from vramfit.options.declared import CARD, RUN_OPTIONS, SHARDING, flag
from vramfit.options.layering import with_model_defaults
from vramfit.releases.environment import importable
from vramfit.releases.versions import parse_versions
from vramfit.result import Verdict
from vramfit.run.caveats import caveats
from vramfit.run.job import Job
from vramfit.run.optimizations import OPTIMIZATIONS
from vramfit.run.resolve import resolve
from vramfit.trace.engine import library_errors, trace
from vramfit.units import ITEM_BYTES, format_bytes

# The card, the libraries and the loss that they bring are this machine's. Only its allocator can be set.
_OF_THE_ALLOCATOR = ("expandable_segments", "test_set_gpu_mem_capacity")
OPTIONS = {
    name: option
    for name, option in RUN_OPTIONS.items()
    if name in _OF_THE_ALLOCATOR or not (option.group in (CARD, SHARDING) or name in ("versions", "loss", "liger"))
}
COMPILE_MODES = ("default", "reduce-overhead")
_RUNNABLE = ("transformers", "trl", "manual")
# The steps would leave these out, and the row would still name them.
_NOT_RUN = ("neftune", "label_smoothing", "resume", "load_best_model", "reward_model", "quantize_experts")
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ON_CPU = "There is no CUDA device, so this checks the tracer against the libraries, and says nothing of a GPU."
_CPU_KERNELS = "bitsandbytes has other kernels on the CPU, whose temporaries are measured but not predicted."
_UNTRACED = "There is no CUDA device, and the tracer cannot run GRPO. The prediction is for a GPU's kernels."
_UNCOMPILED = "The run is compiled, and the prediction is for one that is not."


@dataclass(frozen=True)
class _Prediction:
    job: Job  # with its padding settled
    device: Literal["cuda", "cpu"]
    peaks: dict[str, int]
    warnings: tuple[str, ...]
    verdict: Verdict | None = None
    reserved_bytes: int | None = None
    step_seconds: float | None = None


def job_here(model: Model, given: Mapping[str, Any], card: Capacity) -> Job:
    """The run under this interpreter's libraries, on this card or on as much of it as `given` allows."""
    options = {name: value for name, value in with_model_defaults(model, given).items() if name in OPTIONS}
    options |= {"versions": parse_versions(importable())} if importable() else {}
    if (cap_bytes := options.get("test_set_gpu_mem_capacity")) and card.free_bytes is not None:
        if cap_bytes > card.free_bytes:
            raise VramfitError(
                f"--vram {format_bytes(cap_bytes)} is more than the {format_bytes(card.free_bytes)} that the card "
                "has free. Lower it, or drop it."
            )
        card = replace(card, origin="simulated", free_bytes=cap_bytes, held_by_others_bytes=0)
    return resolve(model, options, card)


def measure(
    model: Model,
    given: Mapping[str, Any],
    progress: Callable[[str], None] = lambda _: None,
    compile_mode: str | None = None,
) -> Measurement:
    job = job_here(model, given, Capacity("none", None))
    _refuse_unmeasurable(job, compile_mode)
    # torch reads these as CUDA starts. Settings that the shell left there are in neither the prediction nor the row.
    for name in _ALLOCATOR_VARIABLES:
        os.environ.pop(name, None)
    if job.run.expandable_segments:
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    with library_errors(job, "measured"):
        import torch

    on_cuda = torch.cuda.is_available()
    predicted = _on_cuda(job_here(model, given, capacity_for(None, None))) if on_cuda else _on_cpu(job)
    progress(f"Running {STEPS} steps of {job.run.batch_size} × {job.run.sequence_len:,} tokens on {predicted.device}…")
    return _beside(predicted, compile_mode)


def _refuse_unmeasurable(job: Job, compile_mode: str | None) -> None:
    run, samples = job.run, job.objective.generates
    refusals = {
        f"--trainer {run.trainer}. Use transformers, trl or manual": job.trainer.name not in _RUNNABLE,
        f"--task {run.task}. Use sft, dpo or grpo": run.task not in ("sft", "dpo", "grpo"),
        f"--task {run.task} outside TRL. Use --trainer trl": run.task != "sft" and run.trainer != "trl",
        "--keep-logits in a trainer. Use --trainer manual": run.keep_logits and run.trainer != "manual",
        "--eval-samples in a plain loop. Use another --trainer": run.eval_samples and run.trainer == "manual",
        "--compile in a plain loop. Use another --trainer": compile_mode and run.trainer == "manual",
        f"--quant {run.quant}, which needs a saved checkpoint": job.format and job.format.saved_only,
        f"--generation {run.generation}. Use transformers": samples and run.generation != "transformers",
        "--kl with --method full, whose reference TRL loads from disk": run.kl and run.method == "full",
        "--images or --eval-samples in GRPO": samples and (run.images or run.eval_samples),
        **{f"{flag(name)}. Drop it": getattr(run, name) for name in _NOT_RUN},
        **{f"{flag(name)} {str(on).lower()}. Drop it": getattr(run, name) == on for name, on in OPTIMIZATIONS.items()},
    }
    for refusal, asked in refusals.items():
        if asked:
            raise VramfitError(f"vramfit measure cannot run {refusal}.")


def _on_cuda(job: Job) -> _Prediction:
    estimate = assess(job)
    _require_host_ram(job, estimate.parameters * ITEM_BYTES[job.run.dtype])
    facts = _by_phase(estimate.peaks), estimate.warnings, estimate.verdict, estimate.reserved_bytes
    return _Prediction(replace(job, run=estimate.run), "cuda", *facts, estimate.step_seconds)


def _on_cpu(job: Job) -> _Prediction:
    run = job.run
    needs_cuda = {
        f"--attention {run.attention}": run.attention not in ("sdpa", "sdpa_math", "eager"),
        "--autocast fp16": run.autocast == "fp16",
        f"--optimizer {run.optimizer}": run.optimizer.startswith("paged"),
        "--vram": run.test_set_gpu_mem_capacity,
    }
    for option, asked in needs_cuda.items():
        if asked:
            raise VramfitError(f"{option} needs a CUDA device, and torch sees none here. Drop it.")
    if job.objective.generates:
        traces = [(each, timeline_of(each)) for each in paddings(job)]
    else:
        traces = [(each, trace(each, cuda=False)) for each in paddings(replace(job, run=replace(run, engine="trace")))]
    predictions = [(each, timeline, _by_phase(Pricer(timeline).peaks(job.point))) for each, timeline in traces]
    job, timeline, predicted = max(predictions, key=lambda prediction: prediction[2][TRAINING])
    _require_host_ram(job, max(*predicted.values(), timeline.parameters * ITEM_BYTES[run.dtype]))
    del predicted[LOADING]  # host and device are one here, so the weights' first copy would count too
    uses_bitsandbytes = run.method == "qlora" or run.optimizer.endswith("bit")
    scope = _UNTRACED if job.objective.generates else _ON_CPU
    warnings = (scope, *[_CPU_KERNELS] * uses_bitsandbytes, *caveats(job), *timeline.warnings)
    return _Prediction(job, "cpu", predicted, warnings)


def _by_phase(peaks: Mapping[str, int]) -> dict[str, int]:
    phases: dict[str, int] = {}
    for window, size in peaks.items():
        phase = {WINDOWS[0]: LOADING, "evaluation": EVALUATION}.get(window, TRAINING)
        phases[phase] = max(phases.get(phase, 0), size)
    return phases


def host_ram_bytes() -> int | None:
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _require_host_ram(job: Job, needed_bytes: int) -> None:
    """Running out of it would end the process without a word."""
    ram_bytes = host_ram_bytes()
    if ram_bytes and needed_bytes > ram_bytes:
        raise VramfitError(
            f"Measuring {job.model.name} needs {format_bytes(needed_bytes)} of host RAM, and this machine has "
            f"{format_bytes(ram_bytes)}. Use a smaller run, or fewer layers, such as --set num_layers=2."
        )


def _beside(predicted: _Prediction, compile_mode: str | None) -> Measurement:
    job, device, failed_in = predicted.job, predicted.device, None
    with library_errors(job, "measured"), ExitStack() as stack:
        from vramfit.measure.counters import CpuCounter, CudaCounter, is_out_of_memory
        from vramfit.measure.steps import micro_steps, train
        from vramfit.trace.fake.patching import silence

        silence(stack)
        with CudaCounter(job.run.test_set_gpu_mem_capacity) if device == "cuda" else CpuCounter() as counter:
            try:
                train(job, device, counter, compile_mode)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                failed_in = counter.phase or TRAINING
    is_timed = not failed_in and micro_steps(job) == job.run.grad_accum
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
        predicted_step_seconds=predicted.step_seconds,
        measured_step_seconds=counter.seconds[TRAINING] if is_timed else None,
        compile_mode=compile_mode,
        warnings=(*predicted.warnings, *([_UNCOMPILED] if compile_mode else [])),
    )
