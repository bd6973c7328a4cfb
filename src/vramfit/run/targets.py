"""Which modules get an adapter."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.modules import Module, modules_of
from vramfit.models.spec import ModelSpec
from vramfit.run.options import flag

ALL_LINEAR = "all-linear"
SWITCHES = {"lora_embed": "embedding", "lora_attn": "attention", "lora_mlp": "mlp"}
_DEFAULT_SWITCHES = {"lora_embed": False, "lora_attn": True, "lora_mlp": True}


def resolve_targets(spec: ModelSpec | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`lora_targets` and the three switches, each from the other.

    Without a spec the names are unknown until the tracer builds the model, so the other side stays None.
    """
    named = given.get("lora_targets")
    if named == ():
        raise VramfitError("--lora-targets is empty. Name a module, or use all-linear.")
    switches = {name: given.get(name, default) for name, default in _DEFAULT_SWITCHES.items()}
    if not named and not any(switches.values()):
        raise VramfitError(
            "--lora-embed, --lora-attn and --lora-mlp are all false, so nothing would train. "
            "Turn one on, or use --method full."
        )
    if spec is None:
        return {"lora_targets": named} | (dict.fromkeys(SWITCHES) if named else switches)

    modules = [module for module, _ in modules_of(spec).counted() if module.kind in ("linear", "embedding")]
    if not named:
        groups = {SWITCHES[name] for name, on in switches.items() if on}
        return {"lora_targets": _names([m for m in modules if m.group in groups], modules), **switches}

    targets: list[str] = []
    for name in named:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            targets += _names([m for m in modules if m.kind == "linear" and m.group != "head"], modules)
        else:
            require_module("lora_targets", name, spec, modules)
            targets.append(name)
    groups = {module.group for module in modules if any(module.matches(name) for name in targets)}
    for name, group in SWITCHES.items():
        if given.get(name, group in groups) != (group in groups):
            raise VramfitError(
                f"{flag(name)} {str(given[name]).lower()} contradicts --lora-targets {','.join(named)}. "
                "Give the names or the switches."
            )
    return {"lora_targets": tuple(dict.fromkeys(targets))} | {name: group in groups for name, group in SWITCHES.items()}


def require_module(option: str, name: str, spec: ModelSpec, modules: list[Module]) -> None:
    if not any(module.matches(name) for module in modules):
        known = list(dict.fromkeys(module.name for module in modules))
        raise VramfitError(
            f"{flag(option)}: {spec.name} has no module {quoted(name)} to train this way. "
            f"It has {', '.join(known)}.{did_you_mean(name, known)}"
        )


def _names(chosen: list[Module], everything: list[Module]) -> tuple[str, ...]:
    """The shortest names that match the chosen modules and no others."""
    taken = {module.name for module in everything if module not in chosen}
    return tuple(dict.fromkeys(module.path if module.name in taken else module.name for module in chosen))
