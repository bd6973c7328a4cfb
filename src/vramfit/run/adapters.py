"""LoRA's options."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError
from vramfit.models.weights.modules import Module, modules_of
from vramfit.options.draft import Draft
from vramfit.options.targets import modules_for, require_module, resolve_targets
from vramfit.trainers import trainer_named


def resolve_adapters(draft: Draft, given: Mapping[str, Any]) -> None:
    run, model, behaviours = draft.run, draft.model, draft.behaviours
    if run.method == "full":
        return
    asked = {**given, "versions": run.versions, "trainer": run.trainer, "images": run.images}
    bare_weights = trainer_named(run.trainer).takes_target_parameters
    vars(run).update(resolve_targets(model.spec, asked, bare_weights=bare_weights))
    draft.default(lora_r=16, lora_dropout=0.0, dora=False, modules_to_save=())
    quantized = run.method == "qlora"
    draft.default(adapter_dtype="fp32" if behaviours.adapters_are_upcast or quantized else run.dtype)
    if model.spec is None:
        return

    def is_savable(module: Module) -> bool:
        return not quantized or module.kind != "linear" or module.group == "head"

    savable = [module for module, _ in modules_of(model.spec).counted() if is_savable(module)]
    for name in run.modules_to_save or ():
        require_module("modules_to_save", name, model.spec, savable)
        if packed := next(
            (m for m in modules_for(model.spec, vars(run)) if not is_savable(m) and m.matches(name)), None
        ):
            raise VramfitError(
                f"--modules-to-save {name} reaches {packed.path}, which is quantized and so cannot be trained. "
                "Drop it, or use --method lora."
            )
