"""What the model builds once and hands to every layer: rotary tables and attention masks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from vramfit.memory.timeline import Point, Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model import ops
from vramfit.peak_model.tape import Storage, Tensor

Rotary = tuple[Tensor, Tensor]  # cos and sin


@dataclass
class Positions:
    """One layer's arguments. A checkpoint keeps them until that layer's backward."""

    ids: Tensor
    mask: Tensor | None
    rotary: Rotary
    cache: list[Storage] | None  # each layer's keys and values, if the model keeps them


def positions_for(spec: ModelSpec, embeddings: Tensor, cache: list[Storage] | None) -> dict[bool, Positions]:
    """By whether the layer slides."""
    tape, length = embeddings.tape, embeddings.shape[1]
    ids = tape.new("position ids", (1, length), "int64")
    kinds = sorted({spec.slides(layer) for layer in range(min(spec.num_layers, len(spec.layer_pattern)))})
    masks = {slides: _mask(embeddings, spec.sliding_window if slides else None) for slides in kinds}
    shape = (1, 1, length, spec.rotary_dim or spec.head_size)

    def table(name: str) -> Tensor:
        return tape.new(f"rotary {name}", shape, embeddings.dtype)

    rotary = [(table("cos"), table("sin")) for _ in range(min(spec.rotary_tables, len(kinds)))]
    return {slides: Positions(ids, masks[slides], rotary[-1 if slides else 0], cache) for slides in kinds}


@cache
def _reaches(window: int) -> Callable[[Point], bool]:
    return lambda point: point.length >= window


def _mask(embeddings: Tensor, window: int | None) -> Tensor | None:
    """masking_utils.create_causal_mask. SDPA goes without one only if is_causal says it all."""
    tape, (batch, length, _) = embeddings.tape, embeddings.shape
    run, behaviours = tape.run, tape.behaviours
    if run.attention == "flash_attention_2":
        return None
    # With neither a padding mask nor a cache, these releases cannot rule out packed sequences.
    maybe_packed = behaviours.bare_calls_get_a_mask and run.trainer == "manual" and not run.use_cache
    each_row = run.padded or maybe_packed
    if not (each_row or run.attention == "eager" or (window and tape.when(_reaches(window)))):
        return None
    shape = (batch, 1, length, length)
    if not behaviours.masks_are_boolean:
        return tape.new("attention mask", shape, embeddings.dtype)
    allowed = tape.new("attention mask", shape if each_row else (1, *shape[1:]), "bool").alias(shape)
    return tape.new("attention mask", shape, embeddings.dtype) if run.attention == "eager" else allowed


def rotate(spec: ModelSpec, x: Tensor, rotary: Rotary, label: str) -> Tensor:
    """apply_rotary_pos_emb, for the query or the key."""
    if spec.rotary_dim is None:
        return _rotated(x, rotary, label)
    turned = ops.view(x, x.shape) if spec.rotary_dim == spec.head_size else ops.narrow(x, _width(x, spec.rotary_dim))
    rest = ops.narrow(x, _width(x, spec.head_size - spec.rotary_dim))
    return ops.concatenate(label, [_rotated(turned, rotary, label), rest], x.shape)


def _width(x: Tensor, width: int) -> Shape:
    return (*x.shape[:-1], width)


def _rotated(x: Tensor, rotary: Rotary, label: str) -> Tensor:
    cos, sin = rotary
    return ops.add(label, ops.multiply("rotary term", x, cos), ops.multiply("rotary term", _rotate_half(x), sin))


def _rotate_half(x: Tensor) -> Tensor:
    width = x.shape[-1]
    assert isinstance(width, int)
    first, second = ops.narrow(x, _width(x, width // 2)), ops.narrow(x, _width(x, width // 2))
    return ops.concatenate("rotary halves", [ops.scale("rotary halves", second), first], x.shape)
