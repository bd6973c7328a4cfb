"""Two more losses that never hold all the logits: Cut Cross Entropy, and chunks sized by the free memory."""

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import Dim
from vramfit.options.declared import SHARDS_WEIGHTS
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import at_most, blocks_of, product
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.network import Network
from vramfit.run.checkpoint import stored_bytes, unknown_skipped_bytes
from vramfit.run.job import Job
from vramfit.run.parallel.placement import placement_of
from vramfit.units import GIB, ITEM_BYTES

_MOST_BUDGET = 4 * GIB
_NO_LIMIT = 2**60
_ROW_CHUNKS = 4  # at least, for each row of GRPO's log-probabilities


def _bias(network: Network) -> Tensor | None:
    return network.after["head"].bias


def cut_cross_entropy(network: Network, hidden: Tensor) -> Tensor:
    """LinearCrossEntropyFunction. Its logits never leave the kernel, and its gradients may be summed in fp32."""
    tape, head = hidden.tape, network.after["head"].weight
    assert head
    inputs, words = [ops.autocast(each) for each in (hidden, head, _bias(network)) if each], (network.spec.vocab_size,)
    dtype, sizes = inputs[0].dtype, (*hidden.shape, *words)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *sizes, times=1 + sum(map(bool, edges[:2])))
        sums = [edge and tape.gradient(edge, "fp32") for edge in edges]
        with keep_alive(sums, tape.hold("order of the words", words, "int64")):
            return selection.zeros_for(edges, gradient)

    tape.multiplies(dtype, *sizes)
    saved = [
        tape.hold("log-sum-exp", hidden.shape[:-1], "fp32", "activations"),
        tape.hold("mean logits", words, "fp32"),
    ]
    return tape.apply("loss", (1,), "fp32", inputs, backward, [*inputs, *saved])


def _chunk_tensors(tape: Tape) -> list[tuple[str, str]]:
    """Uncompiled. They come to the 16 bytes for each logit that _get_chunk_multiplier allows for."""
    narrow = tape.autocast or tape.run.dtype
    wide = [(name, "fp32") for name in ("logits", "log-probabilities", "logits gradient")]
    return [("logits", narrow), *wide, ("logits gradient", narrow)]


def _loss_chunk_tensors(tape: Tape) -> list[tuple[str, str]]:
    """What the budget allows for. Compiled, the steps between the logits and their gradient are never stored."""
    tensors = _chunk_tensors(tape)
    return [tensors[0], tensors[-1]] if tape.behaviours.adaptive_loss_budgets_compiled_chunk else tensors


def _one_chunk(tape: Tape, rows: int | Dim, words: int, tensors: list[tuple[str, str]]) -> list[Storage]:
    return [tape.hold(f"{name} of one chunk", (rows, words), dtype) for name, dtype in tensors]


def _most_chunk_bytes(job: Job) -> int:
    """The budget is half of what is free at the first call, which is at most all that the weights leave."""
    run, free = job.run, job.capacity.free_bytes
    skipped, _ = unknown_skipped_bytes(job)  # where that is a bound, the run is judged with it
    weights = (stored_bytes(job, run.dtype) + skipped) // (run.gpus if run.strategy in SHARDS_WEIGHTS else 1)
    if run.strategy == "split":
        placement = placement_of(job)
        weights = placement.weight_bytes[placement.head]
    left = _NO_LIMIT if free is None else free - weights
    # get_chunk_size once rounded to the nearest count, so a single chunk could take twice the budget.
    return left if job.behaviours.adaptive_loss_is_uncapped else min(_MOST_BUDGET, left // 2)


def chunks_by_free_memory(network: Network, hidden: Tensor) -> Tensor:
    """The gradients are made in the forward pass and saved, and backward scales a copy of each."""
    tape, head, words = hidden.tape, network.after["head"].weight, network.spec.vocab_size
    assert head
    wanted = [each for each in (hidden, head) if each.wants_gradient]
    saved = [tape.hold(f"{each.label} gradient, unscaled", each.shape, each.dtype, "activations") for each in wanted]
    tensors = _loss_chunk_tensors(tape)
    row_bytes = words * sum(ITEM_BYTES[dtype] for _, dtype in tensors)
    rows = at_most(product(*hidden.shape[:-1]), max(1, _most_chunk_bytes(tape.job) // row_bytes))
    with (
        tape.grad_mode(False),
        keep_alive(ops.cast(head, tape.autocast or head.dtype), _one_chunk(tape, rows, words, tensors)),
    ):
        briefly(head in wanted and tape.hold("head gradient of one chunk", head.shape, head.dtype))
    tape.multiplies(tape.autocast or hidden.dtype, *hidden.shape, words, times=1 + len(wanted))
    for _, dtype in tensors:  # only one chunk was made, and each is written and read
        tape.moves(dtype, *hidden.shape[:-1], words, times=2)
    return tape.apply("loss", (1,), "fp32", [hidden, head, _bias(network)], selection.zeros_for, saved)


def chunked_log_probabilities(network: Network, hidden: Tensor) -> Tensor:
    """chunked_hidden_states_selective_log_softmax takes part of a row at a time. Backward makes its logits again."""
    tape, head, words = hidden.tape, network.after["head"].weight, network.spec.vocab_size
    rows, sizes = blocks_of(hidden.shape[1:2], _ROW_CHUNKS), (*hidden.shape, words)
    dtype = tape.autocast or hidden.dtype

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *sizes, times=1 + sum(map(bool, edges[:2])))
        with keep_alive(_one_chunk(tape, rows, words, _chunk_tensors(tape))):
            return selection.zeros_for(edges, gradient)

    tape.multiplies(dtype, *sizes)
    briefly(_one_chunk(tape, rows, words, _chunk_tensors(tape)))
    inputs = [hidden, head, _bias(network)]
    return tape.apply("log-probabilities of the labels", hidden.shape[:-1], "fp32", inputs, backward, [hidden])
