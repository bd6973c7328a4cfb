"""Which program a command starts, on how many GPUs, and what shards it."""

import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.shell.state import GAP, Word, is_known
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.parsers import config_file, options_of
from vramfit.readers.scripts.values import REST, Unknown, Value, plain, plain_or
from vramfit.readers.scripts.visible import visible_variable
from vramfit.trainers.launch.commands import COMMANDS
from vramfit.trainers.launch.parallelism import parallelism_in
from vramfit.trainers.python.cards import IS_LAUNCHED

_SPAWNERS = re.compile(
    r"torchrun|deepspeed|torch\.distributed\.(run|launch)|accelerate\.commands\.launch|accelerate-launch"
)
_PYTHON = re.compile(r"i?python[\d.]*")
_NAMES_PYTHON = re.compile(r"(?i)\S*(py|interp)\S*|.{0,3}\((which|command -v) python\S*")
_DEEPSPEED_KEYS = (
    *("zero_stage", "deepspeed_config_file", "zero3_init_flag", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device"),
)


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
        elif gpus is None and not is_named and "gpus" not in found.options:
            found.put(IS_LAUNCHED, Value(False, found.start))
            gpus = self.visible if plain_or(self.visible, 1) != 1 else None
        if self.spawns and found.is_script:
            found.put(IS_LAUNCHED, Value(True, found.start))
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


def _parallelism(said: dict[str, Any], in_file: bool, circumstances: Circumstances) -> dict[str, Any]:
    """The launcher's flags and variables each count only where a switch turns them on."""
    if in_file or said.get("use_parallelism_config"):
        return {key: value for key, value in said.items() if key.startswith("parallelism_config_")}
    return parallelism_in({name: plain_or(value) for name, value in circumstances.environment.items()})


def _accelerate_values(given: dict[str, Value], circumstances: Circumstances) -> dict[str, Any] | None:
    file = config_file(given["config_file"], circumstances) if "config_file" in given else {}
    values = {key: plain(each) for key, each in file.items() if key != REST}
    said = {key: plain_or(each) for key, each in given.items()}
    kinds = {"use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "multi_gpu": "MULTI_GPU"}
    kind = next((kind for key, kind in kinds.items() if said.get(key)), values.get("distributed_type"))
    sections = {
        "fsdp_config": {key: value for key, value in said.items() if key.startswith("fsdp_")},
        "parallelism_config": _parallelism(said, "parallelism_config" in values, circumstances),
        "deepspeed_config": {key: said[key] for key in _DEEPSPEED_KEYS if key in said},
    }
    values |= {key: (values.get(key) or {}) | more for key, more in sections.items() if more}
    values |= {"mixed_precision": said["mixed_precision"]} if "mixed_precision" in said else {}
    values |= {"dynamo_config": {"dynamo_backend": said["dynamo_backend"]}} if "dynamo_backend" in said else {}
    return values | {"distributed_type": kind or "NO"} if values or kind else None


class Program(NamedTuple):
    kind: str  # file, module, code or stdin for Python, and else command
    words: list[Word]  # its name, and its arguments
    spawner: list[Word] | None = None  # the options of the launcher that starts it
    is_launch_unknown: bool = False  # an unknown word stands where Python or a launcher would


def program_of(words: list[Word]) -> Program:
    """What `python` or a launcher would start."""
    first, name = words[0], os.path.basename(words[0].text)
    if _SPAWNERS.fullmatch(name) or (name == "accelerate" and words[1:] and words[1].text == "launch"):
        return _spawned(words[1 + (name == "accelerate") :])
    if name.endswith(".py"):
        return Program("file", words)
    is_named = bool(first.site and _NAMES_PYTHON.fullmatch(first.site.text))
    if _PYTHON.fullmatch(name) or (not is_known(name) and is_named):
        return _under_python(words[1:])
    if not is_known(name) and (program := _spawned(words[1:])).kind != "command":
        return program._replace(spawner=None, is_launch_unknown=True)
    return Program("command", words)


def _under_python(words: list[Word]) -> Program:
    at = 0
    while at < len(words) and (option := words[at].text).startswith("-") and option != "-":
        if option in ("-V", "--version", "-h", "--help"):
            return Program("command", [Word("true")])
        if re.fullmatch(r"-[a-zA-Z]*[mc]", option) and (rest := words[at + 1 :]):
            if option[-1] == "m" and _SPAWNERS.fullmatch(rest[0].text):
                return _spawned(rest[1:])
            return Program("module" if option[-1] == "m" else "code", rest)
        at += 1 + (option in ("-W", "-X"))
    return (
        Program("file", words[at:])
        if words[at:] and words[at].text != "-"
        else Program("stdin", [Word("-"), *words[at + 1 :]])
    )


def _spawned(words: list[Word]) -> Program:
    is_module = False
    for at, word in enumerate(words):
        if word.text in ("-m", "--module"):
            is_module = True
        elif word.text.startswith("-"):
            continue
        elif word.text.endswith(".py") or os.path.basename(word.text) in COMMANDS:
            return Program("file" if word.text.endswith(".py") else "command", words[at:], words[:at])
        elif (
            is_module
            and re.fullmatch(r"[A-Za-z_][\w.]*", word.text)
            and ("." in word.text or words[at - 1].text in ("-m", "--module"))
        ):
            return Program("module", words[at:], words[:at])
    return Program("command", [Word(GAP, site=words[-1].site if words else None)])


def launcher_of(program: Program, circumstances: Circumstances) -> Launcher:
    environment, words = circumstances.environment, [each.value for each in program.words]
    visible = _count(environment.get("NPROC_PER_NODE"), environment.get("NNODES"))
    visible = (
        visible or _listed(environment.get(visible_variable(environment))) or _count(environment.get("SLURM_GPUS"))
    )
    launcher = Launcher(visible=visible)
    texts = [each.data for each in words]
    if "--" in texts and str(texts[0]).endswith(COMMANDS):  # a trainer's command hands the rest to its launcher
        given = options_of(words[texts.index("--") + 1 :])
    elif program.spawner is None:
        return launcher
    else:
        given = options_of([each.value for each in program.spawner])
    nodes = given.get("nnodes") or given.get("num_nodes")
    launcher.spawns, launcher.unknown = True, given[REST].site if REST in given else None
    named = _count(given.get("nproc_per_node") or given.get("num_gpus"), nodes) or _count(given.get("num_processes"))
    launcher.gpus = named or _listed(given.get("include") or given.get("gpu_ids"))
    count = plain_or(_count(nodes or given.get("num_machines")))
    launcher.nodes, launcher.accelerate = count or 1, _accelerate_values(given, circumstances)
    return launcher
