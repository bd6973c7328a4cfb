"""An attention module: its projections, positions and cache, around one of the attention functions."""

from dataclasses import dataclass
from typing import NamedTuple

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import FLASH
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.attention import relative
from vramfit.peak_model.layers.attention.functions import attend, flash_input
from vramfit.peak_model.layers.attention.heads import repeat_heads, split_heads
from vramfit.peak_model.layers.attention.rotary import rotary_tables, rotate
from vramfit.peak_model.layers.attention.variants import cached, gemma4_heads, scaled_by_position
from vramfit.peak_model.layers.network import Group, Weights
from vramfit.peak_model.layers.norms import normalize, normalize_unscaled
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project


class Attended(NamedTuple):
    output: Tensor  # as tokens, before the output projection
    weights: Tensor | None
    inputs: tuple[Tensor | None, ...]  # what the module's variables still hold
    bias: Tensor | None = None


def attention(
    spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, dropout: float = 0, memory: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """LlamaAttention.forward: the projected output, and the attention weights where they exist."""
    return project_output(
        spec, layer["cross_o" if memory else "o"], [attend_to(spec, layer, positions, x, memory)], dropout
    )


def project_output(
    spec: ModelSpec, projection: Weights, attended: list[Attended], dropout: float
) -> tuple[Tensor, Tensor | None]:
    """`attended` holds one, and is emptied, so that the unprojected output can die here."""
    output, weights, inputs, _ = attended.pop()
    if spec.eager_attention == "banded":  # GPTNeoFlashAttention2 returns its output in place of the weights
        weights = weights or output
    with keep_alive(inputs):
        output = (relative.project_heads if spec.has_bare_projections else project)(projection, output)
        return ops.dropout(output, dropout), None if output.tape.history.attention_is_in_line else weights


def attend_to(
    spec: ModelSpec,
    layer: Group,
    positions: Positions,
    x: Tensor,
    memory: Tensor | None = None,
    bias: Tensor | None = None,
) -> Attended:
    """From x to itself, or to `memory`."""
    if layer.spec.attention == "general":
        return _general(spec, layer, positions, x, memory, bias)
    return _SELF_ATTENTION[layer.spec.attention](spec, layer, positions, x)


@dataclass
class _Heads:
    """A module's variables. Each step rebinds them, so that the tensors it replaces die when they really do."""

    fused: Tensor | None  # the one projection's output, or the gate
    q: Tensor
    k: Tensor
    v: Tensor
    kept: tuple[Tensor, ...] = ()

    def attended(self, output: Tensor, weights: Tensor | None, bias: Tensor | None = None) -> Attended:
        return Attended(output, weights, (self.fused, self.q, self.k, self.v, *self.kept), bias)


def _llama(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Attended:
    heads = _Heads(
        fused=None,
        q=split_heads(project(layer["q"], x), spec.num_query_heads, spec.head_size),
        k=split_heads(project(layer["k"], x), spec.num_kv_heads, spec.head_size),
        v=split_heads(project(layer["v"], x), spec.num_kv_heads, spec.head_size),
    )
    _rotate(spec, heads, positions)
    _prepare(spec, heads, positions)
    return heads.attended(*attend(spec, heads.q, heads.k, heads.v, positions.mask, None, None))


def _rotate(spec: ModelSpec, heads: _Heads, positions: Positions) -> None:
    tables = positions.rotary or rotary_tables(spec, heads.v, heads.v.shape[2])
    heads.q, heads.k, heads.kept = rotate(spec, heads.q, heads.k, tables)
    if not heads.v.tape.history.layers_keep_rotary_tables:  # else the rotation takes its own rows of the buffers
        heads.kept += tables


def _prepare(spec: ModelSpec, heads: _Heads, positions: Positions) -> None:
    """Fills the cache. Older releases also make the attention function's copies here, in place of the originals."""
    tape = heads.q.tape
    heads.k, heads.v = cached(positions, heads.k, heads.v)
    if tape.history.attention_is_in_line and tape.run.attention in FLASH:
        heads.q = flash_input(heads.q)
        heads.k = flash_input(heads.k)
        heads.v = flash_input(heads.v)
    elif tape.history.attention_is_in_line:
        heads.k = repeat_heads(heads.k, spec.num_query_heads)
        heads.v = repeat_heads(heads.v, spec.num_query_heads)


def _general(
    spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, memory: Tensor | None, bias: Tensor | None
) -> Attended:
    """Llama's, with what other families add: one fused projection, norms, scales, a bias, sinks or a gate."""
    heads = _Heads(*(_fused_heads(spec, layer, x) if spec.fused_qkv else _separate_heads(spec, layer, x, memory)))
    if spec.qk_norm == "head" and not memory and not _norms_in_line(spec):
        heads.q = normalize(spec, layer["q_norm"], heads.q)
        heads.k = normalize(spec, layer["k_norm"], heads.k)
    if not memory and layer.spec.rotates:
        _rotate(spec, heads, positions)
        if spec.qk_norm == "unscaled":
            heads.q = normalize_unscaled(heads.q)
            heads.k = normalize_unscaled(heads.k)
    if spec.query_scale and not (layer.spec.rotates and spec.rotary_style == "complex"):
        heads.q = scaled_by_position(heads.q, wide=not layer.spec.rotates)
    _prepare(spec, heads, positions)
    if spec.position_buckets and bias is None:
        bias = relative.bucket_bias(layer, heads.q, heads.k, crossing=bool(memory))
    mask = positions.memory_mask if memory else positions.mask
    sinks = layer["sinks"] if spec.eager_attention == "sinks" else None
    output, weights = attend(spec, heads.q, heads.k, heads.v, mask, bias, sinks)
    if spec.attention_gate and heads.fused:
        output = ops.multiply("gated attention output", output, ops.saving_output("attention gate", heads.fused))
    return heads.attended(output, weights, bias)


def _gemma4(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Attended:
    q, k, v = gemma4_heads(spec, layer, positions, x)
    return Attended(*attend(spec, q, k, v, positions.mask, None, None), (q, k, v))


def _xlnet(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Attended:
    output, inputs = relative.shifted_attention(spec, layer, positions, x)
    return Attended(output, None, inputs)


def _deberta(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Attended:
    _fused, *heads = _fused_heads(spec, layer, x) if spec.fused_qkv else _separate_heads(spec, layer, x, None)
    return Attended(relative.disentangled_attention(spec, layer, positions, heads), None, ())


_SELF_ATTENTION = {"llama": _llama, "gemma4": _gemma4, "xlnet": _xlnet, "deberta": _deberta}


def _norms_in_line(spec: ModelSpec) -> bool:
    """Qwen3 normalizes each projection as it makes it. Gemma 3 makes all three first."""
    return spec.qk_norm == "head" and (spec.norm != "rms_gemma" or spec.attention_gate) and not spec.fused_qkv


def _separate_heads(
    spec: ModelSpec, layer: Group, x: Tensor, memory: Tensor | None
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The gate comes first, where the query's projection makes one."""

    def heads(role: str, source: Tensor, count: int) -> Tensor:
        flat = project(layer[f"cross_{role}" if memory else role], source)
        if spec.qk_norm == "whole" and role != "v" and not memory:
            flat = normalize(spec, layer[f"{role}_norm"], flat)
        split = split_heads(flat, count, spec.head_size)
        if _norms_in_line(spec) and role != "v" and not memory:
            return normalize(spec, layer[f"{role}_norm"], split)
        return split

    gate = None
    if spec.attention_gate:
        q, gate = ops.split(project(layer["q"], x), [spec.num_query_heads * spec.head_size] * 2)
        gate = ops.clone(gate, "attention gate")
        q = normalize(spec, layer["q_norm"], split_heads(q, spec.num_query_heads, spec.head_size))
    else:
        q = heads("q", x, spec.num_query_heads)
    return gate, q, heads("k", memory or x, spec.num_kv_heads), heads("v", memory or x, spec.num_kv_heads)


def _fused_heads(spec: ModelSpec, layer: Group, x: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The projection's output too, where a variable keeps it."""
    size, counts = spec.head_size, (spec.num_query_heads, spec.num_kv_heads, spec.num_kv_heads)
    fused = project(layer["qkv"], x)
    if spec.qkv_split == "by_head":
        q, k, v = ops.split(split_heads(fused, counts[0], 3 * size), [size] * 3)
        return fused, q, k, v
    if spec.qkv_split == "blocks":
        parts = ops.split(fused, [count * size for count in counts])
    else:
        parts = [ops.narrow(fused, (*x.shape[:-1], count * size)) for count in counts]
    q, k, v = (split_heads(part, count, size) for part, count in zip(parts, counts, strict=True))
    return fused if spec.qkv_split == "slices" else None, q, k, v
