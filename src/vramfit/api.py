"""The Python API: the command line's options, with underscores."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike, fspath

from vramfit import estimator
from vramfit.models.lookup import load_model
from vramfit.options.declared import OTHER_NAMES, RANKING_OPTIONS, RUN_OPTIONS, parse_options
from vramfit.result import Comparison, Estimate, Plan
from vramfit.trainers.hints import option_meant

_parse_options = partial(parse_options, hint=option_meant)


def _reported(found: Estimate, findings: Callable[[], object]) -> Estimate:
    return replace(found, made_from=replace(found.workings, findings=findings))


def estimate(model: str | PathLike[str], **options: object) -> Estimate:
    """The peaks and the verdict of one configuration, as `vramfit explain` gives them.

    >>> estimate("google/gemma_2b", gpu="T4", sequence_len=512).verdict
    'fits'
    """
    from vramfit.search.recipe import with_longest_fitting

    given = _parse_options(options)
    found = with_longest_fitting(estimator.assess(estimator.prepare(load_model(fspath(model)), given)))

    def findings() -> object:
        from vramfit.cli.answer import advice_for
        from vramfit.cli.command import Call
        from vramfit.readers.described import varying
        from vramfit.report.advice import Findings

        vary = varying(found.workings.job, given, worded=True)
        return Findings(advice_for(Call("explain", "", {}), found, vary, None))

    return _reported(found, findings)


def check(target: object, /, **options: object) -> Estimate:
    """What `vramfit check` gives for a file, or the same for a trainer that is about to train.

    Options override what is read. Of several runs, this is the worst.
    """
    from vramfit.cli import check as command
    from vramfit.cli.command import OUTPUT, SET, Call
    from vramfit.cli.pasted import OOM

    declared = {each.name: each for each in command.COMMAND.options if each.group != OUTPUT and each != OOM}
    raw = {OTHER_NAMES.get(name, name): value for name, value in options.items()}
    raw = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in raw.items()}
    changes = raw.pop(SET.name, None)
    _parse_options(raw, declared)
    raw[SET.name] = [changes] if isinstance(changes, str) else changes
    if isinstance(target, str | PathLike):
        result = command.worst_of_files(Call("check", fspath(target), raw))
    else:
        result = command.of_live_trainer(Call("check", "", raw), target)
    return _reported(result.estimate, lambda: result.findings)


def plan(model: str | PathLike[str], **options: object) -> Plan:
    """What `vramfit plan` gives. `configs[0]` is the recommendation. Swept options take lists."""
    from vramfit.search import recommend

    given = _parse_options(options, RUN_OPTIONS | RANKING_OPTIONS, sweep=True)
    ranking = {name: given.pop(name) for name in RANKING_OPTIONS if name in given}
    return recommend.plan(load_model(fspath(model)), given, ranking)


def compare(model: str | PathLike[str], **options: object) -> Comparison:
    """What `vramfit compare` gives. `gpu` takes a list of cards, and `price` a dictionary by card."""
    from vramfit.search.compare import COMPARE_OPTIONS, compare

    return compare(load_model(fspath(model)), _parse_options(options, COMPARE_OPTIONS))
