"""Unsloth's checkpoints, releases and kernels. The expected figures are its notebooks' logs, or arithmetic."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import vramfit
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.gpus.figures import figure
from vramfit.memory.peaks import Pricer
from vramfit.memory.timeline import live_counts
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.peak_model.engine import simulate
from vramfit.run.checkpoint import saved_by_quantizing, unknown_skipped_bytes
from vramfit.run.vllm import vllm_graph_bytes, vllm_weight_bytes
from vramfit.trainers.unsloth.checkpoints import dynamic_checkpoints
from vramfit.units import GIB

SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
SMALL, OSS, MIXTURE = "Qwen/Qwen3-0.6B", "unsloth/gpt-oss-20b", "Qwen/Qwen3-30B-A3B"


def estimate(model, **options):
    return vramfit.estimate(model, **{"trainer": "unsloth", "gpu": "A100-80GB"} | options)


def job(model, **options):
    return prepare(load_model(model), parse_options({"trainer": "unsloth", "gpu": "A100-80GB"} | options))


def labels(found):
    return {each.label for each in found.breakdown}


@pytest.mark.parametrize(
    ("model", "logged"),
    [
        ("unsloth/Phi-4", 65_536_000),
        ("microsoft/phi-4", 65_536_000),
        ("unsloth/Phi-3.5-mini-instruct-bnb-4bit", 29_884_416),
        ("unsloth/Phi-3-medium-4k-instruct", 65_536_000),
    ],
)
def test_its_phi_has_llamas_modules(model, logged):
    assert estimate(model, lora_targets=SEVEN).trainable_parameters == logged


def test_microsofts_phi_keeps_its_own_modules_under_another_trainer():
    assert job("microsoft/phi-4", trainer="trl").model.spec.fused_qkv


def test_a_dynamic_checkpoint_of_unknown_size_fits_a_t4():
    assert estimate("Qwen/Qwen3-8B", gpu="T4", sequence_len=2048, batch_size=2).verdict == "fits"


def test_the_kept_share_is_the_largest_that_is_published():
    jobs = [job(each.hub_id) for each in dynamic_checkpoints().values() if each.published_bytes]
    most = max(unknown_skipped_bytes(each)[0] / saved_by_quantizing(each) for each in jobs)
    assert len(jobs) > 10 and most <= figure("dynamic_kept_share") < most + 0.01


def test_a_dynamic_checkpoints_config_on_the_hub_decides(tmp_path):
    folder = tmp_path / "unsloth/Qwen3-8B-unsloth-bnb-4bit/resolve/main"
    folder.mkdir(parents=True)
    skipped = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": skipped}))

    class Hub(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"1"')
            super().end_headers()

    code = """
import vramfit
from vramfit.trainers.unsloth import checkpoints
checkpoints._HUB_SECONDS = 60
found = vramfit.estimate("Qwen/Qwen3-8B", trainer="unsloth", gpu="T4")
print(sum(each.count for each in found.breakdown if each.label == "up_proj weight"))
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "1\n", result.stderr


@pytest.mark.parametrize(("release", "quantized"), [("2026.4.8", None), ("2026.10.9", True)])
def test_it_quantizes_any_mixtures_experts(release, quantized):
    assert job(MIXTURE, versions=f"unsloth={release}").run.quantize_experts is quantized


@pytest.mark.parametrize("options", [{"model": MIXTURE}, {"model": OSS, "method": "lora"}])
def test_its_vllm_refuses_some_mixtures(options):
    with pytest.raises(VramfitError, match="fast_inference cannot serve"):
        job(**options, task="grpo", generation="vllm")


def test_gpt_oss_trains_on_a_t4_as_its_notebook_did():
    found = estimate(OSS, gpu="T4", lora_r=8, lora_targets=SEVEN, sequence_len=256, versions="unsloth=2025.10.9")
    assert (found.verdict, found.trainable_parameters) == ("fits", 3_981_312)
    assert 12.53e9 < found.peak_bytes < 13.615 * GIB


def test_later_releases_adapt_each_of_gpt_osss_experts():
    experts = 24 * 32 * 8 * ((2880 + 5760) + (2880 + 2880))
    assert estimate(OSS, lora_r=8, lora_targets=SEVEN).trainable_parameters == 3_981_312 + experts


@pytest.mark.parametrize(("release", "dense"), [("2026.9.14", True), ("2026.10.9", False)])
def test_outside_training_gpt_oss_once_sent_every_token_through_every_expert(release, dense):
    kinds = simulate(job(OSS, eval_batch_size=64, versions=f"unsloth={release}"))[1].kinds
    assert any(each.label == "every expert's output" for each in kinds) is dense
    assert any(each.label == "attention scores" for each in kinds)
    assert "attention scores" not in labels(estimate(OSS, sequence_len=8192))


def test_it_trains_fp8_where_transformers_does_not():
    assert job("Qwen/Qwen3-8B-FP8", gpu="4090").run.quant == "fp8"
    with pytest.raises(VramfitError, match="cannot train on fp8"):
        job("Qwen/Qwen3-8B-FP8", gpu="4090", versions="unsloth=2025.9.11")


@pytest.mark.parametrize(
    ("versions", "kl"), [("unsloth=2026.10.9", False), ("unsloth=2026.10.9 trl=0.21", True), ("unsloth=2026.8", True)]
)
def test_its_grpo_has_a_reference_by_release(versions, kl):
    assert job(SMALL, task="grpo", versions=versions).run.kl is kl


@pytest.mark.parametrize(("model", "upcasts"), [(MIXTURE, True), ("zai-org/GLM-4.7-Flash", True), (SMALL, False)])
def test_some_families_are_forced_to_float32_on_a_t4(model, upcasts):
    found = job(model, gpu="T4")
    assert found.trainer.upcasts_residual(found) is upcasts


def test_it_shards_only_with_fsdp2_and_from_its_release_on():
    sharded, whole = (estimate("Qwen/Qwen3-8B", method="full", gpus=4, strategy=each) for each in ("fsdp2", "ddp"))
    assert sharded.step_peak_bytes < whole.step_peak_bytes
    for options in ({"strategy": "zero3"}, {"strategy": "fsdp2", "versions": "unsloth=2026.9"}):
        with pytest.raises(VramfitError, match="has no --strategy"):
            job(SMALL, gpus=2, **options)


def test_a_new_year_is_no_major_release_and_a_conflict_is_a_doubt():
    assert estimate(SMALL, versions="unsloth=2027.1.2 transformers=5.27").verdict == "fits"
    assert estimate(SMALL, versions="unsloth=2025.11.6 transformers=4.54.1").verdict == "fits"
    (doubt,) = estimate(SMALL, versions="unsloth=2025.11.6 transformers=5.5").uncertain
    assert "does not install with transformers 5.5" in doubt


@pytest.mark.parametrize(
    ("release", "gib"), [("2026.6.9", 32 * 1024 * 151_936 * 4 / GIB), ("2026.7.6", 4), ("2026.10.9", 4)]
)
def test_the_loss_was_once_one_chunk_however_large(release, gib):
    found = estimate(SMALL, batch_size=32, versions=f"unsloth={release}")
    chunk = sum(each.bytes for each in found.breakdown if each.label.endswith("of one chunk"))
    assert chunk / GIB == pytest.approx(gib, rel=0.01)


@pytest.mark.parametrize(("release", "loss"), [("2026.9.14", "full"), ("2026.10.9", "unsloth")])
def test_metrics_bring_back_the_logits(release, loss):
    found = estimate(SMALL, eval_batch_size=8, eval_samples=1, versions=f"unsloth={release}")
    assert found.run.loss == loss
    assert found.peaks["evaluation"] > 8 * 1024 * 151_936 * (2 + 4 + 4)


@pytest.mark.parametrize("model", [SMALL, "google/gemma-3-1b-it", "google/gemma-4-E2B-it"])
def test_layers_without_a_checkpoint_fold_like_the_others(model):
    found = job(model, checkpoint_skip_layers=9, sequence_len=4096)
    folded, whole = (simulate(found, fold=fold)[1] for fold in (True, False))
    assert max(Pricer(folded).peaks(found.point).values()) == max(Pricer(whole).peaks(found.point).values())
    assert not any(live_counts(folded.step).values())


def test_skipping_every_checkpoint_is_like_having_none():
    skipped, plain = estimate(SMALL, checkpoint_skip_layers=99), estimate(SMALL, checkpointing=False)
    assert skipped.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.002)


def test_its_vllm_has_room_for_the_largest_rank_and_graphs_beyond_its_share():
    sampling = {"task": "grpo", "generation": "vllm", "lora_r": 16}
    added = vllm_weight_bytes(job(SMALL, **sampling, vllm_lora_rank=64)) - vllm_weight_bytes(job(SMALL, **sampling))
    assert added == 3 * 2 * estimate(SMALL, lora_r=16).trainable_parameters
    assert vllm_graph_bytes(job(SMALL, **sampling, versions="unsloth=2025.11")) > 0


def test_without_xformers_joined_rows_need_a_mask():
    joined, apart = (
        estimate(SMALL, gpu="DGX Spark", batch_size=8, checkpointing=False, padding_free=each) for each in (None, False)
    )
    assert (joined.run.attention, joined.run.padding_free) == ("sdpa", True)
    assert any("mask" in label for label in labels(joined) - labels(apart))


def test_a_plan_for_another_trainer_does_not_look_at_the_hub():
    code = "import sys, vramfit; vramfit.plan('Qwen3-0.6B', gpu='T4').longest; print('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
