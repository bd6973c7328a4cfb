"""The recommended plan and the comparison of cards. Every figure that they show is held to `estimate`."""

import json
from dataclasses import replace

import pytest

import vramfit
from vramfit import VramfitError
from vramfit.cli import main
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.search import recommend as recommending
from vramfit.search.recommend import recommend

SMALL = "meta-llama/Llama-3.2-3B"


@pytest.fixture(scope="module")
def plan():
    return vramfit.plan(SMALL, gpu="T4")


def fits(**options):
    return vramfit.estimate(SMALL, gpu="T4", effective_batch=16, **options).verdict == "fits"


def test_each_row_is_one_that_an_expert_would_launch(plan):
    runs = sorted((each.run for each in plan.configs), key=lambda run: run.sequence_len)
    assert [run.sequence_len for run in runs[:3]] == [512, 1024, 2048] and plan.configs[0].run.sequence_len == 2048
    for run in runs:
        assert (run.lora_r, run.lora_embed, run.lora_attn, run.lora_mlp) == (16, False, True, True)
        assert run.batch_size * run.grad_accum == 16
        assert fits(sequence_len=run.sequence_len, batch_size=run.batch_size)
        assert run.batch_size == 16 or not fits(sequence_len=run.sequence_len, batch_size=2 * run.batch_size)
    assert not fits(sequence_len=round(1.1 * runs[-1].sequence_len))


def test_the_highest_rank_fits(plan):
    for each, rank in zip(plan.configs, plan.highest_ranks, strict=True):
        size = {"sequence_len": each.run.sequence_len, "batch_size": each.run.batch_size}
        assert fits(lora_r=rank, **size) and (rank == 128 or not fits(lora_r=2 * rank, **size))


def test_each_cell_of_the_table_fits_and_is_nearly_the_longest(plan):
    assert {"transformers", "trl", "axolotl"} <= {each.trainer for each in plan.longest}
    for each in plan.longest:
        length, run = each.sequence_len, {"method": each.method, "trainer": each.trainer}
        if length is None:
            assert each.method == "full"
        else:
            assert fits(sequence_len=length, **run) and not fits(sequence_len=round(1.15 * length), **run)


def test_the_rows_are_printed_before_the_table_of_trainers_is_worked_out(capsys, monkeypatch):
    table_of, printed = recommending._table_of_trainers, []
    monkeypatch.setattr(
        recommending, "_table_of_trainers", lambda *given: printed.append(capsys.readouterr().out) or table_of(*given)
    )
    assert main.run([SMALL, "--gpu", "T4"]) == 0
    assert "Rank up to" in printed[0] and "2,048" in printed[0]
    assert capsys.readouterr().out.startswith("  Longest length")


def test_a_terminal_gets_the_same_plan_but_for_the_figures_of_the_cache(plan):
    shown = recommend(load_model(SMALL), {"gpu": "T4"}, print_rows=lambda rows: None)
    assert all(each.reserved_bytes >= each.peak_bytes for each in plan.configs)
    configs = tuple(replace(each, reserved_bytes=0, cache_bytes=None) for each in plan.configs)
    assert shown == replace(plan, configs=configs)


@pytest.mark.parametrize(
    ("options", "product"), [({"effective_batch": 24}, 24), ({"gpus": 4}, 4), ({"batch_size": 2}, 16)]
)
def test_the_effective_batch_is_over_all_gpus(options, product):
    for each in vramfit.plan("Qwen/Qwen3-0.6B", vram="8GiB", sequence_len=["1k", "2k"], **options).configs:
        assert each.run.batch_size * each.run.grad_accum == product and each.run.sequence_len in (1024, 2048)


def test_data_chooses_the_row_and_ends_the_table(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [1] * n}) + "\n" for n in [100] * 197 + [700, 700, 3000]))
    found = vramfit.plan("Qwen/Qwen3-0.6B", gpu="L4", dataset=str(path), price=1)
    assert [each.run.sequence_len for each in found.configs] == [1024, 512, 2048, 3000]
    assert [each.dataset.truncated_share for each in found.configs] == [0.005, 0.015, 0.005, 0]
    assert found.configs[0].cost == pytest.approx(found.configs[0].run_seconds / 3600)


def test_compare_finds_the_fewest_gpus():
    options = {"method": "full", "trainer": "trl"}
    found = vramfit.compare("Qwen/Qwen3-8B", gpu=["L4", "A100-80GB", "H200"], price={"H200": 3}, **options)
    assert [each.run.gpu for each in found.cards] == ["L4", "A100-80GB", "H200"]
    assert [each.run.price for each in found.cards] == [None, None, 3] and found.cards[2].run.strategy == "single"
    for each in found.cards:
        assert each.verdict == "fits"
        if each.run.gpus > 1:
            sharding = {"gpus": each.run.gpus // 2, "strategy": "fsdp2" if each.run.gpus > 2 else "single"}
            assert vramfit.estimate("Qwen/Qwen3-8B", gpu=each.run.gpu, **sharding, **options).verdict != "fits"


def test_compare_leaves_out_a_card_that_cannot_run_it():
    found = vramfit.compare("Qwen/Qwen3-0.6B", gpu="T4,RTX 4090", attention="fa2")
    assert [each.run.gpu for each in found.cards] == ["RTX 4090"] and "T4 is left out" in found.warnings[0]
    with pytest.raises(VramfitError, match="--price names 'H200'"):
        vramfit.compare("Qwen/Qwen3-0.6B", gpu="T4", price="H200=2")


def test_a_model_whose_trials_are_slow_gets_a_short_plan():
    model = load_model("Qwen/Qwen3-30B-A3B", ["num_layers=1", "num_experts=32"])
    found = recommend(model, parse_options({"gpu": "L4", "versions": "transformers=4.57"}, sweep=True))
    usual, longest = (each.run.sequence_len for each in found.configs)
    assert usual == 2048 < longest
    assert found.longest == () and any("the plan is short" in each for each in found.warnings)


def test_a_length_that_only_an_upper_bound_rules_out_is_shown_as_uncertain():
    """The size of this model's dynamic checkpoint is not known, and the card cannot hold the largest that it may be."""
    cells = {(each.method, each.trainer): each for each in vramfit.plan("Qwen/Qwen3-8B", gpu="RTX 4060 Ti 8GB").longest}
    assert cells["qlora", "unsloth"].uncertain and cells["qlora", "unsloth"].sequence_len > 1024
    assert not cells["qlora", "trl"].uncertain and cells["lora", "trl"].sequence_len is None


def test_unsloths_checkpoint_is_not_carried_over_to_the_other_trainers():
    tables = (vramfit.plan("Qwen/Qwen3-1.7B", gpu="T4", trainer=each).longest for each in ("trl", "unsloth"))
    assert len(set(map(tuple, tables))) == 1


def test_a_plan_that_only_a_doubt_empties_does_not_say_that_nothing_fits(capsys):
    assert main.run(["Qwen/Qwen3-8B", "--gpu", "T4", "--trainer", "unsloth"]) == 0
    assert main.run(["Qwen/Qwen3-8B", "--gpu", "RTX 4060 Ti 8GB", "--trainer", "unsloth"]) == 1
    assert "Nothing is certain to fit." in capsys.readouterr().out
