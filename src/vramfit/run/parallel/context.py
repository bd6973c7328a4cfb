"""Context parallelism: which runs can share a sequence among GPUs, and the lengths that it needs."""

from collections.abc import Iterator
from math import lcm

from vramfit.errors import VramfitError
from vramfit.models.layers import layers_of
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import FLASH, Run
from vramfit.options.draft import Draft
from vramfit.options.workload import Workload
from vramfit.run.job import Job
from vramfit.run.kernels import sdpa_kernel
from vramfit.trainers import trainer_named


def resolve_context_parallel(draft: Draft) -> None:
    run, trainer = draft.run, trainer_named(draft.run.trainer)
    if run.context_parallel == 1:
        return
    asked = f"--context-parallel {run.context_parallel}"
    if run.gpus % run.context_parallel:
        raise VramfitError(f"{asked} must divide --gpus {run.gpus}. Use --gpus {run.context_parallel} or a multiple.")
    if run.strategy not in ("fsdp2", "zero1", "zero2", "zero3"):
        raise VramfitError(f"{asked} needs --strategy fsdp2 for ring attention, or zero1 to zero3 for Ulysses.")
    if "context_parallel" not in trainer.own_options:
        raise VramfitError(
            f"{asked} is not modelled for {trainer.title}, only as accelerate runs it. Use --trainer trl."
        )
    if run.strategy != "fsdp2":  # DeepSpeedEngine puts seq_parallel_communication_data_type in its place
        run.reduce_dtype = "fp32"


def pad_for_context_parallel(draft: Draft) -> None:
    """The ring balances its load with two pieces for each GPU. Both engines stop at a length that does not divide."""
    run = draft.run
    if run.context_parallel == 1:
        return
    pieces = run.context_parallel * (2 if run.strategy == "fsdp2" else 1)
    usual = trainer_named(run.trainer).pads_to_multiple(Workload(draft.model, Run(**vars(run)), draft.capacity))
    if (multiple := lcm(pieces, run.pad_to_multiple_of or usual)) != run.pad_to_multiple_of:
        run.pad_to_multiple_of = multiple
        if multiple != usual or "pad_to_multiple_of" in draft.given:
            draft.notes.append(f"Each batch must divide into {pieces} pieces, so set pad_to_multiple_of to {multiple}.")


def context_refusals(job: Job) -> Iterator[str]:
    run, spec = job.run, job.model.spec
    if run.context_parallel == 1:
        return
    if spec is None or run.engine == "trace":
        yield "--context-parallel is not modelled by the tracer, only for the built-in families."
        return
    if not job.objective.supervised or run.head != "lm" or run.images:
        yield "--context-parallel is modelled only for --task sft of a causal language model, on text."
    if not _attends_as_llama(spec):
        yield f"--context-parallel is modelled only for attention like Llama's, and {spec.name} has other layers."
    if run.label_smoothing:
        yield "--context-parallel is not modelled with --label-smoothing, which would shift each piece's labels."
    yield from (_of_ring if run.strategy == "fsdp2" else _of_ulysses)(job, spec)


def _attends_as_llama(spec: ModelSpec) -> bool:
    is_like = spec.architecture == "decoder" and spec.positions == "rotary" and spec.norm.startswith("rms")
    layers = all(each.mixer == "attention" and each.attention in ("llama", "general") for each in layers_of(spec))
    return is_like and layers and spec.eager_attention != "sinks"


def _of_ring(job: Job, spec: ModelSpec) -> Iterator[str]:
    """Trainer._prepare_context_parallel_inputs, supports_context_parallel, and SFTTrainer's check of packing."""
    run, behaviours = job.run, job.behaviours
    ring, other = "Ring attention (--context-parallel under fsdp2)", "--strategy zero3 for Ulysses"
    if not (behaviours.accelerate_has_ring_attention and behaviours.trainer_has_ring_attention):
        yield f"{ring} needs accelerate 1.10 and transformers 4.56, or newer."
    if run.attention != "sdpa":
        yield f"{ring} runs only with --attention sdpa. Use that, or {other}."
    if any(each.slides for each in layers_of(spec)):
        yield f"{ring} has no sliding window, which {spec.name} needs. Use {other}."
    if run.packing or run.padding_free:
        yield f"{ring} cannot keep the samples of a row apart. Drop --packing and --padding-free, or use {other}."
    dtype, grouped = run.dtype if run.autocast == "none" else run.autocast, spec.num_kv_heads < spec.num_query_heads
    dropout = bool(spec.attention_dropout)
    if sdpa_kernel(job, dtype, spec.head_size, masked=False, grouped=grouped, dropout=dropout) == "math":
        yield f"{ring} needs a fused kernel, and SDPA has none for {spec.name} in {dtype} on this card."


def _of_ulysses(job: Job, spec: ModelSpec) -> Iterator[str]:
    """UlyssesSPAttentionHF's own checks."""
    run, behaviours, ways = job.run, job.behaviours, job.run.context_parallel
    ulysses = f"Ulysses (--context-parallel under {run.strategy})"
    if not (behaviours.accelerate_has_ulysses and behaviours.trainer_has_ulysses):
        yield f"{ulysses} needs accelerate 1.12 and transformers 5.0, or newer."
    if run.attention not in ("sdpa", *FLASH):
        yield f"{ulysses} is not modelled with --attention {run.attention}. Use sdpa or flash_attention_2."
    if spec.num_query_heads % ways or (spec.num_kv_heads % ways and ways % spec.num_kv_heads):
        heads = f"{spec.num_query_heads} heads and {spec.num_kv_heads} key-value heads"
        yield f"{ulysses} cannot divide {spec.name}'s {heads} among {ways} GPUs. Use --strategy fsdp2, or fewer."
