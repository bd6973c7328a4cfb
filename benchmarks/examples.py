"""How many of a folder's training files get a verdict, offline and without torch, and why the others do not.

python -m benchmarks.examples FOLDER [--gpu NAME] [--versions LIST]

It exits 1 if any file crashes vramfit.
"""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.estimator import assess
from vramfit.options.declared import parse_options
from vramfit.readers.training_file import open_training_file


def outcome_of(path, options):
    """The verdict, `uncertain` for "Not certain", `crashed`, or the error."""
    try:
        estimate = assess(open_training_file(path, options).job)
    except VramfitError as error:
        return error
    except Exception:
        print(f"{path} crashes vramfit:", traceback.format_exc(), sep="\n")
        return "crashed"
    if estimate.uncertain and estimate.workings.survives:
        print(f"{path.name}: Not certain.", *estimate.uncertain)
        return "uncertain"
    return estimate.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu", default="H100-80GB")
    parser.add_argument("--versions", default="latest")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["torch"] = None
    counts, seconds = Counter(), {}
    for path in sorted(arguments.folder.rglob("*.y*ml")):
        start = time.perf_counter()
        outcome = outcome_of(path, parse_options({"gpu": arguments.gpu, "versions": arguments.versions}))
        seconds[path.name] = time.perf_counter() - start
        counts[outcome if isinstance(outcome, str) else "refused"] += 1
        if not isinstance(outcome, str):
            print(str(outcome).replace(f"{path.parent}{os.sep}", ""))
    answered = counts.total() - counts["refused"] - counts["crashed"]
    print(f"{answered} of {counts.total()} get a verdict: {dict(counts)}")
    print("Slowest:", *(f"{name} {seconds[name]:.1f} s" for name in sorted(seconds, key=seconds.get)[-3:]))
    sys.exit(counts["crashed"] > 0)


if __name__ == "__main__":
    main()
