"""A whole model's forward pass, from token ids to its loss."""

from dataclasses import dataclass

from vramfit.peak_model.layers import decode
from vramfit.peak_model.losses import LOGITLESS_LOSSES, full_loss, logits_of
from vramfit.peak_model.network import Network
from vramfit.peak_model.tape import Storage, Tensor


@dataclass
class Output:
    loss: Tensor
    logits: Tensor | None
    cache: list[Storage] | None


def forward(network: Network, ids: Tensor) -> Output:
    run = network.tape.run
    cache: list[Storage] | None = [] if run.use_cache else None
    hidden = decode(network, ids, cache)
    if run.loss == "full":
        logits = logits_of(network, hidden)
        return Output(full_loss(logits), logits, cache)
    return Output(LOGITLESS_LOSSES[run.loss](network, hidden), None, cache)
