"""ORPOTrainer's loss: log-probabilities of both rows, a cross entropy of the chosen one, and no reference."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import blocks_of
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives import dpo
from vramfit.peak_model.objectives.forward import Output
from vramfit.peak_model.objectives.losses import contiguous_rows, logits_of, shifted
from vramfit.peak_model.objectives.task_heads import cross_entropy


def compute_loss(policy: Replica, reference: Replica | None, ids: Tensor) -> Output:
    if policy.tape.trainer.softmaxes_all_logits:  # it takes both terms from one softmax
        return dpo.compute_loss(policy, None, ids)
    with policy.forward():
        logits = logits_of(policy.network, decode(policy.network, ids, None))
    logits = policy.upcast(logits)
    chosen = shifted(ops.narrow(logits, (blocks_of(logits.shape[:1], 2), *logits.shape[1:])))
    loss = cross_entropy(contiguous_rows(chosen))
    scores = dpo.selective_log_softmax(shifted(logits))
    with keep_alive(logits):
        return Output(ops.add("loss", loss, ops.reduce_last("loss", scores)), None, None)
