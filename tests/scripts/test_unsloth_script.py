"""The keywords of an Unsloth script, against its recorded signatures and what its source does with them."""

import json

import pytest

from benchmarks.trainer_environment import load_results
from vramfit.releases.behaviours import VERIFIED_THROUGH
from vramfit.trainers.python.keywords import LOADER, LORA, PYTHON
from vramfit.trainers.python.signatures import signature
from vramfit.trainers.unsloth.keywords import KEYWORDS

RECORDED = load_results("unsloth_signatures")
SMALL = "unsloth/Llama-3.2-1B-Instruct"


def script(model=SMALL, loader="", adapters="", arguments="", trainer="", task="SFT"):
    return f"""\
from unsloth import FastLanguageModel
from trl import {task}Config, {task}Trainer
model, tokenizer = FastLanguageModel.from_pretrained("{model}", max_seq_length=4096, {loader})
model = FastLanguageModel.get_peft_model(model, r=16, {adapters})
{task}Trainer(model=model, processing_class=tokenizer, args={task}Config({arguments}), {trainer}).train()
"""


@pytest.mark.parametrize(("call", "function"), [(LOADER, "from_pretrained"), (LORA, "get_peft_model")])
def test_every_keyword_is_sorted_and_none_is_invented(call, function):
    assert RECORDED["releases"]["unsloth"] == VERIFIED_THROUGH["unsloth"]
    real, known = set().union(*RECORDED[function].values()), signature(call, KEYWORDS).known
    assert real - known == set()
    # Its helpers take these out of **kwargs.
    assert known - signature(call, PYTHON).known - real <= {
        *("offload_layers", "prefetch_depth", "tokenizer_name", "tokenizer_revision")
    }
    for names in RECORDED[function].values():
        assert tuple(names[: len(KEYWORDS.positional[call])]) == KEYWORDS.positional[call]


@pytest.mark.parametrize(
    ("parts", "release", "expected"),
    [
        ({"arguments": "max_length=1024"}, "2026.10", {"sequence_len": 4096}),
        ({"arguments": "max_length=1000"}, "2026.10", {"sequence_len": 1000}),
        ({"arguments": "max_length=1000"}, "2026.8", {"sequence_len": 4096}),
        ({"arguments": "max_length=1024", "task": "DPO"}, "2026.10", {"sequence_len": 1024}),
        ({"model": f"{SMALL}-BF16"}, "2026.10", {"method": "lora"}),
        ({"model": f"{SMALL}-bf16", "loader": "load_in_8bit=True"}, "2026.10", {"method": "lora"}),
        ({"model": f"{SMALL}-bf16", "loader": "load_in_fp8=True"}, "2026.10", {"method": "lora"}),
        ({"loader": "load_in_4bit=False, load_in_fp8=True"}, "2026.10", {"quant": "fp8"}),
        ({"loader": "full_finetuning=True"}, "2026.10", {"dtype": "bf16"}),
        ({"loader": "full_finetuning=True, float32_mixed_precision=True"}, "2026.10", {"dtype": "fp32"}),
        ({"adapters": "checkpoint_skip_layers=5"}, "2026.10", {"checkpoint_skip_layers": 5}),
        ({"adapters": "checkpoint_skip_layers='max'"}, "2026.10", {"checkpoint_skip_layers": 16}),
        ({"trainer": "compute_metrics=lambda each: {}"}, "2026.9", {"loss": "full"}),
        ({"trainer": "preprocess_logits_for_metrics=lambda a, b: a"}, "2026.9", {"loss": "full"}),
        ({"trainer": "compute_metrics=lambda each: {}"}, "2026.10", {"loss": "unsloth"}),
        ({"task": "GRPO"}, "2026.10", {"kl": False}),
        ({"task": "GRPO", "arguments": "loss_type='bnpo'"}, "2026.10", {"kl": True}),
        ({"task": "GRPO", "loader": "fast_inference=True"}, "2026.10", {"vllm_lora_rank": 64}),
        ({"task": "GRPO", "loader": "fast_inference=True, max_lora_rank=256"}, "2026.10", {"vllm_lora_rank": 256}),
    ],
)
def test_a_keyword_does_what_the_source_says(check, parts, release, expected):
    run = check(script(**parts), f"--versions unsloth={release}").json["run"]
    assert {name: run[name] for name in expected} == expected


def test_offloaded_layers_are_counted_on_the_card_and_said_to_be(check):
    answer = check(script(adapters="offload_layers=8")).json
    assert answer["verdict"] == "fits" and any("offload_layers" in each for each in answer["warnings"])


@pytest.mark.parametrize("keyword", ["resize_model_vocab", "float8_training", "next_years_keyword"])
def test_a_keyword_that_could_add_memory_is_not_passed_over(check, keyword):
    answer = check(script(loader=f"{keyword}=200_000")).json
    assert keyword in str([answer["uncertain"], answer.get("assumed_worst")])


@pytest.mark.parametrize(("pin", "release"), [("unsloth", "2026.10.9"), ("unsloth==2025.11.6", "2025.11.6")])
def test_an_unpinned_unsloth_is_the_newest_that_takes_the_pinned_libraries(check, pin, release):
    cells = [{"cell_type": "code", "source": each} for each in (f"!pip install {pin} transformers==4.56.2", script())]
    versions = check(json.dumps({"cells": cells}), name="train.ipynb").json["run"]["versions"]
    assert (versions["unsloth"], versions["transformers"]) == (release, "4.56.2")
