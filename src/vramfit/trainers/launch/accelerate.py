"""The file that `accelerate launch --config_file` takes."""

from typing import Any

from vramfit.documents.keys import Keys
from vramfit.options.declared import ONE_PROCESS, Run
from vramfit.trainers.common.key_lists import LOW, key_list
from vramfit.trainers.common.reading import Reading, note_unknown
from vramfit.trainers.launch.configs import LauncherConfigs
from vramfit.trainers.launch.deepspeed import read_deepspeed, read_stage
from vramfit.trainers.launch.fsdp import BY_LAYER, Section, read_fsdp, strategy_word
from vramfit.trainers.launch.parallelism import SECTION, parallelism_config, read_parallelism


def engine_of(launcher: Keys) -> str:
    """NO, MULTI_GPU, FSDP or DEEPSPEED."""
    kind = str(launcher.get("distributed_type") or "NO").upper()  # YAML reads a bare NO as false
    if kind not in ("NO", "MULTI_GPU", "FSDP", "DEEPSPEED"):
        raise launcher.refuse("distributed_type", "vramfit models NO, MULTI_GPU, FSDP and DEEPSPEED.")
    return kind


def read_launcher(reading: Reading, launcher: Keys, launchers: LauncherConfigs, *, sets_precision: bool) -> None:
    """Trainer takes the launcher's precision only where its own arguments name none."""
    engine = engine_of(launcher)
    if engine != "NO" and (launcher.integer("num_processes") or -1) != -1:
        reading.take("gpus", launcher, "num_processes", launcher.integer("num_processes"))
    precision = launcher.get("mixed_precision") or "no"
    if precision == "fp8":
        reading.errs("mixed_precision", LOW, "is fp8, which keeps copies of weights and activations")
    elif sets_precision and precision != "no" and reading.options.get("autocast", "none") == "none":
        reading.take("autocast", launcher, "mixed_precision", launcher.text("mixed_precision"))
    if engine == "FSDP":
        read_fsdp(reading, Section(launcher.section("fsdp_config"), 1, False, "offload_params", efficient=True))
    elif engine == "DEEPSPEED":
        section = launcher.section("deepspeed_config")
        if config := launchers.deepspeed(section, "deepspeed_config_file"):
            read_deepspeed(reading, config)
        else:
            read_stage(reading, section, "zero_stage", 2, "offload_optimizer_device", "offload_param_device")
            if reading.options["strategy"] == "zero3":
                key = "zero3_save_16bit_model"
                reading.take("saving", section, key, "full" if section.boolean(key) else "sharded")
        if reading.options["strategy"] == "zero3" and not section.boolean("zero3_init_flag", True):
            reading.take("efficient_loading", section, "zero3_init_flag", False)
    read_parallelism(reading, launcher.section(SECTION))
    machines = launcher.integer("num_machines") or 1
    if machines > 1 and "gpus" in reading.options:
        reading.take("gpus_per_node", launcher, "num_machines", -(-reading.options["gpus"] // machines))
    if str(launcher.get("dynamo_config.dynamo_backend") or "no").lower() not in ("no", "false"):
        reading.errs("dynamo_config.dynamo_backend", LOW, "compiles the model, which changes what is kept")
    reading.note_unmodelled(launcher, key_list("accelerate").unmodelled)
    note_unknown(reading, launcher, key_list("accelerate").known, "not among the keys of accelerate 1.16.")


def _engine_settings(run: Run) -> dict[str, Any]:
    if run.strategy.startswith("zero"):
        zero = {
            "zero_stage": int(run.strategy[-1]),
            "offload_optimizer_device": "none" if run.cpu_offload == "none" else "cpu",
            "offload_param_device": "cpu" if run.cpu_offload == "all" else "none",
            "gradient_accumulation_steps": run.grad_accum,
            "zero3_init_flag": bool(run.efficient_loading),
            "zero3_save_16bit_model": run.saving == "full",
        }
        return {"distributed_type": "DEEPSPEED", "deepspeed_config": zero}
    if not run.strategy.startswith("fsdp"):
        return {"distributed_type": "MULTI_GPU" if run.gpus > 1 and run.strategy not in ONE_PROCESS else "NO"}
    fsdp = {
        "fsdp_version": 2 if run.strategy == "fsdp2" else 1,
        "fsdp_auto_wrap_policy": BY_LAYER if run.fsdp_wrap == "layers" else "NO_WRAP",
        "fsdp_reshard_after_forward": run.fsdp_reshard,
        "fsdp_offload_params": run.cpu_offload == "all",
        "fsdp_cpu_ram_efficient_loading": run.efficient_loading,
        "fsdp_state_dict_type": f"{run.saving}_STATE_DICT".upper(),
    }
    if run.strategy == "fsdp":
        fsdp["fsdp_reshard_after_forward"] = strategy_word(bool(run.fsdp_reshard), bool(run.fsdp_hybrid)).upper()
        fsdp |= {"fsdp_backward_prefetch": "BACKWARD_PRE", "fsdp_forward_prefetch": run.fsdp_forward_prefetch}
        fsdp["fsdp_sync_module_states"] = True
        fsdp["fsdp_use_orig_params"] = run.method == "full"  # peft wraps its adapters apart instead
    return {"distributed_type": "FSDP", "fsdp_config": fsdp}


def accelerate_config(run: Run) -> dict[str, Any]:
    return {
        "compute_environment": "LOCAL_MACHINE",
        "num_machines": -(-run.gpus // run.gpus_per_node),
        "num_processes": 1 if run.strategy in ONE_PROCESS else run.gpus,
        "mixed_precision": "no" if run.autocast == "none" else run.autocast,
        "use_cpu": False,
        **_engine_settings(run),
        **({SECTION: section} if (section := parallelism_config(run)) else {}),
    }
