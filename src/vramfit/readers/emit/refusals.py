"""Runs that no emitted file could be: it would load another model, or have nothing to train on."""

from vramfit.errors import VramfitError
from vramfit.options.declared import flag
from vramfit.options.quantization import saved_quantization
from vramfit.run.job import Job
from vramfit.trainers.common.data_file import data_files

_PAIRS = ("chosen", "rejected")
# The sets of columns that each objective trains on.
_COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "sft": [
        ("messages",),
        ("conversations",),
        ("text",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("input_ids",),
    ],
    **{task: [_PAIRS] for task in ("dpo", "orpo", "reward")},
    "kto": [("prompt", "completion", "label"), _PAIRS],
    "grpo": [("prompt",)],
}


def refuse_other_weights(job: Job) -> None:
    if not (job.format and job.format.saved_only):
        return
    saved, name = saved_quantization(job.model), job.format.name
    if saved.get("quant") != name:
        raise VramfitError(
            f"{job.model.name} is not saved in {name}, and no trainer quantizes to {name} as it loads. "
            f"Name a checkpoint that is saved in {name}, or use --quant nf4."
        )
    for option in ("quant_bits", "quant_group"):
        if saved.get(option, getattr(job.run, option)) != getattr(job.run, option):
            raise VramfitError(f"{job.model.name} is saved with {flag(option)} {saved[option]}. Drop that option.")


def refuse_other_rows(job: Job) -> None:
    run, wanted = job.run, _COLUMNS[job.run.task]
    if run.eval_dataset and not run.dataset:
        raise VramfitError("--emit with --eval-dataset needs the training data too. Add --dataset.")
    if run.full_eval_rows:
        raise VramfitError("No emitted file pads only evaluation's rows. Name those rows with --eval-dataset.")
    for file in (*data_files(job), *data_files(job, evaluation=True)):
        if not any(file.has(*columns) for columns in wanted):
            raise file.unfit(f"--task {run.task}", "; or ".join(" and ".join(columns) for columns in wanted))
