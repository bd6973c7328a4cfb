"""One training run as a script or a command describes it, in its trainer's keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.documents.document import Document, Node
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import Unknown, Value, guessed, plain, plain_or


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
    earlier: list["Found"] = field(default_factory=list)  # runs whose trainers are still held
    model_identity: int = 0
    lacks_gpu_count: bool = False
    asks_for_emulated_bf16: bool = False
    own_rows: list[str] = field(default_factory=list)  # the keywords by which the script pads or words its rows
    takes_pairs: bool = False  # its command takes key=value, and not --key value
    separator: str = "_"  # of the words in the name of a command's option
    warnings: list[str] = field(default_factory=list)

    def put(self, key: str, value: Value | None, name: str | None = None) -> None:
        if value is not None:
            self.entries[key] = Entry(value, name or key)

    def get(self, key: str, default: object = None) -> Any:
        return plain_or(self.entries[key].value, default) if key in self.entries else default

    def document(self, path: Path) -> Document:
        """A value that is not known is left out, unless something stands in for it."""
        absent = Unknown()
        values = {key: plain_or(guessed(each.value), absent) for key, each in self.entries.items()}
        places = {key: each.spot.place if each.spot else "" for key, each in self.entries.items()}
        return placed(path, {key: value for key, value in values.items() if value is not absent}, places)


def placed(path: Path, values: dict[str, Any], places: dict[str, str]) -> Document:
    return Document(path, "", Node("flow", values, 0, 0, 1, 0), False, (), places=places)
