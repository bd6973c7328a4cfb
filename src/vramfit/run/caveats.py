"""Warnings that follow from a run's options alone."""

from vramfit.run.job import Job


def caveats(job: Job) -> list[str]:
    run, spec = job.run, job.model.spec
    found = [*job.model.warnings, *run.versions.notices()]
    if spec and run.sequence_len > spec.max_length:
        found.append(f"{run.sequence_len:,} tokens is past the {spec.max_length:,} that {spec.name} was built for.")
    if job.capacity.capability < (8, 0) and "bf16" in (run.dtype, run.autocast, run.compute_dtype):
        found.append(f"{run.gpu} has no native bf16: it is emulated, and attention falls back to the math kernel.")
    return found
