"""Memory over one step, drawn in a terminal."""

from itertools import groupby

from rich.text import Text

from vramfit.memory.moments import Moment
from vramfit.report.wording import PEAKS
from vramfit.units import format_bytes

ROWS = 8
GUTTER = 15  # for the indent, a size and the axis
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_FAR = 4  # a capacity this many times the peak would flatten the chart


def _scale(peak_bytes: int, capacity_bytes: int | None) -> tuple[float, int | None]:
    """The bytes in one row, and the row through whose middle the capacity line runs, counted from the bottom."""
    if capacity_bytes is None:
        return peak_bytes / ROWS, None
    if capacity_bytes > _FAR * peak_bytes:
        return peak_bytes / (ROWS - 1), ROWS - 1
    for row in reversed(range(ROWS)):
        row_bytes = capacity_bytes / (row + 0.5)
        if ROWS * row_bytes >= peak_bytes:
            return row_bytes, row
    return peak_bytes / ROWS, 0


def _axis(moments: list[Moment]) -> list[Text]:
    rule = names = ""
    for phase, group in groupby(moments, key=lambda moment: PEAKS[moment.window][0]):
        start = len(rule)
        rule += ("┬" if start else "─") + "─" * (len(list(group)) - 1)
        if len(names) <= start:
            names = names.ljust(start) + phase + " "
    return [Text(f"{'0':>{GUTTER - 2}} └{rule}", "dim"), Text(" " * GUTTER + names, "dim")]


def chart(moments: list[Moment], capacity_bytes: int | None) -> list[Text]:
    """One column for each moment."""
    peak_bytes = max(moment.bytes for moment in moments)
    row_bytes, capacity_row = _scale(peak_bytes, capacity_bytes)
    peak_row = max(0, round(8 * peak_bytes / row_bytes) - 1) // 8
    lines = []
    for row in reversed(range(ROWS)):
        marked = capacity_bytes if row == capacity_row else peak_bytes if row == peak_row else None
        line = Text.assemble(
            (f"{format_bytes(marked) if marked else '':>{GUTTER - 2}} {'┤' if marked else '│'}", "dim")
        )
        for moment in moments:
            eighths = min(8, max(0, round(8 * (moment.bytes / row_bytes - row))))
            if (
                row == capacity_row
                and capacity_bytes
                and (not eighths or (moment.bytes > capacity_bytes > 0 and eighths == 8))
            ):
                line.append("╌", "red")
            else:
                over = capacity_bytes is not None and moment.bytes > capacity_bytes and row >= (capacity_row or 0)
                line.append(_EIGHTHS[eighths], "red" if over else "cyan")
        lines.append(line)
    return lines + _axis(moments)


def legend(moments: list[Moment], capacity_bytes: int | None) -> str:
    if capacity_bytes is None:
        return ""
    share = capacity_bytes / max(moment.bytes for moment in moments)
    return "╌╌ capacity" + ("" if 0.5 / ROWS <= share <= _FAR else ", not to scale")
