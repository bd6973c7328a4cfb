"""A data set as a trainer meets it: how `datasets` must open the file, and what its rows hold."""

import codecs
import csv
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vramfit.errors import VramfitError
from vramfit.options.workload import Workload

HELD_OUT = 0.05  # the share of the rows that a run with evaluation keeps for it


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


def _csv_options(opening: str, row: Mapping[str, Any], path: Path) -> dict[str, Any]:
    from vramfit.data.rows import column_names, header_of

    if nested := [column for column, cell in row.items() if isinstance(cell, list | dict)]:
        raise VramfitError(f"{path} has lists under {nested[0]}, which a trainer reads as text. Save it as JSON Lines.")
    lines = opening.splitlines()
    skipped, delimiter = header_of(lines)
    header = next(csv.reader(lines[skipped:], delimiter=delimiter))
    options: dict[str, Any] = {"delimiter": delimiter} if delimiter != "," else {}
    if skipped or column_names(header) != header:
        options |= {"skiprows": skipped + 1, "column_names": column_names(header)}
    return options


def data_file(job: Workload) -> DataFile | None:
    if job.run.dataset is None:
        return None
    from vramfit.data.json_rows import wrapper_of
    from vramfit.data.layout import layout_of
    from vramfit.data.rows import rows_of

    path = Path(os.path.expanduser(job.run.dataset))
    with path.open("rb") as file:
        layout = layout_of(file, path)
        row = next(rows_of(layout, path))[1]
    encoding = codecs.lookup(layout.encoding).name
    options = {} if encoding.startswith(("utf-8", "ascii")) else {"encoding": encoding}
    if layout.format == "csv":
        options |= _csv_options(layout.opening, row, path)
    elif layout.opening.startswith("{") and (wrapper := wrapper_of(layout.opening)):
        options["field"] = wrapper
    return DataFile(path, layout.format, options, row)
