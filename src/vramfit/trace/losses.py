"""A forward pass to the loss, as each trainer makes it."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers.trainer_pt_utils import LabelSmoother

from vramfit.errors import VramfitError
from vramfit.options.declared import Run
from vramfit.releases.environment import importable
from vramfit.run.job import Job
from vramfit.trace.batches import Batch
from vramfit.trace.fake.storage import DTYPES
from vramfit.trainers import trainer_named


def from_trl(job: Job, module: str, name: str) -> Any:
    found = getattr(import_module(f"trl.trainer.{module}"), name, None)
    if found is None:
        raise VramfitError(
            f"The installed TRL {importable().get('trl')} has no {job.run.loss} loss to trace. "
            "Use --versions installed, another --loss, or --engine model."
        )
    return found


def mixed_precision(model: Any, run: Run, device_type: str = "cpu") -> Callable[..., Any]:
    def forward(**inputs: Any) -> Any:
        mixed = run.autocast != "none"
        with torch.autocast(device_type, DTYPES[run.autocast]) if mixed else nullcontext():
            return model(**inputs)

    # Accelerator.prepare_model wraps the forward pass so.
    converts = run.autocast != "none" and not trainer_named(run.trainer).bare_loop
    return convert_outputs_to_fp32(forward) if converts else forward


def router_options(model: Any) -> dict[str, bool]:
    """With its fused head, TRL adds the load-balancing loss whenever the config gives that a weight."""
    config = model.config.get_text_config()
    balances = hasattr(config, "output_router_logits") and getattr(config, "router_aux_loss_coef", None)
    return {"output_router_logits": True} if balances else {}


class Supervised:
    """compute_loss and prediction_step of Trainer and of SFTTrainer."""

    def __init__(self, model: Any, base: Any, job: Job, device_type: str = "cpu") -> None:
        self.base, self.job = base, job
        if job.run.loss == "fused":
            from_trl(job, "utils", "add_fused_lm_head")(base, outputs=("log_probs", "entropy", "is_top1"))
        elif job.run.loss == "chunked":
            chunk_tokens = from_trl(job, "sft_trainer", "_CHUNKED_LM_HEAD_CHUNK_SIZE")
            from_trl(job, "sft_trainer", "_patch_chunked_ce_lm_head")(base, chunk_size=chunk_tokens)
        self.forward = mixed_precision(model, job.run, device_type)

    def loss(self, batch: Batch) -> tuple[torch.Tensor, Any]:
        """With the model's whole output."""
        run = self.job.run
        if run.loss == "fused":
            routing = router_options(self.base)
            outputs = self.forward(**batch, **routing, fused_lm_head=True)
            loss = (-outputs.log_probs).sum() / outputs.label_mask.sum().clamp(min=1)
            return loss + outputs.aux_loss if routing else loss, outputs
        outputs = self.forward(**batch)
        if self.job.trainer.uses_trl_loss and run.loss == "full":
            self._log_metrics(outputs.logits)
        return outputs["loss"], outputs

    def predictions(self, batch: Batch) -> list[torch.Tensor]:
        """What compute_metrics gets of one batch. From the chunked loss that is a few sums, and no logits."""
        _, outputs = self.loss(batch)
        if self.job.run.loss == "fused":  # there were no logits, so SFTTrainer runs the model again
            return [self.forward(**{name: each for name, each in batch.items() if name != "labels"}).logits]
        ignored = ("loss", *getattr(self.base.config, "keys_to_ignore_at_inference", ()))
        kept = (each for name, each in outputs.items() if name not in ignored)
        return [torch.atleast_1d(each) for each in kept if isinstance(each, torch.Tensor)]

    def _log_metrics(self, logits: torch.Tensor) -> None:
        """What SFTTrainer.compute_loss reads off whole logits, while the graph is alive."""
        behaviours = self.job.behaviours
        if not behaviours.trl_measures_accuracy or behaviours.trl_has_log_probability_kernel:
            return
        with torch.no_grad():
            shifted = logits[..., :-1, :]
            if behaviours.trl_measures_entropy:
                entropy = from_trl(self.job, "utils", "entropy_from_logits")
                entropy(shifted if behaviours.trl_entropy_follows_shift else logits)
            (shifted if behaviours.trl_entropy_follows_shift else shifted.contiguous()).argmax(-1)


class Smoothed(Supervised):
    """With a label smoother, Trainer.compute_loss keeps the labels from the model."""

    def loss(self, batch: Batch) -> tuple[torch.Tensor, Any]:
        is_causal = self.job.run.head == "lm" and not self.base.config.is_encoder_decoder
        # An encoder-decoder makes its decoder's inputs from the labels.
        outputs = self.forward(**{name: each for name, each in batch.items() if name != "labels" or not is_causal})
        smoother: Any = LabelSmoother()
        return smoother(outputs, batch["labels"], shift_labels=is_causal), outputs


def add_embedding_noise(model: Any) -> None:
    """What neftune_post_forward_hook allocates. Its module differs between releases."""

    def noisy(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output + torch.zeros_like(output).uniform_() if module.training else output

    model.get_input_embeddings().register_forward_hook(noisy)
