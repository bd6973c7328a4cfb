"""Unsloth notebooks that quantize while they train, and that stream, convert or serve the model afterwards."""

import json

import pytest

TRAINING = """\
from unsloth import FastLanguageModel
from trl import SFTConfig, SFTTrainer
model, tokenizer = FastLanguageModel.from_pretrained("unsloth/Qwen3-0.6B", max_seq_length=256, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=16, %s)
%s
trainer = SFTTrainer(model, args=SFTConfig(per_device_train_batch_size=1))
trainer.train()
"""
PLAIN = TRAINING % ("", "")
QUANTIZE = "from torchao.quantization import quantize_, Int4WeightOnlyConfig\nquantize_(model, Int4WeightOnlyConfig())"
STREAM = """\
from threading import Thread
inputs = tokenizer(%s, return_tensors="pt").to("cuda")
thread = Thread(target=model.generate, kwargs=dict(inputs, max_new_tokens=256))
thread.start()
"""
EXPORTS = [
    "!curl -fsSL https://ollama.com/install.sh | sh",
    "import subprocess\nsubprocess.Popen(['ollama', 'serve'])",
    "!ollama create mine -f Modelfile",
    "!python llama.cpp/convert_hf_to_gguf.py finetuned",
    "!python -m executorch.examples.models.llama.export_llama \\\n  --model qwen3",
]


@pytest.fixture
def answer(check):
    def call(*cells):
        book = {"nbformat": 4, "cells": [{"cell_type": "code", "source": each} for each in cells]}
        return check(json.dumps(book), name="train.ipynb").json

    return call


@pytest.mark.parametrize("command", EXPORTS)
def test_an_export_is_a_doubt_only_if_training_follows(answer, command):
    after = answer(PLAIN, command)
    assert after["verdict"] == "fits" and any("after training" in each for each in after["warnings"])
    assert answer(command, PLAIN)["uncertain"]
    assert answer(PLAIN, command, "trainer.train()")["uncertain"]


@pytest.mark.parametrize(
    "command",
    ["!python second_stage.py", "!python train.py --save gguf", f"{EXPORTS[1]}\nsubprocess.Popen(['./stage2'])"],
)
def test_a_later_command_that_could_train_stays_a_doubt(answer, command):
    assert answer(PLAIN, command)["uncertain"]


def test_a_thread_that_streams_is_a_call_of_generate(answer):
    one, many = STREAM % "['Hello']", STREAM % "['Hello'] * 64"
    assert answer(PLAIN, one)["verdict"] == "fits"
    assert "generate" in answer(PLAIN, many)["assumed_worst"][0]
    assert answer(TRAINING % ("", one))["uncertain"]


def test_each_scheme_of_quantization_aware_training_has_a_worst_case(answer):
    weights, tables = (answer(TRAINING % (f"qat_scheme='{each}'", "")) for each in ("int4", "phone-deployment"))
    assert (weights["verdict"], tables["verdict"]) == ("fits", "fits")
    assert answer(PLAIN)["peak_bytes"] < weights["worst_case_bytes"] < tables["worst_case_bytes"]


def test_quantizing_costs_more_before_training_than_after(answer):
    before, after, both = (
        answer(TRAINING % ("", first), last) for first, last in ((QUANTIZE, ""), ("", QUANTIZE), (QUANTIZE, QUANTIZE))
    )
    assert {before["verdict"], after["verdict"], both["verdict"]} == {"fits"}
    assert both["worst_case_bytes"] == before["worst_case_bytes"] > after["worst_case_bytes"]


@pytest.mark.parametrize(
    ("ending", "fits"), [("generator.cleanup()", True), ("", False), ("if input(): generator.cleanup()", False)]
)
def test_the_server_that_writes_synthetic_data_holds_the_card_until_it_is_stopped(answer, ending, fits):
    start = (
        "from unsloth.dataprep import SyntheticDataKit\n"
        "generator = SyntheticDataKit.from_pretrained('unsloth/Qwen3-0.6B')\ngenerator.prepare_qa_generation()"
    )
    assert (answer(start, "!synthetic-data-kit create paper.txt", ending, PLAIN)["verdict"] == "fits") == fits
