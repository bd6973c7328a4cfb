"""Chooses what the user left open: the length, and the strategy that is fastest there.

`plan`, `compare` and the overview all take their run from here, so they agree on it.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from vramfit.errors import VramfitError
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.options.layering import with_model_defaults
from vramfit.options.objectives import ON_THE_CARD, RUN_LENGTH
from vramfit.options.targets import DEFAULT_SWITCHES
from vramfit.run.sampling import generation_of
from vramfit.search.grid import doublings, length_limit
from vramfit.search.recipe import SHORTEST_USEFUL_LENGTH, known_capacity
from vramfit.search.setup import EFFECTIVE_BATCH, Row, Setup, setups_of
from vramfit.search.strategies import REPLICATED, offloads, open_strategies, weights_could_fit
from vramfit.units import round_up

USUAL_LENGTH = 2048
METHODS = ("qlora", "lora", "full")
COMPARED_TRAINERS = ("transformers", "trl", "axolotl", "unsloth")
# Where the trainer is open, the overview tries the leanest, and `compare` those whose defaults train alike.
LEAN_TRAINERS, EQUAL_TRAINERS = ("trl", "unsloth"), ("trl", "axolotl")
_USUAL = {"lora_r": 16, **DEFAULT_SWITCHES}
_SHORTEST_ROW, _MOST_ROWS, _LENGTH_STRIDE = 512, 64, 64
_HELD_SHARE = 0.99  # of a data set's samples
_WORTH_AN_ENGINE = 0.85  # of DDP's time. Predicted times are too rough to give up DDP for less.


def _slowness(row: Row) -> float:
    is_plain = row.job.run.strategy == REPLICATED["strategy"]
    return row.seconds_a_token() * (_WORTH_AN_ENGINE if is_plain else 1)


class Planner:
    """`given` holds parsed options, of which the swept ones may be tuples."""

    def __init__(self, model: Model, given: Mapping[str, Any], *, smallest_batch: bool = False) -> None:
        options = with_model_defaults(model, given)
        self.lists = {
            name: sorted(value) if isinstance(value, tuple) else [value]
            for name, value in options.items()
            if RUN_OPTIONS[name].swept
        }
        self.named_lengths: Sequence[int] = self.lists.get("sequence_len", ())
        if len(self.named_lengths) > _MOST_ROWS:
            raise VramfitError(
                f"A recommended plan has at most {_MOST_ROWS} lengths. Name fewer, or add --sort tokens."
            )
        self.options = {name: value for name, value in options.items() if name not in self.lists}
        # Of several ranks or switches, the nearest to the usual one.
        for name in self.lists.keys() & _USUAL:
            self.options[name] = min(self.lists[name], key=lambda value: abs(value - _USUAL[name]))
        if self.named_lengths:
            self.options["sequence_len"] = self.named_lengths[0]
        if "grad_accum" not in options:
            self.options.setdefault("effective_batch", EFFECTIVE_BATCH)
        if generation_of(options) in ON_THE_CARD:  # or vLLM wants cache for the model's whole context
            self.options.setdefault("vllm_max_model_length", RUN_LENGTH)
        setups = setups_of(model, self.options, open_strategies(options), self.lists.get("batch_size", ()))
        for each in setups if smallest_batch else ():
            each.batches = each.batches[:1]
        self.job = setups[0].job
        known_capacity(self.job)
        if "completion_len" in options and not self.named_lengths:
            self.named_lengths = [self.job.run.sequence_len]
        self._all, self.setups = setups, [each for each in setups if weights_could_fit(each.job)]

    @property
    def _held_length(self) -> int | None:
        """The length that holds nearly all the data. A data set of prompts says nothing of the completions."""
        data = self.job.data
        return (data.with_unused or data).quantile(_HELD_SHARE) if data and not self.job.objective.generates else None

    @property
    def limit(self) -> int:
        """No row is longer than the model's context, or than the data can fill."""
        job, limit = self.job, length_limit(self.job.model)
        if job.data and not (job.run.packing or job.preparation.fills_rows or job.objective.generates):
            return min(limit, (job.data.with_unused or job.data).longest)
        return limit

    def lengths_up_to(self, longest: int) -> Sequence[int]:
        """With sampling, it is the completion's length that doubles."""
        prompt = self.job.run.prompt_len or 0
        room = longest - prompt
        return [prompt + each for each in doublings(min(_SHORTEST_ROW, room), room)] if room > 0 else []

    def wanted_lengths(self) -> list[int]:
        """The lengths that do the job that was asked for, the usual one first."""
        lengths = self.named_lengths or self.lengths_up_to(self.limit) or [self.job.run.sequence_len]
        if (held := self._held_length) is None:
            return [next((each for each in reversed(lengths) if each <= USUAL_LENGTH), lengths[0])]
        usual = next((each for each in lengths if each >= held), lengths[-1])
        return [usual] if self.named_lengths else sorted({usual, min(usual, round_up(held, _LENGTH_STRIDE))})[::-1]

    def fastest(self, length: int, setups: Sequence[Setup]) -> Row | None:
        """Times take no replay, so the candidates are replayed in the order of their speed until one survives."""
        if not setups[1:]:
            return next((row for each in setups for row in each.candidates(length) if row.survives()), None)
        # Nothing sends less between the GPUs than DDP, so an engine can gain only by a larger batch.
        plain = self.fastest(length, [each for each in setups[:1] if each.job.run.strategy == REPLICATED["strategy"]])
        if plain:
            at_best = min(
                plain._replace(point=plain.point._replace(batch=n)).seconds_a_token() for n in plain.setup.batches
            )
            if _slowness(plain) <= at_best:
                return plain
        return next(
            filter(Row.survives, heapq.merge(*(each.candidates(length) for each in setups), key=_slowness)), None
        )

    def first_to_fit(self, lengths: Sequence[int], *, may_offload: bool = True) -> Row | None:
        """Offloading is the last resort."""
        for offloading in (False, True) if may_offload else (False,):
            setups = [each for each in self.setups if offloads(each.job) == offloading]
            if row := next(filter(None, (self.fastest(length, setups) for length in lengths)), None):
                return row
        return None

    def recommended(self) -> Row | None:
        """Where nothing asks for a length and there are strategies to choose from, a shorter row beats offloading."""
        lengths = self.wanted_lengths()
        if self._all[1:] and not (self.named_lengths or self._held_length):
            lengths = [*reversed(self.lengths_up_to(lengths[0]))]
        return self.first_to_fit(lengths)

    @property
    def shortest_useful(self) -> int:
        return (self.job.run.prompt_len or 0) + min(SHORTEST_USEFUL_LENGTH, length_limit(self.job.model))

    def falls_short(self, row: Row | None) -> bool:
        """Whether, with the length left open, there is no row or it cuts more than a little of the data."""
        return not self.named_lengths and (row is None or row.point.length < min(self._held_length or 0, self.limit))

    def smallest(self, length: int | None = None) -> Row:
        """The smallest batch under the strategy that needs the least, by default at the shortest length of any use."""
        length = length or (self.named_lengths or [self.shortest_useful])[0]
        rows = [each.smallest(length) for each in self.setups or self._all[-1:]]
        return min(rows, key=lambda row: row.recipe.trial(row.point).least_bytes) if rows[1:] else rows[0]
