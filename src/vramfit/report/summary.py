"""One line for each of several files."""

from collections.abc import Sequence

from vramfit.report import wording
from vramfit.report.terminal import VERDICT_STYLES, columns, heading, show, text
from vramfit.result import Estimate
from vramfit.units import format_bytes


def print_summary(files: Sequence[tuple[str, Estimate | None]]) -> None:
    """Each has its worst run, or None if it could not be read."""
    table = columns("wrap", "left", "right")
    for name, estimate in files:
        if estimate is None:
            table.add_row(text(name), text("Not read.", "red"), "")
            continue
        headline = text(wording.verdict(estimate)[0], VERDICT_STYLES[estimate.verdict])
        sizes = f"{format_bytes(estimate.peak_bytes)} of {format_bytes(estimate.capacity_bytes or 0)}"
        table.add_row(text(name), headline, sizes)
    fitting = sum(1 for _, estimate in files if estimate and estimate.verdict == "fits")
    show(heading(f"{fitting} of {len(files)} files fit"), table)
