"""What Liger, and the kernels that Axolotl brings, hold in each release."""

import pytest

from vramfit import estimate

LLAMA, HEAD = "meta-llama/Llama-3.2-1B", 128256 * 2048
FULL = {"gpu": "H100", "method": "full", "loss": "liger", "dtype": "bf16", "sequence_len": 1024, "batch_size": 1}


def at_the_loss(liger, model=LLAMA, **options):
    return estimate(model, versions=f"latest,liger={liger}", **FULL | options).peaks["central_activation"]


@pytest.mark.parametrize(
    ("liger", "options", "bytes_per_weight"),
    [
        ("0.6.1", {}, 0),
        ("0.6.2", {}, 6),
        ("0.8.2", {}, 6),
        ("0.8.3", {}, 0),
        ("0.8.3", {"gpu": "T4", "dtype": "fp16", "autocast": "none"}, 6),
        ("0.8.3", {"dtype": "fp32", "autocast": "none"}, 4),
        ("0.8.0", {"dtype": "fp32", "autocast": "bf16"}, 6),
        ("0.8.1", {"dtype": "fp32", "autocast": "bf16"}, 0),
        ("0.7", {"method": "lora"}, 0),
    ],
)
def test_a_chunks_share_of_the_heads_gradient_is_a_copy_in_some_releases(liger, options, bytes_per_weight):
    options |= {"trainer": "manual"}
    extra = at_the_loss(liger, **options) - at_the_loss("0.6.0", **options)
    # Under autocast, 0.6.0 peaks while it holds a 16-bit copy of an fp32 head.
    extra += 2 * HEAD * bool(bytes_per_weight and options.get("autocast") == "bf16")
    assert extra / HEAD == pytest.approx(bytes_per_weight, abs=0.1)


def test_gpt_oss_gets_larger_chunks_from_0_8_3():
    run = {"model": "openai/gpt-oss-20b", "method": "lora", "sequence_len": 8192}
    chunk = 128 * 201088 * 2
    assert at_the_loss("0.8.3", **run) - at_the_loss("0.8.2", **run) == pytest.approx((8 - 2) * chunk, rel=0.02)


@pytest.mark.parametrize(
    ("trainer", "versions", "loss"),
    [
        ("transformers", "latest,liger=0.7", "full"),
        ("transformers", "latest", "liger"),
        ("axolotl", "axolotl=0.17", "liger"),
    ],
)
def test_a_family_gets_the_fused_loss_from_the_release_that_knows_it(trainer, versions, loss):
    assert estimate("Qwen/Qwen3.5-2B", gpu="H100", trainer=trainer, versions=versions, loss="liger").run.loss == loss


@pytest.mark.parametrize(("liger", "is_doubted"), [("0.7", True), ("0.8", False)])
def test_ligers_loop_over_experts_is_a_doubt(liger, is_doubted):
    found = estimate("Qwen/Qwen3-30B-A3B", gpu="H200", method="lora", liger=True, versions=f"latest,liger={liger}")
    assert any("one by one" in each for each in found.uncertain) == is_doubted


@pytest.mark.parametrize(
    ("axolotl", "gpu", "has_kernels"), [("0.14", "H100", False), ("0.15", "H100", True), ("0.21", "GH200", False)]
)
def test_axolotl_brings_flash_linear_attention_except_on_arm(axolotl, gpu, has_kernels):
    run = estimate("Qwen/Qwen3-Next-80B-A3B-Instruct", gpu=gpu, trainer="axolotl", versions=f"axolotl={axolotl}").run
    assert run.scan_kernels is has_kernels


def test_zero3_saves_the_input_of_a_frozen_projection():
    def labels(strategy):
        run = {"method": "lora", "lora_targets": "q_proj", "checkpointing": False, "sequence_len": 4096}
        return {each.label for each in estimate(LLAMA, gpu="H100", gpus=2, strategy=strategy, **run).breakdown}

    assert "MLP product" in labels("zero3") - labels("zero2")
