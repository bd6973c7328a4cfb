"""A forward pass to the loss in supervised fine-tuning, as each trainer makes it."""

from vramfit.peak_model.forward import Output, forward
from vramfit.peak_model.losses import measure_accuracy
from vramfit.peak_model.sharding.replica import Replica
from vramfit.peak_model.tape import Tensor


def supervised(model: Replica, ids: Tensor) -> Output:
    run = model.tape.run
    with model.forward():
        output = forward(model.network, ids)
    if output.logits:
        output.logits, *output.others = [model.widened(each) for each in (output.logits, *output.others)]
        if run.trainer == "trl" and not run.liger:
            measure_accuracy(output.logits)
    return output
