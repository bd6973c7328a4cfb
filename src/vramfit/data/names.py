"""What the data options hold: the names of data sets, and which keys play which part."""

import json
import os
from collections.abc import Mapping

from vramfit import values
from vramfit.errors import either, quoted

Names = str | tuple[str, ...]  # one name stays text, as the JSON answer shows it
PARTS = (
    *("text", "messages", "conversations", "prompt", "completion", "chosen", "rejected", "label", "input_ids"),
    *("instruction", "input", "output", "history", "system", "tools"),
)


def each_of(names: Names | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()


def parse_names(value: object) -> Names:
    """A path may hold a comma or a space, so several in one cell are a JSON list."""
    if isinstance(value, str) and value.lstrip().startswith('["'):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError('write several as a JSON list, such as ["a.jsonl", "b.jsonl"].') from None
    given = value if isinstance(value, list | tuple) and value else [value]
    names = tuple(values.text(os.fspath(each) if isinstance(each, os.PathLike) else each) for each in given)
    return names[0] if len(names) == 1 else names


def parse_columns(value: object) -> str:
    if isinstance(value, Mapping):
        value = [f"{part}={key}" for part, key in value.items()]
    written = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    keys: dict[str, str] = {}
    for pair in written.split(","):
        part, _, key = (each.strip() for each in pair.partition("="))
        if not key:
            raise ValueError("write each as PART=KEY, such as prompt=question,completion=answer.")
        if part not in PARTS:
            raise ValueError(f"{quoted(part)} is not a part. Before each = goes {either(PARTS)}.")
        if part in keys or key in keys.values():
            raise ValueError(f"{quoted(part if part in keys else key)} is named twice.")
        keys[part] = key
    return ",".join(f"{part}={key}" for part, key in keys.items())


def parts_by_key(columns: str | None) -> dict[str, str]:
    """From what `parse_columns` returns."""
    return {key: part for part, _, key in (pair.partition("=") for pair in columns.split(","))} if columns else {}
