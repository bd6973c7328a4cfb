"""The trace engine's entry points. torch is imported only when a trace has to run."""

from vramfit.memory.timeline import Timeline
from vramfit.run.job import Job


def trace(job: Job, *, cuda: bool = True) -> Timeline:
    """One fresh trace. `job.run.padded` must be settled."""
    from vramfit.trace.tracer import record

    return record(job, cuda=cuda)


def timeline_of(job: Job) -> Timeline:
    return trace(job)
