import pytest

from benchmarks.replay import drawn_trial, smallest_fitting_bytes, survives
from vramfit import estimate
from vramfit.units import GIB

RUN = {"model": "google/gemma_2b", "sequence_len": 1024, "batch_size": 2}


def within(capacity, **options):
    return estimate(**RUN | options, test_set_gpu_mem_capacity=capacity)


def test_the_verdict_goes_from_oom_through_tight_to_fits():
    peak = within(80 * GIB).peak_bytes
    verdicts = [within(int(peak * share), expandable_segments=True).verdict for share in (0.99, 1.03, 1.1)]
    assert verdicts == ["oom", "tight", "fits"]


def test_fragmentation_fails_a_run_whose_peak_is_under_the_capacity():
    capacity = int(within(80 * GIB).peak_bytes * 1.02)
    assert within(capacity, headroom=0).verdict == "oom"
    assert within(capacity, headroom=0, expandable_segments=True).verdict == "fits"


def test_a_small_card_sheds_the_cache_that_a_large_one_keeps():
    roomy = within(80 * GIB, padded=False)
    cramped = within(roomy.reserved_bytes - GIB // 8, headroom=0, padded=False)
    assert cramped.verdict == "fits"
    assert cramped.peak_bytes <= cramped.reserved_bytes < roomy.reserved_bytes


def test_the_failed_allocation_is_named():
    failed = within(8 * GIB)
    assert failed.failed_allocation_bytes == 2 * 1024 * 256_000 * 4
    assert failed.failed_in == "central_activation"
    assert within(GIB).failed_in == "quantization"


def test_paged_state_counts_against_the_card_only_on_windows():
    paged = {"optimizer": "paged_adamw_32bit", "lora_r": 256, "headroom": 0, "expandable_segments": True}
    roomy = within(80 * GIB, **paged)
    capacity = roomy.peak_bytes + roomy.paged_bytes // 2
    assert [within(capacity, platform=name, **paged).verdict for name in ("linux", "windows")] == ["fits", "oom"]


@pytest.mark.parametrize("seed", [3, 12])
def test_a_run_that_fits_survives_a_long_run_of_random_lengths(seed):
    trial = drawn_trial(seed)
    assert survives(trial, smallest_fitting_bytes(trial), seed=3)


def test_a_larger_card_never_gets_a_worse_verdict():
    run = {"model": "meta-llama/Llama-3.2-1B", "task": "dpo", "method": "full", "checkpointing": False, "gpu": "L4"}
    sizes = range(14 * 10**9, 22 * 10**9, 10**8)
    verdicts = [estimate(**run, gpus=4, strategy="zero2", test_set_gpu_mem_capacity=size).verdict for size in sizes]
    assert verdicts == sorted(verdicts, key=["oom", "tight", "fits"].index) and len(set(verdicts)) == 3


def test_a_loader_that_races_ahead_is_judged_by_the_whole_model():
    racing = {"model": "meta-llama/Llama-3.1-8B", "versions": "transformers=5.2", "sequence_len": 128}
    small, large = (estimate(**racing, test_set_gpu_mem_capacity=size * GIB) for size in (14, 17))
    assert (small.verdict, large.verdict) == ("tight", "fits") and "read weights faster" in small.uncertain[0]
    assert small.worst_case_bytes == large.worst_case_bytes == 2 * small.parameters
    assert estimate(**racing, test_set_gpu_mem_capacity=14 * GIB, async_load=False).verdict == "fits"
