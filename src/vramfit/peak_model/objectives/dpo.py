"""DPOTrainer's loss: the policy over the chosen and rejected rows together, then the reference without a graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import blocks_of
from vramfit.peak_model.core.selection import zeros_for
from vramfit.peak_model.core.tape import Edge, Tensor
from vramfit.peak_model.kernels.lean_losses import chunked_log_probabilities
from vramfit.peak_model.layers.network import Group, LayerFunction, Network
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives.forward import Output
from vramfit.peak_model.objectives.losses import contiguous_rows, entropy_terms, fused_loss, logits_of, shifted


@dataclass
class Scores:
    log_probabilities: Tensor
    held: list[Tensor]  # what the trainer's variables still refer to
    measured: Tensor | None = None  # the logits from which metrics are taken, once the reference has run


def compute_loss(policy: Replica, reference: Replica | None, ids: Tensor) -> Output:
    """`reference` is the policy itself where that is run with its adapters off."""
    scores = score(policy, ids)
    reference_scores = None
    if reference:
        with without_graph(policy, reference):
            reference_scores = score(reference, ids)
    with keep_alive(reference_scores):
        if scores.measured is not None:
            _log_metrics(scores.measured)
        return Output(ops.reduce_last("loss", scores.log_probabilities), None, None)


@contextmanager
def without_graph(policy: Replica, reference: Replica | None = None) -> Iterator[None]:
    """For one more pass, by the reference if one is given."""
    with policy.tape.changed(grad_enabled=False, adapters_enabled=reference is not policy):
        policy.tape.begin("forward")
        yield


def score(replica: Replica, ids: Tensor) -> Scores:
    network, tape = replica.network, replica.tape
    with replica.forward():
        if tape.run.loss == "fused":
            return Scores(fused_loss(network, decode(network, ids, None)), [])
        if tape.run.loss == ADAPTIVE_LOSS:
            return Scores(chunked_log_probabilities(network, decode(network, ids, None)), [])
        logits, hidden_states = logits_and_hidden_states(network, ids)
    with keep_alive(hidden_states):
        logits = replica.upcast(logits)
        if tape.trainer.softmaxes_all_logits:  # its concatenated_forward returns views of the logits, and copies none
            logits = ops.cast(logits, "fp32")
            return Scores(whole_log_softmax(shifted(logits)), [logits])
        if tape.trainer.scores_unshifted_logits:  # ms-swift's get_per_token_logps
            return Scores(selective_log_softmax(logits), [])
        return _score_as_trl(logits)


def _score_as_trl(logits: Tensor) -> Scores:
    behaviours = logits.tape.behaviours
    if not behaviours.dpo_selects_log_probabilities:
        rows = shifted(logits)
        scores = whole_log_softmax(rows)
    else:
        rows = shifted(logits) if behaviours.dpo_holds_outputs else logits
        rows = contiguous_rows(rows) if behaviours.dpo_copies_shifted_logits else rows
        scores = selective_log_softmax(rows)
    if behaviours.dpo_holds_outputs:
        return Scores(scores, [logits, rows], rows)
    _log_mean(rows)
    return Scores(scores, [])


def logits_and_hidden_states(network: Network, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Some releases pass output_hidden_states, which keeps every layer's input even without a graph."""
    hidden_states: list[Tensor] = []
    run_layer = network.run_layer

    def keeping_input(layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
        hidden_states.append(x)
        return run_layer(layer, function, x)

    if network.tape.behaviours.dpo_asks_for_hidden_states and not network.tape.trainer.softmaxes_all_logits:
        network.run_layer = keeping_input
    hidden = decode(network, ids, None)
    network.run_layer = run_layer
    return logits_of(network, hidden), hidden_states


def _gather(x: Tensor) -> Tensor:
    """Each label's entry."""
    return x.tape.apply("log-probabilities of the labels", x.shape[:-1], x.dtype, [x], zeros_for, [x])


def whole_log_softmax(rows: Tensor) -> Tensor:
    return _gather(ops.saving_output("log-probabilities", contiguous_rows(rows)))


def selective_log_softmax(logits: Tensor) -> Tensor:
    """TRL's selective_log_softmax goes sequence by sequence, and autograd stacks their gradients."""
    tape, shape, dtype = logits.tape, logits.shape, logits.dtype
    if tape.behaviours.trl_has_log_probability_kernel:
        return _gather(logits)
    row: Shape = shape[1:]

    def backward(edges: Sequence[Edge], gradient: Tensor) -> ops.Gradients:
        # In 16 bits, each sequence's gradient takes the place of its saved log-probabilities.
        with keep_alive(dtype == "fp32" and tape.hold("logits gradient, sequence by sequence", shape, dtype)):
            briefly([tape.hold("logits gradient of one sequence", row, dtype) for _ in range(2)])
            return [tape.gradient(edges[0])]

    if dtype != "fp32":
        saved = tape.new("log-probabilities", shape if logits.wants_gradient else (2, *row), dtype)
        return tape.apply("log-probabilities of the labels", shape[:-1], dtype, [logits], backward, [saved])
    selected = _gather(logits)
    tape.hold("log-sum-exp terms", row, dtype)
    sums = tape.apply("log-sum-exp", shape[:-1], dtype, [logits], backward, [logits])
    return ops.add("log-probabilities of the labels", selected, sums)


def _log_metrics(rows: Tensor) -> None:
    if not rows.tape.behaviours.trl_has_log_probability_kernel:
        entropy_terms(rows)
    _log_mean(rows)


def _log_mean(rows: Tensor) -> None:
    """The mean of the chosen logits is logged, from a masked copy of them."""
    half: int | Dim = blocks_of(rows.shape[:1], 2)
    rows.tape.hold("chosen logits, copied for their mean", (half, *rows.shape[1:]), rows.dtype)
