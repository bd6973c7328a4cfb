"""The training loop: what it holds between the model's forward pass, backward and the optimizer."""

from vramfit.memory.timeline import BATCH, LENGTH, Dim
from vramfit.peak_model import ops
from vramfit.peak_model.autograd import backward
from vramfit.peak_model.forward import Output, forward
from vramfit.peak_model.losses import measure_accuracy
from vramfit.peak_model.network import Network
from vramfit.peak_model.optimizers import optimizer_step
from vramfit.peak_model.tape import Storage, Tape, Tensor
from vramfit.run.kernels import cublas_workspace_bytes


def batch_of(tape: Tape, sequences: int | Dim) -> list[Tensor]:
    """Token ids first. A hand-written loop reuses them as labels, and has a mask only if it pads."""
    manual = tape.run.trainer == "manual"
    labels = [
        "input ids",
        *([] if manual else ["labels"]),
        *(["padding mask"] if tape.run.padded or not manual else []),
    ]
    return [tape.new(label, (sequences, LENGTH), "int64") for label in labels]


def _mixed_forward(network: Network, ids: Tensor) -> Output:
    """The model's forward, as accelerate wraps it for mixed precision."""
    tape, run = network.tape, network.tape.run
    with tape.autocasting(None if run.autocast == "none" else run.autocast):
        output = forward(network, ids)
    if output.logits and run.autocast != "none" and run.trainer != "manual":
        output.logits = ops.cast(output.logits, "fp32")  # convert_outputs_to_fp32
    return output


def _micro_step(network: Network, workspaces: list[Storage]) -> None:
    tape, run = network.tape, network.tape.run
    tape.enter("forward")
    batch = batch_of(tape, BATCH)
    output: Output | None = _mixed_forward(network, batch[0])
    assert output
    if output.logits and run.trainer == "trl":
        measure_accuracy(output.logits)
    loss = output.loss
    if not run.keep_logits:
        output = None
    tape.enter("central_autograd")
    if len(workspaces) == 1:
        workspaces.append(_workspace(tape))
    backward(loss, tape.new("loss gradient", (1,), "fp32", "temporaries"))
    tape.enter("end_of_batch_autograd")


def _workspace(tape: Tape) -> Storage:
    return tape.hold("cuBLAS workspace", (cublas_workspace_bytes(tape.job),), "uint8")


def training_step(network: Network) -> list[Storage]:
    """Returns what outlives the step. A second micro-step shows all that more would: it meets the gradients."""
    tape = network.tape
    tape.recorder.begin_step()
    workspaces = [_workspace(tape)]
    for _ in range(min(tape.run.grad_accum, 2)):
        _micro_step(network, workspaces)
    return workspaces + optimizer_step(network)
