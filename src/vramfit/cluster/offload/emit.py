"""An offload plan in the words of DeepSpeed and ColossalAI. Neither takes a block count, so both are approximate."""

import json
from math import ceil
from typing import Any

from vramfit.cluster.offload.planner import ChunkPlan, Offload
from vramfit.cluster.offload.sizing import ALIGNMENT


def _host_share(plan: ChunkPlan) -> float:
    """Rounded up, so that no more stays on the GPUs than was planned."""
    on_host = plan.host_chunks * plan.chunk_size + plan.shared_elements * (not plan.shared_on_gpu)
    return ceil(1000 * on_host / (plan.chunks * plan.chunk_size + plan.shared_elements)) / 1000


def deepspeed(offload: Offload, plan: ChunkPlan) -> str:
    size, share = plan.chunk_size, _host_share(plan)
    zero: dict[str, Any] = {
        "stage": 3,
        "overlap_comm": bool(plan.prefetch_blocks),
        "reduce_bucket_size": size,
        "sub_group_size": size // offload.gpus,  # the ratio counts these, on each GPU
        "stage3_prefetch_bucket_size": size if plan.prefetch_blocks else 0,
        # The reduce bucket is memory of its own, so it takes the place of one block.
        "stage3_max_live_parameters": max(1, plan.blocks + plan.prefetch_blocks - 1) * size,
        "stage3_max_reuse_distance": (plan.blocks - 1) * size,
    }
    if share:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True, "ratio": share}
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": offload.batch_size,
        "gradient_accumulation_steps": 1,
        **({} if offload.dtype == "fp32" else {offload.dtype: {"enabled": True}}),
        "zero_optimization": zero,
    }
    return json.dumps(config, indent=2) + "\n"


def colossalai(offload: Offload, plan: ChunkPlan) -> str:
    """Arguments of GeminiPlugin.

    Its static policy applies each fraction to a total that counts a chunk once for each tensor in it, so a fraction
    between 0 and 1 reaches further than it says. That errs on the safe side for the optimizer, and not for weights.
    """
    share = _host_share(plan)
    # Short of offloading everything, all the weights' shards stay on the GPUs, in the room of the cache.
    shards = (plan.host_chunks * plan.chunk_size + plan.shared_elements) / offload.gpus
    everything = share > 0 and shards > (plan.blocks - 1) * plan.chunk_size
    settings = {
        "placement_policy": "static",
        "precision": offload.dtype,
        "min_chunk_size_m": plan.chunk_size / 2**20,
        "search_range_m": 0,
        "hidden_dim": ALIGNMENT,
        "shard_param_frac": 1.0,
        "offload_optim_frac": 1.0 if everything else share,
        "offload_param_frac": float(everything),
        "max_prefetch": plan.prefetch_blocks,
        "pin_memory": True,
    }
    return json.dumps(settings, indent=2) + "\n"


WRITERS = {"deepspeed": deepspeed, "colossalai": colossalai}
