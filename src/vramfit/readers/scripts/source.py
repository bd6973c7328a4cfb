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
_MAGIC = re.compile(r"(\s*)(?:([\w, ]+=)\s*)?[!%?].*|(\s*)(?:(?:pip3?|cd|ls) .*|[\w.]+\?\??\s*)")
_CELLS_OF_PYTHON = ("%%capture", "%%time")  # any other cell magic takes its cell for itself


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

    def _offset(self, line: int, column_bytes: int) -> int:
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column_bytes].decode(errors="ignore"))

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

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


def notebook_json(path: Path) -> Any:
    protect(path)
    try:
        return json.loads(path.read_bytes())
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


def sources_of(path: Path, texts: Mapping[Path, str]) -> list[Source]:
    """`texts` stand in for the files of their names."""
    if path.suffix.lower() == ".ipynb":
        return _cells(path, json.loads(texts[path]) if path in texts else notebook_json(path))
    return [Source(path, texts[path] if path in texts else read_text(path, MAX_CODE_BYTES))]


@lru_cache(maxsize=256)
def parse_module(source: Source) -> ast.Module | None:
    """None if it is not Python of this release."""
    with warnings.catch_warnings(), suppress(SyntaxError, RecursionError, MemoryError, ValueError):
        warnings.simplefilter("ignore")  # of the user's escapes
        return ast.parse(source.text)
    return None


def parse(source: Source) -> tuple[ast.Module, Source]:
    """The Python, and the rest: IPython's magics where they stand, with all else blanked out.

    A line counts as a magic only where Python stumbles over it, so that one inside a string stays what it is.
    """
    lines, magics = list(source.lines), [" " * len(line) for line in source.lines]
    opening = source.text.lstrip()
    if source.cell and opening.startswith("%%") and not opening.startswith(_CELLS_OF_PYTHON):
        lines, magics = [], lines if opening.startswith(("%%bash", "%%sh")) else magics
    for _ in range(_MOST_MAGICS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of the user's escapes
                return ast.parse("\n".join(lines)), Source(source.path, "\n".join(magics), source.cell)
        except SyntaxError as error:
            at = min(max(error.lineno or 1, 1), len(lines)) - 1
            place = source.line_place(at + 1)
            while at and lines[at - 1].rstrip().endswith("\\"):
                at -= 1
            if not (magic := _MAGIC.fullmatch(lines[at])):
                raise VramfitError(f"{place}: not valid in Python {python_version()} ({error.msg}).") from None
            _set_aside(lines, magics, at, (magic[1] or magic[3] or "") + (f"{magic[2]} ..." if magic[2] else "pass"))
        except (RecursionError, MemoryError, ValueError):
            raise VramfitError(f"{source.line_place(1)}: the code is nested too deeply, or is not text.") from None
    raise VramfitError(f"{source.line_place(1)}: there are over {_MOST_MAGICS} magics here.")


def _set_aside(lines: list[str], magics: list[str], at: int, stand_in: str) -> None:
    line = lines[at]
    magics[at], lines[at] = re.sub(r"^(\s*)[!%]", r"\1 ", line), stand_in
    while line.rstrip().endswith("\\") and (at := at + 1) < len(lines):
        line = magics[at] = lines[at]
        lines[at] = ""
