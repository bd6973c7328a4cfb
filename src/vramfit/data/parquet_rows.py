"""The rows of a Parquet file."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from arro3.io import read_parquet

from vramfit.data.layout import MAX_DEPTH, TOO_DEEP
from vramfit.errors import VramfitError

# The types of Thrift's compact protocol that a schema uses, and the fields of parquet.thrift that give its shape.
_BYTE, _INTEGERS, _BINARY, _LIST, _STRUCT = 3, (4, 5, 6), 8, 9, 12
_SCHEMA, _CHILDREN = 2, 5


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in count(0, 7):
        value |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128 or shift > 63:
            break
    return value


def _fields(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each field of a struct, with its integer or its list's size. Other values are skipped."""
    field = 0
    while head := file.read(1)[0]:
        kind, value = head & 15, 0
        field = field + (head >> 4) if head >> 4 else _varint(file) >> 1
        if kind in _INTEGERS:
            value = _varint(file) >> 1
        elif kind in (_BYTE, _BINARY):
            file.seek(1 if kind == _BYTE else _varint(file), os.SEEK_CUR)
        elif kind == _LIST:
            value = size if (size := file.read(1)[0] >> 4) < 15 else _varint(file)
        elif kind == _STRUCT:
            dict(_fields(file))
        yield field, value


def _is_too_deep(file: BinaryIO) -> bool:
    """The reader builds the schema by recursion, so a deep one ends the process before it can be asked."""
    file.seek(-8, os.SEEK_END)
    file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
    unread: list[int] = []  # the children that each open group still has
    for _ in range(next(size for field, size in _fields(file) if field == _SCHEMA)):
        while unread and not unread[-1]:
            unread.pop()
        if unread:
            unread[-1] -= 1
        unread.append(dict(_fields(file)).get(_CHILDREN, 0))
        if len(unread) > 2 * MAX_DEPTH:  # a list takes two levels
            return True
    return False


def parquet_rows(file: BinaryIO, path: Path) -> Iterator[tuple[str, Any]]:
    try:
        if not _is_too_deep(file):
            batches = (batch.to_struct_array().to_pylist() for batch in read_parquet(file, batch_size=256))
            for number, row in enumerate((row for batch in batches for row in batch), 1):
                yield f"row {number}", row
            return
    except Exception as error:  # the library raises nothing narrower
        raise VramfitError(f"{path} is not a valid Parquet file ({error}).") from None
    raise VramfitError(f"{path}: {TOO_DEEP}")
