"""Predicted step times beside measured ones, and the efficiencies that fit them best.

    python -m benchmarks.step_times

The efficiencies are calibrated on these runs, so the honest error is the one with each source left out in turn.
"""

import csv
from bisect import bisect
from functools import cache
from math import log
from typing import NamedTuple

from benchmarks.measured import FOLDER
from vramfit.estimator import prepare, worst_trial
from vramfit.gpus.figures import figure
from vramfit.models.lookup import load_model
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.timing import Demand, demand_of, work_of

KERNEL_RUNS = "kernel-runs.csv"
_SHARES = sorted({float(f"{0.96**step:.2g}") for step in range(180)})  # no kernel beats its data sheet
# Where the runs say little, an efficiency stays near what such kernels usually reach.
_USUAL = {"matmul": 0.8, "fast matmul": 0.65, "attention": 0.5, "memory": 0.8, "link": 0.6, "scatter": 0.1}
_WEIGHT_OF_USUAL = {"scatter": 0.001}


class Timed(NamedTuple):
    row: dict
    demand: Demand

    def error(self, reached):
        return self.demand.seconds(reached) / float(self.row["measured_step_seconds"]) - 1


@cache
def timed_runs():
    found = []
    for name in ("step-times.csv", KERNEL_RUNS):
        with open(FOLDER / name, newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["measured_step_seconds"]]
        for row in (each for each in rows if not each.get("note_inexpressible")):
            options = parse_options({key: value for key, value in row.items() if key in RUN_OPTIONS and value})
            job = prepare(load_model(row["model"]), options)
            work = work_of(job, worst_trial(job).timeline, job.point)
            found.append(Timed(row | {"file": name}, demand_of(job, job.capacity.known_card, work)))
    return found


def graded():
    return [each for each in timed_runs() if each.row["grade"] in "AB"]


def _best_share(loss):
    """By bisection: the loss falls to one minimum and rises again."""
    return _SHARES[bisect(range(len(_SHARES) - 1), False, key=lambda at: loss(_SHARES[at]) <= loss(_SHARES[at + 1]))]


def calibrated(runs):
    """One efficiency at a time, by least squares of the log of the ratio. Grade C only compares cards."""
    others = [each for each in timed_runs() if each.row["grade"] == "C"]

    def loss(reached):
        ratios = [log(1 + each.error(reached)) for each in others]
        spread = sum((each - sum(ratios) / len(ratios)) ** 2 for each in ratios)
        unusual = sum(_WEIGHT_OF_USUAL.get(name, 0.2) * log(reached[name] / _USUAL[name]) ** 2 for name in _USUAL)
        return sum(log(1 + each.error(reached)) ** 2 for each in runs) + spread + unusual

    reached = dict(_USUAL)
    for name in [*reached] * 5:
        reached[name] = _best_share(lambda share: loss({**reached, name: share}))  # noqa: B023
    return reached


@cache
def left_out_errors():
    """By source: the errors of its runs under efficiencies calibrated on all the others."""
    found = {}
    for source in dict.fromkeys(each.row["source"] for each in graded()):
        reached = calibrated([each for each in graded() if each.row["source"] != source])
        found[source] = [each.error(reached) for each in graded() if each.row["source"] == source]
    return found


def _line(name, errors):
    return f"| {name} | {len(errors)} | {sum(map(abs, errors)) / len(errors):.0%} | {max(errors, key=abs):+.0%} |"


def table():
    by_source, shipped = left_out_errors(), figure("efficiencies")
    kernels = dict.fromkeys(each.row["source"] for each in graded() if each.row["file"] == KERNEL_RUNS)
    return "\n".join(
        [
            "| Runs | Count | Mean error | Worst |\n|---|---:|---:|---:|",
            *(_line(f"{source}, left out", errors) for source, errors in by_source.items()),
            _line("Grades A and B, each source left out", [error for each in by_source.values() for error in each]),
            _line(f"Those of {KERNEL_RUNS}", [error for source in kernels for error in by_source[source]]),
            _line("Grades A and B, with the shipped efficiencies", [each.error(shipped) for each in graded()]),
            _line(
                "Grade C, whose loop has an unusual loss",
                [each.error(shipped) for each in timed_runs() if each.row["grade"] == "C"],
            ),
        ]
    )


if __name__ == "__main__":
    print(table(), f"\n\nCalibrated on all of A and B: {calibrated(graded())}")
