"""From the final norm's output to the loss: the model's own head, and the ones that avoid whole logits."""

from functools import cache, partial

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import Dim, Point, Shape
from vramfit.models.spec import ModelSpec
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.autograd import checkpoint
from vramfit.peak_model.core.dims import at_most, over_tokens, plus, product
from vramfit.peak_model.core.selection import gather, zeros_for
from vramfit.peak_model.core.tape import Condition, Storage, Tensor
from vramfit.peak_model.kernels.lean_losses import chunks_by_free_memory, cut_cross_entropy
from vramfit.peak_model.kernels.liger import fused_linear_cross_entropy
from vramfit.peak_model.layers.network import Network, Weights
from vramfit.peak_model.layers.projections import project
from vramfit.units import ITEM_BYTES

_CHUNK_TOKENS = 256  # TRL's chunked loss
_CHUNK_PASSES = 2 * (2 * 4 + 3)  # it writes and reads four tensors like the logits, twice, and three gradients
_TILE_TOKENS, _TILE_WORDS = 4096, 32768  # TRL's fused head
_RUNNING_STATISTICS, _SAVED_STATISTICS = 11, 3  # the vectors of one number a token that it keeps, and that it saves
_ENTROPY_ROWS = 128  # entropy_from_logits' chunk_size


def logits_of(network: Network, hidden: Tensor) -> Tensor:
    logits = hidden.tape.on_logits(project(network.after["head"], hidden, "logits"))
    if network.spec.logit_scale:
        logits = ops.scale("logits", logits)
    if network.spec.logit_softcap:
        logits = ops.scale("logits", logits)
        logits = ops.saving_output("logits", logits)
        logits = ops.scale("logits", logits)
    return ops.cast(logits, "fp32") if hidden.tape.behaviours.model_returns_fp32_logits else logits


def shifted(x: Tensor) -> Tensor:
    """x[:, :-1]."""
    batch, length, width = x.shape
    return ops.narrow(x, (batch, plus(length, -1), width))


def contiguous_rows(x: Tensor) -> Tensor:
    """A shifted tensor has gaps between its sequences, so flattening it copies unless there is only one."""
    return ops.clone(x, f"shifted {x.label}") if ops.has_several_sequences(x) else x


def full_loss(logits: Tensor) -> Tensor:
    """ForCausalLMLoss."""
    wide = ops.cast(logits, "fp32")
    behaviours, spec = logits.tape.behaviours, logits.tape.job.model.spec
    if spec and spec.vision_tower and spec.vision_tower.kind == "siglip" and behaviours.multimodal_loss_gathers_logits:
        scored, run = shifted(wide), logits.tape.run
        if (
            run.padded or not logits.tape.trainer.bare_loop
        ):  # Gemma3ForConditionalGeneration picks out the unpadded positions
            scored = _gathered_rows(scored, product(*scored.shape[:-1]), "shifted logits")
        else:
            scored = contiguous_rows(scored)
    else:
        scored = contiguous_rows(shifted(wide)) if behaviours.loss_copies_shifted_logits else wide
    labels = logits.tape.new("shifted labels", scored.shape[:-1], "int64")
    return _negative_log_likelihood(ops.saving_output("log-probabilities", scored), labels)


def _negative_log_likelihood(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    return labels.tape.apply("loss", (1,), "fp32", [log_probabilities], zeros_for, [log_probabilities, labels])


def smoothed_loss(logits: Tensor, *, shift: bool) -> Tensor:
    """LabelSmoother. Both the log-probabilities and their negation are saved."""
    scored = contiguous_rows(shifted(logits)) if shift else logits
    negated = ops.scale("negated log-probabilities", ops.saving_output("log-probabilities", scored))
    labels = logits.tape.new("shifted labels", (*scored.shape[:-1], 1), "int64")
    # The gradient of their sum is one number, expanded, so only the gather's takes room.
    return gather("loss", negated, labels, labels.shape)


def measure_accuracy(logits: Tensor) -> None:
    """SFTTrainer.compute_loss logs entropy and accuracy from the logits, while the graph is alive."""
    tape, behaviours = logits.tape, logits.tape.behaviours
    if not behaviours.trl_measures_accuracy or behaviours.trl_has_log_probability_kernel:
        return
    with tape.grad_mode(False):
        if behaviours.trl_entropy_follows_shift:
            entropy_terms(shifted(logits))
            return
        if behaviours.trl_measures_entropy:
            entropy_terms(logits)
        contiguous_rows(shifted(logits))


def entropy_terms(logits: Tensor) -> None:
    """entropy_from_logits flattens its input, then takes log_softmax, exp and their product of a few rows."""
    tape = logits.tape
    with keep_alive(logits.dense or contiguous_rows(logits.alias())):
        rows = (
            at_most(product(*logits.shape[:-1]), _ENTROPY_ROWS)
            if tape.behaviours.trl_entropy_takes_128_rows
            else logits.shape[1]
        )
        briefly([tape.hold("entropy terms", (rows, logits.shape[-1]), logits.dtype) for _ in range(3)])


def _gathered_rows(x: Tensor, rows: Dim, label: str = "labelled hidden states") -> Tensor:
    """x[index], at worst every position."""
    index = x.tape.hold("labelled positions", (rows,), "int64", "activations")
    return x.tape.apply(label, (rows, x.shape[-1]), x.dtype, [x], zeros_for, [index])


def kept_states(hidden: Tensor) -> Tensor:
    """ms-swift's prepare_logits_to_keep indexes one row by a mask, and its Liger patch copies a slice of several."""
    if not hidden.tape.trainer.selects_labelled_states:
        return hidden
    return hidden.tape.apply("labelled hidden states", hidden.shape, hidden.dtype, [hidden], zeros_for)


@cache
def _more_than_one_chunk(rows: Dim) -> Condition:
    def condition(point: Point) -> bool:
        return rows.at(point) > _CHUNK_TOKENS

    return condition


def chunked_loss(network: Network, hidden: Tensor) -> Tensor:
    """_chunked_cross_entropy_loss. Two chunks show all that any number does: the second one accumulates."""
    tape, head = hidden.tape, network.after["head"]
    scored = contiguous_rows(shifted(hidden))
    rows = product(*scored.shape[:-1])
    scored = _gathered_rows(scored, rows)
    chunk_shape = (at_most(rows, _CHUNK_TOKENS), hidden.shape[-1])

    def one_chunk() -> Tensor:
        return checkpoint(partial(_chunk_loss, network.spec, head), ops.narrow(scored, chunk_shape), "nonreentrant")

    # The logits are made twice, then each gradient; and the softmax and entropy pass over them in fp32.
    assert head.weight
    tape.multiplies(tape.autocast or hidden.dtype, rows, *head.weight.shape, times=3 + head.weight.wants_gradient)
    tape.recorder.work("memory", rows, head.weight.shape[0], ITEM_BYTES["fp32"], times=_CHUNK_PASSES)
    loss = one_chunk()
    return ops.add("loss", loss, one_chunk()) if tape.when(_more_than_one_chunk(rows)) else loss


def _chunk_loss(spec: ModelSpec, head: Weights, rows: Tensor) -> Tensor:
    tape, label = rows.tape, "logits of one chunk"
    assert head.weight
    weight = ops.view(ops.cast(head.weight, rows.dtype), head.weight.shape)
    logits = ops.cast(ops.linear(label, rows, weight, head.bias), "fp32")
    del weight
    if spec.logit_scale:
        logits = ops.scale(label, logits)
    if spec.logit_softcap:
        logits = ops.soft_cap(label, logits)
    log_probabilities = ops.saving_output("log-probabilities of one chunk", logits)
    loss = _negative_log_likelihood(log_probabilities, tape.new("labels", rows.shape[:1], "int64"))
    # The entropy is only logged, but it is in the graph, so it is recomputed and saves its terms too.
    terms = ops.multiply("entropy terms", ops.saving_output("entropy terms", log_probabilities), log_probabilities)
    ops.multiply("entropy", ops.reduce_last("entropy", terms), tape.new("labelled", (1,), "bool"))
    return loss


def fused_loss(network: Network, hidden: Tensor, labelled: Dim | None = None) -> Tensor:
    """TRL's ChunkedLogProbFunction: one tile of logits at a time, computed again in backward.

    `labelled` is how many tokens of each row are scored, where that is known to be fewer than all.
    """
    tape, head = hidden.tape, network.after["head"].weight
    assert head
    scored = shifted(hidden)
    rows = product(scored.shape[0], labelled or scored.shape[1])
    scored = _gathered_rows(scored, rows)
    words, width = network.spec.vocab_size, hidden.shape[-1]
    dtype, hidden_dtype, head_dtype = tape.autocast or hidden.dtype, hidden.dtype, head.dtype
    tile_rows = at_most(rows, _TILE_TOKENS)

    def statistics(count: int) -> list[Storage]:
        return [tape.hold("per-token statistics", (rows,), "fp32", "activations") for _ in range(count)]

    def cast_of(label: str, shape: Shape, source: str, present: Dim | None = None) -> Storage | None:
        return tape.hold(label, shape, dtype, present=present) if source != dtype else None

    def over_tiles(keeps_weights: bool) -> list[Storage | None]:
        """Returns what the loops leave bound. A variable's old value lives until its new one is made."""
        held = [tape.hold("logits tile", (tile_rows, _TILE_WORDS), dtype)]
        chunk = cast_of("hidden states of one tile", (tile_rows, width), hidden_dtype)
        weights = cast_of("head weights of one tile", (min(words, _TILE_WORDS), width), head_dtype)
        if not keeps_weights:
            weights = None
        elif words > _TILE_WORDS:
            cast_of("head weights of the next tile", (min(words - _TILE_WORDS, _TILE_WORDS), width), head_dtype)
        cast_of("hidden states of the next tile", (tile_rows, width), hidden_dtype, over_tokens((rows,), _TILE_TOKENS))
        return [*held, chunk, weights]

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        sums = [edge and tape.gradient(edge, "fp32") for edge in edges]
        with keep_alive(over_tiles(keeps_weights=True)):
            return [
                total if not edge or edge.dtype == "fp32" else tape.gradient(edge)
                for edge, total in zip(edges, sums, strict=True)
            ]

    tape.multiplies(dtype, rows, words, width, times=3 + head.wants_gradient)  # the logits twice, and each gradient
    targets = tape.hold("labels", (rows,), "int64", "activations")
    with keep_alive(statistics(_RUNNING_STATISTICS), over_tiles(keeps_weights=False)):
        inputs = [scored, head, network.after["head"].bias]
        return tape.apply(
            "loss", (1,), "fp32", inputs, backward, [scored, head, targets, *statistics(_SAVED_STATISTICS)]
        )


LOGITLESS_LOSSES = {
    "chunked": chunked_loss,
    "fused": fused_loss,
    "liger": fused_linear_cross_entropy,
    "cce": cut_cross_entropy,
    ADAPTIVE_LOSS: chunks_by_free_memory,
}
