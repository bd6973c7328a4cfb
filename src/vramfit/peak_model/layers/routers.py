"""How a mixture chooses each token's experts, and the loss that evens their load."""

from collections.abc import Sequence

from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.network import Group, Network
from vramfit.peak_model.layers.norms import normalize_unscaled
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.projections import project

WEIGHTS, _LOGITS, _SCORES = "routing weights", "router logits", "router probabilities"


def route(spec: ModelSpec, layer: Group, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the weight of each chosen expert, and the choices."""
    logits, count = _logits(spec, layer, x), spec.experts_per_token
    if spec.routing == "chosen":  # a softmax over the chosen experts alone
        scores, chosen = selection.top_k(WEIGHTS, logits, count)
        return logits, ops.softmax(WEIGHTS, scores, scores.dtype), chosen
    if "sigmoid" in spec.routing:
        scores = ops.saving_output(_SCORES, ops.cast(logits, "fp32") if spec.routing == "sigmoid_fp32" else logits)
        chosen = x.tape.new(f"{WEIGHTS} indices", (*x.shape[:-1], count), "int64")
        weights = selection.gather(WEIGHTS, scores, chosen, chosen.shape)
    else:
        dtype = logits.dtype if spec.routing == "plain" and not x.tape.autocast else "fp32"
        weights, chosen = selection.top_k(WEIGHTS, ops.softmax(_SCORES, logits, dtype), count)
    total = ops.reduce_last("sum of routing weights", weights)
    # Only a division that is not in place takes the dtype of its sum, which autocast makes in fp32.
    weights = ops.divide(WEIGHTS, weights, ops.autocast_to_fp32(total) if spec.routing == "sigmoid" else total)
    if spec.routing == "normed":
        weights = ops.multiply(WEIGHTS, weights, parameter_of(layer["expert_scale"]))
    if not x.tape.behaviours.experts_are_fused and not spec.routing.startswith("wide"):
        weights = ops.cast(weights, x.dtype)
    elif spec.routing == "narrowed":
        weights = ops.cast(weights, logits.dtype)
    return logits, weights, chosen


def _logits(spec: ModelSpec, layer: Group, x: Tensor) -> Tensor:
    router = layer["router"]
    if spec.routing == "normed":
        scaled = ops.multiply("router input", normalize_unscaled(x), parameter_of(layer["router_scale"]))
        return project(router, ops.scale("router input", scaled), _LOGITS)
    if router.module.kind == "linear":
        return project(router, x, _LOGITS)
    if spec.routing.startswith("wide"):
        return ops.linear(_LOGITS, ops.cast(x, "fp32"), ops.cast(parameter_of(router), "fp32"))
    return ops.linear(_LOGITS, x, parameter_of(router), router.bias)


def balancing_loss(network: Network, router_logits: Sequence[Tensor], loss: Tensor) -> Tensor:
    """load_balancing_loss_func, which keeps a softmax of every layer's router."""
    tape = network.tape
    sparse = [layer for layer in network.layers if layer.spec.mlp != "dense"]
    for layer, logits in zip(sparse, router_logits, strict=True):
        tape.begin("central_activation", layer.layers, backward="central_autograd")
        probabilities = ops.softmax("router probabilities", logits, "fp32" if tape.autocast else logits.dtype)
        term = tape.apply("load-balancing term", (1,), "fp32", [probabilities], selection.zeros_for)
        loss = ops.add_in_place(loss, term)
        del probabilities, term
    tape.begin("central_activation", backward="central_autograd")
    return loss
