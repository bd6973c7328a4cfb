"""How many GPUs a run uses and what is sharded, from a training file and its companions."""

from collections.abc import Mapping
from typing import Any

from vramfit.run.behaviours import Behaviours
from vramfit.trainers.accelerate import engine_of, read_launcher
from vramfit.trainers.companions import Companions
from vramfit.trainers.deepspeed import read_deepspeed, write_deepspeed
from vramfit.trainers.fsdp import read_fsdp, write_fsdp
from vramfit.trainers.keys import Keys
from vramfit.trainers.reading import Reading

_SYNC = "gradient_accumulation_kwargs.sync_each_batch"
_COUNTS = ("nproc_per_node", "num_processes")  # TRL hands these to its launcher
_SHARDS = "dp_shard_size"  # Axolotl's, which must equal the number of GPUs where nothing else divides them


def _uses_fsdp(keys: Keys, trainer: str) -> bool:
    return keys.is_on("fsdp") or (trainer == "axolotl" and keys.is_on("fsdp_config"))


def _read_own_fsdp(reading: Reading, keys: Keys, companions: Companions, trainer: str) -> None:
    words = [] if isinstance(keys.get("fsdp"), bool) else " ".join(keys.names("fsdp")).lower().split()
    config = companions.named(keys, "fsdp_config")
    if trainer == "axolotl":
        read_fsdp(reading, config, keys.integer("fsdp_version") or 1, words, "offload_params")
        if keys.is_on(_SHARDS) and "gpus" not in reading.options:
            reading.take("gpus", keys, _SHARDS, keys.integer(_SHARDS))
    else:
        read_fsdp(reading, config, 2 if reading.behaviours.trainer_prefers_fsdp2 else 1, words, "cpu_offload")
    if not reading.origins["strategy"].place:
        reading.take("strategy", keys, keys.first("fsdp_version", "fsdp", "fsdp_config"), reading.options["strategy"])


def read_sharding(reading: Reading, keys: Keys, companions: Companions, trainer: str) -> None:
    if keys.is_on("deepspeed") and _uses_fsdp(keys, trainer):
        raise keys.refuse("deepspeed", "FSDP is set too, and a run takes one engine. Keep one.")
    if launcher := companions.launcher(keys):
        read_launcher(reading, launcher, companions, sets_precision=trainer != "axolotl")
    if trainer == "trl" and keys.has(count := keys.first(*_COUNTS)) and keys.get(count) not in ("auto", "gpu"):
        reading.take("gpus", keys, count, keys.integer(count))
    if config := companions.deepspeed(keys):
        reading.options.pop("cpu_offload", None)
        read_deepspeed(reading, config)
    elif _uses_fsdp(keys, trainer):
        _read_own_fsdp(reading, keys, companions, trainer)
    else:
        reading.note_idle(keys, ("fsdp_config",), "without fsdp")
    if reading.known("strategy", "").startswith("fsdp"):
        config = companions.named(keys, "accelerator_config")
        reading.take("sync_each_batch", config, _SYNC, config.boolean(_SYNC))
    if reading.known("gpus") is None and (reading.known("strategy") or (launcher and engine_of(launcher) != "NO")):
        reading.lacks_gpu_count = True
        reading.warnings.append("No file says how many GPUs share the run, so it is estimated on one. Add --gpus N.")


def write_sharding(
    options: Mapping[str, Any], keys: Keys, companions: Companions, trainer: str, behaviours: Behaviours
) -> dict[str, Any]:
    """Nothing of the strategy where the launcher's file decides it."""
    counts = {"trl": _COUNTS, "axolotl": (_SHARDS,)}.get(trainer, ())
    edits = {key: options["gpus"] for key in counts if "gpus" in options and keys.has(key)}
    if options.get("sync_each_batch") and not isinstance(keys.get("accelerator_config"), str):
        edits[f"accelerator_config.{_SYNC}"] = True
    launcher, fsdp = companions.launcher(keys), _uses_fsdp(keys, trainer)
    if launcher and engine_of(launcher) in ("FSDP", "DEEPSPEED") and not (fsdp or keys.is_on("deepspeed")):
        return edits
    engine = options.get("strategy", "fsdp" if fsdp else "zero" if keys.is_on("deepspeed") else "")[:4]
    if engine == "zero":
        edits |= write_deepspeed(options, companions.deepspeed(keys))
    elif keys.is_on("deepspeed"):
        edits["deepspeed"] = None
    if engine == "fsdp":
        edits |= write_fsdp(options, keys, axolotl=trainer == "axolotl", as_switch=behaviours.trainer_prefers_fsdp2)
    elif fsdp:
        edits |= {key: None for key in ("fsdp", "fsdp_config") if keys.has(key)}
    return edits
