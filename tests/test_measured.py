"""The estimates against peaks measured on real GPUs."""

import pytest

from benchmarks import accuracy, measured, unsloth
from vramfit.units import MIB


def test_errors_are_within_their_bars():
    for name, comparisons, mean_bar, worst_bar in measured.checks():
        mean, worst = measured.mean_and_worst(comparisons)
        assert mean <= mean_bar and worst <= worst_bar, name


def test_no_run_that_ran_out_of_memory_is_said_to_fit():
    runs = measured.runs() + measured.kernel_runs()
    verdicts = {each.estimate.verdict for each in runs if each.row["measured_outcome"] == "oom"}
    assert verdicts and "fits" not in verdicts


@pytest.mark.xfail(strict=True, reason=accuracy.CAUSES["mgbench-005"])
def test_every_further_run_is_within_4_percent():
    assert measured.mean_and_worst([each for each in measured.more_runs() if each.measured])[1] <= 0.04


def test_finished_runs_are_not_said_to_run_out_of_memory():
    verdicts = [each.estimate.verdict for each in measured.runs() if each.measured and each.row["gpu"]]
    assert verdicts.count("oom") == 0 and verdicts.count("tight") <= 3


def test_no_finished_run_with_kernels_is_said_to_run_out_of_memory():
    verdicts = {each.estimate.verdict for each in measured.kernel_runs() if each.row["measured_outcome"] == "ok"}
    assert verdicts and "oom" not in verdicts


def test_the_runs_under_liger_0_7_are_met_to_a_few_mib():
    found = [each for each in measured.kernel_peaks() if each.estimate.run.versions.liger == "0.7"]
    assert len(found) == 11 and max(abs(each.predicted - each.measured) for each in found) < 8 * MIB


@pytest.mark.xfail(strict=True, reason=accuracy.CAUSES["cpt-002"])
def test_unsloths_measured_peak_is_within_12_percent():
    assert measured.mean_and_worst(measured.kernel_peaks(unsloth=True))[1] <= 0.12


def test_unsloths_runs_on_a_dgx_spark_are_within_10_percent():
    errors = [error for name, error in unsloth.known_lengths().items() if name.startswith("spark")]
    assert len(errors) == 7 and max(map(abs, errors)) <= 0.1


def test_a_breakdown_accounts_for_every_byte_of_its_peak():
    for each in measured.runs() + measured.kernel_runs():
        assert sum(tensors.bytes for tensors in each.estimate.breakdown) == each.estimate.peak_bytes, each.row["id"]


def test_a_one_step_run_is_missed_by_its_optimizer_state():
    for each in measured.runs():
        if each.row["id"] in ("backprop-002", "backprop-003"):
            state = sum(tensors.bytes for tensors in each.estimate.breakdown if tensors.category == "optimizer")
            assert abs((each.predicted - state) / each.measured - 1) < 0.001


def test_the_accuracy_page_is_current():
    assert accuracy.PAGE.read_text(encoding="utf-8") == accuracy.current_page()
    assert accuracy.PLOT.read_text(encoding="utf-8") == accuracy.plot()
