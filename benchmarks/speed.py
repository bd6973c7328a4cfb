"""Whole commands, timed against importing the libraries that any such tool needs.

    python -m benchmarks.speed [--rounds N] [--rows N] [--seed N] [--only TEXT] [--trainer-files] [--cpu-time]

The commands take turns, so that a change in the machine's load touches them all alike. Exits 1 if one is over
its limit.
"""

import argparse
import compileall
import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import vramfit
from benchmarks.trainer_files import FOLDER, launch_words, training_files
from vramfit.units import MIB

BASELINE = ["-c", "import typer, rich.table, marshmallow_dataclass"]
MOST_RSS_BYTES = 200 * MIB
BATCH_ROWS, BATCH_BAR = 1000, 60
# Each command's words, and the most that it may take as a multiple of the baseline.
COMMANDS = {
    "explain, Gemma 2B in 8 GiB": ("explain google/gemma_2b --test-set-gpu-mem-capacity 8GiB", 3.3),
    "explain, Llama 3.1 8B on a T4": ("explain meta-llama/Llama-3.1-8B --gpu T4 -r 16 -s 2048 --trainer trl", 3.3),
    "explain, Llama 3.1 70B on an H100": ("explain meta-llama/Llama-3.1-70B --gpu H100", 3.3),
    "plan, Gemma 2B in 8 GiB": ("google/gemma_2b --test-set-gpu-mem-capacity 8GiB", 6),
    "plan, Llama 3.1 70B on an H100": ("meta-llama/Llama-3.1-70B --gpu H100", 9),
    "plan, Llama 3.1 8B on a 4090": ("meta-llama/Llama-3.1-8B --gpu 4090", 6),
    "explain, Qwen3.5 9B with an image": ("explain Qwen/Qwen3.5-9B --gpu H100 --images 1 --image-size 512", 3.3),
    "explain, GRPO": ("explain Qwen/Qwen3-1.7B --gpu H100 --task grpo", 3.3),
    "what a 3090 trains": ("--gpu 3090", 12),
    "compare, Llama 3.1 8B": ("compare meta-llama/Llama-3.1-8B", 6),
    "plan, Qwen3 30B-A3B under transformers 4": ("Qwen/Qwen3-30B-A3B --gpu H100 --versions transformers=4.57", 20),
}
_EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
CHECK_BAR = 5
CHECKS = {
    "check, a TRL file that fits": ("trl.yaml", "--gpu H100"),
    "check, a Python script": ("train.py", "--gpu T4"),
    "check, the same on a T4, with fixes": ("trl.yaml", "--gpu T4"),
    "check, an Axolotl file that needs several changes": ("axolotl.yaml", "--gpu 4080"),
    "check, LLaMA-Factory under ZeRO-2, with fixes": ("llamafactory.yaml", "--gpu L4 --gpus 4"),
}
_CHOICES = {
    "model": [
        *("google/gemma_2b", "google/gemma_7b", "google/gemma-2-27b", "meta-llama/Llama-3.1-8B"),
        *("meta-llama/Llama-3.1-70B", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "Qwen/Qwen2.5-7B", "Qwen/Qwen3-8B"),
    ],
    "gpu": ["T4", "RTX 4090", "A100-80GB", "H100"],
    "method": ["qlora", "qlora", "lora", "full"],
    "lora_r": [4, 8, 16, 32, 64, 128],
    "sequence_len": [128, 256, 512, 1000, 2048, 4096],
    "batch_size": [1, 2, 3, 4, 8, 16],
    "optimizer": ["adamw_torch", "adamw_torch_fused", "paged_adamw_8bit"],
    "checkpointing": ["true", "false"],
    "trainer": ["transformers", "trl"],
}


def write_varied_rows(path: Path, count: int, seed: int = 0) -> None:
    """Every column is drawn on its own, so few rows share more than their model."""
    chance = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(_CHOICES))
        writer.writeheader()
        for _ in range(count):
            row = {column: chance.choice(choices) for column, choices in _CHOICES.items()}
            writer.writerow(row | {"lora_r": ""} if row["method"] == "full" else row)


def run_once(arguments: list[str], cpu_time: bool = False) -> tuple[float, int]:
    """Seconds, and the most memory that any one of its processes held."""
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = usage.ru_utime + usage.ru_stime if cpu_time else time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read().decode()
    if process.returncode not in (0, 1) or "Traceback" in said:
        sys.exit(f"{' '.join(arguments)} failed:\n{said[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9, help="runs of each quick command; batch gets a third as many")
    parser.add_argument("--rows", type=int, default=BATCH_ROWS, help="rows for batch; 0 leaves it out")
    parser.add_argument("--seed", type=int, default=0, help="draws other rows for batch")
    parser.add_argument("--only", default="", help="time only the commands whose name holds this")
    parser.add_argument("--trainer-files", action="store_true", help="also check each of the trainers' own examples")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()

    commands = {name: (["-m", "vramfit", *words.split()], bar) for name, (words, bar) in COMMANDS.items()}
    checks = {name: [str(_EXAMPLES / file), *words.split()] for name, (file, words) in CHECKS.items()}
    if options.trainer_files:
        checks |= {
            f"check, {path.name}": [str(path), "--gpu", "L4", *launch_words(path)] for path in training_files(FOLDER)
        }
    commands |= {name: (["-m", "vramfit", "check", *words], CHECK_BAR) for name, words in checks.items()}
    commands = {name: command for name, command in commands.items() if options.only in name}
    # As pip does on installing a wheel; a checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(Path(vramfit.__file__).parent, quiet=1)
    for arguments in (BASELINE, *(arguments for arguments, _ in commands.values())):
        run_once(arguments)  # fills the file cache
    baselines = []
    runs: dict[str, list[tuple[float, int]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        batch, rows = f"batch, {options.rows:,} varied rows", Path(folder, "rows.csv")
        if options.rows and options.only in batch:
            write_varied_rows(rows, options.rows, options.seed)
            bar = BATCH_BAR * options.rows / BATCH_ROWS
            commands[batch] = ["-m", "vramfit", "batch", str(rows), "--format", "json"], bar
        for round in range(options.rounds):
            for name, (arguments, _) in commands.items():
                if name != batch or round % 3 == 0:
                    baselines.append(run_once(BASELINE, options.cpu_time)[0])
                    runs.setdefault(name, []).append(run_once(arguments, options.cpu_time))

    baseline = statistics.median(baselines)
    print(f"Baseline: {baseline * 1000:.0f} ms. Medians; Python {sys.version.split()[0]}, {os.cpu_count()} cores.\n")
    print("| Command | Time | Over the baseline | Peak RSS |\n|---|---:|---:|---:|")
    missed = []
    for name, (_, bar) in commands.items():
        seconds, rss = statistics.median(each[0] for each in runs[name]), max(each[1] for each in runs[name])
        met = seconds <= bar * baseline and (name == batch or rss < MOST_RSS_BYTES)
        missed += [] if met else [f"{name} (limit {bar:g}×)"]
        figures = f"{seconds:.2f} s | {seconds / baseline:.1f}× | {rss / MIB:.0f} MiB"
        print(f"| {name} | {figures} |")
    print(*(f"\nOver: {each}" for each in missed))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
