"""How many GPUs a command takes and what shards them: its launcher's options, its environment, and Slurm's lines."""

import os
import re
from dataclasses import dataclass
from typing import Any

from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.parsers import config_file, options_of
from vramfit.readers.scripts.shell import Command
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import REST, Unknown, Value, plain, plain_or
from vramfit.trainers.launch.commands import PROGRAMS

_WRAPPERS = ("time", "nohup", "exec", "srun", "sudo", "uv", "poetry", "conda", "pixi", "nice", "timeout", "env")
_SPAWNERS = re.compile(r"torchrun|accelerate|deepspeed|torch\.distributed\.(run|launch)|accelerate\.commands\.launch")
_PROGRAMS = {name for each in PROGRAMS for name in (*each.commands, *each.modules)}
_PYTHON = re.compile(r"python[\d.]*")
_SBATCH = re.compile(r"(?m)^#SBATCH\s+(--gres|--gpus-per-node|--gpus|-G|--nodes|-N)[= ]\s*(gpu)?(?:\S*:)?(\d{1,6})\b")
_DEEPSPEED_KEYS = (
    *("zero_stage", "deepspeed_config_file", "zero3_init_flag", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device"),
)


def allocated_gpus(source: Source) -> dict[str, Value]:
    """Slurm's variables, as the #SBATCH lines decide them."""
    asked = {
        {"--gres": "--gpus-per-node", "-G": "--gpus", "-N": "--nodes"}.get(found[1], found[1]): found
        for found in _SBATCH.finditer(source.text)
        if found[1] != "--gres" or found[2]
    }
    nodes = max(1, int(asked["--nodes"][3])) if "--nodes" in asked else 1
    if not (found := asked.get("--gpus-per-node") or asked.get("--gpus")):
        return {}
    each = int(found[3]) if "--gpus-per-node" in asked else -(-int(found[3]) // nodes)
    counts = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes) | {"SLURM_GPUS": each * nodes}
    counts |= dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), each)
    return {name: Value(str(count), Spot(source, found.span(3))) for name, count in counts.items()}


@dataclass
class Launcher:
    spawns: bool = False  # it starts one process on each GPU
    gpus: Value | None = None  # that it names
    visible: Value | None = None  # that the environment gives it
    nodes: int = 1
    accelerate: dict[str, Any] | None = None
    unknown: Spot | None = None

    def apply(self, found: Found) -> None:
        """A trainer's own command spawns by itself, and may name a count among its options."""
        gpus, is_named = self.gpus, bool(found.get("num_processes") or (self.accelerate or {}).get("num_processes"))
        if gpus is None and not is_named and (self.spawns or not found.is_script):
            gpus = self.visible
        elif gpus is None and not is_named and plain_or(self.visible, 1) != 1 and "device_map" not in found.entries:
            what = "sees several GPUs without a launcher, so Trainer gathers their outputs on the first"
            found.unknowns["python"] = found.start, what
        if gpus:
            found.options["gpus"] = gpus
            if self.nodes > 1 and isinstance(gpus.data, int):
                found.options["gpus_per_node"] = Value(-(-gpus.data // self.nodes), gpus.spot)
        elif self.spawns and not is_named:
            found.lacks_gpu_count = True
        if self.unknown:
            found.unknowns[self.unknown.text[:80]] = self.unknown, "could hold more of the launcher's options"
        found.launcher = self.accelerate


def _count(value: Value | None, times: Value | None = None) -> Value | None:
    """None for a word that leaves the count to the machine."""
    if value is None or value.data in ("gpu", "auto", -1):
        return None
    numbers = [plain_or(each) for each in (value, times or Value(1))]
    numbers = [int(each) if isinstance(each, str) and each.isdecimal() and len(each) < 9 else each for each in numbers]
    return Value(numbers[0] * numbers[1] if all(type(each) is int for each in numbers) else Unknown(), value.spot)


def _listed(value: Value | None) -> Value | None:
    """The length of a list of devices, such as 0,1 or localhost:0,1."""
    if value is None or value.data == "all":
        return None
    is_known = isinstance(value.data, str | int)
    return Value(len(re.split("[,@]", str(value.data))) if is_known else Unknown(), value.spot)


def _accelerate_values(given: dict[str, Value], circumstances: Circumstances) -> dict[str, Any] | None:
    file = config_file(given["config_file"], circumstances) if "config_file" in given else {}
    values = {key: plain(each) for key, each in file.items()}
    said = {key: plain_or(each) for key, each in given.items()}
    kinds = {"use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "multi_gpu": "MULTI_GPU"}
    kind = next((kind for key, kind in kinds.items() if said.get(key)), values.get("distributed_type"))
    sections = {
        "fsdp_config": {key: value for key, value in said.items() if key.startswith("fsdp_")},
        "deepspeed_config": {key: said[key] for key in _DEEPSPEED_KEYS if key in said},
    }
    values |= {key: (values.get(key) or {}) | more for key, more in sections.items() if more}
    values |= {"mixed_precision": said["mixed_precision"]} if "mixed_precision" in said else {}
    values |= {"dynamo_config": {"dynamo_backend": said["dynamo_backend"]}} if "dynamo_backend" in said else {}
    return values | {"distributed_type": kind or "NO"} if values or kind else None


def launcher_of(
    command: Command, circumstances: Circumstances, allocated: Value | None
) -> tuple[Launcher, list[Value]]:
    """With the words from the program on. There are none for a command that starts no program of ours."""
    names = [os.path.basename(each.data) if isinstance(each.data, str) else "" for each in command.words]
    at = next((at for at, name in enumerate(names) if name in _PROGRAMS or name.endswith(".py")), None)
    opens = names and (names[0] in _WRAPPERS or _PYTHON.fullmatch(names[0]) or _SPAWNERS.fullmatch(names[0]))
    if at is None or (at and not opens) or "pip" in names[:at]:
        return Launcher(), []
    spawner = next((index for index, name in enumerate(names[:at]) if _SPAWNERS.fullmatch(name)), None)
    environment, words = command.environment, command.words[at:]
    visible = _count(environment.get("NPROC_PER_NODE"), environment.get("NNODES"))
    launcher = Launcher(visible=visible or _listed(environment.get("CUDA_VISIBLE_DEVICES")) or _count(allocated))
    if "--" in (texts := [each.data for each in words]):  # a trainer's command hands the rest to its launcher
        given = options_of(words[texts.index("--") + 1 :])
    elif spawner is None:
        return launcher, words
    else:
        given = options_of(command.words[spawner + 1 : at])
    nodes = given.get("nnodes") or given.get("num_nodes")
    launcher.spawns, launcher.unknown = True, given[REST].site if REST in given else None
    named = _count(given.get("nproc_per_node") or given.get("num_gpus"), nodes) or _count(given.get("num_processes"))
    launcher.gpus = named or _listed(given.get("include") or given.get("gpu_ids"))
    count = plain_or(_count(nodes or given.get("num_machines")))
    launcher.nodes, launcher.accelerate = count or 1, _accelerate_values(given, circumstances)
    return launcher, words
