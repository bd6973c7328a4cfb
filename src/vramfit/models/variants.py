"""Checkpoints whose name says which model of the catalog they are: Qwen3-8B-AWQ, or /mnt/models/Qwen3-8B."""

import re
from dataclasses import replace

from vramfit.errors import VramfitError
from vramfit.models.catalog import find_model, own_name
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec

_ENDING = re.compile(
    r"(?P<base>.+?)(?P<linear>-linearized)?-(?P<kind>awq|gptq|fp8|(unsloth-)?bnb-(4bit|nf4)|bf16|dequantized)"
    r"(-(int(?P<bits>[48])|bf16))?",
    re.IGNORECASE,
)
# On another machine. Two parts alone could be a Hub id, unless the first is a usual folder's name.
_PATH = re.compile(r"[/~.$\\]|[A-Za-z]:|(\w*models?|checkpoints?|ckpts?|pretrained\w*|weights|hf|llms?)[/\\]|.*/.*/")
_MIRRORS = ("llm-research/", "ai-modelscope/", "zhipuai/")  # on ModelScope, where ms-swift looks first
_GROUPS = "in groups of 128"
_REPUBLISHED_AS = {
    **dict.fromkeys(("phi-4", "phi-3.5-mini-instruct"), "llama"),
    **dict.fromkeys(("phi-3-mini-4k-instruct", "phi-3-medium-4k-instruct"), "mistral"),
}


def as_republished(model: Model) -> ModelSpec:
    """Unsloth's copies of some Phi models have their fused projections split, and belong to another family."""
    assert model.spec
    if not (family := _REPUBLISHED_AS.get(own_name(model.name))):
        return model.spec
    window = model.spec.sliding_window if family == "mistral" else None
    return replace(
        model.spec, model_type=family, fused_qkv=False, fused_gate_up=False, rotary_dim=None, sliding_window=window
    )


def variant_named(name: str) -> Model | None:
    found = _ENDING.fullmatch(name[-200:])
    if not found and name.lower().startswith("unsloth/") and (copied := _base(name)) and copied.spec:
        return replace(copied, name=name, spec=replace(as_republished(copied), name=name, hub_id=name))
    if not found and name.lower().startswith(_MIRRORS) and (copied := _base(name)):
        return replace(copied, warnings=(f"{name} is taken to be ModelScope's copy of {copied.name}.",))
    base = found and _base(found["base"])
    if not (found and base and base.spec):
        return None
    spec = as_republished(base) if name.lower().startswith("unsloth/") else base.spec
    kind, spec = found["kind"].lower(), replace(spec, name=name, hub_id=name, aliases=())
    run: dict[str, object] = {"method": "qlora", "quant": kind}
    if kind in ("bf16", "dequantized"):
        run, words, spec = {}, "bf16", replace(spec, checkpoint_dtype="bf16")
    elif "bnb" in kind:
        run, words = run | {"quant": "nf4", "double_quant": True}, "bitsandbytes' nf4, with double quantization"
    elif kind == "fp8":
        words = "FP8, in blocks of 128"
    else:
        run["quant_bits"] = bits = int(found["bits"] or 4)
        words = f"{bits}-bit {kind.upper()}, {_GROUPS}"
    linear = bool(found["linear"] and spec.num_experts)
    spec = replace(spec, prequantized=bool(run), linear_experts=linear, dynamic=kind.startswith("unsloth"))
    note = f"{name} is taken from its name to be {base.name} in {words}. Its config.json, as MODEL, would settle that."
    return Model(name, spec, defaults=run, warnings=(note,))


def model_at_path(path: str) -> Model | None:
    """For a folder that is not here. The Hub's, ModelScope's and Kaggle's caches keep the name a few parts up."""
    if not _PATH.match(path):
        return None
    inner = re.sub(r"[/\\](snapshots[/\\]\w+|transformers[/\\]default[/\\]\d+)?[/\\]?$", "", path[-400:])
    last = re.split(r"[/\\]|--", inner)[-1].replace("___", ".")
    model = (variant_named(last) or _base(last) or _respelled(last)) if last and not last.endswith(".json") else None
    note = f"There is no {path} here, so it is taken to be {model and model.name}."
    return model and replace(model, warnings=(note, *model.warnings))


def _respelled(folder: str) -> Model | None:
    """People name a folder llama2-7b for Llama-2-7b, or qwen-2.5-7b for Qwen2.5-7B."""
    return _base(re.sub(r"^([A-Za-z]+)(-?)(?=\d)", lambda found: found[1] + "-" * (not found[2]), folder))


def _base(name: str) -> Model | None:
    """Whoever quantized it, the model keeps its own name."""
    try:
        return find_model(name) or find_model(own_name(name)) or find_model(f"meta-{own_name(name)}")
    except VramfitError:
        return None
