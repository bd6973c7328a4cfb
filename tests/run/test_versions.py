from dataclasses import fields
from pathlib import Path

import pytest

import vramfit
from vramfit import VramfitError, estimate
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.releases.pins import TITLES, trainer_releases
from vramfit.releases.versions import NEWEST, parse_versions, versions_for
from vramfit.units import GIB


def test_an_unnamed_library_takes_the_release_of_the_same_time():
    assert (
        str(parse_versions("transformers=4.48")) == "torch=2.5 transformers=4.48 peft=0.14 trl=0.13 bitsandbytes=0.45 "
        "accelerate=1.2 deepspeed=0.16 liger=0.8"
    )


@pytest.mark.parametrize("written", ["trl==0.13.0", "TRL=v0.13.0", "trl=0.13.0.dev0", {"trl": "0.13.0"}])
def test_pins_as_people_write_them(written):
    assert parse_versions(written).trl == "0.13.0"


def test_installed_reads_package_metadata():
    import transformers

    assert parse_versions("installed").transformers == transformers.__version__


def test_a_future_release_is_the_newest_known_with_a_notice():
    future = parse_versions("transformers=9.1")
    assert behaviours_of(future) == behaviours_of(NEWEST)
    assert "newer than any release" in future.notices()[0]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("transformers=4.30", "oldest known is 4.40"),
        ("tranformers=4.48", "transformers"),
        ("trl=1", "minor version"),
        ("installed,latest", "contradict"),
        ("axolotl=0.4", "oldest known is 0.5"),
        ("trl=0.13 trl=0.14", "named twice"),
    ],
)
def test_bad_pins(written, message):
    with pytest.raises(VramfitError, match=message):
        estimate("google/gemma_2b", versions=written)


@pytest.mark.parametrize(("trl", "loss"), [("1.6", "full"), ("1.7", "chunked"), ("1.14", "chunked"), ("1.15", "fused")])
def test_trl_chooses_its_loss_by_release(trl, loss):
    assert estimate("google/gemma_2b", gpu="T4", trainer="trl", versions=f"trl={trl}").run.loss == loss


@pytest.mark.parametrize(
    ("trl", "kbit_prep", "adapter_dtype"),
    [("0.8", "norms", "bf16"), ("0.13", "norms", "fp32"), ("0.26", "none", "bf16")],
)
def test_trl_prepares_a_quantized_model_by_release(trl, kbit_prep, adapter_dtype):
    run = estimate("google/gemma_2b", gpu="L4", trainer="trl", versions=f"trl={trl}").run
    assert (run.kbit_prep, run.adapter_dtype) == (kbit_prep, adapter_dtype)


def test_gemma_2_lost_sdpa_in_transformers_5_21():
    runs = [estimate("google/gemma-2-2b", gpu="L4", versions=f"transformers={each}").run for each in ("5.20", "5.21")]
    assert [run.attention for run in runs] == ["sdpa", "eager"]


def test_trl_pads_to_128_tokens_only_where_cudnn_attends():
    def peak(gpu, length):
        return estimate("Qwen/Qwen3-8B", gpu=gpu, trainer="trl", sequence_len=length).step_peak_bytes

    assert peak("H100", 4000) == peak("H100", 4096) > GIB
    assert peak("A100-80GB", 4000) < peak("A100-80GB", 4096)


def test_every_behaviour_is_read_somewhere():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(vramfit.__file__).parent.rglob("*.py"))
    assert [each.name for each in fields(Behaviours) if f".{each.name}" not in source] == []


@pytest.mark.parametrize(
    ("trainer", "written", "expected"),
    [
        ("axolotl", "latest", "axolotl=0.21.0 torch=2.14 transformers=5.20.1 trl=1.14.1 accelerate=1.15.0"),
        ("axolotl", "axolotl=0.19", "torch=2.13.0 transformers=5.16.1 peft=0.20.0 trl=1.9.0 deepspeed=0.18"),
        ("axolotl", "transformers=5.14", "axolotl=0.18.0 torch=2.12.1"),
        ("axolotl", "torch=2.13", "axolotl=0.21.0"),
        ("llamafactory", "latest", "llamafactory=0.9.5 transformers=5.6.0 peft=0.18.1 accelerate=1.11.0"),
        ("llamafactory", "transformers=4.46", "llamafactory=0.9.1 peft=0.12.0 trl=0.9.6"),
        ("llamafactory", "transformers=4.49", "llamafactory=0.9.2"),
        ("llamafactory", "LLaMA-Factory=0.9.3,axolotl=0.19", "transformers=4.52.4"),
        ("trl", "axolotl=0.19", "trl=1.9.0"),
    ],
)
def test_a_trainer_and_its_libraries_go_together(trainer, written, expected):
    found = versions_for(parse_versions(written), trainer)
    assert set(expected.split()) <= set(str(found).split()) and found.notices() == []
    assert found.pinning_trainer == (None if trainer == "trl" else trainer)
    assert versions_for(found, trainer) is found
    assert versions_for(parse_versions(str(found)), trainer) == found


@pytest.mark.parametrize("trainer", TITLES)
def test_every_release_of_a_trainer_takes_the_libraries_that_it_brings(trainer):
    for release in trainer_releases(trainer):
        assert versions_for(parse_versions({trainer: release.version}), trainer).notices() == []


def test_another_trainer_gets_its_own_releases():
    assert versions_for(versions_for(None, "axolotl"), "trl") == NEWEST


def test_an_unknown_release_of_a_trainer_gets_a_notice():
    found = versions_for(parse_versions("llamafactory=0.9.6.dev0"), "llamafactory")
    assert found.notices() == ["vramfit does not know LLaMA-Factory 0.9.6, and treats it as 0.9.5."]


@pytest.mark.parametrize(
    ("trainer", "written", "liger"),
    [
        ("transformers", "transformers=5.3", "0.8"),
        ("transformers", "transformers=5.3 liger-kernel==0.7.0", "0.7.0"),
        ("axolotl", "axolotl=0.17", "0.7.0"),
        ("axolotl", "latest", "0.8.4"),
        ("llamafactory", "latest", "0.8"),
    ],
)
def test_liger_is_the_named_one_or_the_trainers_or_the_newest(trainer, written, liger):
    assert versions_for(parse_versions(written), trainer).liger == liger


def test_the_installed_liger_is_found_by_its_distributions_name(tmp_path, monkeypatch):
    for name, version in (("transformers", "5.27.1"), ("liger_kernel", "0.7.0")):
        folder = tmp_path / "lib" / "python3.11" / "site-packages" / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n", encoding="utf-8")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    found = parse_versions("installed")
    assert (found.liger, found.trl) == ("0.7.0", NEWEST.trl)


@pytest.mark.parametrize("package", [*NEWEST.packages(), "axolotl", "llamafactory"])
def test_an_unknown_major_release_is_a_doubt(package):
    trainer = package if package in TITLES else "trl"
    major, minor = versions_for(NEWEST, trainer).release(package)
    for version, is_doubted in ((f"{major + 1}.0", True), (f"{major}.{minor + 1}", False)):
        found = estimate("Qwen/Qwen3-0.6B", gpu="H100", trainer=trainer, versions=f"latest,{package}={version}")
        assert (found.verdict != "fits") == is_doubted
        assert any(f"{package} {version} is a major release" in each for each in found.uncertain) == is_doubted


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("torch=2.16.9", ["torch 2.16.9 is not yet verified, and is treated as 2.16.0."]),
        ("torch=2.16", []),
        ("torch=2.14 trl=1.21.9", ["trl 1.21.9 is not yet verified, and is treated as 1.21.0."]),
        ("torch=2.14 deepspeed=0.20.9", []),  # which this run does not use
    ],
)
def test_an_answer_names_each_release_that_is_not_verified(written, expected):
    found = estimate("Qwen/Qwen3-0.6B", gpu="L4", trainer="trl", versions=f"latest {written}")
    assert [each for each in found.warnings if "verified" in each] == expected
