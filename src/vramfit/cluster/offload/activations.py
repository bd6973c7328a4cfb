"""The peak of everything but the model's states, read off the peak model's timeline."""

from vramfit.estimator import paddings, timeline_of
from vramfit.memory.peaks import pricer_of
from vramfit.run.job import Job

_IN_CHUNKS = ("weights", "gradients", "optimizer")


def _peak_bytes(job: Job) -> int:
    timeline = timeline_of(job)
    pricer = pricer_of(timeline)
    sizes = [
        0 if kind.category in _IN_CHUNKS else size
        for kind, size in zip(timeline.kinds, pricer.sizes(job.point), strict=True)
    ]
    highs = pricer.highs(pricer.step, sizes, pricer.resident_bytes(sizes))
    # The update runs a chunk at a time, without the temporaries of torch's optimizer.
    return max(high for section, high in highs if section.window != "optimizer_step")


def activation_peak_bytes(job: Job) -> int:
    """Activations, their gradients, temporaries and workspaces. `job` is full training on one GPU."""
    return max(map(_peak_bytes, paddings(job)))
