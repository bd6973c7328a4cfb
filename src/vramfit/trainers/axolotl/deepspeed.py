"""The settings of the files that `axolotl fetch deepspeed_configs` brings, and that its Docker image holds."""

from typing import Any

_CPU = {"device": "cpu"}
_STAGE_1 = {"stage": 1, "overlap_comm": True}
_STAGE_2 = {"stage": 2, "overlap_comm": True, "offload_optimizer": _CPU}
_STAGE_3 = {
    "stage": 3,
    "overlap_comm": True,
    **dict.fromkeys(
        ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
    ),
    **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 0),
    "stage3_gather_16bit_weights_on_model_save": True,
}
_EITHER_HALF = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
_BF16 = {"bf16": {"enabled": True}}
_COMPILED = _EITHER_HALF | {"compile": {"backend": "inductor"}}
_FILES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "zero1": (_STAGE_1, _EITHER_HALF),
    "zero1_torch_compile": (_STAGE_1, _COMPILED),
    "zero2": (_STAGE_2, _EITHER_HALF),
    "zero2_torch_compile": (_STAGE_2, _COMPILED),
    "zero3": (_STAGE_3, _EITHER_HALF),
    "zero3_bf16": (_STAGE_3, _BF16),
    "zero3_bf16_cpuoffload_params": (_STAGE_3 | {"offload_param": _CPU}, _BF16),
    "zero3_bf16_cpuoffload_all": (_STAGE_3 | {"offload_param": _CPU, "offload_optimizer": _CPU}, _BF16),
}
STOCK_DEEPSPEED = {
    f"deepspeed_configs/{name}.json": {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", **rest}
    for name, (zero, rest) in _FILES.items()
}
