"""How a data set is stored, and how large a row may be. The contents decide the format, not the name."""

import codecs
import gzip
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from vramfit.files import encoding_of
from vramfit.units import KIB, MIB, format_bytes

MAX_ROW_BYTES = 64 * MIB
MAX_DEPTH = 64
MAX_VALUES = 4_000_000  # once parsed, a value takes some tens of times the bytes that write it
MAX_PYTHON_VALUES = 200_000  # and in a syntax tree, hundreds of times
TOO_MANY = f"it has over {MAX_VALUES:,} commas and brackets, which is the limit."
TOO_LONG = f"it is over the limit of {format_bytes(MAX_ROW_BYTES)}."
TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels."


def values_in(text: str) -> int:
    """About how many it would be parsed into, at most."""
    return sum(map(text.count, ",[{"))


def is_too_deep(row: object) -> bool:
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, (dict, list, tuple))]):
            return False
        level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
    return True


START_BYTES = 64 * KIB


class Layout(NamedTuple):
    format: str  # parquet, json or csv, as `datasets` names its loaders
    stream: BinaryIO  # decompressed, and at its start
    encoding: str = "utf-8"
    opening: str = ""  # a text file's first lines


def _start_of(file: BinaryIO) -> bytes:
    start = file.read(START_BYTES)
    file.seek(0)
    return start


def layout_of(file: BinaryIO, path: Path) -> Layout:
    start = _start_of(file)
    if start.startswith(b"PAR1"):
        return Layout("parquet", file)
    if start.startswith(b"\x1f\x8b"):
        file = cast(BinaryIO, gzip.GzipFile(fileobj=file))
        start = _start_of(file)
    if len(start) == START_BYTES:  # cut it after an ASCII character, which in UTF-16 comes with a zero
        start = start.rstrip(bytes(range(128, 256)))
        start = start[: len(start) // 4 * 4] if b"\0" in start else start
    encoding = encoding_of(start, str(path))
    opening = codecs.decode(start, encoding, "ignore").lstrip("\ufeff")
    bare = opening.lstrip("\ufeff \t\r\n")
    if bare.startswith(("[", "{")) or {".json", ".jsonl"} & set(path.suffixes[-2:]):
        return Layout("json", file, encoding, bare)
    return Layout("csv", file, encoding, opening)
