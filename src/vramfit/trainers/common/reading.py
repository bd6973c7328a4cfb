"""The result of reading a training file: its options, the key that set each, and its warnings and doubts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt, Worst
from vramfit.errors import VramfitError, did_you_mean
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.releases.versions import Versions
from vramfit.trainers.common.key_lists import LOW, Unmodelled
from vramfit.trainers.common.table import Table
from vramfit.trainers.common.worst_cases import WORST_CASES, worst_of

MODELLED_TASKS = "vramfit models only SFT, DPO, GRPO, KTO, ORPO and reward models."


@dataclass(frozen=True)
class Origin:
    key: str  # the trainer's
    place: str | None  # the file and line; None for a default


@dataclass(frozen=True)
class Resizing:
    """Something that may call resize_token_embeddings."""

    about: str
    cause: str  # opens a sentence
    remedy: str


@dataclass
class Reading:
    model: Model
    versions: Versions
    flags: Mapping[str, Any]  # parsed; they override the file
    options: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)  # why the trainer would stop at this file
    data: Mapping[str, Any] = field(default_factory=dict)  # the data sets that are measured, as options
    resizing: Resizing | None = None
    fills_rows: bool = False  # rows may be padded or joined to the limit, however short the samples
    lacks_gpu_count: bool = False  # it is set up for several GPUs, and nothing says how many

    @property
    def behaviours(self) -> Behaviours:
        return behaviours_of(self.versions)

    def take(self, name: str, keys: Keys, key: str, value: object) -> None:
        """Set an option from a key, or from that key's default."""
        try:
            self.options[name] = RUN_OPTIONS[name].parse(value)
        except ValueError as error:
            raise keys.refuse(key, str(error)) from None
        self.origins[name] = Origin(keys.prefix + key, keys.place(key) if keys.is_written(key) else None)

    def read(self, keys: Keys, table: Table, *options: str) -> None:
        """Set these options, or all of the table's, from their rows. Call it once the task and method are known."""
        task, behaviours = self.known("task", "sft"), self.behaviours
        for option in options or table:
            if (key := table[option]).is_for(task):
                name = key.name_in(keys, behaviours, task)
                if (value := key.get(keys, name, self.options | {"task": task})) is not None:
                    self.take(option, keys, name, value)

    def leave(self, name: str, key: str) -> None:
        """Name the key that would set this option, and leave the option to vramfit's default."""
        self.origins[name] = Origin(key, None)

    def known(self, name: str, default: Any = None) -> Any:
        """An option's value so far, a flag's included."""
        return self.flags.get(name, self.options.get(name, default))

    def errs(self, key: str, way: str, what: str, worst: Worst | None = None) -> None:
        """Report a key that is not modelled: as a doubt if the estimate could be too low, else as a warning."""
        if way == LOW:
            reason = f"{key} {what}. That is not modelled, so the estimate could be too low."
            # Most worst cases are sized by the model's shapes.
            self.doubts.append(Doubt(key, reason, (worst or WORST_CASES.get(key)) if self.model.spec else None))
        else:
            self.warnings.append(f"{key} {what}. That is not modelled, so the estimate errs high.")

    def divides(self, key: str, what: str) -> None:
        """Report a key that shares each card's load among several in a way that is not modelled."""
        reason = f"{key} {what}. That is not modelled, so the run is counted undivided, and could need less or more."
        self.doubts.append(Doubt(key, reason, divides=True))

    @property
    def too_low(self) -> list[str]:
        """The keys for which the estimate could be too low."""
        return [doubt.about for doubt in self.doubts]

    def rejects(self, trainer: str, what: str) -> None:
        self.rejected.append(f"{trainer} refuses {what}.")

    def note_unmodelled(self, keys: Keys, table: Unmodelled, worst: Mapping[str, Worst] | None = None) -> None:
        for key, (way, what) in table.items():
            if key.partition(".")[0] in keys.values and keys.is_on(key):
                self.errs(keys.prefix + key, way, what, (worst or {}).get(key) or worst_of(key, keys))

    def note_idle(self, keys: Keys, idle: tuple[str, ...], why: str) -> None:
        if found := [keys.prefix + key for key in idle if keys.has(key)]:
            self.warnings.append(f"{', '.join(found)} {'does' if len(found) == 1 else 'do'} nothing {why}.")


@cache
def _nearest(key: str, known: frozenset[str]) -> str:
    alike = [name for name in sorted(known) if abs(len(name) - len(key)) <= 2 and name[0] == key[:1]]
    return did_you_mean(key, [name for name in alike if len(set(name) ^ set(key)) <= 2])


def note_unknown(reading: Reading, keys: Keys, known: frozenset[str], consequence: str) -> None:
    """Warn of the keys that are not `known`. `consequence` ends the sentence that names them."""
    if unknown := [key for key in keys.values if key not in known and keys.has(key)]:
        more = f" and {len(unknown) - 20} more" if len(unknown) > 20 else ""
        hints = "".join(dict.fromkeys(_nearest(key, known) for key in unknown[:20]))
        reading.warnings.append(f"{', '.join(key[:80] for key in unknown[:20])}{more}: {consequence}{hints}")


def unsupported_task(keys: Keys, key: str, task: str) -> VramfitError:
    return VramfitError(f"{keys.place(key)}: {key} marks the run as {task}. {MODELLED_TASKS}")
