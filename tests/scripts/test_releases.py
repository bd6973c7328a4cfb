"""A script or a training file is estimated under the releases that it was written for."""

import inspect
import json
from importlib import import_module, metadata
from pathlib import Path

import pytest

from tests.scripts.conftest import MODEL, SFT
from vramfit.releases.accepted import Use, _table, needs_of, required_by
from vramfit.releases.behaviours import VERIFIED_THROUGH
from vramfit.releases.dates import numbers_of, release_of
from vramfit.releases.requirements import wanted
from vramfit.releases.versions import NEWEST, parse_versions
from vramfit.releases.written_for import written_for

OLD = f"""\
from transformers import TrainingArguments
from trl import SFTTrainer
SFTTrainer("{MODEL}", TrainingArguments("out"), tokenizer=words, max_seq_length=2048).train()
"""
PLAIN = f'from trl import SFTTrainer\nSFTTrainer("{MODEL}").train()\n'
LOCK = 'version = 1\n[[package]]\nname = "trl"\nversion = "0.17.0"\ndependencies = [{ name = "peft" }]\n'


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": each} for each in cells]})


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def releases(outcome, *libraries):
    return tuple(outcome.json["run"]["versions"][each] for each in libraries)


def chosen(trainer="trl", path="train.py", named=None):
    return written_for(named and parse_versions(named), trainer, Path(path))


@pytest.fixture
def install(monkeypatch, tmp_path):
    def call(**packages):
        for name, version in packages.items():
            folder = f"env/lib/python3.12/site-packages/{name}-{version}.dist-info"
            save(f"{folder}/METADATA", f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
        monkeypatch.delenv("VRAMFIT_VERSIONS")

    return call


def test_old_keywords_take_the_newest_releases_that_accept_them(check):
    outcome = check(OLD)
    assert releases(outcome, "trl", "transformers") == ("0.12", "4.46")
    assert (outcome.json["run"]["loss"], outcome.json["run"]["sequence_len"]) == ("full", 2048)
    assert "trl for SFTTrainer(max_seq_length=)" in outcome.json["versions_reason"]
    assert not outcome.json["uncertain"]
    assert [each["place"] for each in outcome.json["settings"] if each["option"] == "sequence_len"] == ["line 3"]


def test_an_old_trl_is_not_offered_offloading(check):
    assert "has no --activation-offload" in check(OLD, "--activation-offload true").err


@pytest.mark.parametrize(
    ("line", "library", "release"),
    [
        ("from trl import DataCollatorForCompletionOnlyLM", "trl", "0.19"),
        ("from transformers import AdamW", "transformers", "4.49"),
        ("from transformers.deepspeed import HfDeepSpeedConfig", "transformers", "4.45"),
        ("import trl; trl.SFTConfig(**{'max_seq_length': 5})", "trl", "0.19"),
        ("import trl; trl.SFTConfig(evaluation_strategy='no')", "transformers", "4.50"),
        ("try:\n    from transformers import AdamW\nexcept ImportError:\n    pass", "transformers", None),
        ("if False:\n    from transformers import AdamW", "transformers", None),
        ("import unsloth, trl; trl.SFTConfig(max_seq_length=5)", "trl", None),
    ],
)
def test_imports_and_keywords(check, line, library, release):
    assert releases(check(f"{line}\n{PLAIN}"), library) == (release or getattr(NEWEST, library),)


@pytest.mark.parametrize("named", ["trl=1.20", "latest"])
def test_named_releases_that_cannot_run_it_are_kept_and_doubted(check, named):
    outcome = check(OLD, f"--versions {named}")
    assert (outcome.code, releases(outcome, "trl")) == (1, (parse_versions(named).trl,))
    assert "train.py, line 3: the script cannot run under trl 1.2" in outcome.out
    assert "--versions trl=0.12" in outcome.out


def test_naming_torch_leaves_the_rest_to_the_script(check):
    assert releases(check(OLD, "--versions torch=2.13"), "torch", "trl") == ("2.13", "0.12")


def test_installed_releases_come_before_the_projects(check, install):
    install(transformers="5.27.0", trl="1.20.0")
    save("requirements.txt", "trl==0.17.0")
    outcome = check(SFT)
    assert releases(outcome, "trl") == ("1.20.0",)
    assert "requirements.txt asks for trl==0.17.0" in outcome.out
    assert "cannot run under trl 1.20.0" in str(check(OLD).json["uncertain"])


@pytest.mark.parametrize(("asked", "trl"), [("trl>=0.20", "1.20.0"), ("trl<0.20", "0.19")])
def test_pip_replaces_only_what_does_not_satisfy_it(check, install, asked, trl):
    install(transformers="5.27.0", trl="1.20.0")
    assert releases(check(notebook(f"!pip install '{asked}'", SFT), name="a.ipynb"), "trl") == (trl,)


def test_installing_a_lesser_library_keeps_the_others(check, install):
    install(transformers="5.27.0", trl="1.20.0", peft="0.22.0")
    outcome = check(notebook("!pip install peft==0.21.0", SFT), name="a.ipynb")
    assert releases(outcome, "trl", "peft") == ("1.20.0", "0.21.0")


def test_a_trainer_that_is_not_installed_brings_its_own_libraries(install):
    install(transformers="5.27.0")
    save("requirements.txt", "axolotl==0.18.0")
    assert chosen("axolotl").versions.transformers == "5.14.1"


def test_whatever_is_chosen_has_the_keyword_and_installs_together():
    for owner, rows in _table()["names"].items():
        for names in rows.values() if owner.endswith("()") else ():
            choice = written_for(None, "trl", Path("a.py"), uses=[Use(owner[:-2], names.split()[0], "")])
            assert not choice.doubts + choice.warnings
            for (each,) in (wanted(line, "") for line in required_by("trl", choice.versions.trl)):
                version = choice.versions.packages()[each.package]
                assert each.releases.contains(".".join(map(str, numbers_of(version)))), (owner, names)


def test_ranges_install_together(check):
    """TRL 0.18 and 0.19 need transformers 4.50 or later."""
    outcome = check(notebook('!pip install "trl<0.20" "transformers<4.50"', SFT), name="a.ipynb")
    assert releases(outcome, "trl", "transformers") == ("0.17", "4.49")
    assert "from a.ipynb, cell 1, line 1" in outcome.json["versions_reason"]


def test_a_notebook_installs_its_requirements(check):
    save("pins.txt", "trl==0.15.2\ntransformers==4.49.0\n")
    outcome = check(notebook("!pip install -r pins.txt", PLAIN), name="a.ipynb")
    assert releases(outcome, "trl", "transformers") == ("0.15.2", "4.49.0")


def test_keywords_narrow_a_range_and_doubt_a_pin(check):
    save("requirements.txt", "trl>=0.9")
    assert releases(check(OLD), "trl") == ("0.12",)
    save("requirements.txt", "trl==1.20.0")
    assert "cannot run under trl 1.20.0" in str(check(OLD).json["uncertain"])


@pytest.mark.parametrize(
    ("name", "text", "trl"),
    [
        ("uv.lock", LOCK, "0.17.0"),
        ("poetry.lock", LOCK.replace("\n", "\r\n"), "0.17.0"),
        ("requirements.txt", "\ufeffTRL[peft] == 0.17.0 \\\n  --hash=sha256:00  # why\n", "0.17.0"),
        ("requirements.txt", "-r requirements.txt\ntrl>=0.12,<0.18,!=0.17.*", "0.16"),
        ("requirements.txt", "trl<0.15.2", "0.15.1"),
        ("requirements.txt", "trl==0.9.6; sys_platform == 'darwin'\ntrl~=0.17.0", "0.17"),
        ("requirements.txt", "trl>=0.12\ntrl ??", NEWEST.trl),
        ("requirements-train.txt", "trl==0.17.0.dev0", "0.17.0"),
        ("requirements-docs.txt", "trl==0.17.0", NEWEST.trl),
        ("pyproject.toml", '[project]\ndependencies = ["trl<=0.17.0"]', "0.17.0"),
        ("pyproject.toml", '[project.optional-dependencies]\ntrain = ["trl<0.18"]', "0.17"),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntrl = { version = "^0.17.0" }', "0.17"),
        ("environment.yml", "dependencies:\n- conda-forge::trl=0.17=py_0", "0.17"),
        ("environment.yml", "dependencies:\n- pip:\n  - trl==0.17.0", "0.17.0"),
    ],
)
def test_project_files(name, text, trl):
    save(name, text)
    assert chosen(path="src/train.py").versions.trl == trl


def test_a_lock_comes_first_and_the_repository_ends_the_search():
    save("uv.lock", LOCK)
    save("requirements.txt", "trl==0.20.0")
    assert chosen().versions.reason.startswith("trl from uv.lock")
    save("other/.git/HEAD", "")
    assert chosen(path="other/train.py").versions == NEWEST
    assert chosen(named="trl=1.6").versions == parse_versions("trl=1.6")


@pytest.mark.parametrize("name", ["pyproject.toml", "environment.yml"])
def test_a_broken_file_is_named(name):
    save(name, "[project")
    assert chosen().warnings == [f"{name} could not be read, so its releases are not used."]


def test_a_release_too_old_to_model_is_a_doubt(check):
    save("requirements.txt", "trl==0.4.7")
    assert "trl 0.4.7 is older than any" in str(check(PLAIN).json["uncertain"])


def test_a_training_file_takes_its_projects_releases(check):
    save("requirements.txt", "trl==0.17.0")
    assert releases(check(f"model_name_or_path: {MODEL}\ndataset_name: a", name="a.yaml"), "trl") == ("0.17.0",)


def test_a_trainer_with_pins_follows_only_a_project_that_asks_for_it():
    save("requirements.txt", "transformers==4.46.3")
    assert not chosen("axolotl").versions.request.inferred
    save("requirements.txt", "axolotl[deepspeed]<0.19")
    assert chosen("axolotl").versions.packages().items() >= {"axolotl": "0.18.0", "trl": "1.8.0"}.items()


def test_the_table_reaches_the_verified_releases():
    for library, requires in _table()["requires"].items():
        assert max(map(release_of, requires)) >= release_of(VERIFIED_THROUGH[library])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["trl.SFTTrainer", "trl.SFTConfig", "trl.DPOConfig", "transformers.Trainer"])
def test_the_table_agrees_with_the_installed_signatures(path):
    library, name = path.split(".")
    real = inspect.signature(getattr(import_module(library), name)).parameters
    listed = {word for names in _table()["names"][f"{path}()"].values() for word in names.split()}
    for keyword in listed | real.keys():
        needs = needs_of(Use(path, keyword, ""))
        assert all(each.is_met_by(metadata.version(each.library)) for each in needs) == (keyword in real), keyword
