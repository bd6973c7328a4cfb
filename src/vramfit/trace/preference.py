"""DPOTrainer's loss: the policy over the chosen and the rejected rows together, then the reference."""

from contextlib import nullcontext
from typing import Any

import torch

from vramfit.run.job import Job
from vramfit.trace.batches import IGNORED_LABEL, Batch
from vramfit.trace.fake.device import Device
from vramfit.trace.loading import Loaded
from vramfit.trace.losses import from_trl, mixed_precision, router_options

WHOLE_LOGITS = "The trace follows the DPO loss of TRL 0.29, whose copies of the logits differ from this release's."


class Preference:
    def __init__(self, device: Device, loaded: Loaded, job: Job) -> None:
        self.position, self.job, self.model = device.position, job, loaded.model
        self.fused = job.run.loss == "fused"
        self.routing = router_options(loaded.base) if self.fused else {}
        if self.fused:
            add_head = from_trl(job, "utils", "add_fused_lm_head")
            add_head(loaded.base, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
            if loaded.reference is not None:
                add_head(loaded.reference)
        elif not (job.behaviours.dpo_holds_outputs and job.behaviours.dpo_copies_shifted_logits):
            device.notes[WHOLE_LOGITS] = None
        for module in loaded.model.modules():  # disable_dropout, which is on by default
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        self.policy = mixed_precision(loaded.model, job.run)
        self.reference = self.policy if loaded.reference is None else mixed_precision(loaded.reference, job.run)

    def loss(self, batch: Batch) -> tuple[torch.Tensor, Any]:
        """_compute_loss, with its default sigmoid loss."""
        mask, kind = batch["completion_mask"], self.job.run.dpo_reference
        options = {"labels": batch["input_ids"].masked_fill(mask == 0, IGNORED_LABEL), "fused_lm_head": True}
        inputs = _model_inputs(batch) | (options if self.fused else {})
        outputs = self.policy(**inputs, **self.routing)
        logits, per_token = self._scores(outputs, batch)
        ratios = per_token.sum(dim=1)
        if kind != "precomputed":
            self.position.begin_pass()
            with torch.no_grad(), self.model.disable_adapter() if kind == "adapters" else nullcontext():
                reference_outputs = self.reference(**inputs)
            _reference_logits, reference_per_token = self._scores(reference_outputs, batch)
            ratios = ratios - reference_per_token.sum(dim=1)
        chosen, rejected = ratios.chunk(2)
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        if logits is not None:
            self._log_metrics(logits.detach(), mask[:, 1:].bool())
        return loss + outputs.aux_loss if self.routing else loss, outputs

    def predictions(self, batch: Batch) -> list[torch.Tensor]:
        _, outputs = self.loss(batch)
        return [(self.policy(**_model_inputs(batch)) if self.fused else outputs).logits]

    def _scores(self, outputs: Any, batch: Batch) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The shifted logits, if there are any, and each token's log-probability."""
        if self.fused:
            return None, outputs.log_probs
        logits = outputs.logits[..., :-1, :].contiguous()
        labels = batch["input_ids"][..., 1:].contiguous()
        return logits, from_trl(self.job, "utils", "selective_log_softmax")(logits, labels)

    def _log_metrics(self, logits: torch.Tensor, mask: torch.Tensor) -> None:
        from_trl(self.job, "utils", "entropy_from_logits")(logits)
        for half, scored in zip(logits.chunk(2), mask.chunk(2), strict=True):
            half[scored].mean(-1)


def _model_inputs(batch: Batch) -> dict[str, Any]:
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "use_cache": False}
