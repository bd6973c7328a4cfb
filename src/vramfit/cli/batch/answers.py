"""From the rows of a batch file to their answers, in the file's order."""

import re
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
from vramfit.memory.timeline import OUTLIERS, ROUTING
from vramfit.models.lookup import load_model
from vramfit.models.model import Model
from vramfit.options.declared import parse_options
from vramfit.options.layering import layered
from vramfit.run.doubts import raised_by
from vramfit.run.job import Job
from vramfit.trainers.common.worst_cases import WORST_CASES

_WINDOW = 1000  # rows that are worked on together, so that those which share a timeline can
# The words of a doubt and its name, as `Doubt.with_name` writes them. A CSV cell has several in a row.
_NAMED_DOUBT = re.compile(r"\s*(.+?)(?: \[--harmless '?([^\]']*)'?\]|$)", re.DOTALL)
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
    earlier = [cells.pop(column, []) for column in ("uncertain", "assumed_worst")]
    given = layered(flags, parse_options(cells))
    model = load(name, (*overrides, *changes.split()))
    if isinstance(model, str):
        raise VramfitError(model)
    return _with_doubts(prepare(model, given), earlier)


def _with_doubts(job: Job, cells: Sequence[object]) -> Job:
    """Carries over the doubts of an earlier answer, less those that the job raises itself."""
    texts = [str(each) for cell in cells for each in (cell if isinstance(cell, list) else [cell])]
    own = raised_by(job) if texts else ()
    for doubt in own:
        texts = [text.replace(doubt.words, "").replace(doubt.reason, "").strip() for text in texts]
    judged_again = {OUTLIERS, ROUTING, *(doubt.about for doubt in own if doubt.worst)}
    found = [(name or "uncertain", words) for text in texts for words, name in _NAMED_DOUBT.findall(text)]
    cases = WORST_CASES if job.model.spec else {}  # they are sized by its shapes
    doubts = [Doubt(name, words, cases.get(name)) for name, words in found if name not in judged_again]
    return replace(job, doubts=tuple(doubts))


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
