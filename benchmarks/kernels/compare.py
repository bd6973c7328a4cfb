"""The cases, and what the peak model predicts of each."""

from dataclasses import replace
from unittest import mock

from benchmarks.distributed import job_for, predicted
from vramfit.run.job import Job

SLICES = 4
_USUAL = {"method": "lora", "checkpointing": False, "sequence_len": 256}
CASES = {
    name: _USUAL | options
    for name, options in {
        "LoRA kernels": {"lora_kernels": True},
        "LoRA kernels, checkpointing": {"lora_kernels": True, "checkpointing": "nonreentrant"},
        "tiled MLP": {"tiled_mlp": True},
        "tiled MLP, full": {"tiled_mlp": True, "method": "full"},
        "Cut Cross Entropy": {"loss": "cce"},
        "Cut Cross Entropy, full": {"loss": "cce", "method": "full", "checkpointing": "nonreentrant"},
        "8-bit AdamW": {"optimizer": "adamw_torch_8bit", "method": "full"},
        "4-bit AdamW": {"optimizer": "adamw_torch_4bit", "method": "full"},
    }.items()
}


def job_of(case):
    return job_for("single", gpus=1, dtype="bf16", autocast="none", layers=3, versions="latest", **CASES[case])


def errors(case, measured):
    """A slice of the MLP is made short enough for the CPU."""
    job = job_of(case)
    trainer = replace(job.trainer, mlp_tile_tokens=lambda _: job.run.sequence_len // SLICES)
    with mock.patch.object(Job, "trainer", trainer):
        ours = predicted(job)
    return {phase: ours[phase] / size - 1 for phase, size in measured.items()}
