"""Copies made while loading, and tensors whose size depends on the data or on a race."""

from dataclasses import replace

import pytest

from benchmarks.agreement import errors, levels, misses
from benchmarks.scenarios import scenario
from vramfit import estimate
from vramfit.peak_model.core.dims import blocks_of
from vramfit.peak_model.engine import simulate
from vramfit.peak_model.layers import experts
from vramfit.trace.engine import trace

RACING = "transformers=5.2,trl=0.28"
QLORA = {"method": "qlora", "quant": "nf4", "dtype": "bf16", "autocast": "bf16", "gpu": "A100-80GB", "dora": False}
SHORT = {"sequence_len": 128, "batch_size": 1, "layers": 2, "trainer": "transformers"}


def loading_bytes(model, **options):
    return estimate(model, gpu="H200", **options).peaks["quantization"]


def modelled(job):
    return levels(simulate(job)[1], job.point)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("meta-llama/Llama-3.1-8B", {"versions": RACING}),
        ("meta-llama/Llama-3.1-70B", {"versions": RACING, "async_load": False}),
        ("meta-llama/Llama-3.1-70B", {"versions": "transformers=5.4"}),
    ],
)
def test_a_run_with_room_or_without_the_race_still_fits(model, options):
    assert estimate(model, gpu="H100", **options).verdict == "fits"


def test_both_engines_count_the_race():
    job = scenario("llama", 0, **QLORA, **SHORT, versions=RACING)
    assert levels(trace(job), job.point)["quantization"] == pytest.approx(modelled(job)["quantization"], rel=1e-3)


def test_stacking_experts_holds_a_second_copy_of_one_stack():
    options = {"method": "lora", "lora_mlp": False, "dtype": "bf16", "lora_r": 1}
    stacked = estimate("mistralai/Mixtral-8x7B-Instruct-v0.1", gpu="H200", **options)
    gate_up, attention = 2 * 8 * 2 * 14336 * 4096, 2 * 2 * 4096 * (4096 + 1024)
    # The last layer's gate_up_proj is made after its down_proj, and before its attention arrives.
    assert stacked.peaks["quantization"] - 2 * stacked.parameters == pytest.approx(gate_up - attention, rel=0.01)


def test_mxfp4_is_unpacked_on_the_card():
    options = {"method": "lora", "lora_mlp": False, "dtype": "bf16"}
    old, new = (loading_bytes("openai/gpt-oss-20b", **options, versions=f"transformers={v}") for v in ("4.57", "5.27"))
    count = 32 * 2 * 2880 * 2880
    # Two int64 indices and one bf16 value for each pair, in place of the finished weight.
    assert old - new == pytest.approx(9 * count - 2 * count, rel=0.01)


def test_both_engines_count_mxfp4():
    job = scenario("gpt_oss", 0, **SHORT, method="lora", versions="installed")
    packed = replace(job, model=replace(job.model, spec=replace(job.model.spec, checkpoint_dtype="mxfp4")))
    assert not misses(errors(packed))
    assert modelled(packed)["quantization"] > modelled(job)["quantization"]


@pytest.mark.parametrize(("versions", "copied"), [("4.57", False), ("5.27", True)])
def test_a_conv1d_weight_is_transposed_on_the_card_from_transformers_5(versions, copied):
    timeline = simulate(scenario("gpt2", 0, **QLORA, versions=f"transformers={versions}"))[1]
    assert ("c_fc weight, transposed" in {kind.label for kind in timeline.kinds}) == copied


def test_the_bound_on_int8_outliers_is_every_column_of_every_saved_input():
    options = {"quant": "int8", "kbit_prep": "none", "checkpointing": False, "lora_embed": True, "lora_targets": None}
    jobs = [scenario("llama", 0, **QLORA | SHORT | options | {"layers": layers}) for layers in (2, 3)]
    spec = jobs[0].model.spec
    assert (
        modelled(jobs[1])["outliers"] - modelled(jobs[0])["outliers"] == 128 * (6 * spec.model_dim + spec.mlp_dim) * 2
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_bound_on_routing_covers_an_expert_that_gets_every_token(family, seed, monkeypatch):
    job = scenario(family, seed, layers=2, versions="transformers=4.57", batch_size=4, sequence_len=2048, quant=None)
    even, per_token = modelled(job), job.model.spec.experts_per_token

    def last_gets_all(choices, count):
        others = blocks_of((*choices[:-1], per_token - 1), count - 1)
        return [*[others] * (count - 1), blocks_of(choices[:-1], 1)]

    monkeypatch.setattr(experts, "shares_of", last_gets_all)
    uneven = modelled(job)
    assert 0 < max(uneven[name] - even[name] for name in even if name != "routing") <= even["routing"]


def test_grouped_experts_need_no_bound():
    assert modelled(scenario("mixtral", 0, **QLORA | {"gpu": "T4"}, versions="transformers=5.27"))["routing"] == 0


def test_each_layers_rotary_tables_grow_past_the_models_limit():
    def resident(length):
        return modelled(scenario("llama", 0, **QLORA, sequence_len=length, versions="transformers=4.40"))["resident"]

    assert resident(8192) - resident(4096) == 4 * 2 * 4096 * 128 * 2


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("Qwen/Qwen3-0.6B", {"quant": "int8"}, "outlier columns"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", {"versions": "transformers=4.57"}, "Uneven routing"),
    ],
)
def test_a_run_fits_only_with_room_for_its_bound(model, options, cause):
    def on(capacity):
        sizes = {"sequence_len": 8192, "padded": False, "headroom": 0, "expandable_segments": True}
        return estimate(model, gpu="H200", test_set_gpu_mem_capacity=capacity, **sizes, **options)

    roomy = on("130GiB")
    bound = roomy.worst_case_bytes - roomy.peak_bytes
    assert (roomy.verdict, roomy.uncertain) == ("fits", ())
    close = on(roomy.peak_bytes + bound - 1)
    assert close.verdict == "tight" and cause in close.uncertain[0]
