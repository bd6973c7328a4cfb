"""One optimizer step, with the habits of Trainer's loop or of a plain one."""

from dataclasses import replace
from typing import Any

import torch

from vramfit.run.job import Job
from vramfit.trace import recipe
from vramfit.trace.device import Device
from vramfit.trace.loading import Loaded
from vramfit.trace.losses import loss_for
from vramfit.trace.storage import block_of, rename


class Training:
    def __init__(self, device: Device, loaded: Loaded, job: Job, *, cuda: bool) -> None:
        self.device, self.model, self.job, self.cuda = device, loaded.model, job, cuda
        self.loss_of = loss_for(loaded.model, loaded.base, job)
        self.optimizer = recipe.optimizer_for(loaded.model, job.run, foreach=cuda)
        recipe.keep_embeddings_32bit(loaded.model, job)
        self.trained = [weight for weight in loaded.model.parameters() if weight.requires_grad]
        device.position.watch(loaded.base)

    def step(self) -> None:
        run = self.job.run
        self.device.position.begin_step()
        self.model.train()
        recipe.set_cache(self.model, self.job.uses_cache)
        # The second micro-step meets the first one's gradients, and every later one is like it.
        for _ in range(min(run.grad_accum, 2)):
            self._micro_step()
        self._update()
        if run.eval_batch_size:
            self._evaluate(run.eval_batch_size)

    def _batch(self, sequences: int) -> dict[str, Any]:
        batch = recipe.batch_of(self.job, sequences)
        for name, tensor in batch.items():
            rename(tensor, name.replace("_", " "), "activations")
        return batch

    def _micro_step(self) -> None:
        run, position = self.job.run, self.device.position
        position.begin_forward()
        batch = self._batch(run.batch_size)
        loss, outputs = self.loss_of(batch)
        position.enter("central_activation")
        if not run.keep_logits:
            del outputs
        position.enter("central_autograd")
        with position.backward():
            loss.backward()
        position.enter("end_of_batch_autograd")
        for weight in self.trained:
            if weight.grad is not None and (block := block_of(weight)):
                rename(weight.grad, f"gradient of {block.label}", "gradients")

    def _update(self) -> None:
        self.device.position.enter("optimizer_step")
        if self.job.run.trainer != "manual":
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=self.cuda or None)
        self.optimizer.step()
        for weight, state in self.optimizer.state.items():
            for name, tensor in state.items():
                if isinstance(tensor, torch.Tensor) and (block := block_of(weight)):
                    owner = "" if name.startswith("qmap") else f" of {block.label}"
                    rename(tensor, f"optimizer's {name}{owner}", "optimizer")
        self.model.zero_grad(set_to_none=True)

    def _evaluate(self, sequences: int) -> None:
        self.device.position.begin_forward("evaluation")
        self.model.eval()
        # Checkpointing turns the cache off only while training.
        recipe.set_cache(self.model, replace(self.job, run=replace(self.job.run, checkpointing=False)).uses_cache)
        with torch.no_grad():
            self.loss_of(self._batch(sequences))
