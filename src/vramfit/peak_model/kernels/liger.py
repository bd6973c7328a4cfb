"""Liger's Triton kernels, after liger_kernel/ops. Most write their gradients over what they saved."""

from collections.abc import Sequence
from functools import cache

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Point, Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import count_at
from vramfit.peak_model.core.tape import TOKEN_MAJOR, Edge, Storage, Tape, Tensor
from vramfit.peak_model.layers.network import Network

_GPT_OSS_CHUNKS = 8  # _GPT_OSS_FLCE_CHUNK_MEM_CONST


def _contiguous(x: Tensor) -> Tensor:
    return x if x.dense and x.layout != TOKEN_MAJOR else ops.clone(x)


def rms_norm(spec: ModelSpec, label: str, x: Tensor, weight: Tensor) -> Tensor:
    """LigerRMSNormFunction: no fp32 copy, and the output keeps the input's dtype."""
    tape, rows = x.tape, _contiguous(x)
    in_place = spec.block == "pre_norm" and not spec.attention_gate  # the others' gradients also feed the residual

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        return [
            edges[0] and (gradient.alias() if in_place else tape.gradient(edges[0]).alias()),
            edges[1] and tape.gradient(edges[1]),
        ]

    roots = tape.hold("norm inverse root", x.shape[:-1], "fp32", "activations")
    return tape.apply(label, x.shape, x.dtype, [rows, weight], backward, [rows, weight, roots])


def gated_product(label: str, gate: Tensor, up: Tensor) -> Tensor:
    """LigerSiLUMulFunction and LigerGELUMulFunction: the activation is never stored."""
    tape, inputs = gate.tape, [_contiguous(gate), _contiguous(up)]
    output = tape.new(label, gate.shape, gate.dtype)

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        return [
            edge and Tensor(tape, edge.label, edge.shape, edge.dtype, storage, 0).alias()
            for edge, storage in zip(edges, saved, strict=True)
        ]

    output.node = tape.record(inputs, backward, inputs)
    saved = output.node.saved if output.node else []
    return output


def rotate(x: Tensor, rotary: Sequence[Tensor]) -> Tensor:
    """LigerRopeFunction works in place on tokens that lie one after another, and copies other layouts."""
    tape = x.tape

    def token_major(each: Tensor) -> Tensor:
        if each.layout == TOKEN_MAJOR:
            return each.alias()
        return tape.new(each.label, each.shape, each.dtype, layout=TOKEN_MAJOR)

    output = token_major(x)
    output.node = tape.record([x], lambda edges, gradient: [token_major(gradient)], rotary)
    return output


@cache
def _chunk_rows(tokens: Shape, words: int, width: int) -> Dim:
    """A chunk's logits are about as large as the hidden states, rounded up to a power of two rows."""

    def rows(point: Point) -> int:
        count = count_at(tokens, point)
        return min(count, 1 << (-(-count // -(-words // width)) - 1).bit_length())

    return Dim(rows)


def _sums_in_place(tape: Tape, head: Tensor, dtype: str) -> bool:
    """Whether addmm adds a chunk's share straight into the head's gradient."""
    behaviours = tape.behaviours
    if behaviours.liger_always_sums_in_place:
        return True
    if dtype == "fp32" or not tape.job.capacity.has_bf16:  # it asks for Ampere or later
        return False
    if head.dtype == "fp32":
        return behaviours.liger_sums_fp32_in_place and behaviours.addmm_takes_output_dtype
    return behaviours.liger_sums_16_bits_in_place and head.dtype == dtype


def _one_chunk(hidden: Tensor, head: Tensor, rows: Dim, *, trains_head: bool) -> Tensor:
    """A turn of the loop in fused_linear_cross_entropy_forward, after the first. It leaves the chunk's logits."""
    tape, (words, width) = hidden.tape, head.shape
    behaviours, dtype, chunk = tape.behaviours, tape.autocast or hidden.dtype, (rows, words)
    last: list[Storage] = []
    if behaviours.liger_keeps_last_chunk:
        last.append(tape.hold("logits of the last chunk", chunk, dtype))
    logits = ops.linear("logits of one chunk", hidden.alias((rows, width)), head.alias())
    if behaviours.liger_upcasts_chunks:
        ops.cast(logits, "fp32")
    last.clear()
    ops.cast(head, dtype)  # the product for the input's gradient casts the head again
    if trains_head and not _sums_in_place(tape, head, dtype):
        ops.cast(tape.new("head gradient of one chunk", head.shape, dtype, "temporaries"), "fp32")
    elif trains_head and behaviours.liger_always_sums_in_place:
        ops.cast(logits, hidden.dtype)
    return logits


def _record_traffic(hidden: Tensor, head: Tensor, rows: Dim, *, trains_head: bool) -> None:
    """Every chunk passes over the whole head, and a small model with many words has over a hundred chunks."""
    tape, tokens = hidden.tape, hidden.shape[:-1]
    dtype, chunks = tape.autocast or hidden.dtype, _chunks(tokens, rows)
    # The logits are written, read twice by the kernel, written over, and read for each gradient.
    tape.moves(dtype, *tokens, head.shape[0], times=5 + trains_head)
    tape.moves(dtype, chunks, *head.shape, times=2)
    if trains_head:
        tape.moves(head.dtype, chunks, *head.shape, times=2)
        for each in () if _sums_in_place(tape, head, dtype) else (dtype, "fp32"):
            tape.moves(each, chunks, *head.shape, times=2)


def _chunks(tokens: Shape, rows: Dim) -> Dim:
    return Dim(lambda point: -(-count_at(tokens, point) // rows.at(point)))


def fused_linear_cross_entropy(network: Network, hidden: Tensor) -> Tensor:
    """The gradients are computed in the forward pass, chunk by chunk, and saved in place of the inputs."""
    tape, head = hidden.tape, network.after["head"].weight
    assert head
    tokens, words, width = hidden.shape[:-1], network.spec.vocab_size, network.spec.model_dim
    is_enlarged = network.spec.model_type == "gpt_oss" and tape.behaviours.liger_enlarges_gpt_oss_chunks
    rows = _chunk_rows(tokens, words, width * (_GPT_OSS_CHUNKS if is_enlarged else 1))

    gradients: list[Tensor] = []

    def backward(edges: Sequence[Edge | None], gradient: Tensor) -> ops.Gradients:
        made: ops.Gradients = [*gradients, None][:2]
        gradients.clear()
        return made

    held: list[object] = [tape.hold("shifted labels", tokens, "int64")]
    gradients.append(tape.new("final norm output gradient", hidden.shape, hidden.dtype, "temporaries"))
    if head.wants_gradient:
        gradients.append(tape.new(f"{head.label} gradient", head.shape, head.dtype, "gradients"))
    held.append(tape.hold("per-token losses", tokens, "fp32"))
    with tape.grad_mode(False), tape.untimed():
        held.append(_one_chunk(hidden, head, rows, trains_head=len(gradients) > 1))
    _record_traffic(hidden, head, rows, trains_head=len(gradients) > 1)
    # The logits, then each gradient.
    tape.multiplies(tape.autocast or hidden.dtype, *tokens, words, width, times=1 + len(gradients))
    with keep_alive(held):
        return tape.apply("loss", (1,), "fp32", [hidden, head], backward)
