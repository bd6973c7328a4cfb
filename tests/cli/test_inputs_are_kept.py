"""No output option may name an input."""

import io
import json
import os
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from vramfit.cli.main import run

CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "vocab_size": 256, "max_position_embeddings": 64}
FILES = {
    "model/config.json": json.dumps(CONFIG),
    "oom.txt": "CUDA out of memory. Tried to allocate 3.91 GiB.",
    "train.yaml": "model_name_or_path: model\nmax_length: 64\noutput_dir: out\n",
    "launch.yaml": "distributed_type: MULTI_GPU\nnum_processes: 2\n",
    "model/tokenizer.json": Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).to_str(),
    "model/model.safetensors": "weights",
    "rows.jsonl": '{"text": "a"}\n',
    "zero.json": '{"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}}',
}


@pytest.fixture(autouse=True)
def inputs(plain_machine, vramfit):
    os.mkdir("model")
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("spec.json").write_text(vramfit("spec model").out)
    os.symlink("spec.json", "soft.html")
    os.link("spec.json", "hard.html")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "explain spec.json --html spec.json",
        "explain spec.json --html soft.html",
        "explain spec.json --html hard.html",
        "explain soft.html --html ./model/../spec.json",
        "explain spec.json --html absent/../spec.json",
        "explain model --html model/config.json",
        "explain model --oom oom.txt --html oom.txt",
        "explain model --dataset rows.jsonl --html model/tokenizer.json",
        "explain model --dataset rows.jsonl --html rows.jsonl",
        "explain model --html model/model.safetensors",
        "explain model --html soft.html",
        "check train.yaml --from trl --dataset rows.jsonl --write model/tokenizer.json",
        "check train.yaml --from trl --write new.yaml --html rows.jsonl",
        "plan spec.json -s 16 -b 1 -r 1 --html spec.json",
        "check train.yaml --from trl --write train.yaml",
        "check train.yaml --from trl --write new.yaml --html model/config.json",
        "check train.yaml --from trl --model spec.json --write hard.html",
        "check train.yaml --from trl --accelerate launch.yaml --html launch.yaml",
        "check train.yaml --from trl --deepspeed zero.json --write zero.json",
    ],
)
def test_an_input_is_refused_as_an_output(vramfit, line):
    before = contents()
    outcome = vramfit(f"{line} --gpu L4")
    assert (outcome.code, outcome.out) == (2, "") and "never overwrites" in outcome.err
    assert contents() == before


def test_a_file_on_stdin_is_an_input(monkeypatch):
    with open("oom.txt", "rb") as stream:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        assert run(["explain", "model", "--oom", "-", "--html", "oom.txt"]) == 2
    assert Path("oom.txt").read_text() == FILES["oom.txt"]


@pytest.mark.parametrize(("name", "before"), [("page.html", "any"), ("page", ""), ("page", "<!DOCTYPE html>")])
def test_a_page_replaces_a_page_or_an_empty_file(vramfit, name, before):
    Path(name).write_text(before)
    assert vramfit(f"explain model --gpu L4 --html {name}").code == 0
    assert 'content="vramfit"' in Path(name).read_text()
