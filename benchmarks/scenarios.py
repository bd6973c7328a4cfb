"""Seeded combinations of a small model and run options, for the tests and the benchmarks."""

import random

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.hf_config import spec_of
from vramfit.models.model import Model
from vramfit.models.modules import modules_of
from vramfit.run.options import parse_options


def _llama_like(pick, layers):
    return {
        "num_hidden_layers": layers,
        "hidden_size": 1024,
        "intermediate_size": pick([1536, 4096]),
        "num_attention_heads": 8,
        "num_key_value_heads": pick([1, 2, 8]),
        "vocab_size": pick([4096, 50_000]),
        "max_position_embeddings": 4096,
        "tie_word_embeddings": pick([True, False]),
        "attention_dropout": pick([0.0, 0.0, 0.0, 0.1]),
        "pad_token_id": 0,
    }


def _alternating(layers):
    return ["sliding_attention", "full_attention"] * (layers // 2) + ["sliding_attention"] * (layers % 2)


# What each family adds to the shape above, or puts in its place.
FAMILIES = {
    "llama": lambda pick, layers: {"attention_bias": pick([False, True]), "mlp_bias": pick([False, False, True])},
    "mistral": lambda pick, layers: {"sliding_window": pick([None, 256, 4096])},
    "qwen2": lambda pick, layers: {},
    "qwen3": lambda pick, layers: {"head_dim": pick([64, 256])},
    "gemma": lambda pick, layers: {"head_dim": 256},
    "gemma2": lambda pick, layers: {"head_dim": 128, "sliding_window": 256},
    "gemma3_text": lambda pick, layers: {"head_dim": 256, "sliding_window": 256, "layer_types": _alternating(layers)},
    "phi3": lambda pick, layers: {
        "sliding_window": pick([None, 256]),
        "resid_pdrop": pick([0.0, 0.1]),
        "partial_rotary_factor": pick([1.0, 0.75]),
    },
    "granite": lambda pick, layers: {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 8.0},
}


def small_model(family, pick, layers):
    config = {"model_type": family, **_llama_like(pick, layers), **FAMILIES[family](pick, layers)}
    return Model(family, spec_of(config, family), config)


def _options(pick, model):
    method = pick(["qlora", "qlora", "qlora", "lora", "lora", "full"])
    dtype, autocast = pick([("bf16", "bf16")] * 3 + [("bf16", "none"), ("fp16", "fp16"), ("fp16", "none")] * 1 + [
        ("fp32", "bf16"), ("fp32", "none")])  # fmt: skip
    sdpa = ["sdpa"] * 4 + ["sdpa_math", "sdpa_efficient"] if model.spec.supports_sdpa else []
    options = {
        "gpu": pick(["A100-80GB", "A100-80GB", "RTX 4090", "H100-80GB", "T4"]),
        "method": method,
        "dtype": dtype,
        "autocast": autocast,
        "sequence_len": pick([128, 300, 512, 1024]),
        "batch_size": pick([1, 2, 4]),
        "padded": pick([True, False]),
        "grad_accum": pick([1, 1, 4]),
        "checkpointing": pick([False, "reentrant", "nonreentrant", "nonreentrant"]),
        "attention": pick([*sdpa, "eager", "eager", "flash_attention_2"]),
        "trainer": pick(["transformers", "transformers", "trl", "manual"]),
        "optimizer": pick(
            ["adamw_torch", "adamw_torch_fused", "adamw_8bit", "paged_adamw_32bit", "paged_adamw_8bit", "adafactor", "sgd"]
        ),
    }
    if method == "qlora":
        options |= {"quant": pick(["nf4", "nf4", "fp4", "int8"]), "kbit_prep": pick([None, "all", "norms", "none"])}
        if options["quant"] != "int8":
            options |= {"double_quant": pick([True, False]), "compute_dtype": pick([None, None, "fp32"])}
    if method != "full":
        modules = [module for module, _ in modules_of(model.spec).counted()]
        linear = [module.name for module in modules if module.kind == "linear" and module.group in ("attention", "mlp")]
        tables = [module.name for module in modules if module.group in ("embedding", "head")]
        options |= {
            "lora_r": pick([8, 64, 128]),
            "lora_dropout": pick([0, 0, 0.05]),
            "adapter_dtype": pick([None, None, None, dtype]),
            "dora": pick([False] * 7 + [True]),
        }
        options |= pick(
            [
                {},
                {"lora_mlp": False},
                {"lora_attn": False},
                {"lora_embed": True},
                {"lora_embed": True, "lora_attn": False, "lora_mlp": False},
                {"lora_targets": [pick(linear), pick(linear)]},
                {"modules_to_save": pick([tables, tables[-1:]])},
            ]
        )
    return options


def scenario(family, seed, layers=4, **fixed):
    """A job with seeded options, drawn again until they do not contradict each other."""
    pick = random.Random(f"{family} {seed}").choice
    model = small_model(family, pick, layers)
    for _ in range(100):
        try:
            return prepare(model, parse_options(_options(pick, model) | fixed))
        except VramfitError:
            continue
    raise AssertionError(f"no valid options for {family} with {fixed}")
