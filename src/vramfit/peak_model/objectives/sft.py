"""A forward pass to the loss in supervised fine-tuning, as each trainer makes it."""

from collections.abc import Sequence

from vramfit.memory.recorder import layers_that_made
from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.network import Network
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives.forward import Output, forward
from vramfit.peak_model.objectives.losses import logits_of, measure_accuracy, smoothed_loss


def _withholds_labels(network: Network) -> bool:
    """Trainer does so for its label smoother. Other heads are counted with their own loss as well."""
    spec = network.spec
    return network.tape.run.label_smoothing and spec.architecture == "decoder" and not spec.vocab_cutoffs


def _unscored(network: Network, ids: Tensor) -> Output:
    cache: list[Storage] | None = [] if network.tape.run.use_cache else None
    logits = logits_of(network, decode(network, ids, cache))
    return Output(ids.tape.new("loss", (1,), "fp32"), logits, cache)


def _upcast(model: Replica, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A tensor that a folded layer made stands for several, and so does its copy."""
    tape, window, copies = model.tape, model.tape.recorder.window, []
    for each in tensors:
        tape.enter(window, layers_that_made(each.storage.allocation))
        copies.append(model.upcast(each))
        tape.enter(window)
    return copies


def compute_loss(model: Replica, reference: Replica | None, ids: Tensor) -> Output:
    run = model.tape.run
    with model.forward():
        output = _unscored(model.network, ids) if _withholds_labels(model.network) else forward(model.network, ids)
    output.cache = output.cache and model.gathered(output.cache)
    if output.logits:
        output.logits, output.others = model.upcast(output.logits), _upcast(model, output.others)
        if run.label_smoothing:
            output.loss = smoothed_loss(output.logits, shift=model.network.spec.architecture == "decoder")
        if model.tape.trainer.uses_trl_loss and not run.liger and run.head != "classification":
            measure_accuracy(output.logits)
    return output
