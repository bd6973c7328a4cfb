"""What each layer of a model is. A spec file holds patterns, and the layers derive from them."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from vramfit.models.spec import ModelSpec

Mixer = Literal["attention", "latent", "delta_net", "convolution", "mamba", "none"]
Attention = Literal["llama", "general", "gemma4", "xlnet", "deberta"]
Mlp = Literal["dense", "experts", "both", "none"]
Keys = Literal["own", "shares", "reuses"]

MIXER_LETTERS: dict[str, Mixer] = {
    "a": "attention",
    "d": "delta_net",
    "c": "convolution",
    "m": "mamba",
    "p": "none",
    "e": "none",
}


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Layers that are equal allocate the same tensors, so the engine runs only one of them."""

    mixer: Mixer  # what lets tokens see each other
    attention: Attention  # whose code it is, where the mixer is attention
    mlp: Mlp
    slides: bool  # it attends within `sliding_window`
    rotates: bool
    crosses: bool  # it also attends to an encoder's output
    keys: Keys  # whether it hands its keys and values up, or takes those of a lower layer
    sizes: ModelSpec  # the model's spec, with this layer's own widths


def _letter(pattern: str, index: int) -> str:
    return pattern[index % len(pattern)]


def _slides(spec: ModelSpec, index: int) -> bool:
    return spec.sliding_window is not None and _letter(spec.layer_pattern, index) == "s"


def _rotates(spec: ModelSpec, index: int) -> bool:
    return spec.positions == "rotary" and _letter(spec.rotary_pattern, index) == "r"


def _attention(spec: ModelSpec, index: int) -> Attention:
    if spec.positions in ("shifted", "disentangled"):
        return "xlnet" if spec.positions == "shifted" else "deberta"
    if spec.block == "gemma4":
        return "gemma4"
    adds = (spec.fused_qkv, spec.qk_norm != "none", spec.query_scale, spec.position_buckets, spec.attention_gate)
    is_plain = not any(adds) and spec.eager_attention != "sinks" and spec.architecture != "encoder_decoder"
    return "llama" if is_plain and _rotates(spec, index) else "general"


def _mlp(spec: ModelSpec, index: int) -> Mlp:
    if spec.block == "one_branch":
        letter = _letter(spec.mixer_pattern, index)
        return "dense" if letter == "p" else "experts" if letter == "e" else "none"
    if not spec.num_experts or index < spec.dense_layers or (index + 1) % spec.experts_every:
        return "dense"
    return "both" if spec.block == "gemma4" else "experts"


def _keys(spec: ModelSpec, index: int) -> Keys:
    """The last layer of each kind below the reusing ones shares, even where there are none."""
    first = spec.num_layers - spec.kv_shared_layers
    if index >= first:
        return "reuses"
    if (
        spec.block != "gemma4"
        or spec.architecture != "decoder"
        or any(_slides(spec, index) == _slides(spec, up) for up in range(index + 1, first))
    ):
        return "own"
    return "shares"


@lru_cache(maxsize=1024)
def _sizes(spec: ModelSpec, mlp: Mlp, slides: bool, reuses: bool) -> ModelSpec:
    if mlp == "dense" and spec.dense_mlp_dim:
        spec = replace(spec, mlp_dim=spec.dense_mlp_dim)
    if reuses and spec.double_wide_mlp:
        spec = replace(spec, mlp_dim=2 * spec.mlp_dim)
    if slides:
        return replace(spec, keys_are_values=False) if spec.keys_are_values else spec
    if spec.full_head_size or spec.full_kv_heads:
        size, heads = spec.full_head_size or spec.head_size, spec.full_kv_heads or spec.num_kv_heads
        return replace(spec, head_size=size, num_kv_heads=heads)
    return spec


def _layer(spec: ModelSpec, index: int) -> LayerSpec:
    mixer, mlp, keys = MIXER_LETTERS[_letter(spec.mixer_pattern, index)], _mlp(spec, index), _keys(spec, index)
    return LayerSpec(
        mixer="latent" if mixer == "attention" and spec.latent else mixer,
        attention=_attention(spec, index),
        mlp=mlp,
        slides=_slides(spec, index),
        rotates=_rotates(spec, index),
        crosses=index >= spec.encoder_layers,
        keys=keys,
        sizes=_sizes(spec, mlp, _slides(spec, index), keys == "reuses"),
    )


@lru_cache(maxsize=256)
def layers_of(spec: ModelSpec) -> tuple[LayerSpec, ...]:
    return tuple(_layer(spec, index) for index in range(spec.num_layers))
