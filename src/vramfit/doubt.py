"""A reason why an estimate could be too low, and the most that it could cost."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Keys that only tune another, or turn it on in another way. Its name waives them too.
_PART_OF = dict.fromkeys(("torch_compile_backend", "torch_compile_mode"), "torch_compile")


class Extra(NamedTuple):
    """Tensors that only a worst case has. They count on top of the run's highest peak, or of that of loading."""

    label: str
    bytes: int
    while_loading: bool = False


@dataclass(frozen=True)
class Worst:
    """A doubt's costliest reading. The run is estimated again with those of all its doubts."""

    since: str  # ends the sentence "5.2 GiB at worst, since ..."
    options: Mapping[str, Any] = field(default_factory=dict)  # parsed; of two numbers, the larger holds
    change: Callable[[Any], Any] | None = None  # from a `Workload` to one with another model or other data
    tensors: Callable[[Any], Iterable[Extra]] | None = None  # from the `RunSizes` of the run after both


class Doubt(NamedTuple):
    about: str  # the trainer's key, the option or the part of the model that raised it; its name for --harmless
    reason: str  # one or two whole sentences, ending with the remedy where there is one
    worst: Worst | None = None  # without one, the verdict is never `fits`
    is_fatal: bool = False  # the run runs out of memory for this reason, however much of the card is free
    divides: bool = False  # it shares a card's load out in a way that is not counted, so the run could need far less

    def is_named_by(self, names: Sequence[str]) -> bool:
        key = self.about.rpartition(".")[2]
        return not self.is_fatal and any(name in names for name in (self.about, key, _PART_OF.get(key)))

    def with_name(self, words: str) -> str:
        is_said = self.is_fatal or "--harmless" in words
        return words if is_said else f"{words} [--harmless {shlex.quote(self.about)}]"

    @property
    def words(self) -> str:
        return self.with_name(self.reason)


def unmatched_names(names: Sequence[str] | None, doubts: Sequence[Doubt]) -> list[str]:
    """A warning for each name of --harmless that waives nothing."""
    known = ", ".join(dict.fromkeys(doubt.about for doubt in doubts if not doubt.is_fatal))
    hint = f" Its doubts are {known}." if known else ""
    idle = [name for name in names or () if not any(doubt.is_named_by([name]) for doubt in doubts)]
    return [f"--harmless {name} matches no doubt of this run.{hint}" for name in idle]
