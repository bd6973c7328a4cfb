"""A run that flags describe, and changes to it in its trainer's keys."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.options.layering import layered, with_model_defaults
from vramfit.options.targets import ALL_LINEAR
from vramfit.run.job import Job
from vramfit.run.optimizations import OPTIMIZATIONS
from vramfit.search.fixes.advice import Change, Variant, Vary
from vramfit.trainers import CONFIG_FORMATS, config_format_named

# The options for which each trainer has defaults of its own.
_TRAINER_DEFAULTS = (
    *("liger", "kbit_prep", "adapter_dtype", "saved_modules_dtype", "keep_logits", "use_cache"),
    *("upcast_embeddings", "upcast_linears", "upcast_norms", "padding_free", "keep_last_output"),
    *(OPTIMIZATIONS.keys() - {"checkpointing"}),
)


def _in_keywords(before: Job, after: Job, change: Change) -> Variant:
    """Another method brings settings that the change leaves to their defaults, and a script's defaults are others."""
    from vramfit.readers.changes import instructions
    from vramfit.trainers.python.keywords import LOADER, PYTHON, as_named_by, keywords_of

    keywords, run, steps = keywords_of(before.run.trainer), vars(after.run), list[str]()
    settings = keywords.fix(change)
    if before.run.method == "full" != after.run.method:
        settings |= PYTHON.write({**run, "lora_targets": ALL_LINEAR}, "lora_r", "lora_targets")
        steps.append(
            f"add the adapters with {f'{keywords.loader}.get_peft_model' if keywords.loader else 'LoraConfig'}"
        )
    if keywords.loader and "method" in change:
        old, new = (keywords.write(each, "method", call=LOADER) for each in (vars(before.run), run))
        settings = {key: each for key, each in settings.items() if not key.startswith("bnb_")}
        settings |= {key: bool(new.get(key)) for key in old | new if old.get(key) != new.get(key)}
    elif change.get("method") == "qlora":
        settings |= PYTHON.write(run, "double_quant", "compute_dtype")
        steps.append("pass the 4-bit settings in a BitsAndBytesConfig")
    launch = (*steps, *instructions(change, before.run, after.run))
    return Variant(after, as_named_by(after.behaviours, settings), launch, change)


def _in_own_keys(before: Job, after: Job, change: Change) -> Variant:
    from vramfit.readers.changes import instructions, keys_for

    if before.run.trainer not in CONFIG_FORMATS:
        return _in_keywords(before, after, change)
    trainer = config_format_named(before.run.trainer)
    old, new = keys_for(trainer, before.run), keys_for(trainer, after.run)
    settings = {key: value for key, value in new.items() if old.get(key) != value}
    # A switch that only the old run has must be turned off.
    settings |= {key: False for key in ("load_in_8bit",) if old.get(key) and key not in new}
    said = ("generation", "strategy", "cpu_offload", *(["expandable_segments"] if trainer.sets_environment else []))
    unsaid = {name: value for name, value in change.items() if name not in said}
    return Variant(after, settings, instructions(unsaid, before.run, after.run), change)


def under_another_trainer(job: Job, options: Mapping[str, Any], change: Change) -> Variant | None:
    """The same training, with that trainer's own defaults in the place of this one's."""
    kept = {
        name: value
        for name, value in layered(options, change).items()
        if name in change or name not in _TRAINER_DEFAULTS
    }
    try:
        moved = prepare(job.model, {name: value for name, value in kept.items() if value is not None}, job.doubts)
    except VramfitError:
        return None
    from vramfit.readers.changes import as_flags

    trainer = moved.trainer
    words = f"{as_flags(change)}; --emit {trainer.script or trainer.name} writes its file"
    return Variant(moved, {}, (words,), change, outside_file=bool(job.run.trainer in CONFIG_FORMATS))


def varying(job: Job, given: Mapping[str, Any], *, worded: bool) -> Vary:
    """`given` holds the parsed options that `job` came from. Only fixes need to be `worded`, which takes imports."""

    if job.run.prompt_len:  # no fix makes the user's prompts shorter
        given = {"prompt_len": job.run.prompt_len, **given}

    def vary(change: Change) -> Variant | None:
        if "trainer" in change:
            return under_another_trainer(job, with_model_defaults(job.model, given), change)
        options = layered(with_model_defaults(job.model, given), change)
        try:
            changed = prepare(
                job.model, {name: value for name, value in options.items() if value is not None}, job.doubts
            )
        except VramfitError:
            return None
        return _in_own_keys(job, changed, change) if worded else Variant(changed)

    return vary
