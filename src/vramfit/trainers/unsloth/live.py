"""What Unsloth's loader was told, from the marks that it leaves on a live model."""

from typing import Any

from vramfit.trainers.unsloth.keywords import CHECKPOINTING


def loader_keywords(model: Any) -> dict[str, Any] | None:
    """None for a model that it did not load. Its from_pretrained gives each model that it loads a max_seq_length."""
    if not hasattr(model, "max_seq_length"):
        return None
    checkpoints = any(getattr(each, "gradient_checkpointing", False) for each in model.modules())
    found = {
        "max_seq_length": model.max_seq_length,
        "full_finetuning": not hasattr(model, "peft_config"),
        CHECKPOINTING: getattr(model, "_unsloth_gradient_checkpointing", checkpoints),
        "unsloth_tiled_mlp": any("_unsloth_forward" in vars(each) for each in model.modules()),
    }
    if engine := getattr(model, "vllm_engine", None):
        share = engine.llm_engine.vllm_config.cache_config.gpu_memory_utilization
        found |= {"fast_inference": True, "gpu_memory_utilization": share}
    return found
