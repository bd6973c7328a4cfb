"""The command that starts an emitted script."""

from vramfit.options.declared import ONE_PROCESS, Run
from vramfit.run.sharding import ZERO_SIZES
from vramfit.trainers.launch.accelerate import accelerate_config
from vramfit.trainers.launch.parallelism import parallelism_variables

_ENGINES = {"FSDP": "--use_fsdp", "DEEPSPEED": "--use_deepspeed", "MULTI_GPU": "--multi_gpu"}


def beyond_accelerate(run: Run) -> list[str]:
    """The options that only DeepSpeed's own config can say."""
    usual = ZERO_SIZES | {"zero_overlap": run.strategy == "zero3"} if run.strategy.startswith("zero") else {}
    return [name for name, value in usual.items() if getattr(run, name) != value]


def launch_command(run: Run) -> str:
    """accelerate takes each key of its config as a flag, so the script needs no second file."""
    if run.strategy in ("single", *ONE_PROCESS):  # Trainer takes every card that it sees
        return f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(run.gpus)))} python FILE"
    config = accelerate_config(run)
    settings = {key: config[key] for key in ("num_machines", "num_processes", "mixed_precision")}
    if beyond_accelerate(run):
        del settings["mixed_precision"]  # accelerate refuses it beside a config file
        settings["deepspeed_config_file"] = "ds.json"
    else:
        settings |= config.get("fsdp_config") or config.get("deepspeed_config") or {}
    flags = [f"--{key} {str(value).lower() if isinstance(value, bool) else value}" for key, value in settings.items()]
    command = " ".join(filter(None, ("accelerate launch", _ENGINES.get(config["distributed_type"]), *flags, "FILE")))
    return (
        parallelism_variables(run)
        + command
        + "  # `--emit deepspeed` writes ds.json" * ("deepspeed_config_file" in settings)
    )
