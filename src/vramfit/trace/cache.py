"""Traces kept on disk. An entry that is not exactly what was written for its key is ignored."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vramfit.errors import VramfitError
from vramfit.files import read_text, replace_text
from vramfit.memory.timeline import Dim, Kind, Point, Section, Timeline
from vramfit.releases.environment import importable
from vramfit.run.job import Job
from vramfit.trace.document import config_document
from vramfit.units import MIB

FORMAT = 1
VARIABLE = "VRAMFIT_CACHE_DIR"
MAX_ENTRIES = 512
_MAX_ENTRY_BYTES = 256 * MIB
# These only say what a timeline is replayed against. Kernels follow the card's capability, not its name.
_IRRELEVANT = (
    *("gpu", "test_set_gpu_mem_capacity", "headroom", "expandable_segments", "platform", "engine"),
    *("dataset", "tokenizer", "keep_thinking", "full_rows", "epochs", "price", "effective_batch"),
)

_in_memory: dict[Path, Timeline] = {}  # a plan asks for each row twice, and the disk may be read-only
_MOST_IN_MEMORY = 64


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen)) / "traces"
    usual = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": "~/Library/Caches"}.get(sys.platform)
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache")) / "vramfit" / "traces"


@cache
def _own_code() -> str:
    """A change to vramfit makes its traces stale, whatever its version says."""
    package = Path(__file__).parents[1]
    folders = ("trace", "run", "trainers", "options", "releases", "memory")
    sources = [path for folder in folders for path in package.glob(f"{folder}/**/*.py")]
    return sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def key_of(job: Job, short_start: bool) -> str:
    options = {name: value for name, value in vars(job.run).items() if name not in _IRRELEVANT}
    options["point"] = job.point
    # Remote code can change under the same config, so its traces are good for this process only.
    remote = job.run.trust_remote_code and "auto_map" in config_document(job) and (job.model.origin, _this_process())
    spec = job.model.spec
    model = dict(config_document(job)), remote, spec and (spec.prequantized, spec.checkpoint_dtype)
    facts = [FORMAT, _own_code(), importable(), model, options, job.capacity.capability, short_start]
    return sha256(json.dumps(facts, default=str).encode()).hexdigest()


@cache
def _this_process() -> str:
    return os.urandom(16).hex()


def _seal(key: str, body: str) -> str:
    return f"vramfit trace {FORMAT} {sha256((key + body).encode()).hexdigest()}"


def _remember(path: Path, timeline: Timeline) -> Timeline:
    if len(_in_memory) >= _MOST_IN_MEMORY:
        del _in_memory[next(iter(_in_memory))]
    _in_memory[path] = timeline
    return timeline


def load(key: str) -> Timeline | None:
    path = folder() / f"{key}.trace"
    if path in _in_memory:
        return _in_memory[path]
    try:
        seal, _, body = read_text(path, _MAX_ENTRY_BYTES).partition("\n")
    except VramfitError:
        return None
    return _remember(path, _decoded(json.loads(body))) if seal == _seal(key, body) else None


def store(key: str, timeline: Timeline) -> None:
    """A cache that cannot be written costs time, not the answer."""
    path = folder() / f"{key}.trace"
    _remember(path, timeline)
    body = json.dumps(_encoded(timeline), separators=(",", ":"))
    with suppress(OSError, VramfitError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, f"{_seal(key, body)}\n{body}")
        entries = list(path.parent.glob("*.trace"))
        if len(entries) > MAX_ENTRIES:
            for oldest in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:-MAX_ENTRIES]:
                oldest.unlink()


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
