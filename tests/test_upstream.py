"""The review of upstream releases: its list of mirrored code, and what it takes for a change."""

from importlib import metadata

import pytest

from benchmarks.trainer_environment import ROOT, load_results
from benchmarks.upstream.__main__ import CHECKS, RUN_ON_A_CPU, main
from benchmarks.upstream.mirrors import MIRRORS, fingerprint, fingerprints, to_revisit
from vramfit.releases.behaviours import VERIFIED_THROUGH
from vramfit.releases.dates import RELEASES
from vramfit.releases.pins import TITLES

SOURCE = '''
class Loss:
    def forward(self, logits: Tensor) -> Tensor:
        """The mean."""
        if logits is None:
            raise ValueError("No logits")
        logger.warning("Slow")
        return logits.float().mean()  # upcast

    def other(self):
        return 1
'''


def test_every_file_that_is_named_exists():
    named = [f"src/vramfit/{file}" for files in MIRRORS.values() for file in files]
    named += [word for words in CHECKS.values() for word in words if word.startswith("tests/")]
    assert [file for file in named if not (ROOT / file).exists()] == []


def test_every_package_is_reviewed_from_a_verified_release():
    assert {*RELEASES, *TITLES} <= VERIFIED_THROUGH.keys() == MIRRORS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("package", RUN_ON_A_CPU)
def test_the_installed_release_has_all_that_is_mirrored(package):
    found = fingerprints(package, metadata.distribution(package).locate_file(""))
    missing = [name.partition("::")[2] for name, each in found.items() if each is None]
    # The tests' torch is older than the verified one, and lacks these.
    newer = {"torch": ["FSDPParamGroup._set_unsharded_grad_dtypes", "FSDPParam.unsharded_grad_dtype"]}
    assert missing == newer.get(package, [])


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("The mean.", "Reworded.", False),
        ("No logits", "Reworded", False),
        ("Slow", "Reworded", False),
        ("# upcast", "", False),
        (": Tensor", ": torch.Tensor", False),
        ("return 1", "return 2", False),
        (".float()", "", True),
        ("is None", "is not None", True),
        ("logits: Tensor", "logits: Tensor = None", True),
        ("def forward", "def renamed", True),
    ],
)
def test_only_a_change_of_code_changes_a_fingerprint(tmp_path, old, new, differs):
    (tmp_path / "old.py").write_text(SOURCE, encoding="utf-8")
    (tmp_path / "new.py").write_text(SOURCE.replace(old, new), encoding="utf-8")
    before, after = (fingerprint(tmp_path, f"{name}.py::Loss.forward") for name in ("old", "new"))
    assert before and (before != after) == differs


def test_trls_fused_head_is_caught():
    """Recorded by `python -m benchmarks.upstream trl --between 1.14.2 1.15.0 --record`."""
    recorded = load_results("upstream")
    changes = to_revisit("trl", recorded["trl 1.14.2"], recorded["trl 1.15.0"])
    assert "trl/trainer/sft_trainer.py::SFTTrainer.compute_loss changed" in changes["peak_model/objectives/losses.py"]
    assert "trl/trainer/utils.py::add_fused_lm_head is new" in changes["peak_model/objectives/losses.py"]
    assert "peak_model/objectives/orpo.py" not in changes


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("return x.clone()", 1)])
def test_the_command_names_the_file_to_revisit(tmp_path, monkeypatch, capsys, body, status):
    for release, last in (("1.0", "pass"), ("2.0", body)):
        folder = tmp_path / f"cut-cross-entropy-{release}" / "cut_cross_entropy"
        folder.mkdir(parents=True)
        (folder / "cce.py").write_text("class LinearCrossEntropyFunction: pass", encoding="utf-8")
        (folder / "cce_backward.py").write_text(f"def cce_backward_kernel(x): {last}", encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["", "cut-cross-entropy", "--between", "1.0", "2.0", "--folder", str(tmp_path)])
    assert main() == status
    assert ("src/vramfit/peak_model/kernels/lean_losses.py" in capsys.readouterr().out) == bool(status)
