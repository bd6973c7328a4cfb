"""Runs the installed libraries on the stand-in device, and returns what they allocated."""

import gc
from importlib import import_module
from importlib.util import find_spec

import torch

from vramfit.memory.timeline import Dim, Timeline
from vramfit.options.declared import FLASH
from vramfit.run.job import Job
from vramfit.trace import recipe
from vramfit.trace.cuda import attention, autocast, operators
from vramfit.trace.fake import eager, values
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.ledger import Ledger, fold
from vramfit.trace.fake.patching import Patches, silence
from vramfit.trace.images import take_images_for_real
from vramfit.trace.loading import load
from vramfit.trace.notes import notes_on
from vramfit.trace.training import Training


def record(job: Job, *, cuda: bool, short_start: bool) -> Timeline:
    """`cuda=False` leaves out what CUDA does differently, to predict a run on the CPU."""
    run = job.run
    device = Device()
    with Patches() as patches:
        _quieten(patches)
        _import_ahead(job)
        patches.variable("USE_HUB_KERNELS", "0")  # they are remote code, and would compute on fake tensors
        values.install(device)
        eager.install(device)
        if run.images:
            take_images_for_real(device)
        if run.method == "qlora" or "bit" in run.optimizer:
            from vramfit.trace.cuda import bnb

            bnb.install(device, patches)
        if cuda:
            _imitate_cuda(device, patches, job)
        else:
            patches.enter_context(recipe.forced_kernel(run))
        with device, torch.enable_grad():
            loaded = load(device, job)
            training = Training(device, loaded, job, cuda=cuda)
            start = len(device.ledger.entries)
            point = job.point
            training.step(job.at(point._replace(length=(point.length + 1) // 2)) if short_start else job)
            if short_start or not _repeats(device.ledger, start):
                training.step(job)
        trainable = loaded.trainable_parameters
        notes = notes_on(loaded.base, job, list(device.notes), cuda=cuda)
        facts = loaded.parameters, Dim(lambda _: trainable), loaded.warm_up_bytes, notes
        return fold(device.ledger.recorded().finish(*facts))


def _quieten(patches: Patches) -> None:
    """Silence the libraries' advice, and take chance out of the trace: no collector, and a fixed seed."""
    silence(patches)
    patches.enter_context(torch.random.fork_rng(devices=[]))
    torch.default_generator.manual_seed(0)
    if gc.isenabled():
        gc.disable()
        patches.callback(gc.enable)


def _import_ahead(job: Job) -> None:
    """A tensor that a module makes as it is imported is on the host, and must be a real one."""
    if job.run.method != "full" and find_spec("bitsandbytes"):  # peft looks for its layers
        import_module("bitsandbytes")
    if job.trainer.uses_trl_loss and find_spec("trl"):
        import_module("trl.trainer.utils")


def _imitate_cuda(device: Device, patches: Patches, job: Job) -> None:
    autocast.install(patches)
    operators.install(device, patches, job)
    attention.install(device, patches, job)
    if job.run.attention in FLASH:
        from vramfit.trace.cuda import flash_attn

        flash_attn.install(device, patches)
    if job.run.loss == "fused" and find_spec("trl.kernels"):
        from vramfit.trace.cuda import trl_head

        trl_head.install(patches)


def _repeats(ledger: Ledger, start: int) -> bool:
    """Whether the step that began at `start` is the steady one, but for optimizer state and workspaces."""
    earlier = set(ledger.blocks_since(0, start))
    return all(
        block not in earlier
        and (not block.alive or block.category == "optimizer" or block.label == operators.WORKSPACE)
        for block in ledger.blocks_since(start)
    )
