"""One layer of a decoder, written like LlamaDecoderLayer.forward. `classic_blocks.py` has the older families."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.attention.module import attention
from vramfit.peak_model.layers.attention.variants import latent_attention
from vramfit.peak_model.layers.experts import run_experts, sparse_mlp
from vramfit.peak_model.layers.mlp import activate, mlp
from vramfit.peak_model.layers.network import Group, begin_last_projection
from vramfit.peak_model.layers.norms import normalize
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project
from vramfit.peak_model.layers.recurrent.convolution import short_convolution
from vramfit.peak_model.layers.recurrent.delta_net import delta_net
from vramfit.peak_model.layers.recurrent.mamba import mamba
from vramfit.peak_model.layers.routers import route

# Each takes the layer's input, and returns its output with the attention weights, where they exist.
MIXERS: dict[str, Callable[[ModelSpec, Group, Positions, Tensor], tuple[Tensor, Tensor | None]]] = {
    "attention": attention,
    "latent": latent_attention,
    "delta_net": delta_net,
    "convolution": short_convolution,
    "mamba": mamba,
}


def llama(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: "Ports | None") -> Tensor:
    attention_dropout, mlp_dropout = dropouts(spec)
    hidden = normalize(spec, layer["attention_norm"], x)
    hidden, weights = MIXERS[layer.spec.mixer](spec, layer, positions, hidden)
    with _kept_by_forward(hidden, weights):
        residual = hidden = add_residual(spec, x, hidden, AFTER_ATTENTION, attention_dropout)
        hidden = normalize(spec, layer["mlp_norm"], hidden)
        hidden = feed_forward(spec, layer, hidden, ports)
        return add_residual(spec, residual, hidden, OUTPUT, mlp_dropout)


def _kept_by_forward(attended: Tensor, weights: Tensor | None) -> AbstractContextManager[object]:
    """A layer keeps the attention weights in a variable until it returns, and in some releases the output too."""
    return keep_alive(weights, attended if attended.tape.history.attention_output_stays_bound else None)


def gemma2(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: "Ports | None") -> Tensor:
    """It has a norm on both sides of each branch. OLMo 2 has only the one after it."""
    before = spec.block == "sandwich"
    attention_dropout, mlp_dropout = dropouts(spec)
    hidden = normalize(spec, layer["attention_norm"], x) if before else x
    hidden, weights = MIXERS[layer.spec.mixer](spec, layer, positions, hidden)
    with _kept_by_forward(hidden, weights):
        hidden = normalize(spec, layer["attention_output_norm"], hidden)
        residual = hidden = add_residual(spec, x, hidden, AFTER_ATTENTION, attention_dropout)
        hidden = normalize(spec, layer["mlp_norm"], hidden) if before else hidden
        hidden = feed_forward(spec, layer, hidden, ports)
        hidden = normalize(spec, layer["mlp_output_norm"], hidden)
        return add_residual(spec, residual, hidden, OUTPUT, mlp_dropout)


def gemma4(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: "Ports | None") -> Tensor:
    """Gemma 2's layer, with experts beside the MLP, and a last branch for the layer's own embedding."""
    hidden, weights = attention(spec, layer, positions, normalize(spec, layer["attention_norm"], x))
    hidden = normalize(spec, layer["attention_output_norm"], hidden)
    residual = hidden = add_residual(spec, x, hidden, AFTER_ATTENTION)
    hidden = mlp(spec, layer, normalize(spec, layer["mlp_norm"], hidden))
    branches = []
    if layer.spec.mlp == "both":
        branches.append(normalize(spec, layer["dense_output_norm"], hidden))
        _, scores, chosen = route(spec, layer, residual)
        with keep_alive(chosen):
            branches.append(run_experts(spec, layer, normalize(spec, layer["experts_norm"], residual), scores))
        branches[1] = normalize(spec, layer["experts_output_norm"], branches[1])
        hidden = ops.add("MLP output", *branches)
    with keep_alive(weights, branches):
        hidden = normalize(spec, layer["mlp_output_norm"], hidden)
        hidden = add_residual(spec, residual, hidden, OUTPUT)
        if ports and ports.layer_input:
            residual = hidden
            hidden = ops.multiply(
                "gated layer input", activate(spec, project(layer["input_gate"], hidden)), ports.layer_input
            )
            begin_last_projection(layer, x)
            hidden = project(layer["input_up"], hidden)
            hidden = normalize(spec, layer["input_norm"], hidden)
            hidden = add_residual(spec, residual, hidden, OUTPUT)
        if not layer.in_tower:  # it is scaled in place, by a buffer
            hidden.node = x.tape.record([hidden], ops.new_gradients, [x.tape.hold("layer scale", (0,), "fp32")])
        return hidden


def one_branch(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor, ports: "Ports | None") -> Tensor:
    """NemotronHBlock, which has a mixer or an MLP, and never both."""
    hidden, weights = (
        normalize(spec, layer["attention_norm"], ops.cast(x, parameter_of(layer["attention_norm"]).dtype)),
        None,
    )
    if layer.spec.mixer == "none":
        hidden = feed_forward(spec, layer, hidden, ports)
    else:
        hidden, weights = MIXERS[layer.spec.mixer](spec, layer, positions, hidden)
    with keep_alive(weights):
        return add_residual(spec, x, hidden, OUTPUT)


@dataclass
class Ports:
    """What a layer takes or returns beside its hidden states. The block fills in its results."""

    memory: Tensor | None = None  # the encoder's output
    bias: Tensor | None = None  # T5's first layer makes these two, and hands them up
    cross_bias: Tensor | None = None
    layer_input: Tensor | None = None  # Gemma 4's embedding for this layer
    attention_weights: Tensor | None = None
    kept: Tensor | None = None  # for the model's output, if that was asked for: the router's logits, or a cached key


Block = Callable[[ModelSpec, Group, Positions, Tensor, Ports | None], Tensor]
AFTER_ATTENTION, OUTPUT = "attention residual", "layer output"


def dropouts(spec: ModelSpec) -> tuple[float, float]:
    """After attention, and after the MLP."""
    chance, where = spec.residual_dropout, spec.residual_dropout_on
    return chance * (where != "mlp"), chance * (where != "attention")


def feed_forward(spec: ModelSpec, layer: Group, x: Tensor, ports: Ports | None, dropout: float = 0) -> Tensor:
    if layer.spec.mlp == "dense":
        return mlp(spec, layer, x, dropout)
    output, router_logits = sparse_mlp(spec, layer, x)
    if ports:
        ports.kept = router_logits
    return ops.dropout(output, dropout)


def add_residual(spec: ModelSpec, residual: Tensor, x: Tensor, label: str, dropout: float = 0) -> Tensor:
    branch = ops.dropout(x, dropout)
    return ops.add(label, residual, ops.scale(x.label, branch) if spec.residual_scale else branch)
