"""From the rows of a batch file to their answers, in the file's order."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from vramfit.cli.batch.columns import inputs_of
from vramfit.cli.batch.file import Row, key_of
from vramfit.cli.batch.pool import Writer, answer_all
from vramfit.doubt import Doubt
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.models.model import Model
from vramfit.options.declared import parse_options
from vramfit.options.layering import layered
from vramfit.run.doubts import doubts_of
from vramfit.run.job import Job

_WINDOW = 1000  # rows that are worked on together, so that those which share a timeline can
Loader = Callable[[str, tuple[str, ...]], Model | str]


def _model_or_error(name: str, overrides: tuple[str, ...]) -> Model | str:
    """An error is a value here so that it is cached too: an unreachable Hub id takes seconds to fail."""
    try:
        return load_model(name, overrides)
    except VramfitError as error:
        return str(error)


def _job(row: Row, flags: Mapping[str, Any], overrides: tuple[str, ...], load: Loader) -> Job:
    if row.error:
        raise VramfitError(row.error)
    cells = inputs_of(row.cells)
    name, changes = cells.pop("model", None), cells.pop("set", "")
    if not isinstance(name, str):
        raise VramfitError("`model` must hold a model's name. `vramfit models` lists them.")
    if not isinstance(changes, str):
        raise VramfitError("`set` must hold text, such as num_layers=16 model_dim=2048.")
    uncertain = cells.pop("uncertain", [])
    given = layered(flags, parse_options(cells))
    model = load(name, (*overrides, *changes.split()))
    if isinstance(model, str):
        raise VramfitError(model)
    return _with_doubts(prepare(model, given), uncertain)


def _with_doubts(job: Job, cell: object) -> Job:
    """Carries over an earlier answer's `uncertain` cell, less the doubts that the job raises itself."""
    reasons = [str(each) for each in cell] if isinstance(cell, list) else [str(cell)]
    for own in doubts_of(job) if reasons else ():
        reasons = [reason.replace(own.reason, "").strip() for reason in reasons]
    return replace(job, doubts=tuple(Doubt("uncertain", reason) for reason in reasons if reason))


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from vramfit.report.terminal import console

    parts = ("Estimating", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # No thread redraws it, since workers are forked while it shows.
    with Progress(
        *parts, console=console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.update(task, advance=count, refresh=True)


def answered(
    rows: Sequence[Row], flags: Mapping[str, Any], overrides: tuple[str, ...], write: Writer
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with what `write` makes of its estimate, or with an `error`, as soon as those above it are done."""
    load = cache(_model_or_error)
    with _progress(len(rows)) as advance:
        for start in range(0, len(rows), _WINDOW):
            window = rows[start : start + _WINDOW]
            jobs: dict[int, Job] = {}
            answers: dict[int, dict[str, Any]] = {}
            for index, row in enumerate(window):
                try:
                    jobs[index] = _job(row, flags, overrides, load)
                except VramfitError as error:
                    answers[index] = {"error": str(error)}
            given = 0
            for some in chain([list(answers.items())], answer_all(jobs, write)):
                answers.update(some)
                advance(len(some))
                while given in answers:
                    yield window[given], {"model": _model_cell(window[given])} | answers.pop(given)
                    given += 1


def _model_cell(row: Row) -> object:
    return next((cell for column, cell in row.cells.items() if key_of(column) == "model"), None)
