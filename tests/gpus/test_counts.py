"""A count of GPUs within --gpu."""

import pytest

import vramfit
from vramfit.gpus.cards import all_cards, counted


@pytest.mark.parametrize(
    ("written", "card", "gpus"),
    [
        *((name, "T4", 2) for name in ("2xT4", "2 X t4", "2×T4", "T4 x2", "kaggle", "Kaggle")),
        *((name, "H100-80GB", 8) for name in ("8xH100", "H100:8", "8x NVIDIA H100 SXM5 80GB")),
        ("4xRTX 4090", "RTX 4090", 4),
        ("colab", "T4", 1),
    ],
)
def test_a_count_sets_the_gpus(written, card, gpus):
    run = vramfit.estimate("HuggingFaceTB/SmolLM2-135M", gpu=written, sequence_len=16).run
    assert (run.gpu, run.gpus) == (card, gpus)


def test_no_cards_own_name_is_taken_for_a_count():
    names = [each for card in all_cards() for each in (card.name, card.name.replace(" ", ""))]
    assert [name for name in (*names, "7900XTX") if counted(name) != (name, None)] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu": "2xT4", "gpus": 4}, "contradicts --gpus 4"),
        ({"gpu": "0xT4"}, "a count of 1 or more"),
        ({"gpu": "999999xT4"}, "--gpus"),
        ({"gpu": "8xA100"}, "could be A100-40GB or A100-80GB"),
        ({"gpu": "2xT44"}, "not a known card"),
    ],
)
def test_a_bad_count_is_named(options, words):
    with pytest.raises(vramfit.VramfitError, match=words):
        vramfit.estimate("HuggingFaceTB/SmolLM2-135M", **options)
