"""The modules of a spec that hold weights, under transformers' names and in its order."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Literal

from vramfit.models.spec import ModelSpec

Kind = Literal["linear", "embedding", "norm", "tensor"]  # tensor: a bare parameter or a convolution


@dataclass(frozen=True)
class Module:
    role: str  # what the layers call it, whatever the family does
    path: str  # the end of its dotted name, which is what peft matches
    kind: Kind
    group: Literal["embedding", "attention", "mlp", "head", "other"]
    shape: tuple[int, ...]  # of the weight: outputs × inputs, or rows × width
    bias: bool = False
    tied: bool = False  # the weight is the embedding's

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parameters(self) -> int:
        return (0 if self.tied else prod(self.shape)) + (self.shape[0] if self.bias else 0)

    def matches(self, target: str) -> bool:
        """peft's check_target_module_exists, for a list of names."""
        return self.path == target or self.path.endswith("." + target)


@dataclass(frozen=True)
class Modules:
    before: tuple[Module, ...]
    layer: tuple[Module, ...]  # each of the `num_layers`
    after: tuple[Module, ...]
    num_layers: int
    unused: tuple[tuple[Module, int], ...] = ()  # loaded but never run on text, each with its count

    def counted(self) -> list[tuple[Module, int]]:
        """Each distinct module, with how many of it the model has."""
        return [
            *self.unused,
            *((module, 1) for module in self.before),
            *((module, self.num_layers) for module in self.layer),
            *((module, 1) for module in self.after),
        ]


def _norm(role: str, path: str, width: int) -> Module:
    return Module(role, path, "norm", "other", (width,))


def _attention(spec: ModelSpec) -> list[Module]:
    def linear(role: str, outputs: int, inputs: int, bias: bool) -> Module:
        return Module(role, f"self_attn.{role}_proj", "linear", "attention", (outputs, inputs), bias)

    q_dim, kv_dim = spec.num_query_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    output = linear("o", spec.model_dim, q_dim, spec.attention_output_bias)
    if spec.fused_qkv:
        modules = [output, linear("qkv", q_dim + 2 * kv_dim, spec.model_dim, spec.qkv_bias)]
    else:
        widths = {"q": q_dim, "k": kv_dim, "v": kv_dim}
        modules = [linear(role, width, spec.model_dim, spec.qkv_bias) for role, width in widths.items()]
        modules.append(output)
    if spec.qk_norm == "head":
        modules += [_norm(role, f"self_attn.{role}", spec.head_size) for role in ("q_norm", "k_norm")]
    return modules


def _mlp(spec: ModelSpec) -> list[Module]:
    def linear(role: str, outputs: int, inputs: int) -> Module:
        return Module(role, f"mlp.{role}_proj", "linear", "mlp", (outputs, inputs), spec.mlp_bias)

    if spec.fused_gate_up:
        inputs = [linear("gate_up", 2 * spec.mlp_dim, spec.model_dim)]
    else:
        roles = ("gate", "up") if spec.gated_mlp else ("up",)
        inputs = [linear(role, spec.mlp_dim, spec.model_dim) for role in roles]
    return [*inputs, linear("down", spec.model_dim, spec.mlp_dim)]


def _layer_norms(spec: ModelSpec) -> list[Module]:
    if spec.block == "sandwich":
        paths = {
            "attention_norm": "input_layernorm",
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
    else:
        paths = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    return [_norm(role, path, spec.model_dim) for role, path in paths.items()]


def _vision(spec: ModelSpec) -> list[tuple[Module, int]]:
    """SiglipVisionModel without its pooling head, and Gemma3MultiModalProjector."""
    if (tower := spec.vision_tower) is None:
        return []
    width, patch, layers = tower.model_dim, tower.patch_size, tower.num_layers
    positions = (tower.image_size // patch) ** 2

    def module(path: str, kind: Kind, *shape: int, bias: bool = True) -> Module:
        return Module("vision_" + path.rpartition(".")[2], path, kind, "other", shape, bias)

    return [
        (module("embeddings.patch_embedding", "tensor", width, tower.num_channels, patch, patch), 1),
        (module("embeddings.position_embedding", "embedding", positions, width, bias=False), 1),
        (module("layer_norm1", "norm", width), layers),
        *((module(f"self_attn.{name}_proj", "linear", width, width), layers) for name in ("k", "v", "q", "out")),
        (module("layer_norm2", "norm", width), layers),
        (module("mlp.fc1", "linear", tower.mlp_dim, width), layers),
        (module("mlp.fc2", "linear", width, tower.mlp_dim), layers),
        (module("post_layernorm", "norm", width), 1),
        (module("multi_modal_projector.mm_input_projection_weight", "tensor", width, spec.model_dim, bias=False), 1),
        (module("multi_modal_projector.mm_soft_emb_norm", "norm", width, bias=False), 1),
    ]


@lru_cache(maxsize=256)
def modules_of(spec: ModelSpec) -> Modules:
    table = (spec.vocab_size, spec.model_dim)
    decoder = "language_model" if spec.vision_tower else "model"
    return Modules(
        before=(Module("embed", f"{decoder}.embed_tokens", "embedding", "embedding", table),),
        layer=(*_attention(spec), *_mlp(spec), *_layer_norms(spec)),
        after=(
            _norm("final_norm", f"{decoder}.norm", spec.model_dim),
            Module("head", "lm_head", "linear", "head", table, tied=spec.tied_embeddings),
        ),
        num_layers=spec.num_layers,
        unused=tuple(_vision(spec)),
    )


def count_parameters(spec: ModelSpec) -> int:
    return sum(module.parameters * count for module, count in modules_of(spec).counted())
