"""Settings that reach a run by way of its environment or its project's files, each beside a harmless twin."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.scripts.test_side_effects import SIZED, fits
from tests.scripts.test_training import OPENING


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(f"{OPENING}import os\nsize = int(os.getenv('SIZE', 1)){SIZED}")
    Path("conf.py").write_text("size = 1")


def notebook(*cells):
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": each} for each in cells]})


@pytest.mark.parametrize(
    ("command", "code"),
    [
        *((each, 1) for each in ("checkout other", "pull", "switch other", "apply a.diff", "reset --hard", "stash")),
        *((each, 1) for each in ("-C . pull --rebase", "checkout -b new origin/other", "stash pop | tee log")),
        *((each, 0) for each in ("status", "checkout -b new", "stash list", "commit -m pull")),
    ],
)
def test_git_before_a_launch(check, command, code):
    assert check(f"git {command}\npython train.py", name="run.sh").code == code


def test_git_after_a_launch(check):
    assert check("python train.py\ngit pull", name="run.sh").code == 0


@pytest.mark.parametrize(("setting", "code"), [("size = 1", 0), ("from conf import size", 1)])
def test_git_in_python_changes_only_what_is_read_from_files(check, setting, code):
    assert check(notebook(OPENING, "!git pull", setting + SIZED), name="train.ipynb").code == code
    assert fits(f"{OPENING}import os\nos.system('git pull')\n{setting}{SIZED}") == (not code)


@pytest.mark.parametrize(
    "start",
    [
        "uv run --env-file .env",
        "docker run --env-file .env --env-file other.env image",
        "dotenv run --",
        "pipenv run",
        "#SBATCH --export=ALL,SIZE=%s\nsrun",
    ],
)
@pytest.mark.parametrize(("size", "code"), [("1", 0), ("4096", 1)])
def test_variables_that_a_wrapper_sets(check, start, size, code):
    Path(".env").write_text(f"# The batch\nSIZE={size}\n")
    Path("other.env").write_text("OTHER=1\n")
    assert check(f"{start.replace('%s', size)} python train.py", name="run.sh").code == code


@pytest.mark.parametrize("start", ["source absent.env;", "uv run --env-file absent.env"])
def test_a_file_of_variables_that_is_not_here(check, start):
    assert check(f"{start} python train.py", name="run.sh").code != 0


@pytest.mark.parametrize(("text", "is_small"), [("other = 4096", True), ("size = 4096", False)])
@pytest.mark.parametrize("magic", ["%run", "%run -i"])
def test_run_leaves_its_variables_in_the_notebook(check, magic, text, is_small):
    Path("more.py").write_text(text)
    assert (check(notebook(OPENING, "size = 1", f"{magic} more.py", SIZED), name="train.ipynb").code == 0) == is_small


@pytest.mark.parametrize(
    ("code", "small", "large"),
    [
        ("import os, environs\nenvirons.Env().%s()\nsize = int(os.getenv('SIZE', 1))", "dump", "read_env"),
        ("import conf, runpy\n%s('tweak.py')\nsize = conf.size", "print", "runpy.run_path"),
        (
            "c = {'n': 1}\nclass A:\n    def __init_subclass__(cls): c['n'] = cls.n\n"
            "class B(%s):\n    n = 64\nsize = c['n']",
            "object",
            "A",
        ),
        ("size = 1\nbank = torch.load('%s')", "small.pt", "large.pt"),
        ("size = 1\nbank = torch.load('%s')", "out/training_args.bin", "absent.pt"),
        ("size = 1\nbank = torch.load('large.pt', map_location='cpu').to(%s)", "torch.float16", "'cuda'"),
        ("import safetensors.torch\nsize = 1\nsafetensors.torch.load_file('large.pt', device='%s')", "cpu", "cuda"),
        ("import numpy\nsize = 1\nbank = torch.from_numpy(numpy.load('a.npy'))%s", "", ".cuda()"),
    ],
    ids=range(8),
)
def test_before_training(code, small, large):
    Path("small.pt").write_bytes(b"0")
    with Path("large.pt").open("wb") as file:
        file.truncate(2**30)
    assert [fits(OPENING + code % each + SIZED) for each in (small, large)] == [True, False]


@pytest.mark.parametrize(
    ("kept", "is_small"),
    [("loss.detach()", True), ("logits.detach().cpu()", True), ("logits.detach()", False), ("logits", False)],
)
def test_a_loop_that_keeps_its_logits(kept, is_small):
    loop = f"""
model.cuda()
optimizer, seen = torch.optim.AdamW(model.parameters()), []
for row in torch.utils.data.DataLoader(data, batch_size=1):
    batch = tok(row['q'], max_length=64, truncation=True, return_tensors='pt')
    output = model(**batch, labels=batch['input_ids'])
    output.loss.backward()
    optimizer.step()
    seen.append(output.{kept})
"""
    assert fits(OPENING + loop) == is_small


@pytest.mark.xfail(strict=True, reason="An archive is taken to hold data, and none of the project's files.")
def test_an_archive_that_is_unpacked_over_the_project(check):
    Path("newer.py").write_text(f"{OPENING}size = 4096{SIZED}")
    with tarfile.open("release.tgz", "w:gz") as archive:
        archive.add("newer.py", "train.py")
    assert check("tar xzf release.tgz\npython train.py", name="run.sh").code != 0
