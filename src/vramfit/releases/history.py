"""How each family's modeling code differed in earlier releases of transformers.

The boundaries were read from the last patch of every minor release.
"""

from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

from vramfit.releases.behaviours import is_within

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "gemma", "gemma2", "phi3", "mixtral", "olmo2")
_GEMMA3 = ("gemma3", "gemma3_text")
_LIKE_BERT = ("bert", "ernie", "roberta", "electra", "distilbert", "albert", "deberta", "bart")
_DELTA_NETS = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_NEWER = (*_DELTA_NETS, "deepseek_v2", "deepseek_v3", "glm4_moe", "qwen3_vl_moe", "lfm2", "lfm2_moe", "llama4")
_STILL = "99.0"  # no release has changed it


def _until(release: str = "", *families: str, since: str = "0.0", **others: str) -> Any:
    """True of `families` before `release`, and of each of `others` before its own."""
    return field(metadata={"since": since, "before": dict.fromkeys(families, release) | others})


@dataclass(frozen=True)
class History:
    # The peak model follows later code than this release's, so the estimate is in doubt.
    is_written_otherwise: bool = _until(
        "5.5",
        *_LIKE_BERT,
        gptj="5.27",
        xlnet="5.27",
        t5="5.27",
        gpt2="4.48",
        gpt_neox="4.49",
        gpt_bigcode="4.54",
        nemotron_h="5.18",
        **dict.fromkeys(_NEWER, "5.0"),
    )
    flash_path_is_followed: bool = _until("4.54", "gpt_bigcode")  # even so, and measured runs bear that out
    # Its tower masks one row of all the patches, so SDPA falls back to scores of their number squared.
    tower_masks_all_patches: bool = _until("4.54", "qwen2_vl", "qwen2_5_vl")
    tower_positions_are_one_hot: bool = _until("5.10", "gemma4")
    # Weights and buffers
    head_has_former_name: bool = _until("5.14", "gpt_neox")  # so it loads first
    quantizing_keeps_modules_wide: bool = _until("5.0", "gpt_oss")  # _keep_in_fp32_modules, whatever the dtype
    layers_keep_rotary_frequencies: bool = _until("4.48", *_LLAMA_LIKE, gpt_neox="4.49")
    layers_keep_rotary_tables: bool = _until(
        llama="4.41", mistral="4.42", qwen2="4.45", gpt_neox="4.45", mixtral="4.48"
    )
    layers_keep_causal_mask: bool = _until(gptj="4.45", gpt_neox="4.49", gpt2="5.2")
    layers_keep_masked_bias: bool = _until(gptj="4.45", gpt_neox="4.49", gpt2="5.0", gpt_neo="5.0")

    # The model and its layers
    scales_outside_embedding: bool = _until("5.4", "gemma", "gemma2")
    layers_make_rotary_tables: bool = _until("4.48", *_LLAMA_LIKE, llama="4.43", qwen2="4.45", gpt_neox="4.45")
    layers_take_both_rotary_tables: bool = _until("5.0", *_GEMMA3)
    layers_make_sliding_mask: bool = _until("4.53", "gemma2", *_GEMMA3)
    attention_is_in_line: bool = _until("4.48", *_LLAMA_LIKE, "granite")
    attention_output_stays_bound: bool = _until("4.48", "phi3", llama4=_STILL, llama4_text=_STILL)
    layers_return_attention_weights: bool = _until("5.4", "gpt_bigcode", since="4.54")
    masks_stay_additive: bool = _until("5.2", "gpt_neo")
    probabilities_stay_wide: bool = _until("5.0", "gpt_oss")
    rotates_whole_heads: bool = _until("4.49", "phi3")
    ignores_checkpointing: bool = _until("5.0", "gpt_bigcode", since="4.54")

    takes_fused_gated_norm: bool = _until("5.15", *_DELTA_NETS)  # flash-linear-attention's, if that is installed
    inverts_row_by_row: bool = _until("5.17", *_DELTA_NETS)

    # The cache
    trains_without_cache: bool = _until("5.0", "gemma2", *_GEMMA3, since="4.45")
    # accelerate then upcasts it to fp32.
    returns_cache_as_tuples: bool = _until(
        "4.48", *_LLAMA_LIKE, "granite", gpt_neox="4.49", gpt_neo="4.54", gpt2="4.56"
    )
    caches_expanded_latents: bool = _until("5.15", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "mistral4")
    caches_whole_projection: bool = _until("4.53", "gpt_bigcode")  # even under checkpointing

    # The loss
    loss_keeps_logit_dtype: bool = _until("4.48.3", "gpt2", "gpt_bigcode", gpt_neox="4.49")
    upcasts_logits_for_loss: bool = _until("4.48", "mistral", "granite", gemma3="5.17", gpt_neo="5.0", nemotron_h="6.0")
    narrows_logits_after_loss: bool = _until("5.0", "gpt_neo")


@lru_cache(maxsize=256)
def history_of(model_type: str, transformers: str) -> History:
    def holds(since: str, before: dict[str, str]) -> bool:
        return model_type in before and is_within(transformers, since, before[model_type])

    return History(**{each.name: holds(**each.metadata) for each in fields(History)})
