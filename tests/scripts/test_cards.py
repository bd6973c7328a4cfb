"""Scripts, notebooks and fixes that use several cards in one process."""

import json
from pathlib import Path

import pytest

SCRIPT = """\
import os, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
{before}
model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-14B", dtype=torch.bfloat16{loading})
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
arguments = TrainingArguments("out", per_device_train_batch_size=1, bf16=True, gradient_checkpointing=True)
Trainer(model=model, args=arguments).train()
"""
BY_NAME = "from trl import SFTConfig, SFTTrainer\nSFTTrainer('Qwen/Qwen3-0.6B', SFTConfig(max_length=512)).train()\n"
UNSLOTH = """\
from unsloth import FastLanguageModel
from trl import SFTConfig, SFTTrainer
model, tokenizer = FastLanguageModel.from_pretrained("unsloth/Qwen3-8B-unsloth-bnb-4bit", max_seq_length=1024{})
model = FastLanguageModel.get_peft_model(model, r=16)
SFTTrainer(model=model, args=SFTConfig(per_device_train_batch_size=1)).train()
"""
AUTO, TWO = ", device_map='auto'", "--gpus 2 -s 512"


def script(loading="", before=""):
    return SCRIPT.format(loading=loading, before=before)


def notebook(text):
    return json.dumps({"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code", "source": text}]})


@pytest.mark.parametrize(
    ("text", "name", "strategy", "device_map"),
    [
        (script(AUTO), "train.py", "split", "auto"),
        (script(", device_map='balanced'"), "train.py", "split", "auto"),
        (script(), "train.py", "ddp", None),  # nothing says how it is started
        (notebook(script()), "train.ipynb", "dp", None),
        (notebook(script(", device_map={'': 0}")), "train.ipynb", "dp", None),
        (notebook(BY_NAME), "train.ipynb", "split", "auto"),
        (notebook(UNSLOTH.format("")), "train.ipynb", "split", "sequential"),
        (notebook(UNSLOTH.format(", device_map='balanced'")), "train.ipynb", "split", "auto"),
    ],
    ids=range(8),
)
def test_the_loader_and_the_launch_decide_the_strategy(check, text, name, strategy, device_map):
    found = check(text, TWO, name).json
    assert (found["run"]["strategy"], found["run"]["device_map"], found["verdict"]) == (strategy, device_map, "fits")


@pytest.mark.parametrize(
    ("command", "loading", "strategy", "is_certain"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 python", "", "dp", True),
        ("CUDA_VISIBLE_DEVICES=0,1 python", AUTO, "split", True),
        ("CUDA_VISIBLE_DEVICES=1 python", AUTO, "single", True),
        ("torchrun --nproc_per_node 2", "", "ddp", True),
        ("torchrun --nproc_per_node 2", AUTO, "ddp", False),
    ],
)
def test_a_command_says_how_many_processes_share_the_cards(check, command, loading, strategy, is_certain):
    Path("train.py").write_text(script(loading))
    found = check(f"{command} train.py", "-s 512", "run.sh").json
    assert (found["run"]["strategy"], not found["uncertain"]) == (strategy, is_certain)


@pytest.mark.parametrize(
    ("loading", "size", "verdict"), [(AUTO, "20GiB", "oom"), (AUTO, "40GiB", "fits"), ("", "20GiB", "fits")]
)
def test_max_memory_can_spill_a_model_from_a_lone_card(check, loading, size, verdict):
    found = check(script(f"{loading}, max_memory={{0: '{size}', 'cpu': '60GiB'}}"), "-s 512").json
    assert (found["verdict"], any("would spill" in each for each in found["uncertain"])) == (verdict, verdict == "oom")


def test_max_memory_is_read_card_by_card(check):
    found = check(script(AUTO + ", max_memory={1: '40GB', 0: '5GiB', 'cpu': '9GiB'}"), TWO).json
    assert found["run"]["max_memory"] == ["5GiB", "40GB"]
    assert any("split 3 + 37" in each for each in found["warnings"])


@pytest.mark.parametrize(
    "loading",
    [
        ", device_map=unknown()",
        AUTO + ", max_memory=unknown()",
        AUTO + ", max_memory={0: unknown(), 1: '9GiB'}",
        ", device_map={'model': 0, 'lm_head': 1}",
    ],
)
def test_a_placement_that_is_not_followed_is_a_doubt_only_on_several_cards(check, loading):
    text = script(loading, "from elsewhere import unknown")
    assert check(text, TWO).json["verdict"] == "tight"
    assert check(text, "-s 512").json["verdict"] == "fits"


VARIABLES = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_script_that_hides_a_card_is_not_counted_on_both(check, variable):
    text = script(AUTO, f"os.environ['{variable}'] = '0'")
    found = check(text, TWO).json
    assert (found["run"]["gpus"], found["run"]["strategy"]) == (1, "single")
    assert f"{variable} lets the script see only 1 of the 2 cards." in found["warnings"]
    outcome = check(text, f"{TWO} --strategy split")
    assert outcome.code == 2 and "sees only 1 of the 2 cards" in outcome.out + outcome.err


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize(
    ("program", "flags"),
    [("python train.py", ""), ("python train.py", "--gpus 4"), ("swift sft --model Qwen/Qwen3-14B --dataset a/b", "")],
)
def test_a_command_is_split_over_the_cards_that_it_sees(check, variable, program, flags):
    Path("train.py").write_text(script(AUTO))
    run = check(f"{variable}=2,3 {program}", f"-s 512 {flags}", "run.sh").json["run"]
    assert (run["gpus"], run["strategy"]) == (2, "split")


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize(("second", "verdict"), [(0, "tight"), (1, "fits")])
def test_runs_side_by_side_are_in_doubt_only_on_the_same_card(check, variable, second, verdict):
    Path("train.py").write_text(script())
    text = f"{variable}=0 python train.py &\n{variable}={second} python train.py"
    assert check(text, "-s 512", "run.sh").json["verdict"] == verdict


def test_splitting_is_a_fix_that_fits_once_it_is_made(vramfit):
    Path("train.py").write_text(script())
    Path("run.sh").write_text("CUDA_VISIBLE_DEVICES=0,1 python train.py")
    (fix, *_) = vramfit("check run.sh --gpu 4090 -s 512 --format json").json["fixes"]
    assert fix["options"] == {"strategy": "split", "grad_accum": 2}
    assert 'add device_map="auto"' in " ".join(vramfit("check run.sh --gpu 4090 -s 512").out.split())
    Path("train.py").write_text(script(AUTO))
    assert vramfit("check run.sh --gpu 4090 -s 512 --grad-accum 2").code == 0


@pytest.mark.parametrize("target", ["python", "unsloth"])
def test_an_emitted_script_is_read_back_as_the_same_split(vramfit, target):
    run = "Qwen/Qwen3-8B --gpu kaggle --strategy split --max-memory 3GiB,12GiB -s 1024"
    Path("train.py").write_text(vramfit(f"explain {run} --emit {target}").out)
    trainer = "unsloth" if target == "unsloth" else "transformers"
    asked = vramfit(f"explain {run} --trainer {trainer} --format json").json
    read = vramfit("check train.py --gpu T4 -s 1024 --format json").json
    assert (read["run"]["strategy"], read["peaks"]) == ("split", asked["peaks"])


def test_a_trainers_file_cannot_be_emitted_for_it(vramfit):
    assert "Use --emit python" in vramfit("explain Qwen/Qwen3-8B --gpu kaggle --strategy split --emit trl").err


def test_no_fix_leaves_layers_spilled_from_a_lone_card(check):
    found = check(script(AUTO + ", max_memory={0: '20GiB', 'cpu': '60GiB'}"), "-s 512").json
    assert all(fix["verdict"] == "fits" for fix in found["fixes"])
