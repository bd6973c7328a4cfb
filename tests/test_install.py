"""Installing as a newcomer does, into a clean environment, and planning from outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.install import failures

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("install")  # one environment serves them all


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's files, with the README's first command run in it."""
    folder = tmp_path_factory.mktemp("install") / "checkout"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__"))
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "All", cwd=folder)
    command = re.search(r"```sh\n(.*)", (ROOT / "README.md").read_text(encoding="utf-8"))[1]
    assert "Launch it" in run("bash", "-c", command.replace("python3", sys.executable), cwd=folder)
    return folder


def test_planning_installs_no_torch_and_the_tracer_says_what_to_install(checkout, tmp_path):
    tools = checkout / ".venv" / "bin"
    assert not re.search("^torch", run(tools / "pip", "freeze", cwd=tmp_path), re.MULTILINE)
    words = [tools / "vramfit", "explain", "google/gemma_2b", "--gpu", "T4", "--engine", "trace"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "[trace]" in done.stderr


def test_a_data_set_is_tokenized_by_the_releases_that_a_new_user_gets(checkout, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "rows.jsonl").write_text('{"text": "a b a"}')
    options = "explain google/gemma_2b --gpu T4 --dataset rows.jsonl --tokenizer . --format json"
    found = json.loads(run(checkout / ".venv" / "bin" / "vramfit", *options.split(), cwd=tmp_path))
    assert found["dataset"]["tokens"] == 3


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installed_copy_carries_all_its_data(checkout, tmp_path, source):
    tools = checkout / ".venv" / "bin"
    run(tools / "pip", "uninstall", "-qy", "vramfit-planner", cwd=tmp_path)
    if source == "wheel":
        run(tools / "pip", "wheel", "-q", "--no-deps", checkout, cwd=tmp_path)
    run(tools / "pip", "install", "-q", next(tmp_path.glob("*.whl"), f"git+{checkout.as_uri()}"), cwd=tmp_path)

    words = "google/gemma_7b.json --lora-embed False --batch-size 2 --format json --html plan.html"
    words += " --sort utilization --num-configs 50"
    assert len(json.loads(run(tools / "vramfit", *words.split(), "--gpu", "RTX 4090", cwd=tmp_path))["configs"]) == 50
    run(tools / "vramfit", "check", checkout / "docs" / "examples" / "trl.yaml", "--gpu", "H100", cwd=tmp_path)
    run(tools / "python", "-c", "import vramfit.configurator.app", cwd=tmp_path)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    (package,) = (checkout / ".venv").glob("lib/*/site-packages/vramfit")
    assert files(checkout / "src" / "vramfit") <= files(package)
    assert files(checkout / "model_details") == files(package / "model_details")


@pytest.mark.slow
@pytest.mark.parametrize("releases", ["lowest", "axolotl"])
def test_it_runs_on_the_lowest_releases_and_beside_axolotl(releases):
    assert failures(releases)[0] == []
