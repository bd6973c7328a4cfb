"""Attention over a sequence that several GPUs share: PyTorch's ring under FSDP2, and DeepSpeed's Ulysses."""

from collections.abc import Callable, Sequence

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import blocks_of, product
from vramfit.peak_model.core.tape import CONTIGUOUS, Storage, Tape, Tensor
from vramfit.units import ITEM_BYTES

Scratch = Callable[[Shape, Shape], Sequence[Storage]]  # a kernel's in backward, by the query's and the key's shapes


def has_ring(tape: Tape) -> bool:
    run = tape.run
    is_entered = tape.training or tape.behaviours.trainer_evaluates_in_the_ring
    return run.context_parallel > 1 and run.strategy == "fsdp2" and is_entered


def has_ulysses(tape: Tape) -> bool:
    return tape.run.context_parallel > 1 and tape.run.strategy != "fsdp2"


def own_tokens(tape: Tape, length: Dim) -> int | Dim:
    """One GPU's part of a row. UlyssesSPDataLoaderAdapter wraps only the training data."""
    is_shared = has_ring(tape) or (has_ulysses(tape) and tape.training)
    return blocks_of((length,), tape.run.context_parallel) if is_shared else length


def _half(shape: Shape) -> Shape:
    return (*shape[:2], blocks_of((shape[2],), 2), *shape[3:])


def _blocks(ways: int, query: Shape, key: Shape) -> list[tuple[Shape, Shape]]:
    """The query and keys of each turn after a GPU's own, for the GPU that needs most.

    Load balancing gives an earlier rank's block half its keys, and a later rank's half the query. A third turn of
    either kind repeats the second.
    """
    turns = min(2, ways - 1)
    return [(query, _half(key))] * turns + [(_half(query), key)] * turns


def _gathered_keys(tape: Tape, key: Shape, dtype: str) -> list[Storage]:
    """_AllGatherRotater fetches every GPU's block in the first turn. Backward also keeps what it sent."""
    ways = tape.run.context_parallel
    tape.recorder.work("link", ITEM_BYTES[dtype], 2, *key, times=ways - 1)
    joined = tape.hold("keys and values to send", (2, *key), dtype)
    return [tape.hold("keys and values of the whole sequence", (ways, 2, *key), dtype), joined]


def _contiguous_keys(tape: Tape, key: Shape, dtype: str, count: int) -> list[Storage]:
    return [tape.hold("keys or values, contiguous", key, dtype) for _ in range(count)]


def ring_attention(q: Tensor, k: Tensor, v: Tensor, scratch: Scratch) -> Tensor:
    """_templated_ring_attention, with _SDPAMerger's sums in fp32."""
    tape, query, key, dtype = q.tape, q.shape, k.shape, q.dtype
    ways, copies = tape.run.context_parallel, sum(not x.dense or x.layout != CONTIGUOUS for x in (k, v))

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *query, key[2], times=2.5 * ways, kernel="attention")
        return _ring_backward(tape, query, key, dtype, copies, scratch)

    own = _contiguous_keys(tape, key, dtype, copies)
    gathered = _gathered_keys(tape, key, dtype)[0]
    block = tape.hold("attention output of one block", query, dtype)
    merged = tape.hold("attention output, merged", query, "fp32")
    del own
    for rows, _ in _blocks(ways, query, key):
        block = tape.hold("attention output of one block", rows, dtype)
        with keep_alive(tape.hold("attention output of one block", rows, "fp32")):
            update = tape.hold("difference of two blocks' outputs", rows, "fp32")
            update = tape.hold("difference of two blocks' outputs, weighted", rows, "fp32")
            update = tape.hold("attention output, merged", rows, "fp32")
            merged = update if rows == query else tape.hold("attention output, merged", query, "fp32")
            del update
    with keep_alive(gathered, block, merged):
        output = tape.new("attention output", query, dtype, layout=CONTIGUOUS)  # as _partial_update's cat leaves it
    statistics = tape.hold("attention log-sum-exp", query[:3], "fp32", "activations")
    tape.multiplies(dtype, *query, key[2], times=ways, kernel="attention")
    output.node = tape.record([q, k, v], backward, [q, k, v, output, statistics])
    return output


def _ring_backward(tape: Tape, query: Shape, key: Shape, dtype: str, copies: int, scratch: Scratch) -> ops.Gradients:
    """_templated_ring_attention_backward. The sums of the keys' and values' gradients travel around the ring."""
    ways, pair, label = tape.run.context_parallel, (2, *key), "key and value gradients"
    tape.recorder.work("link", ITEM_BYTES["fp32"], *pair, times=ways)

    def kernel(rows: Shape, keys: Shape) -> list[Storage]:
        gradients = [tape.hold("gradient of one block", shape, dtype) for shape in (rows, keys, keys)]
        with keep_alive(scratch(rows, keys)):
            return gradients

    query_sum = tape.hold("query gradient, summed", query, "fp32")
    sums = tape.hold(f"{label}, summed", pair, "fp32")
    own = _contiguous_keys(tape, key, dtype, copies)
    gathered = _gathered_keys(tape, key, dtype)
    block = kernel(query, key)
    sent = tape.hold(f"{label} to send", pair, "fp32")
    received = tape.hold(f"{label}, received", pair, "fp32")
    if ways > 2:  # the second turn joins its block for sending too, though all were gathered
        gathered[1] = tape.hold("keys and values to send", pair, dtype)
    del own
    for rows, keys in _blocks(ways, query, key):
        block = kernel(rows, keys)
        sums = sent = received
        if keys != key:
            sums = tape.hold(f"{label}, summed", pair, "fp32")
        sent = tape.hold(f"{label} to send", pair, "fp32")
        received = tape.hold(f"{label}, received", pair, "fp32")
        if rows != query:
            query_sum = tape.hold("query gradient, summed", query, "fp32")
    with keep_alive(gathered, block, sums, received):
        query_gradient = tape.new("query gradient", query, dtype, "temporaries")
        del query_sum
        with keep_alive(sent):
            both = tape.new(label, pair, dtype, "temporaries")
    return [query_gradient.alias(), both.alias(key), both.alias(key)]


def _copied(x: Tensor, step: str, shape: Shape, layout: int = CONTIGUOUS) -> Tensor:
    """A rearrangement or an exchange. Its backward makes as large a copy."""
    before = x.layout

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        return [edge and gradient.tape.gradient(edge, layout=before).alias() for edge in edges]

    return x.tape.apply(f"{x.label.partition(',')[0]}, {step}", shape, x.dtype, [x], backward, layout=layout)


def _exchanged(x: Tensor, shape: Shape) -> Tensor:
    tape = x.tape
    tape.recorder.work("link", ITEM_BYTES[x.dtype], *shape, times=1 - 1 / tape.run.context_parallel)
    return _copied(x, "exchanged", shape)


def _whole_sequence(x: Tensor) -> Tensor:
    """_combine_local_sequences: all tokens of a few heads, for a few tokens of all heads."""
    ways, (batch, heads, length, size) = x.tape.run.context_parallel, x.shape
    assert isinstance(heads, int)
    if heads < ways:
        x = _copied(x, "repeated", (batch, ways, length, size), x.layout)
    x = _copied(x, "sorted by GPU", x.shape)
    return _exchanged(x, (batch, max(1, heads // ways), product(length, ways), size))


def ulysses_attention(q: Tensor, k: Tensor, v: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """UlyssesSPAttentionHF.forward. `attend` is the attention function that it wraps."""
    batch, heads, length, size = q.shape
    assert isinstance(heads, int) and isinstance(size, int)
    several, tokens = ops.has_several_sequences(q), (batch, length, heads * size)
    whole = [_whole_sequence(x) for x in (q, k, v)]
    for index in range(len(whole)):
        if several or whole[index].shape[1] != 1:
            whole[index] = _copied(whole[index], "heads first", whole[index].shape)
    context = attend(*whole)
    with keep_alive(whole, context):
        sent = _copied(context, "tokens first", context.shape) if several else context
        output = _copied(_exchanged(sent, context.shape), "joined", tokens)
    del whole, context, sent
    return ops.batch_first(output)
