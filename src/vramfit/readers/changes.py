"""Options in a user's words: as flags, as the keys of a trainer's file, or as steps to take by hand."""

import shlex
from collections.abc import Mapping
from typing import Any

from vramfit.data.names import each_of
from vramfit.documents.keys import Keys
from vramfit.documents.yaml_text import as_yaml
from vramfit.errors import either
from vramfit.options.declared import DATA_SETS, TRAINER_NAMES, Run, flag
from vramfit.options.formats import FORMATS
from vramfit.options.targets import ALL_LINEAR
from vramfit.releases.behaviours import behaviours_of
from vramfit.releases.versions import versions_for
from vramfit.run.optimizations import OPTIMIZATIONS
from vramfit.trainers import CONFIG_FORMATS, config_format_named, trainer_named
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.launch.accelerate import accelerate_config
from vramfit.trainers.launch.configs import LauncherConfigs, blank_document
from vramfit.trainers.launch.sharding import write_sharding
from vramfit.trainers.python.keywords import LOOP_KERNELS, PYTHON, extensions

SHARDING = ("gpus", "strategy", "cpu_offload", "context_parallel")
_IN_ONE_PROCESS = 'load the model with device_map="auto", and start one process that sees {:,} GPUs'


def as_flags(options: Mapping[str, Any]) -> str:
    """Ready for a shell."""

    def word(value: object) -> str:
        text = ",".join(value) if isinstance(value, tuple) else str(value)
        return shlex.quote(text.lower() if isinstance(value, bool) else text)

    given = [(name, value) for name, value in options.items() if value is not None]
    spread = [(name, each) for name, value in given for each in (each_of(value) if name in DATA_SETS else [value])]
    return " ".join(f"{flag(name)} {word(value)}" for name, value in spread)


def write_options(
    trainer: ConfigFormat, options: Mapping[str, Any], keys: Keys, launchers: LauncherConfigs
) -> dict[str, Any]:
    """The edits that make a file say these options, as far as it can."""
    behaviours = behaviours_of(versions_for(options.get("versions"), trainer.name))
    if options.get("quant") and FORMATS[options["quant"]].saved_only:  # the checkpoint says that, and no key
        options = {name: value for name, value in options.items() if name != "quant"} | {"method": "lora"}
    edits = trainer.write(options, keys, behaviours)
    return edits if not trainer.describes_run else edits | write_sharding(options, keys, launchers, trainer, behaviours)


def keys_for(trainer: ConfigFormat, run: Run) -> dict[str, Any]:
    """Every key that bears on memory, dotted, so that nothing is left to a default that may change."""
    options = {name: value for name, value in vars(run).items() if value is not None}
    if run.method != "full" and run.lora_targets is None:  # only the tracer knows the names
        options["lora_targets"] = (ALL_LINEAR,)
    if not run.modules_to_save:
        options.pop("modules_to_save", None)
    return write_options(trainer, options, Keys.of(blank_document(trainer.name), trainer.conversion), LauncherConfigs())


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for key, each in values.items()
        for name, value in (each.items() if isinstance(each, Mapping) else [(key, each)])
    }


def _makers(option: str) -> str:
    trainers = map(trainer_named, TRAINER_NAMES)
    return either(f"{each.title}'s" for each in trainers if option in each.optimizations and not each.bare_loop)


def instructions(unsaid: Mapping[str, Any], before: Run, after: Run) -> tuple[str, ...]:
    found = [words for each in (*extensions(), PYTHON) for name, words in each.instructions.items() if name in unsaid]
    if trainer_named(after.trainer).bare_loop:
        found += [
            words.format(_makers(name))
            for name, words in LOOP_KERNELS.items()
            if unsaid.get(name) == OPTIMIZATIONS[name]
        ]
    if after.strategy == "split":
        found += [_IN_ONE_PROCESS.format(after.gpus)] * bool({*SHARDING} & {*unsaid})
    elif any(getattr(before, name) != getattr(after, name) for name in SHARDING[1:]) and {*SHARDING[1:]} & {*unsaid}:
        old = _flat(accelerate_config(before))
        changed = (
            f"{key}: {as_yaml(value)}"
            for key, value in _flat(accelerate_config(after)).items()
            if old.get(key) != value
        )
        found.append(f"in accelerate's file, {', '.join(changed)}")
    elif "gpus" in unsaid:
        found.append(f"launch {after.gpus:,} processes, one on each GPU")
    newly_zero = after.strategy.startswith("zero") and not before.strategy.startswith("zero")
    if after.trainer in CONFIG_FORMATS and newly_zero and after.gpus == 1:
        found.append(config_format_named(after.trainer).for_zero_on_one_gpu)
    return tuple(filter(None, found))
