"""`explain --engine trace` for an 8B model against `import torch`, and its cached repeat against the peak model.

    python -m benchmarks.trace_speed [--rounds N] [--cpu-time]

The commands take turns, and each round starts with an empty cache. Exits 1 if a bar is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile

from benchmarks.speed import run_once
from vramfit.trace.cache import VARIABLE
from vramfit.units import GIB, format_bytes

EXPLAIN = ["-m", "vramfit", "explain", "meta-llama/Llama-3.1-8B", "--gpu", "4090", "--engine"]
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "first trace": [*EXPLAIN, "trace"],
    "cached repeat": [*EXPLAIN, "trace"],
    "peak model": [*EXPLAIN, "model"],
}
# A command, what it is timed against, and the most that it may take as a multiple of that.
BARS = (("first trace", "import torch", 15), ("cached repeat", "peak model", 1))
MOST_RSS_BYTES = 2 * GIB


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    runs = {name: [] for name in COMMANDS}
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            os.environ[VARIABLE] = folder
            for name in ("import torch", "first trace", *("cached repeat", "peak model") * 3):
                runs[name].append(run_once(COMMANDS[name], arguments.cpu_time))
    seconds = {name: statistics.median(time for time, _ in each) for name, each in runs.items()}
    rss_bytes = {name: max(size for _, size in each) for name, each in runs.items()}
    for name in COMMANDS:
        print(f"{name:14} {seconds[name]:6.2f} s  {format_bytes(rss_bytes[name]):>10}")
    met = rss_bytes["first trace"] < MOST_RSS_BYTES
    for name, baseline, bar in BARS:
        ratio = seconds[name] / seconds[baseline]
        met &= ratio <= bar
        print(f"{name}: {ratio:.2f}× {baseline}; the bar is {bar}×")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
