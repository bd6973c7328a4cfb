"""A whole model's forward pass, from token ids to its loss."""

from dataclasses import dataclass, field

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.adaptive import adaptive_loss
from vramfit.peak_model.layers.network import Network
from vramfit.peak_model.layers.routers import balancing_loss
from vramfit.peak_model.layers.stack import decode, encode_and_decode
from vramfit.peak_model.objectives.losses import (
    LOGITLESS_LOSSES,
    contiguous_rows,
    full_loss,
    kept_states,
    logits_of,
    shifted,
)
from vramfit.peak_model.objectives.task_heads import class_logits, cross_entropy, token_logits


@dataclass
class Output:
    loss: Tensor
    logits: Tensor | None
    cache: list[Storage] | None
    others: list[Tensor] = field(default_factory=list)  # the encoder's last hidden states, or the routers' logits


def forward(network: Network, ids: Tensor) -> Output:
    spec, run = network.spec, network.tape.run
    cache: list[Storage] | None = [] if run.use_cache and spec.architecture != "encoder" else None
    if spec.architecture == "decoder":
        output = _next_tokens(network, ids, cache)
        if (
            cache
            and network.tape.history.returns_cache_as_tuples
            and run.autocast != "none"
            and not network.tape.trainer.bare_loop
        ):
            _upcast_cache(network, cache)
        return output
    if run.head == "classification":
        logits, hidden = class_logits(network, ids)
        with keep_alive(hidden):
            return Output(cross_entropy(logits), logits, cache)
    others = []
    if spec.decoder_layers:
        targets = network.tape.new("decoder input ids", (ids.shape[0], run.target_len or ids.shape[1]), "int64")
        *others, hidden = encode_and_decode(network, ids, targets, cache)
    else:
        hidden = decode(network, ids, None)
    scaled = ops.scale("scaled hidden states", hidden) if spec.output_scale else hidden
    logits = token_logits(network, scaled)
    with keep_alive(_last_output(network.tape, cache, logits, *others)):
        return Output(cross_entropy(logits), logits, cache, others)


def _next_tokens(network: Network, ids: Tensor, cache: list[Storage] | None) -> Output:
    spec, tape, run = network.spec, network.tape, network.tape.run
    # With its fused head, TRL adds the load-balancing loss whenever the config gives that a weight.
    balances = spec.router_loss and run.loss == "fused"
    kept: list[Tensor] | None = [] if balances else None
    if tape.history.caches_whole_projection:
        # Checkpointing does not turn this cache off, so training has it whenever evaluation would.
        cache, kept = None, [] if tape.job.evaluation_uses_cache else kept
    seen: list[Tensor] = []
    hidden = decode(network, ids, cache, kept, seen=seen)
    if kept and not balances:
        cache = [each.storage for each in kept]
    if spec.vocab_cutoffs:
        return Output(adaptive_loss(network, hidden), None, cache)
    if run.loss != "full":
        with keep_alive(_last_output(tape, cache)):
            loss = LOGITLESS_LOSSES[run.loss](network, kept_states(hidden))
        if kept and balances:
            return Output(balancing_loss(network, kept, loss), None, cache, kept)
        return Output(loss, None, cache)
    if tape.history.loss_keeps_logit_dtype:
        logits = token_logits(network, hidden)
        with keep_alive(_last_output(tape, cache, logits)):
            return Output(cross_entropy(contiguous_rows(shifted(logits))), logits, cache)
    logits = logits_of(network, hidden)
    if tape.history.upcasts_logits_for_loss:
        logits = ops.cast(logits, "fp32")
    with keep_alive(_last_output(tape, cache, logits)):
        loss = full_loss(logits)
    return Output(
        loss, ops.cast(logits, hidden.dtype) if tape.history.narrows_logits_after_loss else logits, cache, seen
    )


def _last_output(tape: Tape, cache: list[Storage] | None, *tensors: Tensor) -> list[Storage]:
    """A loop's `output = model(**batch)` drops the last step's output only once the new one exists.

    It is counted at the loss. Earlier, each layer holds less than in backward, which has the new output beside it.
    """
    if not (tape.run.keep_last_output and tape.training):
        return []
    held = []
    for each in (*(cache or ()), *(tensor.storage for tensor in tensors)):
        tape.begin("central_activation", each.layers)
        held.append(tape.hold(f"{each.kind.label}, of the last step", each.kind.shape, each.kind.dtype, "activations"))
    tape.begin("central_activation")
    return held


def _upcast_cache(network: Network, cache: list[Storage]) -> None:
    """convert_outputs_to_fp32 looks inside tuples, so it copies every layer's keys and values."""
    tape = network.tape
    for layer, *pair in zip(network.layers, cache[::2], cache[1::2], strict=True):
        tape.begin("central_activation", layer.layers)
        narrow = [each.kind for each in pair if each.kind.dtype != "fp32"]
        cache += [tape.hold(f"{kind.label}, cached", kind.shape, "fp32", "activations") for kind in narrow]
    tape.begin("central_activation")
