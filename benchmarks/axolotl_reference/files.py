"""Files for Axolotl's validators: ones that it may refuse, and the flags of ones that `--emit axolotl` writes."""

import random

import yaml

MODEL = "meta-llama/Llama-3.2-1B"
_OPENING = {"base_model": MODEL, "learning_rate": 1e-5, "datasets": [{"path": "data"}], "micro_batch_size": 1}
_LORA = "adapter: lora; lora_r: 8; lora_alpha: 8"
_QLORA = "adapter: qlora; lora_r: 8; lora_alpha: 8; load_in_4bit: true"
_FSDP2 = "fsdp_version: 2; fsdp_config: {reshard_after_forward: true}"
_EFFICIENT = "fsdp_version: 2; fsdp_config: {cpu_ram_efficient_loading: true}"
_REENTRANT = "gradient_checkpointing: true; gradient_checkpointing_kwargs: {use_reentrant: true}"
_ZERO = "deepspeed: {zero_optimization: {stage: 2}}"

# All are for two GPUs. `; ` breaks a line.
BODIES = [
    *("sequence_len: 64", "sequense_len: 64", _LORA, _QLORA, _FSDP2, _EFFICIENT, _ZERO),
    *("load_in_4bit: true", "adapter: qlora; lora_r: 8", f"{_LORA}; load_in_4bit: true"),
    *("fsdp: [full_shard]; fsdp_config: {offload_params: false}", "fsdp_config: {offload_params: false}"),
    *("fsdp_version: 1; fsdp_config: {offload_params: false}", "fsdp_config: {fsdp_sharding_strategy: FULL_SHARD}"),
    *("fsdp_config: {forward_prefetch: false}", "fsdp_config: {offload_params: true}; optimizer: adamw_torch_8bit"),
    *(f"{_FSDP2}; optimizer: adamw_8bit", f"{_FSDP2}; optimizer: paged_adamw_8bit", f"{_ZERO}; optimizer: muon"),
    *(f"{_QLORA}; {each}" for each in (_FSDP2, _EFFICIENT, f"{_FSDP2}; rl: dpo", f"{_REENTRANT}; rl: dpo", "rl: dpo")),
    *(f"{_QLORA}; {_EFFICIENT}; {each}" for each in ("peft_use_dora: true", "lora_modules_to_save: [lm_head]")),
    f"{_QLORA}; {_EFFICIENT}; qlora_sharded_model_loading: false",
    f"{_QLORA}; {_EFFICIENT}; bnb_config_kwargs: {{bnb_4bit_quant_type: fp4}}",
    *(f"{_LORA}; {_REENTRANT}; rl: dpo", f"{_REENTRANT}; unfrozen_parameters: [lm_head]"),
    *("batch_flattening: true", "batch_flattening: auto", "batch_flattening: true; flash_attention: true"),
    *("batch_flattening: true; flash_attention: true; sample_packing: true", "sample_packing: true; rl: dpo"),
    *("flash_attention: true; attn_implementation: sdpa", "batch_size: 4; gradient_accumulation_steps: 2"),
    *("batch_size: 4", "warmup_steps: 1; warmup_ratio: 0.1", "saves_per_epoch: 1; save_steps: 5"),
    *("save_strategy: epoch; save_steps: 5", "val_set_size: 0; eval_steps: 5", "val_set_size: 0; evals_per_epoch: 1"),
    *(f"val_set_size: 0.1; evals_per_epoch: 1; {each}" for each in ("eval_steps: 5", "eval_strategy: epoch")),
    *("val_set_size: 0.1; test_datasets: [{path: data}]", "early_stopping_patience: 2", "save_safetensors: false"),
    *("activation_offloading: true", "streaming: true", "streaming: true; max_steps: 5", "deepcompile: true"),
    *("chunked_cross_entropy: true; liger_fused_linear_cross_entropy: true", "dpo_loss_type: [sigmoid]"),
    *("rl: dpo; rpo_alpha: 1", "rope_scaling: {type: linear}", "s2_attention: true", "flash_attn_rms_norm: true"),
    *(f"{_LORA}; lora_mlp_kernel: true; {each}: true" for each in ("load_in_8bit", "trust_remote_code", "bf16")),
    *(f"{_LORA}; flash_attn_fuse_mlp: true", f"{_LORA}; lora_target_parameters: [a]; lora_dropout: 0.1"),
]

_CHOICES = [
    ["", "--method lora", "--method full", "--quant int8", "--quant fp4", "--dora", "--modules-to-save lm_head"],
    ["", "--sequence-len 777 --batch-size 3 --grad-accum 2", "--eval-batch-size 2", "--packing", "--resume --neftune"],
    ["", "--checkpointing false", "--checkpointing reentrant"],
    ["", "--attention eager", "--attention flash_attention_2"],
    ["", "", "--optimizer paged_adamw_8bit", "--optimizer adafactor", "--task dpo", "--task dpo", "--liger"],
    ["", "ddp", "fsdp", "fsdp2", "fsdp2 --cpu-offload all", "zero2 --cpu-offload optimizer", "zero3"],
]
_OTHERS = [
    *(
        f"--task {task} --batch-size 8 --method {method}"
        for task in ("kto", "orpo", "reward", "grpo")
        for method in ("qlora", "full")
    ),
    *(
        f"--task grpo --batch-size 8 --method lora {each}"
        for each in ("--kl", "--generation vllm", "--generation server")
    ),
    *(f"--images 1 {each}" for each in ("--method lora", "--method qlora --image-size 448", "--method full")),
    *("--loss cce", "--loss liger", "--loss chunked", "--tiled-mlp", "--lora-kernels false", "--activation-offload"),
]


def keys_of(body):
    return _OPENING | yaml.safe_load(body.replace("; ", "\n"))


def emit_flags(count=100):
    chance = random.Random(0)
    yield from ("--gpus 2 --strategy fsdp", "--gpus 2 --task dpo --checkpointing reentrant")
    yield from _OTHERS
    for _ in range(count - 2):
        *flags, strategy = map(chance.choice, _CHOICES)
        yield " ".join(filter(None, (*flags, strategy and f"--gpus 2 --strategy {strategy}")))
