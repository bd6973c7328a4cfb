"""A layout search in a terminal, as JSON and as CSV."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Literal

from vramfit.cluster.parallel.layout import Layout
from vramfit.cluster.parallel.search import Outcome, PricedLayout, Search, Why, priced
from vramfit.report.data import as_json, print_csv, print_json
from vramfit.report.streams import note
from vramfit.units import format_bytes

if TYPE_CHECKING:
    from rich.console import RenderableType

_COLUMNS = tuple(each.name for each in fields(PricedLayout))


def _removed(outcome: Outcome) -> dict[str, int]:
    """The order of the rules: the static ones by number, then the engine's, then those from past runs."""

    def order(rule: str) -> tuple[int, int]:
        return "SEH".index(rule[0]), int(re.findall(r"\d+", rule)[0])

    return {rule: outcome.tally.removed[rule] for rule in sorted(outcome.tally.removed, key=order)}


def nothing_left(outcome: Outcome) -> str:
    assert outcome.tally.last
    rule, reason = outcome.tally.last
    return f"No layout is left. Rule {rule} removed the last candidates: {reason}."


def _settings(search: Search) -> list[str]:
    training, hardware = search.space.training, search.hardware
    return [
        f"Holds for full training with Adam, {training.dtype} weights, {training.grad_dtype} gradients and "
        f"{'flash' if training.flash_attention else 'eager'} attention, with {search.headroom:.0%} headroom. "
        "Fragmentation is not modelled.",
        f"Step times are estimates, for {hardware.flops / 1e12:g} TFLOP/s, {hardware.node_bandwidth / 1e9:g} GB/s "
        f"within a node and {hardware.network_bandwidth / 1e9:g} GB/s between nodes.",
    ]


def _extras(each: PricedLayout) -> str:
    words = [f"{name}={value}" for name, value in {**each.refined_recompute, **each.custom}.items() if value]
    words += [f"expert={each.expert}"] * (each.expert > 1)
    return " ".join([*(["overlap"] if each.sharding_overlap else []), *words, *filter(None, [each.history])])


def _table(layouts: Sequence[PricedLayout]) -> "RenderableType":
    from vramfit.report.terminal import columns, text

    headers = ("dp", "mp", "pp", "vpp", "Sharding", "Stage", "mbs", "sp", "Recompute", "Peak", "Step")
    extras = any(map(_extras, layouts))
    kinds: list[Literal["right"]] = ["right"] * len(headers)
    table = columns(*kinds, headers=headers)
    if extras:
        table.add_column(overflow="fold")
    for each in layouts:
        table.add_row(
            *map(str, (each.data, each.tensor, each.pipeline, each.interleave, each.sharding)),
            str(each.stage) if each.sharding > 1 else "–",
            str(each.micro_batch),
            "on" if each.sequence_parallel and each.tensor > 1 else "–",
            each.recompute,
            format_bytes(each.peak_bytes),
            f"{each.estimated_step_seconds:,.2f} s",
            *[text(_extras(each))] * extras,
        )
    return table


def _pairs(rows: Mapping[str, str]) -> "RenderableType":
    from vramfit.report.terminal import columns, text

    table = columns("right", "wrap")
    for label, figure in rows.items():
        table.add_row(figure, text(label))
    return table


def _details(title: str, each: PricedLayout) -> list["RenderableType"]:
    from vramfit.report.terminal import heading, text

    sizes = {**each.breakdown, "NCCL's buffers, outside the peak": each.driver_bytes}
    where = f" on pipeline stage {each.worst_pipeline_stage + 1} of {each.pipeline}" if each.pipeline > 1 else ""
    times = ", ".join(f"{part} {seconds:,.2f}" for part, seconds in each.estimated_seconds_in.items() if seconds)
    return [
        heading(title, each.name),
        _pairs({label: format_bytes(size) for label, size in sizes.items() if size}),
        text(f"  The peak is {format_bytes(each.peak_bytes)}{where}."),
        text(f"  Estimated seconds: {times}."),
        "",
    ]


def print_search(
    model: str,
    card: str | None,
    search: Search,
    outcome: Outcome,
    shown: Sequence[Layout],
    output: str,
    warnings: Sequence[str],
) -> None:
    space, layouts = search.space, [priced(layout, search, outcome) for layout in shown]
    nearest = priced(outcome.smallest, search, outcome) if outcome.smallest and not layouts else None
    if output == "csv":
        print_csv(map(as_json, layouts), _COLUMNS)
        note(*warnings)
    elif output == "json":
        run = {"gpus": space.gpus, "global_batch": space.training.global_batch}
        run |= {"sequence_len": space.training.sequence_len, "capacity_bytes": search.capacity_bytes}
        counts = {"considered": outcome.tally.considered, "kept": len(outcome.ranked), "removed": _removed(outcome)}
        found = {"layouts": layouts, "nearest_miss": nearest, "assumptions": _settings(search), "warnings": warnings}
        print_json(as_json({"schema": 1, "model": model, **run, **counts, **found}))
    else:
        from vramfit.report.terminal import heading, show, text

        size = f"{format_bytes(search.capacity_bytes)} free on each"
        parts: list[RenderableType] = [
            heading(f"{model} on {space.gpus:,} × {card or 'GPU'}", size),
            text(f"Global batch {space.training.global_batch:,}, length {space.training.sequence_len:,}", "dim"),
            "",
        ]
        if layouts:
            parts += [heading("Layouts that fit", "shortest estimated step first"), _table(layouts)]
            parts += [
                text("  dp data, mp tensor, pp pipeline, vpp interleave, mbs micro-batch, sp sequence", "dim"),
                "",
            ]
            parts += _details("The first", layouts[0])
        elif nearest:
            parts += _details("Nothing fits. The smallest", nearest)
        parts.append(
            heading("Removed by each rule", f"{len(outcome.ranked):,} of {outcome.tally.considered:,} are left")
        )
        parts += [_pairs({rule: f"{count:,}" for rule, count in _removed(outcome).items()}), ""]
        show(*parts, *(text(line, "dim") for line in _settings(search)), *(text(line, "yellow") for line in warnings))


def print_why(answer: Why, output: str, warnings: Sequence[str]) -> None:
    if output == "json":
        print_json({"schema": 1, **as_json(answer), "warnings": list(warnings)})
        return
    if output == "csv":
        print_csv([as_json(answer)])
    else:
        from vramfit.report.terminal import show, text

        verdict = f"is kept, at rank {answer.rank:,}." if answer.rank else "is removed."
        lines = [text(f"  {rule}: {reason}.") for rule, reason in answer.reasons.items()]
        details = ["", *_details("On each GPU", answer.estimate)[:-1]] if answer.estimate else []
        show(text(f"{answer.layout} {verdict}", "bold"), *lines, *details)
    note(*warnings)


def print_settings(engine: str, search: Search, outcome: Outcome, warnings: Sequence[str]) -> None:
    from vramfit.cluster.parallel.emit import WRITERS, layout_arguments, unexpressed

    space, best = search.space, outcome.ranked[0]
    sys.stdout.write(WRITERS[engine](space, best))
    peak = format_bytes(priced(best, search, outcome).peak_bytes)
    note(f"These settings are for {space.name(best)}, with an estimated peak of {peak}. They are untested on a GPU.")
    if engine == "megatron" and (missing := unexpressed(space.training.spec)):
        note(f"The model also has {', '.join(missing)}, which these arguments do not ask for. Add them.")
    if engine == "deepspeed":
        words = " ".join(layout_arguments(space.training, best))
        note(f"The file cannot split the model or recompute it. In Megatron-DeepSpeed, also pass: {words}")
    note(*warnings)
