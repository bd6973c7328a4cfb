"""A loop's `output = model(**batch)` holds each output until the next one exists."""

import pytest

import vramfit

LOOP = {"gpu": "H100", "trainer": "manual", "method": "full", "checkpointing": False, "sequence_len": 2048}
LOGITS = 2048 * 128256 * 2
CACHE = 16 * 2 * 2048 * 8 * 64 * 2  # layers, keys and values, tokens, heads, their size, bytes


def peaks(**changes):
    return vramfit.estimate("meta-llama/Llama-3.2-1B", **LOOP | changes).peaks


@pytest.mark.parametrize("grad_accum", [1, 2])
def test_it_is_there_at_the_next_loss_and_at_the_update(grad_accum):
    kept, dropped = peaks(grad_accum=grad_accum), peaks(grad_accum=grad_accum, keep_last_output=False)
    assert kept["central_activation"] - dropped["central_activation"] == LOGITS + CACHE
    assert kept["optimizer_step"] - dropped["optimizer_step"] == pytest.approx(LOGITS + CACHE, abs=1024)
    assert kept["central_autograd"] == dropped["central_autograd"]


def test_a_loop_that_keeps_only_the_loss_has_none():
    assert peaks(keep_logits=False)["optimizer_step"] == peaks(keep_last_output=False)["optimizer_step"]


@pytest.mark.slow
def test_the_real_libraries_hold_the_same():
    pytest.importorskip("torch")
    options = LOOP | {"sequence_len": 256, "versions": "installed"}
    ours, real = (vramfit.estimate("HuggingFaceTB/SmolLM2-135M", **options, engine=each) for each in ("model", "trace"))
    for window in ("central_activation", "optimizer_step"):
        assert ours.peaks[window] == pytest.approx(real.peaks[window], rel=0.002)
