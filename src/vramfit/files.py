"""Reading users' files as they really save them, and writing files whole, and never over an input."""

import csv
import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from vramfit.errors import VramfitError
from vramfit.units import MIB, format_bytes

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_CONFIG_BYTES = 4 * MIB
_PAGE_START = b"<!doctype html"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DELIMITERS = ",;\t|"
# The device and inode of each file that this command has read, which a link or another spelling of the path shares.
_inputs: set[tuple[int, int]] = set()


def forget_inputs() -> None:
    _inputs.clear()


def protect(file: Path | int) -> None:
    """No output may replace this path or descriptor. Reading a file protects it too."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(file)).st_mode):
            _inputs.add((status.st_dev, status.st_ino))


def refuse_input(path: Path) -> None:
    for spelling in (path, os.path.realpath(path)):  # only the second gets through a folder that does not exist
        with suppress(OSError, ValueError):
            if ((status := os.stat(spelling)).st_dev, status.st_ino) in _inputs:
                raise VramfitError(f"{path} is a file that vramfit reads, and it never overwrites one. Name another.")


def refuse_other_than_page(path: Path) -> None:
    """A page replaces only a page, so a slip cannot cost a file, whether or not this command reads it."""
    refuse_input(path)
    with suppress(OSError, ValueError):
        if (target := path.resolve()).is_file() and target.suffix.lower() not in (".html", ".htm"):
            with target.open("rb") as stream:
                start = stream.read(len(_PAGE_START))
            if start.lower() not in (b"", _PAGE_START):
                raise VramfitError(f"{path} is not a web page, and --html never overwrites another kind of file.")


def _limited(stream: BinaryIO, name: str, limit_bytes: int) -> bytes:
    with suppress(OSError):  # stdin may be a file too; a stream in memory has no descriptor
        protect(stream.fileno())
    data = stream.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise VramfitError(f"{name} is over the limit of {format_bytes(limit_bytes)}. Is it the right file?")
    return data


def _decoded(data: bytes, name: str) -> "CharsetMatch":
    from charset_normalizer import from_bytes

    text = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False).best()
    if text is None or "\0" in str(text):
        raise VramfitError(f"{name} is not a text file. Save it as UTF-8.")
    return text


def as_text(data: bytes, name: str) -> str:
    """With LF line ends."""
    return str(_decoded(data, name)).replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(start: bytes, name: str) -> str:
    """For a file that is too large to read whole. `start` must end between two characters."""
    return _decoded(start, name).encoding


def delimiter_of(header: str) -> str:
    return csv.Sniffer().sniff(header, _DELIMITERS).delimiter if set(header) & set(_DELIMITERS) else ","


def read_stream(stream: BinaryIO, name: str, limit_bytes: int) -> str:
    return as_text(_limited(stream, name, limit_bytes), name)


def read_bytes(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            return _limited(stream, str(path), limit_bytes)
    except OSError as error:
        raise VramfitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path, limit_bytes: int = MAX_CONFIG_BYTES) -> str:
    return as_text(read_bytes(path, limit_bytes), str(path))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(path))
    except json.JSONDecodeError as error:
        raise VramfitError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None
    except UnicodeDecodeError:
        raise VramfitError(f"{path} is not a text file in Unicode. Save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise VramfitError(f"{path} is nested too deeply or holds an absurdly long number.") from None
    if not isinstance(document, dict):
        raise VramfitError(f"{path} must hold one JSON object, {{...}}.")
    return document


def write_text(path: Path, text: str) -> None:
    refuse_input(path)
    replace_text(path, text)


def write_page(path: Path, page: str) -> None:
    refuse_other_than_page(path)
    replace_text(path, page)


def replace_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a failure leaves the old one and no partial new one."""
    if str(path) == "-":
        raise VramfitError("Cannot write to -, since the report goes to stdout. Name a file.")
    try:
        if path.exists() and not path.is_file():  # /dev/stdout or a pipe cannot be swapped for a file
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8", newline="")
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise VramfitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
