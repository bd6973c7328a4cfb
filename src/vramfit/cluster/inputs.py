"""What both planners ask of their model, their GPU and their options."""

import math
from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.models.layers import layers_of
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import RUN_OPTIONS, Option
from vramfit.options.layering import with_model_defaults


def decoder_spec(model: Model, command: str, *, any_layers: bool) -> ModelSpec:
    """`any_layers`: the command can plan more than plain attention."""
    remedy = "`vramfit explain --method full --gpus N --strategy zero3` may cover it."
    if (spec := model.spec) is None:
        raise VramfitError(f"{model.unmodelled} `vramfit {command}` needs a spec. `vramfit explain` can trace it.")
    if model.saved_as:
        raise VramfitError(f"{model.name} is {model.saved_as}, and `vramfit {command}` plans only language models.")
    kinds = {
        f"is an {spec.architecture.replace('_', '-')}": spec.architecture != "decoder",
        "has layers other than plain attention": not any_layers and _is_unusual(spec),
        "shares one layer's weights among all": spec.shared_layers,
        "scores relative positions": spec.positions not in ("rotary", "learned", "learned_rows"),
    }
    if kind := next((kind for kind, holds in kinds.items() if holds), None):
        raise VramfitError(f"{model.name} {kind}, which `vramfit {command}` does not plan. {remedy}")
    return spec


def _is_unusual(spec: ModelSpec) -> bool:
    return spec.block == "gemma4" or any(layer.mixer != "attention" for layer in layers_of(spec))


def with_carried(model: Model, given: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """`given`, over those of the command's options that the model's file carries."""
    run = with_model_defaults(model, {name: value for name, value in given.items() if name in RUN_OPTIONS})
    return {name: value for name, value in run.items() if name in declared} | dict(given)


def model_warnings(model: Model, sequence_len: int) -> list[str]:
    found = list(model.warnings)
    if (method := with_model_defaults(model, {}).get("method", "full")) != "full":
        found.append(f"{model.name} is set up for {method}, and this plan is for full training.")
    if model.spec and sequence_len > model.spec.max_length:
        found.append(f"{sequence_len:,} tokens is past the {model.spec.max_length:,} that {model.name} was built for.")
    return found


def known_capacity(given: Mapping[str, Any]) -> tuple[Capacity, int]:
    """The capacity, and its free bytes."""
    capacity = capacity_for(given.get("gpu"), given.get("test_set_gpu_mem_capacity"))
    return capacity, capacity.required_bytes()


def rate(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0.001 <= number <= 10**6:
        raise ValueError("use a number from 0.001 to 1,000,000, in the unit that --help names.")
    return number
