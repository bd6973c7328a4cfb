"""The configurations that `plan` considers."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.options.layering import with_model_defaults
from vramfit.options.targets import DEFAULT_SWITCHES, SWITCHES
from vramfit.result import Grid
from vramfit.run.job import Job

MAX_POINTS = 100_000
_LONGEST = 32768
_PRACTICAL_LENGTH, _PRACTICAL_RANK = 256, 8


def is_practical(grid: Grid, job: Job, rank: int, length: int) -> bool:
    run = job.run
    embedding_alone = run.lora_embed and not (run.lora_attn or run.lora_mlp)
    return (
        (length >= _PRACTICAL_LENGTH or "sequence_len" in grid.chosen)
        and (not 0 < rank < _PRACTICAL_RANK or "lora_r" in grid.chosen)
        and (not embedding_alone or "lora_targets" in grid.chosen or {"lora_attn", "lora_mlp"} <= grid.chosen)
    )


def doublings(least: int, most: int) -> tuple[int, ...]:
    """`least`, twice that, and so on, ending with `most` itself."""
    return tuple(dict.fromkeys((*(least << step for step in range((most // least).bit_length())), most)))


def length_limit(model: Model) -> int:
    if model.spec:
        return model.spec.max_length
    config = model.config or {}
    limit = (config.get("text_config") or config).get("max_position_embeddings")
    return limit if isinstance(limit, int) and limit > 0 else _LONGEST


def _switch_choices(model: Model, swept: Mapping[str, tuple[Any, ...]], fixed: Mapping[str, Any]) -> list[Any]:
    # Each choice of targets costs the tracer more traces, so there only the user's choices are swept.
    traced = model.spec is None or fixed.get("engine") == "trace"
    sweeps_all = not traced and "lora_targets" not in fixed and fixed.get("method") != "full"
    options = {name: swept.get(name, (True, False)) for name in SWITCHES if sweeps_all or name in swept}
    choices = [dict(zip(options, values, strict=True)) for values in product(*options.values())]
    # The usual recipe first. If the user turned all three off, that choice stays, to be refused by name.
    choices.sort(key=lambda each: (each.get("lora_embed", False), not each.get("lora_attn"), not each.get("lora_mlp")))
    return [each for each in choices if any((DEFAULT_SWITCHES | each).values())] or choices


def _distinct_jobs(model: Model, choices: list[dict[str, Any]]) -> tuple[Job, ...]:
    """One job for each distinct set of targets. A refused choice is skipped, unless it is the first."""
    jobs = [prepare(model, choices[0])]
    for options in choices[1:]:
        with suppress(VramfitError):
            job = prepare(model, options)
            if not job.run.lora_targets or all(job.run.lora_targets != other.run.lora_targets for other in jobs):
                jobs.append(job)
    return tuple(jobs)


def grid_of(model: Model, given: Mapping[str, Any]) -> Grid:
    """`given` comes from `parse_options(..., sweep=True)`."""
    options = with_model_defaults(model, given)
    fixed = {name: value for name, value in options.items() if not RUN_OPTIONS[name].swept}
    swept = {
        name: value if isinstance(value, tuple) else (value,) for name, value in options.items() if name not in fixed
    }
    # One value of each list goes through `prepare`, so that a rank for full training is refused.
    first = {name: values[0] for name, values in swept.items() if name not in SWITCHES}
    jobs = _distinct_jobs(model, [fixed | first | switches for switches in _switch_choices(model, swept, fixed)])
    grid = Grid(
        jobs,
        ranks=tuple(sorted(swept.get("lora_r", doublings(1, 128) if jobs[0].run.lora_r else (0,)))),
        lengths=tuple(sorted(swept.get("sequence_len", doublings(16, min(length_limit(model), _LONGEST))))),
        batches=tuple(sorted(swept.get("batch_size", doublings(jobs[0].run.batch_size, 64)))),
        chosen=frozenset(options),
    )
    points = len(jobs) * len(grid.ranks) * len(grid.lengths) * len(grid.batches)
    if points > MAX_POINTS:
        raise VramfitError(
            f"These lists make {points:,} configurations, and the limit is {MAX_POINTS:,}. "
            "Shorten --lora-r, --sequence-len or --batch-size."
        )
    return grid
