"""How a live trainer was launched, as accelerate's file would say it."""

import os
from typing import Any

from vramfit.trainers.launch.parallelism import KEYS, SECTION

OFF_THE_CARDS = ("cpu", "disk")


def launcher_of(trainer: Any) -> dict[str, Any] | None:
    """`accelerate launch` hands its fsdp_config on as variables, of the same names but for one."""
    processes, state = trainer.args.world_size, trainer.accelerator.state
    found = {"distributed_type": "MULTI_GPU", "num_processes": processes}
    found["num_machines"] = -(-processes // int(os.environ.get("LOCAL_WORLD_SIZE", processes)))
    if config := getattr(trainer.accelerator, "parallelism_config", None):
        found[SECTION] = {key: getattr(config, key.removeprefix(f"{SECTION}_"), None) for key in KEYS}
    section: dict[str, Any]
    if plugin := getattr(state, "deepspeed_plugin", None):
        section = {"deepspeed_config_file": plugin.deepspeed_config, "zero3_init_flag": bool(plugin.zero3_init_flag)}
        return found | {"distributed_type": "DEEPSPEED", "deepspeed_config": section}
    if trainer.is_fsdp_enabled and not trainer.args.fsdp:
        section = {name.lower(): value for name, value in os.environ.items() if name.startswith("FSDP_")}
        section["fsdp_transformer_layer_cls_to_wrap"] = section.pop("fsdp_transformer_cls_to_wrap", None)
        return found | {"distributed_type": "FSDP", "fsdp_config": section}
    return found if processes > 1 else None


def device_map_of(trainer: Any) -> dict[str, Any]:
    """Empty unless the model is split over several cards."""
    device_map = getattr(trainer.model, "hf_device_map", None) or {}
    return device_map if len(set(device_map.values()) - set(OFF_THE_CARDS)) > 1 else {}


def one_process_of(trainer: Any) -> dict[str, Any]:
    """The options of a trainer that has several cards to itself."""
    if device_map := device_map_of(trainer):
        return {"strategy": "split", "gpus": len(set(device_map.values()) - set(OFF_THE_CARDS))}
    return {"strategy": "dp", "gpus": trainer.args.n_gpu} if trainer.args.n_gpu > 1 else {}
