"""A resolved run with its trainer's rules: all that an engine needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vramfit.data.lengths import Lengths, Preparation
from vramfit.doubt import Doubt
from vramfit.memory.timeline import Point
from vramfit.models.model import Model
from vramfit.options.objectives import ADAPTIVE_LOSS, Objective
from vramfit.options.workload import Workload
from vramfit.releases.behaviours import Behaviours
from vramfit.run.images import image_tokens
from vramfit.trainers import trainer_named
from vramfit.trainers.record import Cast, Trainer
from vramfit.units import round_up

_SIZES = ("batch_size", "sequence_len", "lora_r", "prompt_len", "completion_len")


@dataclass(frozen=True)
class Job(Workload):
    doubts: tuple[Doubt, ...] = ()  # raised while reading the user's file; `raised_by` adds the rest
    notes: tuple[str, ...] = ()  # what the trainer quietly changes
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the options that it was resolved from

    @property
    def trainer(self) -> Trainer:
        return trainer_named(self.run.trainer)

    @property
    def preparation(self) -> Preparation:
        said: dict[str, Any] = {"keeps_thinking": self.run.keep_thinking, "fills_rows": self.run.full_rows}
        return replace(self.trainer.preparation(self), **{name: on for name, on in said.items() if on is not None})

    @property
    def point(self) -> Point:
        return self.collated(Point(self.run.batch_size, self.run.sequence_len, self.run.lora_r or 0))

    def collated(self, point: Point) -> Point:
        """The largest batches that the collator can make within this batch size and length."""
        run, limit = self.run, point.length
        data = self._deciding(self.data, limit)
        batch = min(point.batch, data.samples) if data else point.batch
        length = eval_length = self._row_length(data, batch, limit)
        if run.eval_batch_size:
            held_out = None if run.full_eval_rows else self._deciding(self.eval_data or self.data, limit)
            eval_length = self._row_length(held_out, run.eval_batch_size, limit)
        if run.engine == "trace":  # which runs both at one length
            return Point(batch, max(length, eval_length), point.rank)
        return Point(batch, length, point.rank, 0 if eval_length == length else eval_length)

    def _deciding(self, data: Lengths | None, limit: int) -> Lengths | None:
        """None where rows may be full whatever the samples. A longer text may be split into many rows."""
        if data is None or self.objective.generates or self.preparation.fills_rows:
            return None
        return None if data.shape == "text" and data.longest > limit else data

    def _row_length(self, data: Lengths | None, batch: int, limit: int) -> int:
        if data is None:
            length = limit
        elif self.run.packing:
            length = min(limit, data.tokens_of_longest(limit, limit))
        elif self.run.padding_free:  # one row of the longest samples
            length = -(-data.tokens_of_longest(batch, limit) // batch)
        else:
            length = min(limit, data.longest + image_tokens(self))
        if self.run.images:  # truncating image tokens fails the run, so the sequence must hold them all
            length = max(length, image_tokens(self) + self.run.images + 1)
        length = max(length, (self.run.prompt_len or 0) + 1)
        return round_up(length, self.run.pad_to_multiple_of or self.trainer.pads_to_multiple(self))

    def casts_before_adapters(self) -> Iterator[Cast]:
        yield from self.trainer.casts_before_adapters(self)
        if self.run.upcast_norms:
            yield Cast(lambda each: each.role == "norm", "fp32")

    def casts_after_adapters(self) -> Iterator[Cast]:
        yield from self.trainer.casts_after_adapters(self)
        if dtype := self.run.saved_modules_dtype:
            yield Cast(lambda each: each.trained and each.role not in ("adapter", "magnitude"), dtype)

    def at(self, point: Point) -> "Job":
        run = replace(self.run, batch_size=point.batch, sequence_len=point.length, lora_r=point.rank or None)
        if run.prompt_len:
            run = replace(run, completion_len=max(1, point.length - run.prompt_len))
        if self.run.vllm_max_model_length == self.run.sequence_len:
            run = replace(run, vllm_max_model_length=point.length)
        sizes = {name: size for name in _SIZES if (size := getattr(run, name))}
        return replace(self, run=run, given={**self.given, **sizes})

    @property
    def follows_capacity(self) -> bool:
        """Whether the size of some tensors depends on the card's memory."""
        return self.run.loss == ADAPTIVE_LOSS or self.run.vllm_share is not None or self.run.strategy == "split"

    @property
    def lengths_vary(self) -> bool:
        return self.run.padded is not False

    @property
    def evaluation_uses_cache(self) -> bool:
        """Checkpointing turns the cache off only in training."""
        if not self.run.checkpointing:
            return self.run.use_cache
        return leaves_cache_on(self.model, self.trainer, self.objective, self.behaviours)


def leaves_cache_on(model: Model, trainer: Trainer, objective: Objective, behaviours: Behaviours) -> bool:
    wanted = objective.supervised and (model.spec is None or model.spec.use_cache)
    return wanted and not trainer.turns_cache_off(behaviours)
