"""Trainers' files and scripts as they come for several cards, or for AMD's."""

from pathlib import Path

import pytest

AXOLOTL = "base_model: Qwen/Qwen3-8B\nadapter: lora\nlora_r: 8\nlora_target_linear: true\n"
SWIFT = "swift sft --dataset a.jsonl --torch_dtype bfloat16 --model"
SCRIPT = """\
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer
model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.1-8B", dtype=torch.float16, device_map={})
arguments = SFTConfig(per_device_train_batch_size=4, max_length=1024, fp16=True, bf16=False)
SFTTrainer(model, arguments, peft_config=LoraConfig(r=16, target_modules="all-linear")).train()
"""


@pytest.fixture
def check(vramfit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def checked(name, text, flags):
        Path(name).write_text(text)
        return vramfit(f"check {name} {flags}")

    return checked


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("a.yml", AXOLOTL + "sequence_len: 8192\ncontext_parallel_size: 2", "context_parallel_size"),
        ("a.yml", AXOLOTL + "sequence_len: 8192\ntensor_parallel_size: 2", "tensor_parallel_size"),
        ("a.sh", f"NPROC_PER_NODE=2 {SWIFT} Qwen/Qwen3-8B --sequence_parallel_size 2", "sequence_parallel_size"),
        ("a.sh", f"NPROC_PER_NODE=2 CUDA_VISIBLE_DEVICES=0,1,2,3 {SWIFT} Qwen/Qwen3-8B", "CUDA_VISIBLE_DEVICES"),
        ("a.py", SCRIPT.format("{'model': 0, 'lm_head': 1}"), "device_map"),
    ],
    ids=range(5),
)
def test_a_division_that_is_not_counted_does_not_rule_a_run_out(check, name, text, key):
    found = check(name, text, "--gpu 2xA4000 --format json").json
    assert (found["verdict"], found["failed_allocation"], found["fixes"]) == ("tight", None, [])
    assert check(name, text, "--gpu 2xA4000").prose.startswith("Not certain. Undivided, it peaks at")
    assert check(name, text, f"--gpu 2xA4000 --harmless {key}").prose.startswith("Does not fit.")


def test_an_even_split_is_the_fix_for_a_card_that_was_filled_first(check):
    fixes = check("a.py", SCRIPT.format("'sequential'"), "--gpu kaggle --format json").json["fixes"]
    assert {"device_map": "auto"} in [each["options"] for each in fixes]
    assert check("a.py", SCRIPT.format("'auto'"), "--gpu kaggle").code == 0


@pytest.mark.parametrize("name", ["LLM-Research/Meta-Llama-3.1-8B-Instruct", "AI-ModelScope/gemma-2-2b"])
def test_modelscopes_copy_is_the_model_of_that_name(check, name):
    copy, own = (
        check("a.sh", f"{SWIFT} {each} --max_length 512", "--gpu H100 --format json").json
        for each in (name, name.partition("/")[2])
    )
    assert copy["peaks"] == own["peaks"]
    assert any("is taken to be ModelScope's copy" in each for each in copy["warnings"])


@pytest.mark.parametrize(
    ("gpu", "value", "is_refused"), [("MI300X", "true", True), ("MI300X", "auto", False), ("H100", "true", False)]
)
def test_axolotl_hands_tf32_to_transformers(check, gpu, value, is_refused):
    outcome = check("a.yml", f"{AXOLOTL}sequence_len: 512\ntf32: {value}", f"--gpu {gpu}")
    assert ("refuses tf32" in " ".join((outcome.out + outcome.err).split())) == is_refused


@pytest.mark.parametrize(
    ("variables", "gpus", "strategy"),
    [
        ("CUDA_VISIBLE_DEVICES=0", 1, "single"),
        ("CUDA_VISIBLE_DEVICES=0,1", 2, "split"),
        ("NPROC_PER_NODE=2 CUDA_VISIBLE_DEVICES=0,1", 4, "ddp"),
    ],
)
def test_swift_in_one_process_has_only_the_cards_that_it_sees(check, variables, gpus, strategy):
    run = check("a.sh", f"{variables} {SWIFT} Qwen/Qwen3-0.6B --max_length 512", "--gpu 4xL4 --format json").json["run"]
    assert (run["gpus"], run["strategy"]) == (gpus, strategy)
