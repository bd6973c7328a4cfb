"""Chooses the chunk size together with the placement. Sizes are in elements."""

from collections import Counter
from math import lcm
from typing import NamedTuple

from vramfit.cluster.offload.accesses import Accesses
from vramfit.cluster.offload.chunks import Packing, count_loads, packings, search
from vramfit.cluster.offload.placement import Budget, Placement, host_elements, place
from vramfit.cluster.offload.rates import Rates, cache_benefit, state_benefit
from vramfit.units import MIB, round_up

LEAST_CHUNK_BYTES = 32 * MIB
ALIGNMENT = 1024  # also the interval of Gemini's own search
_SEARCH_EFFORT = 2**23  # Elixir's bound on sizes tried × tensors


class Sizing(NamedTuple):
    packing: Packing
    placement: Placement
    cache_first: bool
    loads: Counter[int]
    host_bytes: int
    transfer_seconds: float
    update_seconds: float


def size_ranges(sizes: list[int], element_bytes: int, gpus: int) -> list[tuple[int, int, int]]:
    """Least, most and interval: Elixir's range; then, for cards too small for that, down to the largest parameter."""
    least, align = LEAST_CHUNK_BYTES // element_bytes, lcm(ALIGNMENT, gpus)
    if sum(sizes) <= least:
        return [(sum(sizes), round_up(sum(sizes), align), align)]
    while least < max(sizes):
        least *= 2
    tries = max(1, _SEARCH_EFFORT >> (len(sizes) - 1).bit_length())
    interval = round_up(max(1, 2 * least // tries), align)
    return [(least, 3 * least, interval), (max(sizes), least - 1, interval)]


def _sizing(packing: Packing, accesses: Accesses, budget: Budget, rates: Rates, cache_first: bool) -> Sizing | None:
    placement = place(packing, budget, cache_first=cache_first)
    loads = count_loads(packing.chunk_steps(accesses.steps), placement.blocks) if placement else None
    if placement is None or loads is None:
        return None
    on_host = host_elements(packing, placement, budget)
    on_gpu = packing.chunks * packing.chunk_size + budget.shared - on_host
    # A chunk comes up from the host at each load. Only its gradient goes back, once: an eviction changes nothing.
    fetched = sum(count for chunk, count in loads.items() if chunk >= placement.gpu_chunks) * packing.chunk_size
    fetched += budget.shared * (not placement.shared_on_gpu)
    return Sizing(
        packing,
        placement,
        cache_first,
        loads,
        host_bytes=on_host * budget.state_factor * budget.element_bytes,
        transfer_seconds=budget.element_bytes * (fetched / rates.host_to_gpu + on_host / rates.gpu_to_host) / 1e9,
        update_seconds=(on_host / rates.cpu_update + on_gpu / rates.gpu_update) / 1e9,
    )


def choose(accesses: Accesses, budget: Budget, rates: Rates, host_limit_bytes: int | None) -> Sizing | None:
    """The best within the host's limit, or else the nearest to it. None if the GPU cannot hold a working set."""
    sizes, width = accesses.sizes, budget.element_bytes
    cache_first = cache_benefit(rates, width) > state_benefit(rates, width, budget.state_factor, budget.gpus)

    def host_holds(each: Sizing) -> bool:
        return host_limit_bytes is None or each.host_bytes <= host_limit_bytes

    tried: list[Sizing] = []
    for least, most, interval in size_ranges(sizes, width, budget.gpus):
        if cache_first:
            choice = search(sizes, accesses.steps, budget.capacity, least, most, interval, prefetch=budget.prefetch)
            sizing = _sizing(choice.packing, accesses, budget, rates, True) if choice else None
            if sizing and host_holds(sizing):
                return sizing
        # The state comes first, or has to for the host's sake. The cache then lacks most of the capacity that
        # Elixir's search credits it with, so each size is judged by the time that its own placement takes.
        for packing in packings(sizes, least, min(most, budget.capacity), interval):
            if sizing := _sizing(packing, accesses, budget, rates, False):
                tried.append(sizing)
        if within := list(filter(host_holds, tried)):
            return min(within, key=lambda each: each.transfer_seconds + each.update_seconds)
    return min(tried, key=lambda each: each.host_bytes, default=None)
