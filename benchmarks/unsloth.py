"""Unsloth's estimates against the outputs saved in its notebooks, which give bounds and no error.

python -m benchmarks.unsloth
"""

import csv
from collections import Counter
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.vllm import vllm_weight_bytes
from vramfit.units import GIB

with (Path(__file__).parents[1] / "measurements" / "unsloth-runs.csv").open(encoding="utf-8") as file:
    ALL_ROWS = list(csv.DictReader(file))
ROWS = [row for row in ALL_ROWS if row["developed_on"] == "true"]
PUBLISHED_BYTES_PER_TOKEN = 227_541  # the slope of the table for Llama 3.1 8B in Unsloth's README, January 2025
_FEW_TOKENS = 32
_WEIGHTS_BAR = 0.03
_CHECKPOINTING = {"unsloth": "offloaded", "default": "true"}
# Until then, a name was swapped for a plain 4-bit repository.
_FIRST_DYNAMIC = (2025, 1)


def job_of(row, length=512):
    name, quantized = row["model"], row["load_in_4bit"] == "True"
    is_plain = tuple(map(int, row["unsloth"].split(".")[:2])) < _FIRST_DYNAMIC
    if quantized and "bnb-4bit" not in name and is_plain:
        name += "-bnb-4bit"
    options = {name: row[name] for name in ("gpu", "lora_r", "batch_size", "grad_accum")}
    options |= {"trainer": "unsloth", "method": "qlora" if quantized else "lora", "sequence_len": length}
    options |= {"checkpointing": _CHECKPOINTING.get(row["checkpointing"], row["checkpointing"])}
    return prepare(load_model(name), parse_options(options | {"versions": "latest"}))


def findings(row):
    """Errors are relative, and each bound is whether it holds."""
    job, found = job_of(row), {}
    # A dynamic checkpoint's size is taken from such a download, so only a plain one is a check.
    if row["downloaded_gb"] and job.format and not job.model.spec.dynamic:
        weights = stored_bytes(job, "bf16")
        found["weights"] = weights / (float(row["downloaded_gb"]) * 1e9) - 1
    if row["vllm_weights_gb"]:
        found["vLLM's weights"] = vllm_weight_bytes(job) / (float(row["vllm_weights_gb"]) * GIB) - 1
    if row["peak_reserved_gb"]:
        found["below the peak"] = assess(job_of(row, _FEW_TOKENS)).peak_bytes < float(row["peak_reserved_gb"]) * GIB
        found["not oom"] = assess(job).verdict != "oom"
    return found


def broken_bounds(found):
    holds = found | {
        "weights": abs(found.get("weights", 0)) < _WEIGHTS_BAR,
        "vLLM's weights": found.get("vLLM's weights", 0) > -_WEIGHTS_BAR,
    }
    return [name for name, held in holds.items() if not held]


def bytes_per_token():
    options = {"trainer": "unsloth", "gpu": "A100-80GB", "lora_r": 32, "versions": "latest"}
    model, lengths = load_model("meta-llama/Llama-3.1-8B"), (65536, 131072)
    short, long = (assess(prepare(model, parse_options(options | {"sequence_len": n}))).peak_bytes for n in lengths)
    return (long - short) / (lengths[1] - lengths[0])


def main():
    tally = Counter()
    for row in ALL_ROWS:
        try:
            found = findings(row)
        except VramfitError as error:
            outcome, words = "no estimate", [str(error)[:60]]
        else:
            outcome = "breaks a bound" if broken_bounds(found) else "within the bounds" if found else "no figure"
            words = [f"{name} {x}" if isinstance(x, bool) else f"{name} {x:+.1%}" for name, x in found.items()]
        tally["developed on" if row in ROWS else "other", outcome] += 1
        print(f"{row['model']:50} {outcome}:", ", ".join(words))
    for key, count in sorted(tally.items()):
        print(*key, count, sep=", ")
    print(f"Llama 3.1 8B: {bytes_per_token():,.0f} bytes a token, against {PUBLISHED_BYTES_PER_TOKEN:,} published")


if __name__ == "__main__":
    main()
