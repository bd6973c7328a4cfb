"""A comparison of cards in a terminal."""

from rich.text import Text

from vramfit.report import wording
from vramfit.report.explain import footing
from vramfit.report.settings import libraries
from vramfit.report.terminal import VERDICT_STYLES, columns, heading, show, text
from vramfit.result import Comparison, Estimate
from vramfit.trainers import trainer_named

_SECONDS_PER_HOUR = 3600


def _cells(estimate: Estimate) -> dict[str, str]:
    run, rate = estimate.run, estimate.tokens_per_second
    if estimate.verdict != "fits" and not estimate.uncertain:
        return {"Card": run.gpu or "", "GPUs": "–"}
    seconds = estimate.run_seconds or estimate.step_seconds
    per_million = run.price and rate and run.price * run.gpus / _SECONDS_PER_HOUR / rate * 1e6
    cells = {
        "Card": run.gpu,
        "GPUs": f"{run.gpus}{'?' * (estimate.verdict != 'fits')}",
        "Strategy": run.strategy,
        "Peak": wording.gibibytes(estimate.peak_bytes),
        "Tokens/s": rate and wording.roughly(rate),
        "Whole run" if estimate.run_seconds else "One update": seconds and wording.duration(seconds),
        "Cost" if estimate.cost else "Per 1M tokens": per_million and wording.money(estimate.cost or per_million),
    }
    return {header: str(cell) for header, cell in cells.items() if cell}


def print_comparison(comparison: Comparison) -> None:
    first, rows = comparison.cards[0], [_cells(each) for each in comparison.cards]
    headers = tuple(dict.fromkeys(header for row in rows for header in row))
    table = columns("left", *["right"] * (len(headers) - 1), headers=headers)  # type: ignore[arg-type]
    for each, row in zip(comparison.cards, rows, strict=True):
        styles = {"GPUs": VERDICT_STYLES[each.verdict]}
        table.add_row(*(Text(row.get(header, ""), styles.get(header, "")) for header in headers))
    run = first.run
    what = filter(
        None, (wording.method(run), wording.adapters(run), f"batch {run.batch_size:,} × {run.sequence_len:,} tokens")
    )
    shared = [warning for warning in first.warnings if all(warning in each.warnings for each in comparison.cards)]
    doubts = dict.fromkeys(reason for each in comparison.cards for reason in each.uncertain)
    assumed = [
        ("Assumed", f"{trainer_named(run.trainer).title}, each card's own 16-bit type. Times and costs are rough."),
        ("Versions", libraries(run)),
    ]
    assumed += [("At worst", words) for words in first.assumed_worst]
    if any(each.verdict == "oom" and wording.loading_fails(each) and each.run.quant for each in comparison.cards):
        assumed.insert(0, ("Loading", "This trainer loads all 4-bit weights on each GPU. --trainer axolotl does not."))
    show(
        heading(comparison.model, "the fewest GPUs that fit"),
        text(", ".join(what) + " on each GPU"),
        *([f"Data  {wording.data(first.dataset)}"] if first.dataset else []),
        "",
        table,
        "",
        footing(assumed, [*comparison.warnings, *shared], [("Not certain", reason) for reason in doubts]),
    )
