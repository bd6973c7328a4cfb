"""How an Axolotl file sets FSDP up."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.launch.fsdp import (
    BY_LAYER,
    FsdpSpelling,
    Section,
    config_edits,
    in_config,
    spelled,
    version_of,
    words_of,
)


def _section(keys: Keys, config: Keys, reading: Reading) -> Section:
    """setup_fsdp_envs hands the section to accelerate, and Trainer's own defaults fill the gaps."""
    words, version = words_of(keys), 1 if reading.behaviours.axolotl_has_fsdp1 else 2
    wraps = reading.behaviours.trainer_prefers_fsdp2 or "auto_wrap" in words
    return Section(config, keys.integer("fsdp_version") or version, wraps, "offload_params", words)


def _write(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    if isinstance(keys.get("fsdp_config"), str):
        return {}
    config = keys.section("fsdp_config")
    version = version_of(options, keys.integer("fsdp_version") or 1)
    inside = {"auto_wrap_policy": BY_LAYER, "reshard_after_forward": True} if not config.values else {}
    inside |= config_edits(options, config, version)
    if "fsdp_wrap" in options:
        inside["auto_wrap_policy"] = BY_LAYER if options["fsdp_wrap"] == "layers" else "NO_WRAP"
    if "strategy" in options and config.has(spelled(config, "version")):
        inside["version"] = version
    if "cpu_offload" in options and (options["cpu_offload"] == "all") != config.is_on(
        spelled(config, "offload_params")
    ):
        inside["offload_params"] = options["cpu_offload"] == "all"
    return ({"fsdp_version": version} if "strategy" in options else {}) | in_config(config, inside)


FSDP = FsdpSpelling(lambda keys: keys.is_on("fsdp") or keys.is_on("fsdp_config"), _section, _write)
