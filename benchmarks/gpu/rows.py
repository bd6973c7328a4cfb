"""The file of results, and the summary of it."""

import csv

from benchmarks.gpu.matrix import CASES
from benchmarks.measured import FOLDER
from vramfit.units import format_bytes

_NOTES = ("inexpressible", "case", "machine", "failed_in", "phases")
_PREDICTED = ("verdict", "bytes", "reserved_bytes", "step_seconds")


def columns():
    """Those of runs.csv, then every other option that a case sets."""
    with open(FOLDER / "runs.csv", newline="", encoding="utf-8") as file:
        usual = next(csv.reader(file))
    options = [name for case in CASES for name in case.options]
    notes = [*(f"note_{name}" for name in _NOTES), *(f"note_predicted_{name}" for name in _PREDICTED)]
    return list(dict.fromkeys([*usual, *options, "test_set_gpu_mem_capacity", "measured_step_seconds", *notes]))


def open_results(path):
    """The rows so far. A file that cannot take more is refused now, and not after the first case."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+", newline="", encoding="utf-8") as file:
        if not file.tell():
            csv.writer(file, lineterminator="\n").writerow(columns())
        file.seek(0)
        reader = csv.DictReader(file)
        if reader.fieldnames != columns():
            raise ValueError("it has other columns")
        return list(reader)


def append(path, row):
    with open(path, "a", newline="", encoding="utf-8") as file:
        csv.DictWriter(file, columns(), lineterminator="\n").writerow(row)


def is_false_fit(row):
    return (row["note_predicted_verdict"], row["measured_outcome"]) == ("fits", "oom")


def _beside(name, predicted, measured, written):
    if not measured:
        return []
    error = f" (predicted {float(predicted) / float(measured) - 1:+.1%})" if predicted else ""
    return [f"{name} {written(float(measured))}{error}"]


def described(row):
    size = f"{row['model'].rpartition('/')[2]}, {row['batch_size']} x {row['sequence_len']}"
    if cap := row.get("test_set_gpu_mem_capacity"):
        size += f", capped at {format_bytes(int(cap))}"
    ending = "finished" if row["measured_outcome"] == "ok" else f"ran out of memory in {row['note_failed_in']}"
    if verdict := row["note_predicted_verdict"]:
        ending += f", and the verdict was {verdict}"
    figures = [
        *_beside("peak", row["note_predicted_bytes"], row["measured_allocated_bytes"], _bytes),
        *_beside("reserved", row["note_predicted_reserved_bytes"], row["measured_reserved_bytes"], _bytes),
        *_beside("update", row["note_predicted_step_seconds"], row["measured_step_seconds"], "{:.2f} s".format),
    ]
    return "; ".join([f"{'FALSE FIT: ' if is_false_fit(row) else ''}{size}: {ending}", *figures])


def _bytes(size):
    return format_bytes(int(size))


def totals(rows):
    """Compiled runs are left out of the error, since their prediction is the eager one."""
    scored = [row for row in rows if row["measured_allocated_bytes"] and not row["note_inexpressible"]]
    errors = [int(row["note_predicted_bytes"]) / int(row["measured_allocated_bytes"]) - 1 for row in scored]
    if errors:
        mean = sum(map(abs, errors)) / len(errors)
        yield f"Peaks of {len(errors)} uncompiled runs: mean error {mean:.1%}, worst {max(errors, key=abs):+.1%}."
    if judged := [row for row in rows if row["note_predicted_verdict"]]:
        too_careful = sum((row["note_predicted_verdict"], row["measured_outcome"]) == ("oom", "ok") for row in judged)
        yield (
            f"Of {len(judged)} verdicts, {sum(map(is_false_fit, judged))} said fits of a run that ran out of memory, "
            f"and {too_careful} said oom of one that finished."
        )
