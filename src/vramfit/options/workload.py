"""What a trainer's rules are shown of a run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vramfit.data.lengths import Lengths
from vramfit.gpus.capacity import Capacity
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import Run
from vramfit.options.formats import FORMATS, Format
from vramfit.options.objectives import OBJECTIVES, Objective
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.releases.history import History, history_of


@dataclass(frozen=True)
class Workload:
    """A model, its resolved options, the card and the data. `Job` adds the trainer's rules to it."""

    model: Model
    run: Run
    capacity: Capacity
    data: Lengths | None = field(default=None, kw_only=True)
    eval_data: Lengths | None = field(default=None, kw_only=True)  # without it, evaluation takes rows of `data`

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.run.task]

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.run.quant or "")

    @property
    def behaviours(self) -> Behaviours:
        return behaviours_of(self.run.versions)

    @property
    def history(self) -> History:
        return history_of(self.model.spec.model_type if self.model.spec else "", self.run.versions.transformers)


class RunSizes(NamedTuple):
    """What a worst case sizes its extra tensors by."""

    job: Workload
    point: Point
    parameters: int
    trainable_parameters: int
    loading_bytes: int  # the peak of loading
    passing_bytes: int  # the most that forward and backward hold beyond what stays between steps

    @property
    def spec(self) -> ModelSpec:
        assert self.job.model.spec
        return self.job.model.spec

    @property
    def tokens(self) -> int:
        """Of one forward pass."""
        return self.job.objective.rows * self.point.batch * self.point.length
