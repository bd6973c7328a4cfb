"""One estimate on one screen, with the answer first."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from vramfit.memory.moments import LiveTensors, live_at_peak
from vramfit.report import advice, wording
from vramfit.report.advice import Findings
from vramfit.report.settings import in_short
from vramfit.report.terminal import VERDICT_STYLES, columns, height, plain_text, show, text
from vramfit.result import Estimate
from vramfit.units import GIB, MIB

SCREEN_LINES = 24
_MAIN_SETTINGS = ("method", "sequence_len", "batch_size", "lora_r", "dtype", "checkpointing")
_LEAST_NAMED_SHARE = 0.03
# The most fixes, the most notes, and whether the file's settings and the whole diagnosis are shown.
_CUTS = (
    (5, 6, True),
    (4, 3, True),
    (4, 1, True),
    (3, 1, True),
    (2, 1, True),
    (2, 0, True),
    (2, 0, False),
    (1, 0, False),
)

Line = tuple[str, RenderableType]


def _answer(estimate: Estimate, findings: Findings) -> Text:
    headline, numbers = advice.verdict(estimate, findings)
    fails_to_start = wording.loading_fails(estimate) or estimate.workings.obstacle
    if (
        estimate.capacity_bytes
        and not findings.advice.fewest_gpus
        and not (fails_to_start or estimate.longest_fitting_len or estimate.workings.is_undivided)
    ):
        numbers = wording.tensors_and_cache(estimate)
        if estimate.verdict == "tight" and not estimate.workings.survives:
            numbers += f" {estimate.run.headroom:.0%} must stay free."
    return Text.assemble((headline, f"bold {VERDICT_STYLES[estimate.verdict]}"), " ", text(numbers))


def _part_of(tensor: LiveTensors, words: int | None) -> str:
    if tensor.category not in ("activations", "temporaries"):
        return "optimizer state" if tensor.category == "optimizer" else tensor.category
    if len(tensor.shape) > 1 and tensor.shape[-1] == words:
        return "logits"
    return "attention scores" if tensor.label.startswith(("attention scores", "attention prob")) else "activations"


def _highest(estimate: Estimate) -> str:
    at, name = estimate.workings, wording.LOADING if wording.loading_fails(estimate) else estimate.peak_name
    live = estimate.breakdown if name == estimate.peak_name else live_at_peak(at.timeline, at.point, name)
    spec, total, sizes = at.job.model.spec, sum(each.bytes for each in live), Counter[str]()
    for each in live:
        is_loading = name == wording.LOADING and each.category == "temporaries"
        sizes["weights in passing" if is_loading else _part_of(each, spec.vocab_size if spec else None)] += each.bytes
    parts = [(part, size) for part, size in sizes.most_common(4) if size >= _LEAST_NAMED_SHARE * total]
    unit, unit_name = (GIB, "GiB") if total >= GIB else (MIB, "MiB")
    parts.append(("other", total - sum(size for _, size in parts)))
    listed = ", ".join(f"{part} {size / unit:,.1f}" for part, size in parts if round(size / unit, 1))
    return f"{wording.moment(name)}: {listed} {unit_name}"


def fix_lines(estimate: Estimate, findings: Findings, most: int) -> Iterator[Line]:
    for number, fix in enumerate(findings.advice.fixes[:most], 1):
        effect = ("alters the result", "yellow") if fix.alters_result else ("same result", "dim")
        outcome = Text.assemble(text(f"{fix.summary}: "), (advice.fix_outcome(fix), "green"), ", ", effect)
        typed = "; ".join(advice.fix_lines(fix, estimate.run.trainer, bool(findings.settings)))
        yield f"Fix {number}", Group(outcome, *[text(typed, "cyan")] * bool(typed))
    if findings.advice.searched and not findings.advice.fixes and not estimate.workings.survives:
        yield "Fixes", advice.NO_FIX
    if findings.advice.searched and not findings.advice.smallest_gpu and not findings.advice.fixes:
        yield from advice.outlook(estimate, findings.advice)[-1:]
    if findings.advice.smallest_gpu:
        yield "Or use", f"{findings.advice.smallest_gpu}, the smallest known card that takes this run unchanged"


def _read(findings: Findings) -> str:
    cells = [advice.setting_cells(each) for each in findings.settings if each.option in _MAIN_SETTINGS]
    return f"{findings.source.partition(', read as')[0]}: " + ", ".join(
        f"{option} {value} ({place})" for option, value, _, place in cells
    )


def _screen(estimate: Estimate, findings: Findings, most_fixes: int, most_notes: int, extras: bool) -> RenderableType:
    job, notes = estimate.workings.job, [*findings.notes, *estimate.warnings]
    diagnosis = advice.diagnosis_lines(findings.diagnosis) if findings.diagnosis else []
    lines: list[Line] = [("Run", text(f"{wording.subject(estimate, job)}: {wording.configuration(estimate)}"))]
    lines += [("Highest", _highest(estimate))]
    lines += [("Also", words) for words in [wording.elsewhere(estimate)] if words and estimate.node_host_bytes > GIB]
    if estimate.dataset:
        # Rows that end just at the limit may have been cut already, as a live trainer's are.
        is_known = estimate.dataset.longest_len != job.run.sequence_len
        cut = f"; {wording.cut_off(estimate.dataset)} cut off" * is_known
        lines.append(("Data", wording.data(estimate.dataset) + cut))
    lines += [("Time", words) for words in [wording.time_and_cost(estimate)] if words and estimate.workings.survives]
    uncertain = [reason for reason in estimate.uncertain if reason != estimate.workings.obstacle]
    doubts = uncertain[: max(1, most_notes)]
    lines += [("Doubt", text(reason, "yellow")) for reason in doubts]
    lines += [("Windows", text(wording.SPILLING))] if wording.spills(estimate) else []
    lines += [("At worst", text(words)) for words in estimate.assumed_worst[:most_notes]]
    lines += fix_lines(estimate, findings, most_fixes)
    # The first note on a pasted error says which size was inferred from it, and the rest makes no sense without that.
    shown_notes = notes[: max(most_notes, bool(diagnosis and findings.notes))]
    lines += [("Note", text(words)) for words in shown_notes]
    lines += [("Read", text(_read(findings), "dim"))] if findings.settings and extras else []
    lines.append(("Assumed", text(in_short(estimate), "dim")))
    hidden = {
        "doubt": len(uncertain) - len(doubts) + len(estimate.assumed_worst[most_notes:]),
        "fix": len(findings.advice.fixes[most_fixes:]),
        "note": len(notes) - len(shown_notes),
    }
    more = "".join(f"{n} more {what}{('es' if what == 'fix' else 's') * (n > 1)}, " for what, n in hidden.items() if n)
    lines.append(("", text(f"--verbose adds {more}every setting and the tensors.", "dim")))

    def table(rows: list[Line]) -> RenderableType:
        grid = columns("left", "wrap")
        grid.columns[0].width = len("Resident")
        for title, words in rows:
            grid.add_row(Text(title, "bold"), words)
        return grid

    first = [table([(title, text(words)) for title, words in diagnosis[: None if extras else 1]])] if diagnosis else []
    return Group(
        *[text("The pasted error", "bold")] * bool(diagnosis), *first, _answer(estimate, findings), table(lines)
    )


def _fitted(estimate: Estimate, findings: Findings) -> RenderableType:
    """Drops the least needed sections until the report fits on the screen. --verbose shows them all."""
    for limits in _CUTS:
        if height(screen := _screen(estimate, findings, *limits)) <= SCREEN_LINES:
            break
    return screen


def print_brief(estimate: Estimate, findings: Findings) -> None:
    show(_fitted(estimate, findings))


def brief_text(estimate: Estimate) -> str:
    findings = estimate.workings.findings
    return plain_text(_fitted(estimate, findings() if findings else Findings()))
