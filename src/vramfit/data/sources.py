"""The files that a data set's name stands for, and those of a file, a folder or a glob."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple, Protocol

from vramfit.errors import VramfitError
from vramfit.files import protect

FORMATS = "JSON Lines, JSON, CSV or Parquet"
ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet)(\.gz)?$", re.IGNORECASE)
# FILES_TO_IGNORE and SPLIT_KEYWORDS in datasets/data_files.py, and what save_to_disk writes beside its tables.
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}


class Source(Protocol):
    """One file. Equal sources hold the same bytes."""

    @property
    def path(self) -> Path: ...
    def open(self) -> BinaryIO: ...
    def digest(self) -> str: ...
    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class LocalFile:
    path: Path
    state: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "LocalFile":
        status = path.stat()
        return cls(path, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class HubSplit(NamedTuple):
    """As load_dataset takes it."""

    path: str
    name: str | None
    split: str


class Found(NamedTuple):
    files: tuple[Source, ...]
    left_out: tuple[Path, ...] = ()  # a folder's files of other splits
    hub: HubSplit | None = None


def is_visible(path: PurePath) -> bool:
    return path.name not in _METADATA and not any(part.startswith((".", "__")) for part in path.parts)


def is_data(path: PurePath) -> bool:
    return bool(ENDING.search(path.name)) and is_visible(path)


def split_of(path: PurePath) -> str | None:
    """By a word of its folder's name, or else of its own, as get_data_patterns of `datasets` does."""
    for part in path.parts:
        for split, words in _SPLITS.items():
            if re.search(rf"(^|[-._ 0-9])({words})($|[-._ 0-9])", part):
                return split
    return None


def _local(paths: Iterable[Path]) -> tuple[LocalFile, ...]:
    files = tuple(map(LocalFile.at, paths))
    for file in files:
        protect(file.path)
    return files


def _in_folder(folder: Path, *, evaluation: bool) -> Found:
    """A file of no split is trained on, so that only one which is plainly held out goes uncounted."""
    paths = sorted(each for each in folder.rglob("*") if is_data(each.relative_to(folder)) and each.is_file())
    if not paths:
        saved = " For what save_to_disk wrote, use to_parquet." if any(folder.rglob("*.arrow")) else ""
        raise VramfitError(f"the folder holds no {FORMATS} file.{saved}")
    splits = {path: split_of(path.relative_to(folder)) for path in paths}
    if "train" not in splits.values():
        return Found(_local(paths))
    held_out = next((each for each in ("validation", "test") if each in splits.values()), None)
    if evaluation and not held_out:
        raise VramfitError("the folder has files for training, and none named validation or test. Name the file.")
    taken = [path for path in paths if splits[path] in ((held_out,) if evaluation else ("train", None))]
    return Found(_local(taken), tuple(file.path for file in _local(sorted({*paths} - {*taken}))))


def local_files(name: str, *, evaluation: bool = False) -> Found | None:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return Found(_local([path]))
    if os.path.isdir(path):
        return _in_folder(path, evaluation=evaluation)
    matches = sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))) if "\0" not in name else []
    paths = [each for each in map(Path, matches) if each.name not in _METADATA and each.suffix != ".md"]
    return Found(_local(paths)) if paths else None
