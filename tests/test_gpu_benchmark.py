"""python -m benchmarks.gpu: real runs of tiny models on the CPU, and a stand-in for the driver."""

import csv
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import vramfit
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import matrix, rows, worker
from benchmarks.measured import rows_in
from benchmarks.trainer_environment import ROOT
from tests.trace.full_card import starting_with, with_a_full_card
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.models.lookup import load_model
from vramfit.options.declared import RUN_OPTIONS
from vramfit.units import GIB, ITEM_BYTES, MIB

CASES = {case.name: case for case in matrix.CASES}
ON_A_CPU = [name for name, case in CASES.items() if not (case.cap or case.compile_mode or case.needs)]
UNLISTED = Capacity("measured", 5 * GIB, "A card of next year", (13, 0), "linux")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.csv"


@pytest.fixture
def workers_run(tmp_path, monkeypatch):
    """Each worker runs this source first."""
    return lambda source: monkeypatch.setenv("PYTHONPATH", starting_with(tmp_path, source)["PYTHONPATH"])


def written(out):
    return list(csv.DictReader(out.read_text(encoding="utf-8").splitlines()))


def measured_bytes(row):
    return int(row["measured_allocated_bytes"])


def tiny_row(name):
    return worker.row(**matrix.tiny(CASES[name]), compile_mode=CASES[name].compile_mode)["row"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ON_A_CPU if name != "grpo"])
def test_each_case_trains_for_real_and_meets_its_prediction(name):
    row = tiny_row(name)
    assert row.keys() <= set(rows.columns())
    # The loader keeps the next batch on the host, which here is the device: two images of 256 patches.
    waiting_bytes = 2 * 256 * 1536 * 4 if name == "images" else 0
    assert measured_bytes(row) - waiting_bytes == pytest.approx(int(row["note_predicted_bytes"]), rel=0.02)
    assert float(row["measured_step_seconds"]) > 0


@pytest.mark.slow
def test_the_smaller_model_of_images_trains_too(request):
    case = matrix.tiny(replace(CASES["images"], models=CASES["images"].models[1:]))
    case["options"] |= {"sequence_len": 128, "batch_size": 1}
    case["overrides"].append("vision_tower.num_layers=1")
    row = worker.row(**case, compile_mode=None)["row"]
    assert row["measured_outcome"] == "ok"
    reason = "SmolVLM counts each tile's zeros, and the sum first copies a flag for every pixel to int64"
    request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    waiting_bytes = 17 * 3 * 512 * 512 * 4
    assert measured_bytes(row) - waiting_bytes == pytest.approx(int(row["note_predicted_bytes"]), rel=0.02)


@pytest.mark.slow
def test_grpo_samples_whole_completions_of_padded_prompts(monkeypatch):
    from transformers import GenerationMixin

    seen, generate = [], GenerationMixin.generate

    def watched(model, *arguments, **options):
        ids = generate(model, *arguments, **options)
        seen.append((tuple(ids.shape), set(options["attention_mask"].sum(1).tolist())))
        return ids

    monkeypatch.setattr(GenerationMixin, "generate", watched)
    assert tiny_row("grpo")["measured_outcome"] == "ok"
    assert seen == [((8, 16 + 4), {15, 16})] * 3


@pytest.mark.slow
def test_a_compiled_case_reaches_the_compiler_and_is_not_graded(monkeypatch):
    """Inductor itself would take a minute."""
    import torch
    from accelerate.state import AcceleratorState

    graphs, modes, compile_ = [], [], torch.compile

    def traced_only(model, *, mode, **_):
        modes.append(mode)
        return compile_(model, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", traced_only)
    try:
        row = tiny_row("cuda-graphs")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert graphs and modes == ["reduce-overhead"]
    assert row["note_inexpressible"] == "torch.compile in mode reduce-overhead"


@pytest.mark.parametrize(("card", "ram_gib"), [("H100", 128), ("T4", 12), (None, 8)])
def test_every_case_is_sized_to_the_card_and_the_host(monkeypatch, card, ram_gib):
    monkeypatch.setattr(matrix, "host_ram_bytes", lambda: ram_gib * GIB)
    capacity = capacity_for(card, None) if card else UNLISTED
    for case in (case for case in matrix.CASES if not (case.cap or case.needs)):
        request = matrix.sized(case, capacity)
        found = matrix.estimate(load_model(request["model"]), request["options"], capacity)
        assert found.peak_bytes < 0.75 * capacity.free_bytes
        assert found.parameters * ITEM_BYTES[found.run.dtype] < ram_gib * GIB / 2
        assert request["options"].keys() <= set(rows.columns())
        if card == "T4":  # the gradient scaler refuses fp16 gradients
            assert (found.run.autocast, found.run.adapter_dtype or found.run.dtype) == ("fp16", "fp32")


@pytest.mark.parametrize("suffix", ["", "-expandable"])
def test_the_caps_lie_on_the_edges_of_the_verdicts(suffix):
    card = capacity_for("L4", None)

    def verdict(where, more_bytes=0):
        request = matrix.sized(CASES[f"cap-{where}{suffix}"], card)
        request["options"]["test_set_gpu_mem_capacity"] += more_bytes
        return matrix.estimate(load_model(request["model"]), request["options"], card).verdict

    verdicts = [verdict("oom"), verdict("oom", MIB), verdict("between"), verdict("fits", -MIB), verdict("fits")]
    assert verdicts == ["oom", "tight", "tight", "tight", "fits"]


def test_a_card_that_cannot_run_a_case_is_a_reason_to_skip_it():
    with pytest.raises(matrix.Unsuited, match="Ampere"):
        matrix.sized(CASES["flash"], capacity_for("T4", None))
    with pytest.raises(matrix.Unsuited, match="no size"):
        matrix.sized(CASES["trainer"], replace(UNLISTED, free_bytes=200 * MIB))


def test_the_rows_begin_as_those_of_runs_csv_do():
    usual = list(rows_in("runs.csv")[0])
    assert rows.columns()[: len(usual)] == usual


@pytest.mark.slow
def test_a_crash_costs_one_case_and_a_second_run_goes_on(out, workers_run, monkeypatch, capsys):
    workers_run("import os, sys\nif 'GRPO' in open(sys.orig_argv[-2]).read().upper(): os.abort()")
    monkeypatch.setattr(matrix, "find_spec", lambda name: name != "bitsandbytes")
    assert command.main(["--tiny", "--out", str(out), "grpo", "trl-qlora", "trainer"]) == 1
    summary = capsys.readouterr().out.partition("Summary")[2]
    assert f"grpo: FAILED: its process ended with code {-signal.SIGABRT}" in summary
    assert "trl-qlora: skipped, since it needs bitsandbytes" in summary
    assert "1 measured, 1 failed, 1 skipped, 0 not reached." in summary
    [row] = written(out)
    assert (row["note_case"], row["measured_outcome"], row["grade"]) == ("trainer", "ok", "")

    workers_run("import os; os.abort()")
    assert command.main(["--tiny", "--out", str(out), "trainer"]) == 0
    assert written(out) == [row]


def test_a_case_that_hangs_is_stopped_and_so_is_the_whole_run(out, workers_run, monkeypatch, capsys):
    workers_run("import time; time.sleep(600)")
    monkeypatch.setattr(command, "CASES", [replace(CASES["eager"], most_seconds=0.1), CASES["trainer"], CASES["dpo"]])
    monkeypatch.setattr(command, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(command, "_LEAST_SECONDS", 0)
    assert command.main(["--tiny", "--out", str(out), "--minutes", "0.025"]) == 1
    printed = capsys.readouterr().out
    assert "eager: FAILED: it was stopped after 0.1 s" in printed
    assert "0 measured, 1 failed, 0 skipped, 2 not reached." in printed


def test_being_terminated_leaves_the_summary(out, tmp_path):
    source = "import os, sys, time\nif 'benchmarks.gpu.worker' in sys.orig_argv:\n"
    source += "    os.kill(os.getppid(), 15); time.sleep(60)"
    words = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--out", out, "trainer"]
    outcome = subprocess.run(words, env=starting_with(tmp_path, source), cwd=ROOT, capture_output=True, text=True)
    assert "trainer: not reached" in outcome.stdout.partition("Summary")[2], outcome.stderr


@pytest.mark.slow
def test_a_false_fit_under_a_cap_is_a_row_and_is_called_out(out, tmp_path, monkeypatch, capsys):
    for name, value in with_a_full_card(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(matrix, "host_ram_bytes", lambda: GIB)  # for the smallest model
    assert command.main(["--out", str(out), "cap-fits-expandable"]) == 1
    assert "cap-fits-expandable: FALSE FIT: SmolLM2-135M" in capsys.readouterr().out
    [row] = written(out)
    assert (row["gpu"], row["measured_outcome"], row["grade"]) == ("T4", "oom", "A")
    share = int(row["test_set_gpu_mem_capacity"]) / (16 * GIB)
    log = out.with_suffix(".csv.log").read_text(encoding="utf-8")
    assert f"capped at {share} of the card, with settings ['expandable_segments:True']" in log
    again = vramfit.estimate(row["model"], **{name: row[name] for name in RUN_OPTIONS if row.get(name)})
    assert (again.verdict, again.peak_bytes) == ("fits", int(row["note_predicted_bytes"]))


@pytest.mark.slow
def test_without_a_gpu_it_says_what_to_do(out, monkeypatch, capsys):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert command.main(["--out", str(out)]) == 1
    assert "torch sees no NVIDIA GPU. To rehearse on the CPU, add --tiny" in capsys.readouterr().out


def test_another_file_is_refused_at_once_and_left_whole(out, capsys):
    out.write_text("id,model\n1,a\n", encoding="utf-8")
    with pytest.raises(SystemExit):
        command.main(["--out", str(out)])
    assert "it has other columns" in capsys.readouterr().err
    assert out.read_text(encoding="utf-8") == "id,model\n1,a\n"
