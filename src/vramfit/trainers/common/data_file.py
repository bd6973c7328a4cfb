"""A data set as a trainer meets it: how `datasets` must open the file, and what its rows hold."""

import codecs
import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit.data.names import each_of, parts_by_key
from vramfit.errors import VramfitError
from vramfit.options.workload import Workload

if TYPE_CHECKING:
    from vramfit.data.sources import HubSplit, Source

HELD_OUT = 0.05  # the share of the rows that a run with evaluation keeps for it
_CHAT_OR_TEXT = ("prompt", "completion", "chosen", "text")


@dataclass(frozen=True)
class DataFile:
    """A local file, or one split of a data set on the Hub."""

    path: Path
    loader: str  # its name in `datasets`
    options: Mapping[str, Any]  # what load_dataset needs besides, for a file that is not of the plainest kind
    row: Mapping[str, Any]  # the first, under the names that vramfit reads it by
    keys: Mapping[str, str]  # the file's own key for each of those names
    shape: str
    hub: "HubSplit | None"

    @property
    def renames(self) -> dict[str, str]:
        return {key: name for name, key in self.keys.items() if key != name}

    def key(self, column: str) -> str:
        return self.keys.get(column, column)

    def has(self, *columns: str) -> bool:
        return all(column in self.row for column in columns)

    def is_chat(self, column: str) -> bool:
        return isinstance(self.row.get(column), list)

    def unfit(self, reader: str, needs: str) -> VramfitError:
        columns = ", ".join(self.keys.values())[:200]
        return VramfitError(f"{reader} would not train on {self.path}, whose columns are {columns}. It needs {needs}.")

    def require_plain(self, reader: str) -> None:
        """For a trainer's file, which has no keys for the loader's options."""
        if self.options and not self.hub:
            raise VramfitError(
                f"{reader} cannot be told the {' and '.join(self.options)} of {self.path}, and would misread it. "
                "Save it as JSON Lines in UTF-8, or use --emit python."
            )


def _csv_options(opening: str, row: Mapping[str, Any], path: Path, parts: Mapping[str, str]) -> dict[str, Any]:
    from vramfit.data.rows import column_names, header_of

    if nested := [column for column, cell in row.items() if isinstance(cell, list | dict)]:
        raise VramfitError(f"{path} has lists under {nested[0]}, which a trainer reads as text. Save it as JSON Lines.")
    lines = opening.splitlines()
    skipped, delimiter = header_of(lines, parts)
    header = next(csv.reader(lines[skipped:], delimiter=delimiter))
    options: dict[str, Any] = {"delimiter": delimiter} if delimiter != "," else {}
    if skipped or column_names(header) != header:
        options |= {"skiprows": skipped + 1, "column_names": column_names(header)}
    return options


def _described(source: "Source", parts: Mapping[str, str], hub: "HubSplit | None") -> DataFile | None:
    """None for a file without rows, at which `datasets` would stop."""
    from vramfit.data.columns import filled, names_of, shapes_of
    from vramfit.data.json_rows import wrapper_of
    from vramfit.data.layout import layout_of
    from vramfit.data.measure import reading
    from vramfit.data.rows import rows_of

    path = source.path
    with reading(source), source.open() as file:
        layout = layout_of(file, path)
        if (written := next(rows_of(layout, path, parts), (None, None))[1]) is None:
            return None
    keys = {name: key for key, name in names_of(written, parts).items()}
    row = {name: written[key] for name, key in keys.items()}
    encoding = codecs.lookup(layout.encoding).name
    options = {} if encoding.startswith(("utf-8", "ascii")) else {"encoding": encoding}
    if layout.format == "csv":
        options |= _csv_options(layout.opening, row, path, parts)
    elif layout.opening.startswith("{") and (wrapper := wrapper_of(layout.opening, parts)):
        options["field"] = wrapper
    if hub and options:
        raise VramfitError(f"A trainer needs the {' and '.join(options)} of {path}. Download it, and name the file.")
    shape = shapes_of(filled(written, parts))[0]
    return DataFile(Path(hub.path) if hub else path, layout.format, options, row, keys, shape, hub)


def data_files(job: Workload, *, evaluation: bool = False) -> list[DataFile]:
    from vramfit.data.lookup import find

    parts, files = parts_by_key(job.run.columns), []
    for name in each_of(job.run.eval_dataset if evaluation else job.run.dataset):
        found = find(name, evaluation=evaluation)
        files += [_described(each, parts, found.hub) for each in (found.files[:1] if found.hub else found.files)]
    return list(filter(None, files))


def loaded_together(files: Sequence[DataFile]) -> list[list[DataFile]]:
    """The files that one call of load_dataset can take: local ones of one format, with the same columns."""
    groups: dict[object, list[DataFile]] = {}
    for index, file in enumerate(files):
        kinds = sorted((key, file.is_chat(key)) for key in file.row)
        groups.setdefault(index if file.hub else repr((file.loader, file.options, file.renames, kinds)), []).append(
            file
        )
    return list(groups.values())


def one_kind(files: Sequence[DataFile], reader: str) -> None:
    """For a trainer that prepares all its rows in one way."""
    first = files[0]
    for file in files:
        if file.shape != first.shape or any(file.is_chat(each) != first.is_chat(each) for each in _CHAT_OR_TEXT):
            raise VramfitError(
                f"{reader} prepares all rows in one way, and those of {first.path} and {file.path} differ in kind. "
                "Save them in one form, or use --emit axolotl or llamafactory."
            )
