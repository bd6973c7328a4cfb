"""BERT and its relatives, XLNet, and Transformer-XL, whose attention XLNet took over."""

from dataclasses import replace

from vramfit.models.families.family import Config, Family, Unmodelled, whole_number
from vramfit.models.families.llama import KEYS
from vramfit.models.spec import ModelSpec

_SHARED_KEYS = ("vocab_size", "max_length", "tied_embeddings")
_KEYS = {
    **{field: KEYS[field] for field in (*_SHARED_KEYS, "num_layers", "model_dim", "mlp_dim", "num_query_heads")},
    "activation": "hidden_act",
    "attention_dropout": "attention_probs_dropout_prob",
    "residual_dropout": "hidden_dropout_prob",
    "embedding_dropout": "hidden_dropout_prob",
    "token_types": "type_vocab_size",
}
_BERT = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "hidden_act": "gelu",
    "attention_probs_dropout_prob": 0.1,
    "hidden_dropout_prob": 0.1,
}
_ABSOLUTE_BERT = _BERT | {"position_embedding_type": "absolute"}
POST_NORM = {"norm": "layer", "block": "post_norm", "gated_mlp": False, "mlp_bias": True, "eager_attention": "plain"}
BERT_LIKE = POST_NORM | {
    "qkv_bias": True,
    "attention_output_bias": True,
    "embedding_norm": True,
    "positional_mask": True,
}
_ENCODER = {"architecture": "encoder", "head_bias": True, "use_cache": False}
_FEATURES = BERT_LIKE | _ENCODER | {"positions": "learned", "block": "post_norm_bert", "head_transform": True}
_EAGER_ONLY = {"supports_sdpa": False, "supports_flash_attention": False}
_SHIFTED = POST_NORM | _EAGER_ONLY | {"positions": "shifted", "output_dropout": True, "supports_checkpointing": False}
_DROPOUTS = dict.fromkeys(("residual_dropout", "embedding_dropout", "mlp_dropout"), "dropout")
_XL_KEYS = {"num_layers": "n_layer", "model_dim": "d_model", "mlp_dim": "d_inner", "num_query_heads": "n_head"}
_NO_LIMIT = 512  # XLNet and Transformer-XL have none; this is the length that `plan` goes up to

_LAYER = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "qkv": "attention.self.in_proj",
    "q_bias": "attention.self.q_bias",
    "v_bias": "attention.self.v_bias",
    "position_k": "attention.self.pos_proj",
    "position_q": "attention.self.pos_q_proj",
    "o": "attention.output.dense",
    "attention_output_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_output_norm": "output.LayerNorm",
}
_PREDICTIONS = ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder")
_TWO_LAYER_CLASSIFIER = ("classifier.dense", "classifier.out_proj")


def _names(
    base: str,
    mlm: tuple[str, str, str] = _PREDICTIONS,
    classifier: tuple[str, str] | None = None,
    layer: dict[str, str] = _LAYER,
    **others: str,
) -> dict[str, str]:
    return {
        "embed": f"{base}.embeddings.word_embeddings",
        "position_embed": f"{base}.embeddings.position_embeddings",
        "token_type_embed": f"{base}.embeddings.token_type_embeddings",
        "embed_norm": f"{base}.embeddings.LayerNorm",
        "embed_projection": f"{base}.embeddings_project",
        "layers": f"{base}.encoder.layer",
        **layer,
        **dict(zip(("head_dense", "head_norm", "head"), mlm, strict=True)),
        **dict(zip(("pooler", "classifier"), classifier or (f"{base}.pooler.dense", "classifier"), strict=True)),
        **others,
    }


def _bert(base: str) -> Family:
    return Family(
        _KEYS,
        _ABSOLUTE_BERT,
        fixed=_FEATURES | {"pooler": True},
        names=_names(base),
        heads_divide_width=True,
        unmodelled=("is_decoder", "add_cross_attention", "chunk_size_feed_forward", "use_task_id"),
        only_default=("position_embedding_type", "tie_word_embeddings"),
    )


def _read_disentangled(config: Config, spec: ModelSpec) -> Config:
    """Every published DeBERTa has both relative terms and no absolute positions, unlike the class's defaults."""
    terms = config.get("pos_att_type") or ()
    departures = {
        "relative_attention": not config.get("relative_attention"),
        "position_biased_input": config["position_biased_input"],
        "pos_att_type": not all(term in str(terms).lower() for term in ("c2p", "p2c")),
        "max_relative_positions": config.get("max_relative_positions") not in (None, -1, spec.max_length),
        "embedding_size": config.get("embedding_size") not in (None, spec.model_dim),
    }
    for key, departs in departures.items():
        if departs:
            raise Unmodelled.key(spec.name, config, key)
    return {}


_RELATIVE = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["c2p", "p2c"]}

FAMILIES = {
    "bert": _bert("bert"),
    "ernie": _bert("ernie"),
    # Its positions start after the padding token's index, so two rows of the table are never used.
    "roberta": replace(
        _bert("roberta"),
        defaults=_ABSOLUTE_BERT | {"vocab_size": 50265},
        fixed=_FEATURES | {"pooler": True, "positions": "learned_rows", "position_offset": 2},
        names=_names(
            "roberta",
            ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"),
            _TWO_LAYER_CLASSIFIER,
        ),
        read=lambda config, spec: {"max_length": spec.max_length - 2},
        write=lambda spec: {"max_position_embeddings": spec.max_length + 2},
    ),
    "electra": replace(
        _bert("electra"),
        keys=_KEYS | {"embedding_dim": "embedding_size"},
        defaults={
            **_ABSOLUTE_BERT,
            "embedding_size": 128,
            "hidden_size": 256,
            "intermediate_size": 1024,
            "num_attention_heads": 4,
        },
        fixed=_FEATURES,
        names=_names(
            "electra",
            ("generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head"),
            _TWO_LAYER_CLASSIFIER,
        ),
        read=lambda config, spec: {"embedding_dim": None} if spec.embedding_dim == spec.model_dim else {},
        write=lambda spec: {"embedding_size": spec.table_dim},
    ),
    "distilbert": Family(
        {field: KEYS[field] for field in (*_SHARED_KEYS, "attention_dropout")}
        | {"num_layers": "n_layers", "model_dim": "dim", "mlp_dim": "hidden_dim", "num_query_heads": "n_heads"}
        | {"activation": "activation", "residual_dropout": "dropout", "embedding_dropout": "dropout"},
        _BERT
        | {"n_layers": 6, "dim": 768, "hidden_dim": 3072, "n_heads": 12, "activation": "gelu"}
        | {"dropout": 0.1, "attention_dropout": 0.1},
        fixed=_FEATURES | {"block": "post_norm", "residual_dropout_on": "mlp"},
        names=_names(
            "distilbert",
            ("vocab_transform", "vocab_layer_norm", "vocab_projector"),
            ("pre_classifier", "classifier"),
            {role: f"attention.{role}_lin" for role in "qkv"}
            | {"o": "attention.out_lin", "attention_output_norm": "sa_layer_norm"}
            | {"up": "ffn.lin1", "down": "ffn.lin2", "mlp_output_norm": "output_layer_norm"},
            layers="distilbert.transformer.layer",
        ),
        heads_divide_width=True,
        unmodelled=("chunk_size_feed_forward",),
        spellings={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    ),
    "albert": replace(
        _bert("albert"),
        keys=_KEYS | {"embedding_dim": "embedding_size"},
        defaults={
            **_ABSOLUTE_BERT,
            **{"embedding_size": 128, "hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 64},
            **{"vocab_size": 30000, "hidden_act": "gelu_new", "num_hidden_groups": 1, "inner_group_num": 1},
            **{"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
        },
        fixed=_FEATURES
        | {"block": "post_norm", "residual_dropout_on": "attention", "pooler": True}
        | {"shared_layers": True, "supports_checkpointing": False},
        names=_names(
            "albert",
            ("predictions.dense", "predictions.LayerNorm", "predictions.decoder"),
            ("albert.pooler", "classifier"),
            {"mlp_output_norm": "full_layer_layer_norm"}
            | {"q": "attention.query", "k": "attention.key", "v": "attention.value", "o": "attention.dense"}
            | {"attention_output_norm": "attention.LayerNorm", "up": "ffn", "down": "ffn_output"},
            embed_projection="albert.encoder.embedding_hidden_mapping_in",
            layers="albert.encoder.albert_layer_groups.0.albert_layers",
        ),
        only_default=("position_embedding_type", "tie_word_embeddings", "num_hidden_groups", "inner_group_num"),
    ),
    "deberta": Family(
        {field: key for field, key in _KEYS.items() if field != "token_types"},
        _BERT | {"vocab_size": 50265, "type_vocab_size": 0, "position_biased_input": True, "legacy": True},
        fixed=_FEATURES
        | _EAGER_ONLY
        | {"norm": "layer_deberta", "positions": "disentangled"}
        | {"fused_qkv": True, "qkv_split": "by_head", "qkv_bias": False},
        names=_names("deberta", classifier=("pooler.dense", "classifier"))
        | {"relative_embed": "deberta.encoder.rel_embeddings"},
        read=_read_disentangled,
        write=lambda spec: _RELATIVE,
        heads_divide_width=True,
        unmodelled=("talking_head", "type_vocab_size"),
        only_default=("legacy", "tie_word_embeddings"),
    ),
    "xlnet": Family(
        _XL_KEYS
        | _DROPOUTS
        | {field: KEYS[field] for field in ("vocab_size", "tied_embeddings")}
        | {"activation": "ff_activation", "attention_dropout": "dropout"},
        {"n_layer": 24, "d_model": 1024, "d_inner": 4096, "n_head": 16, "vocab_size": 32000, "dropout": 0.1}
        | {"ff_activation": "gelu", "tie_word_embeddings": True, "attn_type": "bi"},
        fixed=_SHIFTED | _ENCODER | {"max_length": _NO_LIMIT},
        names={
            "mask_embed": "transformer.mask_emb",
            "embed": "transformer.word_embedding",
            "layers": "transformer.layer",
            **{role: f"rel_attn.{role}" for role in "qkvo"},
            "position_k": "rel_attn.r",
            "position_bias": "rel_attn.r_r_bias",
            "segment_bias": "rel_attn.r_s_bias",
            "q_bias": "rel_attn.r_w_bias",
            "segment_embed": "rel_attn.seg_embed",
            "attention_output_norm": "rel_attn.layer_norm",
            "mlp_output_norm": "ff.layer_norm",
            "up": "ff.layer_1",
            "down": "ff.layer_2",
            "head": "lm_loss",
            "pooler": "sequence_summary.summary",
            "classifier": "logits_proj",
        },
        heads_divide_width=True,
        unmodelled=("use_mems_train", "bi_data", "chunk_size_feed_forward"),
        only_default=("attn_type",),
    ),
    "transfo-xl": Family(
        _XL_KEYS
        | _DROPOUTS
        | {"head_size": "d_head", "vocab_size": "vocab_size", "attention_dropout": "dropatt"}
        | {"vocab_cutoffs": "cutoffs"},
        {"n_layer": 18, "d_model": 1024, "d_inner": 4096, "n_head": 16, "d_head": 64, "vocab_size": 267735}
        | {"dropout": 0.1, "mem_len": 1600, "cutoffs": [20000, 40000, 200000], "div_val": 4},
        fixed=_SHIFTED | {"activation": "relu", "tied_embeddings": True, "use_cache": False, "max_length": _NO_LIMIT},
        names={
            "embed": "transformer.word_emb.emb_layers",
            "embed_projection": "transformer.word_emb.emb_projs",
            "layers": "transformer.layers",
            "qkv": "dec_attn.qkv_net",
            "o": "dec_attn.o_net",
            "attention_output_norm": "dec_attn.layer_norm",
            "position_bias": "dec_attn.r_r_bias",
            "q_bias": "dec_attn.r_w_bias",
            "position_k": "dec_attn.r_net",
            "up": "pos_ff.CoreNet.0",
            "down": "pos_ff.CoreNet.3",
            "mlp_output_norm": "pos_ff.layer_norm",
            "head": "crit.out_layers",
            "head_dense": "crit.out_projs.0",
            "cluster_head": "crit.cluster_weight",
        },
        read=lambda config, spec: {"memory_length": whole_number(config, "mem_len"), "fused_qkv": True},
        write=lambda spec: {"mem_len": spec.memory_length},
        unmodelled=("pre_lnorm",),
        only_default=("div_val",),
        dropped=True,
    ),
}
