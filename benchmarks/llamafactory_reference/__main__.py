"""python -m benchmarks.llamafactory_reference [FOLDER]

With a folder, installs LLaMA-Factory there, puts every case to it and saves the results. Then, or without one,
compares vramfit's step peaks with the saved ones.
"""

import sys

from benchmarks.llamafactory_reference import cases
from benchmarks.llamafactory_reference.compare import (
    job_of,
    real_peak_bytes,
    step_peak_bytes,
    tiny_models,
)
from benchmarks.llamafactory_reference.environment import interpreter
from benchmarks.trainer_environment import load_results, run_in, save_results


def record(folder):
    request = {
        "models": cases.MODELS,
        "words": cases.WORDS,
        "runs": {name: cases.file_text(changes) for name, changes in cases.RUNS.items()},
        "files": {name: cases.file_text(changes) for name, changes in cases.FILES.items()},
    }
    save_results("llamafactory", run_in(interpreter(folder), "benchmarks.llamafactory_reference.inside", request))


def report():
    results = load_results("llamafactory")
    print(f"{'Run':36}{'Measured':>12}{'Predicted':>12}")
    with tiny_models() as folder:
        for name, real in results["runs"].items():
            job, measured = job_of(folder, cases.RUNS[name], results["versions"]), real.get("step_peak_bytes")
            if job and measured:
                predicted, measured = step_peak_bytes(job), real_peak_bytes(job, real)
                print(f"{name:36}{measured:12,}{predicted:12,}{predicted / measured - 1:+8.1%}")
            else:
                print(f"{name:36}{real.get('error', 'runs')}; vramfit {'takes' if job else 'refuses'} it")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    report()
