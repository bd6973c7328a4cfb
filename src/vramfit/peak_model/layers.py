"""The decoder, written like transformers' modeling files so that its tensors live as long as theirs.

A module's arguments stay referenced until it returns, so no function here rebinds a parameter.
"""

from functools import partial

from vramfit.models.spec import ModelSpec
from vramfit.peak_model import ops
from vramfit.peak_model.attention import attend
from vramfit.peak_model.autograd import require_gradient
from vramfit.peak_model.heads import split_heads
from vramfit.peak_model.network import Group, Network
from vramfit.peak_model.norms import activate, normalize
from vramfit.peak_model.positions import Positions, positions_for, rotate
from vramfit.peak_model.projections import embed, project
from vramfit.peak_model.tape import Storage, Tensor


def decode(network: Network, ids: Tensor, cache: list[Storage] | None) -> Tensor:
    """LlamaModel.forward: token ids to the final norm's output."""
    tape, spec, run = network.tape, network.spec, network.tape.run
    tape.begin("forward", backward="end_of_batch_autograd")
    embeddings = embed(network.before["embed"], ids, scaled=spec.embedding_scale)
    if run.checkpointing == "reentrant" or (
        run.checkpointing and tape.behaviours.checkpointing_makes_inputs_require_grad
    ):
        require_gradient(embeddings)
    if spec.input_scale:
        embeddings = ops.scale("scaled embedding", embeddings)
    positions = positions_for(spec, embeddings, cache)
    hidden = embeddings
    for layer in network.layers:
        tape.begin("forward", layer.layers)
        arguments = positions[spec.slides(layer.layers[0])]
        hidden = network.run_layer(layer, partial(_layer, spec, layer, arguments), hidden)
    tape.begin("central_activation", backward="central_autograd")
    return normalize(spec, network.after["final_norm"], hidden)


def _layer(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Tensor:
    index = layer.layers[0]
    window = "backward_top" if index == spec.num_layers - 1 else "backward_middle"
    x.tape.region = (window if index else "backward_bottom_late", layer.layers)

    hidden = normalize(spec, layer["attention_norm"], x)
    hidden, _attention_weights = _attention(spec, layer, positions, hidden)
    if spec.block == "sandwich":
        hidden = normalize(spec, layer["attention_output_norm"], hidden)
    residual = hidden = _add_residual(spec, x, hidden, "attention residual")

    hidden = normalize(spec, layer["mlp_norm"], hidden)
    hidden = _mlp(spec, layer, hidden)
    if spec.block == "sandwich":
        hidden = normalize(spec, layer["mlp_output_norm"], hidden)
    return _add_residual(spec, residual, hidden, "layer output")


def _add_residual(spec: ModelSpec, residual: Tensor, x: Tensor, label: str) -> Tensor:
    branch = ops.dropout(x, spec.residual_dropout)
    return ops.add(label, residual, ops.scale(x.label, branch) if spec.residual_scale else branch)


def _attention(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, Tensor | None]:
    size = spec.head_size
    fused = project(layer["qkv"], x) if spec.fused_qkv else None

    def heads(role: str, count: int) -> Tensor:
        flat = ops.narrow(fused, (*x.shape[:-1], count * size)) if fused else project(layer[role], x)
        return split_heads(flat, count, size)

    q, k, v = heads("q", spec.num_query_heads), heads("k", spec.num_kv_heads), heads("v", spec.num_kv_heads)
    if spec.qk_norm == "head":
        q = normalize(spec, layer["q_norm"], q)
        k = normalize(spec, layer["k_norm"], k)
    q, k = rotate(spec, q, positions.rotary, "query"), rotate(spec, k, positions.rotary, "key")
    if positions.cache is not None:  # DynamicCache concatenates each onto an empty tensor of the key's dtype
        k = ops.clone(k, "cached key")
        v = ops.clone(v, "cached value") if v.dtype == k.dtype else ops.cast(v, k.dtype)
        positions.cache += k.storage, v.storage
    output, weights = attend(spec, q, k, v, positions.mask)
    return project(layer["o"], output), weights


def _mlp(spec: ModelSpec, layer: Group, x: Tensor) -> Tensor:
    label = "MLP product"
    if spec.fused_gate_up:
        gate, inner = ops.split(project(layer["gate_up"], x), [spec.mlp_dim] * 2)
        inner = ops.multiply(label, inner, activate(spec, gate))
    elif spec.gated_mlp:
        inner = ops.multiply(label, activate(spec, project(layer["gate"], x)), project(layer["up"], x))
    else:
        inner = activate(spec, project(layer["up"], x))
    if layer.layers == (0,):
        x.tape.region = ("backward_bottom_mid", layer.layers)
    return project(layer["down"], inner)
