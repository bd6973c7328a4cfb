"""The pieces that every terminal report is built from."""

import os
import sys
from typing import Literal

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from vramfit.report.streams import printable

_WIDEST = 100  # long lines of prose are hard to read
_NARROWEST_PROSE = 4
VERDICT_STYLES = {"fits": "green", "tight": "yellow", "oom": "red", None: "cyan"}


def console(*, stderr: bool = False) -> Console:
    """Strings are never read as markup. Under NO_COLOR there is no bold or dim either."""
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )


def width() -> int:
    return max(40, min(console().width, _WIDEST))


def _least_width(table: Table) -> int:
    """The least width of a table from `columns`, when only its `wrap` columns are narrowed."""
    total = 0
    for column in table.columns:
        widest = max(cell_len(str(cell)) for cell in (column.header, *column.cells))
        most = column.max_width or (widest if column.no_wrap else _NARROWEST_PROSE)
        total += 2 + (column.width or min(widest, most))
    return total


def show(*parts: RenderableType, wide: bool = False) -> None:
    """Print to stdout, one part under another. A `wide` table takes the whole terminal, or in a pipe what it needs."""
    out = console()
    room = width() if not wide else out.width if out.is_terminal else 1000
    with out.capture() as captured:
        for part in parts:
            # rich would crop cells without a mark, and rank 128 would read as 12. Better that the terminal wraps lines.
            out.width = max(room, _least_width(part)) if isinstance(part, Table) else room
            out.print(text(part) if isinstance(part, str) else part)
    sys.stdout.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def plain_text(part: RenderableType) -> str:
    """What `show` prints, without colours."""
    out = console()
    lines = out.render_lines(part, out.options.update(width=width()))
    return "\n".join("".join(each.text for each in line).rstrip() for line in lines)


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def heading(title: str, aside: str = "") -> Text:
    return Text.assemble(text(title, "bold"), text(aside and f"  {aside}", "dim"))


def columns(*kinds: Literal["left", "right", "wrap"], headers: tuple[str, ...] = ()) -> Table:
    """An indented table without rules. Only a `wrap` column gives way when the terminal is narrow."""
    table = Table(box=None, show_header=bool(headers), header_style="dim", padding=(0, 0, 0, 2))
    for kind, header in zip(kinds, headers or [""] * len(kinds), strict=True):
        table.add_column(
            header, justify="right" if kind == "right" else "left", no_wrap=kind != "wrap", overflow="fold"
        )
    return table


def bar(share: float, cells: int, style: str) -> Text:
    halves = round(2 * cells * min(share, 1))
    return Text(("━" * (halves // 2) + "╸" * (halves % 2)).ljust(cells), style)


def height(part: RenderableType) -> int:
    out = console()
    return len(out.render_lines(part, out.options.update(width=width())))
