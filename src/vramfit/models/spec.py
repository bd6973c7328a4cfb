"""A model's shape and architecture, as data. The defaults are Llama's."""

from dataclasses import dataclass, field
from typing import Any, Literal

from marshmallow.validate import Range

from vramfit.errors import VramfitError

MAX_LAYERS = 1024
MAX_WIDTH = 2**24


def _count(most: int = MAX_WIDTH, **default: Any) -> Any:
    return field(metadata={"validate": Range(1, most)}, **default)


def _probability() -> Any:
    return field(default=0.0, metadata={"validate": Range(0, 1, max_inclusive=False)})


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """The SigLIP encoder of a multimodal checkpoint. Text never passes through it, but it is loaded."""

    num_layers: int = _count(MAX_LAYERS)
    model_dim: int = _count()
    mlp_dim: int = _count()
    num_heads: int = _count()
    image_size: int = _count(2**16)
    patch_size: int = _count(2**16)
    num_channels: int = _count(2**8, default=3)

    def __post_init__(self) -> None:
        if self.patch_size > self.image_size:
            raise VramfitError(f"patch_size ({self.patch_size}) must be at most image_size ({self.image_size}).")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    model_type: str = "llama"  # transformers' name for the family
    hub_id: str | None = None
    source: str | None = None  # where the shapes were read
    aliases: tuple[str, ...] = ()  # other Hub ids with the same shapes

    num_layers: int = _count(MAX_LAYERS)
    model_dim: int = _count()
    mlp_dim: int = _count()  # the width of one projection: gate and up each have this many rows
    num_query_heads: int = _count()
    num_kv_heads: int = _count()
    head_size: int = _count()
    vocab_size: int = _count()
    max_length: int = _count(2**30)
    tied_embeddings: bool = False

    architecture: Literal["decoder", "encoder", "encoder_decoder"] = "decoder"
    # rms: scaled in the input's dtype. rms_gemma: scaled by 1 + weight in fp32.
    norm: Literal["rms", "rms_gemma"] = "rms"
    # sandwich: a second norm on the output of attention and of the MLP.
    block: Literal["pre_norm", "sandwich"] = "pre_norm"
    qk_norm: Literal["none", "head"] = "none"
    activation: Literal["silu", "gelu", "gelu_tanh", "gelu_new", "relu"] = "silu"
    gated_mlp: bool = True
    fused_qkv: bool = False
    fused_gate_up: bool = False
    # Set where the code rotates a leading slice of each head and joins the rest back, even if it is empty.
    rotary_dim: int | None = _count(default=None)
    rotary_tables: int = _count(2, default=1)  # two where sliding and full layers have their own

    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False

    sliding_window: int | None = _count(2**30, default=None)
    # One letter a layer, repeated as needed: s slides, f attends in full.
    layer_pattern: str = "s"

    attention_dropout: float = _probability()
    residual_dropout: float = _probability()

    # Only whether these steps exist affects memory, not their values.
    attention_softcap: bool = False
    logit_softcap: bool = False
    embedding_scale: bool = False  # inside the embedding module
    input_scale: bool = False  # after it
    residual_scale: bool = False
    logit_scale: bool = False

    supports_sdpa: bool = True  # the class's _supports_sdpa in the newest transformers
    use_cache: bool = True  # the config asks the forward pass to fill a key-value cache
    checkpoint_dtype: Literal["bf16", "fp16", "fp32"] | None = None  # of the saved weights, where the config says
    prequantized: bool = False  # the saved weights are already in bitsandbytes' format
    vision_tower: VisionTower | None = None

    def __post_init__(self) -> None:
        if self.num_query_heads % self.num_kv_heads:
            raise VramfitError(
                f"num_query_heads ({self.num_query_heads}) must be a multiple of num_kv_heads ({self.num_kv_heads})."
            )
        if not self.layer_pattern or set(self.layer_pattern) - {"s", "f"}:
            raise VramfitError("layer_pattern must be made of the letters s (sliding) and f (full).")
        if self.rotary_dim and self.rotary_dim > self.head_size:
            raise VramfitError(f"rotary_dim ({self.rotary_dim}) must be at most head_size ({self.head_size}).")
        if self.fused_gate_up and not self.gated_mlp:
            raise VramfitError("fused_gate_up needs gated_mlp. Set both, or neither.")

    def slides(self, layer: int) -> bool:
        return self.sliding_window is not None and self.layer_pattern[layer % len(self.layer_pattern)] == "s"
