"""The heads of encoders and encoder-decoders. Their losses are a plain CrossEntropyLoss, with no shift."""

from collections.abc import Sequence

from vramfit.peak_model import ops
from vramfit.peak_model.mlp import activate
from vramfit.peak_model.network import Network
from vramfit.peak_model.norms import normalize
from vramfit.peak_model.projections import project
from vramfit.peak_model.tape import Edge, Tensor


def token_logits(network: Network, hidden: Tensor) -> Tensor:
    """BertLMPredictionHead, or the lm_head of T5 and BART."""
    spec, after = network.spec, network.after
    if spec.head_transform:
        states = project(after["head_dense"], hidden)
        states = activate(spec, states, "head activation")
        states = normalize(spec, after["head_norm"], states, "layer")
    else:
        states = ops.scale("scaled hidden states", hidden) if spec.output_scale else hidden
    logits = project(after["head"], states, "logits")
    return ops.add("logits", logits, network.logit_offset) if network.logit_offset else logits


def class_logits(network: Network, hidden: Tensor) -> Tensor:
    """One token of each sequence, through a projection, an activation and a dropout."""
    first = ops.narrow(hidden, (hidden.shape[0], hidden.shape[2]))
    pooled = ops.saving_output("pooled output", project(network.after["pooler"], first))
    return project(network.after["classifier"], ops.dropout(pooled, network.spec.residual_dropout), "logits")


def cross_entropy(logits: Tensor) -> Tensor:
    """Its log_softmax stays in the logits' dtype. Only nll_loss is on autocast's fp32 list."""

    def backward(edges: Sequence[Edge], gradient: Tensor) -> ops.Gradients:
        return [gradient.tape.gradient(edges[0])]

    narrow = ops.saving_output("log-probabilities", logits)
    scores = ops.autocast_to_fp32(narrow)
    return logits.tape.apply("loss", (1,), "fp32", [scores], backward, [scores])
