"""DeepSpeed's optimizers that keep every gradient whole: those of stage 0, and BF16_Optimizer."""

from collections.abc import Callable

from vramfit.memory.timeline import Dim
from vramfit.options.declared import Run
from vramfit.peak_model.core.tape import Storage
from vramfit.peak_model.layers.network import leaf_of
from vramfit.peak_model.loop.optimizers import WINDOW
from vramfit.peak_model.loop.sharding.zero import Zero, discard
from vramfit.releases.behaviours import behaviours_of


def uses_bf16_optimizer(run: Run) -> bool:
    """As _do_optimizer_sanity_check chooses."""
    if (run.dtype if run.autocast == "none" else run.autocast) != "bf16" or run.cpu_offload != "none":
        return False
    if run.strategy == "zero0":
        return behaviours_of(run.versions).zero_shards_bf16_at_stage_0
    return run.strategy == "zero1" and run.zero_accum_dtype == "fp32"


class Zero0(Zero):
    """Nothing is sharded. After deepspeed/runtime/fp16/unfused_optimizer.py and fused_optimizer.py."""

    @property
    def master_elements(self) -> int | Dim:
        return self.trained.elements

    def load(self, from_pretrained: Callable[[], None]) -> None:
        from_pretrained()
        self.cast_module()
        self.collect_trained()
        if self.trained.trained and self.dtype != "fp32":
            self.lasting.append(self.trained.whole("fp32 master weights", "optimizer", "fp32"))

    def after_backward(self) -> None:
        super().after_backward()
        if self.last_micro_step:
            self.copy_bucket()

    def optimizer_step(self) -> list[Storage]:
        self.tape.enter(WINDOW)
        trained = self.trained
        upcast = self.dtype != "fp32" and trained.whole("gradients in fp32", "gradients", "fp32")
        if upcast and self.tape.run.optimizer == "adamw_torch_fused":  # FP16_Optimizer wraps DeepSpeed's FusedAdam
            trained.whole("gradients in fp32, flattened", dtype="fp32")
        state = self.update(trained.elements, [], "fp32", flat=True)
        trained.drop_gradients()
        return state


class Bf16Optimizer(Zero):
    """After deepspeed/runtime/bf16_optimizer.py. It shards the state, and adds up whole gradients in fp32."""

    def load(self, from_pretrained: Callable[[], None]) -> None:
        from_pretrained()
        self.cast_module()
        self.collect_trained()
        if self.trained.trained:
            self.lasting.append(self.trained.shard("fp32 master shard", "optimizer", "fp32"))
            self.lasting.append(self.trained.whole("gradients in fp32", "gradients", "fp32"))
            # clear_lp_grads zeroes the 16-bit gradients in place, so they last too.
            self.lasting.append(self.trained.whole("gradients", "gradients"))
        for each in self.trained.trained:
            leaf_of(each).on_gradient = discard

    def bucket_copies(self) -> tuple[str, str]:
        return "fp32", "fp32"

    def after_backward(self) -> None:
        super().after_backward()
        if self.last_micro_step:
            self.copy_bucket()

    def optimizer_step(self) -> list[Storage]:
        self.tape.enter(WINDOW)
        return self.update(self.trained.share, [], "fp32", flat=True)
