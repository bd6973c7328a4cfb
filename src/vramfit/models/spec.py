"""A model's shape and architecture, as data. The defaults are Llama's."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from marshmallow.validate import Range

from vramfit.models.parts import MAX_LAYERS, AudioTower, Latent, Recurrent, VisionTower, count

MAX_EXPERTS = 1024


def _probability() -> Any:
    return field(default=0.0, metadata={"validate": Range(0, 1, max_inclusive=False)})


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    model_type: str = "llama"  # transformers' name for the family
    text_type: str | None = None  # that of the language model inside it, where the family has a choice
    hub_id: str | None = None
    source: str | None = None  # where the shapes were read
    aliases: tuple[str, ...] = ()  # other Hub ids with the same shapes

    num_layers: int = count(MAX_LAYERS)
    model_dim: int = count()
    mlp_dim: int = count()  # the width of one projection: gate and up each have this many rows
    num_query_heads: int = count()
    num_kv_heads: int = count()
    head_size: int = count()
    vocab_size: int = count()
    max_length: int = count(2**30)
    tied_embeddings: bool = False

    architecture: Literal["decoder", "encoder", "encoder_decoder"] = "decoder"
    decoder_layers: int | None = count(MAX_LAYERS, default=None)  # an encoder-decoder's top layers
    shared_layers: bool = False  # every layer runs the same weights

    # docs/reference.md says what each of these choices computes. Where one bears a family's name, it differs from its
    # namesake in the order of its steps, and so in what is alive at once.
    norm: Literal["rms", "rms_gemma", "rms_fp32", "rms_t5", "rms_gemma4", "layer", "layer_deberta"] = "rms"
    block: Literal[
        "pre_norm",
        "pre_norm_gpt2",
        "pre_norm_t5",
        "sandwich",
        "output_norm",
        "parallel",
        "parallel_norms",
        "post_norm",
        "post_norm_bart",
        "post_norm_bert",
        "gemma4",
        "one_branch",
    ] = "pre_norm"
    qk_norm: Literal["none", "head", "whole", "unscaled"] = "none"
    activation: Literal[
        "silu", "gelu", "gelu_tanh", "gelu_new", "gelu_fast", "quick_gelu", "relu", "relu2", "clamped_swiglu"
    ] = "silu"
    gated_mlp: bool = True
    fused_qkv: bool = False
    qkv_split: Literal["slices", "blocks", "by_head"] = "slices"
    fused_gate_up: bool = False
    conv1d: bool = False  # the layers' projections keep their weights as inputs × outputs
    eager_attention: Literal["fp32_softmax", "plain", "narrowed", "fp32_scores", "banded", "sinks"] = "fp32_softmax"

    num_experts: int | None = count(MAX_EXPERTS, default=None)
    experts_per_token: int = count(MAX_EXPERTS, default=1)
    routing: Literal[
        "narrowed",
        "fp32",
        "plain",
        "chosen",
        "sigmoid",
        "sigmoid_fp32",
        "wide_softmax",
        "wide_sigmoid",
        "normed",
        "every",
    ] = "narrowed"
    router_bias: bool = False  # a buffer that sways the choice of experts
    dense_layers: int = count(MAX_LAYERS, least=0, default=0)  # the bottom ones, which have no experts
    experts_every: int = count(MAX_LAYERS, default=1)  # above those, every n-th layer has them
    dense_mlp_dim: int | None = count(default=None)  # of a dense MLP in a model with experts
    shared_expert_dim: int | None = count(default=None)  # an MLP that every token passes, beside the experts
    shared_expert_gate: bool = False
    expert_input_dim: int | None = count(default=None)  # set where tokens are narrowed on their way to the experts
    linear_experts: bool = False  # each expert is an MLP of linear layers in every release
    router_loss: bool = False  # the config gives the load-balancing loss a weight

    # One letter a layer, repeated as needed: a attends, d is a gated delta net, c a short convolution, m Mamba-2.
    # A block with one branch also has p for a dense MLP and e for experts.
    mixer_pattern: str = "a"
    recurrent: Recurrent | None = None
    latent: Latent | None = None
    attention_gate: bool = False  # the query's projection also makes a gate for the output
    query_scale: bool = False  # by position, after the rotation

    # Gemma 4
    full_head_size: int | None = count(default=None)  # in the layers that do not slide
    full_kv_heads: int | None = count(default=None)
    keys_are_values: bool = False  # those layers have no projection for values
    kv_shared_layers: int = count(MAX_LAYERS, least=0, default=0)  # the top ones reuse lower keys and values
    double_wide_mlp: bool = False  # and have this in return
    layer_input_dim: int | None = count(default=None)  # each layer has an embedding of its own
    layer_input_vocab: int | None = count(default=None)

    positions: Literal["rotary", "learned", "learned_rows", "buckets", "disentangled", "shifted"] = "rotary"
    rotary_style: Literal["halves", "fp32", "pairs", "chunks", "alternate", "complex", "widened"] = "halves"
    rotary_by_row: bool = False  # each sequence has tables of its own, for the rows and columns of its images
    # Set where the code rotates a leading slice of each head and joins the rest back, even if it is empty.
    rotary_dim: int | None = count(default=None)
    rotary_tables: int = count(2, default=1)  # two where sliding and full layers have their own
    rotary_pattern: str = "r"  # one letter a layer, repeated as needed: r rotates, n does not
    position_offset: int = count(least=0, default=0)  # rows of a learned table beyond max_length
    position_buckets: int | None = count(default=None)
    memory_length: int = count(least=0, default=0)  # earlier states that each layer also attends to

    embedding_dim: int | None = count(default=None)  # set where the tables are projected to model_dim
    embedding_norm: bool = False
    token_types: int | None = count(default=None)
    vocab_cutoffs: tuple[int, ...] = ()  # an adaptive vocabulary: each cluster is a quarter as wide as the last
    pooler: bool = False  # the model has one even without a task head
    head_transform: bool = False  # a projection, an activation and a norm before the head

    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False

    sliding_window: int | None = count(2**30, default=None)
    # One letter a layer, repeated as needed: s slides, f attends in full.
    layer_pattern: str = "s"

    attention_dropout: float = _probability()
    residual_dropout: float = _probability()
    residual_dropout_on: Literal["both", "attention", "mlp"] = "both"
    embedding_dropout: float = _probability()
    mlp_dropout: float = _probability()  # after the activation

    # Only whether these steps exist affects memory, not their values.
    attention_softcap: bool = False
    logit_softcap: bool = False
    embedding_scale: bool = False  # inside the embedding module
    input_scale: bool = False  # after it
    residual_scale: bool = False
    output_dropout: bool = False  # embedding_dropout again, after the last layer
    output_scale: bool = False  # before the head
    logit_scale: bool = False
    logit_offset: bool = False  # a buffer, added to the logits

    # What the class does in transformers.
    supports_sdpa: bool = True  # in the newest release
    supports_flash_attention: bool = True
    supports_checkpointing: bool = True
    causal_buffer: Literal["none", "model", "layers"] = "none"  # who keeps a max_length² mask
    kept_from_fp16: Literal["none", "norms", "mlp_output"] = "none"  # _keep_in_fp32_modules
    positional_mask: bool = False  # layers take the mask by position, so a reentrant checkpoint frees it sooner

    use_cache: bool = True  # the config asks the forward pass to fill a key-value cache
    checkpoint_dtype: Literal["bf16", "fp16", "fp32", "mxfp4"] | None = None  # of the saved weights, if known
    prequantized: bool = False  # the saved weights are already quantized
    unquantized: tuple[str, ...] = ()  # the modules that such a checkpoint skips, as its config names them
    dynamic: bool = False  # it skips some, and which ones is not known
    published_bytes: int | None = count(2**50, default=None)  # the size of such a checkpoint
    vision_tower: VisionTower | None = None
    audio_tower: AudioTower | None = None
    images_look_ahead: bool = False  # an image's tokens all see each other, which takes a mask

    def __hash__(self) -> int:
        """Specs key many caches, and a few fields tell them apart well enough."""
        return hash((self.name, self.num_layers, self.model_dim, self.mlp_dim, self.vocab_size))

    @property
    def encoder_layers(self) -> int:
        """The layers that run on the input: all of them, unless the model is an encoder-decoder."""
        return self.num_layers - (self.decoder_layers or 0)

    @property
    def table_dim(self) -> int:
        return self.embedding_dim or self.model_dim

    @property
    def word_clusters(self) -> list[tuple[int, int]]:
        """The rows and the width of each table of an adaptive vocabulary."""
        ends = pairwise((0, *self.vocab_cutoffs, self.vocab_size))
        return [(end - start, max(1, self.model_dim // 4**index)) for index, (start, end) in enumerate(ends)]

    @property
    def rotary_share(self) -> float:
        """The partial_rotary_factor that gives rotary_dim, once it is rounded down."""
        dim = self.rotary_dim or self.head_size
        return (
            dim / self.head_size
            if int(self.head_size * (dim / self.head_size)) == dim
            else (dim + 0.5) / self.head_size
        )

    @property
    def has_final_norm(self) -> bool:
        return not self.block.startswith("post_norm")

    @property
    def has_bare_projections(self) -> bool:
        """XLNet's attention multiplies by parameters, not linear layers, so it is never quantized or adapted."""
        return self.positions == "shifted" and not self.fused_qkv

    @property
    def has_separate_experts(self) -> bool:
        """Whether transformers 4 builds each expert as an MLP of linear layers. Some families always stacked them."""
        stacked = self.mlp_bias or self.activation == "clamped_swiglu" or self.routing in ("every", "normed")
        return bool(self.num_experts) and (self.linear_experts or not stacked)

    @property
    def scans(self) -> bool:
        """Whether some layers carry a state along the sequence."""
        return bool(set(self.mixer_pattern) & set("dm"))
