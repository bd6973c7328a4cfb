"""accelerate's ParallelismConfig, of which context parallelism is modelled."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.options.declared import Run
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading

SECTION = "parallelism_config"
_SWITCH = "ACCELERATE_USE_PARALLELISM_CONFIG"
_RING, _ULYSSES, _SHARDS = (f"{SECTION}_{name}_size" for name in ("cp", "sp", "dp_shard"))
_UNMODELLED = {
    f"{SECTION}_tp_size": "splits tensors across GPUs",
    f"{SECTION}_dp_replicate_size": "shards within groups of GPUs, of which each has a copy",
}
_SETTINGS = "cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable sp_attn_implementation"
KEYS = (_RING, _ULYSSES, _SHARDS, *_UNMODELLED, *(f"{SECTION}_{name}" for name in _SETTINGS.split()))


def read_parallelism(reading: Reading, section: Keys) -> None:
    """Call it once the strategy is known."""
    strategy = reading.options.get("strategy", "")
    for key, engine, title in ((_RING, "fsdp2", "FSDP2"), (_ULYSSES, "zero", "DeepSpeed")):
        if (ways := section.integer(key) or 1) > 1:
            if not strategy.startswith(engine):
                raise section.refuse(key, f"it works only under {title}.")
            reading.take("context_parallel", section, key, ways)
    if section.get(key := f"{SECTION}_cp_comm_strategy") == "alltoall" and section.integer(_RING) not in (None, 1):
        reading.errs(key, HIGH, "fetches one GPU's keys and values at a time")
    for key, what in _UNMODELLED.items():
        if (section.integer(key) or 1) > 1:
            reading.errs(key, LOW, what)
    for key in section.values:
        if key not in KEYS and section.is_on(key):
            reading.errs(key, LOW, f"is not among the keys of {SECTION} that vramfit knows")


def parallelism_in(environment: Mapping[str, Any]) -> dict[str, Any]:
    """The section that Accelerator makes of these variables."""
    if str(environment.get(_SWITCH)).lower() != "true":
        return {}
    return {key: environment[key.upper()] for key in KEYS if key.upper() in environment}


def parallelism_config(run: Run) -> dict[str, Any]:
    if run.context_parallel == 1:
        return {}
    if run.strategy == "fsdp2":  # which shards over both dimensions
        return {_SHARDS: run.replicas, _RING: run.context_parallel}
    return {_SHARDS: run.replicas, _ULYSSES: run.context_parallel, f"{SECTION}_sp_attn_implementation": run.attention}


def parallelism_variables(run: Run) -> str:
    """What opens a command. `accelerate launch` takes the same as flags only with FSDP2."""
    variables = [f"{key.upper()}={value} " for key, value in parallelism_config(run).items()]
    return "".join([f"{_SWITCH}=true ", *variables]) if variables else ""
