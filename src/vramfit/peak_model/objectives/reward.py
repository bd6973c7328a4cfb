"""A reward model's loss, on one score for each of two rows."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.projections import project
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives.forward import Output
from vramfit.peak_model.objectives.losses import full_loss, logits_of


def compute_loss(policy: Replica, reference: Replica | None, ids: Tensor) -> Output:
    network, tape = policy.network, policy.tape
    with policy.forward():
        if "score" in network.after.modules:
            return Output(
                ops.reduce_last("loss", project(network.after["score"], decode(network, ids, None))), None, None
            )
        # TRL's old value head sits on a whole language model, which still makes its logits and upcasts them.
        # LLaMA-Factory's collator passes labels, so that model takes its own loss too.
        hidden = decode(network, ids, None)
        logits = logits_of(network, hidden)
        with keep_alive(logits, full_loss(logits), ops.cast(logits, "fp32")):
            values = ops.dropout(ops.cast(hidden, "fp32"), 0.1)
            return Output(tape.apply("loss", (1,), "fp32", [values], selection.zeros_for, [values]), None, None)
