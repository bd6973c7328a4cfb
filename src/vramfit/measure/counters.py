"""Reads the highest memory, and the time, of each phase of a real run."""

import gc
import os
from time import perf_counter
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, RecordScope

from vramfit.memory.allocator import BLOCK_BYTES
from vramfit.units import round_up

_MARK = "vramfit phase "


def is_out_of_memory(error: BaseException) -> bool:
    """The driver, cuBLAS and bitsandbytes raise plain RuntimeErrors, and torch.compile wraps what it meets."""
    is_itself = any(words in str(error) for words in ("out of memory", "_ALLOC_FAILED"))
    return is_itself or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


class Counter:
    """A context manager. A phase may be entered many times; None begins a stretch that is not counted."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self.reserved_bytes: int | None = None
        self.seconds: dict[str | None, float] = {}  # of each phase's latest stretch
        self.phase: str | None = None
        self._entered = perf_counter()

    def enter(self, phase: str | None) -> None:
        now = perf_counter()
        self.seconds[self.phase] = now - self._entered
        self.phase, self._entered = phase, now

    def _reached(self, phase: str | None, level_bytes: int) -> None:
        if phase:
            self.peaks[phase] = max(self.peaks.get(phase, 0), level_bytes)


class CudaCounter(Counter):
    """torch's own counters. Under a cap, its allocator acts as it does on a card with that much free."""

    def __init__(self, cap_bytes: int | None = None) -> None:
        super().__init__()
        self.cap_bytes = cap_bytes

    def __enter__(self) -> Counter:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if self.cap_bytes:
            torch.cuda.set_per_process_memory_fraction(self.cap_bytes / torch.cuda.mem_get_info()[1])
        return self

    def enter(self, phase: str | None) -> None:
        torch.cuda.synchronize()  # or the clock would stop with kernels still queued
        self._read(phase)

    def _read(self, phase: str | None) -> None:
        self._reached(self.phase, torch.cuda.max_memory_allocated())
        self.reserved_bytes = max(self.reserved_bytes or 0, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        super().enter(phase)

    def __exit__(self, *_: Any) -> None:
        self._read(None)  # after a failed kernel, waiting would raise again and hide the first error


class CpuCounter(Counter):
    """Every storage that torch's CPU allocator hands out, inside kernels too, rounded as CUDA's would be.

    The profiler reports them. A dispatch mode, which the tracer uses, would change what autograd allocates.
    """

    def __enter__(self) -> Counter:
        gc.collect()  # what an earlier count left would be freed during this one
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces its start and its end
        config = torch.autograd.profiler.profile(profile_memory=True).config()
        torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
        torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})
        return self

    def enter(self, phase: str | None) -> None:
        with torch.profiler.record_function(_MARK + (phase or "")):
            super().enter(phase)

    def __exit__(self, *_: Any) -> None:
        phase, level_bytes = None, 0
        for event in sorted(torch.autograd._disable_profiler().events(), key=lambda event: event.start_ns()):
            if event.name() == "[memory]":
                size_bytes = round_up(abs(event.nbytes()), BLOCK_BYTES)
                level_bytes += size_bytes if event.nbytes() > 0 else -size_bytes
            elif event.name().startswith(_MARK):
                phase = event.name().removeprefix(_MARK)
            self._reached(phase, level_bytes)
