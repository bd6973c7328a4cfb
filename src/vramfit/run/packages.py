"""The packages whose releases bear on a run, and the doubts that their releases raise."""

from dataclasses import fields, replace
from typing import Any

from vramfit.doubt import Doubt
from vramfit.options.declared import WITHOUT_ENGINE, Run
from vramfit.options.objectives import OBJECTIVES
from vramfit.releases import liger
from vramfit.releases.behaviours import behaviours_of
from vramfit.releases.dates import RELEASES
from vramfit.releases.environment import importable
from vramfit.run.job import Job
from vramfit.trainers import trainer_named

_RUN_BY_THE_TRACER = ("transformers", "peft", "trl", "bitsandbytes")  # torch's kernels are imitated


def packages_of(run: Run) -> list[str]:
    unused = {
        "peft": run.method == "full",
        "trl": not trainer_named(run.trainer).uses_trl_loss
        and OBJECTIVES[run.task].supervised
        and run.loss in ("full", "liger"),
        "bitsandbytes": not run.quant and "bit" not in run.optimizer,
        "accelerate": run.strategy in WITHOUT_ENGINE,
        "deepspeed": not run.strategy.startswith("zero"),
        "liger": not run.liger and run.loss != "liger",
    }
    return [package for package in run.versions.packages() if not unused.get(package)]


def release_doubts(job: Job) -> list[Doubt]:
    used = packages_of(job.run)
    found = [
        Doubt(package, f"{cause}. Upgrade it, or name the run's release with --versions installed,{package}=X.Y.")
        for package, cause in job.run.versions.replaced
        if package in used
    ]
    # A new minor release is taken to be like the last. A new major one may change anything, and Trainer runs on
    # accelerate even where none of its known releases differ.
    found += [
        Doubt("versions", f"{package} {version} is a major release that vramfit does not know. Upgrade vramfit.")
        for package, version in job.run.versions.unknown_majors(
            used if job.trainer.bare_loop else [*used, "accelerate"]
        ).items()
    ]
    if job.trainer.rewrites_libraries and (conflict := job.run.versions.conflict(used)):
        found.append(Doubt("versions", f"{conflict} Name releases that go together."))
    return found + _looped_experts(job) + (_untraced_releases(job, used) if job.run.engine == "trace" else [])


def _looped_experts(job: Job) -> list[Doubt]:
    """LigerExperts indexes the stacked weights, so each expert's backward makes a gradient of the whole stack."""
    run, spec, behaviours = job.run, job.model.spec, job.behaviours
    loops = run.liger and behaviours.experts_are_fused and not behaviours.liger_fuses_experts
    if not (loops and spec and liger.patches(spec, run.versions) and liger.replaces_experts(spec)):
        return []
    reason = f"Liger {run.versions.liger} runs the experts one by one, which is not followed. Use 0.8 or later."
    return [Doubt("liger", reason)]


def _untraced_releases(job: Job, used: list[str]) -> list[Doubt]:
    """The tracer runs the libraries that vramfit can import, whatever --versions says."""
    ran: dict[str, Any] = {library: version for library, version in importable().items() if library in RELEASES}
    here, asked = behaviours_of(replace(job.run.versions, **ran)), job.behaviours
    traced = {each.name: each.metadata["library"] for each in fields(here) if each.metadata["traced"]}
    differing = {library for name, library in traced.items() if getattr(here, name) != getattr(asked, name)}
    return [
        Doubt(
            library,
            f"The trace ran the installed {library} {ran[library]}, whose memory use differs from that of "
            f"{getattr(job.run.versions, library)}. Install that release, "
            f"or pass --versions installed,{library}={ran[library]}.",
        )
        for library in _RUN_BY_THE_TRACER
        if library in differing and library in used
    ]
