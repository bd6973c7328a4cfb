"""Traces kept on disk."""

import json
import os
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vramfit import disk_cache
from vramfit.memory.timeline import Dim, Kind, Point, Section, Timeline
from vramfit.options.declared import DATA_OPTIONS
from vramfit.releases.environment import importable
from vramfit.run.job import Job
from vramfit.trace.document import config_document

FORMAT = 1
MAX_ENTRIES = 512
# These only say what a timeline is replayed against. Kernels follow the card's architecture, not its name.
_IRRELEVANT = (
    *("gpu", "test_set_gpu_mem_capacity", "headroom", "expandable_segments", "platform", "engine"),
    *(*DATA_OPTIONS, "effective_batch"),
)

_in_memory: dict[Path, Timeline] = {}  # a plan asks for each row twice, and the disk may be read-only
_MOST_IN_MEMORY = 64


def folder() -> Path:
    return disk_cache.folder("traces")


def _own_code() -> str:
    return disk_cache.code_digest("trace", "run", "trainers", "options", "releases", "memory")


def key_of(job: Job, short_start: bool) -> str:
    options = {name: value for name, value in vars(job.run).items() if name not in _IRRELEVANT}
    options["point"] = job.point
    # Remote code can change under the same config, so its traces are good for this process only.
    remote = job.run.trust_remote_code and "auto_map" in config_document(job) and (job.model.origin, _this_process())
    spec = job.model.spec
    model = dict(config_document(job)), remote, spec and (spec.prequantized, spec.checkpoint_dtype)
    facts = [
        FORMAT,
        _own_code(),
        importable(),
        model,
        options,
        job.capacity.architecture,
        short_start,
    ]
    return sha256(json.dumps(facts, default=str).encode()).hexdigest()


@cache
def _this_process() -> str:
    return os.urandom(16).hex()


def _remember(path: Path, timeline: Timeline) -> Timeline:
    if len(_in_memory) >= _MOST_IN_MEMORY:
        del _in_memory[next(iter(_in_memory))]
    _in_memory[path] = timeline
    return timeline


def load(key: str) -> Timeline | None:
    path = folder() / f"{key}.trace"
    if path in _in_memory:
        return _in_memory[path]
    saved = disk_cache.load(path)
    return _remember(path, _decoded(saved)) if saved else None


def store(key: str, timeline: Timeline) -> None:
    path = folder() / f"{key}.trace"
    _remember(path, timeline)
    disk_cache.store(path, _encoded(timeline), MAX_ENTRIES)


def _encoded(timeline: Timeline) -> dict[str, Any]:
    phases = timeline.loading, timeline.first_step, timeline.step
    numbers = {section: index for index, section in enumerate(dict.fromkeys(s for phase in phases for s in phase))}
    return {
        "kinds": timeline.kinds,
        "sections": [(section.window, section.events, section.empties_cache) for section in numbers],
        "phases": [[numbers[section] for section in phase] for phase in phases],
        "parameters": timeline.parameters,
        "trainable_parameters": timeline.trainable_parameters.at(Point(0, 0, 0)),
        "warm_up_bytes": timeline.warm_up_bytes,
        "warnings": timeline.warnings,
    }


def _decoded(saved: dict[str, Any]) -> Timeline:
    sections = [Section(window, list(map(tuple, events)), empties) for window, events, empties in saved["sections"]]
    loading, first_step, step = ([sections[number] for number in phase] for phase in saved["phases"])
    trainable = int(saved["trainable_parameters"])
    return Timeline(
        [Kind(label, tuple(shape), *rest) for label, shape, *rest in saved["kinds"]],
        loading,
        first_step,
        step,
        saved["parameters"],
        Dim(lambda _: trainable),
        saved["warm_up_bytes"],
        tuple(saved["warnings"]),
    )
