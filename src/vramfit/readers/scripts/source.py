"""The text of a script or of a notebook's cells, and places in it."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from platform import python_version
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.files import protect, read_text
from vramfit.units import MIB, format_bytes

MAX_CODE_BYTES = MIB
_MOST_MAGICS = 500  # in one cell
# IPython lets some magics and shell commands go without their mark.
_MAGIC = re.compile(
    r"(\s*)(?:([\w, ]+=)\s*(?=[!%]))?([!%?].*|(?:pip3?|conda|cd|ls|cp|mv|rm|mkdir|cat|run|env) .*|[\w.]+\?\??\s*)"
)
_TIMED = re.compile(r"(\s*(?:[\w, ]+=\s*)?)(%(?:time|timeit|prun|memit)(?: +-[nr] ?\d+| +-[a-z]\b)* +)(?=\S)")


class NotPython(VramfitError):
    pass


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    text: str
    cell: int | None = None  # from 1, counting every kind of cell

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.lines)]

    def offset(self, line: int, column_bytes: int) -> int:
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column_bytes].decode(errors="ignore"))

    def span(self, node: Any) -> tuple[int, int]:
        return self.offset(node.lineno, node.col_offset), self.offset(node.end_lineno, node.end_col_offset)

    def line_place(self, line: int) -> str:
        return f"{self.path}, {f'cell {self.cell}, ' * bool(self.cell)}line {line}"


class Spot(NamedTuple):
    source: Source
    at: ast.AST | tuple[int, int]  # a node of Python, or the span of a word of the shell

    @property
    def span(self) -> tuple[int, int]:
        return self.at if isinstance(self.at, tuple) else self.source.span(self.at)

    @property
    def text(self) -> str:
        return self.source.text[slice(*self.span)]

    @property
    def place(self) -> str:
        return self.source.line_place(self.source.text.count("\n", 0, self.span[0]) + 1)


def notebook_json(path: Path, text: str | None = None) -> Any:
    protect(path)
    try:
        return json.loads(path.read_bytes() if text is None else text)
    except OSError as error:
        raise VramfitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise VramfitError(f"{path} is not a notebook, whose text is JSON in Unicode ({error}).") from None


def _cells(path: Path, notebook: Any) -> list[Source]:
    try:
        cells = [
            Source(path, "".join(cell["source"]).replace("\r\n", "\n").replace("\r", "\n"), number)
            for number, cell in enumerate(notebook["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (KeyError, TypeError):
        raise VramfitError(f"{path} does not hold a notebook's cells. Save it again in format 4.") from None
    if sum(len(each.text) for each in cells) > MAX_CODE_BYTES:
        raise VramfitError(f"The code of {path} is over the limit of {format_bytes(MAX_CODE_BYTES)}.")
    return cells


def sources_of(path: Path, texts: Mapping[Path, str | None]) -> list[Source]:
    """`texts` stand in for the files of their names."""
    text = texts.get(path)
    if path.suffix.lower() == ".ipynb":
        return _cells(path, notebook_json(path, text))
    return [Source(path, read_text(path, MAX_CODE_BYTES) if text is None else text)]


@lru_cache(maxsize=256)
def parse_module(source: Source) -> ast.Module | None:
    """None if it is not Python of this release."""
    with warnings.catch_warnings(), suppress(SyntaxError, RecursionError, MemoryError, ValueError):
        warnings.simplefilter("ignore")  # of the user's escapes
        return ast.parse(source.text)
    return None


def parse(source: Source) -> tuple[ast.Module, list[Spot]]:
    """The Python, and the lines of IPython's magics, for each of which `pass` or an assignment stands in it.

    A line counts as a magic only where Python stumbles over it, so that one inside a string stays what it is.
    """
    lines, magics = list(source.lines), list[Spot]()
    for _ in range(_MOST_MAGICS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of the user's escapes
                return ast.parse("\n".join(lines)), sorted(magics, key=lambda each: each.span)
        except SyntaxError as error:
            at = min(max(error.lineno or 1, 1), len(lines)) - 1
            place = source.line_place(at + 1)
            while at and lines[at - 1].rstrip().endswith("\\"):
                at -= 1
            if timed := _TIMED.match(lines[at]):  # its statement keeps its columns
                lines[at] = timed[1] + ("" if "=" in timed[1] else "0;").ljust(len(timed[2])) + lines[at][timed.end() :]
            elif magic := _MAGIC.fullmatch(lines[at]):
                magics.append(_set_aside(source, lines, at, magic))
            else:
                raise NotPython(f"{place}: not valid in Python {python_version()} ({error.msg}).") from None
        except (RecursionError, MemoryError, ValueError):
            raise VramfitError(f"{source.line_place(1)}: the code is nested too deeply, or is not text.") from None
    raise VramfitError(f"{source.line_place(1)}: there are over {_MOST_MAGICS} magics here.")


def _set_aside(source: Source, lines: list[str], first: int, magic: re.Match[str]) -> Spot:
    last = first
    while lines[last].rstrip().endswith("\\") and last + 1 < len(lines):
        last += 1
    lines[first : last + 1] = [magic[1] + (f"{magic[2]} _magic()" if magic[2] else "pass"), *[""] * (last - first)]
    return Spot(
        source, (source.offset(first + 1, 0) + magic.start(3), source.offset(last + 1, 0) + len(source.lines[last]))
    )
