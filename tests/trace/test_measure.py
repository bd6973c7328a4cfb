import csv
import io
import subprocess
import sys

import pytest
import torch

from tests.trace.full_card import with_a_full_card
from tests.trace.small import LLAMA, job_of
from vramfit.measure import steps
from vramfit.measure.counters import CpuCounter, CudaCounter, is_out_of_memory
from vramfit.units import MIB

SMALL = "measure --method lora --dtype fp32 -s 32 --padded true"


def only_row(text):
    (row,) = csv.DictReader(io.StringIO(text))
    return row


def test_the_cpu_counter_sees_storages_and_not_views():
    with CpuCounter() as counter:
        kept = torch.empty(MIB, dtype=torch.uint8)
        counter.enter("first")
        torch.empty(3 * MIB, dtype=torch.uint8)
        counter.enter(None)
        torch.empty(9 * MIB, dtype=torch.uint8)
        counter.enter("second")
        kept[::2].clone()
    assert counter.peaks == {"first": 4 * MIB, "second": MIB + MIB // 2}


def test_the_cuda_counter_keeps_each_phases_highest(monkeypatch):
    highs = iter([0, 5, 9, 7, 3])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: next(highs))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 20)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with CudaCounter() as counter:
        for phase in ("loading", "training", "training", "evaluation"):
            counter.enter(phase)
    assert (counter.peaks, counter.reserved_bytes) == ({"loading": 5, "training": 9, "evaluation": 3}, 20)


def test_the_table_has_predicted_beside_measured(vramfit, saved):
    outcome = vramfit(f"{SMALL} --eval-batch-size 2", saved(LLAMA))
    rows = {words[0]: words[1:] for words in map(str.split, outcome.out.splitlines()) if words}
    assert (outcome.code, rows["peak"]) == (0, ["predicted", "measured", "error"])
    for phase in ("training", "evaluation"):
        assert float(rows[phase][0]) == pytest.approx(float(rows[phase][2]), rel=0.01)
    assert "says nothing of a GPU" in outcome.prose
    assert max(map(len, outcome.out.splitlines())) <= 80


def test_batch_reads_a_measured_row_back(vramfit, saved):
    written = vramfit(f"{SMALL} --dora --format csv", saved(LLAMA)).out
    row = only_row(written)
    assert (row["measured_outcome"], row["gpu"], row["grade"], row["dora"]) == ("ok", "", "", "true")
    again = vramfit("batch - --format json", stdin=written.encode())
    assert again.code == 0, again.err
    assert [again.json["run"][name] for name in ("dora", "sequence_len", "dtype")] == [True, 32, "fp32"]


def test_a_row_has_the_published_layout(vramfit, saved, shared):
    header = (shared / "data" / "measured-runs.csv").read_text().splitlines()[0]
    assert vramfit(f"{SMALL} --format csv", saved(LLAMA)).out.startswith(f"{header},measured_step_seconds,")


@pytest.mark.slow
def test_running_out_of_memory_is_a_result(saved, tmp_path):
    words = [sys.executable, "-m", "vramfit", *SMALL.split(), saved(LLAMA), "--format", "csv", "--vram", "2GiB"]
    shell = with_a_full_card(tmp_path) | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    outcome = subprocess.run(words, capture_output=True, text=True, env=shell)
    assert outcome.returncode == 1, outcome.stderr
    row = only_row(outcome.stdout)
    assert (row["measured_outcome"], row["measured_allocated_bytes"], row["gpu"]) == ("oom", "", "T4")
    assert row["test_set_gpu_mem_capacity"] == str(2048 * MIB)
    assert "capped at 0.125 of the card, with settings []" in outcome.stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [("CUDA error: out of memory", True), ("CUBLAS_STATUS_ALLOC_FAILED", True), ("device-side assert", False)],
)
def test_other_libraries_run_out_of_memory_in_their_own_words(message, expected):
    wrapped = RuntimeError("backend='inductor' raised")
    wrapped.__cause__ = RuntimeError(message)
    assert is_out_of_memory(RuntimeError(message)) == is_out_of_memory(wrapped) == expected


@pytest.mark.parametrize(
    ("options", "lengths"),
    [("--grad-accum 2", [16] * 2 + [32] * 4), ("--trainer manual", [16, 32, 32]), ("--padded false", [32] * 3)],
)
def test_where_lengths_vary_the_first_step_is_short(vramfit, saved, monkeypatch, options, lengths):
    made, collate = [], steps._collate
    monkeypatch.setattr(steps, "_collate", lambda *arguments: made.append(collate(*arguments)) or made[-1])
    assert vramfit(f"{SMALL} {options}", saved(LLAMA)).code == 0
    assert [batch["input_ids"].shape[1] for batch in made] == lengths


def test_an_update_that_was_cut_short_has_no_time(vramfit, saved):
    whole, cut = (vramfit(f"{SMALL} --format json --grad-accum {count}", saved(LLAMA)).json for count in (2, 3))
    assert (whole["measured_step_seconds"] > 0, cut["measured_step_seconds"]) == (True, None)


def test_a_large_weight_is_filled_to_its_end_and_its_rows_differ():
    weight = torch.nn.Parameter(torch.full((2100, 1024), torch.nan))
    steps._repeating(torch.Tensor.normal_)(weight, 0, 0.02)
    assert weight.std().item() == pytest.approx(0.02, rel=0.01)
    assert len(weight[:, :4].unique(dim=0)) == len(weight)


def test_a_tied_weight_is_loaded_once_and_stays_tied():
    job = job_of(LLAMA | {"tie_word_embeddings": True}, method="lora", trainer="trl")
    model = steps._load(job, "cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head.weight" not in steps._as_saved(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainer axolotl", "cannot run --trainer axolotl"),
        ("--task dpo --trainer manual", "Use --trainer trl"),
        ("--attention flash_attention_2", "needs a CUDA device"),
        ("--optimizer paged_adamw_8bit", "needs a CUDA device"),
        ("--set vocab_size=2000000 -s 4096 -b 512", "of host RAM"),
        ("--gpu T4", "--gpu"),
        ("--vram 8GiB", "--vram needs a CUDA device"),
        ("--task kto", "Use sft, dpo or grpo"),
        ("--task grpo --generation vllm", "cannot run --generation vllm"),
        ("--compile default --trainer manual", "--compile in a plain loop"),
        ("--neftune", "cannot run --neftune"),
    ],
)
def test_what_cannot_be_measured_here_is_refused(vramfit, saved, options, message):
    outcome = vramfit(f"measure --method lora --padded false {options}", saved(LLAMA))
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
