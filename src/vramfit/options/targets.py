"""The modules that a run builds, and those that its LoRA targets reach."""

from collections.abc import Mapping, Sequence
from typing import Any

from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import Build, Module, Modules, modules_of
from vramfit.options.declared import Run
from vramfit.options.patterns import full_matches
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.releases.versions import versions_for

ALL_LINEAR = "all-linear"
SWITCHES = {"lora_embed": "embedding", "lora_attn": "attention", "lora_mlp": "mlp"}
DEFAULT_SWITCHES = {"lora_embed": False, "lora_attn": True, "lora_mlp": True}


def modules_built(spec: ModelSpec, head: str | None, num_labels: int | None, behaviours: Behaviours) -> Modules:
    """The modules that transformers builds for a run. Only an encoder has a choice of heads."""
    fused = behaviours.experts_are_fused or not spec.num_experts
    head = (head or "mlm") if spec.architecture == "encoder" else head if head == "score" else None
    return modules_of(spec, Build(head, num_labels or 2, fused))


def behaviours_for(options: Mapping[str, Any]) -> Behaviours:
    versions = options.get("versions")
    trainer = options.get("trainer") or (versions and versions.pinning_trainer) or "transformers"
    return behaviours_of(versions_for(versions, trainer))


def built_for(spec: ModelSpec, options: Mapping[str, Any]) -> Modules:
    return modules_built(spec, options.get("head"), options.get("num_labels"), behaviours_for(options))


def modules_for(spec: ModelSpec, options: Mapping[str, Any]) -> list[Module]:
    """The model's distinct modules. The options need not all be resolved yet."""
    return [module for module, _ in built_for(spec, options).counted()]


def matching(spec: ModelSpec, pattern: str, options: Mapping[str, Any]) -> tuple[list[Module], bool]:
    """The modules whose whole name a pattern matches in any layer, as in peft, and whether it leaves a layer out."""

    def names_of(path: str, module: Module) -> list[str]:
        stem = path.rpartition(".")[0] + ".0" * (module.group == "experts")
        return [f"{stem}.{name}" for name in module.former_names] if module.kind == "tensor" else [path]

    modules = [(names_of(path, each), each) for path, each in built_for(spec, options).named() if each.takes_adapter]
    hits = full_matches(pattern, (name for names, _ in modules for name in names))
    named = [(not hits.isdisjoint(names), module) for names, module in modules]
    found = dict.fromkeys(module for is_hit, module in named if is_hit)
    return list(found), any(module in found for is_hit, module in named if not is_hit)


def is_frozen_tower(module: Module, train_vision: bool | None) -> bool:
    """Only --train-vision false freezes a tower. Otherwise it is treated like any other module."""
    return module.in_tower and train_vision is False


def excluded_paths(spec: ModelSpec, targets: Sequence[str] | None, lora_attn: bool | None) -> list[str]:
    """For peft's exclude_modules. BERT's output.dense is the MLP's whole path, and the end of attention's."""
    if lora_attn is not False or not targets:
        return []
    layer = modules_of(spec).layer
    whole = [each.path for each in layer if each.group == "mlp" and each.path in targets]
    return [each.path for each in layer if each.group == "attention" and any(map(each.matches, whole))]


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
