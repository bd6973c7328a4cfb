"""The trace engine's entry points. torch is imported only when a trace has to run."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Lock

from vramfit.errors import VramfitError, either
from vramfit.memory.timeline import Timeline
from vramfit.options.declared import flag
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.run.job import Job
from vramfit.run.optimizations import OPTIMIZATIONS
from vramfit.trace import cache
from vramfit.trace.sweep import generalize, probes_for

MAX_TOKENS = 2**22  # in one batch: token ids and masks are real tensors
INSTALL_LINE = "pip install '.[trace]'"

_one_at_a_time = Lock()  # a trace patches torch for the whole process


def trace(job: Job, *, cuda: bool = True, short_start: bool = False) -> Timeline:
    """One fresh trace. `job.run.padded` must be settled. `cuda=False` predicts a run on the CPU.

    With `short_start` the first step is half as long, which leaves the allocator as batches of varying length do.
    """
    _refuse_untraceable(job)
    with _one_at_a_time, library_errors(job, "traced"):
        from vramfit.trace.tracer import record

        return record(job, cuda=cuda, short_start=short_start)


def timeline_of(job: Job) -> Timeline:
    """Exact at the job's point only."""
    # A short step would leave a short output for the full one to meet.
    return _cached(job, short_start=bool(job.run.padded) and not job.run.keep_last_output)


def sweep_timeline_of(job: Job) -> Timeline:
    """A timeline with symbolic shapes, from two traces. It is an estimate wherever the run's branches differ."""
    probes = [job.at(point) for point in probes_for(job)]
    return generalize(*((each.point, _cached(each, short_start=False)) for each in probes))


def _cached(job: Job, *, short_start: bool) -> Timeline:
    _refuse_untraceable(job)
    key = cache.key_of(job, short_start)
    timeline = cache.load(key)
    if timeline is None:
        with library_errors(job, "traced"):  # so that a missing library is reported before any progress
            if missing := next((name for name in ("torch", "transformers", "peft") if not find_spec(name)), None):
                raise ModuleNotFoundError(name=missing)
        with _progress(job):
            timeline = trace(job, short_start=short_start)
        cache.store(key, timeline)
    return timeline


def _refuse_untraceable(job: Job) -> None:
    run = job.run
    untraceable = {
        "--loss liger": run.loss == "liger",
        f"--strategy {run.strategy}": run.strategy != "single",
        "--liger": run.liger,
        **{f"{flag(name)} {str(value).lower()}": getattr(run, name) == value for name, value in OPTIMIZATIONS.items()},
        f"--loss {ADAPTIVE_LOSS}": run.loss == ADAPTIVE_LOSS,
        f"--optimizer {run.optimizer}": run.optimizer.startswith("adamw_torch") and "bit" in run.optimizer,
        f"--task {run.task}": not (
            job.objective.supervised or (job.objective.has_reference and job.objective.rows == 2)
        ),
        f"--quant {run.quant}": job.format and job.format.saved_only,
        "--quantize-experts": run.quantize_experts,
        "--scan-kernels": run.scan_kernels,
    }
    if asked := [option for option, is_asked in untraceable.items() if is_asked]:
        if job.model.spec:
            raise VramfitError(f"The tracer cannot run {either(asked)}. Use --engine model.")
        what = "sharding" if run.strategy != "single" else either(asked)
        raise VramfitError(
            f"{job.model.unmodelled} Only the tracer could estimate it, and that cannot run {what}. "
            "The nearest answer is for a model of the catalog with like sizes: see `vramfit models`."
        )
    rows = max(run.batch_size, run.eval_batch_size or 0) * job.objective.rows
    tokens = rows * max(job.point.length, run.target_len or 0)
    if tokens > MAX_TOKENS:
        raise VramfitError(
            f"A batch of {tokens:,} tokens is past the tracer's limit of {MAX_TOKENS:,}. "
            "Lower --batch-size or --sequence-len."
        )


@contextmanager
def library_errors(job: Job, verb: str) -> Iterator[None]:
    """Whatever the libraries raise becomes one message that names the cause."""
    try:
        yield
    except VramfitError:
        raise
    except Exception as error:
        missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        if missing in ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "trl", "datasets"):
            raise VramfitError(
                f"{job.model.unmodelled or ''} For {job.model.name} to be {verb}, {missing} must be installed. "
                f"In vramfit-planner's source folder, run: {INSTALL_LINE}".strip()
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if not {"vramfit", "torch"} & set(Path(each.filename).parts)]
        frame = (theirs or frames)[-1]
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise VramfitError(
            f"{job.model.name} cannot be {verb} with these options. {frame.name} in {Path(frame.filename).name} "
            f"raised {type(error).__name__}: {cause}. Check the config, or try another --attention, --method or "
            "release of transformers."
        ) from error


@contextmanager
def _progress(job: Job) -> Iterator[None]:
    run = job.run
    line = f"Tracing {run.batch_size} × {run.sequence_len:,} tokens"
    line += f"{f', rank {run.lora_r}' if run.lora_r else ''}{', padded' if run.padded else ''}…"
    live = sys.stderr.isatty()
    print(line, end="" if live else "\n", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if live:
            print("\r" + " " * len(line), end="\r", file=sys.stderr, flush=True)
