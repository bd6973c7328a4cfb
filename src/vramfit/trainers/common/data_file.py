"""A data set as a trainer meets it: how `datasets` must open the file, and what its rows hold."""

import codecs
import csv
import gzip
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit.errors import VramfitError
from vramfit.files import delimiter_of, encoding_of
from vramfit.units import KIB

if TYPE_CHECKING:
    from vramfit.run.job import Job

HELD_OUT = 0.05  # the share of the rows that a run with evaluation keeps for it
_START_BYTES = 64 * KIB


@dataclass(frozen=True)
class DataFile:
    path: Path
    loader: str  # its name in `datasets`
    options: Mapping[str, Any]  # what load_dataset needs besides, for a file that is not of the plainest kind
    row: Mapping[str, Any]  # the first

    def has(self, *columns: str) -> bool:
        return all(column in self.row for column in columns)

    def is_chat(self, column: str) -> bool:
        return isinstance(self.row.get(column), list)

    def unfit(self, reader: str, needs: str) -> VramfitError:
        return VramfitError(
            f"{reader} would not train on {self.path}, whose columns are {', '.join(self.row)[:200]}. It needs {needs}."
        )

    def require_plain(self, reader: str) -> None:
        """For a trainer's file, which has no keys for the loader's options."""
        if self.options:
            raise VramfitError(
                f"{reader} cannot be told the {' and '.join(self.options)} of {self.path}, and would misread it. "
                "Save it as JSON Lines in UTF-8, or use --emit python."
            )


def _json_options(text: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """An object that is no row wraps the list of them."""
    lists = re.findall(r'"([^"]+)"\s*:\s*\[\s*\{', text) if text.lstrip().startswith("{") else []
    return (
        {"field": lists[0]} if lists and not any(re.match(rf'\s*\{{\s*"{re.escape(key)}"', text) for key in row) else {}
    )


def _csv_options(text: str, row: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if nested := [column for column, cell in row.items() if isinstance(cell, list | dict)]:
        raise VramfitError(f"{path} has lists under {nested[0]}, which a trainer reads as text. Save it as JSON Lines.")
    for number, line in enumerate(text.splitlines()):
        if all(column in line.lower() for column in row):
            delimiter = delimiter_of(line)
            header = next(csv.reader([line], delimiter=delimiter))
            names = [cell.strip().lower() for cell in header]
            options: dict[str, Any] = {"delimiter": delimiter} if delimiter != "," else {}
            return options | ({"skiprows": number + 1, "column_names": names} if number or names != header else {})
    return {}


def data_file(job: "Job") -> DataFile | None:
    if job.run.dataset is None:
        return None
    from vramfit.data.rows import rows_of

    path = Path(os.path.expanduser(job.run.dataset))
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        file.seek(0)
        row = next(rows_of(file, path))[1]
    if start.startswith(b"PAR1"):
        return DataFile(path, "parquet", {}, row)
    if start.startswith(b"\x1f\x8b"):
        with gzip.open(path) as packed:
            start = packed.read(_START_BYTES)
    if len(start) == _START_BYTES and b"\0" not in start:  # so as not to end inside a character
        start = start.rstrip(bytes(range(128, 256)))
    encoding = codecs.lookup(encoding_of(start, str(path))).name
    options = {} if encoding.startswith(("utf-8", "ascii")) else {"encoding": encoding}
    text = start.decode(encoding, "ignore").lstrip("\ufeff")
    if text.lstrip().startswith(("[", "{")):
        return DataFile(path, "json", options | _json_options(text, row), row)
    return DataFile(path, "csv", options | _csv_options(text, row, path), row)
