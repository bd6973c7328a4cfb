"""`plan`, `compare` and `explain` give the same figures for the same run, over seeded jobs."""

import json
import random

import pytest

import vramfit

MODELS = ("Qwen/Qwen3-0.6B", "meta-llama/Llama-3.2-1B", "HuggingFaceTB/SmolLM2-1.7B", "meta-llama/Llama-3.2-3B")
FIGURES = ("verdict", "peak_bytes", "peaks", "step_seconds", "tokens_per_second", "run_seconds", "cost", "dataset")


def job_of(chance, folder):
    options = {
        "method": chance.choice(["qlora", "lora", "full", "full"]),
        "trainer": chance.choice([None, None, "trl", "axolotl"]),
        "task": chance.choice(["sft", "sft", "sft", "dpo", "grpo"]),
        "effective_batch": chance.choice([None, 8, 32]),
        "price": chance.choice([None, 1.5]),
    }
    if options["task"] == "grpo":
        options |= {"generation": "vllm", "trainer": "trl"}
    elif options["task"] == "sft" and chance.random() < 0.6:
        middle, path = chance.uniform(4, 7), folder / "rows.jsonl"
        lengths = (1 + min(9000, int(chance.lognormvariate(middle, 0.7))) for _ in range(150))
        path.write_text("".join(json.dumps({"input_ids": [1] * each}) + "\n" for each in lengths))
        options |= {"dataset": str(path), "packing": chance.random() < 0.2 or None}
    elif chance.random() < 0.5:
        options["sequence_len"] = chance.choice([700, 4096, 8192])
    return {name: value for name, value in options.items() if value is not None}


def figures(estimate):
    return {name: getattr(estimate, name) for name in FIGURES} | {"run": estimate.run}


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, *range(2, 11)))])
def test_the_three_commands_agree(seed, tmp_path):
    chance = random.Random(seed)
    model, options = chance.choice(MODELS), job_of(chance, tmp_path)
    card = chance.choice(["T4", "L4", "RTX 3060 12GB", "2xL4", "4xRTX 4090"])
    comparison = vramfit.compare(model, gpu=card, **options)
    (compared,), (chosen,) = comparison.cards, comparison.chosen
    options["gpu"] = compared.run.gpu
    assert figures(vramfit.estimate(model, **options, **chosen)) == figures(compared)
    if compared.verdict != "fits":
        return

    # The plan is told only what it does not choose by itself.
    planned = ("batch_size", "sequence_len", "prompt_len", "strategy", "cpu_offload", "sync_each_batch", "vllm_share")
    options |= {name: value for name, value in chosen.items() if name not in planned}
    plan = vramfit.plan(model, **options)
    assert figures(plan.configs[0]) == figures(compared)
    assert figures(vramfit.estimate(model, **options | dict(plan.chosen))) == figures(compared)
    for row in plan.configs[1:]:
        own = {name: getattr(row.run, name) for name in ("batch_size", "sequence_len", "vllm_share")}
        assert figures(vramfit.estimate(model, **options | dict(plan.chosen) | own)) == figures(row)
