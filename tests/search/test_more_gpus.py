"""A fix that adds GPUs shares out the same update."""

import json

import pytest

from vramfit.cli.main import run


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ("--task grpo -b 8 --grad-accum 2 --completion-len 2048", 16),
        ("-b 4 --grad-accum 3", 12),
        ("-b 4 --grad-accum 2 --gpus 2 --strategy ddp", 16),
    ],
)
def test_more_gpus_keep_the_samples_of_an_update(capsys, options, samples):
    line = f"explain Qwen/Qwen2.5-7B-Instruct --method full --trainer trl --gpu A100-40GB --format json {options}"
    assert run(line.split()) == 1
    answer = json.loads(capsys.readouterr().out)
    runs = [answer["run"] | fix["options"] for fix in answer["fixes"]]
    assert any(each["gpus"] > answer["run"]["gpus"] for each in runs)
    assert {each["batch_size"] * each["grad_accum"] * each["gpus"] for each in runs} == {samples}
    for fix, each in zip(answer["fixes"], runs, strict=True):
        assert "more accumulation" not in fix["summary"] or each["grad_accum"] > answer["run"]["grad_accum"]


def fixes(capsys, line):
    assert run(f"explain {line} --trainer trl --format json".split()) == 1
    return json.loads(capsys.readouterr().out)["fixes"]


@pytest.mark.parametrize(("options", "samples"), [("-b 2", 2), ("-b 1 --grad-accum 2", 2), ("-b 3", 3)])
def test_an_update_too_small_for_the_gpus_grows_to_one_sample_each(capsys, options, samples):
    line = f"Qwen/Qwen3-14B --gpu H100 --method full -s 2048 {options}"
    (fix,) = (each for each in fixes(capsys, line) if "gpus" in each["options"])
    assert f"ZeRO-3 on 4 GPUs, so 4 samples an update, not {samples}" in fix["summary"]
    assert fix["alters_result"] and fix["verdict"] == "fits"


def test_grpo_is_offered_fewer_samples_at_once(capsys):
    line = "Qwen/Qwen3-4B --gpu 4090 --method lora --task grpo -b 1 --grad-accum 128 --completion-len 1024"
    (fix,) = (each for each in fixes(capsys, line) if each["summary"].startswith("Accumulation"))
    assert f"so {fix['options']['grad_accum']} samples an update, not 128" in fix["summary"]
