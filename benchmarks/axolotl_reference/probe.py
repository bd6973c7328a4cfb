"""Runs in Axolotl's own environment: `python -m benchmarks.axolotl_reference.probe REQUEST ANSWER`."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_INSIDE = "benchmarks.axolotl_reference.inside"


def _answer(question):
    name, *arguments = question
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            return getattr(sys.modules[_INSIDE], name)(*arguments)
        except Exception:
            return {"failed": traceback.format_exc()}


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    os.environ |= {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
    sys.path.insert(0, request["package"])
    importlib.import_module(_INSIDE)
    gc.freeze()  # Axolotl collects garbage often, and would walk all that was imported each time
    # Axolotl patches the libraries for good, so each question gets a process of its own.
    answers = []
    for question in request["questions"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # whose workers may start their own
            answers.append(pool.submit(_answer, question).result())
    Path(sys.argv[2]).write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
