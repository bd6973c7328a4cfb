"""What --oom says beyond the options: this run has failed once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vramfit.doubt import Doubt
from vramfit.estimator import assess
from vramfit.memory.peaks import pricer_of
from vramfit.oom.diagnosis import named_by_frames
from vramfit.oom.message import Message
from vramfit.result import Estimate
from vramfit.units import format_bytes

_MOST_TOKENS = 2**22
_NEAR_ENOUGH = 0.9


class Size(NamedTuple):
    options: dict[str, int]
    words: str


def inferred_size(message: Message, estimate: Estimate, given: Mapping[str, Any]) -> Size | None:
    """The length and batch that were not given, where the assumed ones are too small to make the failed request.

    Of the tensors that the traceback could end in, the largest that grows with the number of tokens is the likeliest.
    """
    job, timeline, point = estimate.workings.job, estimate.workings.timeline, estimate.workings.point
    sizes, doubled = (pricer_of(timeline).sizes(each) for each in (point, point._replace(length=2 * point.length)))
    named = named_by_frames(message, timeline)
    growing = [kind for kind in named if 1.9 * sizes[kind] < doubled[kind] < 2.1 * sizes[kind]]
    if not growing or job.data or {"sequence_len", "batch_size"} <= given.keys():
        return None
    kind, assumed = max(growing, key=sizes.__getitem__), point.batch * point.length
    per_token = sizes[kind] / assumed
    tokens = round(message.requested_bytes / per_token)
    # The message rounds its sizes, and people choose round lengths.
    if abs(128 * round(tokens / 128) * per_token - message.requested_bytes) <= message.rounding_bytes:
        tokens = 128 * round(tokens / 128)
    if not assumed < tokens <= _MOST_TOKENS:
        return None
    limit = point.length if "sequence_len" in given else job.model.spec.max_length if job.model.spec else tokens
    batch = point.batch if "batch_size" in given else -(-tokens // limit)
    length = min(limit, -(-tokens // batch))
    inferred_bytes = pricer_of(timeline).sizes(point._replace(batch=batch, length=length))[kind]
    if inferred_bytes < _NEAR_ENOUGH * message.requested_bytes:  # such as a tile, which stops growing
        return None
    options = {name: value for name, value in (("batch_size", batch), ("sequence_len", length)) if name not in given}
    return Size(
        options,
        f"If the request for {format_bytes(message.requested_bytes)} was for {timeline.kinds[kind].label}, a batch had "
        f"about {tokens:,} tokens. So {batch:,} × {length:,} is estimated; -b and -s give your own.",
    )


def held_to_the_failure(estimate: Estimate, message: Message, given: Mapping[str, Any]) -> Estimate:
    """An estimate that survives in the memory which the run died in has missed something."""
    job = estimate.workings.job
    if not estimate.workings.survives:
        return estimate
    if message.capacity_bytes and message.capacity_bytes < (job.capacity.free_bytes or 0):
        # The user asks about a larger card, which is a fair question once the failure is explained.
        as_it_ran = replace(job, capacity=replace(job.capacity, free_bytes=message.capacity_bytes))
        if not assess(as_it_ran).workings.survives:
            return estimate
    missing = [flag for name, flag in {"sequence_len": "-s", "batch_size": "-b"}.items() if name not in given]
    reason = "This run ran out of memory, and the estimate for these settings does not."
    if missing:
        reason += f" Give the run's {' and '.join(missing)}, and its other settings."
    else:
        reason += " Compare them with the run's own."
    return assess(replace(job, doubts=(*job.doubts, Doubt("oom", reason))))
