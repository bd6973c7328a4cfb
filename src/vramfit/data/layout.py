"""How a data set is stored. The contents decide, since many a .json file holds JSON Lines."""

import codecs
import gzip
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from vramfit.files import encoding_of
from vramfit.units import KIB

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
