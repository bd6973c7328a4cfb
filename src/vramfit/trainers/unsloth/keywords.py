"""The keywords that Unsloth adds to a script's."""

from typing import Any

from vramfit.options.objectives import ON_THE_CARD
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.python.keywords import (
    ARGUMENTS,
    ENVIRONMENT,
    LOADER,
    LORA,
    MODEL_LENGTH,
    PYTHON,
    Keyword,
    Keywords,
    Options,
)
from vramfit.trainers.unsloth.quantization_aware import worst_of_scheme

CHECKPOINTING, STANDBY, RETURN_LOGITS = "use_gradient_checkpointing", "UNSLOTH_VLLM_STANDBY", "UNSLOTH_RETURN_LOGITS"
VISION_COLLATOR = "UnslothVisionDataCollator"
SKIPPED, FLOAT32, FP8, MOST_RANK = "checkpoint_skip_layers", "float32_mixed_precision", "load_in_fp8", "max_lora_rank"
_SET_STANDBY = f"set {STANDBY}=1 before importing Unsloth"
_OF_BOTH_CALLS = {
    CHECKPOINTING: Keyword(
        "checkpointing", lambda run: "unsloth" if run["checkpointing"] == "offloaded" else bool(run["checkpointing"])
    ),
    "qat_scheme": Keyword(unmodelled=(LOW, "keeps fake-quantized copies of weights"), worst=worst_of_scheme),
    "offload_layers": Keyword(unmodelled=(HIGH, "keeps some layers' weights in host RAM")),
}
_ROWS = {
    LORA: {
        **_OF_BOTH_CALLS,
        **{f"finetune_{part}": Keyword() for part in ("vision_layers", "attention_modules", "mlp_modules")},
        SKIPPED: Keyword(SKIPPED),
        "finetune_audio_layers": Keyword(unmodelled=(LOW, "trains the audio tower")),
    },
    LOADER: {
        "max_seq_length": Keyword("sequence_len", key=MODEL_LENGTH),
        "load_in_4bit": Keyword("method", lambda run: run["quant"] == "nf4"),
        "load_in_8bit": Keyword("method", lambda run: run["quant"] == "int8" or None),
        "full_finetuning": Keyword("method", lambda run: run["method"] == "full" or None),
        **_OF_BOTH_CALLS,
        "unsloth_tiled_mlp": Keyword("tiled_mlp", settled=False),
        "fast_inference": Keyword("generation", lambda run: run["generation"] in ON_THE_CARD or None),
        "gpu_memory_utilization": Keyword("vllm_share"),
        "load_in_16bit": Keyword(),
        FP8: Keyword("method", lambda run: run["quant"] == "fp8" or None),
        FLOAT32: Keyword("dtype", lambda run: None),
        MOST_RANK: Keyword("vllm_lora_rank"),
        "target_parameters": Keyword(unmodelled=(LOW, "adapts more weights")),
        "resize_model_vocab": Keyword(unmodelled=(LOW, "resizes the vocabulary")),
        "return_logits": Keyword(),
        "auto_model": Keyword(unmodelled=(LOW, "may build another kind of model")),
        "float8_training": Keyword(unmodelled=(LOW, "keeps FP8 copies of weights and activations")),
    },
    ENVIRONMENT: {
        STANDBY: Keyword("generation", lambda run: "1" if run["generation"] == "vllm-sleep" else None, settled=False),
        RETURN_LOGITS: Keyword(),
    },
}


class _Keywords(Keywords):
    def _fix_settings(self, change: Options) -> dict[str, Any]:
        """Checkpointing is turned on as Unsloth's own kind, which is never larger."""
        others = {name: value for name, value in change.items() if name != "checkpointing"}
        own = {**change, "checkpointing": "offloaded"} if "checkpointing" in change else change
        return super()._fix_settings(others) | self.write(own, "tiled_mlp", "vllm_share", "checkpointing", call=LOADER)

    def loading(self, run: Options) -> dict[str, Any]:
        names: tuple[str, ...] = (
            "sequence_len",
            "dtype",
            "method",
            "checkpointing",
            "tiled_mlp",
            "generation",
            "vllm_share",
        )
        names += ("device_map", "max_memory")
        found = self.write({**run, "tiled_mlp": run["tiled_mlp"] or None}, *names, call=LOADER)
        return found | {
            MOST_RANK: (run["vllm_lora_rank"] or run["lora_r"]) if run["generation"] in ON_THE_CARD else None
        }

    def variables(self, run: Options) -> dict[str, str]:
        return self.write(run, "generation", call=ENVIRONMENT)


KEYWORDS = _Keywords(
    name="unsloth",
    table={call: {**rows, **_ROWS.get(call, {})} for call, rows in PYTHON.table.items()},
    positional={
        LOADER: ("model_name", "max_seq_length", "dtype", "load_in_4bit", "load_in_8bit", "load_in_16bit"),
        LORA: ("model", "r", "target_modules", "lora_alpha", "lora_dropout", "bias"),
    },
    trainers={"UnslothTrainer": ("trl", "sft", True)},
    by_hand={**PYTHON.by_hand, STANDBY: _SET_STANDBY},
    instructions={"generation": _SET_STANDBY},
    loader="FastLanguageModel",
    loaders=r"Fast\w*Model",
    harmless={
        ARGUMENTS: "embedding_learning_rate max_seq_length vllm_sampling_params",
        LOADER: """
            device_map_planner_kwargs disable_log_stats fix_tokenizer float8_kv_cache fullgraph offload_embedding
            on_model_resolved random_state text_only tokenizer_name tokenizer_revision unsloth_force_compile
            use_exact_model_name whisper_language whisper_task""",
        LORA: """
            finetune_language_layers finetune_last_n_layers max_seq_length model prefetch_depth random_state
            temporary_location""",
    },
    passing_on=("train_on_responses_only", "get_chat_template", "for_training", "for_inference"),
    row_functions=r"standardize_\w+|to_sharegpt|apply_chat_template",
    train_function="unsloth_train",
    servers=("SyntheticDataKit",),
    image_collators=(VISION_COLLATOR,),
    decides=("attention", "lora_kernels", "double_quant", "compute_dtype", "quant", "expandable_segments"),
)
