"""AMD's cards: their names, their kernels, what is judged at its worst, and measuring one."""

import os
import sys
from types import SimpleNamespace

import pytest

from benchmarks.laws.runs import model_of
from benchmarks.measured import rows_in
from vramfit import estimate
from vramfit.cli.main import run
from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare
from vramfit.gpus import driver
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.gpus.cards import COMMON_CARDS, counted, find_card
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.run.doubts import doubts_of
from vramfit.run.kernels import cublas_workspace_bytes, sdpa_kernel
from vramfit.search.fixes.limits import smallest_card
from vramfit.units import GIB, MIB


def job_on(gpu, **options):
    return prepare(model_of("llama", 0), parse_options({"gpu": gpu, "sequence_len": 300, **options}))


@pytest.mark.parametrize(
    ("written", "name", "capability"),
    [
        ("AMD Instinct MI300X VF", "MI300X", (9, 4)),
        ("mi325x 256gb", "MI325X", (9, 4)),
        ("AMD Instinct MI355X", "MI355X", (9, 5)),
        ("AMD Instinct MI250X/MI250", "MI250X", (9, 0)),
        ("AMD Instinct MI210", "MI210", (9, 0)),
        ("Radeon RX 7900 XTX", "RX 7900 XTX", (11, 0)),
        ("7900xt", "RX 7900 XT", (11, 0)),
        ("rx9070xt", "RX 9070 XT", (12, 0)),
        ("AMD Radeon PRO W7900 Dual Slot", "PRO W7900", (11, 0)),
        ("w7900", "PRO W7900", (11, 0)),
        ("Ryzen AI Max+ 395", "Strix Halo", (11, 5)),
    ],
)
def test_names(written, name, capability):
    assert (find_card(written).name, find_card(written).capability) == (name, capability)


@pytest.mark.parametrize(
    ("written", "card", "count"),
    [("8xMI300X", "MI300X", 8), ("MI300Xx8", "MI300X", 8), ("2x7900XTX", "7900XTX", 2), ("7900XTX", "7900XTX", None)],
)
def test_counts(written, card, count):
    assert counted(written) == (card, count)


@pytest.mark.parametrize("name", ["M3 Max", "m2", "M4Pro", "Apple M1 Ultra", "MacBook Air", "mac studio", "mps"])
def test_a_mac_is_refused_by_name(name):
    with pytest.raises(VramfitError, match="is a Mac") as refusal:
        find_card(name)
    assert "--vram" not in str(refusal.value)


@pytest.mark.parametrize(("name", "advice"), [("RX 7800 XT", "one of its family"), ("Tesla M40", "another, give")])
def test_an_unknown_card_is_not_given_another_makers_kernels(name, advice):
    with pytest.raises(VramfitError, match=advice):
        find_card(name)


@pytest.mark.parametrize(
    ("gpu", "torch", "call", "kernel"),
    [
        ("MI300X", "2.16", {}, "flash"),  # its capability is a Hopper's, which would get cuDNN
        ("MI300X", "2.16", {"masked": True}, "efficient"),
        ("MI300X", "2.16", {"dtype": "fp32", "grouped": True}, "math"),
        ("MI300X", "2.16", {"uneven": True}, "efficient"),
        ("MI300X", "2.9", {"uneven": True}, "math"),
        ("MI300X", "2.9", {"head_size": 512}, "math"),
        ("9070XT", "2.16", {"head_size": 224, "grouped": True}, "math"),
        ("MI50", "2.16", {}, "math"),
    ],
)
def test_attention_kernels(gpu, torch, call, kernel):
    plain = {"dtype": "bf16", "head_size": 128, "masked": False, "grouped": False, "dropout": False}
    assert sdpa_kernel(job_on(gpu, versions=f"torch={torch}"), **plain | call) == kernel


def test_cards_of_one_capability_do_not_share_a_timeline():
    hopper, cdna = (assess(job_on(gpu, attention="eager", method="full")) for gpu in ("H100", "MI210"))
    assert cdna.step_peak_bytes - hopper.step_peak_bytes == 2 * 76 * MIB
    assert cublas_workspace_bytes(job_on("MI300X")) == (128 + 76) * MIB


@pytest.mark.parametrize(("gpu", "version"), [("MI300X", 3), ("MI355X", 4), ("MI50", 2)])
def test_flash_attention_that_cannot_run_is_refused(gpu, version):
    with pytest.raises(VramfitError, match="is not one"):
        job_on(gpu, attention=f"flash_attention_{version}")


@pytest.mark.parametrize(
    ("gpu", "options", "doubts"),
    [
        ("MI300X", {}, []),
        ("7900XTX", {}, []),
        ("7900XTX", {"versions": "torch=2.9"}, ["aotriton"]),
        ("MI300X", {"expandable_segments": True}, ["expandable_segments"]),
        ("MI300X", {"gpus": 8}, ["rccl"]),
        ("MI250X", {"gpus": 8}, []),
        ("H100", {"gpus": 8, "expandable_segments": True}, []),
    ],
)
def test_what_is_unclear_is_judged_at_its_worst(gpu, options, doubts):
    found = assess(job := job_on(gpu, **options))
    assert [doubt.about for doubt in doubts_of(job)] == doubts
    assert (found.verdict, len(found.assumed_worst)) == ("fits", len(doubts))


def test_a_run_that_needs_fused_attention_is_not_certain_in_an_older_build():
    options = {"gpu": "7900XTX", "versions": "torch=2.9", "sequence_len": 16384, "loss": "liger"}
    doubted, waived = (estimate("Qwen/Qwen3-0.6B", **options, **more) for more in ({}, {"harmless": "aotriton"}))
    assert doubted.verdict != "fits" == waived.verdict
    assert "AOTRITON_ENABLE_EXPERIMENTAL" in doubted.uncertain[0]


def test_formats_whose_kernels_were_not_read_are_not_certain():
    assert [(each.about, each.worst) for each in doubts_of(job_on("MI300X", quant="gptq"))] == [("quant", None)]


def test_rccl_takes_more_than_nccl():
    assert assess(job_on("MI250X", gpus=2)).driver_bytes == GIB > assess(job_on("H100", gpus=2)).driver_bytes


def test_a_step_is_timed_only_where_the_rates_have_a_source():
    assert assess(job_on("MI300X")).step_seconds > 0
    assert assess(job_on("7900XTX")).step_seconds is None


def test_the_default_comparison_stays_with_nvidia():
    assert not any(find_card(name).target for name in COMMON_CARDS)


def chip(name, target, total_mib, used_mib, hip_id):
    info = {"market_name": name, "target_graphics_version": target}
    return SimpleNamespace(info=info, memory={"vram_total": total_mib, "vram_used": used_mib}, ids={"hip_id": hip_id})


@pytest.fixture
def machine(monkeypatch):
    """amdsmi is the driver's own binding, and cannot be imported without it."""
    devices = [chip("AMD Radeon Graphics", "gfx1036", 2048, 0, 1), chip("Radeon RX 7900 XTX", "gfx1100", 24560, 900, 0)]
    amdsmi = SimpleNamespace(
        AmdSmiException=LookupError,
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: devices,
        amdsmi_get_gpu_enumeration_info=lambda device: device.ids,
        amdsmi_get_gpu_asic_info=lambda device: device.info,
        amdsmi_get_gpu_vram_usage=lambda device: device.memory,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(driver, "_AMD_DEVICE_FILE", os.devnull)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    return devices


def measure():
    return capacity_for.__wrapped__(None, None)


def test_amdsmi_measures_hips_first_card(machine):
    found = measure()
    assert (found.target, found.capability, found.held_by_others_bytes) == ("gfx1100", (11, 0), 900 * MIB)
    assert found.free_bytes == (24560 - 900) * MIB - find_card("7900XTX").context_bytes


@pytest.mark.parametrize(
    ("visible", "target"),
    [
        ({"HIP": "1"}, "gfx1036"),
        ({"CUDA": "1"}, "gfx1036"),
        ({"ROCR": "1"}, "gfx1036"),
        ({"ROCR": "1,0", "HIP": "1"}, "gfx1100"),
        ({"HIP": "-1,0"}, ""),
        ({"HIP": ""}, ""),
    ],
)
def test_visible_devices(machine, monkeypatch, visible, target):
    for name, value in visible.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert measure().target == target


def test_a_card_of_no_known_kind_is_not_taken_for_nvidias(machine):
    machine[:] = [chip("0x74b9", "gfxffffffff", 1024, 0, 0)]
    with pytest.raises(VramfitError, match="what kind of card"):
        measure()


def test_torch_for_rocm_is_believed_over_amdsmi(machine, monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (100 * GIB, 192 * GIB))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "AMD Instinct MI300X")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 4))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(gcnArchName="gfx942:xnack-"))
    found = measure()
    assert (found.target, found.free_bytes) == ("gfx942", 100 * GIB - find_card("MI300X").context_bytes)


def test_the_runs_on_an_mi50():
    """With the card named, so that its record chooses the attention kernel and the workspaces."""
    rows = [row for row in rows_in("kernel-runs.csv") if row["id"].startswith("mi50")]
    given = [name for name in RUN_OPTIONS if name not in ("attention", "test_set_gpu_mem_capacity")]
    found = [estimate(row["model"], gpu="MI50", **{name: row[name] for name in given if row.get(name)}) for row in rows]
    assert [each.verdict for each in found] == ["tight", "tight", "oom", "oom", "oom"]
    errors = [found[at].step_peak_bytes / int(rows[at]["measured_allocated_bytes"]) - 1 for at in (0, 1)]
    assert errors == pytest.approx([0.003, -0.036], abs=0.001)


def test_on_a_mac_a_plan_does_not_ask_for_its_memory(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(VramfitError, match="on a Mac") as refusal:
        Capacity("none", None).required_bytes()
    assert "--vram" not in str(refusal.value)


@pytest.mark.parametrize(("gpu", "larger"), [("RTX 4080", "RTX 4090"), ("9070XT", "RX 7900 XT")])
def test_a_larger_card_is_of_the_same_maker(gpu, larger):
    """An RX 7900 XT lies between NVIDIA's cards of 16 and 24 GB."""
    found = estimate("Qwen/Qwen3-8B", gpu=gpu, method="lora", sequence_len=256)
    job = found.workings.job

    def vary(change):
        return SimpleNamespace(job=prepare(job.model, {**job.given, **change}))

    card = find_card(smallest_card(found, vary))
    assert card.architecture.runtime == job.capacity.architecture.runtime
    assert card.free_bytes <= find_card(larger).free_bytes


def test_a_comparison_says_that_an_mi250x_is_two_gpus(capsys):
    assert run(["compare", "Qwen/Qwen3-0.6B", "--gpu", "L4,MI250X", "-s", "256", "-b", "1"]) == 0
    assert "An MI250X is two GPUs" in " ".join(capsys.readouterr().out.split())
