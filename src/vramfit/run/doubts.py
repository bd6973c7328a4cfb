"""Every reason why a job's estimate could be too low."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from vramfit.doubt import Doubt, Extra, Worst
from vramfit.errors import quoted
from vramfit.models.families import FAMILIES
from vramfit.models.files.foreign import own_classes
from vramfit.models.media import TOWER_PATH, has_tower
from vramfit.models.weights.modules import modules_of
from vramfit.options.declared import FLASH
from vramfit.options.targets import modules_for
from vramfit.options.workload import RunSizes
from vramfit.run.checkpoint import loading_outruns_quantization, unknown_skipped_bytes
from vramfit.run.job import Job
from vramfit.run.older_code import worst_of_older_code
from vramfit.run.packages import release_doubts
from vramfit.run.parallel.placement import placement_doubts
from vramfit.run.rocm import rocm_doubts
from vramfit.run.vllm import vllm_doubts
from vramfit.units import ITEM_BYTES

# Config keys of position encodings that have no maximum length.
_UNBOUNDED_POSITIONS = re.compile(r"rope|rotary|alibi|relative|mamba|ssm")


def raised_by(job: Job) -> tuple[Doubt, ...]:
    """All that are known before an engine runs, with those that --harmless names."""
    own = (
        *_of_code(job),
        *release_doubts(job),
        *_of_loading(job),
        *_of_images(job),
        *_of_trace(job),
        *_of_fsdp(job),
        *placement_doubts(job),
        *_of_data(job),
        *vllm_doubts(job),
        *rocm_doubts(job),
    )
    found = (*job.doubts, *job.model.doubts, *own)
    return tuple({doubt.reason: doubt for doubt in found}.values())


def doubts_of(job: Job) -> tuple[Doubt, ...]:
    return tuple(doubt for doubt in raised_by(job) if not doubt.is_named_by(job.run.harmless or ()))


def unbounded(job: Job) -> tuple[Doubt, ...]:
    """Those with no worst case. While a job has one, no card is large enough for the verdict `fits`."""
    return tuple(doubt for doubt in doubts_of(job) if doubt.worst is None)


def _waiting_weights(sizes: RunSizes) -> Iterator[Extra]:
    whole = sizes.parameters * ITEM_BYTES[sizes.job.run.dtype]
    yield Extra("weights that wait to be quantized", whole - sizes.loading_bytes, while_loading=True)


def _of_loading(job: Job) -> Iterator[Doubt]:
    if loading_outruns_quantization(job):
        yield Doubt(
            "async_load",
            "transformers 5.0 to 5.3 read weights faster than they quantize them, so loading can hold the whole "
            "unquantized model. Use 5.4 or later, or set HF_DEACTIVATE_ASYNC_LOAD=1 and pass --async-load false.",
            Worst("loading can outrun quantization", tensors=_waiting_weights),
        )
    skipped_bytes, is_known = unknown_skipped_bytes(job)
    if not is_known:
        skipped = [Extra("modules left in 16 bits", skipped_bytes)]
        yield Doubt(
            "dynamic",
            "Unsloth's dynamic checkpoint leaves some modules in 16 bits, and the card has no room for as many as "
            "other such checkpoints leave. Name a -bnb-4bit repository, or give the checkpoint's own config.json.",
            Worst("this dynamic checkpoint's size is not known", tensors=lambda _: skipped),
        )


def _of_code(job: Job) -> Iterator[Doubt]:
    """Cases in which the run executes other modeling code than the estimate follows."""
    model, run = job.model, job.run
    if model.spec is None:
        return
    model_type = model.spec.model_type
    followed = job.history.flash_path_is_followed and run.attention in FLASH
    if run.trust_remote_code and own_classes(model.config or {}):
        yield Doubt(
            "trust_remote_code",
            f"With trust_remote_code, {model.name} runs the code in its repository, and the estimate is for "
            f"transformers' own {model_type} model. Turn trust_remote_code off: this model does not need it.",
        )
    if (
        model.spec.eager_attention == "sinks"
        and run.attention in FLASH
        and job.capacity.card
        and not job.capacity.architecture.flash_has_sinks
    ):
        yield Doubt(
            "attention",
            f"FlashAttention has {model.name}'s sinks only from Hopper on, so the run may not start on {run.gpu}. "
            "Use --attention eager or flex_attention.",
        )
    if model_type in FAMILIES and FAMILIES[model_type].dropped:
        yield Doubt(
            "model_type",
            f"This is approximate: transformers has dropped {model_type}, so nothing checks it. "
            f"It assumes Zipf's law for word frequencies, and {model.spec.memory_length:,} tokens of memory.",
        )
    elif job.history.is_written_otherwise and run.engine == "model" and not followed:
        yield Doubt(
            "versions",
            f"transformers {run.versions.transformers} writes {model_type} otherwise than the later releases that "
            "the built-in model follows, and can need more. Upgrade it, or use --engine trace where it is installed.",
            worst_of_older_code(model.spec),
        )


def _of_images(job: Job) -> Iterator[Doubt]:
    """A tower gets gradients only from images, so a run that trains one of its modules must have images."""
    named = (*(job.run.lora_targets or ()), *(job.run.modules_to_save or ())) if has_tower(job.model) else ()
    module = next(filter(TOWER_PATH.search, named), None)
    if job.run.images and job.history.tower_masks_all_patches and job.run.attention not in FLASH:
        yield Doubt(
            "versions",
            f"In transformers {job.run.versions.transformers} the vision tower scores every patch against every other, "
            "which is not counted. Use 4.54 or later, or FlashAttention.",
        )
    if module and not job.run.images and job.run.train_vision is not False and not _takes_every_linear(job):
        yield Doubt("images", f"{quoted(module)} is trained, so the run has more than text. Give --images.")


def _takes_every_linear(job: Job) -> bool:
    """all-linear reaches a tower whether or not there are images."""
    spec, targets = job.model.spec, job.run.lora_targets or ()
    linears = [m for m in modules_for(spec, vars(job.run)) if m.kind == "linear" and m.group != "head"] if spec else []
    return bool(linears) and not job.run.modules_to_save and all(any(map(each.matches, targets)) for each in linears)


def _of_trace(job: Job) -> Iterator[Doubt]:
    run = job.run
    if (
        run.engine == "trace"
        and job.objective.has_reference
        and run.loss != "fused"
        and not job.behaviours.dpo_holds_outputs
    ):
        yield Doubt(
            "versions",
            f"The trace follows the DPO loss of TRL 0.29, and that of {run.versions.trl} can need more. "
            f"Upgrade TRL{', or use --engine model' if job.model.spec else ''}.",
        )
    yield from _of_positions(job)


def _of_positions(job: Job) -> Iterator[Doubt]:
    """A length past a table of positions fails a real run, but not a trace. `resolve` refuses it given a spec."""
    config = {} if job.model.spec else job.model.config or {}
    text = config.get("text_config") or config
    limit = text.get("max_position_embeddings") or text.get("n_positions")
    if isinstance(limit, int) and 0 < limit < job.point.length and not any(map(_UNBOUNDED_POSITIONS.search, text)):
        yield Doubt(
            "sequence_len",
            f"If {job.model.name} has a table of its {limit:,} positions, a longer sequence fails. Shorten it.",
        )


def _of_fsdp(job: Job) -> Iterator[Doubt]:
    """A public run (hiyouga/LlamaFactory#4710) failed on resuming although every tensor that is known of fits.

    So such a run is judged by a bound: the whole checkpoint, which is fp32 weights and two moments.
    """
    run, spec, capacity = job.run, job.model.spec, job.capacity.free_bytes
    if not (run.strategy == "fsdp" and run.resume and run.saving == "full" and run.method == "full" and spec):
        return
    parameters = sum(module.parameters * count for module, count in modules_of(spec).counted())
    if capacity is not None and 3 * ITEM_BYTES["fp32"] * parameters > capacity:
        yield Doubt(
            "resume",
            "FSDP1 resumes from a full state dict by passing all of it through each GPU. It is larger than the card, "
            "and such runs have run out of memory there for a reason that is not modelled.",
        )


def _of_data(job: Job) -> Iterator[Doubt]:
    longest = max((each.longest for each in (job.data, job.eval_data) if each), default=0)
    sets_prompt = job.objective.generates and job.run.prompt_len == longest
    if sets_prompt and (job.run.full_rows or job.run.full_eval_rows):
        yield Doubt("prompt_len", "The prompts may be longer than the data set shows. Give --prompt-len.")
    for name, data in (("data", job.data), ("eval_data", job.eval_data)):
        if not (data and (whole := data.with_unused)):
            continue
        change = partial(replace, data=whole) if name == "data" else partial(replace, eval_data=whole)
        if not (whole.longest > longest if sets_prompt else change(job).point != job.point):
            continue
        yield Doubt(
            "dataset",
            f"The lengths leave out the data's {quoted(', '.join(data.unused))}, with which a sample has up to "
            f"{whole.longest:,} tokens. Join that to the sample, or remove it if it is not trained on.",
            Worst(
                f"the data's {quoted(', '.join(data.unused))} may be trained on",
                {"prompt_len": whole.longest, "completion_len": job.run.completion_len} if sets_prompt else {},
                change=change,
            ),
        )
