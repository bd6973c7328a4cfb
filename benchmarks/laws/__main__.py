"""Tries the laws on seeded runs, and exits 1 if any run breaks one or crashes.

python -m benchmarks.laws [--runs 5000] [--seed FIRST]
"""

import argparse
import gc
import sys
import time
import traceback

from benchmarks.laws.check import broken_laws
from benchmarks.laws.runs import draw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    arguments = parser.parse_args()
    estimated = refused = failed = 0
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        run = None
        gc.collect()
        gc.freeze()  # or each collection would walk all of torch and transformers
        try:
            run = draw(seed)
            refused += run.refused
            broken = broken_laws(run.job)
            estimated += 1
        except Exception:
            broken = [f"crash: {traceback.format_exc(limit=-2)}"]
        if broken:
            failed += 1
            print(f"seed {seed}: {run and run.job.model.name} {run and run.options}", *broken, sep="\n  ", flush=True)
    print(
        f"{estimated:,} runs estimated in {time.process_time():.0f} s of CPU time, and {refused:,} sets of options "
        f"refused on the way. {failed:,} broke a law or crashed."
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
