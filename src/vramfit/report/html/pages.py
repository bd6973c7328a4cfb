"""The sections of the pages."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup

from vramfit.files import write_page
from vramfit.report import advice, recommended, wording
from vramfit.report import plan as plan_report
from vramfit.report.advice import Findings
from vramfit.report.data import csv_cell
from vramfit.report.html.markup import Child, clipped, document, table, tag
from vramfit.report.html.step_chart import step_chart, swatch
from vramfit.report.settings import assumptions
from vramfit.result import Estimate, Plan
from vramfit.units import format_bytes

if TYPE_CHECKING:
    from vramfit.readers.training_file import Setting
    from vramfit.search.sweep import Cell

# These keep a page under 1 MB.
_MOST_ROWS = 200
_MOST_SENTENCES = 30
_MOST_LENGTHS, _MOST_BATCHES = 64, 32
_LONGEST_CELL = 200
_TENSORS_SHOWN = 15


def _section(title: str, *content: Child, aside: str = "") -> Markup:
    return tag("section", tag("h2", title, tag("small", aside)), *content)


def _header(title: str, subtitle: str, verdict: str | None, headline: str, numbers: str) -> Markup:
    banner = tag("p", tag("strong", headline), " ", numbers, class_=f"verdict {verdict or 'unknown'}")
    return tag("header", tag("h1", title), tag("p", subtitle, class_="quiet"), banner)


def _sentences(title: str, sentences: Sequence[str]) -> Child:
    items = [tag("li", each) for each in sentences[:_MOST_SENTENCES]]
    if left_out := len(sentences) - len(items):
        items.append(tag("li", f"And {left_out:,} more."))
    return _section(title, tag("ul", items, id=title.lower())) if items else ""


def _meter(share: float, strong: bool = False) -> Markup:
    return tag("span", tag("i", style=f"width:{min(share, 1):.1%}"), class_="meter strong" if strong else "meter")


def _peaks(estimate: Estimate) -> Markup:
    rows = (
        (
            tag("span", str(number), class_="badge highest" if name == estimate.peak_name else "badge"),
            tag("code", name),
            format_bytes(size),
            _meter(size / estimate.peak_bytes, name == estimate.peak_name),
            tag("span", wording.PEAKS[name][1], class_="quiet"),
        )
        for number, (name, size) in enumerate(estimate.peaks.items(), 1)
    )
    return _section("Peaks", table(("", "Name", "Size", "", "Window"), rows, numeric=(2,), id="peaks"))


def _live(estimate: Estimate) -> Markup:
    def row(size: int, words: Child) -> tuple[Child, ...]:
        return format_bytes(size), wording.percent(size / estimate.peak_bytes), words

    rows = [
        row(
            each.bytes, (swatch(each.category), wording.tensor(each), tag("span", wording.copies(each), class_="quiet"))
        )
        for each in estimate.breakdown[:_TENSORS_SHOWN]
    ]
    if rest := estimate.breakdown[_TENSORS_SHOWN:]:
        others = tag("span", f"{sum(each.count for each in rest):,} other tensors", class_="quiet")
        rows.append(row(sum(each.bytes for each in rest), others))
    return _section(
        f"Live at {estimate.peak_name}", table(("Size", "Share", "Tensor"), rows, numeric=(0, 1), id="live")
    )


def _pairs(pairs: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", ((tag("dt", name), tag("dd", words)) for name, words in pairs if words))


def _assumptions(estimate: Estimate) -> Markup:
    options = _pairs((name, csv_cell(value)) for name, value in vars(estimate.run).items())
    return _section(
        "Assumptions",
        _pairs([*assumptions(estimate), ("Also needs", wording.elsewhere(estimate))]),
        tag("details", tag("summary", "Every option, resolved"), options),
    )


def _details(estimate: Estimate, aside: str) -> list[Markup]:
    return [_section("Memory over one step", step_chart(estimate), aside=aside), _peaks(estimate), _live(estimate)]


_FOOTER = tag("footer", "Predicted by vramfit from the model's shapes. Nothing here was measured on a GPU.")


def _fixes(estimate: Estimate, findings: Findings) -> Child:
    items = [
        tag(
            "li",
            tag("strong", fix.summary),
            tag("span", advice.fix_outcome(fix), class_="outcome"),
            tag("span", "alters the result", class_="alters") if fix.alters_result else "",
            (tag("code", line) for line in advice.fix_lines(fix, estimate.run.trainer, bool(findings.settings))),
        )
        for fix in findings.advice.fixes
    ]
    rest = advice.outlook(estimate, findings.advice)
    if not findings.advice.searched:
        return _section("Room to grow", _pairs(rest)) if rest else ""
    listed = tag("ol", items, id="fixes") if items else tag("p", advice.NO_FIX)
    return _section("Fixes", listed, _pairs(rest), aside="each with its new peak" if items else "")


def _settings(findings: Findings) -> Child:
    def row(setting: "Setting") -> tuple[Child, ...]:
        option, value, key, place = (clipped(cell, _LONGEST_CELL) for cell in advice.setting_cells(setting))
        return option, value, tag("code", key), tag("span", place, class_=f"from-{setting.source}")

    listed = table(("Option", "Value", "Key", "From"), map(row, findings.settings), numeric=(), id="settings")
    return _section("Settings", listed, aside=findings.source) if findings.settings else ""


def write_estimate_page(path: Path, estimate: Estimate, findings: Findings) -> None:
    title = wording.subject(estimate, estimate.workings.job)
    subtitle = f"{wording.configuration(estimate)} · {wording.parameters(estimate)}"
    body = (
        _header(title, subtitle, estimate.verdict, *advice.verdict(estimate, findings)),
        _section("The pasted error", _pairs(advice.diagnosis_lines(findings.diagnosis))) if findings.diagnosis else "",
        _sentences("Doubts", [*estimate.uncertain, *estimate.assumed_worst]),
        _fixes(estimate, findings),
        _sentences("Notes", list(dict.fromkeys((*estimate.warnings, *findings.notes)))),
        _settings(findings),
        _details(estimate, "point at the chart to see its tensors"),
        _assumptions(estimate),
    )
    write_page(path, document(title, body, _FOOTER))


def _thinned(values: Iterable[int], most: int) -> list[int]:
    ordered = sorted(set(values))
    if len(ordered) <= most:
        return ordered
    return [ordered[at * (len(ordered) - 1) // (most - 1)] for at in range(most)]


def _heat_map(plan: Plan, cells: Sequence["Cell"]) -> Markup:
    by_point = {(cell.sequence_len, cell.batch_size): cell for cell in cells}
    lengths = _thinned((length for length, _ in by_point), _MOST_LENGTHS)
    batches = _thinned((batch for _, batch in by_point), _MOST_BATCHES)

    fitting = "may fit" if plan_report.doubts(plan) else "fits"

    def square(length: int, batch: int) -> Markup:
        if (cell := by_point.get((length, batch))) is None:
            return tag("td")
        share = cell.peak_bytes / plan.capacity_bytes
        state = fitting if cell.fits else "does not fit"
        return tag(
            "td",
            f"{share:.0%}" if share < 9.995 else f"{share:,.0f}×",
            class_="yes" if cell.fits else "no",
            style=f"--share:{min(share if cell.fits else 1 / max(share, 1), 1):.2f}",
            title=f"batch {batch:,} × {length:,} tokens: {format_bytes(cell.peak_bytes)}, {state}",
        )

    head = tag("tr", tag("th", "Batch \\ Length"), (tag("th", f"{length:,}") for length in lengths))
    rows = (
        tag("tr", tag("th", f"{batch:,}"), (square(length, batch) for length in lengths)) for batch in batches[::-1]
    )
    key = (
        f"Each square is the peak as a share of the capacity. Bold green {fitting}. "
        "Red does not: under 100%, that is for want of headroom or through fragmentation."
    )
    if len(lengths) * len(batches) < len(by_point):
        key += " The grid is thinned to fit the page."
    grid = tag("div", tag("table", tag("thead", head), tag("tbody", rows), id="heat"), class_="scroll")
    return _section(
        "Length against batch", grid, tag("p", key, class_="quiet"), aside=wording.adapters(plan.frontier_run)
    )


def _ranked(configs: Sequence[Estimate], title: str) -> Child:
    rows = (
        (
            str(each.run.lora_r or "–"),
            wording.targets(each.run) or "all weights",
            f"{each.run.sequence_len:,}",
            f"{each.run.batch_size:,}",
            format_bytes(each.peak_bytes),
            wording.percent(each.utilization or 0),
            _meter(each.utilization or 0, True),
            tag("code", each.peak_name),
        )
        for each in configs[:_MOST_ROWS]
    )
    headers = ("Rank", "Targets", "Length", "Batch", "Peak", "Utilization", "", "Binding peak")
    aside = f"the first {_MOST_ROWS} of {len(configs):,}" if configs[_MOST_ROWS:] else ""
    return _section(title, table(headers, rows, numeric=(0, 2, 3, 4, 5), id="configs"), aside=aside) if configs else ""


def _recommended(plan: Plan) -> Child:
    def section(title: str, rows: Sequence[Mapping[str, str]], name: str) -> Child:
        cells = (list(row.values()) for row in rows)
        return _section(title, table(list(rows[0]), cells, numeric=range(1, len(rows[0])), id=name)) if rows else ""

    marks = {True: "Recommended", False: ""}
    rows = [{"": marks[each is plan.configs[0]]} | cells for each, cells in recommended.rows(plan)]
    return (
        section(plan_report.title(plan), rows[:_MOST_ROWS], "configs"),
        section("By method and trainer", recommended.longest_rows(plan), "longest"),
    )


def write_plan_page(path: Path, plan: Plan, cells: Sequence["Cell"], findings: Findings) -> None:
    """`cells` come from `search.sweep.heat_map`. The chart and any fixes are of the first row or nearest miss."""
    first = plan.configs[0] if plan.configs else plan.nearest_miss
    assert first is not None
    title = wording.subject(plan, first.workings.job)
    subtitle = f"{wording.method(first.run)} · {wording.count(first.parameters)} parameters"
    if plan.configs:
        headline, numbers = wording.verdict(first)
        which = "recommended" if plan.sort == "recommended" else "first"
        banner = headline, f"The {which} row is {wording.configuration(first)}. {numbers}"
    else:
        banner = recommended.why_empty(plan, first)
    body = (
        _header(title, subtitle, first.verdict, *banner),
        _sentences("Doubts", plan_report.doubts(plan)),
        _fixes(first, findings),
        _sentences("Notes", [*plan.warnings, *findings.notes]),
        _recommended(plan) if plan.sort == "recommended" else _ranked(plan.configs, plan_report.title(plan)),
        _heat_map(plan, cells),
        _details(first, wording.configuration(first)),
        _assumptions(first),
    )
    write_page(path, document(title, body, _FOOTER))
