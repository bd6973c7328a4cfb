"""The layers of GPT-2, BERT, T5 and their relatives. Each function follows one family's forward."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tape, Tensor
from vramfit.peak_model.layers.attention.module import Attended, attend_to, attention, project_output
from vramfit.peak_model.layers.blocks import (
    AFTER_ATTENTION,
    OUTPUT,
    Block,
    Ports,
    add_residual,
    dropouts,
    feed_forward,
    gemma2,
    gemma4,
    llama,
    one_branch,
)
from vramfit.peak_model.layers.mlp import mlp_inner, mlp_output
from vramfit.peak_model.layers.network import Group
from vramfit.peak_model.layers.norms import normalize
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project


def returns_attention_weights(spec: ModelSpec, tape: Tape) -> bool:
    """As GPTNeoBlock does. The model's loop then holds them through the next layer."""
    return spec.eager_attention == "banded" or tape.history.layers_return_attention_weights


def _gpt2(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    attention_dropout, mlp_dropout = dropouts(spec)
    hidden = normalize(spec, layer["attention_norm"], x)
    heads = [attend_to(spec, layer, positions, hidden)]
    if ports and x.tape.history.caches_whole_projection and heads[0].inputs:
        ports.kept = heads[0].inputs[2]  # the key, and with it the whole projection
    attended, weights = project_output(spec, layer["o"], heads, attention_dropout)
    if ports and returns_attention_weights(spec, x.tape):
        ports.attention_weights = weights
    residual = hidden = add_residual(spec, x, attended, AFTER_ATTENTION)
    hidden = normalize(spec, layer["mlp_norm"], hidden)
    return add_residual(spec, residual, feed_forward(spec, layer, hidden, ports, mlp_dropout), OUTPUT)


def _gptj(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    attention_dropout, mlp_dropout = dropouts(spec)
    hidden = normalize(spec, layer["attention_norm"], x)
    attended, weights = attention(spec, layer, positions, hidden, attention_dropout)
    with keep_alive(weights):
        fed = feed_forward(spec, layer, hidden, ports, mlp_dropout)
        return add_residual(spec, x, ops.add("sum of both branches", attended, fed), OUTPUT)


def _gpt_neox(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    attention_dropout, mlp_dropout = dropouts(spec)
    attended, weights = attention(spec, layer, positions, normalize(spec, layer["attention_norm"], x))
    with keep_alive(weights):
        attended = ops.dropout(attended, attention_dropout)
        fed = feed_forward(spec, layer, normalize(spec, layer["mlp_norm"], x), ports)
        fed = ops.dropout(fed, mlp_dropout)
        return add_residual(spec, x, ops.add("sum of both branches", fed, attended), OUTPUT)


def _distilbert(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    """Also ALBERT and XLNet. Each branch's output stays bound while its sum is normalized."""
    attention_dropout, mlp_dropout = dropouts(spec)
    hidden, weights = attention(spec, layer, positions, x, attention_dropout)
    with keep_alive(weights):
        hidden = normalize(spec, layer["attention_output_norm"], add_residual(spec, x, hidden, AFTER_ATTENTION))
        fed = feed_forward(spec, layer, hidden, ports, mlp_dropout)
        return normalize(spec, layer["mlp_output_norm"], add_residual(spec, hidden, fed, "MLP residual"))


def _bart(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    attention_dropout, mlp_dropout = dropouts(spec)
    residual = x
    for prefix, memory in (("", None), ("cross_", ports.memory)) if ports and ports.memory else (("", None),):
        hidden, weights = attention(spec, layer, positions, residual, memory=memory)
        hidden = ops.dropout(hidden, attention_dropout)
        hidden = add_residual(spec, residual, hidden, AFTER_ATTENTION)
        residual = hidden = normalize(spec, layer[f"{prefix}attention_output_norm"], hidden)
    with keep_alive(weights):
        hidden = feed_forward(spec, layer, hidden, ports, mlp_dropout)
        hidden = add_residual(spec, residual, hidden, "MLP residual")
        return normalize(spec, layer["mlp_output_norm"], hidden)


def _bert(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    """Each output projection is a module apart, which holds its input until its norm is done."""
    attention_dropout, mlp_dropout = dropouts(spec)
    context, weights = attend_to(spec, layer, positions, x)[:2]
    with keep_alive(weights):
        hidden = ops.dropout(project(layer["o"], context), attention_dropout)
        hidden = normalize(spec, layer["attention_output_norm"], add_residual(spec, x, hidden, AFTER_ATTENTION))
        del context
        inner = mlp_inner(spec, layer, hidden)
        output = ops.dropout(mlp_output(spec, layer, inner), mlp_dropout)
        return normalize(spec, layer["mlp_output_norm"], add_residual(spec, hidden, output, "MLP residual"))


def _t5(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: Ports | None) -> Tensor:
    assert ports
    attention_dropout, mlp_dropout = dropouts(spec)

    def attention_sublayer(x: Tensor, prefix: str, memory: Tensor | None, bias: Tensor | None) -> Attended:
        normed = normalize(spec, layer[f"{prefix}attention_norm"], x)
        attended = attend_to(spec, layer, positions, normed, memory, bias)
        attended = attended._replace(output=project(layer[f"{prefix}o"], attended.output), inputs=())
        return attended._replace(output=add_residual(spec, x, attended.output, AFTER_ATTENTION, attention_dropout))

    def mlp_sublayer(x: Tensor) -> Tensor:
        fed = feed_forward(spec, layer, normalize(spec, layer["mlp_norm"], x), ports)
        return add_residual(spec, x, fed, OUTPUT, mlp_dropout)

    hidden, weights, _, ports.bias = attention_sublayer(x, "", None, ports.bias)
    hidden = _within_fp16(hidden)
    if ports.memory:
        hidden, weights, _, ports.cross_bias = attention_sublayer(hidden, "cross_", ports.memory, ports.cross_bias)
        hidden = _within_fp16(hidden)
    with keep_alive(weights):
        hidden = mlp_sublayer(hidden)
        return _within_fp16(hidden)


def _within_fp16(x: Tensor) -> Tensor:
    return ops.clamp(x.label, x) if x.dtype == "fp16" else x


BLOCKS: dict[str, Block] = {
    "pre_norm": llama,
    "sandwich": gemma2,
    "output_norm": gemma2,
    "gemma4": gemma4,
    "one_branch": one_branch,
    "pre_norm_gpt2": _gpt2,
    "pre_norm_t5": _t5,
    "parallel": _gptj,
    "parallel_norms": _gpt_neox,
    "post_norm": _distilbert,
    "post_norm_bart": _bart,
    "post_norm_bert": _bert,
}
