"""Finds releases newer than those that vramfit is verified through, and says what to revisit.

    python -m benchmarks.upstream [PACKAGE ...] [--check NAME ...]
    python -m benchmarks.upstream trl --between 1.14.2 1.15.0 [--record]

For each newer release, it compares the syntax trees of the code in mirrors.yaml. Those that run on a CPU are then
installed over the `test` extra, in an environment of their own, and the checks run there. C++ and CUDA sources are not
in the wheels, so torch's choice of attention kernel and its workspaces must still be read.

Exits 1 if anything is to be revisited, fails, or could not be fetched.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from benchmarks.trainer_environment import ROOT, save_results
from benchmarks.upstream.mirrors import MIRRORS, fingerprints, to_revisit
from benchmarks.upstream.packages import newest_release, python_with, source_of
from vramfit.releases.behaviours import VERIFIED_THROUGH

RUN_ON_A_CPU = ("torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "deepspeed")
_TESTS = ("pytest", "-q", "-m", "")  # the slow ones too
CHECKS = {
    "agreement": (*_TESTS, "tests/peak_model/test_agreement.py"),
    "trainers": (*_TESTS, "tests/trace/test_real_trainer.py", "tests/peak_model/test_references.py"),
    "keys": (*_TESTS, "tests/trainers/test_trl.py", "tests/scripts"),
    "models": (*_TESTS, "tests/models/test_against_transformers.py"),
    "sharding": (*_TESTS, "tests/peak_model/test_sharding.py"),
    "zero2": ("benchmarks.zero", "2"),
    "zero3": ("benchmarks.zero", "3"),
}


def is_unchanged(package, old, new, folder, record=False):
    found = {release: fingerprints(package, source_of(package, release, folder)) for release in (old, new)}
    if record:
        save_results("upstream", {f"{package} {release}": each for release, each in found.items()})
    files = to_revisit(package, found[old], found[new])
    print(f"{package} {old} to {new}: {len(found[new])} definitions compared, {len(files)} files to revisit")
    for file, changes in files.items():
        print(f"  src/vramfit/{file}", *changes, sep="\n      ", flush=True)
    return not files


def passes(python, check):
    print(f"Checking {check}", flush=True)
    return subprocess.run([python, "-m", *CHECKS[check]], cwd=ROOT).returncode == 0


def review(packages, checks, folder):
    """What needs attention. One package that cannot be fetched does not hide the others."""
    problems, runnable = [], {}
    for package in packages:
        verified = VERIFIED_THROUGH[package]
        try:
            newest = newest_release(package)
            if Version(newest) <= Version(verified):
                print(f"{package} {verified} is the newest")
                continue
            if not is_unchanged(package, verified, newest, folder):
                problems.append(f"{package} {newest} changes mirrored code")
        except subprocess.CalledProcessError as error:
            print(error.stdout, error.stderr, file=sys.stderr)
            problems.append(f"{package} could not be fetched")
            continue
        if package in RUN_ON_A_CPU:
            runnable[package] = newest
    if runnable:
        python = python_with(runnable, folder)
        problems += [f"the {check} check fails" for check in checks if not passes(python, check)]
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", nargs="*", default=list(MIRRORS), metavar="PACKAGE")
    parser.add_argument("--check", action="append", choices=list(CHECKS), help="run only these")
    parser.add_argument("--between", nargs=2, metavar=("OLD", "NEW"), help="only compare these releases' code")
    parser.add_argument("--record", action="store_true", help="keep that comparison in benchmarks/results")
    parser.add_argument("--folder", type=Path, default=ROOT / ".upstream", help="where releases are installed")
    options = parser.parse_args()
    if unknown := [each for each in options.packages if each not in MIRRORS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MIRRORS)}")
    if (options.between or options.record) and not (options.between and len(options.packages) == 1):
        parser.error("name one package, and --between its two releases")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if options.between:
            return 0 if is_unchanged(*options.packages, *options.between, folder, options.record) else 1
        problems = review(options.packages, options.check or CHECKS, folder)
    except subprocess.CalledProcessError as error:
        return f"pip failed:\n{error.stdout}{error.stderr}"
    print(*(problems or ["Nothing to revisit. Move VERIFIED_THROUGH up to any newer release above."]), sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
