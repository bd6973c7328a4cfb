"""python -m benchmarks.axolotl_reference FOLDER [--only PART ...]

Installs Axolotl in FOLDER, asks it, and rewrites benchmarks/results/axolotl.json. tests/trainers/test_axolotl.py
holds vramfit to that.
"""

import argparse
import sys

from benchmarks.axolotl_reference.environment import PINS, RELEASE, ask
from benchmarks.axolotl_reference.files import BODIES, keys_of
from benchmarks.axolotl_reference.matrix import COMMON, LOADED, MODELS, OLDER, TRAINED
from benchmarks.trainer_environment import RESULTS, load_results, save_results

_OLDER_RELEASE = "0.19.0"
_PARTS = ("schema", "refusals", "models")


def _questions(part, release):
    if part == "schema":
        return {"keys": ("schema",)}
    if part == "refusals":
        return {body: ("validate", keys_of(body), 2) for body in BODIES}
    return {
        name: ("load", MODELS[model], COMMON | keys, name in TRAINED and release == RELEASE)
        for name, (model, keys) in (TRAINED | LOADED).items()
        if release == RELEASE or name in OLDER
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()
    results = load_results("axolotl") if (RESULTS / "axolotl.json").exists() else {}
    results["environment"] = {"libraries": PINS}
    faults = {}
    for release in (RELEASE, _OLDER_RELEASE):
        asked = {(part, name): each for part in arguments.only for name, each in _questions(part, release).items()}
        answers = ask(arguments.folder, release, asked)
        for part in arguments.only:
            results[f"{part} {release}"] = {name: answer for (of, name), answer in answers.items() if of == part}
        faults |= {
            name: each["failed"] for name, each in answers.items() if isinstance(each, dict) and "failed" in each
        }
    save_results("axolotl", results)
    sys.exit("\n".join(f"{name}: {fault}" for name, fault in faults.items()) or None)


if __name__ == "__main__":
    main()
