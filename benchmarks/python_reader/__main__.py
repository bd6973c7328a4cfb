"""python -m benchmarks.python_reader [SEEDS [FIRST]]"""

import sys

from benchmarks.python_reader.compare import compare
from benchmarks.python_reader.programs import program
from vramfit.errors import VramfitError

count, first = (int(each) for each in [*sys.argv[1:], *["2000", "0"][len(sys.argv) - 1 :]])
known = unknown = refused = wrong = 0
for seed in range(first, first + count):
    try:
        outcome = compare(program(seed))
    except VramfitError:
        refused += 1
        continue
    known, unknown, wrong = known + outcome.known, unknown + outcome.unknown, wrong + bool(outcome.wrong)
    if outcome.wrong:
        print(f"Seed {seed}: ran, and was not allowed for: {outcome.wrong[:3]}")
print(f"{count:,} programs, {refused} refused at a limit, {wrong} misread.")
print(f"{known / (known + unknown):.1%} of {known + unknown:,} recorded settings were read, and the rest are unknown.")
sys.exit(bool(wrong))
