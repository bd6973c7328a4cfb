"""The Python API: the command line's options, with underscores."""

from os import PathLike, fspath

from vramfit import estimator
from vramfit.models.lookup import load_model
from vramfit.options.declared import RANKING_OPTIONS, RUN_OPTIONS, parse_options
from vramfit.result import Comparison, Estimate, Plan


def estimate(model: str | PathLike[str], **options: object) -> Estimate:
    """The peaks and the verdict of one configuration, as `vramfit explain` gives them.

    >>> estimate("google/gemma_2b", gpu="T4", sequence_len=512).verdict
    'fits'
    """
    from vramfit.search.recipe import with_longest_fitting

    given = parse_options(options)
    return with_longest_fitting(estimator.assess(estimator.prepare(load_model(fspath(model)), given)))


def plan(model: str | PathLike[str], **options: object) -> Plan:
    """What `vramfit plan` gives. `configs[0]` is the recommendation. Swept options take lists."""
    from vramfit.search import recommend

    given = parse_options(options, RUN_OPTIONS | RANKING_OPTIONS, sweep=True)
    ranking = {name: given.pop(name) for name in RANKING_OPTIONS if name in given}
    return recommend.plan(load_model(fspath(model)), given, ranking)


def compare(model: str | PathLike[str], **options: object) -> Comparison:
    """What `vramfit compare` gives. `gpu` takes a list of cards, and `price` a dictionary by card."""
    from vramfit.search.compare import COMPARE_OPTIONS, compare

    return compare(load_model(fspath(model)), parse_options(options, COMPARE_OPTIONS))
