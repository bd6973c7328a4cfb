"""NemotronHMamba2Mixer in plain PyTorch. mamba-ssm's kernels need less, and are not modelled."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import LENGTH, Dim
from vramfit.models.parts import Recurrent
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import blocks_of, over_tokens, plus, rounded_up
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.network import Group, Weights, begin_last_projection
from vramfit.peak_model.layers.norms import divide_by_rms
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project
from vramfit.peak_model.layers.recurrent.convolution import convolve, without_padding

_DECAY, _STATES, _OUTPUT = "decay between tokens", "recurrent states", "scan output"


def mamba(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, None]:
    sizes = spec.recurrent
    assert sizes
    hidden = without_padding(x, positions)
    gate, mixed, step = ops.split(
        project(layer["scan_in"], hidden), [sizes.value_dim, sizes.conv_dim, sizes.value_heads]
    )
    del hidden
    mixed = without_padding(convolve(layer["conv"], mixed, positions, activated=True), positions)
    values, keys, queries = ops.split(mixed, [sizes.value_dim, *[sizes.key_heads * sizes.key_size] * 2])
    output = _scan(sizes, layer, values, keys, queries, step)
    if positions.cache is not None:
        state = (x.shape[0], sizes.value_dim, sizes.key_size)
        positions.cache.append(x.tape.hold("cached state", state, "fp32", "activations"))
    output = _gated_norm(layer["scan_norm"], ops.view(output, gate.shape), gate)
    begin_last_projection(layer, x)
    return project(layer["scan_out"], ops.cast(output, x.dtype)), None


def _segment_decay(x: Tensor, size: int | Dim) -> Tensor:
    """exp(segment_sum(x)): two masked copies and a running sum between them."""
    spread = selection.copied(_DECAY, x, (*x.shape[:-1], size))
    sums = ops.scale(_DECAY, spread)
    sums = ops.scale(_DECAY, sums)
    del spread
    return ops.saving_output(_DECAY, sums)


def _scan(sizes: Recurrent, layer: Group, values: Tensor, keys: Tensor, queries: Tensor, step: Tensor) -> Tensor:
    """mamba2_chunk_scan. Tensors are batch × heads × tokens × size."""
    (batch, length, _), heads = values.shape, sizes.value_heads
    real, rows = (batch, heads, length), (batch, heads, rounded_up(length, sizes.chunk))
    chunks = blocks_of((length,), sizes.chunk)
    step = ops.saving_input("step", ops.add("step", step, parameter_of(layer["step_bias"])))
    step = ops.view(ops.cast(step, "fp32"), (*real, 1))
    hidden = ops.view(ops.cast(values, "fp32"), (*real, sizes.value_size))
    pair = [selection.copied(each.label, ops.cast(each, "fp32"), (*real, sizes.key_size)) for each in (keys, queries)]
    padded = (*rows, sizes.value_size)
    skipped = ops.weigh("skipped input", parameter_of(layer["skip"]), selection.copied("scan input", hidden, padded))
    hidden = ops.multiply("scan input", hidden, step)
    rate = ops.multiply("decay", step, ops.cast(parameter_of(layer["decay"]), "fp32"))
    hidden, rate, key, query = (
        selection.copied(each.label, each, (*rows, each.shape[-1])) for each in (hidden, rate, *pair)
    )
    del pair
    between = _segment_decay(rate, sizes.chunk)
    scores = ops.matrix_product("scores within chunks", query, key, between.shape, reordered=(0, 1))
    weights = ops.multiply("weights within chunks", scores, between)
    within = ops.matrix_product(_OUTPUT, weights, hidden, padded, reordered=(1,))
    decayed = ops.multiply("decayed keys", key, ops.saving_output("decay", rate))
    each_chunk, one_more = (batch, heads, chunks, sizes.value_size, sizes.key_size), plus(chunks, 1)
    states = ops.matrix_product(_STATES, decayed, hidden, each_chunk, reordered=(0, 1))
    states = ops.concatenate(_STATES, [states], (batch, heads, one_more, *each_chunk[3:]))
    across = _segment_decay(ops.narrow(rate, (batch, heads, one_more, 1)), one_more)
    carried = ops.matrix_product(
        _STATES, across, states, states.shape, reordered=(1,) * ops.has_several_sequences(values)
    )
    states = ops.narrow(carried, each_chunk)
    several = values.tape.when(over_tokens((LENGTH,), sizes.chunk).at)  # one chunk's states need no copy
    read = ops.matrix_product(_OUTPUT, query, states, padded, reordered=(0, 1) if several else (0,))
    earlier = ops.multiply(_OUTPUT, read, ops.saving_output("decay", rate))
    with keep_alive(within, earlier):
        output = ops.add(_OUTPUT, ops.clone(ops.add(_OUTPUT, within, earlier)), skipped)
        return ops.view(output, (*real, sizes.value_size))


def _gated_norm(weights: Weights, x: Tensor, gate: Tensor) -> Tensor:
    """Zamba2RMSNormGated, which gates first."""
    label = "gated norm output"
    hidden = ops.multiply(label, ops.cast(x, "fp32"), ops.saving_input("gate activation", ops.cast(gate, "fp32")))
    return ops.weigh(label, parameter_of(weights), ops.cast(divide_by_rms(hidden), x.dtype))
