"""What the planner chooses where the user left it open, and what it says of a card alone."""

import json
import random
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from vramfit.estimator import prepare, worst_trial
from vramfit.models.catalog import bundled_model
from vramfit.models.lookup import load_model
from vramfit.models.weights.modules import count_parameters
from vramfit.search.overview import FAMILIES
from vramfit.search.planner import Planner
from vramfit.search.strategies import STRATEGIES, weights_could_fit

slow = pytest.mark.slow
FULL = "Qwen/Qwen3-8B --method full --trainer trl"


def recommended(model="Qwen/Qwen3-8B", **options):
    row = Planner(load_model(model), options).recommended()
    return row and row.estimate(verdict_only=True)


@pytest.fixture
def rows():
    chance = random.Random(0)
    lengths = (min(4000, int(chance.lognormvariate(6.2, 0.7))) for _ in range(400))
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": [1] * each}) + "\n" for each in lengths))
    return "rows.jsonl"


@slow
def test_each_model_of_a_card_fits_and_the_next_larger_does_not(vramfit):
    found = vramfit("--gpu 3090 --format json").json
    assert {each["run"]["method"] for each in found["models"]} == {"qlora", "lora", "full"}
    assert set(found["families"]) == set(FAMILIES)
    for each, family, command in zip(found["models"], found["families"], found["commands"], strict=True):
        _, model, *flags = shlex.split(command)
        explained = vramfit(f"explain {model} -s 2048 --effective-batch 16 --format csv", *flags)
        assert (each["verdict"], explained.code) == ("fits", 0) and f",{each['peak_bytes']}," in explained.out
        for larger in FAMILIES[family][: FAMILIES[family].index(model)][-1:]:
            options = {"gpu": "3090", "method": each["run"]["method"], "sequence_len": 2048, "effective_batch": 16}
            job = prepare(load_model(larger), options | {"trainer": "trl"})
            assert not worst_trial(job).holds(int(0.95 * each["capacity_bytes"]), True)


def test_a_12_gb_card_is_not_left_with_the_1b_gemma(vramfit):
    assert "gemma-3-4b-it" in vramfit("--gpu 3060 --method lora").out


def test_a_card_is_answered_on_one_screen_with_names_that_resolve(vramfit):
    shown = vramfit("--gpu colab --method lora")
    lines = shown.out.splitlines()
    assert shown.code == 0 and "on T4" in lines[0] and "vramfit MODEL --gpu colab --method METHOD" in shown.out
    names = [line.split()[0] for line in lines if " lora " in line and line.startswith("  ")]
    assert len(names) >= 3 and all(load_model(name).name.endswith(name) for name in names)
    assert vramfit("--vram 100MiB").code == 1


def test_each_family_is_listed_from_its_largest_model_down():
    for names in FAMILIES.values():
        assert all(a > b for a, b in pairwise(count_parameters(bundled_model(name).spec) for name in names))


@pytest.mark.parametrize("seed", range(12))
def test_what_the_weights_rule_out_does_not_fit(seed):
    """The card is just large enough for the run's peak."""
    chance = random.Random(seed)
    options = {
        "method": chance.choice(["qlora", "lora", "full"]),
        "trainer": chance.choice(["transformers", "trl", "axolotl"]),
        "optimizer": chance.choice(["adamw_torch", "adamw_torch_fused", "adamw_8bit"]),
        "gpu": chance.choice(["T4", "H100"]),
        **{"gpus": 4, "sequence_len": 16, "headroom": 0, **chance.choice(STRATEGIES)},
    }
    if options["strategy"] == "split" and options["trainer"] == "axolotl":  # it starts a process on each card
        options["trainer"] = "trl"
    model = load_model(chance.choice(["Qwen/Qwen3-1.7B", "google/gemma-3-4b-it"]))
    peak = worst_trial(prepare(model, options)).peak_bytes
    assert weights_could_fit(prepare(model, options | {"test_set_gpu_mem_capacity": peak}))


def test_the_strategy_is_the_fastest_that_fits():
    options = {"gpu": "H100", "gpus": 8, "method": "full", "trainer": "trl"}
    chosen = recommended(**options)
    others = [recommended(**options, **each) for each in STRATEGIES[:5]]
    assert others[0] is None and chosen.verdict == "fits"
    assert chosen.step_seconds == min(each.step_seconds for each in others if each)


@pytest.mark.parametrize(
    ("options", "strategy", "offloads"),
    [
        ({"gpu": "T4", "trainer": "trl"}, "ddp", False),
        # At batch 1, gathering every weight over PCIe takes longer than the second card saves.
        ({"gpu": "T4", "trainer": "trl", "method": "lora"}, "split", False),
        ({"gpu": "H100", "trainer": "trl", "method": "full"}, ("fsdp2", "zero"), False),
        ({"gpu": "4090", "method": "full"}, "zero3", True),
        ({"gpu": "H100", "method": "full", "cpu_offload": "optimizer"}, "zero", True),
        ({"gpu": "H200", "method": "full", "strategy": "fsdp"}, "fsdp", False),
    ],
)
def test_offloading_is_the_last_resort_and_what_is_given_is_kept(options, strategy, offloads):
    run = recommended(gpus=2, **options).run
    assert run.strategy.startswith(strategy) and (run.cpu_offload != "none") == offloads


@pytest.mark.parametrize("cards", ["8xH100", "4xL40S", "2x4090"])
def test_an_emitted_script_is_launched_by_its_own_first_lines(vramfit, cards):
    emitted = vramfit(f"{FULL} --gpu {cards} -s 2048 --emit python")
    Path("train.py").write_text(emitted.out)
    words = shlex.split(emitted.out.splitlines()[1].removeprefix("# Run it: ").replace("FILE", "train.py"))
    checked = vramfit(f"check --gpu {cards.split('x')[1]} --format csv --", *words)
    planned = recommended(gpu=cards.split("x")[1], gpus=int(cards[0]), method="full", trainer="trl")
    assert checked.code == 0 and f",{planned.peak_bytes}," in checked.out


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2 --cpu-offload all", "zero1", "zero3 --cpu-offload all"])
def test_accelerate_takes_that_command_as_it_takes_the_file(vramfit, strategy):
    launch = pytest.importorskip("accelerate.commands.launch")
    line = f"explain {FULL} --gpu 4xH200 --strategy {strategy} --emit"
    Path("out.yaml").write_text(vramfit(f"{line} accelerate").out)
    words = shlex.split(vramfit(f"{line} python").out.splitlines()[1])[5:]
    by_flags, by_file = (
        vars(launch._validate_launch_command(launch.launch_command_parser().parse_args(each))[0])
        for each in (words, ["--config_file", "out.yaml", "FILE"])
    )
    named = [word[2:] for word in words if word.startswith("--")]
    assert {name: str(by_flags[name]).lower() for name in named} == {name: str(by_file[name]).lower() for name in named}


def test_deepspeeds_file_is_that_of_the_plans_stage(vramfit):
    stage = json.loads(vramfit(f"{FULL} --gpu 8xH100 -s 2048 --emit deepspeed").out)["zero_optimization"]["stage"]
    assert f"zero{stage}" == recommended(gpu="H100", gpus=8, method="full", trainer="trl").run.strategy


def test_a_grpo_file_has_a_share_and_a_context_that_start_vllm(vramfit):
    emitted = vramfit("Qwen/Qwen3-8B --gpu L40S --method lora --task grpo --generation vllm -s 1536 --emit trl")
    Path("train.yaml").write_text(emitted.out)
    run = vramfit("check train.yaml --gpu L40S --prompt-len 512 --format json").json
    assert (emitted.code, run["verdict"]) == (0, "fits")
    assert run["run"]["vllm_share"] >= 0.4 and run["run"]["vllm_max_model_length"] == 1536


def test_with_data_the_batch_is_the_cheapest_and_padding_has_remedies(vramfit, rows):
    line = f"Qwen/Qwen3-32B --gpu H100 --trainer trl --dataset {rows} --price 2.5 -s 4k"
    shown = vramfit(f"{line} --emit trl")
    options = {"gpu": "H100", "trainer": "trl", "dataset": (rows,), "price": 2.5, "sequence_len": 4096}
    costs = {batch: recommended("Qwen/Qwen3-32B", batch_size=batch, **options).cost for batch in (1, 2, 4)}
    assert f"batch {min(costs, key=costs.get)} × 4,096" in shown.err and costs[4] > 1.2 * min(costs.values())


@slow
def test_the_plan_shows_the_cost_and_offers_what_saves_padding(vramfit, rows):
    shown = vramfit(f"Qwen/Qwen3-8B --gpu H100 --trainer trl --dataset {rows} --price 2.5").prose
    assert all(words in shown for words in ("Cost", "--packing", "group_by_length"))


def test_compare_names_what_saves_gpus_and_marks_the_cheapest(vramfit):
    line = "compare meta-llama/Llama-3.1-70B --gpu L40S,H100 --price L40S=0.5,H100=2.5"
    shown = vramfit(line).prose
    assert "→ L40S 1 single" in shown and "Needs L40S: TRL" in shown and "Cheapest 1 × L40S" in shown


@slow
def test_compare_keeps_what_was_given(vramfit):
    line = (
        "compare meta-llama/Llama-3.1-70B --gpu L40S,2xH100 --trainer transformers --loss full --gpus 2 --format json"
    )
    runs = [each["run"] for each in vramfit(line).json["cards"]]
    assert {(run["trainer"], run["loss"]) for run in runs} == {("transformers", "full")} and runs[1]["gpus"] == 2


@slow
def test_a_plan_takes_the_savings_that_hold_the_data_as_compare_does(vramfit, rows):
    line = f"meta-llama/Llama-3.1-70B --gpu 1xL40S --trainer trl --dataset {rows}"
    planned, compared = (vramfit(f"{command} {line} --format json").json for command in ("plan", "compare"))
    first = planned["configs"][0]
    assert "activations in host RAM" in planned["changes"] and planned["changes"] == compared["changes"][0]
    assert first["peak_bytes"] == compared["cards"][0]["peak_bytes"] and first["run"]["sequence_len"] > 2000
    Path("train.yaml").write_text(vramfit(f"{line} --emit trl").out)
    assert vramfit("check train.yaml --gpu L40S").code == 0
    kept = vramfit(f"{line} --activation-offload false --format json").json
    assert not any(each["run"]["activation_offload"] for each in kept["configs"])


def test_a_plan_that_holds_the_data_changes_nothing(vramfit, rows):
    assert "Needs" not in vramfit(f"Qwen/Qwen3-1.7B --gpu L40S --trainer trl --dataset {rows}").prose


@slow
def test_70b_on_two_3090s_is_split_and_the_launch_hint_works(vramfit):
    line = "meta-llama/Llama-3.1-70B --gpu 2x3090 --trainer trl"
    shown = vramfit(line)
    assert shown.code == 0 and "split on 2 GPUs" in shown.prose and "Needs expandable segments" in shown.prose
    assert "* offloads to host RAM" in shown.prose  # Axolotl's FSDP
    emitted = vramfit(f"{line} {shown.out.rpartition('Launch it: add ')[2].partition(' >')[0]}")
    Path("train.py").write_text(emitted.out)
    assert emitted.code == 0 and vramfit("check train.py --gpu 2x3090").code == 0


def test_a_trainers_file_shards_where_the_plan_would_split(vramfit):
    words = "Qwen/Qwen3-8B --method lora --gpu kaggle --trainer trl"
    assert vramfit(f"{words} --format json").json["configs"][0]["run"]["strategy"] == "split"
    outcome = vramfit(f"{words} --emit trl")
    assert outcome.code == 0 and "fsdp" in outcome.out
