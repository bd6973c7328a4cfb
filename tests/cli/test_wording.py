"""What a newcomer is told."""

import pytest


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train.yaml --gpu L4", "put `check` before it"),
        ("explain Qwen/Qwen3-8B --vram x", "Error: --vram 'x'"),
        ("explain llama-3-8b --gpu H100", "meta-llama/Meta-Llama-3-8B on"),
        ("explain llama-3-8b-instruct --gpu H100", "meta-llama/Meta-Llama-3-8B-Instruct on"),
        ("explain Qwen/Qwen3-0.6B --gpu H100 --quant int8", "8-bit LoRA, rank 16"),
        ("explain Qwen/Qwen2.5-VL-3B-Instruct --gpu H100 --images 1 -s 128", "16,386 tokens with 1 image of 3584×3584"),
        ("explain Qwen/Qwen3-8B --vram 7.5GiB --platform windows", "spills it into host memory"),
    ],
)
def test_the_answer_says(vramfit, line, words):
    outcome = vramfit(line)
    assert words in " ".join((outcome.out + outcome.err).split())


def test_help_is_short_until_all_of_it_is_asked_for(vramfit):
    short, whole = vramfit("explain --help").out, vramfit("explain --help-all").out
    assert len(short.splitlines()) < 80 and "--gpu" in short and "--dora" not in short and "--dora" in whole
    assert not any("bool" in each.lower() for each in (short, whole, vramfit("--help").out))
