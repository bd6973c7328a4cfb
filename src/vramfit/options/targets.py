"""Which modules get an adapter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import Build, Module, Modules, modules_of
from vramfit.options.declared import Run, flag
from vramfit.options.patterns import full_matches
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.releases.versions import versions_for

ALL_LINEAR = "all-linear"
_PATTERN = re.compile(r"[*+?|(\[\\^$]")
SWITCHES = {"lora_embed": "embedding", "lora_attn": "attention", "lora_mlp": "mlp"}
DEFAULT_SWITCHES = {"lora_embed": False, "lora_attn": True, "lora_mlp": True}


def modules_built(spec: ModelSpec, head: str | None, num_labels: int | None, behaviours: Behaviours) -> Modules:
    """The modules that transformers builds for a run. Only an encoder has a choice of heads."""
    fused = behaviours.experts_are_fused or not spec.num_experts
    head = (head or "mlm") if spec.architecture == "encoder" else head if head == "score" else None
    return modules_of(spec, Build(head, num_labels or 2, fused))


def _behaviours(options: Mapping[str, Any]) -> Behaviours:
    versions = options.get("versions")
    trainer = options.get("trainer") or (versions and versions.pinning_trainer) or "transformers"
    return behaviours_of(versions_for(versions, trainer))


def _built(spec: ModelSpec, options: Mapping[str, Any]) -> Modules:
    return modules_built(spec, options.get("head"), options.get("num_labels"), _behaviours(options))


def modules_for(spec: ModelSpec, options: Mapping[str, Any]) -> list[Module]:
    """Each distinct one, for options that may not all be resolved yet."""
    return [module for module, _ in _built(spec, options).counted()]


def _switch_of(module: Module) -> str:
    return "mlp" if module.group == "experts" else module.group


def _as_modules(names: Sequence[str], modules: list[Module], given: Mapping[str, Any]) -> list[str]:
    """What `names` reach as peft's target_modules. A bare weight needs a former name, and a peft that takes it."""
    takes_former_names = _behaviours(given).experts_keep_former_names
    bare = [each for each in modules if each.kind == "tensor" and not (each.former_names and takes_former_names)]
    reached: list[str] = []
    for name in names:
        hits = [each for each in modules if each.matches(name)]
        reached += [each.path for each in hits if each not in bare] if any(each in bare for each in hits) else [name]
    if not reached:
        raise VramfitError("This trainer cannot adapt stacked experts with these releases. Adapt attention instead.")
    return reached


def resolve_targets(spec: ModelSpec | None, given: Mapping[str, Any], *, bare_weights: bool = True) -> dict[str, Any]:
    """`lora_targets` and the three switches, each from the other. `bare_weights`: the trainer can name those.

    Without a spec the names are unknown until the tracer builds the model, so the other side stays None.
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

    modules = [module for module in modules_for(spec, given) if module.takes_adapter]
    sees = given.get("train_vision")
    if not named:
        if spec.has_bare_projections:
            if not (switches["lora_embed"] or switches["lora_mlp"]):
                raise VramfitError(f"{spec.name}'s attention has no linear layers to adapt. Use --lora-mlp instead.")
            switches["lora_attn"] = False
        groups = {SWITCHES[name] for name, on in switches.items() if on}
        text = [module for module in modules if not module.in_tower]
        names = _names([m for m in text if _switch_of(m) in groups], text)
        if sees:
            names += _names(
                [m for m in modules if m.group == "vision" and m.kind == "linear"], modules_for(spec, given)
            )
        if not bare_weights:
            names = tuple(_as_modules(names, modules, given))
            switches["lora_mlp"] &= any(_switch_of(m) == "mlp" and any(map(m.matches, names)) for m in text)
        _require_adaptable(spec, modules, names, given)
        return {"lora_targets": tuple(dict.fromkeys(names)), **switches}

    targets: list[str] = []
    for name in named:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            targets += _names(
                [m for m in modules if _counts_as_linear(m)],
                [m for m in modules_for(spec, given) if m.takes_adapter or m.in_tower],
            )
        elif _PATTERN.search(name):
            matched = _matching(spec, name, given)
            targets += _names(matched, [m for m in modules if not m.in_tower or any(each.in_tower for each in matched)])
            sees = any(each.in_tower for each in matched) if sees is None else sees
        else:
            require_module("lora_targets", name, spec, modules)
            targets.append(name)
    targets = targets if bare_weights else _as_modules(targets, modules, given)
    _require_adaptable(spec, modules, targets, given)
    spared = excluded_paths(spec, targets, given.get("lora_attn"))
    groups = {_switch_of(each) for each in modules if any(map(each.matches, targets)) and each.path not in spared}
    for name, group in SWITCHES.items():
        if given.get(name, group in groups) != (group in groups):
            raise VramfitError(
                f"{flag(name)} {str(given[name]).lower()} contradicts --lora-targets {','.join(named)}. "
                "Give the names or the switches."
            )
    if sees is None and given.get("images"):
        sees = "vision" in groups
    if not (sees and given.get("images")) and groups <= {"vision", "audio"} and not given.get("modules_to_save"):
        raise VramfitError(
            f"--lora-targets {','.join(named)} reaches only a tower that is frozen or never run, so nothing would "
            "train. Name a module of the language model, or use --images with --train-vision."
        )
    towers = {"train_vision": sees} if spec.vision_tower else {}
    return {"lora_targets": tuple(dict.fromkeys(targets)), **towers} | {
        name: group in groups for name, group in SWITCHES.items()
    }


def matching(spec: ModelSpec, pattern: str, options: Mapping[str, Any]) -> tuple[list[Module], bool]:
    """The modules whose whole name a pattern matches in any layer, as in peft, and whether it leaves a layer out."""

    def names_of(path: str, module: Module) -> list[str]:
        stem = path.rpartition(".")[0] + ".0" * (module.group == "experts")
        return [f"{stem}.{name}" for name in module.former_names] if module.kind == "tensor" else [path]

    modules = [(names_of(path, each), each) for path, each in _built(spec, options).named() if each.takes_adapter]
    hits = full_matches(pattern, (name for names, _ in modules for name in names))
    named = [(not hits.isdisjoint(names), module) for names, module in modules]
    found = dict.fromkeys(module for is_hit, module in named if is_hit)
    return list(found), any(module in found for is_hit, module in named if not is_hit)


def _matching(spec: ModelSpec, pattern: str, options: Mapping[str, Any]) -> list[Module]:
    try:
        found, _ = matching(spec, pattern, options)
    except ValueError as error:
        raise VramfitError(f"--lora-targets {quoted(pattern)} {error}.") from None
    if not found:
        example = next(path for path, module in _built(spec, options).in_layers() if module.kind == "linear")
        raise VramfitError(f"--lora-targets {quoted(pattern)} matches no module of {spec.name}, such as {example}.")
    return found


def is_frozen_tower(module: Module, train_vision: bool | None) -> bool:
    """Where nothing says, a tower is treated like any other module, though text gives it no gradient."""
    return module.in_tower and train_vision is False


def excluded_paths(spec: ModelSpec, targets: Sequence[str] | None, lora_attn: bool | None) -> list[str]:
    """For peft's exclude_modules. BERT's output.dense is the MLP's whole path, and the end of attention's."""
    if lora_attn is not False or not targets:
        return []
    layer = modules_of(spec).layer
    whole = [each.path for each in layer if each.group == "mlp" and each.path in targets]
    return [each.path for each in layer if each.group == "attention" and any(map(each.matches, whole))]


def _counts_as_linear(module: Module) -> bool:
    """peft's all-linear also takes what was a linear layer in transformers 4, and leaves out the head."""
    is_head = module.group == "head" or module.path.startswith("classifier")
    return (module.kind == "linear" or bool(module.former_names)) and not is_head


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


def require_module(option: str, name: str, spec: ModelSpec, modules: list[Module]) -> None:
    if not any(module.matches(name) for module in modules):
        known = list(dict.fromkeys(name for module in modules for name in _usual_names(module)))
        raise VramfitError(
            f"{flag(option)}: {spec.name} has no module {quoted(name)} to train this way. "
            f"It has {', '.join(known)}.{did_you_mean(name, known)}"
        )


def _usual_names(module: Module) -> tuple[str, ...]:
    """A fused weight goes by the names of the linear layers that it was, which every release takes."""
    return module.former_names if module.kind == "tensor" and module.former_names else (module.name,)


def _names(chosen: list[Module], everything: list[Module]) -> tuple[str, ...]:
    """The shortest names that match the chosen modules and no others."""
    wanted = {module.path for module in chosen}
    taken = {module.name for module in everything if module.path not in wanted and not module.by_path}
    names = (
        name
        for module in chosen
        for name in (
            (module.path,) if module.name in taken or module.name.isdigit() or module.by_path else _usual_names(module)
        )
    )
    return tuple(dict.fromkeys(names))


def adapted_modules(spec: ModelSpec, run: Run) -> list[Module]:
    modules = [module for module in modules_for(spec, vars(run)) if module.takes_adapter]
    return [
        m for m in modules if any(map(m.matches, run.lora_targets or ())) and not is_frozen_tower(m, run.train_vision)
    ]


def for_peft(spec: ModelSpec | None, run: Run) -> tuple[str | list[str], list[str]]:
    """LoraConfig's target_modules and target_parameters.

    Names would also reach a tower that is to stay frozen, or the wrappers in Gemma 4's. A pattern keeps to the text.
    """
    if spec is None or not run.lora_targets:
        return list(run.lora_targets or ()) or ALL_LINEAR, []
    adapted = adapted_modules(spec, run)
    stacked = [m for m in adapted if m.kind == "tensor" and not m.former_names]
    parameters = list(dict.fromkeys(module.path for module in stacked))
    names = [name for name in run.lora_targets if any(m.matches(name) for m in adapted if m not in stacked)]
    if not (tower := spec.vision_tower) or not (run.train_vision is False or tower.kind == "gemma4"):
        return names, parameters
    text = "|".join(name for name in names if any(m.matches(name) and not m.in_tower for m in adapted))
    seen = "|".join(dict.fromkeys(m.path for m in adapted if m.in_tower and run.train_vision))
    return rf".*(language|text)_model.*\.({text})" + (rf"|(.*\.)?({seen})" if seen else ""), parameters
