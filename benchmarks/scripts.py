"""How many of other projects' entry points get a definite verdict with no option but --gpu, and which are misread.

python -m benchmarks.scripts FOLDER [--entries CSV] [--gpu NAME] [--only REGEX]

Each row of the CSV has `repo`, a checkout under FOLDER, and `path`, a file in it. Where `true_settings` holds a JSON
object of options, the run is compared with it. A row whose `cause` says that no reader could answer it offline is
counted apart. Without a CSV, FOLDER is one checkout, and each script that trains a built-in model counts.
"""

import argparse
import csv
import io
import json
import os
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from vramfit.cli.main import run

_UNANSWERABLE = ("undetermined", "other framework", "Hub id")
_OUTSIDE = re.compile("starts no training|is not modelled|not in the catalog|not a built-in")
_SHOWN = ("method", "dtype", "batch_size", "sequence_len", "grad_accum", "eval_batch_size", "checkpointing", "loss")


def checked(checkout, path, gpu):
    """The answer of `check`, or the text of its refusal."""
    out, err = io.StringIO(), io.StringIO()
    words = ["check", path, "--gpu", gpu, "--format", "json"]
    os.chdir(checkout)
    with redirect_stdout(out), redirect_stderr(err):
        run(words)
    answer = json.loads(out.getvalue() or "{}")
    return answer if "verdict" in answer else " ".join(err.getvalue().split())


def differences(read, truth):
    def unordered(value):
        return sorted(value) if isinstance(value, list) else value

    return [
        f"{name} is read as {read[name]}, and labelled {value}"
        for name, value in truth.items()
        if unordered(read[name]) != unordered(value)
    ]


def outcome_of(row, checkouts, gpu):
    """The kind of outcome, and what there is to say of it."""
    answer = checked(checkouts / row["repo"], row["path"], gpu)
    if isinstance(answer, str):
        return "refused", [answer]
    if answer["uncertain"] and answer["verdict"] != "oom":
        return "not certain", answer["uncertain"]
    read = ", ".join(f"{name}={answer['run'][name]}" for name in _SHOWN)
    wrong = differences(answer["run"], json.loads(row.get("true_settings") or "{}"))
    return "definite, but differs" if wrong else "definite", [f"{answer['verdict']}: {answer['model']}, {read}", *wrong]


def rows_of(folder, entries):
    if entries:
        return csv.DictReader(entries.read_text(encoding="utf-8").splitlines())
    paths = (each for each in sorted(folder.rglob("*")) if each.suffix in (".py", ".ipynb", ".sh"))
    return [{"repo": ".", "path": str(each.relative_to(folder))} for each in paths]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--entries", type=Path)
    parser.add_argument("--gpu", default="A100-80GB")
    parser.add_argument("--only", default="", help="a regular expression for a file's name, or an entry's repo/path")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    counts, checkouts = Counter(), arguments.folder.resolve()
    for row in rows_of(checkouts, arguments.entries):
        name = f"{row['repo']}/{row['path']}" if arguments.entries else Path(row["path"]).name
        if re.search(arguments.only, name):
            kind, remarks = outcome_of(row, checkouts, arguments.gpu)
            is_counted = not row.get("cause", "").startswith(_UNANSWERABLE)
            is_counted &= bool(arguments.entries) or not (kind == "refused" and _OUTSIDE.search(remarks[0]))
            counts[kind] += is_counted
            print(f"{name}: {kind}{'' if is_counted else ' (counted apart)'}", *remarks, sep="\n    ", flush=True)
    print(f"Of {counts.total()} that can be answered offline: {dict(+counts)}")


if __name__ == "__main__":
    main()
