"""A live trainer's run, with all that `check` does for a training file."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramfit.documents.document import Document, Node
from vramfit.documents.edit import Edits
from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.errors import VramfitError
from vramfit.estimator import paddings, timeline_of
from vramfit.gpus.capacity import capacity_for
from vramfit.options.objectives import ON_THE_CARD
from vramfit.readers.live.gathered import Gathered, plain
from vramfit.readers.live.launch import device_map_of, launcher_of
from vramfit.readers.live.state import room_for
from vramfit.readers.training_file import TrainingFile
from vramfit.releases.environment import importable
from vramfit.releases.versions import Request, answer
from vramfit.run.job import Job
from vramfit.run.parallel.placement import is_placed_as
from vramfit.search.fixes.advice import Change, Variant
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.launch.configs import LauncherConfigs
from vramfit.trainers.python.keywords import PYTHON
from vramfit.trainers.python.script import script_of


def _document(name: str, values: dict[str, Any], places: Mapping[str, str]) -> Document:
    return Document(Path(name), "", Node("flow", values, 0, 0, 1, 0), False, (), places=places)


class LiveTrainer(TrainingFile):
    def __init__(self, trainer: Any, flags: Mapping[str, Any], overrides: Sequence[str] = ()) -> None:
        # This interpreter's releases, whichever environment is activated.
        running = Request(base="installed", prefix=sys.prefix, present=tuple(importable().items()))
        flags = {"versions": answer(running, "transformers"), **flags}
        self._found = found = Gathered(trainer, flags, overrides)
        half = capacity_for(flags.get("gpu"), flags.get("test_set_gpu_mem_capacity")).half_dtype
        document = _document(type(trainer).__name__, found.values, found.places)
        launcher = launcher_of(trainer)
        launchers = LauncherConfigs(_document("the launcher", plain(launcher), {}) if launcher else None)
        config_format = script_of(found.record, half).format
        if flags.get("trainer", found.record) not in (found.record, *config_format.hosts):
            raise VramfitError(f"trainer={flags['trainer']!r} contradicts {document.path}.")
        # What the trainer would refuse, it has not.
        self._accepted: list[str] | None = None
        super().__init__(document, config_format, found.model, flags, launchers, {}, reads_data=False)
        self._compare_parameters()
        self._compare_placement()

    def _read(self, options: Mapping[str, Any]) -> tuple[Reading, Edits]:
        reading, edits = super()._read(options)
        found, keys = self._found, Keys.of(self.document, self.trainer.conversion)
        self._accepted = reading.rejected if self._accepted is None else self._accepted
        reading.rejected = [each for each in reading.rejected if each not in self._accepted]
        reading.doubts += found.doubts
        # A change of method or type loads the model anew, and then the trainer's defaults hold.
        casts = {} if {"method", "dtype"} & {*options} else found.live.casts(reading.known("method"))
        for name, value in (casts | found.options | _of_the_environment()).items():
            if name not in options:
                reading.take(name, keys, name, value)
        return reading, edits

    def _job(self, reading: Reading, flags: Mapping[str, Any]) -> Job:
        job, found = super()._job(reading, flags), self._found
        capacity = job.capacity
        if capacity.origin == "measured":
            capacity = room_for(found.trainer, capacity, holds_vllm=job.run.generation in ON_THE_CARD)
        elif capacity.free_bytes:  # adapters that are switched off, such as DPO's copy for its reference
            spare_bytes = sum(each.size * each.item_bytes for each in found.live.spare)
            capacity = replace(capacity, free_bytes=max(1, capacity.free_bytes - spare_bytes))
        is_measured = not {"dataset", "sequence_len"} & {*self.flags}
        return replace(job, capacity=capacity, data=found.rows.lengths if is_measured else job.data)

    def _compare_parameters(self) -> None:
        """Whatever was done to the model that its configs do not say shows in these counts."""
        if {"method", "lora_r", "lora_targets", "modules_to_save"} & {*self.flags}:
            return
        timeline, weights = timeline_of(paddings(self.job)[0]), self._found.live.weights
        trained = sum(each.size for each in weights if each.is_trained)
        loaded = sum(each.size for each in weights if "lora_" not in each.name and "modules_to_save" not in each.name)
        counted = timeline.trainable_parameters.at(self.job.point)
        doubts = list(_excess(parameters=(loaded, timeline.parameters), trainable_parameters=(trained, counted)))
        self._found.doubts += doubts
        self.job = replace(self.job, doubts=(*self.job.doubts, *doubts))
        if trained < counted:
            words = f"Only {trained:,} of the {counted:,} parameters that are counted train, so the estimate errs high."
            self.reading.warnings.append(words)

    def _compare_placement(self) -> None:
        """A loaded model keeps its device map, but not the arguments that it was made from."""
        job, real = self.job, device_map_of(self._found.trainer)
        if real and job.run.strategy == "split" and not is_placed_as(job, real):
            reason = "The model's layers are not where the estimate has them. Pass the device_map and max_memory"
            doubt = Doubt("device_map", f"{reason} that it was loaded with, as in max_memory=['10GiB', '14GiB'].")
            self._found.doubts.append(doubt)
            self.job = replace(job, doubts=(*job.doubts, doubt))

    @property
    def fills_rows(self) -> bool:
        """Rows that were measured, or that no limit cuts, cannot be hoped shorter."""
        return bool(self._found.rows.longest) or super().fills_rows

    def vary(self, change: Change) -> Variant | None:
        if change.get("trainer", self.trainer.name) != self.trainer.name:
            return None
        variant = super().vary(change)
        return variant and replace(variant, lines=tuple(f"{k}={v!r}" for k, v in PYTHON.fix(change).items()))


def _excess(**counts: tuple[int, int]) -> Iterator[Doubt]:
    for name, (real, counted) in counts.items():
        if real > counted:
            what = name.replace("_", " ")
            yield Doubt(name, f"The model has {real:,} {what}, and its configs account for only {counted:,}.")


def _of_the_environment() -> dict[str, bool]:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return {"expandable_segments": True} if any("expandable_segments:True" in each for each in settings) else {}
