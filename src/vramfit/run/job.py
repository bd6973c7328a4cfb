"""Everything that an engine needs to know."""

from dataclasses import dataclass, replace

from vramfit.gpus.capacity import Capacity
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.run.behaviours import Behaviours, behaviours_of
from vramfit.run.history import History, history_of
from vramfit.run.options import Run
from vramfit.units import round_up


@dataclass(frozen=True)
class Job:
    model: Model
    run: Run
    capacity: Capacity

    @property
    def behaviours(self) -> Behaviours:
        return behaviours_of(self.run.versions)

    @property
    def history(self) -> History:
        return history_of(self.model.spec.model_type if self.model.spec else "", self.run.versions.transformers)

    @property
    def point(self) -> Point:
        return self.collated(Point(self.run.batch_size, self.run.sequence_len, self.run.lora_r or 0))

    def collated(self, point: Point) -> Point:
        """Axolotl pads SFT batches to a multiple of 64 tokens, and TRL to 128 where cuDNN would run attention."""
        run = self.run
        if run.task == "sft" and run.trainer == "axolotl":
            return point._replace(length=round_up(point.length, 64))
        cudnn = run.attention == "sdpa" and self.capacity.capability[0] in (9, 10)
        if run.task == "sft" and run.trainer == "trl" and cudnn and self.behaviours.trl_pads_for_cudnn:
            return point._replace(length=round_up(point.length, 128))
        return point

    def at(self, point: Point) -> "Job":
        run = replace(self.run, batch_size=point.batch, sequence_len=point.length, lora_r=point.rank or None)
        return replace(self, run=run)

    @property
    def lengths_vary(self) -> bool:
        return self.run.padded is not False

    @property
    def evaluation_uses_cache(self) -> bool:
        """Checkpointing turns the cache off only in training."""
        run = self.run
        return (
            leaves_cache_on(self.model, run.trainer, run.task, self.behaviours) if run.checkpointing else run.use_cache
        )


def leaves_cache_on(model: Model, trainer: str, task: str, behaviours: Behaviours) -> bool:
    if task == "dpo" or trainer in ("axolotl", "llamafactory") or (model.spec and not model.spec.use_cache):
        return False
    by_trl = trainer == "trl" and behaviours.trl_disables_cache
    return trainer == "manual" or not (behaviours.trainer_disables_cache or by_trl)
