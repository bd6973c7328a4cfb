import csv
import io
import subprocess
import sys

import pytest
import torch

from tests.trace.small import LLAMA
from vramfit.measure.counters import CpuCounter, CudaCounter
from vramfit.units import MIB

SMALL = "measure --method lora --dtype fp32 -s 32 --padded true"
# A driver whose card is too full for the first weight.
_FULL_CARD = """
import torch, vramfit.measure.steps
from vramfit.cli.main import main
from vramfit.gpus import driver

def refuse():
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

driver.read_gpu = lambda: driver.Reading("Tesla T4", (7, 5), 2**20, 0)
torch.cuda.is_available, torch.cuda._lazy_init = lambda: True, refuse
torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = lambda: 512
torch.cuda.reset_peak_memory_stats = lambda: None
main()
"""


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
    assert vramfit(f"{SMALL} --format csv", saved(LLAMA)).out.splitlines()[0] == header


def test_running_out_of_memory_is_a_result(saved):
    words = [sys.executable, "-c", _FULL_CARD, *SMALL.split(), saved(LLAMA), "--format", "csv"]
    outcome = subprocess.run(words, capture_output=True, text=True)
    assert outcome.returncode == 1, outcome.stderr
    row = only_row(outcome.stdout)
    assert (row["measured_outcome"], row["measured_allocated_bytes"], row["gpu"]) == ("oom", "", "T4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainer axolotl", "cannot run --trainer axolotl"),
        ("--task dpo --trainer manual", "Use --trainer trl"),
        ("--attention flash_attention_2", "needs a CUDA device"),
        ("--optimizer paged_adamw_8bit", "needs a CUDA device"),
        ("--set vocab_size=2000000 -s 4096 -b 512", "of host RAM"),
        ("--gpu T4", "--gpu"),
    ],
)
def test_what_cannot_be_measured_here_is_refused(vramfit, saved, options, message):
    outcome = vramfit(f"measure --method lora --padded false {options}", saved(LLAMA))
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
