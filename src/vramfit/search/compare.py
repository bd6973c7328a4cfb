"""`compare`: one run on each of several cards, on the fewest GPUs that take it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vramfit import values
from vramfit.errors import VramfitError, quoted
from vramfit.estimator import assess, prepare, worst_case, worst_trial
from vramfit.gpus.cards import COMMON_CARDS, find_card
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.result import Comparison, Estimate
from vramfit.run.job import Job
from vramfit.search.grid import doublings
from vramfit.search.recipe import weights_could_fit
from vramfit.trial import usable_bytes

MOST_GPUS = 64


def _card_names(value: object) -> tuple[str, ...]:
    """Splits at commas only, since a card's name can hold spaces."""
    names = value.split(",") if isinstance(value, str) else values.items(value)
    return tuple(dict.fromkeys(find_card(values.text(name)).name for name in names if str(name).strip()))


def _prices(value: object) -> dict[str, float]:
    """By card. One number alone is under the empty name, and holds for every card."""
    pairs = (
        value.items() if isinstance(value, Mapping) else (each.rpartition("=")[::2] for each in str(value).split(","))
    )
    prices = {name.strip() and find_card(name).name: RUN_OPTIONS["price"].parse(price) for name, price in pairs}
    if "" in prices and not isinstance(value, Mapping) and "," in str(value):
        raise ValueError("name each price's card, as in L4=0.8,H100=2.5.")
    return prices


COMPARE_OPTIONS = {name: each for name, each in RUN_OPTIONS.items() if name != "test_set_gpu_mem_capacity"} | {
    "gpu": replace(
        RUN_OPTIONS["gpu"],
        parse=_card_names,
        metavar="NAMES",
        help="The cards, such as T4,L4,H100.",
        default="the common ones",
    ),
    "gpus": replace(RUN_OPTIONS["gpus"], help="The most GPUs to try.", default=str(MOST_GPUS), value=None),
    "price": replace(
        RUN_OPTIONS["price"], parse=_prices, metavar="LIST", help="Of one GPU for an hour: L4=0.8,H100=2.5."
    ),
    "strategy": replace(RUN_OPTIONS["strategy"], default="single; fsdp2 or zero3 above 1 GPU"),
}


def _jobs(model: Model, options: Mapping[str, Any], most: int) -> list[Job]:
    """One job for each number of GPUs, the fewest first. If all are refused, raises the first refusal."""
    jobs, refusals = [], []
    for gpus in doublings(1, most):
        for strategy in (
            [options["strategy"]] if "strategy" in options else ["single"] if gpus == 1 else ["fsdp2", "zero3"]
        ):
            sharding = {"gpus": gpus, "strategy": strategy} | ({"sync_each_batch": True} if "fsdp" in strategy else {})
            try:
                jobs.append(prepare(model, sharding | dict(options)))
                break
            except VramfitError as error:
                refusals.append(error)
    if not jobs:
        raise refusals[0]
    return jobs


def _on_fewest(model: Model, options: Mapping[str, Any], most: int) -> Estimate | str:
    """The estimate on the fewest GPUs that fit, or the reason why the card cannot run it at all."""
    try:
        jobs = _jobs(model, options, most)
        last_bytes = 0
        for job in filter(weights_could_fit, jobs[:-1]):
            trial = worst_trial(job)
            if worst_case(job, trial).survives:
                return assess(job, trial)
            # Each doubling saves half of what the last one did, so all that follow save as much again at most.
            if job.run.gpus > 2 and last_bytes and 2 * trial.peak_bytes - last_bytes > usable_bytes(job):
                break
            last_bytes = trial.peak_bytes
        return assess(jobs[-1])
    except VramfitError as error:
        return str(error)


def compare(model: Model, given: Mapping[str, Any]) -> Comparison:
    """`given` holds parsed `COMPARE_OPTIONS`."""
    options = dict(given)
    prices, most = options.pop("price", {}), options.pop("gpus", MOST_GPUS)
    cards = options.pop("gpu", None) or tuple(dict.fromkeys((*COMMON_CARDS, *filter(None, prices))))
    if strays := [name for name in prices if name and name not in cards]:
        raise VramfitError(f"--price names {quoted(strays[0])}, which --gpu does not. Add it there.")
    if "dataset" in options:  # a data set that cannot be read is an error, and no reason to leave out a card
        prepare(
            model,
            {name: options[name] for name in ("dataset", "eval_dataset", "columns", "tokenizer") if name in options}
            | {"gpu": cards[0]},
        )

    def on(card: str) -> Estimate | str:
        price = prices.get(card, prices.get(""))
        return _on_fewest(model, options | {"gpu": card} | ({"price": price} if price else {}), most)

    found = {card: on(card) for card in cards}
    estimates = tuple(each for each in found.values() if isinstance(each, Estimate))
    refusals = {card: each for card, each in found.items() if isinstance(each, str)}
    if not estimates:
        raise VramfitError(refusals[cards[0]])
    left_out = tuple(f"{card} is left out: {why}" for card, why in refusals.items())
    return Comparison(model=model.name, cards=estimates, warnings=left_out)
