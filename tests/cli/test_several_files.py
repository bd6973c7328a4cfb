"""`check` over several files, as a pre-commit hook and a CI job call it."""

import csv
import shlex
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
SMALL, LARGE = (ROOT / "docs" / "examples" / name for name in ("train.py", "trl.yaml"))


def test_the_worst_file_decides(vramfit):
    assert (vramfit("check --gpu T4", SMALL).code, vramfit("check --gpu T4", LARGE).code) == (0, 1)
    outcome = vramfit("check --gpu T4 --format json", LARGE, SMALL)
    assert (outcome.code, outcome.json["place"]) == (1, str(LARGE))
    assert [each["verdict"] for each in outcome.json["runs"]] == ["oom", "fits"]


def test_a_bad_file_hides_no_other_answer(vramfit):
    outcome = vramfit("check --gpu T4 absent.yaml", SMALL)
    assert outcome.code == 2 and "absent.yaml" in outcome.err and "Fits." in outcome.out


def test_a_fix_is_written_for_one_file_only(vramfit):
    outcome = vramfit("check --gpu T4 --write fixed.yaml", LARGE, SMALL)
    assert outcome.code == 2 and "--write is for one file" in outcome.err and not Path("fixed.yaml").exists()


def test_the_hook_runs_as_pre_commit_calls_it(vramfit):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text(encoding="utf-8"))
    program, *words = shlex.split(hook["entry"])
    assert (program, vramfit("", *words, "--gpu", "H100", SMALL, LARGE).code) == ("vramfit", 0)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    files = {"train.py": SMALL.read_text(), "configs/big.yaml": LARGE.read_text()}
    files |= {"plot.py": "print('train loss')\n", "ci.yaml": "on: push\n", ".venv/train.py": SMALL.read_text()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_folder_gives_a_line_for_each_file_that_trains(vramfit, project, monkeypatch):
    monkeypatch.chdir(project)
    outcome = vramfit("check . --gpu T4")
    summary = [line.split()[:2] for line in outcome.out.partition("1 of 2 files fit")[2].strip().splitlines()]
    assert (outcome.code, summary) == (1, [["configs/big.yaml", "Does"], ["train.py", "Fits."]])


def test_json_and_csv_name_each_file_and_each_error(vramfit, project, monkeypatch):
    monkeypatch.chdir(project)
    Path("broken.yaml").write_text("base_model: [\ndatasets: []\n")
    found = vramfit("check . --gpu T4 --format json").json
    assert [each["file"] for each in (*found["runs"], *found["errors"])] == [
        "configs/big.yaml",
        "train.py",
        "broken.yaml",
    ]
    rows = list(csv.DictReader(vramfit("check . --gpu T4 --format csv").out.splitlines()))
    assert [(row["file"], row["verdict"], bool(row["error"])) for row in rows[1:]] == [
        ("train.py", "fits", False),
        ("broken.yaml", "", True),
    ]


def test_a_folder_without_training_does_not_pass(vramfit, tmp_path):
    (tmp_path / "empty").mkdir()
    outcome = vramfit("check --gpu T4", tmp_path / "empty")
    assert outcome.code == 2 and "holds no file that starts training" in outcome.err


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("run.yaml", "model_name_or_path: Qwen/Qwen3-8B\nnum_generations: 8\n", 1),
        ("run.yml", '"model_name_or_path": Qwen/Qwen3-8B\n', 1),
        ("run.json", '{\n  "model_name_or_path": "Qwen/Qwen3-8B",\n  "learning_rate": 1e-5\n}', 1),
        ("broken.yaml", "base_model: [a\n", 2),
        ("chat.yaml", "model_name_or_path: Qwen/Qwen3-8B\ntemplate: qwen3\ninfer_backend: vllm\n", 0),
        ("merge.yaml", "model_name_or_path: Qwen/Qwen3-8B\nexport_dir: merged\n", 0),
        ("results.json", '{"model_name_or_path": "Qwen/Qwen3-8B", "accuracy": 0.5}', 0),
        ("own.yaml", "model:\n  name: Qwen/Qwen3-8B\n", 0),
    ],
)
def test_a_folder_passes_only_if_each_training_file_does(vramfit, name, text, code):
    Path("train.py").write_text(SMALL.read_text())
    Path(name).write_text(text)
    outcome = vramfit("check . --gpu T4 --format csv")
    assert (outcome.code, name in outcome.out) == (code, bool(code))
