"""From a model and its options to an offload plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vramfit.cluster.inputs import decoder_spec, known_capacity, model_warnings
from vramfit.cluster.offload.accesses import Accesses, accesses_of
from vramfit.cluster.offload.activations import activation_peak_bytes
from vramfit.cluster.offload.chunks import moves_of
from vramfit.cluster.offload.options import OFFLOAD_OPTIONS, PEAK_MODEL_OPTIONS
from vramfit.cluster.offload.placement import Budget
from vramfit.cluster.offload.rates import Rates, elixir_rates, state_factor
from vramfit.cluster.offload.sizing import LEAST_CHUNK_BYTES, Sizing, choose
from vramfit.doubt import unmatched_names
from vramfit.errors import VramfitError
from vramfit.models.model import Model
from vramfit.models.weights.modules import count_parameters
from vramfit.options.declared import fixed_defaults
from vramfit.run.doubts import doubts_of, raised_by
from vramfit.run.resolve import resolve
from vramfit.trial import usable_bytes
from vramfit.units import ITEM_BYTES, format_bytes, round_up

_MOMENTS = {"adamw_torch": 2, "adamw_torch_fused": 2, "sgd": 1}


@dataclass(frozen=True, kw_only=True)
class ChunkPlan:
    """`chunk_size` and `waste` are elements. `host_bytes` is the total; other sizes are per GPU."""

    chunk_size: int
    chunks: int
    blocks: int
    prefetch_blocks: int
    waste: int
    moves: int
    priority: Literal["cache", "state"]
    gpu_chunks: int
    host_chunks: int
    shared_elements: int
    shared_on_gpu: bool
    peak_bytes: int
    driver_bytes: int
    host_bytes: int
    transfer_seconds: float  # estimated, per step
    update_seconds: float
    breakdown: Mapping[str, int]  # sums to peak_bytes


@dataclass(frozen=True, kw_only=True)
class Offload:
    schema: int = 1
    model: str
    parameters: int
    gpus: int
    card: str | None
    sequence_len: int
    batch_size: int
    dtype: str
    optimizer: str
    checkpointing: bool
    capacity_bytes: int
    host_memory_bytes: int | None
    activation_bytes: int
    rates: Mapping[str, float]
    verdict: Literal["fits", "tight", "oom", "host_oom"]
    problem: str | None
    uncertain: tuple[str, ...]  # why the plan could need more; with any, the verdict is never fits
    plan: ChunkPlan | None  # None where the GPU cannot hold a working set
    warnings: tuple[str, ...]


def _chunk_plan(sizing: Sizing, budget: Budget, fixed: Mapping[str, int], driver_bytes: int) -> ChunkPlan:
    packing, placement = sizing.packing, sizing.placement
    size, blocks = packing.chunk_size, placement.blocks
    state = placement.gpu_chunks * budget.state(size) + placement.shared_on_gpu * budget.state(budget.shared)
    held = {"cache blocks": blocks * size, "prefetch blocks": placement.prefetch_blocks * size, "training state": state}
    breakdown = {label: count * budget.element_bytes for label, count in held.items()} | dict(fixed)
    return ChunkPlan(
        chunk_size=size,
        chunks=packing.chunks,
        blocks=blocks,
        prefetch_blocks=placement.prefetch_blocks,
        waste=packing.waste,
        moves=moves_of(sizing.loads),
        priority="cache" if sizing.cache_first else "state",
        gpu_chunks=placement.gpu_chunks,
        host_chunks=packing.chunks - placement.gpu_chunks,
        shared_elements=budget.shared,
        shared_on_gpu=bool(budget.shared) and placement.shared_on_gpu,
        peak_bytes=sum(breakdown.values()),
        driver_bytes=driver_bytes,
        host_bytes=sizing.host_bytes,
        transfer_seconds=sizing.transfer_seconds,
        update_seconds=sizing.update_seconds,
        breakdown={label: size for label, size in sorted(breakdown.items(), key=lambda each: -each[1]) if size},
    )


def _no_room(budget: Budget, accesses: Accesses, activation_bytes: int) -> str:
    block, left = max(accesses.sizes) * budget.element_bytes, max(0, budget.capacity) * budget.element_bytes
    remedies = "a shorter --sequence-len, a smaller --batch-size or a larger card"
    return (
        f"Activations take {format_bytes(activation_bytes)}, which leaves {format_bytes(left)} for the cache; it needs "
        f"{'three blocks' if budget.prefetch else 'a block'} of at least {format_bytes(block)}. "
        f"Try {'--prefetch false, ' if budget.prefetch and left >= block else ''}{remedies}."
    )


def plan_offload(model: Model, given: Mapping[str, Any]) -> Offload:
    """`given` holds parsed `OFFLOAD_OPTIONS`."""
    options = fixed_defaults(OFFLOAD_OPTIONS) | dict(given)
    spec = decoder_spec(model, "offload", any_layers=True)
    gpus, host_limit = options["gpus"], options.get("host_memory")
    if options["optimizer"] not in _MOMENTS:
        raise VramfitError(
            f"--optimizer {options['optimizer']} cannot update chunks on the host. Use adamw_torch or sgd."
        )
    capacity, free_bytes = known_capacity(options)
    # These engines run the model in its own type, without autocast.
    run = {"method": "full", "autocast": "none", "engine": "model", "dtype": capacity.half_dtype}
    job = resolve(model, run | {name: options[name] for name in PEAK_MODEL_OPTIONS if name in options}, capacity)
    element_bytes, activation_bytes = ITEM_BYTES[job.run.dtype], activation_peak_bytes(job)
    accesses = accesses_of(job)

    shared = round_up(accesses.shared, gpus)
    fixed = {
        "activations and temporaries": activation_bytes,
        "gradient of the largest module": accesses.largest_module * element_bytes,
        "block of the tied embedding": shared * element_bytes,
    }
    driver_bytes = capacity.most_communicator_bytes * (gpus > 1)
    held_back = int(activation_bytes * options["activation_margin"]) + driver_bytes
    budget = Budget(
        capacity=(usable_bytes(job) - held_back - sum(fixed.values())) // element_bytes,
        element_bytes=element_bytes,
        gpus=gpus,
        state_factor=state_factor(element_bytes, _MOMENTS[options["optimizer"]]),
        shared=shared,
        segment=accesses.segment,
        prefetch=options["prefetch"] and sum(accesses.sizes) * element_bytes > LEAST_CHUNK_BYTES,
    )
    rates = elixir_rates(gpus)._replace(**{name: options[name] for name in Rates._fields if name in options})
    sizing = choose(accesses, budget, rates, host_limit)
    plan = _chunk_plan(sizing, budget, fixed, driver_bytes) if sizing else None

    warnings = model_warnings(model, job.run.sequence_len)
    warnings += unmatched_names(job.run.harmless, raised_by(job))
    uncertain = tuple(doubt.words for doubt in doubts_of(job))
    verdict: Literal["fits", "tight", "oom", "host_oom"] = "tight" if uncertain else "fits"
    problem = None
    if plan is None:
        verdict, problem = "oom", _no_room(budget, accesses, activation_bytes)
    elif host_limit is not None and plan.host_bytes > host_limit:
        need, limit = format_bytes(plan.host_bytes), format_bytes(host_limit)
        verdict, problem = "host_oom", f"The host needs {need}, and --host-memory is {limit}. Add RAM or GPUs."
    elif host_limit is None and plan.host_bytes:
        warnings.append(f"The host needs {format_bytes(plan.host_bytes)}. Give --host-memory to have that checked.")
    if model.dataset_bytes:
        warnings.append(f"The data set takes another {format_bytes(model.dataset_bytes)} of host RAM.")
    return Offload(
        model=model.name,
        parameters=count_parameters(spec),
        gpus=gpus,
        card=capacity.card,
        sequence_len=job.run.sequence_len,
        batch_size=job.run.batch_size,
        dtype=job.run.dtype,
        optimizer=options["optimizer"],
        checkpointing=bool(job.run.checkpointing),
        capacity_bytes=free_bytes,
        host_memory_bytes=host_limit,
        activation_bytes=activation_bytes,
        rates=rates._asdict(),
        verdict=verdict,
        problem=problem,
        uncertain=uncertain,
        plan=plan,
        warnings=tuple(warnings),
    )
