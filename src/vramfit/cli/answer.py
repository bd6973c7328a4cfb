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
    values.choice(*EMIT_TARGETS),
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
    note(f"{wording.configuration(estimate)}. {' '.join(wording.verdict(estimate))}", *estimate.uncertain)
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


def _as_document(call: Call, result: Result) -> Any:
    from vramfit.report.data import as_json

    return as_json(result.estimate) | set_column(call) | as_json(result.findings.advice) | as_json(result.more)


def _note_findings(call: Call, findings: "Findings") -> None:
    from vramfit.report.streams import note

    if call.format == "csv":
        _note_diagnosis(findings)
    note(*findings.notes)


def print_data(call: Call, result: Result) -> None:
    from vramfit.report.data import estimate_row, print_csv, print_json

    if call.format == "json":
        print_json(_as_document(call, result))
    else:
        print_csv([estimate_row(result.estimate) | set_column(call)])
    _note_findings(call, result.findings)


def print_runs(
    call: Call, worst: Result | None, results: Sequence[Result], errors: Mapping[str, str] | None = None
) -> None:
    """CSV has a row for each run and each error. JSON has the worst run, with them under `runs` and `errors`.

    `errors` is by file, and None where one file was checked.
    """
    from vramfit.report.data import ESTIMATE_COLUMNS, estimate_row, print_csv, print_json

    failures = [{"file": name, "error": error} for name, error in (errors or {}).items()]
    if call.format == "json":
        document = _as_document(call, worst) if worst else {}
        if results[1:] or errors is not None:
            document["runs"] = [_as_document(call, each) for each in results]
        print_json(document if errors is None else document | {"errors": failures})
    else:
        rows = [estimate_row(each.estimate) | set_column(call) | {"file": each.more["file"]} for each in results]
        print_csv([*rows, *failures], (*ESTIMATE_COLUMNS, *set_column(call), "file", "error"))
    if worst:
        _note_findings(call, worst.findings)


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
