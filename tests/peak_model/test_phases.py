"""Evaluation, DPO and Liger."""

import random

import pytest

from benchmarks.agreement import errors, misses
from benchmarks.scenarios import scenario
from vramfit import estimate

WHOLE_LOGITS_ERA = "installed,trl=0.29"  # the DPO without a fused head that the tracer follows
VOCABULARY = 152_064


@pytest.mark.parametrize("seed", range(8))
def test_evaluation_agrees_with_the_tracer(seed):
    pick = random.Random(seed).choice
    options = {"eval_batch_size": pick([1, 4]), "eval_samples": pick([None, 4, 8, 48]), "versions": "installed"}
    found = errors(scenario(pick(["llama", "qwen2", "gemma3_text"]), seed, **options))
    assert "evaluation" in found
    assert not misses(found)


@pytest.mark.parametrize("reference", ["adapters", "model", "precomputed"])
@pytest.mark.parametrize("versions", ["installed", WHOLE_LOGITS_ERA])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_dpo_agrees_with_the_tracer(family, versions, reference):
    options = {"task": "dpo", "trainer": "trl", "dpo_reference": reference, "versions": versions, "dora": None}
    assert not misses(errors(scenario(family, len(reference), **options)))


def qwen(**options):
    return estimate("Qwen/Qwen2.5-7B", gpu="A100-80GB", **options)


def test_gathering_logits_holds_two_copies_of_all_but_the_last_batch():
    few, more = (qwen(eval_batch_size=2, eval_samples=count).peaks["evaluation"] for count in (20, 30))
    assert more - few == pytest.approx(2 * 10 * 1024 * VOCABULARY * 4, rel=1e-4)


def test_the_chunked_loss_has_no_logits_to_gather():
    options = {"trainer": "trl", "versions": "trl=1.14", "eval_batch_size": 2}
    assert qwen(**options, eval_samples=100).peaks == qwen(**options).peaks


def test_dpo_without_a_reference_costs_what_twice_the_batch_does():
    paired = qwen(task="dpo", dpo_reference="precomputed", batch_size=2)
    assert paired.peak_bytes == qwen(trainer="trl", batch_size=4).peak_bytes


def test_a_reference_model_is_a_second_copy_of_the_weights():
    with_copy, without = (qwen(task="dpo", method="lora", dpo_reference=each) for each in ("model", "adapters"))
    assert with_copy.peak_bytes - without.peak_bytes == pytest.approx(2 * without.parameters, rel=0.01)


def test_liger_keeps_no_whole_logits_or_activations():
    plain, fused = (qwen(method="lora", checkpointing=False, liger=each) for each in (False, True))
    labels = [{tensors.label for tensors in each.breakdown} for each in (plain, fused)]
    assert {"log-probabilities", "MLP activation"} <= labels[0] - labels[1]
    assert fused.peak_bytes < plain.peak_bytes


def test_liger_makes_whole_logits_in_evaluation_before_transformers_5_15():
    old, new = (qwen(liger=True, eval_batch_size=8, versions=f"transformers={each}") for each in ("5.14", "5.15"))
    assert old.peaks["evaluation"] - new.peaks["evaluation"] > 8 * 1024 * VOCABULARY * 4


def test_a_family_that_liger_lacks_is_estimated_without_it():
    asked, plain = (estimate("openai-community/gpt2", gpu="T4", liger=each) for each in (True, False))
    assert asked.peaks == plain.peaks
    assert "Liger has no kernels" in " ".join(asked.warnings)
