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
