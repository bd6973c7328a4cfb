"""The checkpoint that Unsloth loads in place of the one named, as get_model_name chooses it."""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.files import read_json_object
from vramfit.models.catalog import own_name
from vramfit.models.families.family import Unmodelled
from vramfit.models.files.quantized import with_skipped_modules
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.models.variants import as_republished
from vramfit.options.declared import Options

_DYNAMIC = "-unsloth-bnb-4bit"
_NEVER_DYNAMIC = ("qwen3-32b", "qwen3-30b-a3b", "qwen3-30b-a3b-base")  # BAD_MAPPINGS replaces even their own names
_HUB_SECONDS = 2  # there is an answer without it


class Dynamic(NamedTuple):
    """A 4-bit checkpoint that leaves some modules in 16 bits."""

    hub_id: str
    published_bytes: int | None


@cache
def dynamic_checkpoints() -> dict[str, Dynamic]:
    """By the model's own name."""
    lines = Path(__file__).with_name("dynamic.csv").read_text(encoding="utf-8").splitlines()
    return {
        own_name(row["model"]): Dynamic(
            f"unsloth/{row['model']}{_DYNAMIC}", round(float(row["gb"]) * 1e9) if row["gb"] else None
        )
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
    }


@cache
def _config_of(hub_id: str) -> dict[str, Any]:
    """Empty where neither the Hub nor its cache gives it."""
    from vramfit.models.files.hub import fetch

    try:
        return dict(read_json_object(fetch(hub_id, "config.json", _HUB_SECONDS)))
    except VramfitError:
        return {}


def _as_dynamic(spec: ModelSpec, checkpoint: Dynamic, *, offline: bool) -> ModelSpec:
    spec = replace(spec, prequantized=True, dynamic=True, published_bytes=checkpoint.published_bytes)
    try:
        return spec if offline else with_skipped_modules(_config_of(checkpoint.hub_id), spec)
    except (Unmodelled, VramfitError):
        return spec


def _in_four_bits(model: Model, spec: ModelSpec) -> ModelSpec:
    name = own_name(model.name).removesuffix(_DYNAMIC)
    known = dynamic_checkpoints().get(name)
    if name not in _NEVER_DYNAMIC and (spec.dynamic or (known and not spec.prequantized)):
        return _as_dynamic(spec, known or Dynamic(model.name, None), offline=model.offline)
    # A mixture is quantized as it loads, which takes a layer's experts in 16 bits.
    return replace(spec, prequantized=spec.prequantized or not spec.num_experts, dynamic=False)


def checkpoint_for(model: Model, run: Options[None]) -> Model:
    """A folder, or a repository whose config was read, is loaded as it is."""
    if model.spec is None or model.origin:
        return model
    spec = as_republished(model)
    if run.method == "full":
        spec = replace(spec, prequantized=False, dynamic=False)
    elif run.method == "qlora" and run.quant in (None, "nf4"):
        spec = _in_four_bits(model, spec)
    return model if spec == model.spec else replace(model, spec=spec, stands_for=model)
