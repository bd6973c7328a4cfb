"""Every command gives the same verdict for a run that is in doubt, and none guesses at what it was asked."""

import json
from pathlib import Path

import pytest

MODEL = "Qwen/Qwen3-0.6B"
SMALL = "--gpu L4 -s 64 -b 1 -r 8 --padded"
FAILURE = (
    "CUDA out of memory. Tried to allocate 4.64 GiB. GPU 0 has a total capacity of 14.74 GiB of which 2.10 GiB is "
    "free. Of the allocated memory 12.21 GiB is allocated by PyTorch, and 305.12 MiB is reserved by PyTorch but "
    "unallocated."
)


@pytest.fixture
def doubted(tmp_path, monkeypatch):
    """An environment whose peft is too old to be modelled."""
    for package, release in {"transformers": "4.57.1", "peft": "0.4.0"}.items():
        folder = tmp_path / "env" / "lib" / "python3.12" / "site-packages" / f"{package}-{release}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {release}\n")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
    monkeypatch.delenv("VRAMFIT_VERSIONS")


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_a_doubt_reaches_the_report_the_page_and_the_emitted_file(vramfit, doubted, command):
    report = vramfit(f"{command} {MODEL} {SMALL} --html page.html")
    emitted = vramfit(f"{command} {MODEL} {SMALL} --emit python")
    assert report.code == emitted.code == 1
    for words in (report.prose, Path("page.html").read_text(), emitted.err):
        assert "Not certain." in words and "peft 0.4.0" in words and "Fits." not in words and "that fit" not in words


@pytest.mark.parametrize("output", ["csv", "json"])
def test_a_doubt_survives_round_trips(vramfit, doubted, output):
    saved = vramfit(f"explain {MODEL} {SMALL} --format {output}").out
    again = vramfit(f"batch - --format {output}", stdin=saved.encode()).out
    answer = vramfit("batch - --format json", stdin=again.encode()).json
    assert answer["verdict"] == "tight" and len(answer["uncertain"]) == 1 and "peft 0.4.0" in answer["uncertain"][0]
    assert "peft 0.4.0" in vramfit("batch -", stdin=saved.encode()).prose


def test_a_doubt_that_a_row_raises_again_is_said_once(vramfit, doubted):
    row = {"model": MODEL, "gpu": "L4", "sequence_len": 64}
    (own,) = vramfit("batch - --format json", stdin=json.dumps(row).encode()).json["uncertain"]
    row["uncertain"] = f"A key is not modelled. {own}"
    answer = vramfit("batch - --format json", stdin=json.dumps(row).encode()).json
    assert answer["uncertain"] == ["A key is not modelled. [--harmless uncertain]", own]


def test_a_run_that_failed_never_fits(vramfit):
    outcome = vramfit(f"explain {MODEL} --format json --oom", FAILURE)
    assert outcome.code == 1 and outcome.json["run"]["sequence_len"] == 8192 and "about 8,192 tokens" in outcome.err
    assert vramfit(f"explain {MODEL} -s 64 -b 1 --oom", FAILURE).code == 1
    assert vramfit(f"explain {MODEL} -s 64 --oom", FAILURE[:50]).code == 1


def test_a_failure_that_is_reproduced_may_fit_a_larger_card(vramfit):
    line = f"explain {MODEL} --test-set-gpu-mem-capacity 80GiB --format csv"
    assert [vramfit(f"{line} -b 1 -s {length} --oom", FAILURE).code for length in (8192, 64)] == [0, 1]


@pytest.mark.parametrize("lengths", ["32,768", "8,192", "2,500", "262,144", "512,16,384", "2,256"])
def test_lengths_that_could_be_thousands_are_refused(vramfit, lengths):
    outcome = vramfit(f"plan {MODEL} --gpu T4 -s {lengths}")
    assert outcome.code == 2 and "ambiguous" in outcome.err


def test_plain_lists_are_not_taken_for_thousands(vramfit):
    assert vramfit(f"plan {MODEL} --gpu T4 -s 64,128,512,768 -r 8,192 -b 1 --num-configs 1").code == 0


@pytest.mark.parametrize(
    "column",
    [
        *("model_max_length", "max_prompt_length", "config.max_length", "global_batch_size", "hidden_size"),
        *("sample_packing", "use_galore", "additional_target", "stage3_param_persistence_threshold"),
    ],
)
def test_a_column_that_is_a_trainers_memory_setting_is_refused(vramfit, column):
    outcome = vramfit("batch -", stdin=f"model,{column}\n{MODEL},1\n".encode())
    assert (outcome.code, outcome.out) == (2, "") and column in outcome.err


def test_columns_that_label_a_row_pass_through(vramfit):
    labels = "id,name,learning_rate,lr,seed,notes,owner,project,source,status,date,output_dir"
    assert vramfit("batch -", stdin=f"model,sequence_len,{labels}\n{MODEL},16\n".encode()).code == 0
