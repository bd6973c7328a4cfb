"""Attention that scores the distance between two tokens: T5's buckets, DeBERTa's two terms, and XLNet's shift."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.autograd import require_gradient
from vramfit.peak_model.core.dims import at_most, plus, product
from vramfit.peak_model.core.tape import CONTIGUOUS, TRANSPOSED, Tensor
from vramfit.peak_model.layers.attention.eager import SCORES, default_softmax
from vramfit.peak_model.layers.attention.heads import matmul, merge_heads, split_heads
from vramfit.peak_model.layers.network import Group, Weights
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import embed, project

_RELATIVE = "relative position scores"


def bucket_bias(layer: Group, q: Tensor, k: Tensor, *, crossing: bool) -> Tensor:
    """T5Attention.compute_bias. Its heads vary fastest in memory. Attention to the encoder gets zeros."""
    tape, square = q.tape, (q.shape[2], k.shape[2])
    shape, label = (1, q.shape[1], *square), "position bias"
    if crossing:
        zeros = tape.new(label, shape, q.dtype)
        return require_gradient(zeros) if tape.run.checkpointing and tape.training else zeros
    with keep_alive(tape.hold("relative positions", square, "int64")):
        buckets = tape.new("position buckets", square, "int64")
        terms = [
            tape.hold("position bucket terms", square, dtype) for dtype in ("int64", "bool", "int64", "int64", "int64")
        ]
        del terms
        return ops.view(embed(layer["relative_embed"], buckets, label=label), shape, TRANSPOSED)


def disentangled_attention(spec: ModelSpec, layer: Group, positions: Positions, heads: list[Tensor]) -> Tensor:
    """DisentangledSelfAttention.forward. `heads` holds the query, key and value, and is emptied."""
    v, k, q = heads.pop(), heads.pop(), heads.pop()
    assert positions.table and positions.mask.tensor
    tape, mask = q.tape, positions.mask.tensor
    q = ops.add("query", q, parameter_of(layer["q_bias"]))
    v = ops.add("value", v, parameter_of(layer["v_bias"]))
    q = ops.scale("query", q)
    scores = matmul(SCORES, q, k, transposed=True)
    table = ops.dropout(parameter_of(positions.table), spec.residual_dropout)
    relative = _disentangled_scores(spec, layer, table, q, k)
    scores = ops.add(SCORES, scores, relative)
    with keep_alive(tape.hold("attention mask, boolean", mask.shape, "bool")):
        scores = selection.where(SCORES, tape.new("attention mask, inverted", mask.shape, "bool"), scores)
        probabilities = default_softmax(scores)
        probabilities = ops.dropout(probabilities, spec.attention_dropout)
        return merge_heads(matmul("attention output", probabilities, v))


def _disentangled_scores(spec: ModelSpec, layer: Group, table: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """disentangled_att_bias: each query against every distance, then each key against every distance."""
    tape, (batch, heads, length, _) = q.tape, q.shape
    span = at_most(length, spec.max_length) if isinstance(length, Dim) else min(length, spec.max_length)
    distances = ops.narrow(table, (1, product(2, span), spec.model_dim))
    distances.dense = True
    shape = (batch, heads, length, length)

    def projected(role: str) -> Tensor:
        return split_heads(project(layer[role], distances), spec.num_query_heads, spec.head_size)

    def index() -> Tensor:
        with keep_alive(tape.hold("relative positions, shifted", shape[2:], "int64")):
            return tape.new("relative position index", shape[2:], "int64")

    position_keys = projected("position_k")
    by_query = matmul(_RELATIVE, q, position_keys, transposed=True)
    query_index = index()
    by_query = selection.gather(_RELATIVE, by_query, query_index, shape)
    scores = ops.add_constant(_RELATIVE, by_query)
    position_queries = projected("position_q")
    key_index = index()
    by_key = matmul(_RELATIVE, k, ops.cast(position_queries, k.dtype), transposed=True)
    by_key = selection.gather(_RELATIVE, by_key, key_index, shape)
    return ops.add_in_place(scores, by_key)


def shifted_attention(
    spec: ModelSpec, layer: Group, positions: Positions, x: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """XLNetRelativeAttention, up to its output projection. With the tensors that its forward still holds."""
    assert positions.offsets

    def heads(flat: Tensor) -> Tensor:
        # Positions come first in memory, so einsum folds batch and heads without a copy.
        result = split_heads(flat, spec.num_query_heads, spec.head_size)
        result.layout = CONTIGUOUS
        return result

    if spec.fused_qkv:
        batch, length, width = x.shape
        whole = (batch, plus(length, spec.memory_length), width)
        source = ops.concatenate("input after the memory", [x], whole) if spec.memory_length else x
        q, k, v = ops.split(project(layer["qkv"], source), [spec.num_query_heads * spec.head_size] * 3)
        q = ops.narrow(q, (batch, length, q.shape[2]))
        q.dense = k.dense = v.dense = True
    else:
        q, k, v = (_project(spec, layer[role], x) for role in "qkv")
    q, k, v = heads(q), heads(k), heads(v)
    dtype = layer["position_k"].weight.dtype if layer["position_k"].weight else x.dtype
    distances = heads(_project(spec, layer["position_k"], ops.cast(positions.offsets, dtype)))
    output = _shifted_core(spec, layer, positions, (q, k, v, distances))
    return merge_heads(output), (q, k, v, distances, output)


def _project(spec: ModelSpec, weights: Weights, x: Tensor) -> Tensor:
    """XLNet's weights are model_dim × heads × size, and einsum reads them as they lie."""
    if not spec.has_bare_projections:
        return project(weights, x)
    matrix = ops.view(ops.autocast(parameter_of(weights)), (spec.num_query_heads * spec.head_size, spec.model_dim))
    return ops.linear(f"{weights.module.name} output", x, matrix)


def project_heads(weights: Weights, x: Tensor) -> Tensor:
    """XLNet's einsum with `o` sums over size and heads in that order, so it copies the weight, and its gradient."""
    weight = ops.autocast(parameter_of(weights))
    shape = (weight.shape[0], x.shape[-1])
    copy = x.tape.apply(f"{weight.label}, reordered", shape, weight.dtype, [weight], selection.zeros_for)
    return ops.linear(f"{weights.module.name} output", x, copy)


def _shifted_core(spec: ModelSpec, layer: Group, positions: Positions, heads: tuple[Tensor, ...]) -> Tensor:
    """rel_attn_core."""
    q, k, v, distances = heads
    tape, mask = q.tape, positions.mask.tensor
    by_content = matmul(SCORES, ops.add("query", q, parameter_of(layer["q_bias"])), k, transposed=True)
    by_position = matmul(
        _RELATIVE, ops.add("query", q, parameter_of(layer["position_bias"])), distances, transposed=True
    )
    by_position = ops.narrow(by_position, (*by_position.shape[:-1], plus(by_position.shape[-1], -1)))
    by_position = tape.apply(_RELATIVE, by_content.shape, by_position.dtype, [by_position], selection.zeros_for)
    scores = ops.scale(SCORES, ops.add_constant(SCORES, ops.add(SCORES, by_content, by_position)))
    if mask and mask.dtype == "bool":
        scores = selection.where(SCORES, mask, scores)
    elif mask:
        scores = ops.add(SCORES, scores, ops.scale("attention mask, additive", ops.autocast(mask)))
    probabilities = default_softmax(scores)
    probabilities = ops.dropout(probabilities, spec.attention_dropout)
    return matmul("attention output", probabilities, v)
