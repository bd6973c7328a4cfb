"""The rows of a JSON document: a list of them, an object around such a list, or one object after another."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TextIO

import ijson

from vramfit.data.columns import MARKS, has_shape
from vramfit.data.layout import MAX_DEPTH, MAX_ROW_BYTES, MAX_VALUES, TOO_DEEP, TOO_LONG, TOO_MANY, values_in
from vramfit.errors import VramfitError
from vramfit.units import KIB

_WRAPPERS = ("data", "rows", "examples", "records", "instances", "items", "train", "validation", "eval", "test")
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def wrapper_of(start: str, parts: Mapping[str, str]) -> str | None:
    """The key that holds the rows, where the document's first object is not itself a row."""
    depth, key, found = 0, "", None
    with suppress(ijson.JSONError):  # only its start is here
        for event, value in ijson.basic_parse(start.encode(errors="replace")):
            depth += _STEPS.get(event, 0)
            if depth == 1 and event == "map_key":
                key = value
            elif depth == 2 and event == "start_array" and key in _WRAPPERS:
                found = found or key
            if key in MARKS or key in parts:
                return None
    return found


def document_rows(text: TextIO, name: str, parts: Mapping[str, str], *, row_depth: int) -> Iterator[tuple[str, Any]]:
    """`row_depth` brackets lie around each row. Inside a wrapper, rows count under any key."""
    number, depth, key, pending, values, row = 1, 0, "", 0, 0, ijson.ObjectBuilder()

    def chunks() -> Iterator[bytes]:
        nonlocal pending, values
        while chunk := text.read(64 * KIB):
            if (pending := pending + len(chunk)) > MAX_ROW_BYTES:
                raise VramfitError(f"{name}, row {number}: {TOO_LONG}")
            if (values := values + values_in(chunk)) > MAX_VALUES:
                raise VramfitError(f"{name}, row {number}: {TOO_MANY}")
            yield chunk.lstrip("\ufeff").encode(errors="replace")

    try:  # ijson.items keeps the path to every open bracket, which grows with the square of the depth
        for event, value in ijson.basic_parse(ijson.from_iter(chunks()), use_float=True, multiple_values=True):
            before, depth = depth, depth + _STEPS.get(event, 0)
            if depth - row_depth > MAX_DEPTH:
                raise VramfitError(f"{name}, row {number}: {TOO_DEEP}")
            key = value if depth == 1 and event == "map_key" else key
            if row_depth == 2 and key in MARKS:
                raise VramfitError(f"{name} has {key} beside a list of rows. Keep the list alone.")
            if min(before, depth) < row_depth or (event == "map_key" and depth == row_depth):
                continue
            row.event(event, value)
            if depth == row_depth:
                if row_depth < 2 or key in _WRAPPERS or (isinstance(row.value, dict) and has_shape(row.value, parts)):
                    yield f"row {number}", row.value
                    number += 1
                pending, values, row = 0, 0, ijson.ObjectBuilder()
    except ijson.JSONError as error:
        raise VramfitError(f"{name}, row {number}: not valid JSON ({str(error).splitlines()[0]}).") from None
