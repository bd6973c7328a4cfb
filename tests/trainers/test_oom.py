"""Pasted out-of-memory messages, and the public reports replayed."""

import json
from pathlib import Path

import pytest

from benchmarks.oom_reports import NOT_REPLAYED, REPORTS, misses, replayed
from vramfit.oom.message import parse_message
from vramfit.units import GIB, MIB

LINE = "explain meta-llama/Llama-3.2-1B --method lora -s 4096 -b 2 --oom -"
LOGITS = f"{2 * 4096 * 128256 * 4 / GIB:.2f} GiB"


def newer(request=LOGITS, free=1.0, allocated=12.9, idle=0.5, others=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacity of "
        f"14.56 GiB of which {free:.2f} GiB is free. {others}Including non-PyTorch memory, this process has "
        f"{allocated + idle + 0.16:.2f} GiB memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {idle * 1024:.2f} MiB is reserved by PyTorch but unallocated. If reserved but unallocated memory"
    )


_OLDER = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 14.56 GiB total capacity; 12.90 GiB"
_NEWER = newer("2.00 GiB")


@pytest.mark.parametrize(
    "text",
    [
        f"{_OLDER} already allocated; 1.00 GiB free; 512.00 MiB cached)",
        f"{_OLDER} already allocated; 1.00 GiB free; 13.40 GiB reserved in total by PyTorch) If reserved memory is >>",
        _NEWER,
        _NEWER.replace("capacity", "capacty"),
        _NEWER.replace("PyTorch, and", "PyTorch, with 22.00 MiB allocated in private pools (e.g., CUDA Graphs), and"),
        "Traceback:\n" + _NEWER.replace(" GiB ", "\r\n[rank1]: GiB ").replace("CUDA", "\x1b[31mCUDA\x1b[0m"),
        _NEWER + "\n" + newer("7.00 GiB", free=5),
    ],
    ids=["1.0", "1.4", "2.2", "2.1", "graphs", "wrapped", "two ranks"],
)
def test_every_wording_gives_the_same_figures(text):
    message = parse_message(text, "stdin")
    assert (message.requested_bytes, message.card) == (2 * GIB, "T4")
    assert (message.idle_bytes, message.capacity_bytes) == pytest.approx((512 * MIB, 14.4 * GIB), abs=2)


def test_a_memory_fraction_and_windows_limit_the_capacity():
    assert parse_message(_NEWER.replace("Of the", "10.00 GiB allowed; Of the"), "").capacity_bytes == 10 * GIB
    spilled = parse_message(newer(allocated=20).replace("1.00 GiB is free", "0 bytes is free"), "")
    assert spilled.capacity_bytes == spilled.total_bytes


def test_the_async_allocators_table():
    message = parse_message(
        "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 13.00 GiB\n"
        "Requested               : 2.00 GiB\nDevice limit            : 14.56 GiB\nFree (according to CUDA): 1.00 GiB\n",
        "stdin",
    )
    assert (message.requested_bytes, message.capacity_bytes, message.card) == (2 * GIB, 14 * GIB, "T4")


def test_windows_has_no_figure_for_the_process():
    assert parse_message(_NEWER.replace("13.56 GiB memory", "17179869184.00 GiB memory"), "").own_bytes is None


@pytest.mark.parametrize(("device", "reason"), [("MPS backend", "on a Mac"), ("XPU", "only CUDA and ROCm")])
def test_another_devices_error_is_refused(vramfit, device, reason):
    outcome = vramfit(LINE, stdin=newer().replace("CUDA", device).encode())
    assert outcome.code == 2 and reason in " ".join(outcome.err.split())


def test_a_hip_error_is_diagnosed_on_a_card_of_amds(vramfit):
    text = newer().replace("CUDA", "HIP")
    unknown, named = (vramfit(LINE, *more, stdin=text.encode()) for more in ([], ["--gpu", "9070xt"]))
    assert unknown.code == 2 and "from ROCm" in unknown.err
    assert named.code == 1 and "in 14.40 GiB" in named.prose


@pytest.mark.parametrize(("device", "card"), [("HIP", "RX 9070 XT"), ("CUDA", "P100")])
def test_a_size_finds_a_card_of_the_messages_own_maker(device, card):
    text = f"{device} out of memory. Tried to allocate 26.00 MiB. GPU 0 has a total capacity of 15.92 GiB of which"
    assert parse_message(text, "").card == card


def test_it_names_the_tensor_and_uses_the_capacity(vramfit):
    outcome = vramfit(LINE, "--verbose", stdin=newer().encode())
    assert outcome.code == 1 and "in 14.40 GiB" in outcome.prose and "taken to be a T4" in outcome.prose
    assert f"Request {LOGITS} is " in outcome.prose and "128256, fp32" in outcome.prose.partition("Request")[2][:90]
    assert "Not fragmentation" in outcome.prose and "expandable_segments:True" not in outcome.prose


@pytest.mark.parametrize(
    ("flags", "message", "causes"),
    [
        ("", newer(), ["too_large"]),
        ("-b 1", newer("1.96 GiB", 0.4, 8, 6), ["fragmentation"]),
        ("-b 1", newer("1.96 GiB", 0.4, 6, 0, "Process 7 has 8.00 GiB memory in use. "), ["other_processes"]),
        ("-b 1", newer("1.96 GiB", 0.4, 14, 0), ["unexplained"]),
    ],
    ids=range(4),
)
def test_the_causes_are_told_apart(vramfit, flags, message, causes):
    Path("train.log").write_text(message, encoding="utf-16")
    assert vramfit(f"{LINE} {flags} --oom train.log --format json").json["oom"]["causes"] == causes


def test_a_shorter_batch_a_shared_segment_and_a_stranger(vramfit):
    def said(request):
        return vramfit(LINE, stdin=newer(request).encode()).prose

    assert "It could be" in said("2.87 GiB") and "2 × 3003 × 128256" in said("2.87 GiB")
    assert "small tensors share" in said("20.00 MiB")
    assert "No tensor of this run has that size" in said("77.77 GiB")


def test_a_message_cut_short_still_names_the_tensor(vramfit):
    outcome = vramfit(
        f"{LINE} --gpu T4 --verbose", stdin=f"CUDA out of memory. Tried to allocate {LOGITS}. GPU ".encode()
    )
    assert "cut short" in outcome.prose and f"Request {LOGITS} is " in outcome.prose


def test_the_reported_fragmentation_is_seen(vramfit):
    """hiyouga/LlamaFactory#6800, on the text model of the same size."""
    message = newer("4.64 GiB", 2.2, 23.51, 5.51).replace("14.56", "31.74")
    line = "explain Qwen/Qwen2.5-7B --method lora --task dpo --trainer llamafactory -s 4096 --format json --oom -"
    found = vramfit(line, stdin=message.encode()).json["oom"]
    assert found["tensor"]["shape"][::2] == [2, 152064] and "fragmentation" in found["causes"]


@pytest.mark.parametrize(
    ("text", "words"), [("", "holds no"), ("RuntimeError: CUDA error: out of memory", "nvidia-smi")]
)
def test_other_text_is_refused(vramfit, text, words):
    outcome = vramfit(LINE, stdin=text.encode())
    assert outcome.code == 2 and words in outcome.err


def _case(report):
    marks = (
        [pytest.mark.xfail(reason=report.known_miss, strict=True, raises=AssertionError)] if report.known_miss else []
    )
    return pytest.param(report, id=report.name, marks=marks)


@pytest.mark.parametrize("report", [*map(_case, REPORTS)])
def test_a_public_report(report):
    assert misses(report, replayed(report)) == []


def test_every_public_report_is_replayed_or_listed(shared):
    reports = json.loads((shared / "data" / "oom-reports.json").read_text())
    assert sorted(each["id"] for each in reports) == sorted([*(each.name for each in REPORTS), *NOT_REPLAYED])


def traceback(*lines):
    frames = "".join(f'  File "/env/site-packages/some/file.py", line 7, in forward\n    {each}\n' for each in lines)
    return f"Traceback (most recent call last):\n{frames}"


UPCAST = traceback("hidden = self.mlp(hidden)", "loss = self.loss_function(logits=logits)", "logits = logits.float()")


def test_a_traceback_that_ends_in_logits_invents_no_batch_for_a_run_without_them(vramfit):
    paste = (UPCAST + newer("4.64 GiB")).encode()
    outcome = vramfit("explain Qwen/Qwen3-8B --trainer trl --oom -", stdin=paste)
    assert "ends in the logits, and nothing there has that size" in outcome.prose
    assert "batch 1 × 1,024 tokens" in outcome.prose and "mask" not in outcome.prose
    assert "1 × 8,192 is estimated" in vramfit("explain Qwen/Qwen3-8B --oom -", stdin=paste).prose


@pytest.mark.parametrize(
    ("line", "window", "label"),
    [
        ("logits = logits.float()", "central_activation", "logits"),
        ("return Variable._execution_engine.run_backward(", "central_autograd", "gradient"),
    ],
)
def test_the_frames_choose_among_tensors_of_one_size(vramfit, line, window, label):
    found = vramfit(f"{LINE} --format json", stdin=(traceback(line) + newer(allocated=5)).encode()).json["oom"]
    assert found["window"] == window and label in found["tensor"]["label"]
