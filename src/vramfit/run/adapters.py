"""LoRA's options, and the modules that get an adapter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import Module, modules_of
from vramfit.options.declared import TRAINER_NAMES, flag
from vramfit.options.draft import Draft
from vramfit.options.targets import (
    ALL_LINEAR,
    DEFAULT_SWITCHES,
    SWITCHES,
    behaviours_for,
    built_for,
    excluded_paths,
    matching,
    modules_for,
)
from vramfit.trainers import trainer_named

_PATTERN = re.compile(r"[*+?|(\[\\^$]")


def resolve_adapters(draft: Draft, given: Mapping[str, Any]) -> None:
    run, model, behaviours = draft.run, draft.model, draft.behaviours
    if run.method == "full":
        return
    chosen = {name: value for name in ("lora_targets", *SWITCHES) if (value := getattr(run, name)) is not None}
    asked = {**given, **chosen, "versions": run.versions, "trainer": run.trainer, "images": run.images}
    vars(run).update(resolve_targets(model.spec, asked))
    draft.default(lora_r=16, lora_dropout=0.0, dora=False, modules_to_save=())
    quantized = run.method == "qlora"
    draft.default(adapter_dtype="fp32" if behaviours.adapters_are_upcast or quantized else run.dtype)
    if model.spec is None:
        return

    def is_savable(module: Module) -> bool:
        return not quantized or module.kind != "linear" or module.group == "head"

    savable = [module for module, _ in modules_of(model.spec).counted() if is_savable(module)]
    for name in run.modules_to_save or ():
        _require_module("modules_to_save", name, model.spec, savable)
        reached = (each for each in modules_for(model.spec, vars(run)) if each.matches(name))
        if packed := next((each for each in reached if not is_savable(each)), None):
            raise VramfitError(
                f"--modules-to-save {name} reaches {packed.path}, which is quantized and so cannot be trained. "
                "Drop it, or use --method lora."
            )


def resolve_targets(spec: ModelSpec | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in `lora_targets` from the three switches, or the switches from it. `given` holds parsed options.

    Without a spec the names are unknown until the tracer builds the model, so what was not given stays None.
    """
    named = given.get("lora_targets")
    if named == ():
        raise VramfitError("--lora-targets is empty. Name a module, or use all-linear.")
    switches = {name: given.get(name, default) for name, default in DEFAULT_SWITCHES.items()}
    if not named and not any(switches.values()):
        raise VramfitError(
            "--lora-embed, --lora-attn and --lora-mlp are all false, so nothing would train. "
            "Turn one on, or use --method full."
        )
    if spec is None:
        return {"lora_targets": named} | (dict.fromkeys(SWITCHES) if named else switches)

    return _from_names(spec, named, given) if named else _from_switches(spec, switches, given)


def _from_switches(spec: ModelSpec, switches: dict[str, bool], given: Mapping[str, Any]) -> dict[str, Any]:
    modules = [module for module in modules_for(spec, given) if module.takes_adapter]
    if spec.has_bare_projections:
        if not (switches["lora_embed"] or switches["lora_mlp"]):
            raise VramfitError(f"{spec.name}'s attention has no linear layers to adapt. Use --lora-mlp instead.")
        switches["lora_attn"] = False
    groups = {SWITCHES[name] for name, on in switches.items() if on}
    text = [module for module in modules if not module.in_tower]
    names = _names([m for m in text if _switch_of(m) in groups], text)
    if given.get("train_vision"):
        names += _names([m for m in modules if m.group == "vision" and m.kind == "linear"], modules_for(spec, given))
    if not _takes_target_parameters(given):
        names = tuple(_as_modules(names, modules, given))
        switches["lora_mlp"] &= any(_switch_of(m) == "mlp" and any(map(m.matches, names)) for m in text)
    _require_adaptable(spec, modules, names, given)
    return {"lora_targets": tuple(dict.fromkeys(names)), **switches}


def _from_names(spec: ModelSpec, named: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    modules = [module for module in modules_for(spec, given) if module.takes_adapter]
    train_vision = given.get("train_vision")
    targets: list[str] = []
    for name in named:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            targets += _names(
                [m for m in modules if m.is_in_all_linear],
                [m for m in modules_for(spec, given) if m.takes_adapter or m.in_tower],
            )
        elif _PATTERN.search(name):
            matched = _matching(spec, name, given)
            targets += _names(matched, [m for m in modules if not m.in_tower or any(each.in_tower for each in matched)])
            train_vision = any(each.in_tower for each in matched) if train_vision is None else train_vision
        else:
            _require_module("lora_targets", name, spec, modules)
            targets.append(name)
    if not _takes_target_parameters(given):
        targets = _as_modules(targets, modules, given)
    _require_adaptable(spec, modules, targets, given)
    spared = excluded_paths(spec, targets, given.get("lora_attn"))
    groups = {_switch_of(each) for each in modules if any(map(each.matches, targets)) and each.path not in spared}
    for name, group in SWITCHES.items():
        if given.get(name, group in groups) != (group in groups):
            raise VramfitError(
                f"{flag(name)} {str(given[name]).lower()} contradicts --lora-targets {','.join(named)}. "
                "Give the names or the switches."
            )
    if train_vision is None and given.get("images"):
        train_vision = "vision" in groups
    if (
        not (train_vision and given.get("images"))
        and groups <= {"vision", "audio"}
        and not given.get("modules_to_save")
    ):
        raise VramfitError(
            f"--lora-targets {','.join(named)} reaches only a tower that is frozen or never run, so nothing would "
            "train. Name a module of the language model, or use --images with --train-vision."
        )
    towers = {"train_vision": train_vision} if spec.vision_tower else {}
    return {"lora_targets": tuple(dict.fromkeys(targets)), **towers} | {
        name: group in groups for name, group in SWITCHES.items()
    }


def _takes_target_parameters(given: Mapping[str, Any]) -> bool:
    """A file that has only adapters names no trainer."""
    return given["trainer"] not in TRAINER_NAMES or trainer_named(given["trainer"]).takes_target_parameters


def _switch_of(module: Module) -> str:
    return "mlp" if module.group == "experts" else module.group


def _as_modules(names: Sequence[str], modules: list[Module], given: Mapping[str, Any]) -> list[str]:
    """Keeps what `names` reach through peft's target_modules alone."""
    takes_former_names = behaviours_for(given).experts_keep_former_names
    bare = [each for each in modules if each.needs_target_parameters(takes_former_names=takes_former_names)]
    reached: list[str] = []
    for name in names:
        hits = [each for each in modules if each.matches(name)]
        reached += [each.path for each in hits if each not in bare] if any(each in bare for each in hits) else [name]
    if not reached:
        raise VramfitError("This trainer cannot adapt stacked experts with these releases. Adapt attention instead.")
    return reached


def _matching(spec: ModelSpec, pattern: str, options: Mapping[str, Any]) -> list[Module]:
    try:
        found, _ = matching(spec, pattern, options)
    except ValueError as error:
        raise VramfitError(f"--lora-targets {quoted(pattern)} {error}.") from None
    if not found:
        example = next(path for path, module in built_for(spec, options).in_layers() if module.kind == "linear")
        raise VramfitError(f"--lora-targets {quoted(pattern)} matches no module of {spec.name}, such as {example}.")
    return found


def _require_adaptable(spec: ModelSpec, modules: list[Module], names: Sequence[str], given: Mapping[str, Any]) -> None:
    """What peft's ParamWrapper refuses, and _convert_peft_config_moe."""
    for module in modules:
        if module.kind != "tensor" or not any(map(module.matches, names)):
            continue
        if refused := [flag(option) for option in ("lora_dropout", "dora") if given.get(option)]:
            raise VramfitError(
                f"{refused[0]} cannot apply to {spec.name}'s {module.name}, which peft adapts as a bare weight. "
                "Drop it, or adapt only attention with --lora-mlp false."
            )
        missing = [name for name in module.former_names if name not in names]
        if 0 < len(missing) < len(module.former_names):
            raise VramfitError(
                f"--lora-targets: {' and '.join(module.former_names)} are one weight in transformers 5. "
                f"Add {missing[0]}, or name neither."
            )


def _require_module(option: str, name: str, spec: ModelSpec, modules: list[Module]) -> None:
    if not any(module.matches(name) for module in modules):
        known = list(dict.fromkeys(name for module in modules for name in module.target_names))
        raise VramfitError(
            f"{flag(option)}: {spec.name} has no module {quoted(name)} to train this way. "
            f"It has {', '.join(known)}.{did_you_mean(name, known)}"
        )


def _names(chosen: list[Module], everything: list[Module]) -> tuple[str, ...]:
    """The shortest names that match the chosen modules and no others."""
    wanted = {module.path for module in chosen}
    taken = {module.name for module in everything if module.path not in wanted and not module.by_path}
    names = (
        name
        for module in chosen
        for name in (
            (module.path,) if module.name in taken or module.name.isdigit() or module.by_path else module.target_names
        )
    )
    return tuple(dict.fromkeys(names))
