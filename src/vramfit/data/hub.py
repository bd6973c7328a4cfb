"""A data set on the Hugging Face Hub: the files of one split, streamed and never saved."""

import glob
import io
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

from huggingface_hub import DatasetInfo, HfApi, HfFileSystem

from vramfit.data.sources import FORMATS, Found, HubSplit, is_data, is_visible, split_of
from vramfit.errors import VramfitError, either, quoted
from vramfit.models.files import hub
from vramfit.units import GIB, MIB, format_bytes

MAX_BYTES = 8 * GIB  # which take some tens of minutes to tokenize
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*\..*")  # SPLIT_PATTERN_SHARDED, which push_to_hub writes


class _Stream(io.RawIOBase):
    """Turns the HTTP client's errors, which differ between releases, into the OSError that a file raises."""

    def __init__(self, path: str) -> None:
        # Parquet is read a column at a time, so several blocks are kept.
        self._file = self._tried(HfFileSystem().open, path, "rb", block_size=4 * MIB, cache_type="blockcache")

    @staticmethod
    def _tried(function: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise OSError(_reason(error).rstrip(".")) from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        return int(self._tried(self._file.readinto, buffer))


@dataclass(frozen=True)
class HubFile:
    hub_id: str
    commit: str
    name: str

    @property
    def path(self) -> Path:
        return Path(self.hub_id, self.name)

    def open(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_Stream(f"datasets/{self.digest()}")))

    def digest(self) -> str:
        return f"{self.hub_id}@{self.commit}/{self.name}"


def _reason(error: Exception) -> str:
    return hub.reason_of(error, "data set") or "the Hub has no such data set."


@cache
def _listing(hub_id: str) -> DatasetInfo | str:
    """An error is a value here so that it is cached too: an unreachable Hub takes seconds to fail."""
    hub.quiet()
    try:
        return HfApi().dataset_info(hub_id, files_metadata=True, timeout=hub.DEADLINE_SECONDS)
    except Exception as error:  # the HTTP client's errors differ between releases
        return f"there is no such file here, and {_reason(error)}"


def _subset(subsets: Mapping[str, Any], name: str | None) -> str | None:
    """MetadataConfigs.get_default_config_name."""
    defaults = (each for each, said in subsets.items() if len(subsets) == 1 or each == "default" or said.get("default"))
    chosen = name or next(defaults, None)
    if (subsets or name) and chosen not in subsets:
        known = f"Name {either(list(subsets)[:20])}, as ID:SUBSET." if subsets else "It has none."
        raise VramfitError(f"it has no {f'subset {quoted(name)}' if name else 'default subset'}. {known}")
    return chosen


def _matches(name: str, pattern: str) -> bool:
    """As fsspec's glob: only ** passes a slash."""
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _splits(names: list[str], subset: Mapping[str, Any]) -> dict[str, list[str]]:
    """The files that the data set's card lists for each, or else those that are named after it."""
    folder = PurePosixPath(subset.get("data_dir") or "")
    if listed := subset.get("data_files"):
        entries = listed if isinstance(listed, list) and isinstance(listed[0], dict) else [{"path": listed}]
        found = {}
        for entry in entries:
            paths = entry["path"] if isinstance(entry["path"], list) else [entry["path"]]
            patterns = [str(PurePosixPath(glob.escape(str(folder)), each)) for each in paths]
            found[entry.get("split", "train")] = [n for n in names if any(_matches(n, each) for each in patterns)]
        return found
    paths = [path for path in map(PurePosixPath, names) if path.is_relative_to(folder) and is_data(path)]
    inside = {str(path): path.relative_to(folder) for path in paths}
    shards = {name: shard[1] for name, path in inside.items() if (shard := _SHARD.fullmatch(str(path)))}
    named = shards or {name: split for name, path in inside.items() if (split := split_of(path))}
    named = named or dict.fromkeys(inside, "train")
    # Of files in several formats, infer_module_for_data_files takes the commonest, and Parquet in a tie.
    endings = Counter(PurePosixPath(name).suffix for name in named)
    usual = max(endings, key=lambda each: (endings[each], each == ".parquet", each == ".jsonl"), default="")
    return {split: [n for n in named if named[n] == split and n.endswith(usual)] for split in named.values()}


def hub_files(name: str, *, evaluation: bool) -> Found:
    """`name` is ID, ID:SUBSET, ID:SPLIT or ID:SUBSET:SPLIT."""
    hub_id, *words = name.split(":", 2)
    if isinstance(info := _listing(hub_id), str):
        raise VramfitError(info)
    sizes = {each.rfilename: each.size or 0 for each in info.siblings or ()}
    listed = (info.card_data.get("configs") if info.card_data else None) or ()
    subsets = {str(each.get("config_name")): each for each in listed if isinstance(each, dict)}
    if len(words) == 1:
        words = [words[0], ""] if words[0] in subsets else ["", words[0]]
    asked_subset, asked_split = words or ("", "")
    subset = _subset(subsets, asked_subset or None)
    splits = _splits(sorted(each for each in sizes if is_visible(PurePosixPath(each))), subsets.get(subset or "", {}))
    wanted = (asked_split,) if asked_split else ("validation", "test") if evaluation else ("train",)
    split = next((each for each in wanted if each in splits), None)
    if splits and not split:
        raise VramfitError(f"it has no split {either(wanted)}. Name {either(list(splits)[:20])}, as ID:SPLIT.")
    if not split or not (files := [each for each in splits[split] if is_data(PurePosixPath(each))]):
        raise VramfitError(f"on the Hub it holds no {FORMATS} file.")
    if (size := sum(sizes[each] for each in files)) > MAX_BYTES:
        raise VramfitError(
            f"its {format_bytes(size)} are over the limit of {format_bytes(MAX_BYTES)} for streaming. "
            "Download it and name the folder, or leave it out to count every sample at the full length."
        )
    sources = tuple(HubFile(hub_id, info.sha or "main", each) for each in files)
    return Found(sources, hub=HubSplit(hub_id, None if subset == "default" else subset, split))
