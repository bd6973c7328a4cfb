"""An estimate, as the right-hand side of the app shows it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from vramfit.report import wording
from vramfit.report.advice import fix_outcome
from vramfit.report.settings import assumptions
from vramfit.report.terminal import VERDICT_STYLES, bar, heading, text
from vramfit.result import Estimate
from vramfit.search.fixes.advice import Fix
from vramfit.units import GIB, MIB, format_bytes

_PEAKS = {
    name: f"backward: {words.replace('layer, ', '')}" if phase == "backward" else words
    for name, (phase, words) in wording.PEAKS.items()
}
_LABEL_CELLS = max(map(len, _PEAKS.values()))


def verdict(estimate: Estimate, stale: str = "") -> Text:
    """`stale` says why the estimate is not for what the form now holds."""
    headline, numbers = wording.verdict(estimate)
    if estimate.verdict is None:
        numbers = f"The peak is {format_bytes(estimate.peak_bytes)}. No GPU is visible, so choose a card."
    badge = Text(f" {headline.rstrip('.')} ", f"bold black on {VERDICT_STYLES[estimate.verdict]}")
    aside = text(stale, "bold yellow") if stale else text(f"{wording.count(estimate.parameters)} parameters", "dim")
    return Text.assemble(badge, " ", aside, "\n", text(numbers))


def _bars(rows: list[tuple[str, int, str]], unit: int, width: int) -> Iterator[Text]:
    """Each row is a label, its bytes and a colour. A rich table would take longer to lay out than the estimate."""
    longest = max(size for _, size, _ in rows)
    figures = [f"{size / unit:,.2f}" if longest < 1000 * unit else f"{size / unit:,.0f}" for _, size, _ in rows]
    digits = max(map(len, figures))
    cells = max(4, width - _LABEL_CELLS - digits - 2)
    for (label, size, colour), figure in zip(rows, figures, strict=True):
        words = Text(f"{label:<{_LABEL_CELLS}} {figure:>{digits}} ", "bold" if colour else "")
        yield Text.assemble(words, bar(size / longest, cells, colour or "dim"))


def _fix(fix: Fix) -> Text:
    effect = Text(", alters the result" * fix.alters_result, "yellow")
    return Text.assemble(text(f"{fix.summary}: "), (fix_outcome(fix), "green"), effect)


def details(estimate: Estimate, width: int, fixes: Sequence[Fix] = ()) -> Text:
    unit, unit_name = (GIB, "GiB") if max(estimate.peak_bytes, estimate.capacity_bytes or 0) >= GIB else (MIB, "MiB")
    colour = VERDICT_STYLES[estimate.verdict]
    peaks = [
        (_PEAKS[name], size, colour if name == estimate.peak_name else "") for name, size in estimate.peaks.items()
    ]
    if estimate.capacity_bytes:
        peaks.append(("free on the card", estimate.capacity_bytes, "blue"))
    parts = [heading("Fixes"), *map(_fix, fixes), Text()] if fixes else []
    parts += [heading("Peaks", unit_name), *_bars(peaks, unit, width)]
    if elsewhere := wording.elsewhere(estimate):
        parts.append(text(f"Also needs {elsewhere}."))
    parts += [text(warning, "yellow") for warning in (*estimate.uncertain, *estimate.warnings)]

    kinds: Counter[str] = Counter()
    for each in estimate.breakdown:
        kinds[each.category] += each.bytes
    parts += [Text(), heading("At the highest peak", unit_name)]
    parts += _bars([(kind, size, "") for kind, size in kinds.most_common()], unit, width)
    parts += [Text(), *(text(f"{title}: {words}", "dim") for title, words in assumptions(estimate))]
    return Text("\n").join(parts)
