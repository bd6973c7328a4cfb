"""The files that `unzip` or `tar` writes, where the archive is here to be listed."""

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from vramfit.units import MIB

# A tar has no index, so listing it means unpacking it. What lies past this is taken to be data.
_MOST_BYTES = 16 * MIB


def _members(path: Path) -> Iterator[str]:
    with suppress(OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, tarfile.TarError):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                yield from zipped.namelist()
            return
        with tarfile.open(path) as archive:
            for member in archive:
                yield member.name
                if member.offset_data + member.size > _MOST_BYTES:
                    return


def unpacked(program: str, arguments: Sequence[str], find: Callable[[str], Path | None]) -> Iterator[str]:
    words = [part for each in arguments for part in (each.split("=", 1) if each.startswith("--") else [each])]
    extracts = any(re.fullmatch(r"-?[a-zA-Z]*x[a-zA-Z]*|--extract", each) for each in words)
    if program != "unzip" and not (program == "tar" and extracts):
        return
    after = dict(pairwise(words))
    folder = after.get("-d" if program == "unzip" else "-C") or after.get("--directory", "")
    stripped = after.get("--strip-components", "")
    first = -1 if program == "unzip" and "-j" in words else int(stripped) if re.fullmatch(r"\d\d?", stripped) else 0
    for path in filter(None, map(find, words)):
        yield from (os.path.join(folder, "/".join(each.split("/")[first:])) for each in _members(path))
