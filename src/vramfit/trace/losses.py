"""A forward pass to the loss, as each trainer makes it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32

from vramfit.errors import VramfitError
from vramfit.run.job import Job
from vramfit.run.versions import installed
from vramfit.trace.storage import DTYPES

# From a batch to its loss and the model's whole output.
Loss = Callable[[dict[str, Any]], tuple[torch.Tensor, Any]]


def _from_trl(job: Job, module: str, name: str) -> Any:
    found = getattr(import_module(f"trl.trainer.{module}"), name, None)
    if found is None:
        raise VramfitError(
            f"The installed TRL {installed().get('trl')} has no {job.run.loss} loss to trace. "
            "Use --versions installed, another --loss, or --engine model."
        )
    return found


def loss_for(model: Any, base: Any, job: Job, device_type: str = "cpu") -> Loss:
    run = job.run
    if run.loss == "fused":
        _from_trl(job, "utils", "add_fused_lm_head")(base, outputs=("log_probs", "entropy", "is_top1"))
    elif run.loss == "chunked":
        chunk_tokens = _from_trl(job, "sft_trainer", "_CHUNKED_LM_HEAD_CHUNK_SIZE")
        _from_trl(job, "sft_trainer", "_patch_chunked_ce_lm_head")(base, chunk_size=chunk_tokens)

    def forward(**inputs: Any) -> Any:
        mixed = run.autocast != "none"
        with torch.autocast(device_type, DTYPES[run.autocast]) if mixed else nullcontext():
            return model(**inputs)

    # Accelerator.prepare_model wraps the forward pass so.
    converts = run.autocast != "none" and run.trainer != "manual"
    return partial(_loss, job, convert_outputs_to_fp32(forward) if converts else forward)


def _loss(job: Job, forward: Callable[..., Any], batch: dict[str, Any]) -> tuple[torch.Tensor, Any]:
    if job.run.loss == "fused":  # SFTTrainer.compute_loss
        outputs = forward(**batch, fused_lm_head=True)
        return (-outputs.log_probs).sum() / outputs.label_mask.sum().clamp(min=1), outputs
    outputs = forward(**batch)
    if job.run.trainer == "trl" and job.run.loss == "full":
        _log_metrics(job, outputs.logits)
    return outputs["loss"], outputs


@torch.no_grad()  # type: ignore[untyped-decorator]
def _log_metrics(job: Job, logits: torch.Tensor) -> None:
    """What SFTTrainer.compute_loss reads off whole logits, while the graph is alive."""
    behaviours = job.behaviours
    if behaviours.trl_measures_entropy:
        _from_trl(job, "utils", "entropy_from_logits")(logits)
    if behaviours.trl_measures_accuracy:
        shifted = logits[..., :-1, :]
        (shifted.contiguous() if behaviours.trl_metrics_copy_logits else shifted).argmax(-1)
