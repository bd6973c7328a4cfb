import json
import pickle
from dataclasses import asdict

import pytest

import vramfit
from vramfit import VramfitError


def run_of(gpu="A100-80GB", **options):
    return vramfit.estimate("google/gemma_2b", gpu=gpu, **options).run


def test_the_public_api_is_small():
    assert {"estimate", "plan", "VramfitError", "Estimate", "Plan"} <= set(vramfit.__all__)
    functions = {name for name in vramfit.__all__ if not isinstance(getattr(vramfit, name), type)}
    assert functions == {"check", "compare", "estimate", "plan"}


def test_results_are_plain_data():
    for result in (vramfit.estimate("gpt2", gpu="T4"), vramfit.plan("gpt2", gpu="T4", num_configs=1)):
        assert pickle.loads(pickle.dumps(result)) == result
        assert json.loads(json.dumps(asdict(result)))["capacity_bytes"] == result.capacity_bytes


def test_the_defaults_are_the_usual_qlora_recipe():
    run = run_of()
    assert (run.method, run.quant, run.double_quant, run.lora_r, run.sequence_len) == ("qlora", "nf4", True, 16, 1024)
    assert (run.dtype, run.autocast, run.kbit_prep, run.checkpointing) == ("bf16", "bf16", "all", "nonreentrant")
    assert (run.lora_embed, run.lora_attn, run.lora_mlp) == (False, True, True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu": "T4"}, {"dtype": "fp16", "autocast": "fp16"}),
        ({"gpu": "T4", "method": "full"}, {"dtype": "fp32", "autocast": "fp16", "lora_r": None}),
        ({"dtype": "float32"}, {"autocast": "none", "compute_dtype": "fp32"}),
        ({"lora_mlp": "False"}, {"lora_targets": ("q_proj", "k_proj", "v_proj", "o_proj")}),
        ({"lora_targets": "q_proj, embed_tokens"}, {"lora_embed": True, "lora_mlp": False}),
        ({"lora_r": "16.0", "double_quant": "NO", "headroom": "10%"}, {"double_quant": False, "headroom": 0.1}),
        ({"trainer": "manual"}, {"keep_logits": True}),
        ({"trainer": "axolotl"}, {"checkpointing": "nonreentrant", "expandable_segments": True}),
        ({"gpus": 2}, {"strategy": "ddp"}),
        ({"gpu": "T4", "method": "full", "strategy": "zero2"}, {"dtype": "fp16", "autocast": "fp16"}),
        ({"gpus": 2, "strategy": "fsdp2"}, {"kbit_prep": "none", "sync_each_batch": False}),
        ({"task": "dpo"}, {"trainer": "trl", "loss": "fused", "dpo_reference": "adapters"}),
        ({"loss": "liger"}, {"liger": True}),
        ({"liger": True}, {"loss": "liger"}),
        ({"liger": True, "trainer": "trl"}, {"loss": "fused"}),
    ],
)
def test_defaults_follow_from_other_options(options, expected):
    run = run_of(**options)
    assert {name: getattr(run, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "--batch-size"),
        ({"lora_r": -1}, "--lora-r"),
        ({"sequence_len": 10**12}, "--sequence-len"),
        ({"sequence_len": "nan"}, "--sequence-len"),
        ({"batch_size": True}, "--batch-size"),
        ({"batch_size": [1, 2]}, "one value"),
        ({"sequence_length": 1}, "sequence_len"),
        ({"test_set_gpu_mem_capacity": 24}, "24GiB"),
        ({"lora_attn": False, "lora_mlp": False}, "nothing would train"),
        ({"lora_targets": "c_attn"}, "has no module 'c_attn'"),
        ({"lora_targets": "q_proj", "lora_attn": False}, "contradicts"),
        ({"method": "full", "lora_r": 8}, "does not apply"),
        ({"method": "full", "gpu": "T4", "dtype": "fp16"}, "gradient scaler"),
        ({"quant": "int8", "double_quant": True}, "4-bit"),
        ({"gpu": "T4", "attention": "flash_attention_2"}, "Ampere"),
        ({"trainer": "trl", "lora_targets": "lm_head"}, "lm_head cannot be"),
        ({"eval_samples": 10}, "needs --eval-batch-size"),
        ({"task": "dpo", "loss": "chunked"}, "not modelled for --task dpo"),
        ({"task": "dpo", "method": "full", "dpo_reference": "adapters"}, "no adapters"),
        ({"gpus": 2, "strategy": "single"}, "contradicts"),
        ({"cpu_offload": "all"}, "engine that offloads"),
        ({"strategy": "fsdp", "cpu_offload": "optimizer"}, "together"),
        ({"strategy": "zero2", "cpu_offload": "all"}, "keeps the weights"),
        ({"strategy": "zero3", "quant": "int8"}, "cannot shard int8"),
        ({"sync_each_batch": True}, "fsdp"),
        ({"head": "mlm"}, "does not apply"),
        ({"target_len": 64}, "encoder-decoder"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(VramfitError, match=message):
        run_of(**options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quant": "int8"}, "outlier"),
        ({"gpu": "T4"}, "math attention kernel here"),
        ({"task": "dpo", "trainer": "manual"}, "DPOTrainer"),
        ({"trainer": "axolotl", "sequence_len": 1000}, "1,000 tokens to 1,024"),
        ({"sequence_len": 9000}, "past the 8,192"),
        ({"gpu": "T4", "dtype": "bf16"}, "no native bf16"),
        ({"gpus": 2, "strategy": "zero3"}, "bnb_4bit_quant_storage"),
    ],
)
def test_what_is_not_modelled_is_warned_of(options, words):
    assert not vramfit.estimate("google/gemma_2b", gpu="L4").warnings
    assert words in " ".join(vramfit.estimate("google/gemma_2b", **{"gpu": "L4"} | options).warnings)
