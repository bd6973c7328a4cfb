"""Results as JSON and CSV."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from vramfit.data.lengths import Summary
from vramfit.memory.timeline import WINDOWS
from vramfit.options.declared import DATA_SETS, RUN_OPTIONS
from vramfit.releases.versions import Versions
from vramfit.result import Estimate

_NESTED = ("model", "run", "peaks", "dataset", "breakdown")
_PLAIN_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?%?", re.ASCII | re.IGNORECASE)

ESTIMATE_KEYS = tuple(each.name for each in fields(Estimate))
ESTIMATE_COLUMNS = (
    "model",
    *RUN_OPTIONS,
    *(key for key in ESTIMATE_KEYS if key not in _NESTED),
    *(f"dataset.{each.name}" for each in fields(Summary)),
    *(f"peaks.{name}" for name in WINDOWS),
)


def as_json(value: Any) -> Any:
    """Dataclasses as objects, without the fields that are marked internal."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Versions):
        return value.packages()
    if is_dataclass(value):
        return {
            each.name: as_json(getattr(value, each.name)) for each in fields(value) if not each.metadata.get("internal")
        }
    if isinstance(value, Mapping):
        return {key: as_json(each) for key, each in value.items()}
    return [as_json(each) for each in value]


def print_json(document: Any) -> None:
    sys.stdout.write(json.dumps(document, indent=2) + "\n")


def estimate_row(estimate: Estimate) -> dict[str, Any]:
    """An estimate under `ESTIMATE_COLUMNS`, with each option written as `batch` reads it."""
    row = {key: getattr(estimate, key) for key in ESTIMATE_KEYS} | vars(estimate.run)
    row |= {name: list(row[name]) for name in DATA_SETS if isinstance(row[name], tuple)}  # paths may hold spaces
    row |= {f"peaks.{name}": size for name, size in estimate.peaks.items()}
    row |= {f"dataset.{name}": value for name, value in (as_json(estimate.dataset) or {}).items()}
    return {column: row.get(column) for column in ESTIMATE_COLUMNS}


def csv_cell(value: Any) -> str:
    """A spreadsheet runs a cell that starts with = + - or @, unless an apostrophe leads it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list):
        written = json.dumps(value, ensure_ascii=False)
    else:
        written = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    runs = written.startswith(("\t", "\r", "\n")) or written.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + written if runs and not _PLAIN_NUMBER.fullmatch(written) else written


def print_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> None:
    """Always UTF-8. Given `columns`, each row is printed as it arrives; else they are the first row's keys."""
    if columns is None:
        rows = list(rows)
        columns = list(rows[0]) if rows else []
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(csv_cell, columns))
    for row in rows:
        writer.writerow(csv_cell(row.get(column)) for column in columns)
        sys.stdout.flush()
