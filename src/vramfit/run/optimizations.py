"""Memory optimizations, such as fused kernels and offloading, and which trainers and families have each."""

from vramfit.errors import VramfitError, either
from vramfit.models.layers import layers_of
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import SHARDS_WEIGHTS, TRAINER_NAMES, flag
from vramfit.options.draft import Draft
from vramfit.releases import liger
from vramfit.releases.environment import has_package
from vramfit.trainers import trainer_named

# The options that only some trainers have, each with the value that turns it on.
OPTIMIZATIONS = {
    "loss": "cce",
    "checkpointing": "offloaded",
    "lora_kernels": True,
    "tiled_mlp": True,
    "activation_offload": True,
}


def has_plain_layers(spec: ModelSpec | None) -> bool:
    """Whether the layers are like Llama's or Gemma 2's, as the fused LoRA kernels and the tiled MLP require."""
    if spec is None or spec.block not in ("pre_norm", "sandwich") or spec.activation not in ("silu", "gelu_tanh"):
        return False
    separate = spec.gated_mlp and not (spec.fused_gate_up or spec.fused_qkv)
    return separate and all(layer.mlp == "dense" for layer in layers_of(spec))


def resolve_optimizations(draft: Draft) -> None:
    run, spec, trainer = draft.run, draft.model.spec, trainer_named(draft.run.trainer)
    for name, value in OPTIMIZATIONS.items():
        if getattr(run, name) == value and name not in trainer.optimizations:
            able = either(each for each in TRAINER_NAMES if name in trainer_named(each).optimizations)
            raise VramfitError(f"{trainer.title} has no {flag(name)} {str(value).lower()}. Use --trainer {able}.")
    # Liger leaves a model that it does not know as it is, and so does the estimate; `caveats` says so.
    if spec and run.loss == "liger" and not liger.fuses_loss(spec, run.versions):
        run.loss = "full"
    if run.lora_kernels and (_spoils_fusing(draft) or not has_plain_layers(spec)):
        run.lora_kernels = False
        draft.note_ignored("lora_kernels")
    if run.tiled_mlp and not has_plain_layers(spec):
        run.tiled_mlp = False
        draft.note_ignored("tiled_mlp")
    if run.method != "full":
        draft.default(lora_kernels=False)
    if run.activation_offload and not run.checkpointing:
        draft.notes.append("Offloading is followed only with checkpointing, so the estimate errs high.")
    if spec and "d" in spec.mixer_pattern:
        draft.default(scan_kernels=bool(run.versions.request.prefix) and has_package("fla-core"))
    else:
        run.scan_kernels = None


def _spoils_fusing(draft: Draft) -> bool:
    run = draft.run
    return bool(run.dora) or run.quant not in (None, "nf4", "fp4") or run.strategy in SHARDS_WEIGHTS
