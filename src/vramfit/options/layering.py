"""Lays options over weaker ones: flags over a file's, and a file's over those that a model carries."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError
from vramfit.models.model import Model
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.options.formats import FORMATS
from vramfit.options.quantization import over_checkpoint
from vramfit.options.targets import SWITCHES


def applies(name: str, method: str) -> bool:
    methods = RUN_OPTIONS[name].methods
    return not methods or method in methods


def layered(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merges parsed options. A default is dropped if `given` makes it meaningless, as --method full does a rank."""
    method = given.get("method", defaults.get("method", RUN_OPTIONS["method"].value))
    if "method" not in given:  # asking for a rank asks for a method that has one
        needs = [RUN_OPTIONS[name].methods for name in given if not applies(name, method)]
        if needs and "method" in defaults:
            method = min(needs, key=len)[-1]
            given = {**given, "method": method}
    dropped = {name for name in defaults if not applies(name, method)}
    if "lora_targets" in given:
        dropped.update(SWITCHES)
    if any(name in given for name in SWITCHES):
        dropped.add("lora_targets")
    if "quant" in given and not FORMATS[given["quant"]].has_blocks:
        dropped.update(("double_quant", "compute_dtype"))
    if given.get("head", "classification") != "classification":
        dropped.add("num_labels")
    if "completion_len" in given and "sequence_len" not in given:
        dropped.add("sequence_len")
    if "gpu" in given:
        dropped.add("test_set_gpu_mem_capacity")
    return {name: value for name, value in defaults.items() if name not in dropped} | dict(given)


def with_model_defaults(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        defaults = parse_options(model.defaults)
    except VramfitError as error:
        raise VramfitError(f"In the run options that {model.name}'s file carries: {error}") from None
    return layered(defaults, over_checkpoint(model, defaults, given))
