"""T5 and BART. A spec counts their layers as one stack, with the decoder's on top."""

from vramfit.errors import VramfitError, quoted
from vramfit.models.families.encoders import BERT_LIKE
from vramfit.models.families.family import Config, Family, Unmodelled, whole_number
from vramfit.models.spec import ModelSpec

_COMMON_KEYS = {"model_dim": "d_model", "vocab_size": "vocab_size"}
_T5_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_new", "gated-silu": "silu", "gated-relu": "relu"}


def _stacked(spec: ModelSpec, decoder_layers: int) -> dict[str, object]:
    layers = {"num_layers": spec.num_layers + decoder_layers, "decoder_layers": decoder_layers}
    return {"architecture": "encoder_decoder", **layers}


def _read_t5(config: Config, spec: ModelSpec) -> Config:
    """T5Config.__post_init__. A config that unties the head also drops the scale before it."""
    projection = config["feed_forward_proj"]
    if not isinstance(projection, str):
        raise VramfitError(f'feed_forward_proj is {quoted(projection)}: must be a name such as "gated-gelu".')
    if projection not in _T5_ACTIVATIONS:
        raise Unmodelled.key(spec.name, config, "feed_forward_proj")
    decoder_layers = whole_number(config, "num_decoder_layers") if config.get("num_decoder_layers") else spec.num_layers
    # transformers 5 builds every T5 tied, and unties it on finding a head of its own in the checkpoint.
    scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    return _stacked(spec, decoder_layers) | {
        "activation": _T5_ACTIVATIONS[projection],
        "gated_mlp": projection.startswith("gated"),
        "tied_embeddings": scaled,
        "output_scale": scaled,
    }


def _write_t5(spec: ModelSpec) -> Config:
    fitting = [name for name in _T5_ACTIVATIONS if name.startswith("gated") == spec.gated_mlp]
    return {
        "num_layers": spec.encoder_layers,
        "num_decoder_layers": spec.decoder_layers,
        "feed_forward_proj": next((name for name in fitting if _T5_ACTIVATIONS[name] == spec.activation), fitting[0]),
        "tie_word_embeddings": spec.tied_embeddings,
        "decoder_start_token_id": 0,
    }


def _read_bart(config: Config, spec: ModelSpec) -> Config:
    for key in ("decoder_ffn_dim", "decoder_attention_heads"):
        if whole_number(config, key) != whole_number(config, key.replace("decoder", "encoder")):
            raise Unmodelled.key(spec.name, config, key)
    return _stacked(spec, whole_number(config, "decoder_layers"))


def _write_bart(spec: ModelSpec) -> Config:
    return {
        "encoder_layers": spec.encoder_layers,
        "decoder_layers": spec.decoder_layers,
        "decoder_ffn_dim": spec.mlp_dim,
        "decoder_attention_heads": spec.num_query_heads,
    }


def _bart_attention(prefix: str, module: str) -> dict[str, str]:
    projections = {prefix + role: f"{module}.{role}_proj" for role in "kvq"}
    return projections | {f"{prefix}o": f"{module}.out_proj", f"{prefix}attention_output_norm": f"{module}_layer_norm"}


def _t5_mlp(prefix: str, sublayer: int) -> dict[str, str]:
    names = {"gate": "wi_0", "gated_up": "wi_1", "up": "wi", "down": "wo"}
    projections = {prefix + role: f"layer.{sublayer}.DenseReluDense.{name}" for role, name in names.items()}
    return projections | {f"{prefix}mlp_norm": f"layer.{sublayer}.layer_norm"}


FAMILIES = {
    "t5": Family(
        _COMMON_KEYS
        | {"num_layers": "num_layers", "mlp_dim": "d_ff", "num_query_heads": "num_heads", "head_size": "d_kv"}
        | {"max_length": "n_positions", "position_buckets": "relative_attention_num_buckets", "use_cache": "use_cache"}
        | dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout", "mlp_dropout"), "dropout_rate"),
        {"num_layers": 6, "d_model": 512, "d_ff": 2048, "num_heads": 8, "d_kv": 64, "vocab_size": 32128}
        | {"n_positions": 512, "relative_attention_num_buckets": 32, "dropout_rate": 0.1, "use_cache": True}
        | {"feed_forward_proj": "relu", "tie_word_embeddings": True},
        fixed={
            "norm": "rms_t5",
            "block": "pre_norm_t5",
            "positions": "buckets",
            "eager_attention": "plain",
            "output_dropout": True,
            "positional_mask": True,
            "kept_from_fp16": "mlp_output",
            "supports_flash_attention": False,
        },
        names={
            "embed": "shared",
            "encoder_embed": "encoder.embed_tokens",
            "layers": "encoder.block",
            **{role: f"layer.0.SelfAttention.{role}" for role in "qkvo"},
            "relative_embed": "layer.0.SelfAttention.relative_attention_bias",
            "attention_norm": "layer.0.layer_norm",
            **{f"cross_{role}": f"layer.1.EncDecAttention.{role}" for role in "qkvo"},
            "cross_attention_norm": "layer.1.layer_norm",
            **_t5_mlp("", 1),
            **_t5_mlp("decoder_", 2),
            "encoder_norm": "encoder.final_layer_norm",
            "decoder_embed": "decoder.embed_tokens",
            "decoder_layers": "decoder.block",
            "final_norm": "decoder.final_layer_norm",
            "head": "lm_head",
        },
        read=_read_t5,
        write=_write_t5,
    ),
    "bart": Family(
        _COMMON_KEYS
        | {"num_layers": "encoder_layers", "mlp_dim": "encoder_ffn_dim", "num_query_heads": "encoder_attention_heads"}
        | {"max_length": "max_position_embeddings", "tied_embeddings": "tie_word_embeddings"}
        | {"activation": "activation_function", "attention_dropout": "attention_dropout"}
        | {"residual_dropout": "dropout", "embedding_dropout": "dropout", "mlp_dropout": "activation_dropout"},
        {"d_model": 1024, "vocab_size": 50265, "max_position_embeddings": 1024, "tie_word_embeddings": True}
        | {"activation_function": "gelu", "dropout": 0.1}
        | {
            f"{stack}_{key}": value
            for stack in ("encoder", "decoder")
            for key, value in {"layers": 12, "ffn_dim": 4096, "attention_heads": 16}.items()
        },
        # Given labels, it turns its cache off.
        fixed=BERT_LIKE
        | {"block": "post_norm_bart", "positions": "learned_rows", "position_offset": 2}
        | {"embedding_scale": True, "logit_offset": True, "use_cache": False},
        names={
            "embed": "model.shared",
            "encoder_embed": "model.encoder.embed_tokens",
            "position_embed": "model.encoder.embed_positions",
            "layers": "model.encoder.layers",
            **_bart_attention("", "self_attn"),
            **_bart_attention("cross_", "encoder_attn"),
            "up": "fc1",
            "down": "fc2",
            "mlp_output_norm": "final_layer_norm",
            "embed_norm": "model.encoder.layernorm_embedding",
            "decoder_embed": "model.decoder.embed_tokens",
            "decoder_position_embed": "model.decoder.embed_positions",
            "decoder_layers": "model.decoder.layers",
            "decoder_embed_norm": "model.decoder.layernorm_embedding",
            "head": "lm_head",
        },
        read=_read_bart,
        write=_write_bart,
        heads_divide_width=True,
        unmodelled=("encoder_layerdrop", "decoder_layerdrop"),
        only_default=("tie_word_embeddings",),
    ),
}
