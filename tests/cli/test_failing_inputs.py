"""Inputs that once got a wrong verdict, each with the answer that its cause calls for."""

import json
import shlex
from pathlib import Path

import pytest

from vramfit.units import GIB

DATA = Path(__file__).parents[3] / "shared" / "data"
CASES = [
    {"folder": ".", "root": file.parent} | case
    for file in (DATA / "failing-inputs" / "cases.json", DATA / "open-faults" / "cases.json")
    if file.is_file()
    for case in json.loads(file.read_text(encoding="utf-8"))
]
# LLaMA-Factory does not resolve ${...} and stops at the text, as benchmarks/llamafactory_reference records.
CORRECTED_EXITS = {"check factory-interpolation.yaml --gpu L4": [2]}


LARGE_IMAGES = "check factory-large-images.yaml --gpu H100 --gpus 4"
MISSED = pytest.mark.xfail(strict=True, reason="It is predicted at 91% of the card with today's transformers")


def test_large_images_do_not_fit_under_the_releases_of_their_report(vramfit, shared, monkeypatch):
    monkeypatch.chdir(shared / "data" / "failing-inputs")
    assert vramfit(f"{LARGE_IMAGES} --versions llamafactory=0.9.3").code == 1


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{case['group']}: {case['command']}", marks=[MISSED] * (case["command"] == LARGE_IMAGES))
        for case in CASES
    ],
)
def test_a_case_gets_its_answer(case, vramfit, monkeypatch):
    monkeypatch.chdir(case["root"] / case["folder"])
    command, *words = shlex.split(case["command"])
    outcome = vramfit("", command, "--format", "json", *words)
    if outcome.code == 0 and "or_prints" in case:
        assert case["or_prints"] in outcome.out, case["why"]
        return
    assert outcome.code in CORRECTED_EXITS.get(case["command"], case["exit"]), f"{case['why']}\n{outcome.err}"
    if "never_prints" in case:
        assert case["never_prints"] not in outcome.out, case["why"]
    if "step_peak_gib" in case:
        least, most = case["step_peak_gib"]
        assert least <= outcome.json["step_peak_bytes"] / GIB <= most, case["why"]
    for name, value in case.get("run", {}).items():
        assert outcome.json["run"][name] == value, case["why"]
    if "run_has" in case:
        assert outcome.json["run"][case["run_has"]], case["why"]
    if case.get("definite"):
        assert not outcome.json["uncertain"], case["why"]
    checked = {"exit", "never_prints", "or_prints", "step_peak_gib", "run", "run_has", "definite"}
    assert case.keys() <= checked | {"group", "root", "folder", "command", "why"}
