"""Trainer.evaluation_loop."""

from collections.abc import Callable

import torch

from vramfit.options.declared import Run
from vramfit.trace.batches import Batch
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import rename
from vramfit.trace.losses import Supervised
from vramfit.trace.preference import Preference

_GATHERED = "predictions and labels gathered for compute_metrics"


def evaluate(device: Device, task: Supervised | Preference, run: Run, batch_of: Callable[[int], Batch]) -> None:
    """Without compute_metrics every batch is like the first. With it, the last two are the highest."""
    size = run.eval_batch_size
    assert size
    if not run.eval_samples:
        task.loss(batch_of(size))
        return
    whole, rest = divmod(max(run.eval_samples, size), size)
    gathered: list[torch.Tensor] = []
    for index, samples in enumerate([size] * min(whole, 3) + [rest] * bool(rest)):
        if index == 2 and whole > 3:
            _skip_batches(device, gathered, whole - 1)
        device.position.begin_pass()
        batch = batch_of(samples)
        # The last batch's predictions live until this one's replace them.
        latest = [*task.predictions(batch), batch.get("labels", batch["input_ids"])]
        if samples < size:  # gather_for_metrics counts samples, not DPO's rows
            latest = [each[:samples] for each in latest]
        _gather(gathered, latest)


def _gather(gathered: list[torch.Tensor], latest: list[torch.Tensor]) -> None:
    """EvalLoopContainer.add: all that came before is copied at every batch."""
    if not gathered:
        gathered += latest
        return
    gathered[:] = [torch.cat(pair) for pair in zip(gathered, latest, strict=True)]
    for each in gathered:
        rename(each, _GATHERED, "activations")


def _skip_batches(device: Device, gathered: list[torch.Tensor], batches: int) -> None:
    """Turns what two batches left into what that many would."""
    layouts = [((len(each) // 2 * batches, *each.shape[1:]), each.dtype) for each in gathered]
    gathered.clear()
    gathered += [device.new(_GATHERED, shape, dtype, "activations") for shape, dtype in layouts]
