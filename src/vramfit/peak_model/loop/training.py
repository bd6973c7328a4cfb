"""The training loop: what it holds between the model's forward pass, backward and the optimizer."""

from itertools import chain

from vramfit.memory.timeline import BATCH
from vramfit.peak_model.core.autograd import backward
from vramfit.peak_model.core.tape import Storage, Tape
from vramfit.peak_model.loop.evaluation import evaluate
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.loop.traffic import record_traffic
from vramfit.peak_model.objectives import before_update, compute_loss
from vramfit.peak_model.objectives.batches import batch_of
from vramfit.peak_model.objectives.forward import Output
from vramfit.run.kernels import cublas_workspace_bytes


def _micro_step(model: Replica, reference: Replica | None, workspaces: list[list[Storage]]) -> Output | None:
    """Returns the model's output, where the loop keeps it."""
    tape, run = model.tape, model.tape.run
    tape.enter("forward")
    batch = batch_of(tape, BATCH)
    output = compute_loss(model, reference, batch[0])
    loss, kept = output.loss, output if run.keep_logits else None
    del output
    tape.enter("central_autograd")
    if len(workspaces) == 1:
        workspaces.append(_workspaces(tape))
    model.before_backward()
    backward(loss, tape.new("loss gradient", (1,), "fp32", "temporaries"))
    tape.enter("end_of_batch_autograd")
    model.after_backward()
    return kept if run.keep_last_output else None


def _workspaces(tape: Tape) -> list[Storage]:
    """One thread's, on each card of the process."""
    held = []
    for card in range(tape.run.gpus if tape.run.strategy == "split" else 1):
        with tape.changed(card=card):
            held.append(tape.hold("cuBLAS workspace", (cublas_workspace_bytes(tape.job),), "uint8"))
    return held


def training_step(model: Replica, reference: Replica | None) -> list[Storage]:
    """Returns what outlives the step. A second micro-step shows all that more would: it meets the gradients."""
    tape = model.tape
    tape.recorder.begin_step()
    workspaces = [_workspaces(tape)]
    samples = before_update(model, reference)
    accumulates = tape.run.grad_accum > 1 or (tape.objective.generates and tape.run.effective_batch)
    for last in (False, True) if accumulates else (True,):
        model.last_micro_step = last
        tape.recorder.phase = "pass" if last else None
        output = None  # the forward pass counts the one before it
        output = _micro_step(model, reference, workspaces)
    record_traffic(model.network)
    state = model.optimizer_step()
    del samples
    if tape.run.eval_batch_size:
        evaluate(model, reference)
    del output
    tape.enter("optimizer_step")
    model.save()
    if tape.run.load_best_model:
        model.load_best_model()
    return [*chain(*workspaces), *state]
