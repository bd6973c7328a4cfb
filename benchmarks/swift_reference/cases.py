"""The files that are put to the real trainer."""

from benchmarks.llamafactory_reference.cases import MODELS as _MODELS
from vramfit.documents.yaml_text import as_yaml_lines

MODELS = {name: _MODELS[name] for name in ("llama", "llama-fp16", "llama-fp32", "qwen2-tied", "qwen3")}
WORDS = 200
_TYPES = {"qwen2-tied": "qwen2", "qwen3": "qwen3"}

_USUAL = {
    **{"model": "llama", "template": "dummy", "dataset": "long.jsonl", "max_length": 128},
    **{"truncation_strategy": "right", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1},
    **{"max_steps": 2, "output_dir": "outputs", "add_version": False, "save_strategy": "no", "report_to": "none"},
    **{"dataloader_num_workers": 0, "check_model": False},
}
_FULL, _4BIT = {"tuner_type": "full"}, {"quant_method": "bnb", "quant_bits": 4}
_TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}
_DPO, _KTO = {"rlhf_type": "dpo", "dataset": "pairs.jsonl"}, {"rlhf_type": "kto", "dataset": "labelled.jsonl"}
_ORPO, _BF16 = _DPO | {"rlhf_type": "orpo"}, {"bf16": True, "fp16": False}
_REWARD = _DPO | {"rlhf_type": "rm", "model": "qwen2-tied"}  # on a CPU, an unused head stays in the mapped checkpoint
_GRPO = {"rlhf_type": "grpo", "dataset": "prompts.jsonl", "reward_funcs": "repetition", "num_generations": 2}
_GRPO |= {"max_length": 32, "max_completion_length": 96, "truncation_strategy": "left"}
_GRPO |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
_UNEVEN = {"dataset": "uneven.jsonl", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
_UNEVEN |= {"dataset_shuffle": False}  # so a batch has the shortest prompt beside the longest
_NO_DROPOUT = {"lora_dropout": 0.0}  # where the masks reach the peak: a CPU's are floats, and a GPU's booleans
# accelerate has no fp16 autocast on a CPU, so where that matters only the settings and the types are compared.
WITHOUT_PEAK = ("lora, fp32 checkpoint, fp16", "lora, tables, fp16")

# Each is trained for two steps.
RUNS = {
    "lora": {},
    "lora, one row": {"per_device_train_batch_size": 1},
    "lora, accumulating by default": {"gradient_accumulation_steps": None, "per_device_train_batch_size": 6},
    "lora, no autocast": {"bf16": False},
    "lora, fp16": {"torch_dtype": "float16"},
    "lora, fp16 checkpoint": {"model": "llama-fp16"},
    "lora, fp32 checkpoint": {"model": "llama-fp32"} | _BF16,
    "lora, fp32 checkpoint, fp16": {"model": "llama-fp32"},
    "lora, bf16 adapters": {"lora_dtype": "bfloat16"},
    "lora, two targets": {"target_modules": ["q_proj", "v_proj"], "lora_rank": 32, "lora_dropout": 0.0},
    "lora, tables": _TABLES,
    "lora, tables, fp16": _TABLES | {"torch_dtype": "float16"},
    "lora, tied tables": _TABLES | {"model": "qwen2-tied"},
    "lora, all norms": {"modules_to_save": ["all-norm"], "model": "qwen3"},
    "lora, no checkpointing": {"gradient_checkpointing": False} | _NO_DROPOUT,
    "lora, nonreentrant": {"gradient_checkpointing_kwargs": {"use_reentrant": False}},
    "lora, eager": {"attn_impl": "eager"},
    "lora, all logits": {"use_logits_to_keep": False},
    "lora, channel loss": {"enable_channel_loss": True},
    "lora, DFT": {"enable_dft_loss": True},
    "lora, pretraining": {"command": "pt", "dataset": "text.jsonl"},
    "dora": {"use_dora": True} | _NO_DROPOUT,
    "qlora": _4BIT,
    "qlora, tables": _4BIT | _TABLES,
    "qlora, fp16": _4BIT | {"model": "llama-fp16"},
    "full": _FULL,
    "full, accumulating": _FULL | {"gradient_accumulation_steps": 2, "model": "qwen2-tied"},
    "full, fp32": _FULL | {"torch_dtype": "float32"} | _BF16,
    "dpo": _DPO,
    "dpo, one pair": _DPO | {"per_device_train_batch_size": 1},
    "dpo, rpo_alpha": _DPO | {"rpo_alpha": 0.1},
    "dpo, full": _DPO | _FULL,
    "grpo": _GRPO,
    "grpo, full": _GRPO | _FULL,
    "grpo, no autocast": _GRPO | _UNEVEN | {"bf16": False} | _NO_DROPOUT,
    "grpo, uneven prompts": _GRPO | _UNEVEN,
    "kto": _KTO,
    "kto, full": _KTO | _FULL,
    "orpo": _ORPO,
    "reward": _REWARD,
    "reward, full": _REWARD | _FULL,
}


def command_of(changes):
    return changes.get("command", "rlhf" if "rlhf_type" in changes else "sft")


def file_text(changes):
    values = _USUAL | {"model_type": _TYPES.get(changes.get("model"), "llama")} | changes | {"command": None}
    return "\n".join(as_yaml_lines({key: value for key, value in values.items() if value is not None})) + "\n"
