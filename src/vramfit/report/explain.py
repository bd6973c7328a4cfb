"""One estimate in full, for --verbose."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from vramfit.memory.moments import course, live_at_peak
from vramfit.report import advice, chart, wording
from vramfit.report.advice import Findings
from vramfit.report.settings import assumptions
from vramfit.report.terminal import VERDICT_STYLES, bar, columns, heading, show, text, width
from vramfit.result import Estimate
from vramfit.units import format_bytes

_TENSORS_SHOWN = 8


def title(estimate: Estimate) -> list[RenderableType]:
    return [
        heading(wording.subject(estimate, estimate.workings.job)),
        wording.configuration(estimate),
        text(wording.parameters(estimate), "dim"),
    ]


def peaks(estimate: Estimate) -> list[RenderableType]:
    table = columns("left", "right", "left", "wrap")
    cells = max(4, min(24, width() - 66))
    for name, size in estimate.peaks.items():
        highest = name == estimate.peak_name
        style = "bold" if highest else ""
        table.add_row(
            Text(name, style),
            Text(format_bytes(size), style),
            bar(size / estimate.peak_bytes, cells, VERDICT_STYLES[estimate.verdict] if highest else "dim"),
            Text(wording.PEAKS[name][1] if width() >= 70 else "", style or "dim"),
        )
    return [heading("Peaks"), table]


def live_tensors(estimate: Estimate, peak_name: str | None = None) -> list[RenderableType]:
    """At the highest peak, unless another is named."""
    at, peak_name = estimate.workings, peak_name or estimate.peak_name
    tensors = estimate.breakdown
    if peak_name != estimate.peak_name:
        tensors = live_at_peak(at.timeline, at.point, peak_name, at.unsplit_bytes)
    table = columns("right", "right", "wrap")

    def add(size: int, words: Text) -> None:
        table.add_row(format_bytes(size), Text(f"{size / estimate.peaks[peak_name]:.0%}", "dim"), words)

    for each in tensors[:_TENSORS_SHOWN]:
        add(each.bytes, Text.assemble(text(wording.tensor(each)), (wording.copies(each), "dim")))
    if rest := tensors[_TENSORS_SHOWN:]:
        add(sum(each.bytes for each in rest), Text(f"{sum(each.count for each in rest):,} other tensors", "dim"))
    return [heading(f"Live at {peak_name}"), table]


def step_chart(estimate: Estimate) -> list[RenderableType]:
    workings = estimate.workings
    moments = course(workings.timeline, workings.point, width() - chart.GUTTER - 4, workings.unsplit_bytes)
    lines = chart.chart(moments, estimate.capacity_bytes)
    for line in lines:
        line.truncate(width())
    return [heading("Memory over one step", chart.legend(moments, estimate.capacity_bytes)), *lines]


def footing(
    lines: Iterable[tuple[str, str]], notes: Iterable[str] = (), answers: Iterable[tuple[str, str]] = ()
) -> RenderableType:
    """The end of a report: the `answers`, then the `lines` in a dim style, each after its title, then the notes."""
    table = columns("left", "wrap")
    for name, words in answers:
        table.add_row(Text(name, "bold"), text(words))
    for name, words in lines:
        table.add_row(Text(name, "dim"), text(words, "dim"))
    for words in notes:
        table.add_row(Text("Note", "yellow"), text(words))
    return table


def verdict(estimate: Estimate, findings: Findings) -> list[RenderableType]:
    """The verdict, with the settings that it holds for and the estimate's warnings."""
    headline, numbers = advice.verdict(estimate, findings)
    elsewhere = [("Also needs", words + ".") for words in [wording.elsewhere(estimate)] if words]
    # A file's own settings have a table.
    assumed = assumptions(estimate)[bool(findings.settings) :]
    doubts = [("Doubt", reason) for reason in estimate.uncertain]
    doubts += [("At worst", words) for words in estimate.assumed_worst]
    if estimate.longest_fitting_len and not findings.lacks_gpu_count:
        doubts.insert(0, ("If full", " ".join(wording.verdict(estimate))))
    limits = [] if findings.advice.searched else advice.outlook(estimate, findings.advice)
    return [
        Text.assemble((headline, f"bold {VERDICT_STYLES[estimate.verdict]}"), " ", text(numbers)),
        footing([*assumed, *elsewhere], [*estimate.warnings, *findings.notes], [*doubts, *limits]),
    ]


def _fixes(estimate: Estimate, findings: Findings) -> list[RenderableType]:
    table = columns("right", "wrap")
    for number, fix in enumerate(findings.advice.fixes, 1):
        mark = Text(" Alters the result." if fix.alters_result else "", "yellow")
        outcome = Text.assemble((f"Peak {advice.fix_outcome(fix)}.", "green"), mark)
        lines = advice.fix_lines(fix, estimate.run.trainer, bool(findings.settings))
        typed = Padding(text("\n".join(lines), "cyan"), (0, 0, 0, 2), expand=False)
        table.add_row(str(number), Group(text(fix.summary, "bold"), outcome, typed))
    parts: list[RenderableType] = [table if findings.advice.fixes else f"  {advice.NO_FIX}"]
    if rest := advice.outlook(estimate, findings.advice):
        parts += ["", footing(rest)]
    return [heading("Fixes"), *parts]


def conclusion(estimate: Estimate, findings: Findings) -> list[list[RenderableType]]:
    sections = [verdict(estimate, findings)]
    if findings.diagnosis:
        sections.insert(0, [heading("The pasted error"), footing((), (), advice.diagnosis_lines(findings.diagnosis))])
    return [*sections, _fixes(estimate, findings)] if findings.advice.searched else sections


def _settings(findings: Findings) -> list[RenderableType]:
    """Defaults stand out, since they are what nobody chose."""
    table = columns("left", "wrap", "wrap", "wrap", headers=("Option", "Value", "Key", "From"))
    for each in findings.settings:
        option, value, key, place = advice.setting_cells(each)
        style = "yellow" if each.source == "default" else "dim"
        table.add_row(Text(option), text(value), text(key, "dim"), text(place, style))
    return [heading("Settings", findings.source), table]


def print_in_full(estimate: Estimate, findings: Findings) -> None:
    sections = [
        *conclusion(estimate, findings),
        title(estimate),
        *([_settings(findings)] if findings.settings else []),
        peaks(estimate),
        live_tensors(estimate, wording.LOADING if wording.loading_fails(estimate) else None),
        step_chart(estimate),
    ]
    show(*[part for section in sections for part in ("", *section)][1:])
