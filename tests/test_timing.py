import json

import pytest

import vramfit
from benchmarks import step_times
from vramfit.estimator import prepare, worst_trial
from vramfit.gpus.figures import figure
from vramfit.models.lookup import load_model
from vramfit.timing import work_of

M = "meta-llama/Llama-3.1-8B"


def test_measured_steps_are_predicted():
    errors = [abs(each.error(figure("efficiencies"))) for each in step_times.graded()]
    assert len(errors) == 69 and sum(errors) / len(errors) < 0.1 and max(errors) < 0.35


def test_the_shipped_efficiencies_are_the_calibrated_ones():
    assert step_times.calibrated(step_times.graded()) == figure("efficiencies")


def test_a_source_that_is_left_out_is_predicted():
    errors = [abs(error) for each in step_times.left_out_errors().values() for error in each]
    assert sum(errors) / len(errors) < 0.2


def test_ligers_loss_reads_the_head_twice_for_each_chunk():
    """Both lengths make 128 chunks, so that part of the traffic does not grow with the tokens."""

    def moved(length):
        job = prepare(
            load_model("Qwen/Qwen3-0.6B"),
            {"gpu": "A10", "method": "lora", "adapter_dtype": "bf16", "loss": "liger", "sequence_len": length},
        )
        return work_of(job, worst_trial(job).timeline, job.point)["memory"]

    assert 2 * moved(4096) - moved(8192) == pytest.approx(128 * 2 * (151936 * 1024 * 2), rel=0.1)


@pytest.mark.xfail(strict=True, reason="Only one source trains gpt-oss, whose biases' gradients are slow to add up.")
def test_no_source_is_off_by_half_when_it_is_left_out():
    assert max(abs(error) for each in step_times.left_out_errors().values() for error in each) <= 0.5


@pytest.mark.parametrize(("options", "passes"), [({"checkpointing": False}, 3), ({"checkpointing": "reentrant"}, 4)])
def test_the_flops_are_two_for_each_weight_token_and_pass(options, passes):
    job = prepare(load_model(M), {"gpu": "H100", "method": "full", "grad_accum": 3, **options})
    layers, head = 8_030_261_248 - 2 * 128256 * 4096, 128256 * 4096
    expected = 3 * 1024 * 2 * (passes * layers + 3 * head)
    assert work_of(job, worst_trial(job).timeline, job.point)["matmul"] == pytest.approx(expected, rel=0.001)


def test_a_time_needs_a_known_card_and_a_whole_run_needs_data(tmp_path):
    assert vramfit.estimate(M, vram="80GiB").step_seconds is None
    slow, fast = (vramfit.estimate(M, gpu=card, price=2) for card in ("A100-80GB", "H100"))
    assert 1.5 < slow.step_seconds / fast.step_seconds < 3 and fast.run_seconds is fast.cost is None
    assert fast.tokens_per_second == pytest.approx(1024 / fast.step_seconds)
    (path := tmp_path / "rows.json").write_text(json.dumps([{"input_ids": [1] * 1024}] * 10))
    whole = vramfit.estimate(M, gpu="H100", dataset=str(path), epochs=3)
    assert whole.run_seconds == pytest.approx(30 * fast.step_seconds)
