"""A plan in a terminal."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from vramfit.report import wording
from vramfit.report.explain import footing, live_tensors
from vramfit.report.settings import assumptions
from vramfit.report.terminal import bar, columns, heading, show, text, width
from vramfit.result import Estimate, Plan
from vramfit.units import format_bytes

_ORDERS = {"utilization": "fullest", "tokens": "most tokens", "sequence-len": "longest", "lora-r": "highest rank"}


def _ranked(configs: Sequence[Estimate], named_targets: bool) -> RenderableType:
    lora = configs[0].run.lora_r is not None
    # Where the user named the modules, every row has the same ones, and the title gives them.
    shown = slice(0) if not lora else slice(1) if named_targets else slice(2)
    table = columns(
        *("right", "left")[shown],
        *("right", "right", "right", "left", "wrap"),
        headers=(*("Rank", "Targets")[shown], "Length", "Batch", "Peak", "Utilization", "Binding peak"),
    )
    cells = max(0, min(16, width() - 76))
    for each in configs:
        run, share = each.run, each.utilization or 0
        table.add_row(
            *(str(run.lora_r), text(wording.targets(run)))[shown],
            f"{run.sequence_len:,}",
            f"{run.batch_size:,}",
            format_bytes(each.peak_bytes),
            Text.assemble(f"{share:4.0%} ", bar(share, max(cells, 6), "green")),
            Text(each.peak_name, "dim"),
        )
    return table


def _frontier(plan: Plan) -> list[RenderableType]:
    """Two aligned lines, continued below when the terminal is too narrow for all the lengths."""
    pairs = [(str(each.sequence_len), str(each.batch_size or "–")) for each in plan.frontier]
    lines: list[RenderableType] = []
    lengths = batches = ""
    for index, (length, batch) in enumerate(pairs):
        cell = max(len(length), len(batch), 3) + 2
        lengths, batches = lengths + length.rjust(cell), batches + batch.rjust(cell)
        if index + 1 == len(pairs) or len(lengths) + len(pairs[index + 1][0]) + 10 > width():
            lines += [
                Text.assemble(("  Length", "dim"), lengths),
                Text.assemble(("  Batch ", "dim"), (batches, "bold")),
            ]
            lengths = batches = ""
    return [heading("Largest batch at each length", wording.adapters(plan.frontier_run)), *lines]


def print_plan(
    plan: Plan, notes: Sequence[str] = (), *, sort: str = "utilization", named_targets: bool = False
) -> None:
    first = plan.configs[0] if plan.configs else plan.nearest_miss
    assert first is not None
    method = wording.method(first.run) + (f" on {' '.join(first.run.lora_targets or ())}" if named_targets else "")
    parts: list[RenderableType] = [
        heading(wording.subject(plan, first.workings.job)),
        text(f"{method}, {wording.count(first.parameters)} parameters", "dim"),
        "",
    ]
    if plan.configs:
        parts += [heading("Configurations that fit", f"{_ORDERS[sort]} first"), _ranked(plan.configs, named_targets)]
        parts += ["", *_frontier(plan), ""]
    else:
        parts += [*live_tensors(first), ""]
        parts.append(Text.assemble(("Nothing fits.", "bold red"), " ", text(wording.nothing_fits(first))))
    show(*parts, footing(assumptions(first), [*plan.warnings, *notes]))
