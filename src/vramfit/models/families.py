"""The architectures that a spec can hold: one entry for each of transformers' model types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    # Spec field to config key, for what the modeling code reads from the config.
    keys: Mapping[str, str]
    # The config class's own defaults, since many configs are sparse. A key that is not here defaults to null.
    defaults: Config
    # Spec fields that the modeling code fixes, where they differ from Llama's.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Whether a layer slides, for a config without layer_types. None where the code has no layer_types.
    slides: Callable[[Config, int], bool] | None = None
    # The key that must be true for sliding_window to count.
    window_switch: str | None = None
    # The code rotates a slice of each head, sized by partial_rotary_factor.
    partial_rotary: bool = False
    # The config class rejects a width that the heads do not divide, even when head_dim is given.
    heads_divide_width: bool = False
    # Keys that, when true, turn on something that a spec cannot hold.
    unmodelled: tuple[str, ...] = ()
    # Activation names that the config class rewrites.
    renamed_activations: Mapping[str, str] = field(default_factory=dict)


_KEYS = {
    "num_layers": "num_hidden_layers",
    "model_dim": "hidden_size",
    "mlp_dim": "intermediate_size",
    "num_query_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    "attention_dropout": "attention_dropout",
    "use_cache": "use_cache",
}
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "attention_output_bias": "attention_bias"}
_WINDOW = {"sliding_window": "sliding_window"}
_LLAMA_KEYS = _KEYS | _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}
_GEMMA2_KEYS = _KEYS | _ATTENTION_BIAS | _WINDOW | {
    "activation": "hidden_activation",
    "logit_softcap": "final_logit_softcapping",
}  # fmt: skip

_LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "use_cache": True,
}
_QWEN = _LLAMA | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "head_dim": 256,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "use_cache": True,
}
_GEMMA2 = _GEMMA | {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
}
_GEMMA_FEATURES = {"norm": "rms_gemma", "embedding_scale": True}
_BIDIRECTIONAL = ("use_bidirectional_attention",)


def _upper_layers(config: Config, layer: int) -> bool:
    return bool(layer >= config["max_window_layers"])


FAMILIES = {
    "llama": Family(_LLAMA_KEYS, _LLAMA, heads_divide_width=True),
    "mistral": Family(
        _KEYS | _WINDOW,
        _LLAMA
        | {
            "intermediate_size": 14336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
        unmodelled=("layer_types",),  # AutoConfig then builds a Ministral
    ),
    "qwen2": Family(
        _KEYS | _WINDOW,
        _QWEN,
        fixed={"qkv_bias": True},
        slides=_upper_layers,
        window_switch="use_sliding_window",
    ),
    "qwen3": Family(
        _KEYS | _ATTENTION_BIAS | _WINDOW,
        _QWEN | {"head_dim": 128},
        fixed={"qk_norm": "head"},
        slides=_upper_layers,
        window_switch="use_sliding_window",
    ),
    "gemma": Family(
        _KEYS | _ATTENTION_BIAS,
        _GEMMA
        | {
            "num_hidden_layers": 28,
            "hidden_size": 3072,
            "intermediate_size": 24576,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "hidden_act": "gelu_pytorch_tanh",
        },
        fixed=_GEMMA_FEATURES,
        unmodelled=_BIDIRECTIONAL,
        renamed_activations={"gelu": "gelu_pytorch_tanh"},
    ),
    "gemma2": Family(
        _GEMMA2_KEYS | {"attention_softcap": "attn_logit_softcapping"},
        _GEMMA2 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        fixed=_GEMMA_FEATURES | {"block": "sandwich", "supports_sdpa": False},
        slides=lambda config, layer: layer % 2 == 0,
        heads_divide_width=True,
        unmodelled=_BIDIRECTIONAL,
    ),
    # Gemma3Attention stores attn_logit_softcapping and never applies it.
    "gemma3_text": Family(
        _GEMMA2_KEYS,
        _GEMMA2 | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6},
        fixed=_GEMMA_FEATURES | {"block": "sandwich", "qk_norm": "head", "rotary_tables": 2},
        slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] != 0,
        heads_divide_width=True,
        unmodelled=_BIDIRECTIONAL,
    ),
    "phi3": Family(
        _KEYS | _WINDOW | {"residual_dropout": "resid_pdrop"},
        _LLAMA | {"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064, "max_position_embeddings": 4096},
        fixed={"fused_qkv": True, "fused_gate_up": True},
        partial_rotary=True,
    ),
    # The three multiplications run even when a multiplier is 1.
    "granite": Family(
        _LLAMA_KEYS,
        _LLAMA,
        fixed={"input_scale": True, "residual_scale": True, "logit_scale": True},
    ),
}

# Model types that wrap a text model in text_config, beside a SigLIP tower in vision_config.
MULTIMODAL = {"gemma3": "gemma3_text"}

SIGLIP = Family(
    {
        "num_layers": "num_hidden_layers",
        "model_dim": "hidden_size",
        "mlp_dim": "intermediate_size",
        "num_heads": "num_attention_heads",
        "image_size": "image_size",
        "patch_size": "patch_size",
        "num_channels": "num_channels",
    },
    {
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "vision_use_head": True,
    },
    unmodelled=("vision_use_head",),
)
