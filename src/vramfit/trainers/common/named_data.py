"""The data that a trainer's file or a script names, and whether it is at hand."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.data.names import parse_names
from vramfit.documents.keys import Keys


class NamedData(NamedTuple):
    """Files, folders or globs. None where some of the rows come from elsewhere, or in a form that is not followed."""

    training: Sequence[str] | None = None
    evaluation: Sequence[str] | None = None

    def at_hand(self, beside: Path, *, evaluates: bool) -> dict[str, Any]:
        """As options. A set counts only if all of it is here, and the Hub is never asked."""
        sets = {"dataset": self.training, "eval_dataset": self.evaluation if evaluates else None}
        found = {name: all_of(_here(each, beside) for each in names or ()) for name, names in sets.items()}
        return {name: parse_names(paths) for name, paths in found.items() if paths}


def _here(name: str, beside: Path) -> list[str] | None:
    for base, escaped in (("", ""), (str(beside), glob.escape(str(beside)))):
        if os.path.exists(path := os.path.join(base, os.path.expanduser(name))):
            return [path]
        if "\0" not in name and next(glob.iglob(pattern := os.path.join(escaped, name), recursive=True), None):
            return [pattern]
    return None


def texts(value: object) -> list[str] | None:
    listed: list[Any] = value if isinstance(value, list) else [value]
    return listed if listed and all(isinstance(each, str) and each.strip() for each in listed) else None


def all_of(parts: Iterable[Sequence[str] | None]) -> list[str] | None:
    """Joined, unless one is unknown."""
    listed = list(parts)
    return [name for each in listed for name in each or ()] if listed and all(listed) else None


def entries_of(keys: Keys, key: str) -> list[Any]:
    listed = keys.get(key)
    return listed if isinstance(listed, list) else []
