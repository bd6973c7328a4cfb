"""The inputs and results of the search for fixes. It works on options; the caller maps them to a trainer's keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vramfit.result import Verdict
from vramfit.run.job import Job

Change = Mapping[str, Any]  # parsed options


@dataclass(frozen=True)
class Variant:
    """A run after a change, and how a user makes that change."""

    job: Job
    settings: Mapping[str, Any] = field(default_factory=dict)  # the trainer's keys, dotted
    launch: tuple[str, ...] = ()  # what those keys cannot say
    flags: Change = field(default_factory=dict)  # the part of the change that vramfit must be told of by flags
    lines: tuple[str, ...] = ()  # in a script, each change with its line
    outside_file: bool = False  # the user has a file, and editing it is not enough


Vary = Callable[[Change], Variant | None]  # None where the trainer cannot make the change


@dataclass(frozen=True, kw_only=True)
class Fix:
    summary: str
    alters_result: bool
    settings: Mapping[str, Any]
    lines: tuple[str, ...]
    launch: tuple[str, ...]
    options: Change
    flags: Change
    verdict: Verdict
    peak_bytes: int
    peak_name: str
    host_bytes: int
    node_host_bytes: int


@dataclass(frozen=True, kw_only=True)
class Advice:
    fixes: tuple[Fix, ...] = ()
    will_not_help: tuple[str, ...] = ()
    smallest_gpu: str | None = None  # that takes the run unchanged
    fewest_gpus: int | None = None  # that take it unchanged, where its file does not say how many there are
    longest_sequence_len: int | None = None
    largest_batch_size: int | None = None
    searched: bool = field(default=False, metadata={"internal": True})  # for fixes, so that none is an answer
