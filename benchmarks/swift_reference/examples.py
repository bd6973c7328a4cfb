"""python -m benchmarks.swift_reference.examples CHECKOUT

What `check` says of each script under examples/train of ms-swift's repository that starts sft, pt or rlhf, on an H100.
"""

import io
import json
import os
import re
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from vramfit.cli.main import run

_TRAINS = re.compile(r"(?m)^[^#\n]*\bswift (sft|pt|rlhf)\b")
# By the words of the refusal. The first two lie outside vramfit's scope under any trainer.
_REFUSALS = {
    "other objective": "marks the run as",
    "unknown model": "--model overrides",
}


def answer(script):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = run(["check", str(script), "--gpu", "H100", "--format", "json"])
    if code == 2:
        said = " ".join((err.getvalue() or out.getvalue()).split())
        return next((kind for kind, words in _REFUSALS.items() if words in said), "refused"), said
    found, _ = json.JSONDecoder().raw_decode(out.getvalue())
    found = found[0] if isinstance(found, list) else found
    doubts = " ".join(found["uncertain"])
    return "not certain" if doubts and found["verdict"] == "tight" else "verdict", doubts


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    scripts = [each for each in sorted(Path("examples/train").rglob("*.sh")) if _TRAINS.search(each.read_text())]
    answers = {each: answer(each) for each in scripts}
    for script, (kind, why) in answers.items():
        print(f"{kind:16}{script} {why[:240]}")
    print(len(answers), dict(Counter(kind for kind, _ in answers.values())))
