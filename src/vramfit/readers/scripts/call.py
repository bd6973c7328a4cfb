"""A call into a library, and the card, command line and environment that a script is read under."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os.path import expanduser, isfile
from pathlib import Path
from typing import NamedTuple

from vramfit.gpus.capacity import Capacity
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import NONE, Thing, Value, guessed


class Call(NamedTuple):
    arguments: list[Value]
    keywords: dict[str, Value]
    spot: Spot

    def named(self, *positions: str) -> dict[str, Value]:
        """Every argument by name, given the names of the first ones."""
        return dict(zip(positions, self.arguments, strict=False)) | self.keywords

    def first(self, name: str) -> Value:
        return self.named(name).get(name, NONE)

    def given(self, kind: str) -> list[Thing]:
        """The objects of a kind among the arguments."""
        found = (guessed(each).data for each in (*self.arguments, *self.keywords.values()))
        return [each for each in found if isinstance(each, Thing) and each.kind == kind]

    @property
    def name(self) -> str:
        """As the script spells it."""
        written = Spot(self.spot.source, getattr(self.spot.at, "func", self.spot.at)).text
        return re.split(r"[^\w.]", written)[-1].lstrip(".")[-80:] or "that call"


@dataclass(frozen=True)
class Circumstances:
    capacity: Capacity
    gpus: int = 1
    words: Sequence[Value] = ()  # the script's command line
    command: Spot | None = None  # which could take one more option
    environment: Mapping[str, Value] = field(default_factory=dict)
    folders: Sequence[Path] = (Path(),)  # in which a relative path is looked for
    counts_emulated_bf16: bool = False
    texts: Mapping[Path, str] = field(default_factory=dict)  # that stand in for files, to try a change out

    def find(self, name: str) -> Path | None:
        return next((path for folder in self.folders if isfile(path := folder / expanduser(name))), None)
