"""vramfit against what the real LLaMA-Factory did in benchmarks/llamafactory_reference."""

import pytest

from benchmarks.emitted import as_taken, questions_for
from benchmarks.llamafactory_reference import cases
from benchmarks.llamafactory_reference.compare import job_of, real_peak_bytes, step_peak_bytes, tiny_models
from benchmarks.trainer_environment import load_results, predicted_parameters
from tests.trainers import key_checks
from vramfit.trainers.common.key_lists import key_list, known_keys
from vramfit.trainers.llamafactory.checks import NOT_IN_5_6

RESULTS = load_results("llamafactory")
FINISHED = [name for name, found in RESULTS["runs"].items() if "error" not in found]
# The first is counted as full training, with a warning. The second needs the checkpoint of the run before it.
NOT_FOLLOWED = ("freeze", "resuming unasked")
# KTO is 16% to 28% high, and these reward runs 2%. Neither is explained.
TOO_HIGH = ("kto, lora", "kto, qlora", "kto, full", "reward, lora", "reward, qlora")
# These name their data on the command line as often as not, so they only get a warning.
WARNED_OF = ("evaluation without data", "do_eval without data")


@pytest.fixture(scope="module")
def job():
    with tiny_models() as folder:
        yield lambda changes: job_of(folder, changes, RESULTS["versions"])


@pytest.mark.parametrize("name", [name for name in FINISHED if name not in NOT_FOLLOWED])
def test_a_run_has_its_real_parameters_arguments_and_peak(request, job, name):
    real, ours = RESULTS["runs"][name], job(cases.RUNS[name])
    # A reward model's value head, of one row, is not counted.
    counted = {kind: names.replace(" summary summary.bias", "") for kind, names in real["parameters"].items()}
    assert predicted_parameters(ours) == counted
    assert {option: getattr(ours.run, option) for option in real["resolved"]} == real["resolved"]
    if "fp16" not in cases.RUNS[name]:  # accelerate has no fp16 autocast on a CPU
        ratio = step_peak_bytes(ours) / real_peak_bytes(ours, real)
        assert ratio >= 0.99
        if name in TOO_HIGH:
            request.applymarker(pytest.mark.xfail(strict=True, reason="estimated too high"))
        assert ratio <= 1.01


def test_a_file_is_refused_where_llamafactory_stops(job):
    errors = RESULTS["errors"] | {name: found.get("error") for name, found in RESULTS["runs"].items()}
    files = {name: changes for name, changes in (cases.FILES | cases.RUNS).items() if name not in WARNED_OF}
    assert [(name, errors[name]) for name in files if (job(files[name]) is None) != bool(errors[name])] == []


def test_llamafactory_took_every_emitted_file():
    """If a writer has changed, run `python -m benchmarks.emitted FOLDER`."""
    assert as_taken(questions_for("llamafactory=0.9.5")) == load_results("emitted")["llamafactory=0.9.5"]


def test_no_key_passes_in_silence(read):
    keys, schema = key_list("llamafactory"), set(RESULTS["fields"]["training"].split())
    assert keys.known | (known_keys("training_arguments") - set(NOT_IN_5_6.split())) == schema
    plain = read("llamafactory")
    assert key_checks.passed_in_silence([plain], keys.unmodelled) == []
    assert key_checks.not_harmless(plain, keys.harmless) == []
