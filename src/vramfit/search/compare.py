"""`compare`: the plan's recommended run on each of several cards, on the fewest GPUs that take it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vramfit import values
from vramfit.errors import VramfitError, quoted
from vramfit.estimator import prepare
from vramfit.gpus.cards import COMMON_CARDS, counted, find_card
from vramfit.models.model import Model
from vramfit.options.declared import DATA, RUN_OPTIONS
from vramfit.result import Comparison, Estimate
from vramfit.run.job import Job
from vramfit.search.grid import doublings
from vramfit.search.planner import EQUAL_TRAINERS, Planner
from vramfit.search.savings import Change, every_saving, fewest, merged
from vramfit.search.setup import Row
from vramfit.trainers import trainer_named

MOST_GPUS = 64


class Offer(NamedTuple):
    card: str
    gpus: int | None  # None for the fewest that fit


def _offers(value: object) -> tuple[Offer, ...]:
    """Splits at commas only, since a card's name can hold spaces."""
    names = value.split(",") if isinstance(value, str) else values.items(value)
    pairs = (counted(values.text(name)) for name in names if str(name).strip())
    return tuple(dict.fromkeys(Offer(find_card(name).name, count) for name, count in pairs))


def _prices(value: object) -> dict[str, float]:
    """By card. One number alone is under the empty name, and holds for every card."""
    pairs = (
        value.items() if isinstance(value, Mapping) else (each.rpartition("=")[::2] for each in str(value).split(","))
    )
    prices = {name.strip() and _priced_card(name): RUN_OPTIONS["price"].parse(price) for name, price in pairs}
    if "" in prices and not isinstance(value, Mapping) and "," in str(value):
        raise ValueError("name each price's card, as in L4=0.8,H100=2.5.")
    return prices


def _priced_card(name: str) -> str:
    card, count = counted(name)
    if (count or 1) > 1:
        raise ValueError(f"a price is that of one GPU, so give it as {card}=PRICE.")
    return find_card(card).name


COMPARE_OPTIONS = {name: each for name, each in RUN_OPTIONS.items() if name != "test_set_gpu_mem_capacity"} | {
    "gpu": replace(
        RUN_OPTIONS["gpu"],
        parse=_offers,
        metavar="NAMES",
        help="The cards, such as T4,L4,8xH100. A count is kept.",
        default="the common ones",
    ),
    "gpus": replace(RUN_OPTIONS["gpus"], help="The most GPUs to try.", default=str(MOST_GPUS), value=None),
    "price": replace(
        RUN_OPTIONS["price"], parse=_prices, metavar="LIST", help="Of one GPU for an hour: L4=0.8,H100=2.5."
    ),
    **{
        name: replace(RUN_OPTIONS[name], default="as the plan recommends")
        for name in ("sequence_len", "batch_size", "grad_accum", "strategy")
    },
}


def _other_trainers(job: Job) -> Iterator[Change]:
    for name in EQUAL_TRAINERS:
        trainer = trainer_named(name)
        if name != job.run.trainer and job.run.head == "lm" and job.run.task in trainer.objectives:
            yield Change(trainer.title, {"trainer": name})


class _Cards:
    """So many of one card. What the user gave is never changed."""

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        self.model, self.options, self.planner = model, options, Planner(model, options)

    def _planner(self, changes: Sequence[Change]) -> Planner:
        return Planner(self.model, {**self.options, **merged(changes)}) if changes else self.planner

    def _row(self, changes: Sequence[Change], may_offload: bool) -> Row | None:
        with suppress(VramfitError):  # the changes do not go together
            planner = self._planner(changes)
            return planner.first_to_fit(planner.wanted_lengths(), may_offload=may_offload)
        return None

    def fitting(self, *, may_offload: bool) -> tuple[Row, list[Change]] | None:
        """With as few changes as make it fit."""
        job = self.planner.job
        if (row := self._row([], may_offload)) or job.run.engine == "trace":  # each change would cost traces
            return row and (row, [])
        moves = [[each] for each in _other_trainers(job) if each.is_open(self.options)]
        # Plain Trainer is better left than tuned.
        for moved in moves if moves and job.run.trainer not in EQUAL_TRAINERS else [[], *moves]:
            if moved and (row := self._row(moved, may_offload)):
                return row, moved
            with suppress(VramfitError):  # that trainer cannot take the other options
                savings = every_saving(self._planner(moved), self.options)
                if savings and (row := self._row([*moved, *savings], may_offload)):
                    return fewest(row, [*moved, *savings], partial(self._row, may_offload=may_offload))
        return None

    def nearest_miss(self) -> Row:
        return self.planner.smallest(self.planner.wanted_lengths()[-1])


def _on_fewest(model: Model, options: Mapping[str, Any], counts: Sequence[int]) -> tuple[Row, list[Change]]:
    """More GPUs come before offloading. If every count is refused, raises the first refusal."""
    tried, refusals, offloads = [], [], options.get("cpu_offload", "none") != "none"
    for gpus in counts:
        try:
            tried.append(_Cards(model, {**options, "gpus": gpus}))
        except VramfitError as error:
            refusals.append(error)
            continue
        if found := tried[-1].fitting(may_offload=offloads):
            return found
    if not tried:
        raise refusals[0]
    return (None if offloads else tried[-1].fitting(may_offload=True)) or (tried[-1].nearest_miss(), [])


def price_of_a_token(estimate: Estimate) -> float | None:
    run, rate = estimate.run, estimate.tokens_per_second
    return run.price * run.gpus / 3600 / rate if run.price and rate else None


def _cheapest(estimates: Sequence[Estimate]) -> int | None:
    costs = {at: each.cost or price_of_a_token(each) for at, each in enumerate(estimates) if each.verdict == "fits"}
    return min(((cost, at) for at, cost in costs.items() if cost), default=(0, None))[1]


def compare(model: Model, given: Mapping[str, Any], *, verdict_only: bool = False) -> Comparison:
    """`given` holds parsed `COMPARE_OPTIONS`."""
    options = dict(given)
    prices, most = options.pop("price", {}), options.pop("gpus", MOST_GPUS)
    usual = dict.fromkeys((*COMMON_CARDS, *filter(None, prices)))
    offers = options.pop("gpu", None) or [Offer(card, None) for card in usual]
    if strays := [name for name in prices if name and all(name != offer.card for offer in offers)]:
        raise VramfitError(f"--price names {quoted(strays[0])}, which --gpu does not. Add it there.")
    if "dataset" in options:  # a data set that cannot be read is an error, and no reason to leave out a card
        of_data = {name: value for name, value in options.items() if RUN_OPTIONS[name].group == DATA or name == "task"}
        prepare(model, of_data | {"gpu": offers[0].card})

    found, refusals = [], {}
    for card, gpus in offers:
        price = prices.get(card, prices.get(""))
        own = options | {"gpu": card} | ({"price": price} if price else {})
        try:
            row, changes = _on_fewest(model, own, [gpus] if gpus else doublings(1, most))
            chosen = {name: value for name, value in row.options.items() if name not in own}
            found.append((row.estimate(verdict_only=verdict_only), chosen, tuple(each.words for each in changes)))
        except VramfitError as error:
            refusals[card] = error
    if not found:
        raise refusals[offers[0].card]
    estimates, choices, words = zip(*found, strict=True)
    return Comparison(
        model=model.name,
        cards=estimates,
        chosen=choices,
        changes=words,
        cheapest=_cheapest(estimates),
        warnings=tuple(f"{card} is left out: {why}" for card, why in refusals.items()),
    )
