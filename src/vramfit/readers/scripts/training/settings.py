"""The configs of trainers, adapters and quantization."""

import re
from dataclasses import dataclass

from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.python.operators import updated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Method,
    Table,
    Unknown,
    Value,
    any_number_of,
    is_optional,
    plain_or,
    present,
    truth,
)

BATCH, EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"
# Those that scripts read back, and that no release has changed.
_ARGUMENTS = {
    **{BATCH: 8, EVAL_BATCH: 8, "gradient_accumulation_steps": 1, "eval_strategy": "no", "fp16": False},
    **{"deepspeed": None, "resume_from_checkpoint": None, "do_predict": False, "model_init_kwargs": None},
}
PLAIN_ARGUMENTS = {"bf16": False, "gradient_checkpointing": False}  # TRL's configs turn them on
_MODEL_CONFIG = {
    **dict.fromkeys(("model_name_or_path", "attn_implementation", "bnb_4bit_quant_storage", "torch_dtype")),
    **dict.fromkeys(("lora_target_modules", "lora_modules_to_save", "lora_target_parameters")),
    **dict.fromkeys(("trust_remote_code", "use_peft", "use_dora", "use_rslora", "use_bnb_nested_quant"), False),
    **{"load_in_4bit": False, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4", "model_revision": "main"},
    **{"dtype": "float32", "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_task_type": "CAUSAL_LM"},
}
_ADAPTER_KEYS = {
    **{"r": "lora_r", "lora_dropout": "lora_dropout", "use_dora": "use_dora"},
    **{name: f"lora_{name}" for name in ("target_modules", "modules_to_save", "target_parameters")},
}
_QUANTIZATION_KEYS = {
    **{name: name for name in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_quant_storage")},
    **{"bnb_4bit_use_double_quant": "use_bnb_nested_quant", "bnb_4bit_compute_dtype": "dtype"},
}
# TrainingArguments' setters: their parameters in order, each with the field that it sets and its default.
_SETTERS: dict[str, dict[str, tuple[str, object] | None]] = {
    "set_training": {
        **{
            "learning_rate": None,
            "batch_size": (BATCH, 8),
            "weight_decay": None,
            "num_epochs": None,
            "max_steps": None,
        },
        "gradient_accumulation_steps": ("gradient_accumulation_steps", 1),
        "seed": None,
        "gradient_checkpointing": ("gradient_checkpointing", False),
    },
    "set_evaluate": {"strategy": ("eval_strategy", "no"), "steps": None, "batch_size": (EVAL_BATCH, 8)},
    "set_testing": {"batch_size": (EVAL_BATCH, 8)},
    "set_optimizer": {"name": ("optim", "adamw_torch")},
    "set_dataloader": {"train_batch_size": (BATCH, 8), "eval_batch_size": (EVAL_BATCH, 8)},
    **{f"set_{what}": {} for what in ("save", "logging", "push_to_hub", "lr_scheduler")},
}


def is_arguments(name: str) -> bool:
    """Whether the class is a trainer's config."""
    return name.endswith("TrainingArguments") or bool(re.fullmatch(r"([A-Z]{3,4}|Reward|OnlineDPO)Config", name))


@dataclass(eq=False, repr=False)
class Settings(Foreign):
    """Its kind is its class, and its fields are what the script set."""

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name in (*_SETTERS, "to_dict", "__post_init__"):
            return Value(Method(Value(self), name))
        defaults = _MODEL_CONFIG if self.kind == "ModelConfig" else _ARGUMENTS if is_arguments(self.kind) else {}
        defaults = defaults | (PLAIN_ARGUMENTS if self.kind.endswith("TrainingArguments") else {})
        usual = Value(defaults[name] if name in defaults else Unknown(origin=f"transformers.{name}"))
        if name == "do_eval" and "eval_strategy" not in self.fields and "evaluation_strategy" not in self.fields:
            usual = Value(False)
        own = self.fields.get(name) or self.fields.get(REST)
        return updated({name: usual}, {name: own}, spot)[name] if own and is_optional(own) else own or usual

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in _SETTERS:
            named = call.named(*_SETTERS[name])
            for parameter, (key, default) in ((each, row) for each, row in _SETTERS[name].items() if row):
                py.journal.store(
                    self, key, present(named.get(parameter) or named.get(REST) or Value(default, call.spot))
                )
            return Value(self)
        if name == "to_dict":
            return Value(Table({REST: any_number_of([], call.spot)} | self.fields))
        if name in ("__copy__", "__deepcopy__"):
            return Value(Settings(self.kind, dict(self.fields), self.call))
        return UNKNOWN if name in ("__post_init__", "__rmod__") else None


def from_model_config(py: Machine, config: Value, spot: Spot, *, adapters: bool) -> Value:
    """TRL's get_peft_config, or its get_quantization_config."""
    names = _ADAPTER_KEYS if adapters else _QUANTIZATION_KEYS
    fields = {own: py.attribute(config, key, spot) for own, key in names.items()}
    made = Value(Settings("LoraConfig" if adapters else "BitsAndBytesConfig", fields))
    keys = ["use_peft"] if adapters else ["load_in_4bit", "load_in_8bit"]
    switches = {truth(py.attribute(config, key, spot)) for key in keys}
    return made if True in switches else py.choose(spot, lambda: made, lambda: NONE) if None in switches else NONE


def saved_adapters(saved: object, spot: Spot) -> Value:
    """From what an adapter_config.json holds. Without one, the rank and the targets are unknown."""
    fields = {"r": Value(Unknown(), spot), "target_modules": Value(Unknown(Value("all-linear")), spot)}
    if isinstance(saved, dict):
        fields = {key: each for key, each in saved.items() if plain_or(each, True) not in (None, {}, [])}
    kind = plain_or(fields.get("peft_type"), "LORA")
    return Value(Settings("LoraConfig", fields) if kind == "LORA" else Settings(str(kind), {}, spot), spot)
