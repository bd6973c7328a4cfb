"""The most that a family's code can cost in a release of transformers that the built-in model does not follow."""

from collections.abc import Iterator

from vramfit.doubt import Extra, Worst
from vramfit.models.spec import ModelSpec
from vramfit.options.workload import RunSizes
from vramfit.units import ITEM_BYTES

_SINCE = "this release's code is not followed"
_SCORES_MORE = ("xlnet", "deberta")  # they score positions against tokens too


def _broadcast_products(sizes: RunSizes) -> Iterator[Extra]:
    """mamba2_chunk_scan before transformers 5.18 multiplies by broadcasting and then sums, where it now calls einsum.

    Two such products stay bound while the forward pass makes a third. The backward of one makes two.
    """
    scan = sizes.spec.recurrent
    assert scan
    chunks, state = -(-sizes.point.length // scan.chunk), scan.value_size * scan.key_size
    heads = sizes.tokens // sizes.point.length * scan.value_heads * ITEM_BYTES["fp32"]
    scores, outputs, states = (
        chunks * scan.chunk * each for each in (scan.chunk * scan.key_size, scan.chunk * scan.value_size, state)
    )
    carried = (chunks + 1) ** 2 * state
    forward, backward = scores + states + max(outputs, carried), 2 * max(scores, outputs, states, carried)
    yield Extra("the scan's products before they are summed", heads * max(forward, backward))


def _attention_in_line(sizes: RunSizes) -> Iterator[Extra]:
    """Before the attention interface, each family wrote out its attention, with copies and upcasts of its own."""
    spec, run = sizes.spec, sizes.job.run
    rows, length = sizes.tokens // sizes.point.length, max(sizes.point.length, run.target_len or 0)
    # A decoder attends twice. Under checkpointing one layer is alive, beside the outputs of the last.
    layers = (2 if run.checkpointing else spec.num_layers) * (2 if spec.decoder_layers else 1)
    token_bytes = rows * length * ITEM_BYTES["fp32"]
    heads = layers * spec.num_query_heads * token_bytes
    yield Extra("queries, keys, values and their output, copied in fp32", 4 * heads * spec.head_size)
    yield Extra("attention scores in fp32: raw, masked and after the softmax", 3 * heads * length)
    if run.head in ("lm", "mlm"):
        yield Extra("the logits, shifted in fp32", token_bytes * spec.vocab_size)


def worst_of_older_code(spec: ModelSpec) -> Worst | None:
    if "m" in spec.mixer_pattern:
        return Worst(_SINCE, tensors=_broadcast_products)
    is_plain = spec.mixer_pattern == "a" and not (spec.num_experts or spec.latent or spec.model_type in _SCORES_MORE)
    return Worst(_SINCE, {"attention": "eager"}, tensors=_attention_in_line) if is_plain else None
