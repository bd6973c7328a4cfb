"""How many GPUs a run uses and what is sharded, from a training file and its launcher configs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.launch.accelerate import engine_of, read_launcher
from vramfit.trainers.launch.configs import LauncherConfigs, blank_document, find_file
from vramfit.trainers.launch.deepspeed import read_deepspeed, write_deepspeed
from vramfit.trainers.launch.fsdp import (
    note_wrapped_classes,
    read_fsdp,
)

_SYNC = "gradient_accumulation_kwargs.sync_each_batch"
_STEPS = "accelerator_config.gradient_accumulation_kwargs.num_steps"


def _read_own_fsdp(reading: Reading, keys: Keys, launchers: LauncherConfigs, config_format: ConfigFormat) -> None:
    section = config_format.fsdp.section(keys, launchers.named(keys, "fsdp_config"), reading)
    # What a launcher has exported still holds where the trainer's own file is silent.
    launched = reading.options
    if keys.is_on("fsdp_min_num_params"):
        reading.errs("fsdp_min_num_params", LOW, "gathers units of a size, and not the layers")
    note_wrapped_classes(reading, keys, "fsdp_transformer_layer_cls_to_wrap")
    wraps, efficient = launched.get("fsdp_wrap") == "layers", launched.get("efficient_loading", False)
    read_fsdp(reading, section._replace(wraps=section.wraps or wraps, efficient=efficient))
    if not reading.origins["strategy"].place:
        reading.take("strategy", keys, keys.first("fsdp_version", "fsdp", "fsdp_config"), reading.options["strategy"])


def _stock_deepspeed(keys: Keys, config_format: ConfigFormat) -> Keys | None:
    """The trainer's own DeepSpeed config of that name, unless there is such a file here."""
    written = keys.get("deepspeed")
    for name, values in config_format.stock_deepspeed.items():
        if isinstance(written, str) and f"/{written}".endswith(f"/{name}") and not find_file(keys, "deepspeed"):
            return Keys(blank_document(f"{config_format.title}'s {Path(name).name}"), values, "pydantic")
    return None


def read_sharding(reading: Reading, keys: Keys, launchers: LauncherConfigs, config_format: ConfigFormat) -> None:
    if keys.is_on("deepspeed") and config_format.fsdp.is_on(keys):
        raise keys.refuse("deepspeed", "FSDP is set too, and a run takes one engine. Keep one.")
    if keys.has(_STEPS) and reading.options.get("grad_accum", 1) == 1:  # Trainer.create_accelerator_and_postprocess
        reading.take("grad_accum", keys, _STEPS, keys.integer(_STEPS))
    if launcher := launchers.launcher(keys):
        read_launcher(reading, launcher, launchers, sets_precision=config_format.takes_launchers_precision)
    if count := next((key for key in config_format.gpu_count_keys if keys.get(key) not in (None, "auto", "gpu")), None):
        reading.take("gpus", keys, count, keys.integer(count))
    if stock := _stock_deepspeed(keys, config_format):
        reading.warnings.append(
            f"The DeepSpeed config is taken to be {stock.document.path}. If yours differs, give --deepspeed FILE."
        )
    if config := stock or launchers.deepspeed(keys):
        reading.options.pop("cpu_offload", None)
        read_deepspeed(reading, config)
    elif config_format.fsdp.is_on(keys):
        _read_own_fsdp(reading, keys, launchers, config_format)
    else:
        reading.note_idle(keys, ("fsdp_config",), "without fsdp")
    if reading.known("strategy", "").startswith("fsdp"):
        config = launchers.named(keys, "accelerator_config")
        reading.take("sync_each_batch", config, _SYNC, config.boolean(_SYNC))
    if reading.known("gpus") is None and (reading.known("strategy") or (launcher and engine_of(launcher) != "NO")):
        reading.lacks_gpu_count = True
        reading.warnings.append("No file says how many GPUs share the run, so it is estimated on one. Add --gpus N.")


def write_sharding(
    options: Mapping[str, Any],
    keys: Keys,
    launchers: LauncherConfigs,
    config_format: ConfigFormat,
    behaviours: Behaviours,
) -> dict[str, Any]:
    """Write the GPUs and the strategy. A strategy that accelerate's config sets is left to that file."""
    edits = {key: options["gpus"] for key in config_format.gpu_count_keys if "gpus" in options and keys.has(key)}
    if options.get("sync_each_batch") and not isinstance(keys.get("accelerator_config"), str):
        edits[f"accelerator_config.{_SYNC}"] = True
    launcher, fsdp = launchers.launcher(keys), config_format.fsdp.is_on(keys)
    if launcher and engine_of(launcher) in ("FSDP", "DEEPSPEED") and not (fsdp or keys.is_on("deepspeed")):
        return edits
    engine = options.get("strategy", "fsdp" if fsdp else "zero" if keys.is_on("deepspeed") else "")[:4]
    if engine == "zero":
        edits |= write_deepspeed(options, _stock_deepspeed(keys, config_format) or launchers.deepspeed(keys))
    elif keys.is_on("deepspeed"):
        edits["deepspeed"] = None
    if engine == "fsdp":
        edits |= config_format.fsdp.write(options, keys, behaviours)
    elif fsdp:
        edits |= {key: None for key in ("fsdp", "fsdp_config") if keys.has(key)}
    return edits
