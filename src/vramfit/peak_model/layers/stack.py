"""A stack of layers, written like transformers' modeling files so that its tensors live as long as theirs.

A module's arguments stay referenced until it returns, so no function here or in the blocks rebinds a parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.blocks import Ports
from vramfit.peak_model.layers.boundary import run_with_ports
from vramfit.peak_model.layers.cards import moved
from vramfit.peak_model.layers.classic_blocks import BLOCKS, returns_attention_weights
from vramfit.peak_model.layers.embeddings import embed_inputs, inputs_by_layer, words_by_layer
from vramfit.peak_model.layers.network import Group, Network
from vramfit.peak_model.layers.norms import normalize
from vramfit.peak_model.layers.positions import NO_MASK, Positions, positions_for, with_own_window
from vramfit.peak_model.layers.vision import with_images, with_tap


def decode(
    network: Network,
    ids: Tensor,
    cache: list[Storage] | None,
    kept: list[Tensor] | None = None,
    pool: Callable[[Tensor], None] | None = None,
    seen: list[Tensor] | None = None,
) -> Tensor:
    """LlamaModel.forward or BertModel.forward: token ids to the last hidden states.

    `kept` receives what each layer gives the model's output. `pool` is called before the model returns.
    `seen` receives what the vision tower gives that output.
    """
    network.tape.begin("forward", backward="end_of_batch_autograd")
    hidden = _stack(network, network.layers, ids, cache, None, kept, pool, seen)
    network.tape.begin("central_activation")
    return moved(hidden, network.placement.head) if network.placement else hidden


def encode_and_decode(network: Network, ids: Tensor, targets: Tensor, cache: list[Storage] | None) -> list[Tensor]:
    """The last hidden states of the encoder and of the decoder."""
    encoder, decoder = ([each for each in network.layers if each.spec.crosses == top] for top in (0, 1))
    network.tape.begin("forward", backward="end_of_batch_autograd")
    memory = _stack(network, encoder, ids, None, None)
    hidden = _stack(network, decoder, targets, cache, memory)
    network.tape.begin("central_activation")
    return [memory, hidden]


def _stack(
    network: Network,
    layers: list[Group],
    ids: Tensor,
    cache: list[Storage] | None,
    memory: Tensor | None,
    kept: list[Tensor] | None = None,
    pool: Callable[[Tensor], None] | None = None,
    seen: list[Tensor] | None = None,
) -> Tensor:
    tape, spec = network.tape, network.spec
    tape.card = network.before["embed"].card
    hidden, held = embed_inputs(network, ids, "decoder" if memory else "encoder" if spec.decoder_layers else None)
    own_inputs, taps = words_by_layer(network, ids), list[Tensor]()
    if tape.run.images:
        hidden, taps = with_images(network, hidden, held, [] if seen is None else seen)
        held[0] = hidden
    if own_inputs:
        held.append(own_inputs)
        own_inputs = inputs_by_layer(network, hidden, own_inputs)
    positions = positions_for(
        network, held[0], None if tape.history.trains_without_cache and tape.training else cache, memory
    )
    ports = Ports(memory=memory) if _has_ports(network) or kept is not None else None
    for layer in layers:
        tape.begin("forward", layer.layers)
        tape.card = layer.card
        arguments = positions[layer.spec.slides]
        if network.placement and tape.behaviours.layer_hooks_run_outside_checkpoints:  # which then keep the copies
            arguments, hidden = _sent_to(network, layer, arguments, hidden)
        if ports is None:
            hidden = network.run_layer(layer, partial(_layer, network, layer, arguments), hidden)
        else:
            arguments = replace(arguments)
            if own_inputs and spec.layer_input_dim:
                tape.region = (_window(layer.layers[0], spec.num_layers), layer.layers)
                ports = replace(ports, layer_input=ops.narrow(own_inputs, (*ids.shape, spec.layer_input_dim)))
            call, release = partial(_layer, network, layer, arguments), partial(_release_masks, network, arguments)
            hidden, ports = run_with_ports(network, layer, call, hidden, ports, release)
            if kept is not None and ports.kept:
                kept.append(ports.kept)
            ports.kept = None
            del call, release
        del arguments
        if layer.layers[0] < len(taps):
            hidden = with_tap(hidden, taps[layer.layers[0]])
        if spec.positions == "disentangled":  # DebertaModel always asks its encoder for every layer's output
            held.append(hidden)
    dropout, positions_first = spec.embedding_dropout * spec.output_dropout, spec.positions == "shifted"
    if layers[-1] is not network.layers[-1]:
        tape.begin("forward", backward=_window(spec.encoder_layers, spec.num_layers))
        norm = network.before.modules.get("encoder_norm")
    else:  # with no op left, the model's own variables die before the head's window begins
        has_ops = spec.has_final_norm or pool or dropout or (positions_first and ops.has_several_sequences(hidden))
        tape.begin("central_activation" if has_ops else "forward", backward="central_autograd")
        norm = network.after.modules.get("final_norm")
    if norm:
        hidden = normalize(spec, norm, moved(hidden, norm.card) if network.placement else hidden)
    if pool:
        pool(hidden)
    output = ops.dropout(hidden, dropout)
    return ops.batch_first(output) if positions_first else output


def _has_ports(network: Network) -> bool:
    """Whether more than hidden states crosses from layer to layer, or is released by each."""
    spec = network.spec
    releases = _mask_is_positional(network) and network.tape.run.checkpointing == "reentrant"
    return bool(
        spec.decoder_layers
        or spec.position_buckets
        or spec.layer_input_dim
        or returns_attention_weights(spec, network.tape)
        or releases
    )


def _mask_is_positional(network: Network) -> bool:
    return network.spec.positional_mask or not network.tape.behaviours.layers_checkpoint_themselves


def _release_masks(network: Network, arguments: Positions) -> None:
    """A reentrant checkpoint frees its positional arguments after its backward. Keywords last as long as the graph."""
    if _mask_is_positional(network):
        arguments.mask = NO_MASK
    if network.spec.block == "pre_norm_t5":
        arguments.memory_mask = NO_MASK


def _window(index: int, count: int) -> str:
    if index == 0:
        return "backward_bottom_late"
    return "backward_top" if index == count - 1 else "backward_middle"


def _sent_to(network: Network, layer: Group, positions: Positions, x: Tensor) -> tuple[Positions, Tensor]:
    """Each layer's hook copies its arguments anew. The rotary tables are made where the final norm is."""
    x = moved(x, layer.card)
    mask, rotary, norm = positions.mask, positions.rotary, network.after.modules.get("final_norm")
    if mask.tensor:
        mask = mask._replace(tensor=moved(mask.tensor, layer.card))
    if rotary and not (norm and norm.card == layer.card):
        cos, sin = (x.tape.new(each.label, each.shape, each.dtype) for each in rotary)
        rotary = cos, sin
    return replace(positions, mask=mask, rotary=rotary), x


def _layer(network: Network, layer: Group, positions: Positions, x: Tensor, ports: Ports | None = None) -> Tensor:
    spec = network.spec
    x.tape.region = (_window(layer.layers[0], spec.num_layers), layer.layers)
    weights = replace(layer, modules=network.before.modules) if spec.shared_layers else layer
    own = x.tape.history.layers_make_sliding_mask and layer.spec.slides
    arguments, window_mask = with_own_window(positions) if own else (positions, None)
    with keep_alive(window_mask):
        if network.placement and not x.tape.behaviours.layer_hooks_run_outside_checkpoints:
            return BLOCKS[spec.block](layer.spec.sizes, weights, *_sent_to(network, layer, arguments, x), ports)
        return BLOCKS[spec.block](layer.spec.sizes, weights, arguments, x, ports)
