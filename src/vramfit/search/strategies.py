"""The strategies that `plan`, `compare` and the overview try, and what rules one out without a simulation."""

from collections.abc import Mapping
from typing import Any

from vramfit.options.declared import SHARDS_WEIGHTS, WITHOUT_ENGINE
from vramfit.options.targets import modules_built
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.job import Job
from vramfit.trial import usable_bytes
from vramfit.units import ITEM_BYTES

REPLICATED, SHARDED = {"strategy": "ddp"}, {"strategy": "fsdp2"}
OFFLOADED = SHARDED | {"cpu_offload": "all"}
# The fastest that fits is taken, and one that offloads only where no other fits. The first needs no engine.
STRATEGIES: tuple[dict[str, Any], ...] = (
    REPLICATED,
    {"strategy": "zero1"},
    {"strategy": "zero2"},
    SHARDED,
    {"strategy": "zero3"},
    {"strategy": "split"},
    {"strategy": "zero2", "cpu_offload": "optimizer"},
    {"strategy": "zero3", "cpu_offload": "optimizer"},
    OFFLOADED,
    {"strategy": "zero3", "cpu_offload": "all"},
)


def open_strategies(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that the user's options leave to choose from. Where they leave none, one that adds nothing."""
    if "strategy" in options or options.get("gpus", 1) == 1:
        return [{}]
    return [each for each in STRATEGIES if options.get("cpu_offload") in (None, each.get("cpu_offload", "none"))]


def offloads(job: Job) -> bool:
    return job.run.cpu_offload != "none"


def suits(job: Job) -> bool:
    """Whether the engine has something to shard, and takes these weights and this optimizer as they are."""
    run = job.run
    if run.strategy in WITHOUT_ENGINE:
        return True
    if (
        run.strategy.startswith("zero")
        and run.strategy not in SHARDS_WEIGHTS
        and run.lora_r
        and not run.modules_to_save
    ):
        return False  # the adapters' states are too small to matter
    if run.engine == "trace" or (job.format and not job.format.shardable):
        return False
    # bitsandbytes' optimizers take neither FSDP2's tensors nor offloaded ones.
    if run.strategy.startswith("fsdp"):
        return "bit" not in run.optimizer or (run.optimizer.startswith("adamw_torch") and not offloads(job))
    # DeepSpeed does not offload quantized weights, and accelerate swaps in its CPU Adam for another optimizer.
    return not offloads(job) or (not job.format and run.optimizer in ("adamw_torch", "adamw_torch_fused"))


def _moment_bytes(job: Job, item_bytes: int) -> int:
    """The least optimizer state for one trained weight that stays on the card."""
    return {"adamw_torch": 2 * item_bytes, "adamw_torch_fused": 2 * item_bytes, "adamw_8bit": 2}.get(
        job.run.optimizer, 0
    )


def weights_could_fit(job: Job) -> bool:
    """Whether the weights leave room, with their gradients and moments if they are trained. It is a lower bound."""
    run, spec = job.run, job.model.spec
    if spec is None:
        return True
    is_plain = run.strategy in WITHOUT_ENGINE
    dtype = run.dtype if is_plain and not job.format else "bf16"  # an engine or a trainer may narrow them
    weights = stored_bytes(job, dtype)
    if run.strategy in SHARDS_WEIGHTS and (run.efficient_loading or not job.format):
        weights = 0 if run.cpu_offload == "all" else weights // run.gpus
    room = usable_bytes(job) * (run.gpus if run.strategy == "split" else 1)
    if run.method != "full" or offloads(job):
        return weights <= room
    modules = modules_built(spec, run.head, run.num_labels, job.behaviours).counted()
    trained = sum(module.parameters * count for module, count in modules if not module.in_tower)
    each = ITEM_BYTES[dtype] + _moment_bytes(job, ITEM_BYTES[dtype])
    return weights + trained * each // (1 if is_plain else run.gpus) <= room
