"""The DeepSpeed configs that ms-swift takes by name, as far as they bear on memory."""

from typing import Any

_BUCKETS = {"reduce_bucket_size": 2e8, "overlap_comm": False}
_GATHERING = {
    "overlap_comm": False,
    **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 1e9),
    **dict.fromkeys(
        ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
    ),
    "stage3_gather_16bit_weights_on_model_save": True,
}


def _config(stage: int, *offloaded: str) -> dict[str, Any]:
    zero = {"stage": stage, **(_GATHERING if stage == 3 else _BUCKETS)}
    return {
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
        **{dtype: {"enabled": "auto"} for dtype in ("bf16", "fp16")},
        "zero_optimization": zero | {f"offload_{each}": {"device": "cpu", "pin_memory": True} for each in offloaded},
    }


NAMED = {
    **{f"zero{stage}": _config(stage) for stage in range(4)},
    "zero2_offload": _config(2, "optimizer"),
    "zero3_offload": _config(3, "optimizer", "param"),
}
