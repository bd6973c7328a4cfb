"""The answers to a batch file."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vramfit.report.data import ESTIMATE_COLUMNS, as_json, estimate_row, print_csv
from vramfit.report.settings import libraries
from vramfit.report.wording import only_if_shorter
from vramfit.result import Estimate
from vramfit.units import format_bytes

Records = Iterable[tuple[int, dict[str, Any]]]  # each with its row number


def _summary(estimate: Estimate) -> dict[str, Any]:
    run, shorter = estimate.run, only_if_shorter(estimate)[:1] if estimate.longest_fitting_len else ()
    return {
        "model": estimate.model,
        "run": f"{run.method}{f' r{run.lora_r}' if run.lora_r else ''}",
        "sequence_len": f"{run.batch_size} × {run.sequence_len}",
        "peak_bytes": format_bytes(estimate.peak_bytes),
        "utilization": "" if estimate.utilization is None else f"{estimate.utilization:.0%}",
        "verdict": estimate.verdict,
        "warnings": (
            *(f"Not certain. {reason}" for reason in estimate.uncertain),
            *shorter,
            *estimate.assumed_worst,
            *estimate.warnings,
        ),
        "versions": libraries(run),
    }


# What each format needs of an estimate.
WRITERS: dict[str, Callable[[Estimate], dict[str, Any]]] = {"json": as_json, "csv": estimate_row, "table": _summary}


def print_records(records: Records, output: str, passed: Sequence[str]) -> None:
    if output == "json":
        for _, record in records:
            print(json.dumps(record), flush=True)
    elif output == "csv":
        print_csv((record for _, record in records), [*passed, *ESTIMATE_COLUMNS, "error"])
    else:
        _print_table(records, next((column for column in passed if column.lower() == "id"), None))


def _print_table(records: Records, id_column: str | None) -> None:
    from vramfit.report.explain import footing
    from vramfit.report.terminal import VERDICT_STYLES, columns, show, text

    table = columns(
        *("left", "wrap", "left", "right", "right", "right", "left"),
        headers=("Id" if id_column else "Row", "Model", "Method", "Tokens", "Peak", "Use", "Verdict"),
    )
    table.columns[0].max_width = 24
    warned: dict[str, list[int]] = {}
    released: dict[str, list[int]] = {}
    for number, record in records:
        label = str(record.get(id_column, "") if id_column else number)
        model = text(str(record["model"] or "")[:100])
        if "error" in record:
            table.add_row(text(label), model, "", "", "", "", text("error", "bold red"))
            continue
        figures = (record[key] for key in ("run", "sequence_len", "peak_bytes", "utilization"))
        table.add_row(text(label), model, *figures, text(record["verdict"] or "–", VERDICT_STYLES[record["verdict"]]))
        released.setdefault(record["versions"], []).append(number)
        for warning in record["warnings"]:
            warned.setdefault(warning, []).append(number)
    notes = [f"{_rows(numbers)}: {warning}" for warning, numbers in warned.items()]
    holds = "Each row's cells, then the flags, then vramfit's defaults. --format csv gives every setting."
    versions = [
        ("Versions", f"{_rows(numbers)}: {words}" if len(released) > 1 else words)
        for words, numbers in released.items()
    ]
    show(table, wide=True)
    show("", footing([("Holds for", holds), *versions], notes))


def _rows(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 3:,} more" if len(numbers) > 3 else ""
    return f"Row{'s' if numbers[1:] else ''} {', '.join(map(str, numbers[:3]))}{more}"
