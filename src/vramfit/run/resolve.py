"""Turns the options that a user gave into a `Job`: fills in the defaults, and refuses contradictions."""

from collections.abc import Iterator, Mapping
from typing import Any

from vramfit.errors import VramfitError, either
from vramfit.gpus.capacity import Capacity
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS, TRAINER_NAMES, Options, Run, fixed_defaults
from vramfit.options.draft import Draft
from vramfit.options.layering import applies
from vramfit.options.objectives import OBJECTIVES
from vramfit.options.quantization import resolve_quantization
from vramfit.releases.versions import versions_for
from vramfit.run.adapters import resolve_adapters
from vramfit.run.architecture import resolve_attention, resolve_head
from vramfit.run.images import resolve_images
from vramfit.run.job import Job
from vramfit.run.loop import resolve_cache, resolve_collation, resolve_loop, resolve_task
from vramfit.run.optimizations import resolve_optimizations
from vramfit.run.parallel.context import pad_for_context_parallel, resolve_context_parallel
from vramfit.run.parallel.one_process import resolve_one_process
from vramfit.run.refusals import require_a_start
from vramfit.run.sampling import resolve_lengths, resolve_sampling
from vramfit.run.sharding import resolve_fsdp, resolve_sharding, resolve_zero
from vramfit.trainers import trainer_named
from vramfit.trainers.record import Trainer

_OF_SOME_TRAINERS = (
    *("upcast_embeddings", "upcast_linears", "quantize_experts"),
    *("checkpoint_skip_layers", "vllm_lora_rank"),
)
_DEFAULTS: dict[str, Any] = dict.fromkeys(RUN_OPTIONS) | fixed_defaults(RUN_OPTIONS)


def resolve(model: Model, given: Mapping[str, Any], capacity: Capacity) -> Job:
    """`given` holds parsed options, the model's own defaults included. Each step relies on those before it."""
    draft = _draft_of(model, given, capacity)
    trainer = trainer_named(draft.run.trainer)

    # What the trainer's defaults depend on.
    resolve_lengths(draft)
    resolve_context_parallel(draft)
    resolve_sharding(draft)
    resolve_head(draft)
    _resolve_precision(draft)
    resolve_quantization(draft)
    resolve_images(draft)

    trainer.set_defaults(draft)

    # What the trainer left open.
    resolve_sampling(draft)
    resolve_fsdp(draft)
    resolve_zero(draft)
    resolve_adapters(draft, given)
    resolve_loop(draft)
    resolve_optimizations(draft)
    resolve_collation(draft)
    resolve_attention(draft)
    resolve_cache(draft)
    resolve_task(draft)
    _resolve_engine(draft)

    trainer.finish(draft)
    resolve_one_process(draft)
    pad_for_context_parallel(draft)

    job = Job(draft.model, Run(**vars(draft.run)), capacity, notes=tuple(draft.notes), given=given)
    require_a_start(job)
    return job


def _draft_of(model: Model, given: Mapping[str, Any], capacity: Capacity) -> Draft:
    """Starts from the fixed defaults, and settles the trainer, the releases, the strategy and the card."""
    run: Options[None] = Options(**_DEFAULTS | dict(given))
    for name in given:
        if not applies(name, run.method):
            option = RUN_OPTIONS[name]
            raise VramfitError(
                f"{option.flag} does not apply to --method {run.method}. "
                f"Drop it, or use --method {' or '.join(option.methods)}."
            )
    run.trainer = run.trainer or OBJECTIVES[run.task].usual_trainer
    trainer = trainer_named(run.trainer)
    _refuse_what_it_lacks(trainer, run)
    run.versions = versions_for(run.versions, run.trainer)
    run.strategy = run.strategy or ("fsdp2" if run.context_parallel > 1 else "")
    run.strategy = run.strategy or ("single" if run.gpus == 1 else "ddp")
    run.gpu, run.platform = capacity.card, run.platform or capacity.platform or "linux"
    if run.effective_batch and "grad_accum" not in given:
        run.grad_accum = -(-run.effective_batch // (run.batch_size * run.replicas))
    return Draft(run, frozenset(given), trainer.checkpoint_for(model.stands_for or model, run), capacity)


def _refuse_what_it_lacks(trainer: Trainer, run: Options[None]) -> None:
    def others() -> Iterator[Trainer]:
        return map(trainer_named, TRAINER_NAMES)

    if run.task not in trainer.objectives:
        able = either(each.name for each in others() if run.task in each.objectives)
        raise VramfitError(f"{trainer.title} cannot run --task {run.task}. Use --trainer {able}.")
    for name in _OF_SOME_TRAINERS:
        if getattr(run, name) is not None and name not in trainer.own_options:
            owner = either(each.name for each in others() if name in each.own_options)
            raise VramfitError(f"{RUN_OPTIONS[name].flag} applies to --trainer {owner}. Drop it.")


def _resolve_precision(draft: Draft) -> None:
    run, half = draft.run, draft.capacity.half_dtype
    draft.default(autocast="none" if run.dtype == "fp32" else half)
    # DeepSpeed keeps fp32 master weights and a scaler of its own.
    scales_gradients = run.method == "full" and run.autocast == "fp16" and not run.strategy.startswith("zero")
    draft.default(dtype="fp32" if scales_gradients else half)


def _resolve_engine(draft: Draft) -> None:
    run, model = draft.run, draft.model
    if run.engine == "auto":
        run.engine = "model" if model.spec else "trace"
    if run.engine == "model" and model.spec is None:
        raise VramfitError(f"{model.unmodelled} Use --engine trace.")
