"""The settings that make an emitted file train well and keep its work. None of them bears on memory."""

import os
from itertools import count
from typing import Any

from vramfit.options.workload import Workload

_WARM_UP_SHARE = 0.03
_WARM_UP_STEPS = 10  # where the number of updates is not known
_SAVING_SHARE = 0.1  # of the run, which is the most that a crash can lose
_KEPT_CHECKPOINTS = 2


def schedule(
    job: Workload, epochs_key: str = "num_train_epochs", scheduler_key: str = "lr_scheduler_type"
) -> dict[str, Any]:
    run, warm_up = job.run, _WARM_UP_STEPS
    if job.data:
        rows = job.data.tokens(run.sequence_len) / run.sequence_len if run.packing else job.data.samples
        warm_up = max(1, round(_WARM_UP_SHARE * run.epochs * rows / (run.batch_size * run.grad_accum * run.replicas)))
    full, adapters = job.objective.learning_rates
    return {
        "learning_rate": full if run.method == "full" else adapters,
        scheduler_key: "cosine",
        "warmup_steps": warm_up,
        epochs_key: int(run.epochs) if run.epochs % 1 == 0 else run.epochs,
        "logging_steps": 10,
    }


def _numbered(number: int) -> str:
    return f"outputs-{number}" if number > 1 else "outputs"


def _output_folder(job: Workload) -> str:
    """A new one: a trainer overwrites the model there, deletes older checkpoints, and may resume from them unasked.

    A run that resumes takes the last one.
    """
    number = next(each for each in count(1) if not os.path.lexists(_numbered(each)))
    return _numbered(number - 1 if job.run.resume else number)


def saving(job: Workload) -> dict[str, Any]:
    """The best model can be loaded only if each evaluation, one an epoch, has its checkpoint."""
    when = (
        {"save_strategy": "epoch"}
        if job.run.load_best_model
        else {"save_strategy": "steps", "save_steps": _SAVING_SHARE}
    )
    return {"output_dir": _output_folder(job), **when, "save_total_limit": _KEPT_CHECKPOINTS}
