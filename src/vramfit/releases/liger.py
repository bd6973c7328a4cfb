"""Which of Liger's kernels each family gets, after liger_kernel/transformers/monkey_patch.py in each release."""

from collections.abc import Mapping

from vramfit.models.spec import ModelSpec
from vramfit.releases.behaviours import is_within
from vramfit.releases.versions import Versions

# The families that MODEL_TYPE_TO_APPLY_LIGER_FN gained in each release.
_LEARNT = {
    "0.3": ("gemma", "gemma2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_vl"),
    "0.5.4": ("granite", "olmo2"),
    "0.5.5": ("qwen2_5_vl",),
    "0.5.8": ("gemma3", "gemma3_text"),
    "0.5.9": ("glm4", "qwen3"),
    "0.5.10": ("qwen3_moe",),
    "0.6.0": ("llama4", "llama4_text"),
    "0.6.1": ("smollm3",),
    "0.6.3": ("qwen3_next", "smolvlm"),
    "0.6.4": ("olmo3", "qwen3_vl", "qwen3_vl_moe"),
    "0.6.5": ("gpt_oss",),
    "0.8.0": ("gemma4_text", "ministral", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    "0.8.1": ("gemma4",),
    "0.8.4": ("deepseek_v3",),
}
# Axolotl's LigerPlugin patches some before its Liger does, and gives the loss alone to other text models.
_LEARNT_BY_AXOLOTL = {
    "0.9.0": ("llama4",),
    "0.9.1": ("qwen3_moe",),
    "0.16.0": ("qwen3_5", "qwen3_5_moe"),
    "0.17.0": ("gemma4", "gemma4_text"),
}
_LOSS_BY_AXOLOTL = {"0.12.0": ("deepseek_v3", "gpt_oss", "ministral", "olmo3", "qwen3_next")}
# Those that LLaMA-Factory's apply_liger_kernel learnt. For any other it logs a warning and goes on.
_LEARNT_BY_LLAMAFACTORY = {
    "0.9.0": ("gemma", "gemma2", "llama", "mistral", "mixtral", "phi3", "qwen2"),
    "0.9.1": ("qwen2_vl",),
    "0.9.2": ("mllama", "qwen2_5_vl"),
    "0.9.3": ("gemma3", "gemma3_text", "glm4", "granite", "llava", "olmo2", "paligemma", "qwen3", "qwen3_moe"),
    "0.9.4": ("glm4v", "gpt_oss"),
    "0.9.5": ("glm", "qwen3_next", "qwen3_5"),
}

# Of these, the rotary kernel and that for experts are not counted. Either only saves memory.
_NORMS_AND_MLP = (
    *("glm4", "olmo3", "ministral", "qwen2_vl", "qwen2_5_vl", "deepseek_v3", "gemma4", "gemma4_text"),
    *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)
_LOSS_ONLY = ("qwen3_vl", "qwen3_vl_moe", "smolvlm", "llama4", "llama4_text")


def _knows(learnt: Mapping[str, tuple[str, ...]], release: str | None, family: str) -> bool:
    return release is not None and any(
        family in families and is_within(release, since) for since, families in learnt.items()
    )


def patches(spec: ModelSpec, versions: Versions) -> bool:
    axolotl = versions.packages().get("axolotl")
    return _knows(_LEARNT, versions.liger, spec.model_type) or _knows(_LEARNT_BY_AXOLOTL, axolotl, spec.model_type)


def is_applied_by_llamafactory(family: str, versions: Versions) -> bool:
    return _knows(_LEARNT_BY_LLAMAFACTORY, versions.trainer, family)


def patches_layers(spec: ModelSpec, versions: Versions) -> bool:
    return patches(spec, versions) and spec.model_type not in _LOSS_ONLY


def fuses_loss(spec: ModelSpec, versions: Versions) -> bool:
    """Granite divides its logits, which the fused loss cannot."""
    has_loss = patches(spec, versions) or _knows(_LOSS_BY_AXOLOTL, versions.packages().get("axolotl"), spec.model_type)
    return has_loss and not spec.logit_scale


def rotates(spec: ModelSpec) -> bool:
    """Of a family whose layers are patched, as is the next."""
    return spec.model_type not in _NORMS_AND_MLP


def replaces_experts(spec: ModelSpec) -> bool:
    return spec.model_type in ("mixtral", "qwen3_moe")
