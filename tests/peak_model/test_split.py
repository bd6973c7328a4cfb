"""One process on several cards: the placement against transformers' own, and what each card then holds."""

import random
from dataclasses import replace

import pytest
import torch
from accelerate.utils import get_balanced_memory, infer_auto_device_map
from transformers import BitsAndBytesConfig
from transformers.integrations.accelerate import _get_device_map
from transformers.quantizers import AutoHfQuantizer

from benchmarks import split
from benchmarks.laws.check import broken_laws
from benchmarks.laws.floor import build
from benchmarks.laws.runs import model_of
from benchmarks.scenarios import FAMILIES
from vramfit import estimate, plan
from vramfit.errors import VramfitError
from vramfit.estimator import prepare, worst_trial
from vramfit.options.declared import parse_options
from vramfit.run.parallel.placement import is_placed_as, placement_of
from vramfit.units import GIB


def job_of(family, **options):
    usual = {"gpu": "H100", "gpus": 2, "strategy": "split", "padded": True, "sequence_len": 300, "method": "lora"}
    return prepare(model_of(family, 0), parse_options(usual | options))


def is_split(family):
    try:
        return bool(job_of(family))
    except VramfitError as error:
        assert "--strategy split is not modelled" in str(error)
        return False


def real_map(job, model, memory):
    if job.run.versions.release("transformers") < (5, 0):
        whole = list(model._no_split_modules)
        if job.run.device_map != "sequential":
            memory = get_balanced_memory(model, memory, whole, low_zero=job.run.device_map == "balanced_low_0")
        return infer_auto_device_map(model, memory, whole)
    quantizer = None
    if job.format:
        config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_enable_fp32_cpu_offload=True)
        quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
        with torch.device("meta"):
            quantizer.preprocess_model(model=model, device_map=None)
    return _get_device_map(model, job.run.device_map, memory, quantizer)


def placed_wrongly(family, seeds, **options):
    wrong = []
    for seed in seeds:
        chance, model = random.Random(f"{family} {seed}"), build(model_of(family, 0).config).to(torch.bfloat16)
        gpus, whole = chance.choice([2, 2, 3, 4]), 2 * sum(each.numel() for each in model.parameters())
        sizes = [max(2**20, int(whole * chance.choice([9, chance.uniform(0.2, 0.9)]))) for _ in range(gpus)]
        how = chance.choice(["auto", "auto", "balanced_low_0", "sequential"])
        job = job_of(family, gpus=gpus, max_memory=sizes, device_map=how, **options)
        device_map = real_map(job, model, dict(enumerate(sizes)) | {"cpu": 2**50})
        placement, spills = placement_of(job), "cpu" in device_map.values()
        real = {name: gpus - 1 if card == "cpu" else card for name, card in device_map.items()}
        if not placement.cuts_towers and not (is_placed_as(job, real) and bool(placement.spilled_bytes) == spills):
            wrong.append((how, sizes, placement.cards, device_map))
    return wrong


@pytest.mark.parametrize("options", [{}, {"method": "qlora"}, {"versions": "transformers=4.57"}], ids=str)
def test_layers_are_placed_as_the_libraries_place_them(options):
    assert placed_wrongly("llama", range(6), **options) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_placed_as_transformers_does_and_obeys_the_laws(family):
    if not is_split(family):
        pytest.skip("refused by name")
    assert placed_wrongly(family, range(4)) == []
    assert broken_laws(job_of(family, method="full", gpus=3)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"checkpointing": False, "method": "full", "optimizer": "adafactor"},
        {"checkpointing": "reentrant", "method": "qlora", "eval_batch_size": 2, "eval_samples": 9, "resume": True},
        {"trainer": "unsloth", "sequence_len": 1024},
        {"trainer": "trl", "task": "dpo"},
        {"strategy": "dp", "trainer": "trl", "versions": "transformers=4.56", "batch_size": 2},
        {"versions": "transformers=4.57", "batch_size": 2},
        {"strategy": "dp", "method": "full", "grad_accum": 2, "checkpointing": False},
    ],
    ids=str,
)
def test_hard_cases_obey_the_laws(options):
    assert broken_laws(job_of("llama", **options)) == []


@pytest.mark.slow
@pytest.mark.parametrize("shape", [0, 1], ids=["untied", "tied"])
@pytest.mark.parametrize(("gpus", "checkpointing"), [(2, False), (3, "reentrant"), (2, "nonreentrant")])
def test_each_card_peaks_as_under_accelerates_hooks(shape, gpus, checkpointing):
    """The rows are short, since the CPU's attention dropout and softmax keep other tensors than CUDA's."""
    options = {"gpus": gpus, "checkpointing": checkpointing, "batch_size": 128, "sequence_len": 32}
    job = prepare(model_of("llama", shape), parse_options(split.OPTIONS | options))
    assert split.predicted_peaks(job) == pytest.approx(split.real_peaks(job), rel=0.01)


def test_logits_are_scored_beside_the_head_and_returned_to_the_first_card():
    trial = worst_trial(job_of("llama", gpus=3))
    cards = {kind.label: set() for kind in trial.timeline.kinds}
    for kind in trial.timeline.kinds:
        cards[kind.label].add(kind.card)
    head = placement_of(trial.job).head
    assert (cards["log-probabilities"], cards["logits"]) == ({head}, {0, head})


def test_a_model_that_no_card_holds_fits_on_two_and_shows_the_fullest():
    options = {"gpu": "4090", "method": "lora", "sequence_len": 512, "checkpointing": True}
    assert estimate("Qwen/Qwen3-14B", gpus=2, **options).verdict == "oom"
    split = estimate("Qwen/Qwen3-14B", gpus=2, strategy="split", **options)
    trial = worst_trial(split.made_from.job)
    assert split.verdict == "fits"
    assert split.peak_bytes == trial.peak_bytes > trial.others[0].peak_bytes
    assert split.peak_bytes + trial.others[0].peak_bytes > 2 * split.parameters


def test_every_card_is_judged_and_not_only_the_fullest():
    trial = worst_trial(job_of("llama"))
    (other,) = trial.others
    alone = type(trial)(trial.job, replace(other.timeline, others=(replace(trial.timeline, others=()),)), trial.point)
    need = trial.needed_bytes(True)
    assert other.holds(need - 1, True) and not alone.holds(need - 1, True)


@pytest.mark.parametrize(("method", "outcome"), [("lora", "cannot train"), ("qlora", "refuses to load")])
def test_layers_that_spill_to_the_cpu_do_not_fit(method, outcome):
    found = estimate("Qwen/Qwen3-8B", gpu="2xH100", strategy="split", method=method, max_memory="2GiB")
    assert found.verdict == "oom"
    assert "spill" in found.uncertain[0] and outcome in found.uncertain[0]


def test_data_parallel_gathers_every_cards_logits_on_the_first():
    options = {"gpu": "H100", "method": "lora", "sequence_len": 2048, "strategy": "dp", "checkpointing": True}
    two, eight = (estimate("Qwen/Qwen3-0.6B", gpus=gpus, **options).peaks["central_activation"] for gpus in (4, 8))
    assert eight - two == pytest.approx(4 * 2048 * 151_936 * 2, abs=GIB / 100)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpus": 1}, "from 2 to 16"),
        ({"trainer": "llamafactory"}, "not for LLaMA-Factory"),
        ({"trainer": "trl", "strategy": "dp"}, "not for TRL"),
        ({"trainer": "trl", "task": "grpo", "batch_size": 8}, "--task grpo"),
        ({"trainer": "trl", "task": "dpo", "method": "full"}, "a second model"),
        ({"max_memory": "1GiB,1GiB,1GiB"}, "3 sizes for 2 GPUs"),
        ({"strategy": "ddp", "max_memory": "1GiB"}, "applies to --strategy split"),
        ({"cpu_offload": "optimizer"}, "--cpu-offload"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(options, words):
    with pytest.raises(VramfitError, match=words):
        job_of("llama", **options)


def test_a_plan_splits_a_model_that_its_trainer_cannot_shard():
    found = plan("Qwen/Qwen3-8B", gpu="kaggle", method="lora", trainer="unsloth", sequence_len=1024)
    assert [each.run.strategy for each in found.configs] == ["split"]
