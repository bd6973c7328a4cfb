"""A vLLM that cannot start, or may not."""

import pytest

RUN = "explain Qwen/Qwen2.5-7B-Instruct --method lora --task grpo --generation vllm --gpu"


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("--vllm-share 0.15", "oom"),  # 11.9 GiB for 14.2 of weights
        ("--vllm-share 0.19", "oom"),  # 15.1 GiB, and the cache takes 1.75 more
        ("--vllm-share 0.203", "tight"),  # only the working memory is left out
        ("--vllm-share 0.25", "fits"),
        ("--vllm-max-model-length 256 --prompt-len 1024", "tight"),
        ("--vllm-max-model-length 256k --vllm-share 0.5", "tight"),
    ],
)
def test_the_verdict_follows_what_vllm_needs(vramfit, words, verdict):
    assert vramfit(f"{RUN} H100 {words} --format json").json["verdict"] == verdict


def test_a_share_that_is_too_small_is_the_answer_and_has_a_fix(vramfit):
    out = " ".join(vramfit(f"{RUN} H100 --vllm-share 0.15").out.split())
    assert out.startswith("Does not fit. vLLM's share of 0.15 does not hold")
    assert "Fix 1 A share of 0.25" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("P100", "Volta or newer"),
        ("H100 --gpus 3 --vllm-gpus 3", "28 attention heads"),
        ("H100 --versions trl=0.17", "only as a server"),
    ],
)
def test_what_vllm_cannot_run_is_refused(vramfit, words, cause):
    answer = vramfit(f"{RUN} {words}")
    assert answer.code == 2
    assert cause in " ".join(answer.err.split())


@pytest.mark.parametrize(("trl", "share", "doubted"), [("1.6", 0.72, True), ("1.6", 0.6, False), ("1.7", 0.72, False)])
def test_older_graphs_need_room_outside_the_share(vramfit, trl, share, doubted):
    answer = vramfit(f"{RUN} H100 --vllm-share {share} --versions trl={trl} --format json").json
    assert answer["verdict"] == ("tight" if doubted else "fits")
    assert any("CUDA graphs" in each for each in answer["uncertain"]) == doubted
