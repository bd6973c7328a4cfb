"""A trainer's refusal holds only in the releases whose source has it."""

import pytest

from vramfit import VramfitError

LORA = "adapter: lora; lora_r: 8; lora_target_linear: true; "
BOTH_KERNELS = "flash_attention: true; attn_implementation: eager"


@pytest.mark.parametrize(
    ("trainer", "body", "refusing", "taking"),
    [
        ("axolotl", BOTH_KERNELS, "0.17", "0.16"),
        ("axolotl", "flash_attention: true; sdp_attention: true", "0.9", "0.7"),
        ("axolotl", "save_safetensors: false", "0.14", "0.13"),
        ("axolotl", "rpo_alpha: 1", "0.16", "0.15"),
        ("axolotl", "activation_offloading: true", "0.12", "0.11"),
        ("axolotl", "sample_packing: true; batch_flattening: true", "0.7", "0.6"),
        ("axolotl", LORA + "lora_mlp_kernel: true; peft_use_dora: true", "0.15", "0.16"),
        ("axolotl", LORA + "lora_mlp_kernel: true; trust_remote_code: true", "0.15", "0.14"),
        ("llamafactory", "stage: dpo; train_on_prompt: true", "0.9.0", "0.8.3"),
        ("llamafactory", "finetuning_type: full; use_dora: true", "0.8.3", "0.8.2"),
        ("llamafactory", "quantization_bit: 4; use_dora: true", "0.9.3", "0.9.2"),
        ("llamafactory", "neat_packing: true", "0.9.4", "0.9.3"),
    ],
)
def test_a_refusal_keeps_to_its_releases(read, trainer, body, refusing, taking):
    with pytest.raises(VramfitError, match="refuses"):
        read(trainer, body, versions=f"{trainer}={refusing}")
    read(trainer, body, versions=f"{trainer}={taking}")


@pytest.mark.parametrize(("release", "kernel"), [("0.15", "eager"), ("0.11", "flash_attention_2")])
def test_the_kernel_is_the_one_that_axolotl_prefers(read, release, kernel):
    assert read("axolotl", BOTH_KERNELS, versions=f"axolotl={release}").job.run.attention == kernel


def test_axolotl_keeps_gemma_4s_wide_heads_from_flash_attention(read):
    body = "base_model: google/gemma-4-E2B-it; attn_implementation: flash_attention_2; micro_batch_size: 1"
    with pytest.raises(VramfitError, match="512"):
        read(None, body)
    assert read(None, body + "; gemma4_hybrid_attn_impl: true").job.run.attention == "sdpa_efficient"


def test_a_trainers_file_does_not_train_a_saved_classifier(read, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mpt", "architectures": ["MptForSequenceClassification"]}')
    with pytest.raises(VramfitError, match="causal language models"):
        read(None, f"base_model: {tmp_path}; micro_batch_size: 1")


def test_llamafactory_does_not_shard_a_quantized_checkpoint(read):
    body = "model_name_or_path: unsloth/Qwen3-8B-bnb-4bit; template: qwen3; finetuning_type: lora; stage: sft"
    with pytest.raises(VramfitError, match="saved quantized"):
        read(None, body, gpus=2, strategy="fsdp")
