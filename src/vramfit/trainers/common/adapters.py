"""LoRA settings, which every trainer hands to peft."""

import re
from collections.abc import Iterable

from vramfit.documents.keys import Keys
from vramfit.errors import did_you_mean, quoted
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import Module, modules_of
from vramfit.options.targets import ALL_LINEAR, SWITCHES, matching
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.worst_cases import DECOMPOSED

# peft's TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING, for decoders.
DEFAULT_TARGETS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "gemma", "gemma2", "gemma3_text", "qwen2", "qwen3", "stablelm", "opt", "gptj"),
        ("q_proj", "v_proj"),
    ),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), ("c_attn",)),
    **dict.fromkeys(("bloom", "gpt_neox", "falcon"), ("query_key_value",)),
    **dict.fromkeys(("gpt_neo", "bart"), ("q_proj", "v_proj")),
    **dict.fromkeys(("bert", "roberta", "electra"), ("query", "value")),
    "t5": ("q", "v"),
    "deberta": ("in_proj",),
    "phi": ("q_proj", "v_proj", "fc1", "fc2"),
}


def _modules(spec: ModelSpec) -> list[Module]:
    return [module for module, _ in modules_of(spec).counted()]


def _from_pattern(reading: Reading, keys: Keys, key: str, pattern: str) -> list[str]:
    if reading.model.spec is None:
        raise keys.refuse(key, "a pattern can be matched only for a built-in architecture. Give --lora-targets.")
    try:
        modules, partly = matching(reading.model.spec, pattern, {"versions": reading.versions})
    except ValueError as error:
        raise keys.refuse(key, f"peft reads one string as a pattern, and this one {error}.") from None
    if not modules:
        raise keys.refuse(key, "peft reads one string as a pattern for whole paths, and none matches. Write a list.")
    if partly:
        reading.errs(key, HIGH, "adapts only some layers")
    if reading.model.spec.vision_tower and not any(each.in_tower for each in modules):
        reading.take("train_vision", keys, key, False)
    return [name for each in modules for name in (each.former_names if each.kind == "tensor" else (each.path,))]


def _present(reading: Reading, key: str, names: Iterable[str], modules: list[Module]) -> list[str]:
    """peft passes over a name that matches nothing. A name with a layer's number counts for every layer."""
    found, numbered = [], False
    for name in names:
        within = re.sub(r"^(.*\.)?(layers?|h|block)\.\d+\.", "", name)
        if name == ALL_LINEAR or any(module.matches(within) for module in modules):
            found.append(within)
            numbered |= within != name
        else:
            hint = did_you_mean(name, [module.name for module in modules])
            reading.warnings.append(f"{key}: {quoted(name)} matches no module of this model, so it is ignored.{hint}")
    if numbered:
        reading.errs(key, HIGH, "names single layers")
    return found


def read_targets(reading: Reading, keys: Keys, key: str, targets: str | list[str]) -> None:
    """`targets` is what LoraConfig gets: names, a pattern, all-linear, or nothing for the family's default."""
    spec, config = reading.model.spec, reading.model.config or {}
    if any(name in reading.flags for name in ("lora_targets", *SWITCHES)):
        return
    if isinstance(targets, str):
        targets = [ALL_LINEAR] if targets.lower() == ALL_LINEAR else _from_pattern(reading, keys, key, targets)
    if not targets:
        family = spec.model_type if spec else config.get("model_type")
        if keys.is_on("lora_target_parameters") or keys.is_on("target_parameters"):
            return
        if family not in DEFAULT_TARGETS:
            raise keys.refuse(key, f"peft has no default for a {family} model, so name the modules here.")
        targets = list(DEFAULT_TARGETS[family])
    if spec:
        modules = [module for module in _modules(spec) if module.kind != "norm"]
        if not (targets := _present(reading, key, targets, modules)):
            raise keys.refuse(key, f"none of these is in {spec.name}, which has {', '.join(m.name for m in modules)}.")
    reading.take("lora_targets", keys, key, targets)


def read_parameters(reading: Reading, keys: Keys, key: str) -> None:
    """peft's target_parameters, after the modules. Stacked experts are modelled, and no other bare weight."""
    spec, names = reading.model.spec, keys.names(key)
    if not names or any(name in reading.flags for name in ("lora_targets", *SWITCHES)):
        return
    stacked = [module for module in _modules(spec) if module.group == "experts"] if spec else []
    within = [re.sub(r"^(.*\.)?\d+\.", "", name) for name in names]
    found = [each.path for each in stacked if any(f".{each.path}".endswith(f".{name}") for name in within)]
    if len(set(found)) < len(set(within)):
        reading.errs(key, LOW, "adapts bare parameters other than stacked experts")
    if found:
        reading.take("lora_targets", keys, key, [*reading.options.get("lora_targets", ()), *found])


def read_saved_modules(reading: Reading, keys: Keys, key: str, names: list[str]) -> None:
    if spec := reading.model.spec:
        # _set_trainable matches any ending, so norm stands for every layernorm as well.
        modules = _modules(spec)
        endings = [[module.name for module in modules if module.name.endswith(name)] or [name] for name in names]
        names = _present(reading, key, [name for each in endings for name in each], modules)
    reading.take("modules_to_save", keys, key, names)


def note_initialization(reading: Reading, keys: Keys, key: str) -> None:
    if keys.is_on(key) and str(keys.get(key)).lower() not in ("true", "gaussian", "orthogonal"):
        from_weights_alone = str(keys.get(key)).lower().startswith(("pissa", "olora"))
        reading.errs(
            key, LOW, "decomposes every weight in fp32 while loading", DECOMPOSED if from_weights_alone else None
        )


def vocabulary_tables(reading: Reading) -> list[str]:
    if reading.model.spec is None:
        return ["embed_tokens", "lm_head"]
    return [module.name for module in _modules(reading.model.spec) if module.group in ("embedding", "head")]
