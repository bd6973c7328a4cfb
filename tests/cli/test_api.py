"""`vramfit.check` for a file, and what an estimate prints and raises."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import vramfit as api

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.mark.parametrize(("name", "gpu"), [("trl.yaml", "H100"), ("trl.yaml", "T4"), ("train.py", "T4")])
def test_check_prints_the_commands_screen(name, gpu, vramfit):
    assert f"{api.check(EXAMPLES / name, gpu=gpu)}\n" == vramfit(f"check {EXAMPLES / name} --gpu {gpu}").out


def test_an_estimate_prints_the_screen_of_explain(vramfit):
    found = api.estimate("google/gemma_2b", gpu="T4", batch_size=8)
    assert f"{found}\n" == vramfit("explain google/gemma_2b --gpu T4 -b 8").out
    assert str(pickle.loads(pickle.dumps(found))).startswith("Estimate(")


def test_a_notebook_shows_the_screen():
    class Printer(list):
        text = list.append

    found, printer = api.plan("google/gemma_2b", gpu="T4").configs[0], Printer()
    found._repr_pretty_(printer, False)
    assert printer == [str(found)] and printer[0].startswith("Fits")


def test_require_raises_the_screen_unless_it_fits():
    fitting, large = (api.check(EXAMPLES / "trl.yaml", vram=size) for size in ("500GiB", "1GiB"))
    assert fitting.require() is fitting
    with pytest.raises(api.DoesNotFit) as raised:
        large.require()
    assert str(raised.value) == str(large)


def test_options_override_the_file():
    found = api.check(EXAMPLES / "trl.yaml", gpu="H100", model="google/gemma_2b", set="num_layers=2", batch_size=3)
    assert (found.workings.job.model.spec.num_layers, found.run.batch_size) == (2, 3)


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [("absent.yaml", {}, "absent.yaml"), (7, {}, "of the type int"), ("x.yaml", {"write": "y"}, "Unknown option")],
)
def test_bad_input_is_named(target, options, words):
    with pytest.raises(api.VramfitError, match=words):
        api.check(target, gpu="T4", **options)


def test_a_file_needs_no_torch():
    code = f"import sys, vramfit; str(vramfit.check({str(EXAMPLES / 'train.py')!r}, gpu='H100')); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "vramfit.report.brief" in done.stdout.split() and "torch" not in done.stdout.split()
