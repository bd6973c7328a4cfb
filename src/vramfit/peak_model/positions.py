"""What the model builds once and hands to every layer: attention masks, and rotary or relative tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from vramfit.memory.timeline import Dim, Point
from vramfit.models.spec import ModelSpec
from vramfit.peak_model import ops
from vramfit.peak_model.dims import plus, product
from vramfit.peak_model.network import Network, Weights
from vramfit.peak_model.rotary import Rotary
from vramfit.peak_model.tape import Storage, Tensor


class Mask(NamedTuple):
    tensor: Tensor | None
    causal: bool
    padded: bool  # which FlashAttention-2 handles without a tensor


NO_MASK = Mask(None, False, False)


@dataclass
class Positions:
    """One layer's arguments. A checkpoint keeps them until that layer's backward."""

    mask: Mask
    cache: list[Storage] | None  # each layer's keys and values, if the model keeps them
    ids: Tensor | None = None
    rotary: Rotary | None = None
    memory_mask: Mask = NO_MASK
    offsets: Tensor | None = None  # DeBERTa's distance between each two tokens; XLNet's sinusoid of each distance
    table: Weights | None = None  # DeBERTa's embedding of each distance


def positions_for(
    network: Network, embeddings: Tensor, cache: list[Storage] | None, memory: Tensor | None
) -> dict[bool, Positions]:
    """By whether the layer slides. `memory` is the encoder's output, for the decoder of an encoder-decoder."""
    spec, tape, length = network.spec, embeddings.tape, embeddings.shape[1]
    kinds = sorted({spec.slides(layer) for layer in range(min(spec.num_layers, len(spec.layer_pattern)))})
    if spec.positions in ("disentangled", "shifted"):
        relative = (
            _disentangled(network, embeddings) if spec.positions == "disentangled" else _shifted(spec, embeddings)
        )
        return dict.fromkeys(kinds, relative)
    causal, padded = spec.architecture == "decoder" or bool(memory), bool(tape.run.padded)
    ids = tape.new("position ids", (1, length), "int64") if causal else None
    # GPT-Neo's layers apply their windows themselves.
    window = None if spec.eager_attention == "banded" else spec.sliding_window
    by_window = {
        each: _mask(embeddings, length, causal, padded and not memory, each)
        for each in dict.fromkeys(window if slides else None for slides in kinds)
    }
    memory_mask = _mask(embeddings, memory.shape[1], False, padded, None) if memory else NO_MASK
    rotary = [_rotary(spec, embeddings) for _ in range(min(spec.rotary_tables, len(kinds)))]
    return {
        slides: Positions(by_window[window if slides else None], cache, ids, rotary[-1 if slides else 0], memory_mask)
        for slides in kinds
    }


def _rotary(spec: ModelSpec, embeddings: Tensor) -> Rotary | None:
    if spec.positions != "rotary":
        return None
    width = spec.rotary_dim or spec.head_size
    shape = (1, 1, embeddings.shape[1], width if spec.rotary_style in ("halves", "fp32") else width // 2)
    dtype = "fp32" if spec.rotary_style == "fp32" else embeddings.dtype
    return embeddings.tape.new("rotary cos", shape, dtype), embeddings.tape.new("rotary sin", shape, dtype)


@cache
def _reaches(window: int) -> Callable[[Point], bool]:
    return lambda point: point.length >= window


def _mask(embeddings: Tensor, keys: int | Dim, causal: bool, padded: bool, window: int | None) -> Mask:
    """create_causal_mask and create_bidirectional_mask. SDPA goes without one only if is_causal says it all."""
    tape, (batch, length, _) = embeddings.tape, embeddings.shape
    run, behaviours = tape.run, tape.behaviours
    # With neither a padding mask nor a cache, these releases cannot rule out packed sequences.
    maybe_packed = causal and behaviours.bare_calls_get_a_mask and run.trainer == "manual" and not run.use_cache
    needed = padded or maybe_packed or (causal and run.attention == "eager") or (window and tape.when(_reaches(window)))
    if run.attention == "flash_attention_2" or not needed:
        return Mask(None, causal, padded)
    shape = (batch, 1, length, keys)
    if not behaviours.masks_are_boolean:
        return Mask(tape.new("attention mask", shape, embeddings.dtype), causal, padded)
    each_row = padded or maybe_packed or _has_padding_mask(embeddings)  # even a padding mask of ones is and-ed in
    allowed = tape.new("attention mask", shape if each_row else (1, *shape[1:]), "bool").alias(shape)
    mask = tape.new("attention mask", shape, embeddings.dtype) if run.attention == "eager" else allowed
    return Mask(mask, causal, padded)


def _has_padding_mask(x: Tensor) -> bool:
    """A collator always makes one. A hand-written loop does only if it pads."""
    return bool(x.tape.run.padded) or x.tape.run.trainer != "manual"


def _disentangled(network: Network, embeddings: Tensor) -> Positions:
    """DebertaEncoder multiplies the padding mask by itself, in its own dtype."""
    tape, (batch, length, _) = embeddings.tape, embeddings.shape
    mask = tape.new("attention mask", (batch, 1, length, length), "int64" if _has_padding_mask(embeddings) else "fp32")
    _repeated = tape.hold("key positions", (length, length), "int64")
    offsets = tape.new("relative positions", (1, 1, length, length), "int64")
    return Positions(Mask(mask, False, False), None, offsets=offsets, table=network.before["relative_embed"])


def _shifted(spec: ModelSpec, embeddings: Tensor) -> Positions:
    """XLNetModel.forward. Transformer-XL looks only back, into its memory too, and shares one row of sinusoids."""
    tape, (batch, length, width) = embeddings.tape, embeddings.shape
    causal = spec.architecture == "decoder"
    keys = plus(length, spec.memory_length) if spec.memory_length else length
    mask = None
    if causal or _has_padding_mask(embeddings):
        mask = tape.new(
            "attention mask", (1 if causal else batch, 1, length, keys), "bool" if causal else embeddings.dtype
        )
    distances = keys if causal else product(2, keys)
    sinusoids = tape.new("sinusoids", (1, distances, width), "fp32")
    offsets = ops.dropout(sinusoids.alias((1 if causal else batch, distances, width)), spec.embedding_dropout)
    return Positions(Mask(mask, causal, False), None, offsets=offsets)
