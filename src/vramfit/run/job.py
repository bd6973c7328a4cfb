"""Everything that an engine needs to know."""

from dataclasses import dataclass

from vramfit.gpus.capacity import Capacity
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.run.behaviours import Behaviours, behaviours_of
from vramfit.run.options import Run


@dataclass(frozen=True)
class Job:
    model: Model
    run: Run
    capacity: Capacity

    @property
    def behaviours(self) -> Behaviours:
        return behaviours_of(self.run.versions)

    @property
    def point(self) -> Point:
        return Point(self.run.batch_size, self.run.sequence_len, self.run.lora_r or 0)

    @property
    def lengths_vary(self) -> bool:
        return self.run.padded is not False

    @property
    def uses_cache(self) -> bool:
        """Whether the forward pass fills a key-value cache, as a config asks for by default."""
        run, behaviours = self.run, self.behaviours
        if run.checkpointing or run.trainer in ("axolotl", "llamafactory"):
            return False
        if run.trainer == "trl" and behaviours.trl_disables_cache:
            return False
        return run.trainer == "manual" or not behaviours.trainer_disables_cache
