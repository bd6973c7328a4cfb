"""From a model and its options to an offload plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import lcm
from typing import Any, Literal

from vramfit.cluster.inputs import dense_decoder, half_dtype, known_capacity, model_warnings, with_defaults
from vramfit.cluster.nccl import COMMUNICATOR_BYTES
from vramfit.cluster.offload.accesses import Accesses, accesses_of
from vramfit.cluster.offload.activations import activation_peak_bytes
from vramfit.cluster.offload.chunks import Choice, Packing, cheapest, moves_of, packings
from vramfit.cluster.offload.options import OFFLOAD_OPTIONS, PEAK_MODEL_OPTIONS
from vramfit.cluster.offload.placement import Budget, Placement, host_elements, place
from vramfit.cluster.offload.rates import Rates, cache_benefit, elixir_rates, state_benefit, state_factor
from vramfit.errors import VramfitError
from vramfit.estimator import usable_bytes
from vramfit.models.model import Model
from vramfit.models.modules import count_parameters
from vramfit.run.resolve import resolve
from vramfit.units import ITEM_BYTES, MIB, format_bytes, round_up

LEAST_CHUNK_BYTES = 32 * MIB
ALIGNMENT = 1024  # elements; also the interval of Gemini's own search
_SEARCH_EFFORT = 2**23  # Elixir's bound on sizes tried × tensors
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
    verdict: Literal["fits", "oom", "host_oom"]
    problem: str | None
    plan: ChunkPlan | None  # None where the GPU cannot hold a working set
    warnings: tuple[str, ...]


def candidate_packings(sizes: list[int], element_bytes: int, budget: Budget) -> list[list[Packing]]:
    """Elixir's range of sizes; then, for cards too small for those, the sizes down to the largest parameter."""
    least, align = LEAST_CHUNK_BYTES // element_bytes, lcm(ALIGNMENT, budget.gpus)
    if sum(sizes) <= least:
        whole = round_up(sum(sizes), align)
        return [list(packings(sizes, whole, whole, align))]
    while least < max(sizes):
        least *= 2
    tries = max(1, _SEARCH_EFFORT >> (len(sizes) - 1).bit_length())
    interval = round_up(max(1, 2 * least // tries), align)
    ranges = ((least, 3 * least), (0, least - 1))
    return [list(packings(sizes, low, min(high, budget.capacity), interval)) for low, high in ranges]


def choose(
    accesses: Accesses, budget: Budget, element_bytes: int, cache_first: bool, host_limit_bytes: int | None
) -> tuple[Choice, Placement, bool] | None:
    """The size, its placement, and whether the cache came first. Over the host's limit, the one nearest to it.

    Each size is judged with the blocks that its placement leaves, where Elixir assumes that the cache gets all.
    """
    host_limit = 2**62 if host_limit_bytes is None else host_limit_bytes // (budget.state_factor * element_bytes)
    over: list[tuple[int, Packing, Placement, bool]] = []
    for group in candidate_packings(accesses.sizes, element_bytes, budget):
        for first in dict.fromkeys((cache_first, False)):  # state first leaves less on the host
            within = {}
            for packing in group:
                if placement := place(packing, budget, cache_first=first):
                    if (host := host_elements(packing, placement, budget)) <= host_limit:
                        within[packing] = placement
                    else:
                        over.append((host, packing, placement, first))
            if choice := cheapest([(packing, each.blocks) for packing, each in within.items()], accesses.steps):
                return choice, within[choice.packing], first
    for _, packing, placement, first in sorted(over):
        if choice := cheapest([(packing, placement.blocks)], accesses.steps):
            return choice, placement, first
    return None


def _chunk_plan(
    chosen: tuple[Choice, Placement, bool], budget: Budget, element_bytes: int, rates: Rates, fixed: Mapping[str, int]
) -> ChunkPlan:
    (packing, blocks, loads), placement, cache_first = chosen
    size, on_host = packing.chunk_size, host_elements(packing, placement, budget)
    state = placement.gpu_chunks * budget.state(size) + placement.shared_on_gpu * budget.state(budget.shared)
    held = {"cache blocks": blocks * size, "prefetch blocks": placement.prefetch_blocks * size, "training state": state}
    breakdown = {label: count * element_bytes for label, count in held.items()} | dict(fixed)
    # A chunk comes up from the host at each load. Only its gradient goes back, once: an eviction changes nothing.
    fetched = sum(count for chunk, count in loads.items() if chunk >= placement.gpu_chunks) * size
    fetched += budget.shared * (not placement.shared_on_gpu)
    on_gpu = packing.chunks * size + budget.shared - on_host
    return ChunkPlan(
        chunk_size=size,
        chunks=packing.chunks,
        blocks=blocks,
        prefetch_blocks=placement.prefetch_blocks,
        waste=packing.waste,
        moves=moves_of(loads),
        priority="cache" if cache_first else "state",
        gpu_chunks=placement.gpu_chunks,
        host_chunks=packing.chunks - placement.gpu_chunks,
        shared_elements=budget.shared,
        shared_on_gpu=bool(budget.shared) and placement.shared_on_gpu,
        peak_bytes=sum(breakdown.values()),
        driver_bytes=_driver_bytes(budget.gpus),
        host_bytes=on_host * budget.state_factor * element_bytes,
        transfer_seconds=element_bytes * (fetched / rates.host_to_gpu + on_host / rates.gpu_to_host) / 1e9,
        update_seconds=(on_host / rates.cpu_update + on_gpu / rates.gpu_update) / 1e9,
        breakdown={label: size for label, size in sorted(breakdown.items(), key=lambda each: -each[1]) if size},
    )


def _driver_bytes(gpus: int) -> int:
    return COMMUNICATOR_BYTES * (gpus > 1)


def _no_room(budget: Budget, accesses: Accesses, element_bytes: int, activation_bytes: int) -> str:
    block, left = max(accesses.sizes) * element_bytes, max(0, budget.capacity) * element_bytes
    remedies = "a shorter --sequence-len, a smaller --batch-size or a larger card"
    return (
        f"Activations take {format_bytes(activation_bytes)}, which leaves {format_bytes(left)} for the cache; it needs "
        f"{'three blocks' if budget.prefetch else 'a block'} of at least {format_bytes(block)}. "
        f"Try {'--prefetch false, ' if budget.prefetch and left >= block else ''}{remedies}."
    )


def plan_offload(model: Model, given: Mapping[str, Any]) -> Offload:
    """`given` holds parsed `OFFLOAD_OPTIONS`."""
    options = with_defaults(given, OFFLOAD_OPTIONS, "gpus", "optimizer", "prefetch", "activation_margin")
    spec, gpus, host_limit = dense_decoder(model, "offload"), options["gpus"], options.get("host_memory")
    if options["optimizer"] not in _MOMENTS:
        raise VramfitError(
            f"--optimizer {options['optimizer']} cannot update chunks on the host. Use adamw_torch or sgd."
        )
    capacity, free_bytes = known_capacity(options)
    # These engines run the model in its own type, without autocast.
    run = {"method": "full", "autocast": "none", "engine": "model", "dtype": half_dtype(capacity)}
    job = resolve(model, run | {name: options[name] for name in PEAK_MODEL_OPTIONS if name in options}, capacity)
    element_bytes, activation_bytes = ITEM_BYTES[job.run.dtype], activation_peak_bytes(job)
    accesses = accesses_of(spec, bool(job.run.checkpointing))

    shared = round_up(accesses.shared, gpus)
    fixed = {
        "activations and temporaries": activation_bytes,
        "gradient of the largest module": accesses.largest_module * element_bytes,
        "block of the tied embedding": shared * element_bytes,
    }
    held_back = int(activation_bytes * options["activation_margin"]) + _driver_bytes(gpus)
    budget = Budget(
        capacity=(usable_bytes(job) - held_back - sum(fixed.values())) // element_bytes,
        gpus=gpus,
        state_factor=state_factor(element_bytes, _MOMENTS[options["optimizer"]]),
        shared=shared,
        segment=accesses.segment,
        prefetch=options["prefetch"],
    )
    rates = elixir_rates(gpus)._replace(**{name: options[name] for name in Rates._fields if name in options})
    cache_first = cache_benefit(rates, element_bytes) > state_benefit(rates, element_bytes, budget.state_factor, gpus)
    chosen = choose(accesses, budget, element_bytes, cache_first, host_limit)
    plan = _chunk_plan(chosen, budget, element_bytes, rates, fixed) if chosen else None

    warnings = model_warnings(model, job.run.sequence_len)
    verdict: Literal["fits", "oom", "host_oom"] = "fits"
    problem = None
    if plan is None:
        verdict, problem = "oom", _no_room(budget, accesses, element_bytes, activation_bytes)
    elif host_limit is not None and plan.host_bytes > host_limit:
        need, limit = format_bytes(plan.host_bytes), format_bytes(host_limit)
        verdict, problem = "host_oom", f"The host needs {need}, and --host-memory is {limit}. Add RAM or GPUs."
    elif host_limit is None and plan.host_bytes:
        warnings.append(f"The host needs {format_bytes(plan.host_bytes)}. Give --host-memory to have that checked.")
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
        plan=plan,
        warnings=tuple(warnings),
    )
