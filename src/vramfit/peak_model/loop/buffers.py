"""The tensors that a model keeps beside its weights."""

from collections.abc import Iterator

from vramfit.memory.timeline import Shape
from vramfit.models.weights.towers import tower_spec
from vramfit.peak_model.layers.network import Network

_CAUSAL = "causal mask buffer"


def load_buffers(network: Network, window: str) -> None:
    tape, spec, behaviours, history = network.tape, network.spec, network.tape.behaviours, network.tape.history

    def keep(label: str, shape: Shape, dtype: str, copies: int = 1) -> None:
        network.buffers += [tape.hold(label, shape, dtype, "weights") for _ in range(copies)]

    rows, square = spec.max_length + spec.position_offset, (spec.max_length, spec.max_length)
    if history.layers_keep_rotary_tables:  # they grow to the longest sequence that they meet
        rows = tape.when(lambda point: max(spec.max_length, point.length))
    rotated, copies = spec.rotary_dim or spec.head_size, 2 if behaviours.rotary_keeps_original_frequencies else 1
    if spec.positions == "rotary" and spec.rotary_style == "pairs":
        keep("rotary table", (rows, rotated), "fp32")
    elif spec.positions == "rotary" and not history.layers_make_rotary_tables:
        widths = [rotated, spec.full_head_size or rotated][: spec.rotary_tables]
        for width in widths if any(layer.spec.rotates for layer in network.layers) else ():
            keep("rotary frequencies", (width // 2,), "fp32", copies)
    if spec.architecture == "encoder" and spec.embedding_norm:
        keep("position and token type ids", (rows,), "int64", 2 if spec.token_types else 1)
    if spec.embedding_scale and not (spec.decoder_layers or history.scales_outside_embedding):  # BART's is a number
        keep("embedding scale", (1,), tape.run.dtype, 2 if spec.layer_input_dim else 1)
    for buffer in _of_towers(network, copies):
        keep(*buffer)
    if spec.logit_offset:
        network.logit_offset = tape.new("final_logits_bias", (spec.vocab_size,), tape.run.dtype, "weights")
    if spec.causal_buffer == "model":
        keep(_CAUSAL, square, "bool")
    for layer in network.layers:
        tape.enter(window, layer.layers)
        tape.card = layer.card
        keep(_CAUSAL, square, "bool", spec.causal_buffer == "layers" or history.layers_keep_causal_mask)
        keep("router's bias", (spec.num_experts or 0,), "fp32", spec.router_bias and layer.spec.mlp == "experts")
        keep("layer scale", (1,), tape.run.dtype, spec.block == "gemma4")
        keep("masked_bias", (1,), "fp32", history.layers_keep_masked_bias)
        keep("rotary frequencies", (rotated // 2,), "fp32", history.layers_keep_rotary_frequencies)
        keep("rotary tables of one layer", (rows, rotated), tape.run.dtype, 2 * history.layers_keep_rotary_tables)
    tape.enter(window)
    tape.card = 0


def _of_towers(network: Network, copies: int) -> Iterator[tuple[str, Shape, str, int]]:
    spec, dtype = network.spec, network.tape.run.dtype
    clipped = sum(count for weights, count in network.counted() if weights.module.clipped)
    yield "bounds of a clipped layer", (1,), dtype, 4 * clipped
    if spec.audio_tower and spec.audio_tower.num_layers:
        yield "audio frequencies", (spec.audio_tower.model_dim // 2,), dtype, 1
        yield "audio score cap", (1,), dtype, spec.audio_tower.num_layers
    if (tower := spec.vision_tower) is None:
        return
    size = tower.model_dim // tower.num_heads
    if tower.kind == "siglip":
        yield "patch position ids", (tower.patches,), "int64", 1
    elif tower.kind == "llama4":
        yield "vision rotary table", (tower.patches + 1, size), "fp32", 1
    elif tower_spec(tower).positions == "rotary" and tower.num_layers:
        yield "vision rotary frequencies", (size // (2 if tower.kind == "pixtral" else 4),), "fp32", copies
    yield "image statistics", (tower.model_dim,), dtype, 2 * tower.standardized
