"""Seeded combinations of a small model and run options, for the tests and the benchmarks."""

import random
from dataclasses import replace

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.families import WRAPPERS
from vramfit.models.files.hf_config import spec_of
from vramfit.models.model import Model
from vramfit.options.declared import parse_options
from vramfit.options.targets import modules_for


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


def _gpt(pick, layers):
    return {
        "n_inner": pick([1536, None]),
        **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), pick([0.0, 0.1])),
    }


def _bert(pick, layers):
    dropouts = {name: pick([0.0, 0.1]) for name in ("attention_probs_dropout_prob", "hidden_dropout_prob")}
    return dropouts | {"tie_word_embeddings": True}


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
    "gemma3": lambda pick, layers: {
        "text_config": _llama_like(pick, layers)
        | FAMILIES["gemma3_text"](pick, layers)
        | {"tie_word_embeddings": True},
        "vision_config": {"num_hidden_layers": 3, "image_size": 256, "vision_use_head": False},
    },
    "olmo2": lambda pick, layers: {},
    "smollm3": lambda pick, layers: {"no_rope_layer_interval": pick([2, 4])},
    "gpt2": _gpt,
    "gpt_bigcode": lambda pick, layers: _gpt(pick, layers) | {"multi_query": pick([True, True, False])},
    "gpt_neo": lambda pick, layers: {
        "num_layers": layers,
        "attention_types": [[[("global", "local")[layer % 2] for layer in range(layers)], 1]],
        **dict.fromkeys(("resid_dropout", "embed_dropout"), pick([0.0, 0.1])),
    },
    "gptj": lambda pick, layers: _gpt(pick, layers) | {"rotary_dim": 32},
    "gpt_neox": lambda pick, layers: {
        "use_parallel_residual": pick([True, True, False]),
        "hidden_act": pick(["gelu", "gelu_fast"]),
        "hidden_dropout": pick([0.0, 0.1]),
        "rotary_pct": pick([0.25, 1.0]),
    },
    "mixtral": lambda pick, layers: {"num_local_experts": 4, "intermediate_size": pick([512, 2048])},
    "qwen3_moe": lambda pick, layers: {
        "num_experts": 16,
        "num_experts_per_tok": pick([2, 8]),
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
    "gpt_oss": lambda pick, layers: {"num_local_experts": 8, "intermediate_size": 1024},
    "bert": _bert,
    "ernie": _bert,
    "roberta": _bert,
    "electra": lambda pick, layers: _bert(pick, layers) | {"embedding_size": pick([128, 1024])},
    "albert": _bert,
    "distilbert": lambda pick, layers: {"hidden_dim": pick([1536, 4096]), "dropout": pick([0.0, 0.1])},
    "deberta": lambda pick, layers: (
        _bert(pick, layers)
        | {"max_position_embeddings": 512, "relative_attention": True}
        | {"position_biased_input": False, "pos_att_type": "c2p|p2c"}
    ),
    "xlnet": lambda pick, layers: {"n_layer": layers, "n_head": 8, "d_head": 128, "dropout": pick([0.0, 0.1])},
    "t5": lambda pick, layers: {
        "num_layers": layers // 2 + 1,
        "num_decoder_layers": layers // 2 + 1,
        "feed_forward_proj": pick(["relu", "gated-gelu"]),
        "dropout_rate": pick([0.0, 0.1]),
        "decoder_start_token_id": 0,
    },
    "bart": lambda pick, layers: {
        "encoder_layers": layers // 2 + 1,
        "decoder_layers": layers // 2 + 1,
        "activation_dropout": pick([0.0, 0.1]),
        "attention_dropout": pick([0.0, 0.1]),
    },
}

_DELTA = {"linear_num_key_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
_SHARED = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "shared_expert_intermediate_size": 512,
}
_ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_VIT = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
_QWEN_VIT = {"hidden_size": 512, "intermediate_size": 2048, "depth": 5, "num_heads": 8, "out_hidden_size": 1024}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    "head_dim": 128,
}


def _delta(pick, layers):
    return _DELTA | {"linear_num_value_heads": pick([4, 8]), "full_attention_interval": pick([2, 4])}


def _latent(pick, layers):
    sizes = {"kv_lora_rank": 256, "q_lora_rank": pick([None, 384]), "qk_nope_head_dim": 64, "qk_rope_head_dim": 64}
    return _ROUTED | sizes | {"v_head_dim": pick([64, 128]), "num_key_value_heads": 8}


def _gemma4(pick, layers):
    dense = {"head_dim": 128, "global_head_dim": 256, "sliding_window": 256, "hidden_size_per_layer_input": 0}
    large = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    sparse = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 384}
    small = {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 4096, "use_double_wide_mlp": True}
    kinds = (["sliding_attention", "full_attention"] * layers)[-layers:]
    return dense | {"layer_types": kinds} | pick([large, large | sparse, small | {"num_kv_shared_layers": layers // 2}])


def _wrapped(text_type, own, vision, **outer):
    def config(pick, layers):
        text = _llama_like(pick, layers) | own(pick, layers) | {"model_type": text_type}
        return {
            "text_config": text,
            "vision_config": vision,
            "tie_word_embeddings": text["tie_word_embeddings"],
        } | outer

    return config


def _plain(pick, layers):
    return {}


def _convolutions(pick, layers):
    return {"layer_types": (["conv", "conv", "full_attention"] * layers)[:layers], "block_auto_adjust_ff_dim": False}


FAMILIES |= {
    "qwen3_5_text": _delta,
    "qwen3_5_moe_text": lambda pick, layers: _delta(pick, layers) | _SHARED,
    "qwen3_next": lambda pick, layers: _delta(pick, layers) | _SHARED,
    "gemma4_text": _gemma4,
    "deepseek_v2": _latent,
    "deepseek_v3": _latent,
    "glm4_moe_lite": _latent,
    "mistral4": _latent,
    "glm4_moe": lambda pick, layers: _ROUTED | {"head_dim": 128, "use_qk_norm": pick([False, True])},
    "minimax_m2": lambda pick, layers: {"num_local_experts": 16, "intermediate_size": 384, "rotary_dim": 64},
    "llama4_text": lambda pick, layers: {
        "num_local_experts": 4,
        "intermediate_size": 512,
        "intermediate_size_mlp": 2048,
        "interleave_moe_layer_step": pick([1, 2]),
        "attention_chunk_size": 256,
    },
    "glm4": _plain,
    "ministral": lambda pick, layers: {"head_dim": 128, "sliding_window": 256, "layer_types": _alternating(layers)},
    "ministral3": _plain,
    "olmo3": lambda pick, layers: {"sliding_window": 256},
    "phi": lambda pick, layers: {"resid_pdrop": pick([0.0, 0.1])},
    "arcee": _plain,
    "seed_oss": _plain,
    "lfm2": _convolutions,
    "lfm2_moe": lambda pick, layers: _convolutions(pick, layers) | {"num_experts": 8, "moe_intermediate_size": 512},
    "nemotron_h": lambda pick, layers: (
        _ROUTED
        | {
            "hybrid_override_pattern": (pick(["ME*M", "M-M*", "M*ME"]) * layers)[:layers],
            "mamba_num_heads": 16,
            "n_groups": 2,
        }
        | {
            "moe_shared_expert_intermediate_size": 1024,
            "moe_latent_size": pick([None, 256]),
            "tie_word_embeddings": False,
        }
    ),
    "qwen2_vl": _wrapped(
        "qwen2_vl_text", lambda *_: _MROPE, {"embed_dim": 512, "hidden_size": 1024, "depth": 4, "num_heads": 8}
    ),
    "qwen2_5_vl": _wrapped("qwen2_5_vl_text", lambda *_: _MROPE, _QWEN_VIT | {"fullatt_block_indexes": [2, 4]}),
    "qwen3_vl": _wrapped("qwen3_vl_text", lambda *_: _MROPE, _QWEN_VIT | {"deepstack_visual_indexes": [1, 3]}),
    "qwen3_vl_moe": _wrapped(
        "qwen3_vl_moe_text",
        lambda *both: _MROPE | FAMILIES["qwen3_moe"](*both),
        _QWEN_VIT | {"deepstack_visual_indexes": [2]},
    ),
    "qwen3_5": _wrapped("qwen3_5_text", _delta, _QWEN_VIT),
    "qwen3_5_moe": _wrapped("qwen3_5_moe_text", lambda *both: _delta(*both) | _SHARED, _QWEN_VIT),
    "gemma4": _wrapped(
        "gemma4_text",
        _gemma4,
        _VIT | {"num_key_value_heads": 8, "use_clipped_linears": True},
        vision_soft_tokens_per_image=70,
    ),
    "gemma4_unified": _wrapped(
        "gemma4_unified_text",
        lambda *_: {"head_dim": 128, "global_head_dim": 256, "use_bidirectional_attention": "vision"},
        {"mm_embed_dim": 1024, "output_proj_dims": 1024, "num_soft_tokens": 70},
    ),
    "mistral3": _wrapped("ministral3", _plain, _VIT | {"model_type": "pixtral", "image_size": 1540, "patch_size": 14}),
    "smolvlm": _wrapped("llama", _plain, _VIT | {"image_size": 128, "patch_size": 16}, scale_factor=4),
}
# Their configs have other names for the shape, and would take Llama's for these.
_OWN_SHAPES = ("xlnet", "t5", "bart", *WRAPPERS)


def small_model(family, pick, layers):
    shape = {"vocab_size": pick([4096, 50_000])} if family in _OWN_SHAPES else _llama_like(pick, layers)
    config = {"model_type": family, **shape, **FAMILIES[family](pick, layers)}
    spec = spec_of(config, family)
    if spec.norm.startswith("layer") and family != "phi":
        config.pop("num_key_value_heads", None)  # these families ignore it, but their caches do not
    return Model(family, spec, config)


def _options(pick, model):
    method = pick(["qlora", "qlora", "qlora", "lora", "lora", "full"])
    dtype, autocast = pick([("bf16", "bf16")] * 3 + [("bf16", "none"), ("fp16", "fp16"), ("fp16", "none")] * 1 + [
        ("fp32", "bf16"), ("fp32", "none")])  # fmt: skip
    sdpa = ["sdpa"] * 4 + ["sdpa_math", "sdpa_efficient"] if model.spec.supports_sdpa else []
    flash = [] if model.spec.vision_tower else ["flash_attention_2"]  # transformers 5.27 refuses it there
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
        "attention": pick([*sdpa, "eager", "eager", *flash]),
        "trainer": pick(["transformers", "transformers", "trl", "manual"]),
        "keep_last_output": False,  # the fast engine counts it only from the loss on, where it can set the peak
        "optimizer": pick(
            [
                "adamw_torch",
                "adamw_torch_fused",
                "adamw_8bit",
                "paged_adamw_32bit",
                "paged_adamw_8bit",
                "adafactor",
                "sgd",
            ]
        ),
    }
    if model.spec.vision_tower and pick([True, True, False]):
        options |= {
            "images": pick([1, 1, 2]),
            "image_size": pick([224, "448x336"]),
            "train_vision": pick([False, True]),
        }
    if model.spec.architecture == "encoder":
        options["head"] = pick(["mlm", "classification"])
    elif model.spec.decoder_layers:
        options["target_len"] = pick([None, 64, 300])
    # TRL 1.20's fused head fails on Llama 4.
    if (model.spec.architecture != "decoder" or "llama4" in model.spec.model_type) and options["trainer"] == "trl":
        options["trainer"] = "transformers"
    if method == "qlora":
        options |= {"quant": pick(["nf4", "nf4", "fp4", "int8"]), "kbit_prep": pick([None, "all", "norms", "none"])}
        if options["quant"] != "int8":
            options |= {"double_quant": pick([True, False]), "compute_dtype": pick([None, None, "fp32"])}
    if method != "full":
        modules = modules_for(model.spec, options)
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
    for _ in range(1000):
        try:
            options = parse_options(_options(pick, model) | fixed)
            if options["method"] == "qlora" and seed % 5 == 4:  # a checkpoint that is already quantized
                return prepare(replace(model, spec=replace(model.spec, prequantized=True)), options)
            return prepare(model, options)
        except VramfitError:
            continue
    raise AssertionError(f"no valid options for {family} with {fixed}")
