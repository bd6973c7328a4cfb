"""FSDP's settings, which accelerate, Trainer and Axolotl each spell in their own way."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading, note_unknown

BY_LAYER = "TRANSFORMER_BASED_WRAP"
STATE_DICTS = {"FULL_STATE_DICT": "full", "SHARDED_STATE_DICT": "sharded", "LOCAL_STATE_DICT": "sharded"}
_EFFICIENT = "cpu_ram_efficient_loading"


class Sharding(NamedTuple):
    reshards: bool
    hybrid: bool


# accelerate also takes each strategy's number, and FSDP2 a boolean. None is no sharding at all.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), Sharding(reshards=True, hybrid=False)),
    **dict.fromkeys(("shard_grad_op", "2", "false"), Sharding(reshards=False, hybrid=False)),
    **dict.fromkeys(("no_shard", "3")),
    **dict.fromkeys(("hybrid_shard", "4"), Sharding(reshards=True, hybrid=True)),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), Sharding(reshards=False, hybrid=True)),
}


def strategy_word(reshards: bool, hybrid: bool) -> str:
    return next(word for word, how in _STRATEGIES.items() if how == (reshards, hybrid))


class Section(NamedTuple):
    """An fsdp_config, with the defaults of the program that reads it."""

    config: Keys
    version: int
    wraps: bool  # by layer, where it names no policy
    offload_key: str | None  # None where only a word of `fsdp` can ask for that
    words: Sequence[str] = ()  # of Trainer's older `fsdp` argument
    efficient: bool = False  # the default of cpu_ram_efficient_loading
    reads_policy: bool = True


def spelled(config: Keys, *names: str) -> str:
    return config.first(*(spelling for name in names for spelling in (f"fsdp_{name}", name)))


def _read_units(reading: Reading, section: Section) -> None:
    config = section.config
    key, usual = spelled(config, "auto_wrap_policy"), BY_LAYER if section.wraps else "NO_WRAP"
    policy = config.text(key, usual).upper() if section.reads_policy else usual
    if not section.reads_policy and config.has(key):
        reading.note_idle(config, (key,), "in this release of transformers, which wraps only with auto_wrap in fsdp")
    if policy not in (BY_LAYER, "NO_WRAP", "SIZE_BASED_WRAP"):
        raise config.refuse(key, f"use {BY_LAYER}, SIZE_BASED_WRAP or NO_WRAP.")
    reading.take("fsdp_wrap", config, key, "model" if policy == "NO_WRAP" else "layers")
    if policy == "SIZE_BASED_WRAP" or (
        not section.reads_policy and config.is_on(key := spelled(config, "min_num_params"))
    ):
        reading.errs(config.prefix + key, LOW, "gathers units of a size, and not the layers")
    if policy == BY_LAYER:
        note_wrapped_classes(reading, config, spelled(config, "transformer_layer_cls_to_wrap"))


def note_wrapped_classes(reading: Reading, keys: Keys, key: str) -> None:
    classes = ",".join(keys.names(key)).split(",")
    if any(classes) and not any(re.search(r"(Layer|Block)\s*$", name) for name in classes):
        reading.errs(keys.prefix + key, LOW, "names no layer's class, so other units are gathered")


def _read_transfers(reading: Reading, section: Section, version: int) -> None:
    config = section.config
    offload = spelled(config, section.offload_key or "cpu_offload")
    if "offload" in section.words or (section.offload_key and config.boolean(offload)):
        reading.take("cpu_offload", config, offload, "all")
    else:
        unread = {spelled(config, name) for name in ("cpu_offload", "offload_params")}
        reading.note_idle(config, tuple(sorted(filter(config.is_on, unread))), "here, so nothing is offloaded")
    reading.take(
        "efficient_loading", config, key := spelled(config, _EFFICIENT), config.boolean(key, section.efficient)
    )
    if config.has(key := spelled(config, "state_dict_type")):
        reading.take("saving", config, key, config.choice(key, STATE_DICTS, ""))
    if STATE_DICTS.get(config.text(key := spelled(config, "final_state_dict_type"))) == "full":  # Axolotl's last save
        reading.take("saving", config, key, "full")
    if version == 2:
        return
    if config.boolean(key := spelled(config, "forward_prefetch")):
        reading.take("fsdp_forward_prefetch", config, key, True)
    if config.text(key := spelled(config, "backward_prefetch"), "BACKWARD_PRE").upper() != "BACKWARD_PRE":
        reading.errs(config.prefix + key, HIGH, "gathers the next layer later")
    if not config.boolean(key := spelled(config, "limit_all_gathers"), True):
        reading.errs(config.prefix + key, LOW, "is off, so any number of layers can be gathered ahead")


def read_fsdp(reading: Reading, section: Section) -> None:
    config = section.config
    version = config.integer(version_key := spelled(config, "version"), section.version)
    if version not in (1, 2):
        raise config.refuse(version_key, "use 1 or 2.")
    key = spelled(config, "sharding_strategy", "reshard_after_forward")
    named = next((word for word in section.words if word in _STRATEGIES), "full_shard")
    if (word := str(config.get(key) if config.has(key) else named).lower()) not in _STRATEGIES:
        raise config.refuse(key, "use FULL_SHARD, SHARD_GRAD_OP, NO_SHARD or HYBRID_SHARD; for FSDP2, true or false.")
    how = _STRATEGIES[word]
    reading.take("strategy", config, version_key, "ddp" if how is None else "fsdp2" if version == 2 else "fsdp")
    if how is None:
        return
    if not how.reshards:
        reading.take("fsdp_reshard", config, key, False)
    if how.hybrid:
        reading.take("fsdp_hybrid", config, key, True)
    _read_units(reading, section)
    _read_transfers(reading, section, version)
    if config.boolean(key := spelled(config, "activation_checkpointing")):
        reading.take("checkpointing", config, key, "nonreentrant")
    listed = key_list("fsdp")
    bare = replace(config, values={key.removeprefix("fsdp_"): value for key, value in config.values.items()})
    reading.note_unmodelled(bare, listed.unmodelled)
    note_unknown(reading, bare, listed.known, "not among FSDP's settings, so it is ignored.")


def config_edits(options: Mapping[str, Any], config: Keys, version: int) -> dict[str, Any]:
    """The edits of fsdp_config that Trainer and Axolotl spell alike."""
    edits: dict[str, Any] = {}
    if "efficient_loading" in options or ("strategy" in options and not config.values):
        edits[_EFFICIENT] = options.get("efficient_loading", True)
    if "saving" in options:
        edits["state_dict_type"] = f"{options['saving'].upper()}_STATE_DICT"
    if options.get("fsdp_forward_prefetch"):
        edits["forward_prefetch"] = True
    if options.get("fsdp_reshard") is False or options.get("fsdp_hybrid"):
        word = strategy_word(options.get("fsdp_reshard", True), options.get("fsdp_hybrid", False))
        edits["reshard_after_forward"] = word.upper() if version == 1 else options.get("fsdp_reshard", True)
    return edits


def in_config(config: Keys, edits: Mapping[str, Any]) -> dict[str, Any]:
    return {f"fsdp_config.{config.first(name, f'fsdp_{name}')}": value for name, value in edits.items()}


def version_of(options: Mapping[str, Any], otherwise: int) -> int:
    return {"fsdp": 1, "fsdp2": 2}.get(options.get("strategy", ""), otherwise)


def _trainer_section(keys: Keys, config: Keys, reading: Reading) -> Section:
    """TrainingArguments._process_fsdp_args. Until it preferred FSDP2, only words wrapped the layers or offloaded."""
    words = words_of(keys)
    if reading.behaviours.trainer_prefers_fsdp2:
        return Section(config, 2, True, "cpu_offload", words)
    return Section(config, 1, "auto_wrap" in words, None, words, reads_policy=False)


def words_of(keys: Keys) -> list[str]:
    return [] if isinstance(keys.get("fsdp"), bool) else " ".join(keys.names("fsdp")).lower().split()


def _write_for_trainer(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    if isinstance(keys.get("fsdp_config"), str):  # a file of its own
        return {}
    config, newer = keys.section("fsdp_config"), behaviours.trainer_prefers_fsdp2
    version = version_of(options, config.integer(spelled(config, "version")) or (2 if newer else 1))
    inside = config_edits(options, config, version) | ({"version": version} if "strategy" in options else {})
    wanted = {"auto_wrap": options.get("fsdp_wrap"), "offload": options.get("cpu_offload")}
    switches = {word: value in ("layers", "all") for word, value in wanted.items() if value}
    if newer:
        if switches.get("auto_wrap") is False or (switches.get("auto_wrap") and config.has("auto_wrap_policy")):
            inside["auto_wrap_policy"] = BY_LAYER if switches["auto_wrap"] else "NO_WRAP"
        if switches.get("offload") not in (None, config.is_on(spelled(config, "cpu_offload"))):
            inside["cpu_offload"] = switches["offload"]
        return ({} if keys.is_on("fsdp") else {"fsdp": True}) | in_config(config, inside)
    old = words_of(keys)
    words = dict.fromkeys(old or ("full_shard", "auto_wrap"), True) | switches
    new = [word for word, on in words.items() if on]
    return ({} if new == old else {"fsdp": " ".join(new)}) | in_config(config, inside)


class FsdpSpelling(NamedTuple):
    """How a trainer's own file sets FSDP up."""

    is_on: Callable[[Keys], bool]
    section: Callable[[Keys, Keys, Reading], Section]  # takes the file and its fsdp_config
    write: Callable[[Mapping[str, Any], Keys, Behaviours], dict[str, Any]]


TRAINERS_FSDP = FsdpSpelling(lambda keys: keys.is_on("fsdp"), _trainer_section, _write_for_trainer)
