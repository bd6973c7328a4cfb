"""Everything that an engine needs to know."""

from dataclasses import dataclass, replace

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

    def at(self, point: Point) -> "Job":
        run = replace(self.run, batch_size=point.batch, sequence_len=point.length, lora_r=point.rank or None)
        return replace(self, run=run)

    @property
    def lengths_vary(self) -> bool:
        return self.run.padded is not False

    @property
    def uses_cache(self) -> bool:
        return self.run.use_cache
