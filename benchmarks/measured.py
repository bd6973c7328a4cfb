"""vramfit's answer beside each measurement in measurements/."""

import csv
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import vramfit
from vramfit.options.declared import RUN_OPTIONS

os.environ["HF_HUB_OFFLINE"] = "1"
FOLDER = Path(__file__).parents[1] / "measurements"


@dataclass(frozen=True)
class Comparison:
    row: dict
    estimate: vramfit.Estimate
    predicted: int
    measured: int | None  # None where the run ran out of memory, or logged only what it reserved

    @property
    def error(self):
        return self.predicted / self.measured - 1


def rows_in(name):
    with open(FOLDER / name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _estimates(name):
    for row in rows_in(name):
        if row.get("note_inexpressible"):
            continue
        options = {key: value for key, value in row.items() if key in RUN_OPTIONS and value}
        if "gpu" not in options:  # so that no card of this machine is measured; kernels are then an A100's
            options.setdefault("test_set_gpu_mem_capacity", "1024GiB")
        yield row, vramfit.estimate(row["model"], **options)


@cache
def _runs_in(name):
    return [
        Comparison(
            row,
            estimate,
            estimate.peak_bytes if row["measured_includes_load"] == "true" else estimate.step_peak_bytes,
            int(row["measured_allocated_bytes"])
            if row["measured_outcome"] == "ok" and row["measured_allocated_bytes"]
            else None,
        )
        for row, estimate in _estimates(name)
    ]


def more_runs():
    return _runs_in("more-runs.csv")


def runs():
    return _runs_in("runs.csv") + more_runs()


def kernel_runs():
    return _runs_in("kernel-runs.csv")


def kernel_peaks(*, unsloth=False):
    """Unsloth's estimates are upper bounds, so they are scored apart."""
    return [each for each in kernel_runs() if each.measured and (each.row["trainer"] == "unsloth") == unsloth]


def gemma_peaks():
    return [
        Comparison(row | {"peak": name}, estimate, estimate.peaks[name], int(row[f"measured_{name}"]))
        for row, estimate in _estimates("gemma-peaks.csv")
        for name in ("central_activation", "central_autograd", "backward_bottom_mid")
    ]


def mean_and_worst(comparisons):
    errors = [abs(each.error) for each in comparisons]
    return sum(errors) / len(errors), max(errors)


def checks():
    """Each check's name, its comparisons, and its bars for the mean and the worst error."""
    finished = [each for each in _runs_in("runs.csv") if each.measured]
    single = [each for each in finished if each.estimate.run.gpus == 1]
    grade_a = [each for each in single if each.row["grade"] == "A"]
    recent = [each for each in grade_a if each.estimate.run.versions.release("transformers") >= (4, 57)]

    def under(engine):
        return [each for each in finished if each.row["strategy"].startswith(engine)]

    return [
        ("Named peaks of Gemma QLoRA", gemma_peaks(), 0.006, 0.015),
        ("One GPU, grade A", grade_a, 0.005, 0.02),
        ("One GPU, grade A, transformers 4.57 or later", recent, 0.005, 0.02),
        ("One GPU, grade B", [each for each in single if each.row["grade"] == "B"], 0.02, 0.06),
        ("FSDP1 on two GPUs", under("fsdp"), 0.03, 0.08),
        ("ZeRO on eight GPUs", under("zero"), 0.08, 0.08),
        ("FSDP2, ZeRO, DPO and packing (more-runs.csv)", [each for each in more_runs() if each.measured], 0.015, 0.05),
        ("Liger, LoRA kernels, tiled MLP and images (kernel-runs.csv)", kernel_peaks(), 0.02, 0.12),
    ]
