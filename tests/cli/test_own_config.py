"""What `check` says of a script that reads a config file of its own."""

import sys
from pathlib import Path

import pytest

SCRIPT = """import json, tomllib, yaml
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
config = {load}(open("{name}").read())
arguments = SFTConfig(model_init_kwargs={{"dtype": "bfloat16"}}, **config["train"])
SFTTrainer(config["model"], args=arguments, peft_config=LoraConfig()).train()
"""
LOADERS = {".yaml": "yaml.safe_load", ".json": "json.loads", ".toml": "tomllib.loads"}
NEEDS_TOMLLIB = pytest.mark.skipif(sys.version_info < (3, 11), reason="tomllib is new in Python 3.11")


def write(name, text):
    Path("train.py").write_text(SCRIPT.format(load=LOADERS[Path(name).suffix], name=name))
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("run.yaml", "", "run.yaml is empty"),
        ("run.yaml", "# model: a\n", "run.yaml is empty"),
        ("run.yaml", "model: a\ntrain: b: c\n", "run.yaml, line 2"),
        ("run.yaml", "model=a\n", "run.yaml holds no settings"),
        ("run.json", "\n", "run.json is empty"),
        ("run.json", '{"model": "a",}', "run.json is not valid JSON"),
        pytest.param("run.toml", "model = a\n", "run.toml is not valid TOML", marks=NEEDS_TOMLLIB),
    ],
)
def test_the_error_names_the_file_and_its_fault(vramfit, name, text, said):
    write(name, text)
    outcome = vramfit("check train.py --gpu T4")
    assert outcome.code == 2 and said in outcome.err


def test_a_fix_in_two_files_names_both(vramfit):
    write("run.yaml", "model: Qwen/Qwen2.5-7B-Instruct\ntrain:\n  per_device_train_batch_size: 8\n  max_length: 4096\n")
    fix = "run.yaml, line 3: per_device_train_batch_size: 2; train.py, line 5: add gradient_accumulation_steps=4"
    assert fix in vramfit("check train.py --gpu 4090").prose


def test_the_config_alone_points_to_its_script(vramfit):
    write("run.yaml", "network: {name: Qwen/Qwen3-8B}\n")
    assert "check the script that reads this file" in vramfit("check run.yaml --gpu T4").err
