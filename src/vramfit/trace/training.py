"""One optimizer step, as Trainer's loop or a plain one runs it."""

import torch

from vramfit.run.job import Job
from vramfit.trace import recipe
from vramfit.trace.batches import Batch, batch_of
from vramfit.trace.evaluation import evaluate
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import block_of, rename
from vramfit.trace.images import image_inputs
from vramfit.trace.loading import Loaded
from vramfit.trace.losses import Smoothed, Supervised, add_embedding_noise
from vramfit.trace.preference import Preference


class Training:
    def __init__(self, device: Device, loaded: Loaded, job: Job, *, cuda: bool) -> None:
        self.device, self.model, self.job, self.cuda = device, loaded.model, job, cuda
        paired = not job.objective.supervised
        supervised = Smoothed if job.run.label_smoothing else Supervised
        self.task = Preference(device, loaded, job) if paired else supervised(loaded.model, loaded.base, job)
        if job.run.neftune:
            add_embedding_noise(loaded.base)
        self.outputs: object = None
        self.config = loaded.base.config
        self.has_decoder_stack = recipe.is_encoder_decoder(loaded.base.config)
        self.optimizer = recipe.optimizer_for(
            loaded.model, job.run, foreach=cuda and job.run.optimizer_foreach is not False
        )
        recipe.keep_embeddings_32bit(loaded.model, job)
        self.trained = [weight for weight in loaded.model.parameters() if weight.requires_grad]
        device.position.watch(loaded.base)
        if loaded.reference is not None:
            device.position.watch(loaded.reference)

    def step(self, job: Job) -> None:
        """`job` is the run's, perhaps at another length."""
        self.job, run = job, job.run
        self.device.position.begin_step()
        self.model.train()
        recipe.set_cache(self.model, self.job.run.use_cache)
        # The second micro-step meets the first one's gradients, and every later one is like it.
        for _ in range(min(run.grad_accum, 2)):
            self._micro_step()
        self._update()
        if run.eval_batch_size:
            self._evaluate()

    def _batch(self, samples: int) -> Batch:
        batch = batch_of(self.job, samples, has_decoder_stack=self.has_decoder_stack)
        if self.job.run.images:
            batch |= image_inputs(self.job, batch["input_ids"], self.config)
        for name, tensor in batch.items():
            rename(tensor, name.replace("_", " "), "activations")
        return batch

    def _micro_step(self) -> None:
        run, position = self.job.run, self.device.position
        position.begin_forward()
        batch = self._batch(run.batch_size)
        if (pixels := batch.get("pixel_values")) is not None and not self.job.trainer.bare_loop:
            waiting = self.device.new("pixels of the other batches", (run.grad_accum - 1, pixels.numel()), pixels.dtype)
            pixels.waiting = waiting  # Trainer fetches a whole update's at once
        loss, outputs = self.task.loss(batch)
        position.enter("central_activation")
        self.outputs = outputs if run.keep_last_output else None  # the last pass's go only now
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
        if not self.job.trainer.bare_loop:
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0, foreach=self.cuda or None)
        self.optimizer.step()
        for weight, state in self.optimizer.state.items():
            for name, tensor in state.items():
                if isinstance(tensor, torch.Tensor) and (block := block_of(weight)):
                    owner = "" if name.startswith("qmap") else f" of {block.label}"
                    rename(tensor, f"optimizer's {name}{owner}", "optimizer")
        self.model.zero_grad(set_to_none=True)

    def _evaluate(self) -> None:
        self.device.position.begin_forward("evaluation")
        self.model.eval()
        recipe.set_cache(self.model, self.job.evaluation_uses_cache)
        with torch.no_grad():
            evaluate(self.device, self.task, self.job.run, self._batch)
