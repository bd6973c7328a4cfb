"""Runs that cannot start, and their neighbours that can."""

import pytest
import torch
import transformers

from vramfit import VramfitError, estimate
from vramfit.estimator import prepare
from vramfit.models.catalog import catalog
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.run.caveats import caveats

QWEN, NEMOTRON = "Qwen/Qwen3-0.6B", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
FLASH, FLEX = {"attention": "flash_attention_2"}, {"attention": "flex_attention"}
FP16 = {"dtype": "fp16", "autocast": "fp16"}
FUSED_LOOP = FP16 | {"method": "full", "trainer": "manual", "optimizer": "adamw_torch_fused"}


def job_of(model, **options):
    return prepare(load_model(model), parse_options({"gpu": "H100", "sequence_len": 64} | options))


@pytest.mark.parametrize(
    ("model", "options", "cause", "remedy"),
    [
        ("Qwen/Qwen3-8B-AWQ", {"dora": True}, "--dora for awq", {"dora": False}),
        (QWEN, {"method": "qlora", "quant": "gptq", "dora": True}, "--dora for gptq", {"quant": "nf4"}),
        ("google/gemma-4-E2B-it", FLASH, "some of 512", {"attention": "sdpa"}),
        ("google/gemma-3-4b-it", FLASH, "masks of images", {"versions": "transformers=5.21"}),
        ("Qwen/Qwen3.5-2B", FLEX, "no --attention flex", {"attention": "sdpa"}),
        ("google-bert/bert-base-cased", FLEX, "dropout", {"attention": "sdpa"}),
        (NEMOTRON, {"lora_targets": "all-linear"}, "out_proj", {"versions": "peft=0.19"}),
        ("unsloth/Qwen3-8B-bnb-4bit", {"method": "full"}, "saved quantized", {"trainer": "unsloth"}),
        (QWEN, FUSED_LOOP | {"optimizer": "adamw_torch"}, "scaler", FUSED_LOOP),
        (QWEN, FUSED_LOOP | {"trainer": "transformers"}, "scaler", FUSED_LOOP),
        (QWEN, FUSED_LOOP | {"dtype": "bf16"}, "scaler", FUSED_LOOP),
        (QWEN, FP16 | {"method": "lora", "adapter_dtype": "fp16"}, "scaler", {"adapter_dtype": "fp32"}),
        (QWEN, FP16 | {"method": "lora", "modules_to_save": "lm_head"}, "scaler", {"saved_modules_dtype": "fp32"}),
    ],
)
def test_a_run_that_cannot_start_is_refused(model, options, cause, remedy):
    with pytest.raises(VramfitError, match=cause):
        job_of(model, **options)
    job_of(model, **options | remedy)


@pytest.mark.parametrize("fused", [True, False])
def test_the_real_scaler_takes_fp16_weights_only_with_a_fused_optimizer(fused):
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float16))
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=2), torch.optim.AdamW([weight], lr=0.1, fused=fused)
    scaler.scale(weight.sum()).backward()
    if fused:
        scaler.step(optimizer)
        assert weight[0] < 1
    else:
        with pytest.raises(ValueError, match="FP16"):
            scaler.step(optimizer)


@pytest.mark.slow
def test_a_kernel_is_refused_where_the_real_class_lacks_it():
    kinds = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
    tables = [getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in kinds]
    for spec in {spec.model_type: spec for spec in catalog() if spec.model_type != "transfo-xl"}.values():
        config = transformers.CONFIG_MAPPING[spec.model_type]
        real = next(table[config] for table in tables if config in table)
        for options, supported in ((FLASH, real._supports_flash_attn), (FLEX, real._supports_flex_attn)):
            try:
                job_of(spec.name, **options)
                reason = ""
            except VramfitError as error:
                reason = str(error)
            assert (" has no --attention" not in reason) == supported or "512" in reason, (spec.name, options)


@pytest.mark.parametrize(
    ("model", "whole"), [("openai/gpt-oss-20b", True), ("Qwen/Qwen3-8B-FP8", True), ("Qwen/Qwen3-8B", False)]
)
def test_zero3_loads_a_model_whole_if_it_is_saved_quantized(model, whole):
    assert job_of(model, gpu="A100-40GB", gpus=8, strategy="zero3", method="lora").run.efficient_loading is not whole


def test_gpt_oss_does_not_load_under_zero3_on_40_gb():
    options = {"gpus": 8, "strategy": "zero3", "cpu_offload": "all", "method": "lora", "lora_mlp": False}
    assert estimate("openai/gpt-oss-20b", gpu="A100-40GB", **options).verdict != "fits"


@pytest.mark.parametrize(("gpu", "noted"), [("P100", True), ("V100-16GB", True), ("T4", False)])
def test_a_card_older_than_turing_needs_another_build(gpu, noted):
    assert any("CUDA 12.6" in each for each in caveats(job_of(QWEN, gpu=gpu))) == noted
