"""Keys that look as if they left memory alone or could only lower it, and the values with which they raise it."""

import json
from pathlib import Path

import pytest

from vramfit.estimator import assess

LORA = "adapter: lora; lora_r: 8; lora_target_linear: true"
TYING = f"{LORA}; peft_ensure_weight_tying: true; lora_modules_to_save"
VISION = "base_model: Qwen/Qwen2.5-VL-7B-Instruct; image_size: 448"
LIGER = "plugins: [a.LigerPlugin]; liger_fused_linear_cross_entropy: true"
INPUTS = "eval_strategy: epoch; include_for_metrics: [inputs]"
ZERO = "deepspeed: {{zero_optimization: {{stage: {}, memory_efficient_linear: false}}}}"
OLD_TRL = {"versions": "trl=0.24,transformers=4.57"}

# The trainer, the key, a file in which it can raise memory, a like one in which it cannot, and flags.
DOUBTED = [
    ("axolotl", "unfrozen_parameters", f"{LORA}; unfrozen_parameters: [.*mlp]", "unfrozen_parameters: [.*mlp]", {}),
    ("axolotl", "lisa_n_layers", f"{LORA}; lisa_n_layers: 2", "lisa_n_layers: 2", {}),
    ("axolotl", "peft_ensure_weight_tying", f"{TYING}: [embed_tokens]", f"{TYING}: [embed_tokens, lm_head]", {}),
    ("axolotl", "tokenizer_config", "tokenizer_config: a/b", "tokenizer_config: meta-llama/Llama-3.2-1B", {}),
    ("axolotl", "dpo_loss_type", "rl: dpo; dpo_loss_type: [sigmoid, sft]", "rl: dpo; dpo_loss_type: [hinge]", {}),
    ("axolotl", "dpo_use_liger_kernel", "rl: dpo; dpo_use_liger_kernel: true", "rl: dpo", {}),
    ("axolotl", "wandb_watch", "wandb_watch: all", "wandb_watch: 'false'", {}),
    ("axolotl", "liger_use_token_scaling", f"{LIGER}; liger_use_token_scaling: true", LIGER, {}),
    ("axolotl", "liger_kernel_impl", f"{LIGER}; liger_kernel_impl: cutile", LIGER, {}),
    ("axolotl", "processor_kwargs", f"{VISION}; processor_kwargs: {{min_pixels: 1000000}}", VISION, {}),
    (
        "axolotl",
        "tiled_mlp_use_original_mlp",
        "tiled_mlp: true; tiled_mlp_use_original_mlp: false",
        "tiled_mlp: true",
        {},
    ),
    (
        "llamafactory",
        "badam_mode",
        "finetuning_type: full; use_badam: true; badam_mode: ratio",
        "badam_mode: ratio",
        {},
    ),
    ("trl", "include_for_metrics", INPUTS, f"{INPUTS}; eval_accumulation_steps: 1", {}),
    (
        "trl",
        "include_inputs_for_metrics",
        "eval_strategy: epoch; include_inputs_for_metrics: true",
        "include_inputs_for_metrics: true",
        OLD_TRL,
    ),
    ("trl", "past_index", "past_index: 1", "past_index: -1", OLD_TRL),
    ("trl", "use_liger_loss", "use_liger_loss: true", "use_liger_loss: false", {"task": "dpo", **OLD_TRL}),
    ("trl", "use_liger_loss", "use_liger_loss: true", "use_liger_loss: false", {"task": "kto", "batch_size": 2}),
    ("trl", "chat_template_path", "chat_template_path: a/b", "chat_template_path: a.jinja", {"task": "reward"}),
    (
        "trl",
        "deepspeed.disable_python_gc",
        "deepspeed: {disable_python_gc: true}",
        "deepspeed: {disable_python_gc: false}",
        {"gpus": 2},
    ),
    ("trl", "deepspeed.zero_optimization.memory_efficient_linear", ZERO.format(3), ZERO.format(2), {"gpus": 2}),
]
FINAL = "fsdp_version: 2; fsdp_config: {state_dict_type: SHARDED_STATE_DICT, final_state_dict_type: FULL_STATE_DICT}"
COUNTED = [
    ("axolotl", "use_ray: true; ray_num_workers: 4", {}, "gpus", 4),
    ("axolotl", "ray_num_workers: 4", {}, "gpus", 1),
    ("axolotl", FINAL, {"gpus": 2}, "saving", "full"),
    ("llamafactory", "ray_num_workers: 4", {}, "gpus", 4),
    ("llamafactory", "finetuning_type: full; optim: sgd; use_adam_mini: true", {}, "optimizer", "adamw_torch"),
    ("llamafactory", "stage: rm; val_size: 0.1; do_predict: true", {}, "eval_batch_size", 8),
    ("trl", "optim: sgd; adafactor: true", OLD_TRL, "optimizer", "adafactor"),
    ("trl", "optim: sgd; adafactor: true", {}, "optimizer", "sgd"),
    ("trl", "accelerator_config: {gradient_accumulation_kwargs: {num_steps: 4}}", {}, "grad_accum", 4),
]


def doubted(file):
    return [doubt.about for doubt in file.job.doubts]


@pytest.mark.parametrize(("trainer", "key", "raising", "idle", "flags"), DOUBTED)
def test_a_key_is_doubted_only_where_it_can_raise_memory(read, trainer, key, raising, idle, flags):
    assert key in doubted(read(trainer, raising, **flags))
    assert key not in doubted(read(trainer, idle, **flags))


@pytest.mark.parametrize(("trainer", "body", "flags", "option", "value"), COUNTED)
def test_a_key_that_changes_the_run_is_counted(read, trainer, body, flags, option, value):
    assert getattr(read(trainer, body, **flags).job.run, option) == value


@pytest.mark.parametrize(
    ("gpu", "more", "lacks_room"),
    [("RTX 3080", "", True), ("RTX 3080", "mean_resizing_embeddings: false", False), ("L4", "", False)],
)
def test_special_tokens_are_doubted_where_resizing_has_no_room(read, gpu, more, lacks_room):
    qlora = "base_model: meta-llama/Llama-3.1-8B; adapter: qlora; load_in_4bit: true; lora_r: 8"
    file = read("axolotl", f"{qlora}; lora_target_linear: true; special_tokens: {{pad_token: <pad>}}; {more}", gpu=gpu)
    assert any("special_tokens" in each for each in assess(file.job).uncertain) == lacks_room


@pytest.mark.parametrize(("trainer", "key"), [("axolotl", "base_model"), ("trl", "model_name_or_path")])
def test_remote_code_is_doubted_where_the_repository_has_some(read, trainer, key):
    config = {"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}}
    config |= {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    Path("own").mkdir()
    Path("own/config.json").write_text(json.dumps(config | {"vocab_size": 100}), encoding="utf-8")
    assert "trust_remote_code" in doubted(read(trainer, f"{key}: own; trust_remote_code: true"))
    assert "trust_remote_code" not in doubted(read(trainer, f"{key}: own"))
    assert "trust_remote_code" not in doubted(read(trainer, "trust_remote_code: true"))
