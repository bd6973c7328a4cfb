"""A comparison of cards in a terminal."""

from collections.abc import Iterator

from rich.text import Text

from vramfit.report import wording
from vramfit.report.explain import footing
from vramfit.report.recommended import strategy
from vramfit.report.settings import libraries
from vramfit.report.terminal import VERDICT_STYLES, columns, heading, show, text
from vramfit.result import Comparison, Estimate
from vramfit.search.compare import price_of_a_token
from vramfit.search.fixes.adjustments import samples_per_update
from vramfit.trainers import trainer_named


def _may_fit(estimate: Estimate) -> bool:
    return estimate.workings.survives


def _cells(estimate: Estimate, *, with_length: bool, is_priced: bool) -> dict[str, str]:
    run, rate = estimate.run, estimate.tokens_per_second
    if not _may_fit(estimate):
        return {"Card": run.gpu or "", "GPUs": "–"}
    seconds, per_token = estimate.run_seconds or estimate.step_seconds, price_of_a_token(estimate)
    cells = {
        "Card": run.gpu,
        "GPUs": f"{run.gpus}{'?' * (estimate.verdict != 'fits')}",
        "Strategy": strategy(run),
        "Length": with_length and f"{run.sequence_len:,}",
        "Batch": f"{run.batch_size:,} × {run.grad_accum:,}",
        "Peak": wording.gibibytes(estimate.peak_bytes),
        "Tokens/s": not is_priced and rate and wording.roughly(rate),
        "Whole run" if estimate.run_seconds else "One update": seconds and wording.duration(seconds),
        "Cost" if estimate.cost else "Per 1M tokens": per_token and wording.money(estimate.cost or per_token * 1e6),
    }
    return {header: str(cell) for header, cell in cells.items() if cell}


def _named(estimate: Estimate, comparison: Comparison) -> str:
    is_repeated = sum(each.run.gpu == estimate.run.gpu for each in comparison.cards) > 1
    return f"{estimate.run.gpus}x" * is_repeated + (estimate.run.gpu or "")


def _changes(comparison: Comparison, usual_samples: int) -> Iterator[str]:
    """Cards that need the same changes share a line."""
    cards: dict[str, list[str]] = {}
    for each, changes in zip(comparison.cards, comparison.changes, strict=True):
        run, words = each.run, list(changes)
        words += [f"a share of {run.vllm_share:g} for vLLM"] if run.vllm_share else []
        words += [f"{wording.gibibytes(each.node_host_bytes)} of host RAM"] * (run.cpu_offload != "none")
        if (samples := samples_per_update(run)) != usual_samples:
            words.append(f"{samples:,} samples an update, which alters the result")
        if words and _may_fit(each):
            cards.setdefault(", ".join(words), []).append(_named(each, comparison))
    return (f"{', '.join(names)}: {words}." for words, names in cards.items())


def print_comparison(comparison: Comparison) -> None:
    first = next(filter(_may_fit, comparison.cards), comparison.cards[0])
    run, lengths = first.run, {each.run.sequence_len for each in comparison.cards if _may_fit(each)}
    rows = [
        _cells(each, with_length=len(lengths) > 1, is_priced=comparison.cheapest is not None)
        for each in comparison.cards
    ]
    headers = tuple(dict.fromkeys(header for row in sorted(rows, key=len, reverse=True) for header in row))
    table = columns("right", "left", *["right"] * (len(headers) - 1), headers=("", *headers))  # type: ignore[arg-type]
    for at, (each, row) in enumerate(zip(comparison.cards, rows, strict=True)):
        styles, bold = {"GPUs": VERDICT_STYLES[each.verdict]}, "bold" * (at == comparison.cheapest)
        table.add_row("→" * bool(bold), *(Text(row.get(header, ""), styles.get(header, bold)) for header in headers))
    table.columns = table.columns[comparison.cheapest is None :]

    samples, objective = run.effective_batch or samples_per_update(run), first.workings.job.objective
    length = f"{run.sequence_len:,} tokens" * (len(lengths) < 2)
    length += f" ({wording.cut_off(first.dataset)} cut off)" if length and first.dataset else ""
    task = "" if objective.supervised else objective.title
    what = filter(None, (wording.method(run), task, wording.adapters(run), length, f"{samples:,} samples an update"))
    lines = []
    if comparison.cheapest is not None:
        cheapest = comparison.cards[comparison.cheapest].run
        lines.append(("Cheapest", f"{cheapest.gpus:,} × {cheapest.gpu}"))
    lines += [("" if at else "Needs", words) for at, words in enumerate(_changes(comparison, samples))]
    lines += [
        ("No fit", f"{each.run.gpus:,} × {each.run.gpu}: {wording.verdict(each)[1]}")
        for each in comparison.cards
        if not _may_fit(each)
    ]
    kept = [each for each, chosen in zip(comparison.cards, comparison.chosen, strict=True) if "trainer" not in chosen]
    trainer = f"{trainer_named(kept[0].run.trainer).title}{' elsewhere' * (len(kept) < len(rows))}; " if kept else ""
    lines += [
        ("Assumed", f"{trainer}16-bit types by card; batch × accumulation on each GPU. Times and costs are rough."),
        ("Versions", libraries((kept or [first])[0].run)),
        *(("At worst", words) for words in first.assumed_worst),
    ]
    shared = [warning for warning in first.warnings if all(warning in each.warnings for each in comparison.cards)]
    shared += [note for each in comparison.cards for note in each.workings.job.capacity.notes if note not in shared]
    doubts = dict.fromkeys(reason for each in comparison.cards if _may_fit(each) for reason in each.uncertain)
    show(
        heading(comparison.model, "the plan's run, on the fewest GPUs that fit"),
        text(", ".join(what)),
        *([f"Data  {wording.data(first.dataset)}"] if first.dataset else []),
        "",
        table,
        "",
        footing(lines, [*comparison.warnings, *shared], [("Not certain", reason) for reason in doubts]),
    )
