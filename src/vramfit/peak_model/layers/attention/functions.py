"""transformers' attention functions, and the CUDA kernels behind them."""

from collections.abc import Sequence
from functools import cache, partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import LENGTH, Dim, Shape
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import FLASH
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import at_most, not_multiple, plus, rounded_up
from vramfit.peak_model.core.tape import TOKEN_MAJOR, Condition, Storage, Tape, Tensor
from vramfit.peak_model.layers.attention.context import has_ring, has_ulysses, ring_attention, ulysses_attention
from vramfit.peak_model.layers.attention.eager import PROBABILITIES, SCORES, eager_attention
from vramfit.peak_model.layers.attention.heads import contiguous_heads, matmul, merge_heads, repeat_heads
from vramfit.peak_model.layers.network import Weights
from vramfit.peak_model.layers.positions import NO_MASK, Mask
from vramfit.run.kernels import MASKED_KERNELS, sdpa_kernel
from vramfit.units import round_up


def attend(
    spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, mask: Mask, bias: Tensor | None, sinks: Weights | None
) -> tuple[Tensor, Tensor | None]:
    """The output as tokens, and the attention weights where they exist, which the layer keeps bound."""
    if has_ring(q.tape) or has_ulysses(q.tape):
        return _across_gpus(spec, q, k, v, mask), None
    if mask.segments and q.tape.run.attention not in FLASH:
        return _by_segment(spec, q, k, v, mask.segments), None
    if q.tape.run.attention == "eager" or (sinks and q.tape.trainer.infers_sinks_eagerly and not q.tape.training):
        return eager_attention(spec, q, k, v, (bias, mask.tensor), sinks)
    if q.tape.run.attention in FLASH:
        return _with_sinks(_flash(q, k, v, mask), sinks), None
    return _with_sinks(_sdpa(spec, q, k, v, mask, bias), sinks), None


def _across_gpus(spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """The model still builds its mask, but accelerate's hook and DeepSpeed's wrapper both drop it."""
    causal = mask._replace(tensor=None, padded=False)

    def local(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _flash(q, k, v, causal) if q.tape.run.attention in FLASH else _sdpa(spec, q, k, v, causal, None)

    return ulysses_attention(q, k, v, local) if has_ulysses(q.tape) else local(q, k, v)


def _by_segment(spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, segments: tuple[Dim, int]) -> Tensor:
    """Qwen's towers call attention once for each image or window, and join the results. Here they run as one batch."""

    def pieces(x: Tensor) -> Tensor:
        output = x.alias((segments[0], x.shape[1], segments[1], x.shape[3]))
        output.node = x.tape.record([x], selection.zeros_for)
        return output

    output, _ = attend(spec, pieces(q), pieces(k), pieces(v), NO_MASK, None, None)
    return ops.concatenate(output.label, [output], (1, q.shape[2], output.shape[2]))


def _with_sinks(output: Tensor, sinks: Weights | None) -> Tensor:
    """A fused kernel takes each head's extra logit as an argument, and it changes the size of nothing."""
    if sinks:
        output.node = output.tape.record(
            [output, sinks.weight], lambda edges, gradient: [gradient, *selection.zeros_for(edges[1:], gradient)]
        )
    return output


def _sdpa(spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, mask: Mask, bias: Tensor | None) -> Tensor:
    tape, heads = q.tape, q.shape[1]
    assert isinstance(heads, int)
    passes_groups = (
        mask.tensor is None
        and spec.head_size <= 256
        and tape.run.attention not in MASKED_KERNELS
        and tape.behaviours.attention_passes_grouped_heads
        and tape.behaviours.sdpa_takes_grouped_heads
    )
    keys, values = (k, v) if passes_groups else (repeat_heads(k, heads), repeat_heads(v, heads))
    query = q
    if tape.behaviours.sdpa_copies_inputs:
        query = contiguous_heads(q)
        keys = contiguous_heads(keys)
        values = contiguous_heads(values)
    addend = _masked_bias(bias, mask) if bias else mask.tensor
    return merge_heads(_scaled_dot_product(query, keys, values, addend, mask.causal, spec.attention_dropout))


def _masked_bias(bias: Tensor, mask: Mask) -> Tensor:
    """create_position_bias_mask."""
    allowed = mask.tensor or (bias.tape.new("causal mask", (1, 1, *bias.shape[2:]), "bool") if mask.causal else None)
    if allowed is None:
        return ops.contiguous(bias)
    batch = allowed.shape[0] if ops.has_several_sequences(allowed) else 1
    masked = selection.where("position bias, masked", allowed, bias, (batch, *bias.shape[1:]))
    masked.layout = bias.layout
    return ops.contiguous(masked)


def _scaled_dot_product(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float) -> Tensor:
    tape, size = q.tape, q.shape[3]
    assert isinstance(size, int)
    query, key, value = ops.autocast(q), ops.autocast(k), ops.autocast(v)
    kernel = sdpa_kernel(
        tape.job,
        query.dtype,
        size,
        masked=mask is not None,
        grouped=k.shape[1] != q.shape[1],
        dropout=bool(dropout) and tape.training,
        learned_mask=mask is not None and mask.wants_gradient,
        uneven=v.shape[3] != size,
    )
    bias = mask and _as_bias(mask, query.dtype, aligned=kernel == "efficient")
    if kernel == "math":
        with tape.autocasting(None):
            return _math(query, key, value, bias, causal, dropout)
    if has_ring(tape):
        return ring_attention(query, key, value, partial(_backward_scratch, tape, kernel, dtype=query.dtype))
    return _fused(kernel, query, key, value, bias, Mask(bias, causal, False))


@cache
def _unaligned(keys: int | Dim) -> Condition:
    return not_multiple(keys, 8).at


def _as_bias(mask: Tensor, dtype: str, *, aligned: bool) -> Tensor:
    """Each call turns a boolean mask into its own additive one. The efficient kernel pads its rows to 8."""
    tape, label = mask.tape, "attention mask, additive"
    padded = (*mask.shape[:-1], rounded_up(mask.shape[-1], 8))
    if mask.dtype != "bool":
        bias = ops.cast(ops.autocast(mask), dtype)
        if not (aligned and tape.when(_unaligned(mask.shape[-1]))):
            return bias
        return ops.narrow(tape.apply(label, padded, dtype, [bias], selection.zeros_for), mask.shape)
    if not aligned:
        return tape.new(label, mask.shape, dtype)
    with keep_alive(tape.hold(label, mask.shape, dtype, present=not_multiple(mask.shape[-1], 8))):
        return tape.new(label, padded, dtype)


def _math(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dropout: float) -> Tensor:
    """_scaled_dot_product_attention_math, which holds every score."""
    tape, (_, heads, length, _) = q.tape, q.shape
    assert isinstance(heads, int)
    dtype = "fp32" if tape.behaviours.math_attention_upcasts else q.dtype
    wide = [ops.cast(x, dtype) for x in (q, k, v)]
    query = ops.scale("scaled query", wide[0])
    with keep_alive(causal and not bias and tape.new("causal mask", (length, length), dtype, "temporaries")):
        key, value = (_repeat_interleave(x, heads) for x in wide[1:])
        weights = matmul(SCORES, query, ops.scale("scaled key", key), transposed=True)
        if bias and bias.node:
            weights = ops.add_in_place(weights, bias)
        weights = _safe_softmax(PROBABILITIES, weights)
        weights = ops.dropout(weights, dropout)
        with keep_alive(ops.cast(weights, q.dtype)):  # returned beside the output, and dropped
            return ops.cast(matmul("attention output", weights, value), q.dtype)


def _repeat_interleave(x: Tensor, heads: int) -> Tensor:
    repeated = repeat_heads(x, heads)
    return repeated if repeated.dense or repeated is x else ops.clone(repeated)


def _safe_softmax(label: str, x: Tensor) -> Tensor:
    """A softmax, then a second tensor in which fully masked rows are zero."""
    with keep_alive(x.tape.hold(label, x.shape, x.dtype), x.tape.hold("masked scores", x.shape, "bool")):
        return ops.saving_output(label, x, ops.softmax_gradient)


def _fused(kernel: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Mask) -> Tensor:
    """The kernels that keep no scores: they save their inputs, the output and one statistic for each row."""
    tape, (batch, heads, length, size) = q.tape, q.shape
    assert isinstance(size, int)
    query_shape, key_shape, value_shape, dtype = q.shape, k.shape, v.shape, q.dtype
    efficient = kernel == "efficient"
    # The kernel writes one for every sequence, which the engine sums if they share the bias.
    bias_gradient_shape = (*q.shape[:3], k.shape[2]) if bias and bias.node and ops.has_several_sequences(q) else None
    layouts = [TOKEN_MAJOR if efficient or not x.dense else x.layout for x in (q, k, v)]

    # A causal kernel skips the masked half, and FlashAttention all that lies outside a sample or its window.
    keys = mask.segments[1] if mask.segments else LENGTH if mask.packed else k.shape[2]
    keys = at_most(keys, 2 * mask.window) if mask.window and isinstance(keys, Dim) else keys
    share = 0.5 if mask.causal and bias is None else 1

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *query_shape, keys, times=5 * share, kernel="attention")  # the scores again, and four
        # All three are computed, wanted or not.
        gradients: ops.Gradients = [
            tape.new(f"{name} gradient", shape, dtype, "temporaries", layout).alias()
            for name, shape, layout in zip(
                ("query", "key", "value"), (query_shape, key_shape, value_shape), layouts, strict=True
            )
        ]
        gradients.append(edges[3] and tape.gradient(edges[3], shape=bias_gradient_shape))
        with keep_alive(_backward_scratch(tape, kernel, query_shape, key_shape, dtype)):
            return gradients

    output = tape.new("attention output", (*q.shape[:3], v.shape[3]), dtype, layout=layouts[0])
    rows = (batch, heads, rounded_up(length, 32) if efficient else length)
    statistics = tape.hold("attention log-sum-exp", rows, "fp32", "activations")
    if efficient and isinstance(width := v.shape[3], int) and width > 128 and dtype != "fp32":
        tape.hold("attention output accumulator", output.shape, "fp32")
    tape.multiplies(dtype, *query_shape, keys, times=2 * share, kernel="attention")
    output.node = tape.record([q, k, v, bias], backward, [q, k, v, bias, output, statistics])
    return output


def _backward_scratch(tape: Tape, kernel: str, query: Shape, key: Shape, dtype: str) -> Sequence[Storage]:
    """From flash_api.cpp and attention_backward.cu. cuDNN's exact size is undocumented."""
    batch, heads, length, size = query
    assert isinstance(size, int)
    rows: int | Dim
    if kernel == "efficient":
        rows, width = rounded_up(length, 128 if 64 < size <= 128 and dtype != "fp32" else 64), round_up(size, 64)
    elif kernel == "cudnn":
        rows, width = length, size
    else:
        rows = plus(length, 128) if kernel == "varlen" else rounded_up(length, 128)
        width = round_up(size, 32 if size <= 128 else 64)
    scratch = [
        tape.hold("attention backward row sums", (batch, heads, rows), "fp32"),
        tape.hold("query gradient accumulator", (batch, heads, rows, width), "fp32"),
    ]
    if kernel == "efficient" and size > 128 and dtype != "fp32":  # kNeedsAccumGradK and kNeedsAccumGradV
        shape = (2, batch, heads, rounded_up(key[2], 64), round_up(size, 128))
        scratch.append(tape.hold("key and value gradient accumulators", shape, "fp32"))
    if key[1] != heads:
        scratch += [tape.hold("key and value gradients for every head", (*query[:2], *key[2:]), dtype) for _ in "kv"]
    return scratch


def flash_input(x: Tensor) -> Tensor:
    return ops.cast(x, x.tape.autocast or x.tape.run.dtype) if x.dtype == "fp32" else x


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """_flash_attention_forward. A padded batch is gathered into one row of tokens, at worst all but one."""
    if v.shape[3] != q.shape[3]:  # it pads narrower values, and cuts the output back
        output, heads, size = _flash(q, k, selection.copied("value, padded", v, k.shape), mask), q.shape[1], v.shape[3]
        assert isinstance(heads, int) and isinstance(size, int)
        return selection.copied(output.label, output, (*output.shape[:2], heads * size))
    inputs = [flash_input(x) if q.dtype == "fp32" else x for x in (q, k, v)]
    if not mask.padded:
        return merge_heads(
            _fused("varlen" if mask.packed or mask.segments else "flash", inputs[0], inputs[1], inputs[2], None, mask)
        )
    query, key, value = (_gathered(x) for x in inputs)
    return merge_heads(_gathered(_fused("varlen", query, key, value, None, mask)))


def _gathered(x: Tensor) -> Tensor:
    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        return [edge and gradient.tape.gradient(edge, layout=TOKEN_MAJOR).alias() for edge in edges]

    return x.tape.apply(f"{x.label}, gathered", x.shape, x.dtype, [x], backward, layout=TOKEN_MAJOR)
