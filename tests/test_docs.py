"""The README and each page of docs/, followed word for word."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[dm]*s/*.md")), ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
FENCE = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Installing is tested in test_install.py and by .ci/run, and the benchmarks are too slow for a test.
NOT_RUN = re.compile(r"pip install|python -m benchmarks")
# A verdict of "does not fit" is an answer. Python exits with 1 too when it cannot start vramfit, so the entry point
# leaves a mark when it has returned a code. Any other ending, even inside a pipe or a list, fails the page.
ENTRY = """
import sys
from vramfit.cli.main import run
code = run(sys.argv[2:])
if code in (0, 1):
    open(sys.argv[1], "w").close()
"""
PRELUDE = """
set -eo pipefail
vramfit() {
    local mark="$FAILURES.$BASHPID.$RANDOM"
    "$PYTHON" -c "$ENTRY" "$mark" "$@" && [ -e "$mark" ] || echo "vramfit $*" >> "$FAILURES"
}
"""


def blocks(page):
    return FENCE.findall(page.read_text(encoding="utf-8"))


def is_run(language, code):
    return language in ("sh", "python") and not NOT_RUN.search(code)


def follow(language, code, folder, python=sys.executable):
    failures = folder / "failures"
    environment = os.environ | {"PYTHON": python, "ENTRY": ENTRY, "FAILURES": str(failures)}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    command = ["bash", "-c", PRELUDE + code] if language == "sh" else [python, "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and not failures.exists(), f"{code}\n{done.stderr}"


@pytest.mark.parametrize("ending", ["exit 0", "exit 1", 'exec "$REAL" -S -E "$@"'])
def test_a_broken_interpreter_fails_a_page(ending, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{ending}\n")
    python.chmod(0o755)
    monkeypatch.setenv("REAL", sys.executable)
    with pytest.raises(AssertionError, match="vramfit gpus"):
        follow("sh", "vramfit gpus | cat\n", tmp_path, str(python))


@pytest.mark.parametrize("code", ["vramfit explain --no-such-option | cat\ntrue\n", "no-such-program\ntrue\n"])
def test_a_failure_before_the_last_line_fails_a_page(code, tmp_path):
    with pytest.raises(AssertionError, match="no-such"):
        follow("sh", code, tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(is_run(kind, code) for kind, _, code in blocks(page))], ids=lambda p: p.name
)
def test_the_commands_of_a_page_run(page, tmp_path):
    if " jq " in page.read_text(encoding="utf-8") and not shutil.which("jq"):
        pytest.skip("jq is not on PATH")
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    for language, file_name, code in blocks(page):
        if file_name:  # ```csv runs.csv
            (tmp_path / file_name).write_text(code, encoding="utf-8")
        elif is_run(language, code):
            follow(language, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [code for _, _, code in blocks(PAGES[0]) if "pytest" in code]
    assert command.strip() in (ROOT / ".ci" / "run").read_text(encoding="utf-8")


def test_the_readmes_picture_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "picture.py"))

    def words(svg):
        return re.findall(r">([^<>]+)</text>", svg)

    assert words(script["PICTURE"].read_text(encoding="utf-8")) == words(script["current_picture"]())
