"""The circumstances in which a script runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os.path import abspath, expanduser, isfile
from pathlib import Path

from vramfit.files import read_text
from vramfit.gpus.capacity import Capacity
from vramfit.readers.scripts.signatures import Signatures
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import Value


@dataclass(frozen=True)
class Circumstances:
    capacity: Capacity
    gpus: int = 1
    words: Sequence[Value] = ()  # the script's command line
    command: Spot | None = None  # which could take one more option
    environment: Mapping[str, Value] = field(default_factory=dict)
    folders: Sequence[Path] = (Path(),)  # in which a relative path is looked for
    counts_emulated_bf16: bool = False
    signatures: Signatures | None = None  # without them, the keywords that a class takes are unknown
    skips_libraries: bool = False  # that the project has a copy of. They then count as unknown code
    # They stand in for files: a change that is tried out, or what a script has written. None is a text that is unknown.
    texts: Mapping[Path, str | None] = field(default_factory=dict)
    stale: Mapping[Path, str] = field(default_factory=dict)  # what such a file held when it was last known
    replaced_by: Spot | None = None  # a command after which any file of the project could be another

    def find(self, name: str) -> Path | None:
        """The path is a key of `texts`, if the file is among them."""
        paths = (normal(folder / expanduser(name)) for folder in self.folders if "\0" not in name)
        return next((path for path in paths if path in self.texts or isfile(path)), None)

    def is_unknown(self, path: Path) -> bool:
        return self.texts.get(path, "") is None

    def last_text(self, path: Path) -> str | None:
        """Where the text is unknown, this only serves an estimate that is not certain."""
        text = self.stale.get(path) if self.is_unknown(path) else self.texts.get(path)
        return read_text(path) if text is None and isfile(path) else text


def normal(path: Path) -> Path:
    """One spelling for each file: relative if it lies under the working directory."""
    whole, here = abspath(path), abspath("").rstrip("/") + "/"
    return Path(f"{whole}/".removeprefix(here) if f"{whole}/".startswith(here) else whole)
