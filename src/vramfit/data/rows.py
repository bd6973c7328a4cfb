"""The rows of a JSON Lines, JSON, CSV or Parquet file, one at a time."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from vramfit.data.columns import has_shape, names_of
from vramfit.data.layout import (
    MAX_PYTHON_VALUES,
    MAX_ROW_BYTES,
    MAX_VALUES,
    START_BYTES,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY,
    Layout,
    is_too_deep,
    values_in,
)
from vramfit.errors import VramfitError
from vramfit.files import delimiter_of

_LISTS = ("messages", "conversations", "input_ids", "prompt", "completion", "chosen", "rejected", "history")
_TITLE_LINES = 20  # how far down a CSV file's header may be

Row = tuple[str, Any]  # its place, such as "line 7", and its value


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    for number in count(1):
        if not (line := text.readline(MAX_ROW_BYTES)):
            return
        if len(line) == MAX_ROW_BYTES:
            raise VramfitError(f"{path}, line {number}: {TOO_LONG}")
        yield line.lstrip("\ufeff")


def _json_lines(text: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, path), 1):
        if len(line) > MAX_VALUES and values_in(line) > MAX_VALUES:
            raise VramfitError(f"{path}, line {number}: {TOO_MANY}")
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except RecursionError:
            raise VramfitError(f"{path}, line {number}: {TOO_DEEP}") from None
        except ValueError as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise VramfitError(
                f"{path}, line {number}: not valid JSON ({cause}). Write one object on each line, or one list of them."
            ) from None


def _json(text: TextIO, path: Path, start: str, parts: Mapping[str, str]) -> Iterator[Row]:
    from vramfit.data.json_rows import document_rows, wrapper_of

    if start.startswith("["):
        return document_rows(text, str(path), parts, row_depth=1)
    if wrapper_of(start, parts):
        return document_rows(text, str(path), parts, row_depth=2)
    is_indented = re.match(r"{[ \t]*[\r\n]", start)
    return document_rows(text, str(path), parts, row_depth=0) if is_indented else _json_lines(text, path)


def _cell(column: str, cell: str) -> Any:
    """A cell holds a list or a message as JSON or, where pandas wrote it, as Python."""
    opening = r"\s*\[" if column in ("input_ids", "history") else r"""\s*(\[\s*[\[{]|{\s*["'](from|role)["'])"""
    if column in _LISTS and re.match(opening, cell):
        from ast import literal_eval

        if values_in(cell) > MAX_VALUES:
            raise csv.Error(TOO_MANY.rstrip("."))
        with suppress(ValueError):
            return json.loads(cell)
        if values_in(cell) > MAX_PYTHON_VALUES:
            raise csv.Error(f"a list in Python's notation may have {MAX_PYTHON_VALUES:,} values; save it as JSON")
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return literal_eval(cell)
    return cell


def column_names(cells: list[str]) -> list[str]:
    """A repeated name gets its position, so that no column hides another."""
    names = [cell.strip().lower() for cell in cells]
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    return [
        name if name and first[name] == index else f"{name} (column {index + 1})".strip()
        for index, name in enumerate(names)
    ]


def header_of(lines: list[str], parts: Mapping[str, str]) -> tuple[int, str]:
    """How many lines lie above the header, and the delimiter. Those are Excel's sep=, and titles of a single cell."""
    declared, candidates = None, []
    for index, line in enumerate(lines):
        if said := re.fullmatch(r'"?sep=(.)"?[,;\t]*', line.rstrip("\r\n"), re.IGNORECASE):
            declared = said[1]
        elif line.strip(' ,;|\t\r\n"'):
            delimiter = declared or delimiter_of(line)
            cells = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter)) if cell.strip()]
            candidates.append((index, delimiter, len(cells)))
            # A line as wide as this one above it would be a header, and this a row that happens to say "text".
            if has_shape(cells, parts) and all(width < max(2, len(cells)) for *_, width in candidates[:-1]):
                return index, delimiter
    return candidates[0][:2] if candidates else (len(lines), ",")


def _csv(text: TextIO, path: Path, parts: Mapping[str, str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _lines(text, path)
    first = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = header_of([line[:START_BYTES] for line in first], parts)
    records = csv.reader(chain(first[skipped:], lines), delimiter=delimiter, strict=True)
    filled = (cells for cells in records if "".join(cells).strip())
    try:
        header = column_names(next(filled, []))
        if ".txt" in path.suffixes[-2:] and not has_shape(header, parts):
            raise VramfitError(
                f"{path} is plain text, which does not say where a sample ends. Save each sample as a line of "
                '{"text": "..."}, or leave out --dataset if the text is cut into full rows.'
            )
        names = names_of(header, parts)
        for cells in filled:
            if any(cells[len(header) :]):
                raise csv.Error("there are more cells than the header has; put quotes around a cell")
            row = {key: _cell(names[key], cell) for key, cell in zip(header, cells, strict=False)}
            yield f"line {skipped + records.line_num}", row
    except csv.Error as error:
        raise VramfitError(f"{path}, line {skipped + records.line_num}: not valid CSV ({error}).") from None
    except RecursionError:
        raise VramfitError(f"{path}, line {skipped + records.line_num}: {TOO_DEEP}") from None


def _rows(layout: Layout, path: Path, parts: Mapping[str, str]) -> Iterator[Row]:
    if layout.format == "parquet":
        from vramfit.data.parquet_rows import parquet_rows

        return parquet_rows(layout.stream, path)
    text = io.TextIOWrapper(layout.stream, layout.encoding, errors="replace", newline="")
    return _json(text, path, layout.opening, parts) if layout.format == "json" else _csv(text, path, parts)


def rows_of(layout: Layout, path: Path, parts: Mapping[str, str]) -> Iterator[Row]:
    for place, row in _rows(layout, path, parts):
        if is_too_deep(row):
            raise VramfitError(f"{path}, {place}: {TOO_DEEP}")
        yield place, row
