"""What a person sees first, and the files that a plan writes."""

import json
import re
from pathlib import Path

import pytest
import yaml

EIGHT_B, SEVENTY_B = "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B"
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
FAILURE = (
    "CUDA out of memory. Tried to allocate 3.91 GiB. "
    "GPU 0 has a total capacity of 14.56 GiB of which 1.20 GiB is free. "
    "Of the allocated memory 13.00 GiB is allocated by PyTorch, and 200.00 MiB is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("line", "opening"),
    [
        (f"explain {EIGHT_B} --gpu 4090", "Fits."),
        (f"explain {EIGHT_B} --gpu T4 -s 2k --full-rows", "Too tight."),
        (f"explain {EIGHT_B} --gpu T4 -s 2k", "Fits only if no sample is over 1,"),
        (f"explain {SEVENTY_B} --gpu H100 --method full", "Does not fit."),
        (f"check {EXAMPLES / 'axolotl.yaml'} --gpu 4080", "Does not fit."),
        (f"check {EXAMPLES / 'trl.yaml'} --oom -", "The pasted error"),
        (f"explain {EIGHT_B} --oom -", "The pasted error"),
    ],
)
def test_the_answer_comes_first_on_one_screen(vramfit, line, opening):
    out = vramfit(line, stdin=FAILURE.encode()).out
    assert out.startswith(opening) and len(out.splitlines()) <= 24 and "transformers=" in out


def test_too_tight_shows_the_cache(vramfit):
    assert "of allocator cache, in 14.4 GiB" in vramfit(f"explain {EIGHT_B} --gpu T4 -s 2k --full-rows").prose


@pytest.mark.parametrize(
    ("line", "change"),
    [
        (f"{EIGHT_B} --gpu T4 -s 2k", {"kbit_prep": "none"}),
        (f"{EIGHT_B} --gpu T4 -s 2k", {"trainer": "trl"}),
        (f"{SEVENTY_B} --gpu 4090 --gpus 2", {"cpu_offload": "all", "strategy": "fsdp2"}),
        (f"{SEVENTY_B} --gpu 4090 --gpus 2 --versions transformers=4.57", {"cpu_offload": "all", "strategy": "fsdp"}),
        (f"{SEVENTY_B} --gpu H100 --method full", {"gpus": 32}),
    ],
)
def test_an_experts_fix_is_offered(vramfit, line, change):
    assert any(
        change.items() <= fix["options"].items() for fix in vramfit(f"explain {line} --format json").json["fixes"]
    )


def test_when_nothing_fits_the_plan_says_what_would(vramfit):
    outcome = vramfit("Qwen/Qwen3-32B --gpu 4090")
    assert outcome.code == 1 and "Nothing fits. With --trainer trl, up to" in outcome.prose


@pytest.mark.parametrize("trainer", ["trl", "axolotl", "llamafactory"])
def test_an_emitted_file_trains_on_the_data_and_check_finds_it_again(vramfit, trainer):
    Path("rows.jsonl").write_text(f"{json.dumps({'input_ids': [1] * 700})}\n" * 1600)
    line = f"{EIGHT_B}-Instruct --gpu 4090 --dataset rows.jsonl --epochs 2 --emit {trainer}"
    Path("train.yaml").write_text(vramfit(line).out)
    keys = yaml.safe_load(Path("train.yaml").read_text())
    assert (keys["learning_rate"], keys["lora_alpha"], keys["warmup_steps"]) == (2e-4, 32, 6)
    assert keys.get("template", "llama3") == "llama3"
    checked = vramfit("check train.yaml --gpu 4090 --format json").json
    assert checked["verdict"] == "fits" and checked["run"]["batch_size"] * checked["run"]["grad_accum"] == 16
    assert trainer == "llamafactory" or (checked["dataset"]["samples"], checked["run"]["epochs"]) == (1600, 2)


def test_data_that_cannot_be_measured_leaves_a_file_its_worst_case(vramfit):
    Path("rows.jsonl").write_text('{"question": "a"}\n')
    Path("train.yaml").write_text(f"model_name_or_path: {EIGHT_B}\ndatasets: [{{path: json, data_files: rows.jsonl}}]")
    found = vramfit("check train.yaml --gpu B300 --format json").json
    assert found["dataset"] is None and any("line 1: its keys are" in each for each in found["warnings"])


def test_an_answer_with_data_reads_back_as_a_batch_row(vramfit):
    Path("rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    line = f"explain {EIGHT_B} --gpu L4 --dataset rows.jsonl --price 2 --format"
    for output in ("csv", "json"):
        again = vramfit("batch - --format json", stdin=vramfit(line, output).out.encode()).json
        assert (again["dataset"]["tokens"], again["cost"]) == (3, vramfit(line, "json").json["cost"])


@pytest.mark.parametrize(("length", "said"), [(32, ["50.0% cut off"]), (64, []), (128, ["0% cut off"])])
def test_rows_that_end_at_the_limit_are_not_called_uncut(vramfit, length, said):
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": [1] * each}) + "\n" for each in (8, 64)))
    shown = vramfit(f"explain Qwen/Qwen3-0.6B --gpu T4 --dataset rows.jsonl -s {length}").prose
    assert re.findall(r"\S+ cut off", shown) == said
