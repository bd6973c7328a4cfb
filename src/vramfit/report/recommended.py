"""The recommended plan in a terminal. The HTML page shows the same cells."""

import sys

from rich.console import RenderableType
from rich.text import Text

from vramfit.options.declared import ONE_PROCESS, Run
from vramfit.report import wording
from vramfit.report.advice import Findings
from vramfit.report.brief import fix_lines
from vramfit.report.plan import doubts
from vramfit.report.settings import in_short, narrowed
from vramfit.report.terminal import VERDICT_STYLES, bar, columns, heading, show, text, width
from vramfit.result import Estimate, LongestLength, Plan
from vramfit.trainers import CONFIG_FORMATS, config_format_named, trainer_named

Cells = dict[str, str]  # by header
_SPEEDUPS = {
    "packing": "--packing, which joins samples and so makes fewer updates,",
    "group_by_length": "The trainer's group_by_length sampler",
}


def strategy(run: Run) -> str:
    return run.strategy + "+offload" * (run.cpu_offload != "none")


def recipe(estimate: Estimate) -> str:
    run = estimate.run
    is_usual = (run.lora_embed, run.lora_attn, run.lora_mlp) == (False, True, True) and not narrowed(
        estimate.workings.job
    )
    targets = "all linear layers" if is_usual else ", ".join(run.lora_targets or ()) or wording.targets(run)
    adapters = f" on {targets}, rank {run.lora_r}" if run.lora_r else ""
    task = "" if estimate.workings.job.objective.supervised else f", {estimate.workings.job.objective.title}"
    sharding = f", {run.strategy} on {run.gpus:,} GPUs" if run.strategy != "single" else ""
    return f"{wording.method(run)}{adapters}{task}, {trainer_named(run.trainer).title}{sharding}"


def rows(plan: Plan) -> list[tuple[Estimate, Cells]]:
    """From the shortest length up."""
    found, strategies = [], {strategy(each.run) for each in plan.configs}
    for each, rank, generations in sorted(
        zip(plan.configs, plan.highest_ranks, plan.most_generations, strict=True),
        key=lambda row: row[0].run.sequence_len,
    ):
        run = each.run
        epochs = "One epoch" if run.epochs == 1 else f"{run.epochs:g} epochs"
        seconds = each.run_seconds or each.step_seconds
        cells = {
            "Completion" if generations else "Length": f"{run.completion_len or run.sequence_len:,}",
            "Batch × accum": f"{run.batch_size:,} × {run.grad_accum:,}",
            "Strategy": len(strategies) > 1 and strategy(run),
            "vLLM": run.vllm_share and f"{run.vllm_share:g}",
            "Cut off": each.dataset and wording.cut_off(each.dataset),
            "Peak": wording.gibibytes(each.peak_bytes),
            "Generations up to": generations and str(generations),
            "Rank up to": rank and str(rank),
            epochs if each.run_seconds else "One update": seconds and wording.duration(seconds),
            "Cost": each.cost and f"about {wording.money(each.cost)}",
        }
        found.append((each, {header: str(cell) for header, cell in cells.items() if cell}))
    return found


def _offloads(cell: LongestLength) -> bool:
    return cell.cpu_offload not in (None, "none")


def longest_rows(plan: Plan) -> list[Cells]:
    by_method: dict[str, Cells] = {}
    for each in plan.longest:
        cell = f"{each.sequence_len:,}{'?' * each.uncertain}{'*' * _offloads(each)}" if each.sequence_len else "–"
        row = by_method.setdefault(each.method, {"Longest length": wording.METHODS[each.method].split()[0]})
        row[trainer_named(each.trainer).title] = cell
    return list(by_method.values())


def _what_would_fit(plan: Plan) -> str:
    """The nearest change of trainer or method that the table has."""
    run = plan.frontier_run
    wanted = plan.nearest_miss.run.sequence_len if plan.nearest_miss else 0

    def distance(each: LongestLength) -> tuple[bool, ...]:
        return each.uncertain, each.method != run.method, each.trainer != run.trainer, each.trainer != "trl"

    fitting = [each for each in plan.longest if (each.sequence_len or 0) >= wanted]
    best = min(fitting or (each for each in plan.longest if each.sequence_len), key=distance, default=None)
    if best is None:
        return ""
    flags = [
        f"--{name} {value}" for name in ("method", "trainer") if (value := getattr(best, name)) != getattr(run, name)
    ]
    how = ", offloaded to host RAM" * _offloads(best)
    verb = "might" if best.uncertain else "would"
    return f"{'With ' + ' '.join(flags) + ', up' if flags else 'Up'} to {best.sequence_len:,} tokens {verb} fit{how}."


def why_empty(plan: Plan, miss: Estimate) -> tuple[str, str]:
    """A headline, and then what would fit and by how much `miss` does not."""
    return wording.empty_plan(miss), f"{_what_would_fit(plan)} {wording.nothing_fits(miss)}".strip()


def _choices(plan: Plan) -> list[tuple[str, str]]:
    """What the plan settled that the table does not show, and what would make its run quicker."""
    first, lines = plan.configs[0], []
    run = first.run
    if run.cpu_offload != "none" and "cpu_offload" in plan.chosen:
        flags, host = f"--strategy {run.strategy} --cpu-offload {run.cpu_offload}", first.node_host_bytes
        lines.append(
            (
                "Chosen",
                f"{flags}, as nothing fits without. It is slow, and takes {wording.gibibytes(host)} of host RAM.",
            )
        )
    elif "strategy" in plan.chosen:
        lines.append(("Chosen", f"--strategy {run.strategy}, the fastest that fits at {run.sequence_len:,} tokens."))
    if plan.changes:
        lines.append(("Needs", f"{', '.join(plan.changes)}, to reach this length. The result is the same."))
    for at, each in enumerate(plan.speedups):
        cost = f", costing about {wording.money(each.cost)}" if each.cost else ""
        words = f"{_SPEEDUPS[each.name]} takes {wording.duration(each.run_seconds)} at batch {each.batch_size:,}{cost}."
        lines.append(("" if at else "Faster", words))
    return lines


def launch_hint(estimate: Estimate) -> str:
    trainer = estimate.run.trainer
    if estimate.run.strategy in ONE_PROCESS:  # no trainer's file can ask for it
        return f"Launch it: add --emit {trainer_named(trainer).script or 'python'} > train.py"
    if trainer in CONFIG_FORMATS:
        ending = "sh" if config_format_named(trainer).as_arguments else "yaml"
        return f"Launch it: add --emit {trainer} > train.{ending}"
    script = trainer_named(trainer).script
    return f"Launch it: add --emit {script} > train.py, or for TRL --emit trl > train.yaml" if script else ""


def _rows_table(plan: Plan) -> RenderableType:
    shown = rows(plan)
    headers = list(shown[0][1])
    widths = [2 + max(len(header), *(len(cells[header]) for _, cells in shown)) for header in headers]
    # A narrow terminal loses what else would fit, and then the time and the cost.
    spare = sorted(headers[headers.index("Peak") + 1 :], key=lambda header: not header.endswith("up to"))
    while (room := width() - 5 - sum(widths)) < -2 and spare:
        at = headers.index(spare.pop(0))
        del headers[at], widths[at]
    table = columns("right")
    table.show_header = True
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
        if header == "Peak" and room > 3:
            table.add_column("", no_wrap=True)
    for each, cells in shown:
        style = "bold" if each is plan.configs[0] else ""
        drawn = [Text(cell, style) for cell in map(cells.get, headers) if cell]
        if room > 3:
            drawn.insert(
                headers.index("Peak") + 1, bar(each.utilization or 0, min(room, 12), VERDICT_STYLES[each.verdict])
            )
        table.add_row(Text("→" if style else "", style), *drawn)
    return table


def _longest_table(plan: Plan) -> list[RenderableType]:
    if not (cells := longest_rows(plan)):
        return []
    table = columns("left", *["right"] * (len(cells[0]) - 1), headers=tuple(cells[0]))  # type: ignore[arg-type]
    for row in cells:
        table.add_row(*row.values())
    keys = ["? is not certain; `explain` says why."] * any(each.uncertain for each in plan.longest)
    keys += ["* offloads to host RAM."] * any(map(_offloads, plan.longest))
    return [table, *[text(f"  {' '.join(keys)}", "dim")] * bool(keys), ""]


def _first(plan: Plan) -> Estimate:
    first = plan.configs[0] if plan.configs else plan.nearest_miss
    assert first is not None
    return first


def print_rows(plan: Plan) -> None:
    """The upper part of the plan, which needs nothing of the table of trainers."""
    first = _first(plan)
    free = (
        "" if first.workings.job.capacity.origin == "simulated" else f" ({wording.gibibytes(plan.capacity_bytes)} free)"
    )
    parts: list[RenderableType] = [heading(wording.subject(plan, first.workings.job) + free), recipe(first)]
    parts += [f"Data  {wording.data(first.dataset)}", ""] if first.dataset else [""]
    if plan.configs:
        parts += [_rows_table(plan), ""]
    show(*parts)
    sys.stdout.flush()


def print_trainers_and_notes(plan: Plan, findings: Findings) -> None:
    first = _first(plan)
    if not plan.configs:
        headline, words = why_empty(plan, first)
        show(Text.assemble((headline, "bold red"), " ", text(words)), "")
    footing = columns("left", "wrap")
    lines = [*fix_lines(first, findings, 4), *(("Not certain.", text(reason, "yellow")) for reason in doubts(plan))]
    lines += [(title, text(words)) for title, words in (_choices(plan) if plan.configs else ())]
    lines += [*(("Note", text(words)) for words in plan.warnings), ("Assumed", text(in_short(first), "dim"))]
    for title, words_or_more in lines:
        footing.add_row(Text(title, "bold"), words_or_more)
    show(*_longest_table(plan), footing, *(["", launch_hint(first)] if plan.configs else []))
