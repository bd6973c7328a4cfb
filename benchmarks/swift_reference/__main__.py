"""python -m benchmarks.swift_reference [FOLDER]

With a folder, installs ms-swift there, puts every case to it and saves the results. Then, or without one, compares
vramfit's step peaks with the saved ones.
"""

import sys

from benchmarks.llamafactory_reference.compare import real_peak_bytes, step_peak_bytes, tiny_models
from benchmarks.swift_reference import cases
from benchmarks.trainer_environment import environment, load_results, run_in, save_results
from vramfit.options.declared import parse_options
from vramfit.readers.training_file import open_training_file

_PACKAGES = ("ms-swift==4.6.0", "bitsandbytes==0.51.0", "msgspec")  # its GRPO imports the last


def record(folder):
    runs = {name: (cases.command_of(changes), cases.file_text(changes)) for name, changes in cases.RUNS.items()}
    request = {"models": cases.MODELS, "words": cases.WORDS, "runs": runs}
    save_results("swift", run_in(environment(folder, _PACKAGES), "benchmarks.swift_reference.inside", request))


def job_of(folder, changes, versions):
    path = folder / "train.yaml"
    path.write_text(cases.file_text(changes), encoding="utf-8")
    named = " ".join(f"{package}={version}" for package, version in versions.items())
    return open_training_file(path, parse_options({"gpu": "A100-80GB", "versions": named, "padded": False})).job


def report():
    results = load_results("swift")
    print(f"{'Run':36}{'Measured':>12}{'Predicted':>12}")
    with tiny_models() as folder:
        for name, real in results["runs"].items():
            if name in cases.WITHOUT_PEAK:
                continue
            job = job_of(folder, cases.RUNS[name], results["versions"])
            predicted, measured = step_peak_bytes(job), real_peak_bytes(job, real)
            print(f"{name:36}{measured:12,}{predicted:12,}{predicted / measured - 1:+8.1%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    report()
