"""The estimates against peaks measured on real GPUs."""

from benchmarks import accuracy, measured


def test_errors_are_within_their_bars():
    for name, comparisons, mean_bar, worst_bar in measured.checks():
        mean, worst = measured.mean_and_worst(comparisons)
        assert mean <= mean_bar and worst <= worst_bar, name


def test_no_run_that_ran_out_of_memory_is_said_to_fit():
    verdicts = {each.estimate.verdict for each in measured.runs() if each.row["measured_outcome"] == "oom"}
    assert verdicts and "fits" not in verdicts


def test_few_finished_runs_are_said_to_run_out_of_memory():
    verdicts = [each.estimate.verdict for each in measured.runs() if each.measured and each.row["gpu"]]
    assert verdicts.count("oom") <= 0.02 * len(verdicts)


def test_a_breakdown_accounts_for_every_byte_of_its_peak():
    for each in measured.runs():
        assert sum(tensors.bytes for tensors in each.estimate.breakdown) == each.estimate.peak_bytes, each.row["id"]


def test_a_one_step_run_is_missed_by_its_optimizer_state():
    for each in measured.runs():
        if each.row["id"] in ("backprop-002", "backprop-003"):
            state = sum(tensors.bytes for tensors in each.estimate.breakdown if tensors.category == "optimizer")
            assert abs((each.predicted - state) / each.measured - 1) < 0.001


def test_the_accuracy_page_is_current():
    assert accuracy.PAGE.read_text(encoding="utf-8") == accuracy.current_page()
    assert accuracy.PLOT.read_text(encoding="utf-8") == accuracy.plot()
