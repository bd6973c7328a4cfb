"""A run while its options are being resolved."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec

from vramfit.gpus.capacity import Capacity
from vramfit.models.model import Model
from vramfit.options.declared import Options, flag
from vramfit.options.formats import FORMATS, Format
from vramfit.options.objectives import OBJECTIVES, Objective
from vramfit.releases.behaviours import Behaviours, behaviours_of

_Keywords = ParamSpec("_Keywords")


def _with_keywords_of(
    record: Callable[_Keywords, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Keywords], None]]:
    """Has mypy check a method's keywords against the names and types of a record's fields."""
    return lambda method: method


@dataclass(frozen=True)
class Draft:
    run: Options[None]  # an option without a value yet is None
    given: frozenset[str]  # the options that the user or a file chose
    model: Model
    capacity: Capacity
    notes: list[str] = field(default_factory=list)  # what the trainer quietly changes, for the report

    @property
    def behaviours(self) -> Behaviours:
        return behaviours_of(self.run.versions)

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.run.task]

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.run.quant or "")

    def note_ignored(self, name: str) -> None:
        if name in self.given:
            self.notes.append(f"{flag(name)} is not followed for this run, so the estimate errs high.")

    @_with_keywords_of(Options[None])
    def default(self, **values: object) -> None:
        """Give these options a value, unless they have one."""
        for name, value in values.items():
            if getattr(self.run, name) is None:
                setattr(self.run, name, value)
