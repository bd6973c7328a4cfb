"""Objectives, kernels, images and quantized checkpoints, as each trainer's file says them."""

import pytest

from tests.trainers.conftest import MODEL

LORA = "adapter: lora; lora_r: 8; lora_target_linear: true"
VISION = "Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.mark.parametrize(
    ("trainer", "body", "expected"),
    [
        ("trl", "num_generations: 4; max_completion_length: 300; per_device_train_batch_size: 4",
         {"task": "grpo", "num_generations": 4, "completion_len": 300, "generation": "transformers", "kl": False}),
        ("trl", "num_generations: 8; beta: 0.04; use_vllm: true; vllm_mode: colocate; vllm_gpu_memory_utilization: 0.4",
         {"kl": True, "generation": "vllm", "vllm_share": 0.4}),
        ("trl", "num_generations: 8; use_vllm: true; vllm_mode: server", {"generation": "server"}),
        ("trl", "desirable_weight: 1.0", {"task": "kto"}),
        ("trl", "use_peft: true; lora_task_type: SEQ_CLS", {"task": "reward"}),
        ("trl", "activation_offloading: true", {"activation_offload": True}),
        ("trl", "optim: adamw_torch_4bit", {"optimizer": "adamw_torch_4bit"}),
        ("axolotl", "rl: grpo; micro_batch_size: 4; trl: {num_generations: 4, max_completion_length: 200}",
         {"task": "grpo", "num_generations": 4, "completion_len": 200}),
        ("axolotl", "rl: orpo", {"task": "orpo"}),
        ("axolotl", "rl: kto; remove_unused_columns: false; micro_batch_size: 2", {"task": "kto"}),
        ("axolotl", LORA, {"lora_kernels": True}),
        ("axolotl", f"{LORA}; lora_dropout: 0; lora_mlp_kernel: false; lora_qkv_kernel: false; lora_o_kernel: false",
         {"lora_kernels": False}),
        ("axolotl", "plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]", {"loss": "cce"}),
        ("axolotl", "tiled_mlp: true", {"tiled_mlp": True}),
        ("llamafactory", "stage: kto", {"task": "kto"}),
        ("llamafactory", "stage: rm", {"task": "reward"}),
        ("llamafactory", "use_unsloth: true", {"trainer": "unsloth"}),
        ("llamafactory", "use_unsloth_gc: true", {"checkpointing": "offloaded"}),
    ],
)  # fmt: skip
def test_what_a_file_means(read, trainer, body, expected):
    run = read(trainer, body).job.run
    assert {name: getattr(run, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("target", "words"),
    [
        *((target, f"--task {task} -b 8") for target in ("trl", "axolotl") for task in ("grpo", "kto", "reward")),
        *(("llamafactory", f"--task {task} -b 2") for task in ("kto", "orpo", "reward")),
        ("axolotl", "--task orpo"),
        ("axolotl", "--loss cce --tiled-mlp --lora-kernels false"),
        ("trl", "--activation-offload --optimizer adamw_torch_8bit"),
        ("python", "--task orpo"),
        ("unsloth", ""),
        ("unsloth", "--task grpo -b 8"),
    ],
)
def test_an_emitted_file_reads_back_to_the_same_peak(vramfit, tmp_path, target, words):
    line = f"explain {MODEL} --gpu H100 {words}"
    path = tmp_path / ("train.py" if target in ("python", "unsloth") else "train.yaml")
    path.write_text(vramfit(f"{line} --emit {target}").out, encoding="utf-8")
    checked = vramfit("check --gpu H100 --format json", path).json
    alone = vramfit(f"{line} --trainer {'trl' if target == 'python' else target} --format json").json
    assert (checked["run"]["task"], checked["peak_bytes"]) == (alone["run"]["task"], alone["peak_bytes"])


def test_accumulation_raises_the_memory_of_generation(vramfit):
    line = f"explain {MODEL} --gpu H100 --task grpo -b 8 --format json --grad-accum"
    few, many = (vramfit(f"{line} {steps}").json["peaks"]["generation"] for steps in (1, 8))
    assert many > 2 * few


def test_a_share_that_cannot_hold_the_weights_does_not_fit(vramfit):
    line = "explain meta-llama/Llama-3.1-8B --gpu H100 --task grpo --vllm-max-model-length 1k --vllm-share"
    assert (vramfit(f"{line} 0.1").code, vramfit(f"{line} 0.3").code) == (1, 0)


def test_smaller_images_take_less(vramfit):
    line = f"explain {VISION} --gpu H100 --trainer trl -s 4k --images 1 --train-vision --format json --image-size"
    small, large = (vramfit(f"{line} {size}").json["step_peak_bytes"] for size in (224, 1400))
    assert small < large


@pytest.mark.parametrize(("ending", "quant"), [("AWQ", "awq"), ("GPTQ", "gptq"), ("FP8", "fp8"), ("bnb-4bit", "nf4")])
def test_a_quantized_name_resolves_offline(vramfit, ending, quant):
    answer, plain = (
        vramfit(f"explain Qwen/Qwen3-8B{name} --gpu H100 --kbit-prep none --format json").json
        for name in (f"-{ending}", "")
    )
    assert (answer["run"]["quant"], answer["parameters"]) == (quant, plain["parameters"])
    assert any(ending in each for each in answer["warnings"])
