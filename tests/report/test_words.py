from dataclasses import replace

import pytest

from vramfit.gpus.capacity import Capacity
from vramfit.memory.moments import LiveTensors
from vramfit.memory.timeline import WINDOWS
from vramfit.report import wording
from vramfit.report.data import csv_cell
from vramfit.report.settings import libraries, trainer_settings
from vramfit.units import GIB


def test_every_peak_has_words():
    assert tuple(wording.PEAKS) == WINDOWS


def test_the_heading_names_a_head_and_a_target_length(estimate):
    assert "masked-LM head" in wording.configuration(estimate("bert-base"))
    assert "classification head, 2 labels" in wording.configuration(estimate("bert-base", head="classification"))
    assert wording.configuration(estimate("t5-small", target_len=128)).endswith("tokens, targets of 128")


def test_a_tensor_in_words():
    logits = LiveTensors("logits", (2, 2048, 128256), "fp32", "activations", 1, 0)
    assert wording.tensor(logits) == "logits, 2 × 2048 × 128256, fp32"


@pytest.mark.parametrize(
    ("number", "words"),
    [(512, "512"), (999_999, "1M"), (19_611_648, "19.6M"), (8_030_261_248, "8.03B"), (405e9, "405B")],
)
def test_counts(number, words):
    assert wording.count(number) == words


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({}, ["dtype=bfloat16", "gradient_checkpointing=True", "load_in_4bit=True"], ["loss"]),
        ({"gpu": "T4"}, ["dtype=float16", "fp16=True"], ["bf16"]),
        ({"method": "full", "checkpointing": False}, ["gradient_checkpointing=False"], ["4bit", "8bit", "adapters"]),
        ({"quant": "int8", "dtype": "fp32"}, ["load_in_8bit=True", "no autocast"], ["4bit"]),
        ({"trainer": "trl"}, ["TRL with", "fused loss"], ["prepare_model_for_kbit_training"]),
        ({"trainer": "axolotl"}, ["adapter: qlora", "gradient_checkpointing: true", "expandable_segments"], ["="]),
        ({"trainer": "llamafactory"}, ["quantization_bit: 4", "disable_gradient_checkpointing: false"], ["="]),
        ({"trainer": "manual"}, ["autocast=bfloat16", "logits kept"], ["bf16=True"]),
    ],
)
def test_settings_are_in_the_trainers_words(estimate, options, present, absent):
    words = trainer_settings(estimate(**{"gpu": "H100", **options}).run)
    assert [each for each in present if each not in words] == [] == [each for each in absent if each in words]


def test_only_the_libraries_in_use_are_named(estimate):
    run = estimate(gpu="H100", method="full", versions="torch=2.5 transformers=4.48").run
    assert libraries(run).startswith("torch=2.5 transformers=4.48 (torch, transformers as named")


def test_a_measured_capacity_says_what_others_hold(estimate):
    measured = Capacity("measured", 20 * GIB, "RTX 4090", (8, 9), "linux", held_by_others_bytes=3 * GIB)
    words = wording.capacity(replace(estimate(gpu="4090").workings.job, capacity=measured))
    assert words == "20.00 GiB free, measured on this RTX 4090; other processes hold 3.00 GiB; 5% headroom."


def test_a_failure_under_the_capacity_is_put_down_to_fragmentation(estimate):
    peak = estimate(gpu="A100-80GB").peak_bytes
    headline, numbers = wording.verdict(estimate(test_set_gpu_mem_capacity=peak + 1))
    assert headline == "Does not fit." and "fragmentation" in numbers and "The request that fails is" in numbers


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1+1", "\r=1"])
def test_a_formula_is_written_as_text(text):
    assert csv_cell(text) == "'" + text


@pytest.mark.parametrize(
    ("value", "cell"), [(-1.5, "-1.5"), ("-3e-2", "-3e-2"), (True, "true"), (None, ""), (("q", "v"), "q v")]
)
def test_other_cells_are_written_as_batch_reads_them(value, cell):
    assert csv_cell(value) == cell
