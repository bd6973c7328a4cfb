import random
from functools import partial

import pytest

from benchmarks import distributed
from benchmarks.scenarios import scenario
from vramfit import estimate
from vramfit.gpus.figures import figure
from vramfit.memory.peaks import Pricer
from vramfit.memory.replay import UNLIMITED_BYTES, replay
from vramfit.memory.timeline import live_counts
from vramfit.peak_model.engine import simulate

LLAMA_PARAMETERS = 8_030_261_248


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {"method": "lora", "grad_accum": 2}),
        ("fsdp", {"grad_accum": 2, "checkpointing": False}),
        ("fsdp", {"fsdp_forward_prefetch": True}),
        ("fsdp", {"fsdp_forward_prefetch": True, "grad_accum": 2}),
        ("fsdp", {"fsdp_forward_prefetch": True, "fsdp_reshard": False}),
        ("fsdp2", {"tied": True}),
        ("fsdp2", {"autocast": "bf16", "reduce_dtype": "fp32", "fsdp_wrap": "model"}),
        ("fsdp2", {"autocast": "bf16", "grad_accum": 2}),
        ("fsdp2", {"grad_accum": 2, "sync_each_batch": True}),
        ("fsdp2", {"method": "lora", "checkpointing": False}),
    ],
)
def test_each_phase_is_within_2_percent_of_real_pytorch(strategy, options):
    errors = distributed.errors(distributed.job_for(strategy, **{"autocast": "none"} | options))
    assert max(map(abs, errors.values())) < 0.02, errors


@pytest.mark.parametrize("seed", range(60))
def test_folded_layers_give_the_peaks_of_all_layers_under_every_engine(seed):
    pick = random.Random(seed).choice
    strategy = pick(["single", "ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"])
    options = {"strategy": strategy, "gpus": 1 if strategy == "single" else 3, "task": pick(["sft", "sft", "dpo"])}
    options |= {"liger": pick([False, False, True]), "versions": pick([None, "transformers=4.48", "trl=1.0"])}
    options |= pick([{}, {"eval_batch_size": 1}, {"eval_batch_size": 4, "eval_samples": 50}])
    if strategy not in ("single", "ddp"):
        options["cpu_offload"] = pick(["none", "all" if strategy.startswith("fsdp") else "optimizer"])
    job = scenario(pick(["llama", "gemma3_text", "phi3"]), seed, layers=9, **options)
    folded, whole = (simulate(job, fold=fold)[1] for fold in (True, False))
    peaks = Pricer(folded).peaks(job.point)
    assert peaks == Pricer(whole).peaks(job.point)
    assert not any(live_counts(folded.step).values())
    assert replay(folded, job.point, UNLIMITED_BYTES, first_length=50).reserved_bytes >= max(peaks.values())


def full(strategy, **options):
    return estimate("meta-llama/Llama-3.1-8B", gpu="H100", method="full", gpus=8, strategy=strategy, **options)


def held(result, category):
    return sum(each.bytes for each in result.breakdown if each.category == category)


def test_each_zero_stage_needs_less_than_the_one_before():
    peaks = [full(strategy).peak_bytes for strategy in ("ddp", "zero1", "zero2", "zero3")]
    assert peaks == sorted(set(peaks), reverse=True)


def test_zero_shards_twelve_bytes_of_state_for_each_parameter():
    assert held(full("zero2"), "optimizer") == pytest.approx(12 * LLAMA_PARAMETERS / 8, rel=1e-4)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_accumulating_without_reduction_keeps_whole_gradients(strategy):
    assert held(full(strategy, grad_accum=4), "gradients") >= 2 * LLAMA_PARAMETERS
    assert held(full(strategy, grad_accum=4, sync_each_batch=True), "gradients") < 1.1 * LLAMA_PARAMETERS


@pytest.mark.parametrize(
    ("strategy", "what", "bytes_a_parameter"),
    [
        ("fsdp", "all", 16),
        ("fsdp2", "all", 16),
        ("zero2", "optimizer", 18),
        ("zero3", "optimizer", 18),
        ("zero3", "all", 20),
    ],
)
def test_offload_moves_the_state_to_host_ram(strategy, what, bytes_a_parameter):
    offloaded = full(strategy, cpu_offload=what)
    assert offloaded.host_bytes == pytest.approx(bytes_a_parameter * LLAMA_PARAMETERS / 8, rel=1e-3)
    assert held(offloaded, "optimizer") == 0
    assert offloaded.peak_bytes < full(strategy).peak_bytes


def test_nccl_takes_its_memory_from_the_capacity():
    options = {"model": "google/gemma_2b", "headroom": 0, "expandable_segments": True, "gpus": 2}
    roomy = estimate(**options, gpu="H100")
    assert roomy.driver_bytes == figure("nccl_bytes")
    capacities = [roomy.peak_bytes + figure("nccl_bytes") // 2, roomy.peak_bytes + 2 * figure("nccl_bytes")]
    assert [estimate(**options, gpu="H100", test_set_gpu_mem_capacity=each).verdict for each in capacities] == [
        "oom",
        "fits",
    ]


def test_from_torch_2_15_a_loop_of_ones_own_accumulates_in_the_shards_dtype():
    def peak(torch, **options):
        options |= {"trainer": "manual", "dtype": "fp32", "autocast": "bf16", "grad_accum": 4}
        return full("fsdp2", versions=f"latest torch={torch}", **options).peak_bytes

    assert peak("2.15") == peak("2.14", reduce_dtype="fp32") > peak("2.14") + LLAMA_PARAMETERS
    assert peak("2.15", reduce_dtype="bf16") == peak("2.14")


@pytest.mark.parametrize(
    ("window", "job_of"),
    [
        ("forward", partial(distributed.job_for, "fsdp2", autocast="none", tied=True)),
        ("backward_middle", partial(distributed.job_for, "fsdp2", autocast="bf16", reduce_dtype="fp32", grad_accum=2)),
        ("backward_middle", partial(scenario, "llama", 4)),
    ],
    ids=["the last all-gather buffer", "gradients that wait to be upcast", "the norms' spread gradient"],
)
def test_what_torch_2_16_frees_is_still_counted_under_2_15(window, job_of):
    jobs = (job_of(versions=f"latest torch={release}") for release in ("2.14", "2.15", "2.16"))
    before, unread, after = (Pricer(simulate(job)[1]).peaks(job.point)[window] for job in jobs)
    assert before == unread > after
