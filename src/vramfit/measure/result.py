"""What `vramfit measure` finds. Sizes are bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from vramfit.options.declared import Run
from vramfit.result import Verdict

STEPS = 3
LOADING, TRAINING, EVALUATION = "loading", "training", "evaluation"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    model: str
    run: Run
    device: Literal["cuda", "cpu"]
    outcome: Literal["ok", "oom"]
    failed_in: str | None  # the phase that ran out of memory
    verdict: Verdict | None  # as predicted; None on the CPU
    predicted_bytes: Mapping[str, int]  # by phase
    measured_bytes: Mapping[str, int]  # after running out of memory, the highest until then
    predicted_reserved_bytes: int | None
    measured_reserved_bytes: int | None
    predicted_step_seconds: float | None  # None on the CPU, and for a card that is not in the table
    measured_step_seconds: float | None  # of the last update; None where accumulation was cut short
    compile_mode: str | None
    warnings: tuple[str, ...]
