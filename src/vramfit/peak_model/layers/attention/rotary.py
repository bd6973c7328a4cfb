"""apply_rotary_pos_emb, in the ways that families write it."""

from vramfit.memory.timeline import Dim, Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.kernels import liger
from vramfit.peak_model.layers.attention.heads import merge_heads, split_heads

Rotary = tuple[Tensor, Tensor]  # cos and sin
_TERM, _HALVES = "rotary term", "rotary halves"


def rotary_tables(spec: ModelSpec, like: Tensor, length: int | Dim) -> Rotary:
    width = spec.head_size if like.tape.history.rotates_whole_heads else spec.rotary_dim or spec.head_size
    halved = spec.rotary_style in ("pairs", "complex") or (spec.rotary_style == "chunks" and not spec.latent)
    shape = (like.shape[0] if spec.rotary_by_row else 1, 1, length, width // 2 if halved else width)
    dtype = "fp32" if spec.rotary_style in ("fp32", "complex", "widened") else like.dtype
    return like.tape.new("rotary cos", shape, dtype), like.tape.new("rotary sin", shape, dtype)


def rotate(spec: ModelSpec, q: Tensor, k: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The query, the key, and what else the caller's variables then hold."""
    if q.tape.kernels.rotary:
        return liger.rotate(q, rotary), liger.rotate(k, rotary), ()
    if spec.rotary_style == "pairs":
        return _in_pairs(spec, q, k, rotary)
    if spec.rotary_style in ("complex", "widened"):
        wide = [ops.cast(each, "fp32") for each in (q, k)]
        turned = [
            by_halves(x, rotary, x.label) if spec.rotary_style == "widened" else ops.multiply(x.label, x, rotary[0])
            for x in wide
        ]
        return ops.cast(turned[0], q.dtype), ops.cast(turned[1], k.dtype), ()
    if spec.rotary_style == "alternate":  # GLM spreads the tables out in every layer
        cos, sin = (q.tape.new(each.label, each.shape, each.dtype) for each in rotary)
        rotary = cos, sin
    turn = _by_chunks if spec.rotary_style == "chunks" else by_halves
    if spec.rotary_dim is None or spec.latent or q.tape.history.rotates_whole_heads:
        query, key = turn(q, rotary, "query"), turn(k, rotary, "key")
    else:
        query, key = _sliced(spec, q, rotary, "query"), _sliced(spec, k, rotary, "key")
    if spec.block == "parallel" and spec.rotary_dim:  # PhiAttention does this in its own body
        return (
            query,
            key,
            (q, k, *(q.tape.new(f"{x.label}, rotated part", _width(x, spec.rotary_dim), query.dtype) for x in (q, k))),
        )
    if spec.rotary_style == "fp32":
        return ops.cast(query, q.dtype), ops.cast(key, k.dtype), ()
    return query, key, ()


def _width(x: Tensor, width: int) -> Shape:
    return (*x.shape[:-1], width)


def _half_width(x: Tensor) -> int:
    assert isinstance(x.shape[-1], int)
    return x.shape[-1] // 2


def _sliced(spec: ModelSpec, x: Tensor, rotary: Rotary, label: str) -> Tensor:
    assert spec.rotary_dim
    turned = ops.view(x, x.shape) if spec.rotary_dim == spec.head_size else ops.narrow(x, _width(x, spec.rotary_dim))
    rest = ops.narrow(x, _width(x, spec.head_size - spec.rotary_dim))
    return ops.concatenate(label, [by_halves(turned, rotary, label), rest], x.shape)


def by_halves(x: Tensor, rotary: Rotary, label: str) -> Tensor:
    cos, sin = rotary
    return ops.add(label, ops.multiply(_TERM, x, cos), ops.multiply(_TERM, _rotate_half(x), sin))


def _rotate_half(x: Tensor) -> Tensor:
    first, second = ops.narrow(x, _width(x, _half_width(x))), ops.narrow(x, _width(x, _half_width(x)))
    return ops.concatenate(_HALVES, [ops.scale(_HALVES, second), first], x.shape)


def _by_chunks(x: Tensor, rotary: Rotary, label: str) -> Tensor:
    (cos, sin), (first, second) = rotary, ops.split(x, [_half_width(x)] * 2)
    halves = [
        ops.subtract(_HALVES, ops.multiply(_TERM, first, cos), ops.multiply(_TERM, second, sin)),
        ops.add(_HALVES, ops.multiply(_TERM, second, cos), ops.multiply(_TERM, first, sin)),
    ]
    return ops.concatenate(label, halves, x.shape)


def _in_pairs(spec: ModelSpec, q: Tensor, k: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """GPTJAttention rotates before it moves the heads forward, and in its own body, so every piece stays bound."""
    size, turned_size = spec.head_size, spec.rotary_dim or spec.head_size

    def one(x: Tensor, heads: int, label: str) -> tuple[Tensor, Tensor]:
        tokens = merge_heads(x)
        turned, rest = (ops.narrow(tokens, _width(tokens, heads * each)) for each in (turned_size, size - turned_size))
        cos, sin = (x.tape.new(each.label, (1, x.shape[2], turned_size), each.dtype) for each in rotary)
        turned = by_halves(turned, (cos, sin), f"{label}, rotated part")
        return split_heads(ops.concatenate(label, [turned, rest], tokens.shape), heads, size), turned

    key, turned_key = one(k, spec.num_kv_heads, "key")
    query, turned_query = one(q, spec.num_query_heads, "query")
    return query, key, (q, k, turned_query, turned_key)
