"""What vLLM needs in order to start, beside the model or on cards of its own."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from vramfit.doubt import Doubt, Extra, Worst
from vramfit.models.layers import LayerSpec, layers_of
from vramfit.models.model import is_saved_quantized
from vramfit.options.objectives import ON_THE_CARD
from vramfit.run.checkpoint import adapter_slot_bytes, stored_bytes, unknown_skipped_bytes
from vramfit.run.job import Job
from vramfit.units import GIB, ITEM_BYTES, format_bytes

_BATCHES_IN_FLIGHT = 2  # with asynchronous scheduling
_SERVER_SHARE = 0.9
_MOST_GRAPH_BYTES = 3 * GIB  # the upper end of what vLLM's capture_model logs that they can take
_OLDEST_CARD = (7, 0)
_SHARE_STEPS = 20  # a share is advised in twentieths


def _card_bytes(job: Job) -> int:
    """TRL's share is of the whole card, and load_vllm's of what is free."""
    card, free = job.capacity.known_card, job.capacity.free_bytes or 0
    is_whole = job.capacity.origin != "simulated" and not job.trainer.shares_vllm_weights
    return card.total_bytes if card and is_whole else free


def _share(job: Job) -> float:
    return job.run.vllm_share or _SERVER_SHARE


def _is_unquantized(job: Job) -> bool:
    """Whether vLLM loads in 16 bits a model that bitsandbytes quantizes for training."""
    spec, behaviours, on_the_card = job.model.spec, job.behaviours, job.run.generation in ON_THE_CARD
    if not job.format or job.format.saved_only or (on_the_card and job.trainer.shares_vllm_weights):
        return False
    if spec and spec.prequantized:
        return not behaviours.grpo_sends_packed_weights
    return not (on_the_card and behaviours.grpo_quantizes_vllm)


def vllm_weight_bytes(job: Job) -> int:
    """The weights' size per card that vLLM logs. It includes the rotary table, and any slots for adapters."""
    spec = job.model.spec
    assert spec
    loaded = replace(job, run=replace(job.run, quant=None)) if _is_unquantized(job) else job
    skipped, is_known = unknown_skipped_bytes(loaded)
    own = spec.max_length * spec.head_size * ITEM_BYTES["bf16"]
    own += adapter_slot_bytes(job) if job.trainer.shares_vllm_weights else 0
    return (stored_bytes(loaded, "bf16") + skipped * is_known) // (job.run.vllm_gpus or 1) + own


def _context(job: Job) -> int:
    """Its max_model_len. A trainer that shares its weights gives it the run's own length."""
    run = job.run
    assert job.model.spec
    if run.vllm_max_model_length:
        return int(run.vllm_max_model_length)
    is_limited = job.trainer.shares_vllm_weights or job.behaviours.grpo_limits_vllm_context
    return run.sequence_len if is_limited and run.generation in ON_THE_CARD else job.model.spec.max_length


def _cached_elements(layer: LayerSpec, context: int, gpus: int, in_flight: int) -> int:
    """One layer's cache for one sequence, per card, after KVCacheGroup.max_memory_usage_bytes."""
    spec = layer.sizes
    if layer.mixer not in ("attention", "latent") or layer.keys == "reuses":
        return 0
    if layer.slides and spec.sliding_window:
        context = min(context, spec.sliding_window + in_flight)
    if spec.latent:  # the compressed keys and values, which every card holds whole
        return context * (spec.latent.kv_rank + (spec.rotary_dim or spec.head_size))
    return context * 2 * ceil(spec.num_kv_heads / gpus) * spec.head_size


def _weights_and_cache_bytes(job: Job, in_flight: int) -> int:
    spec, gpus, context = job.model.spec, job.run.vllm_gpus or 1, _context(job)
    assert spec
    cache = sum(_cached_elements(layer, context, gpus, in_flight) for layer in layers_of(spec))
    return vllm_weight_bytes(job) + cache * ITEM_BYTES["bf16"]


def vllm_least_bytes(job: Job) -> int:
    """The least that vLLM starts with: its weights, one batch's hidden states and MLP, and one sequence's cache."""
    spec, gpus = job.model.spec, job.run.vllm_gpus or 1
    assert spec
    tokens = job.trainer.vllm_batch_tokens
    working = tokens * (2 * spec.model_dim + 3 * spec.mlp_dim * spec.experts_per_token // gpus)
    return _weights_and_cache_bytes(job, _BATCHES_IN_FLIGHT * tokens) + working * ITEM_BYTES["bf16"]


def vllm_graph_bytes(job: Job) -> int:
    """The most that its CUDA graphs take beyond its share, asleep too. vLLM is taken to be of TRL's time."""
    return _MOST_GRAPH_BYTES if job.run.generation in ON_THE_CARD and job.behaviours.vllm_graphs_exceed_share else 0


def vllm_bytes(job: Job) -> int:
    """What vLLM adds to the training card."""
    share = int(_share(job) * _card_bytes(job))
    return max(0, share - stored_bytes(job, "bf16")) if job.trainer.shares_vllm_weights else share


def _is_sized(job: Job) -> bool:
    return job.run.generation in (*ON_THE_CARD, "server") and bool(job.model.spec and _card_bytes(job))


def _as_share(job: Job, size: int) -> float:
    return ceil(_SHARE_STEPS * size / _card_bytes(job)) / _SHARE_STEPS


def least_share(job: Job) -> float | None:
    """The smallest --vllm-share that lets vLLM start. None unless it is beside the model on a known card."""
    return _as_share(job, vllm_least_bytes(job)) if _is_sized(job) and job.run.generation in ON_THE_CARD else None


def _holds_too_little(job: Job) -> bool:
    """Whether vLLM's share is too small. A server is judged only if its share or its number of cards is given."""
    is_described = bool(job.run.vllm_share or job.run.vllm_gpus)
    return is_described and _is_sized(job) and _share(job) * _card_bytes(job) < vllm_least_bytes(job)


def _surely_fails(job: Job) -> bool:
    """Whether weights and cache alone exceed the share. A server's card may be larger; load_vllm cuts the context."""
    is_known = job.run.generation in ON_THE_CARD and not job.trainer.shares_vllm_weights
    return is_known and _share(job) * _card_bytes(job) < _weights_and_cache_bytes(job, in_flight=0)


def _about_share(job: Job) -> str:
    run, needed = job.run, vllm_least_bytes(job)
    least = _as_share(job, needed)
    is_short = _share(job) * _card_bytes(job) < needed
    verb = "does not hold" if is_short else "holds"
    if run.generation == "server":
        whose = f"vLLM has its own {'cards' if run.vllm_gpus else 'card'}. If like this one, a share"
        otherwise = "Divide it among more cards, and give --vllm-gpus."
    else:
        whose, otherwise = "vLLM's share", "No share of this card does: use a server."
    words = (
        f"{whose} of {_share(job):g} {verb} its {'unquantized ' * _is_unquantized(job)}weights and cache for "
        f"{_context(job):,} tokens, which take {format_bytes(needed)}. "
    )
    words += f"The least is --vllm-share {least:g}." if least < 1 else otherwise
    if is_short and _context(job) > run.sequence_len:
        shorter = vllm_least_bytes(replace(job, run=replace(run, vllm_max_model_length=run.sequence_len)))
        words += f" With a context of {run.sequence_len:,} (vllm_max_model_length) they take {format_bytes(shorter)}."
    return words


def vllm_notes(job: Job) -> Iterator[str]:
    if _is_sized(job) and not _holds_too_little(job):
        yield _about_share(job)


def vllm_refusals(job: Job) -> Iterator[str]:
    """Why vLLM would not start. The check of heads mirrors ModelConfig.verify_with_parallel_config."""
    run, spec, behaviours = job.run, job.model.spec, job.behaviours
    if run.generation in ON_THE_CARD and job.capacity.capability < _OLDEST_CARD:
        yield f"vLLM needs a Volta or newer card, and {job.capacity.card} is not one. Use --generation transformers."
    if spec and spec.num_query_heads % (run.vllm_gpus or 1):
        yield f"--vllm-gpus {run.vllm_gpus} must divide {job.model.name}'s {spec.num_query_heads} attention heads."
    can_share = behaviours.grpo_has_vllm_modes or behaviours.grpo_starts_vllm_on_a_device
    if run.generation in ON_THE_CARD and not (can_share or job.trainer.shares_vllm_weights):
        yield f"TRL {run.versions.trl} has vLLM only as a server. Use --generation server, or TRL 0.18 or later."
    is_started_by_trl = run.generation in ON_THE_CARD and not job.trainer.shares_vllm_weights
    if is_started_by_trl and behaviours.grpo_refuses_quantized_checkpoints and is_saved_quantized(job.model):
        yield (
            f"TRL {run.versions.trl} refuses to start vLLM from {job.model.name}, which is saved quantized. "
            "Name an unquantized checkpoint, or use --generation transformers."
        )


def _context_doubts(job: Job) -> Iterator[Doubt]:
    """_validate_prompt_len and _get_and_verify_max_len."""
    run, spec = job.run, job.model.spec
    if not (spec and run.vllm_max_model_length):
        return
    context = _context(job)
    if context <= (run.prompt_len or 0):
        yield Doubt(
            "vllm_max_model_length",
            f"vLLM stops at a prompt that fills its context of {context:,} tokens, and prompts may have "
            f"{run.prompt_len:,}. Raise vllm_max_model_length.",
        )
    if context > spec.max_length:
        yield Doubt(
            "vllm_max_model_length",
            f"vLLM refuses a context of {context:,} tokens, above {job.model.name}'s {spec.max_length:,}, unless "
            "its positions are scaled. Lower vllm_max_model_length.",
        )


def vllm_doubts(job: Job) -> Iterator[Doubt]:
    yield from _context_doubts(job)
    if graph_bytes := vllm_graph_bytes(job):
        graphs = [Extra("vLLM's CUDA graphs", graph_bytes)]
        newer = "" if job.trainer.has_own_grpo else ", or use TRL 1.7 or later with its newest vLLM"
        yield Doubt(
            "vllm_graphs",
            f"Before vLLM 0.21 its CUDA graphs lie outside its share, so the run can need {format_bytes(graph_bytes)} "
            f"more. Lower the share{newer}.",
            Worst("vLLM's CUDA graphs lie outside its share", tensors=lambda _: graphs),
        )
    if _holds_too_little(job):
        yield Doubt("vllm_share", _about_share(job), is_fatal=_surely_fails(job))
    if job.run.generation in ON_THE_CARD and _is_unquantized(job) and job.behaviours.grpo_sends_packed_weights:
        yield Doubt(
            "versions",
            f"TRL {job.run.versions.trl} sends packed 4-bit weights to a vLLM that holds 16-bit ones, which cannot "
            "load them. Upgrade TRL, or start from a checkpoint that is already quantized.",
        )
