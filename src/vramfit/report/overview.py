"""What a card can fine-tune, in a terminal."""

import shlex
from collections.abc import Mapping

from vramfit.options.declared import RUN_OPTIONS
from vramfit.report import wording
from vramfit.report.terminal import columns, heading, show, text, width
from vramfit.result import Estimate, Overview

_HEADERS = ("MODEL", "Size", "METHOD", "TRAINER", "Peak")


def command(estimate: Estimate, given: Mapping[str, str]) -> str:
    """The command for its plan. `given` holds the options of the overview."""
    return _command(estimate.model, estimate.run.method, estimate.run.trainer, given)


def _command(model: str, method: str, trainer: str, given: Mapping[str, str]) -> str:
    options = {**given, "method": method, "trainer": trainer}
    return shlex.join(
        ["vramfit", model, *(word for name, value in options.items() for word in (RUN_OPTIONS[name].flag, value))]
    )


def _title(first: Estimate) -> str:
    run, capacity = first.run, first.workings.job.capacity
    size = wording.gibibytes(first.capacity_bytes or 0)
    card = size if capacity.origin == "simulated" else f"{capacity.card} ({size} free)"
    task = "" if first.workings.job.objective.supervised else f" with {first.workings.job.objective.title}"
    return f"The largest models that train{task} on {f'{run.gpus:,} × ' * (run.gpus > 1)}{card}"


def print_overview(overview: Overview, given: Mapping[str, str]) -> None:
    first = overview.models[0]
    shards = first.run.gpus > 1
    headers = (*_HEADERS, *["Strategy"] * shards)
    table = columns("left", "right", "left", "left", "right", *["left"] * shards, headers=headers)  # type: ignore[arg-type]
    ordered = sorted(overview.models, key=lambda each: list(wording.METHODS).index(each.run.method))
    for at, each in enumerate(ordered):
        run = each.run
        if at and run.method != ordered[at - 1].run.method:
            table.add_row()
        name = each.model if width() >= 90 + 10 * shards else each.model.rpartition("/")[2]
        cells = (name, wording.count(each.parameters), run.method, run.trainer, wording.gibibytes(each.peak_bytes))
        table.add_row(*cells, *[run.strategy] * shards)
    rank = next((f", rank {each.run.lora_r}" for each in overview.models if each.run.lora_r), "")
    shape = f"Each fits at batch {first.run.batch_size:,} × {first.run.sequence_len:,} tokens{rank}"
    show(
        heading(_title(first)),
        text(f"{shape}, with its trainer's defaults.", "dim"),
        *map(text, first.workings.job.capacity.notes),
        "",
        table,
        "",
    )
    largest = command(max(overview.models, key=lambda each: each.parameters), given)
    show(f"Plan one: {_command('MODEL', 'METHOD', 'TRAINER', given)}", f"Such as:  {largest}", wide=True)
