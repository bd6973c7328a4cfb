"""eager_attention_forward. Families differ in the dtype of its softmax, and in what else it does to the scores."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import plus
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.attention.heads import matmul, merge_heads, repeat_heads
from vramfit.peak_model.layers.network import Weights
from vramfit.peak_model.layers.parameters import parameter_of

SCORES, PROBABILITIES = "attention scores", "attention probabilities"


def default_softmax(scores: Tensor) -> Tensor:
    """softmax without a dtype, which autocast runs in fp32."""
    return ops.softmax(PROBABILITIES, scores, "fp32" if scores.tape.autocast else scores.dtype)


def eager_attention(
    spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, addends: tuple[Tensor | None, ...], sinks: Weights | None
) -> tuple[Tensor, Tensor]:
    """`addends` are the position bias and the mask."""
    style = spec.eager_attention
    keys, values = repeat_heads(k, spec.num_query_heads), repeat_heads(v, spec.num_query_heads)
    if style == "banded":  # GPTNeoSelfAttention._attn does not scale, and masks by a buffer
        query, keys = ops.cast(q, "fp32"), ops.cast(keys, "fp32")
        weights = matmul(SCORES, query, keys, transposed=True)
        weights = q.tape.apply(SCORES, weights.shape, weights.dtype, [weights], ops.new_gradients)
    elif style == "fp32_scores":
        weights = ops.scale(SCORES, matmul(SCORES, ops.cast(q, "fp32"), ops.cast(keys, "fp32"), transposed=True))
    else:
        weights = ops.scale(SCORES, matmul(SCORES, q, keys, transposed=True))
    if spec.attention_softcap:
        weights = ops.scale(SCORES, weights)
        weights = ops.saving_output(SCORES, weights)
        weights = ops.scale(SCORES, weights)
    for addend in filter(None, addends):
        weights = ops.add(SCORES, weights, addend)

    if sinks:
        logits, probabilities = _softmax_with_sinks(weights, parameter_of(sinks))
        dtype = probabilities.dtype if q.tape.history.probabilities_stay_wide else v.dtype
        weights = ops.cast(ops.dropout(probabilities, spec.attention_dropout), dtype)
        with keep_alive(logits):
            return merge_heads(matmul("attention output", weights, values)), weights
    if style == "fp32_softmax":
        weights = ops.cast(ops.softmax(PROBABILITIES, weights, "fp32"), q.dtype)
    elif style == "fp32_scores":
        weights = ops.cast(default_softmax(weights), v.dtype)
    else:
        weights = default_softmax(weights)
        weights = weights if style == "plain" else ops.cast(weights, v.dtype)
    weights = ops.dropout(weights, spec.attention_dropout)
    return merge_heads(matmul("attention output", weights, values)), weights


def _softmax_with_sinks(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """gpt-oss gives each head one more logit, and drops its share. Returns the logits too, which stay bound."""
    column = ops.expand(sinks, (*scores.shape[:-1], 1))
    logits = ops.concatenate(SCORES, [scores, column], (*scores.shape[:-1], plus(scores.shape[-1], 1)))
    logits = ops.subtract(SCORES, logits, selection.top_k("highest scores", logits, 1)[0])
    probabilities = ops.narrow(ops.softmax(PROBABILITIES, logits, logits.dtype), scores.shape)
    probabilities.dense = True  # its rows have gaps, but its batch and heads still fold into one dimension
    return logits, probabilities
