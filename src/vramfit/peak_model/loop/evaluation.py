"""Trainer.evaluation_loop: forward passes without a graph, beside the optimizer's state."""

from dataclasses import replace

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import LENGTH, Point
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives import compute_loss
from vramfit.peak_model.objectives.batches import batch_of
from vramfit.peak_model.objectives.losses import logits_of

WINDOW = "evaluation"
_GATHERED = "logits gathered for compute_metrics"


def _has_own_length(point: Point) -> bool:
    return bool(point.eval_length)


def evaluate(policy: Replica, reference: Replica | None) -> None:
    tape, run = policy.tape, policy.tape.run
    assert run.eval_batch_size
    run = replace(run, use_cache=tape.job.evaluation_uses_cache, loss=_loss(tape))
    if run.loss == "chunked" or tape.objective.scores:  # it has no logits to hand to compute_metrics
        run = replace(run, eval_samples=None)
    tape.enter(WINDOW)
    apart = tape.when(_has_own_length)
    with tape.changed(run=run, training=False, forward_window=WINDOW, at_eval_length=apart), tape.grad_mode(False):
        if run.eval_samples:
            _last_batch_for_metrics(policy, reference)
        else:
            _predict(policy, reference)
    tape.enter(WINDOW)


def _loss(tape: Tape) -> str:
    """These two make whole logits outside training, unless the trainer tells them that none are wanted."""
    run, behaviours = tape.run, tape.behaviours
    told = behaviours.trainer_skips_liger_logits or (tape.trainer.uses_trl_loss and behaviours.trl_skips_liger_logits)
    told = behaviours.adaptive_loss_is_kept_for_evaluation if run.loss == ADAPTIVE_LOSS else told
    return "full" if run.loss in ("liger", ADAPTIVE_LOSS) and (run.eval_samples or not told) else run.loss


def _predict(policy: Replica, reference: Replica | None) -> Tensor | None:
    """prediction_step. Returns the logits, if compute_metrics wants them."""
    tape, run = policy.tape, policy.tape.run
    assert run.eval_batch_size
    batch = batch_of(tape, run.eval_batch_size)
    if (logits := compute_loss(policy, reference, batch[0]).logits) or not run.eval_samples:
        return logits
    tape.enter(WINDOW)
    with policy.forward():  # a loss without logits takes a second pass for them
        logits = logits_of(policy.network, decode(policy.network, batch[0], None))
    return policy.upcast(logits)


def _last_batch_for_metrics(policy: Replica, reference: Replica | None) -> None:
    """Every batch copies all that was gathered before it, so the last one is the highest."""
    tape, run = policy.tape, policy.tape.run
    assert run.eval_batch_size and run.eval_samples
    processes = run.replicas * run.context_parallel  # each of which sends its logits
    batch = run.eval_batch_size * processes
    earlier = max(run.eval_samples - batch, 0)
    with tape.unrecorded():
        like = _predict(policy, reference)
    assert like
    rows, (_, *shape), dtype = tape.objective.rows, like.shape, like.dtype
    if run.padding_free:  # a batch's one row holds all its samples
        shape[0] = LENGTH

    def logits(label: str, samples: int) -> Storage:
        return tape.hold(label, (samples * rows, *shape), dtype, "activations")

    with keep_alive(logits(_GATHERED, earlier)):
        # The loop's variable keeps the last batch's logits, which in the second batch are all that was gathered.
        previous = logits("logits of the batch before", batch) if earlier > batch else None
        latest: Tensor | Storage | None = _predict(policy, reference)
        del previous
        if processes > 1:
            latest = logits("logits from every GPU", batch)
        if earlier:
            logits(_GATHERED, run.eval_samples)
            for count in (earlier, run.eval_samples):
                tape.hold("labels gathered for compute_metrics", (count * rows, LENGTH), "int64")
        del latest
