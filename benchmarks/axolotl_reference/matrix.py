"""The models and the files that Axolotl is given."""

_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_WORDS = {"vocab_size": 4000, "pad_token_id": 0, "torch_dtype": "bfloat16"}
_USUAL = {**_SHAPE, **_WORDS, "num_hidden_layers": 2, "tie_word_embeddings": False}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "llama": {"model_type": "llama", **_USUAL},
    "tied": {"model_type": "llama", **_USUAL, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", **_USUAL},  # has biases
    "qwen3_moe": {"model_type": "qwen3_moe", **_USUAL, **_EXPERTS, "head_dim": 64},
    "gemma3": {"model_type": "gemma3_text", **_USUAL, "head_dim": 64, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_layer": 2, "n_head": 4, **_WORDS},
}

COMMON = {"sequence_len": 128, "micro_batch_size": 2, "bf16": True, "gradient_checkpointing": True}
_LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
_QLORA = {**_LORA, "adapter": "qlora", "load_in_4bit": True}
_STOCK = {"lora_mlp_kernel": False}  # naming one of the fused LoRA kernels turns the others off; they need a GPU
_ATTENTION = {"lora_target_linear": False, "lora_target_modules": ["q_proj", "v_proj"]}
_SAVED = {"lora_modules_to_save": ["embed_tokens", "lm_head"]}
_FLASH = {"attn_implementation": "flash_attention_2"}
_CUT = {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]}
_FSDP = {"fsdp_version": 2, "fsdp_config": {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}}
_DPO = {"rl": "dpo", "micro_batch_size": 1}
_ORPO = {"rl": "orpo", "micro_batch_size": 1, "remove_unused_columns": False}
_KTO = {"rl": "kto", "remove_unused_columns": False}
_REWARD = {"reward_model": True, "num_labels": 1, "model_type": "AutoModelForSequenceClassification"}

# Each is a model and the keys that its file adds to COMMON. These are trained for two steps.
TRAINED = {
    "full": ("llama", {}),
    "full, tied": ("tied", {}),
    "full, eager": ("llama", {"attn_implementation": "eager", "gradient_checkpointing": False}),
    "full, fp32": ("llama", {"bf16": False}),
    "full, experts": ("qwen3_moe", {}),
    "full, gemma": ("gemma3", {}),
    "lora": ("llama", {**_LORA, **_STOCK}),
    "lora, reentrant": ("llama", {**_LORA, **_STOCK, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    "lora, saved": ("tied", {**_LORA, **_STOCK, **_SAVED}),
    "lora, experts": ("qwen3_moe", {**_LORA, **_STOCK, **_ATTENTION}),
    "lora, load_in_4bit": ("llama", {**_LORA, **_STOCK, "load_in_4bit": True}),
    "lora, narrow adapters": ("llama", {**_LORA, **_STOCK, "peft_autocast_adapter_dtype": False}),
    "qlora": ("llama", {**_QLORA, **_STOCK}),
    "qlora, biases": ("qwen2", {**_QLORA, **_STOCK}),
    "dpo, full": ("llama", _DPO),
    "dpo, lora": ("llama", {**_LORA, **_DPO}),
    "dpo, qlora": ("llama", {**_QLORA, **_DPO}),
    "orpo, full": ("llama", _ORPO),
    "orpo, lora": ("llama", {**_LORA, **_ORPO}),
    "kto, full": ("llama", _KTO),
    "kto, lora": ("llama", {**_LORA, **_KTO}),
    "reward, full": ("llama", _REWARD),
    "reward, lora": ("llama", {**_LORA, **_STOCK, **_REWARD}),
    "lora, chunked loss": ("llama", {**_LORA, **_STOCK, "chunked_cross_entropy": True}),
}
# These are only loaded: their step needs a GPU or several processes, or would show nothing new.
LOADED = {
    "full, gpt2": ("gpt2", {}),
    "full, flash": ("llama", _FLASH),
    "full, flash, experts": ("qwen3_moe", _FLASH),
    "full, cut cross entropy": ("llama", _CUT),
    "full, fsdp2": ("qwen3_moe", _FSDP),
    "grpo, lora": ("llama", {**_LORA, "rl": "grpo", "trl": {"num_generations": 2, "max_completion_length": 64}}),
    "lora, fsdp2": ("llama", {**_LORA, **_FSDP}),
    "lora, all linear, experts": ("qwen3_moe", _LORA),
    "lora, load_in_4bit, saved": ("tied", {**_LORA, **_SAVED, "load_in_4bit": True}),
    "lora, int8": ("llama", {**_LORA, "load_in_8bit": True}),
    "qlora, saved": ("tied", {**_QLORA, **_SAVED}),
    "qlora, upcast": ("llama", {**_QLORA, "embeddings_skip_upcast": False}),
    "qlora, no upcast": ("llama", {**_QLORA, "embeddings_skip_upcast": True}),
    "qlora, experts": ("qwen3_moe", {**_QLORA, **_ATTENTION}),
    "qlora, gpt2": ("gpt2", {**_QLORA, **_STOCK, "lora_target_linear": False, "lora_target_modules": ["c_attn"]}),
    "qlora, fsdp2": ("llama", {**_QLORA, **_FSDP}),
    "qlora, fsdp2, no upcast": ("llama", {**_QLORA, **_FSDP, "embeddings_skip_upcast": True}),
}
# These are loaded by 0.19 too, whose loader differs.
OLDER = ("full", "full, flash", "lora, load_in_4bit", "qlora", "qlora, fsdp2")
