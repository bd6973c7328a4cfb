"""What `explain`, `check` and `plan` share: printing one estimate with its findings, and emitting a run."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vramfit import values
from vramfit.cli.command import FORMAT, HTML, OUTPUT, VERBOSE, Call
from vramfit.errors import VramfitError, either
from vramfit.options.declared import EMIT_TARGETS, Option

if TYPE_CHECKING:
    from vramfit.oom.diagnosis import Diagnosis
    from vramfit.report.advice import Findings
    from vramfit.result import Estimate
    from vramfit.search.fixes.advice import Advice, Vary
EMIT = Option(
    "emit",
    values.choice(*EMIT_TARGETS, aliases={"llama_factory": "llamafactory"}),
    "NAME",
    f"Estimate for {either(EMIT_TARGETS)}, and print its file.",
    "",
    OUTPUT,
)


class Result(NamedTuple):
    estimate: "Estimate"
    findings: "Findings"
    more: Mapping[str, Any]  # further keys of the JSON


def options_to_emit(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    if (target := call.value(EMIT)) is None:
        return given
    from vramfit.readers.emit.files import under

    if call.value(FORMAT):
        raise VramfitError("--emit prints a file in place of the report, so --format does not apply. Drop one.")
    return under(target, given)


def print_emitted(call: Call, estimate: "Estimate", given: Mapping[str, Any], findings: "Findings") -> None:
    """The file goes to stdout, and what it is to stderr."""
    from vramfit.readers.emit.files import emitted
    from vramfit.report import wording
    from vramfit.report.settings import libraries
    from vramfit.report.streams import note

    text = emitted(call.value(EMIT), estimate.workings.job, given, call.argument, call.overrides)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    note(f"{wording.configuration(estimate.run)}. {' '.join(wording.verdict(estimate))}", *estimate.uncertain)
    note(f"Versions: {libraries(estimate.run)}", *estimate.warnings, *findings.notes)
    _note_diagnosis(findings)


def write_page(call: Call, estimate: "Estimate", findings: "Findings") -> None:
    if page := call.value(HTML):
        from vramfit.report.html import write_estimate_page

        write_estimate_page(page, estimate, findings)


def _note_diagnosis(findings: "Findings") -> None:
    from vramfit.report.advice import diagnosis_lines
    from vramfit.report.streams import note

    if findings.diagnosis:
        note(*(f"{name}: {words}" for name, words in diagnosis_lines(findings.diagnosis)))


def set_column(call: Call) -> dict[str, str]:
    """Without it, `batch` would read a row back as the model before --set changed it."""
    return {"set": " ".join("".join(each.split()) for each in call.overrides)} if call.overrides else {}


def print_data(call: Call, worst: Result, results: Sequence[Result] = ()) -> None:
    """Where a script has several runs, CSV has a row for each, and JSON has them under `runs` of the worst."""
    from vramfit.report.data import as_json, estimate_row, print_csv, print_json
    from vramfit.report.streams import note

    changed = set_column(call)

    def whole(each: Result) -> Any:
        return as_json(each.estimate) | changed | as_json(each.findings.advice) | as_json(each.more)

    if call.format == "json":
        print_json(whole(worst) | ({"runs": list(map(whole, results))} if results[1:] else {}))
    else:
        print_csv([estimate_row(each.estimate) | changed for each in results or [worst]])
        _note_diagnosis(worst.findings)
    note(*worst.findings.notes)


def print_run_heading(number: int, count: int, place: str) -> None:
    from vramfit.report.terminal import heading, show

    show(*[""] * (number > 1), heading(f"Run {number} of {count}", place))


def print_report(call: Call, estimate: "Estimate", findings: "Findings") -> None:
    if call.value(VERBOSE):
        from vramfit.report.explain import print_in_full

        print_in_full(estimate, findings)
    else:
        from vramfit.report.brief import print_brief

        print_brief(estimate, findings)


def advice_for(
    call: Call, estimate: "Estimate", vary: "Vary", diagnosis: "Diagnosis | None", *, lacks_gpu_count: bool = False
) -> "Advice":
    from vramfit.search.fixes.advice import Advice

    # How far a run that fits can grow takes longer to find than its verdict, so the one screen goes without.
    if estimate.verdict == "fits" and not (call.format == "json" or call.value(VERBOSE) or call.value(HTML)):
        return Advice()
    from vramfit.search.fixes.finder import advise

    may_fragment = not diagnosis or diagnosis.message.idle_bytes is None or "fragmentation" in diagnosis.causes
    return advise(estimate, vary, may_fragment=may_fragment, lacks_gpu_count=lacks_gpu_count)
