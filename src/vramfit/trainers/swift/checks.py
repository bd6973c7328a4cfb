"""Which files are ms-swift's, and which of its runs are refused."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.errors import did_you_mean
from vramfit.trainers.common.key_lists import known_keys
from vramfit.trainers.common.reading import Reading, unsupported_task
from vramfit.trainers.swift.rules import NO_FSDP, TITLE

RLHF_TYPES = {"dpo": "dpo", "grpo": "grpo", "kto": "kto", "orpo": "orpo", "rm": "reward"}
_MOST_NAMED = 20


def _unknown(values: Mapping[str, Any]) -> list[str]:
    known = known_keys("swift") | known_keys("training_arguments")
    return [key for key in values if key not in known]


def is_own(values: Mapping[str, Any]) -> bool:
    """Many a project's config has a `model` and a `dataset`, but few of ms-swift's other keys."""
    has_data = "dataset" in values or "cached_dataset" in values
    return isinstance(values.get("model"), str) and has_data and 4 * len(_unknown(values)) < len(values)


def mapping(keys: Keys, key: str) -> Keys:
    """json_parse_to_dict: a section, or its JSON as text."""
    if isinstance(text := keys.get(key), str):
        try:
            keys = replace(keys, values={**keys.values, key: json.loads(text)})
        except (ValueError, RecursionError):
            raise keys.refuse(key, "write it as JSON.") from None
    return keys.section(key)


def variable(keys: Keys, name: str) -> str:
    """The key that sets an environment variable. The shell's own wins over the file's."""
    return keys.first(f"model_kwargs.{name.lower()}", f"model_kwargs.{name}", name, f"ENV.{name}")


def refuse_task(keys: Keys) -> None:
    if (kind := keys.text("rlhf_type", "dpo")) not in RLHF_TYPES:
        raise unsupported_task(keys, "rlhf_type", kind[:80].upper())
    head = keys.text("task_type", "seq_cls" if keys.has("num_labels") else "causal_lm")
    if head != "causal_lm" and kind != "rm":
        raise unsupported_task(keys, keys.first("task_type", "num_labels"), head[:80])
    if keys.is_on("fsdp"):
        raise keys.refuse("fsdp", NO_FSDP)


def note_unknown_keys(reading: Reading, keys: Keys) -> None:
    """Its parser takes any unambiguous beginning of a name, so an unknown key may well be read."""
    for key in _unknown(keys.values)[:_MOST_NAMED]:
        hint = did_you_mean(key[:80], sorted(known_keys("swift") | known_keys("training_arguments")))
        reason = f"{key[:80]} is no argument of {TITLE} {reading.versions.trainer}, so its effect is not known.{hint}"
        reading.doubts.append(Doubt(key[:80], reason))
    if keys.has("train_type"):
        reading.warnings.append(f"{TITLE} 4 stops at train_type, which it calls tuner_type. It is read as that.")
