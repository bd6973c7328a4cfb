"""The files that a script's rows come from, for as long as nothing could have changed those rows."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from vramfit.readers.scripts.python.machine import Call
from vramfit.readers.scripts.surroundings.disk import Disk, name_in
from vramfit.readers.scripts.values import NONE, Value, is_list, plain_or
from vramfit.trainers.common.named_data import all_of

_LOADERS = ("json", "csv", "parquet")
_FOLLOWED = frozenset(("path", "name", "data_files", "split", "cache_dir", "num_proc", "keep_in_memory", "token"))
KEEPS_ROWS = re.compile(r"shuffle|sort|flatten_indices|with_format|train_test_split|copy|__(deep)?copy__")
READS_ROWS = re.compile(r"__(getitem|len|iter|contains|repr|str|bool)__|keys|map|filter")


@dataclass(eq=False)
class Loaded:
    """One call's result. A change in place to any part of it, on any branch, counts for all."""

    splits: dict[str, list[str] | None]
    is_changed: bool = False


class Origin(NamedTuple):
    loaded: Loaded
    split: str | None  # None for all of them, in a DatasetDict

    def of_split(self, name: object) -> "Origin | None":
        is_split = self.split is None and isinstance(name, str) and name in self.loaded.splits
        return self._replace(split=str(name)) if is_split else None

    @property
    def files(self) -> list[str] | None:
        return None if self.loaded.is_changed or self.split is None else self.loaded.splits[self.split]


def _files(value: Value, disk: Disk) -> list[str] | None:
    names = map(name_in, value.data if is_list(value.data) else [value])
    return all_of([found] if name and (found := disk.untouched(name)) else None for name in names)


def origin_of_load(call: Call, disk: Disk) -> Origin | None:
    """For load_dataset with a format and its files. Any keyword that could change the rows leaves them unknown."""
    named = call.named("path", "name", "data_dir", "data_files", "split")
    files = named.get("data_files", NONE)
    if not _FOLLOWED.issuperset(named) or plain_or(named.get("path", NONE)) not in _LOADERS:
        return None
    splits = files.data if isinstance(files.data, dict) else {"train": files}
    origin = Origin(Loaded({name: _files(each, disk) for name, each in splits.items()}), None)
    split = named.get("split", NONE).data
    return origin if split is None else origin.of_split(split)
