"""One training run as a script or a command describes it, in its trainer's keys."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.documents.document import Document, Node
from vramfit.doubt import Worst
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import Unknown, Value, guessed, plain, plain_or
from vramfit.releases.accepted import Use
from vramfit.trainers.common.key_lists import key_files, key_list
from vramfit.trainers.common.named_data import NamedData
from vramfit.trainers.trl.tasks import SUBCOMMAND


class Entry(NamedTuple):
    value: Value
    name: str  # as the script spells it

    @property
    def is_known(self) -> bool:
        try:
            plain(self.value)
        except ValueError:
            return False
        return True

    @property
    def spot(self) -> Spot | None:
        return self.value.spot or self.value.site


class Home(NamedTuple):
    """Where a key that is not set would go, and under which name."""

    call: Spot
    name: str


class Weights(NamedTuple):
    """Of a model that takes room on the card, and is not the one that trains."""

    spot: Spot
    name: str | None
    dtype: str | None  # None for the loader's default
    quant: str | None
    can_offload: bool  # its loader leaves on the host whatever has no room
    is_checkpoint: bool = True  # False for what a library loads by itself, such as a metric's model


class Load(NamedTuple):
    """A moment before or after a run, at which another model goes to the card."""

    spot: Spot
    weights: list[Weights]  # of every such model that is then held, with this one last
    is_later: bool
    holds_model: bool  # the one that trained
    holds_optimizer: bool


@dataclass(eq=False)
class Found:
    trainer: str  # the name of its record
    start: Spot
    is_script: bool = True  # its keys are those of `trainers/python`, and not those of a trainer's file
    entries: dict[str, Entry] = field(default_factory=dict)
    homes: dict[str, Home] = field(default_factory=dict)
    usual_home: Spot | None = None  # for every other key
    options: dict[str, Value] = field(default_factory=dict)  # vramfit's own, which the launch decides
    launcher: dict[str, Any] | None = None  # the values of accelerate's file, with its command line over them
    unknowns: dict[str, tuple[Spot, str]] = field(default_factory=dict)  # by the name for --harmless, with the cause
    worst: dict[str, Worst | None] = field(default_factory=dict)  # of those unknowns that have a worst case
    earlier: list["Found"] = field(default_factory=list)  # runs whose trainers are still held
    model_identity: int = 0
    lacks_gpu_count: bool = False
    asks_for_emulated_bf16: bool = False
    has_written_sample: bool = False  # whose length leaves out its images, and the chat template's own text
    own_rows: list[str] = field(default_factory=list)  # the keywords by which the script pads or words its rows
    data: NamedData = field(default_factory=NamedData)  # the files whose rows reach the trainer as they are
    takes_pairs: bool = False  # its command takes key=value, and not --key value
    separator: str = "_"  # of the words in the name of a command's option
    warnings: list[str] = field(default_factory=list)
    requirements: list[Value] = field(default_factory=list)  # that `pip install` is given, in order, such as trl<0.20
    uses: list[Use] = field(default_factory=list)  # of the libraries' names and keywords

    causes: list[str] = field(default_factory=list)  # why a setting could be unknown, and what would supply it
    beside: list[Weights] = field(default_factory=list)  # on the card while it trains
    loads: list[Load] = field(default_factory=list)
    evaluation: Spot | None = None  # the script's own call that decides the evaluation batch
    stage: object = None  # the same for the runs that different paths through a script give in one place
    choices: dict[Hashable, tuple[int, Spot]] = field(default_factory=dict)  # the way at each fork of its path

    @property
    def position(self) -> Hashable:
        return self.start.source.path, self.start.source.cell, self.start.span

    def settings(self) -> dict[str, Value]:
        """Those that may bear on memory."""
        task = f"trl_{self.get(SUBCOMMAND)}"
        lists = [key_list(name) for name in ("training_arguments", "trl", task) if name in key_files()]
        kept = {key: each.value for key, each in self.entries.items() if all(key not in one.harmless for one in lists)}
        return kept | self.options

    def identity(self) -> Hashable:
        """The runs of a sweep over seeds or learning rates are one run."""
        values = sorted((str(key), repr(plain_or(value, "?"))) for key, value in self.settings().items())
        beside = [each[1:] for each in self.beside]
        limits = {key: each.data.most for key, each in self.settings().items() if isinstance(each.data, Unknown)}
        return (
            self.position,
            self.trainer,
            repr((values, self.launcher, beside, len(self.earlier), limits, self.worst)),
            *self.unknowns,
        )

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.unknowns) or not all(Entry(each, "").is_known for each in self.settings().values())

    def bound(self, name: str, spot: Spot, cause: str, worst: Worst | None) -> None:
        """An unknown with its worst case. One name for two different calls has none."""
        is_other = name in self.unknowns and self.unknowns[name][0].place != spot.place
        self.worst[name] = None if is_other else worst
        self.unknowns.setdefault(name, (spot, cause))

    def put(self, key: str, value: Value | None, name: str | None = None) -> None:
        if value is not None:
            self.entries[key] = Entry(value, name or key)

    def get(self, key: str, default: object = None) -> Any:
        return plain_or(self.entries[key].value, default) if key in self.entries else default

    def guess(self, key: str) -> Any:
        return plain_or(guessed(self.entries[key].value)) if key in self.entries else None

    def document(self, path: Path) -> Document:
        """A value that is not known is left out, unless something stands in for it."""
        absent = Unknown()
        values = {key: plain_or(guessed(each.value), absent) for key, each in self.entries.items()}
        places = {key: each.spot.place if each.spot else "" for key, each in self.entries.items()}
        return placed(path, {key: value for key, value in values.items() if value is not absent}, places)


def placed(path: Path, values: dict[str, Any], places: dict[str, str]) -> Document:
    return Document(path, "", Node("flow", values, 0, 0, 1, 0), False, (), places=places)
