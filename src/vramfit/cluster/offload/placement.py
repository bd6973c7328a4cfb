"""Shares a GPU's memory between the cache and the chunks' training state. Sizes are elements on one GPU."""

from typing import NamedTuple

from vramfit.cluster.offload.chunks import PREFETCH_BLOCKS, Packing, most_blocks

LEAST_BLOCKS = 4  # Elixir's cache when the state comes first


class Budget(NamedTuple):
    capacity: int  # for blocks and state
    element_bytes: int
    gpus: int
    state_factor: int
    shared: int  # the size of the tied embedding's chunk, or 0
    segment: int
    prefetch: bool

    def state(self, size: int) -> int:
        """One GPU's share of the state of a chunk."""
        return self.state_factor * -(-size // self.gpus)


class Placement(NamedTuple):
    blocks: int
    prefetch_blocks: int  # beside those; Elixir holds them back and then forgets to allocate them
    gpu_chunks: int  # the first so many keep their state on the GPUs
    shared_on_gpu: bool


def place(packing: Packing, budget: Budget, *, cache_first: bool) -> Placement | None:
    """None where not one block is left."""
    size = packing.chunk_size
    blocks = most = most_blocks(packing, budget.capacity, budget.prefetch)
    if most <= 0:
        return None
    if not cache_first:
        blocks = min(most, max(LEAST_BLOCKS, -(-budget.segment // size) + 1))
    reserve = PREFETCH_BLOCKS * budget.prefetch
    left = budget.capacity - (blocks + reserve) * size
    gpu_chunks = min(packing.chunks, left // budget.state(size))
    left -= gpu_chunks * budget.state(size)
    shared_on_gpu = budget.state(budget.shared) <= left
    left -= budget.state(budget.shared) * shared_on_gpu
    return Placement(min(most, blocks + left // size), reserve, gpu_chunks, shared_on_gpu)


def host_elements(packing: Packing, placement: Placement, budget: Budget) -> int:
    """The parameters whose state is in host RAM, waste included."""
    return (packing.chunks - placement.gpu_chunks) * packing.chunk_size + budget.shared * (not placement.shared_on_gpu)
