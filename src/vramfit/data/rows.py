"""The rows of a JSON Lines, JSON, CSV or Parquet file, one at a time."""

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from vramfit.data.columns import shapes_of
from vramfit.data.limits import MAX_ROW_BYTES, TOO_DEEP, TOO_LONG, is_too_deep
from vramfit.errors import VramfitError
from vramfit.files import delimiter_of, encoding_of
from vramfit.units import KIB

_LISTS = ("messages", "conversations", "input_ids", "prompt", "completion", "chosen", "rejected", "history")
START_BYTES = 64 * KIB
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


def _json(text: TextIO, path: Path, start: str) -> Iterator[Row]:
    from vramfit.data.json_rows import document_rows, wrapper_of

    if start.startswith("["):
        return document_rows(text, str(path), row_depth=1)
    if wrapper_of(start):
        return document_rows(text, str(path), row_depth=2)
    is_indented = re.match(r"{[ \t]*[\r\n]", start)
    return document_rows(text, str(path), row_depth=0) if is_indented else _json_lines(text, path)


def _cell(column: str, cell: str) -> Any:
    """A cell holds a list or a message as JSON or, where pandas wrote it, as Python."""
    opening = r"\s*\[" if column in ("input_ids", "history") else r"""\s*(\[\s*[\[{]|{\s*["'](from|role)["'])"""
    if column in _LISTS and re.match(opening, cell):
        from ast import literal_eval

        with suppress(ValueError):
            return json.loads(cell)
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


def header_of(lines: list[str]) -> tuple[int, str]:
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
            if shapes_of(dict.fromkeys(cells)) and all(width < max(2, len(cells)) for *_, width in candidates[:-1]):
                return index, delimiter
    return candidates[0][:2] if candidates else (len(lines), ",")


def _csv(text: TextIO, path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _lines(text, path)
    first = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = header_of([line[:START_BYTES] for line in first])
    records = csv.reader(chain(first[skipped:], lines), delimiter=delimiter, strict=True)
    filled = (cells for cells in records if "".join(cells).strip())
    try:
        header = column_names(next(filled, []))
        for cells in filled:
            if any(cells[len(header) :]):
                raise csv.Error("there are more cells than the header has; put quotes around a cell")
            row = {key: _cell(key, cell) for key, cell in zip(header, cells, strict=False)}
            yield f"line {skipped + records.line_num}", row
    except csv.Error as error:
        raise VramfitError(f"{path}, line {skipped + records.line_num}: not valid CSV ({error}).") from None
    except RecursionError:
        raise VramfitError(f"{path}, line {skipped + records.line_num}: {TOO_DEEP}") from None


def _start_of(file: BinaryIO) -> bytes:
    start = file.read(START_BYTES)
    file.seek(0)
    return start


def opening_of(start: bytes, path: Path) -> tuple[str, str]:
    """A text file's encoding and its first lines."""
    if len(start) == START_BYTES:  # cut it after an ASCII character, which in UTF-16 comes with a zero
        start = start.rstrip(bytes(range(128, 256)))
        start = start[: len(start) // 4 * 4] if b"\0" in start else start
    encoding = encoding_of(start, str(path))
    return encoding, codecs.decode(start, encoding, "ignore").lstrip("\ufeff")


def _text_rows(file: BinaryIO, path: Path) -> Iterator[Row]:
    encoding, opening = opening_of(_start_of(file), path)
    opening = opening.lstrip("\ufeff \t\r\n")
    text = io.TextIOWrapper(file, encoding, errors="replace", newline="")
    if opening.startswith(("[", "{")):
        return _json(text, path, opening)
    return _json_lines(text, path) if {".json", ".jsonl"} & set(path.suffixes[-2:]) else _csv(text, path)


def rows_of(file: BinaryIO, path: Path) -> Iterator[Row]:
    """The contents decide the format, since many a .json file holds JSON Lines."""
    start = _start_of(file)
    if start.startswith(b"PAR1"):
        from vramfit.data.parquet_rows import parquet_rows

        rows = parquet_rows(file, path)
    else:
        rows = _text_rows(cast(BinaryIO, gzip.GzipFile(fileobj=file)) if start.startswith(b"\x1f\x8b") else file, path)
    for place, row in rows:
        if is_too_deep(row):
            raise VramfitError(f"{path}, {place}: {TOO_DEEP}")
        yield place, row
