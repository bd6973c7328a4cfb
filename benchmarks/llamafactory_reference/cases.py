"""The models, files and options that are put to the real trainer."""

from vramfit.documents.yaml_text import as_yaml_lines

_SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 2048}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096}
_LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "tie_word_embeddings": False, **_SHAPE, **_HEADS}
MODELS = {
    "llama": _LLAMA,
    "llama-fp16": _LLAMA | {"torch_dtype": "float16"},
    "llama-fp32": _LLAMA | {"torch_dtype": "float32"},
    "qwen2-tied": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"model_type": "qwen3"},
    "gemma2": _LLAMA | {"model_type": "gemma2", "tie_word_embeddings": True},
    "smollm3": _LLAMA | {"model_type": "smollm3", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
WORDS, ODD_LENGTH = 200, 121

_USUAL = {
    **{"model_name_or_path": "llama", "do_train": True, "dataset": "long", "template": "empty", "bf16": True},
    **{"cutoff_len": 128, "per_device_train_batch_size": 2, "max_steps": 2, "output_dir": "outputs"},
    **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
}
_FULL, _4BIT = {"finetuning_type": "full"}, {"quantization_bit": 4}
_DPO, _TABLES = {"stage": "dpo", "dataset": "pairs"}, {"additional_target": "embed_tokens,lm_head"}
_KTO, _REWARD = {"stage": "kto", "dataset": "labelled"}, {"stage": "rm", "dataset": "pairs"}
_PURE, _NORMS = {"pure_bf16": True, "bf16": False}, {"upcast_layernorm": True}
_FP16 = {"fp16": True, "bf16": False}

# Each is trained for two steps.
RUNS = {
    "lora": {},
    "lora, no autocast": {"bf16": False},
    "lora, pure_bf16": _PURE,
    "lora, fp16": _FP16,
    "lora, fp16 checkpoint": {"model_name_or_path": "llama-fp16"},
    "lora, fp32 checkpoint": {"model_name_or_path": "llama-fp32"},
    "lora, two targets": {"lora_target": "q_proj,v_proj", "lora_rank": 32, "lora_dropout": 0.1},
    "lora, tables": _TABLES,
    "lora, tied tables": _TABLES | {"model_name_or_path": "qwen2-tied"},
    "lora, tables, pure_bf16": _TABLES | _PURE,
    "lora, resize_vocab": {"resize_vocab": True},
    "lora, norms": _NORMS | {"model_name_or_path": "qwen3"},
    "lora, upcast_lmhead_output": {"upcast_lmhead_output": True},
    "lora, no checkpointing": {"disable_gradient_checkpointing": True},
    "lora, nonreentrant": {"use_reentrant_gc": False},
    "lora, Trainer's checkpointing": {"disable_gradient_checkpointing": True, "gradient_checkpointing": True},
    "lora, both checkpointings": {"use_reentrant_gc": False, "gradient_checkpointing": True},
    "lora, checkpointing kwargs": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
    },
    "lora, eager": {"flash_attn": "disabled"},
    "lora, Gemma 2": {"model_name_or_path": "gemma2"},
    "lora, no Liger for SmolLM3": {"model_name_or_path": "smollm3", "enable_liger_kernel": True},
    "lora, odd length": {"cutoff_len": ODD_LENGTH},
    "lora, rope_scaling": {"rope_scaling": "linear"},
    "lora, packing": {"packing": True, "dataset": "short"},
    "lora, neat_packing": {"neat_packing": True, "dataset": "short"},
    "lora, pretraining": {"stage": "pt", "dataset": "text"},
    "dora": {"use_dora": True},
    "qlora": _4BIT,
    "qlora, fp16": _4BIT | _FP16,
    "qlora, norms": _4BIT | _NORMS | {"model_name_or_path": "qwen2-tied"},
    "qlora, tables": _4BIT | _TABLES,
    "qlora, dora": _4BIT | {"use_dora": True},
    "8-bit": {"quantization_bit": 8},
    "full": _FULL,
    "full, accumulating": _FULL | {"gradient_accumulation_steps": 2, "model_name_or_path": "qwen2-tied"},
    "full, no autocast": _FULL | {"bf16": False},
    "full, fp16": _FULL | _FP16,
    "full, pure_bf16": _FULL | _PURE,
    "full, pure_bf16, fp32 checkpoint": _FULL | _PURE | {"model_name_or_path": "llama-fp32"},
    "full, saving": _FULL | {"save_strategy": "steps", "save_steps": 2},
    "resuming unasked": _FULL | {"max_steps": 4},
    "freeze": {"finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "dpo, lora": _DPO,
    "dpo, qlora": _DPO | _4BIT,
    "dpo, full": _DPO | _FULL,
    "dpo, full, pure_bf16": _DPO | _FULL | _PURE,
    "dpo, orpo": _DPO | {"pref_loss": "orpo"},
    "dpo, ref_model": _DPO | {"ref_model": "llama"},
    "dpo, simpo": _DPO | {"pref_loss": "simpo"},
    "kto, lora": _KTO,
    "kto, qlora": _KTO | _4BIT,
    "kto, full": _KTO | _FULL,
    "reward, lora": _REWARD,
    "reward, qlora": _REWARD | _4BIT,
    "reward, full": _REWARD | _FULL,
    "fa3": {"flash_attn": "fa3"},
    "interpolated length": {"max_samples": 128, "cutoff_len": "${max_samples}"},
    "interpolated name": {"run_name": "${template}"},
    "evaluation without data": {"eval_strategy": "steps"},
    "tables without autocast": _TABLES | {"bf16": False},
    "norms without autocast": _NORMS | {"bf16": False},
}

_ZERO = {stage: {"deepspeed": {"zero_optimization": {"stage": stage}, "bf16": {"enabled": "auto"}}} for stage in (2, 3)}
# Each goes only through get_train_args.
FILES = {
    "misspelt key": {"cutof_len": 64},
    "misspelt key without a value": {"cutof_len": None},
    "key of an older release": {"new_special_tokens": "x"},
    "key of an older transformers": {"save_safetensors": True},
    "key that is not for setting": {"compute_dtype": "bfloat16"},
    "neat_packing in DPO": _DPO | {"neat_packing": True},
    "train_on_prompt in DPO": _DPO | {"train_on_prompt": True},
    "train_on_prompt with mask_history": {"train_on_prompt": True, "mask_history": True},
    "do_predict without generating": {"do_predict": True, "val_size": 0.1},
    "do_eval without data": {"do_eval": True},
    "do_eval with data": {"do_eval": True, "val_size": 0.1},
    "val_size with eval_dataset": {"val_size": 0.1, "eval_dataset": "long"},
    "streaming": {"streaming": True},
    "streaming without max_steps": {"streaming": True, "max_steps": -1},
    "streaming with max_samples": {"streaming": True, "max_samples": 10},
    "streaming with a share to evaluate": {"streaming": True, "val_size": 0.1},
    "interleave_probs with concat": {"interleave_probs": "1.0"},
    "quantized full training": _FULL | _4BIT,
    "quantized with a device map": _4BIT | {"quantization_device_map": "auto"},
    "quantized with PiSSA": _4BIT | {"pissa_init": True},
    "quantized with resize_vocab": _4BIT | {"resize_vocab": True},
    "quantized with fp8": _4BIT | {"fp8": True},
    "quantized with a new adapter": _4BIT | {"adapter_name_or_path": "a", "create_new_adapter": True},
    "quantized with two adapters": _4BIT | {"adapter_name_or_path": "a,b"},
    "full with an adapter": _FULL | {"adapter_name_or_path": "a"},
    "full with DoRA": _FULL | {"use_dora": True},
    "full with rsLoRA": _FULL | {"use_rslora": True},
    "full with LoRA+": _FULL | {"loraplus_lr_ratio": 16.0},
    "full with LLaMA Pro": _FULL | {"use_llama_pro": True},
    "full with a rank": _FULL | {"lora_rank": 8},
    "LoRA with GaLore": {"use_galore": True},
    "DPO with PiSSA": _DPO | {"pissa_init": True},
    "smoothed hinge loss": _DPO | {"pref_loss": "hinge", "dpo_label_smoothing": 0.1},
    "vLLM": {"infer_backend": "vllm"},
    "ZeRO-2 with pure_bf16": _FULL | _ZERO[2] | {"pure_bf16": True},
    "ZeRO-3": _FULL | _ZERO[3],
    "ZeRO-3 with pure_bf16": _FULL | _ZERO[3] | {"pure_bf16": True},
    "ZeRO-3 with PiSSA": _ZERO[3] | {"pissa_init": True},
}

# The flags of the files that --emit llamafactory writes.
EMITTED = (
    *("", "--quant int8", "--quant fp4 --double-quant false --kbit-prep norms", "--gpu T4"),
    *("--method lora --dora true --lora-dropout 0.1 --lora-targets q_proj,v_proj", "--method lora --loss liger"),
    *("--modules-to-save embed_tokens,lm_head", "--modules-to-save lm_head --saved-modules-dtype bf16"),
    *("--method full", "--method full --dtype bf16", "--method full --gpu T4", "--method lora --upcast-norms true"),
    *("--checkpointing false", "--checkpointing nonreentrant", "--attention eager", "--attention flash_attention_2"),
    *("--optimizer paged_adamw_8bit", "--optimizer adafactor", "--eval-batch-size 2 --grad-accum 4"),
    *("--task dpo", "--task dpo --method full", "--packing true", "--resume true", "--gpus 2"),
    *(
        f"--method {method} --gpus 4 --strategy {strategy}"
        for method in ("qlora", "full")
        for strategy in ("fsdp", "fsdp2", "zero2", "zero3")
    ),
    *(
        f"--task {task} --batch-size 2 --method {method}"
        for task in ("kto", "orpo", "reward")
        for method in ("qlora", "full")
    ),
    *(
        f"--images 1 {each}"
        for each in ("--method lora", "--method qlora --image-size 448", "--method full --train-vision")
    ),
    *("--liger", "--checkpointing offloaded", "--load-best-model --eval-batch-size 1"),
    "--method full --gpus 4 --strategy zero3 --cpu-offload all",
    "--method full --gpus 4 --strategy fsdp2 --cpu-offload all",
)


def file_text(changes):
    return "\n".join(as_yaml_lines(_USUAL | changes)) + "\n"
