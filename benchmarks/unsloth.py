"""Unsloth's estimates against the outputs saved in its notebooks, which give bounds and no error.

python -m benchmarks.unsloth
"""

from collections import Counter

from benchmarks.measured import kernel_runs, rows_in
from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.releases.dates import numbers_of
from vramfit.releases.pins import trainer_releases
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.vllm import vllm_weight_bytes
from vramfit.units import GIB

ALL_ROWS = rows_in("unsloth-runs.csv")
ROWS = [row for row in ALL_ROWS if row["developed_on"] == "true"]
PUBLISHED_BYTES_PER_TOKEN = 227_541  # the slope of the table for Llama 3.1 8B in Unsloth's README, January 2025
_FEW_TOKENS = 32
_WEIGHTS_BAR = 0.03
_CHECKPOINTING = {"unsloth": "offloaded", "default": "true"}
# Until then, a name was swapped for a plain 4-bit repository.
_FIRST_DYNAMIC = (2025, 1)
_OLDEST = trainer_releases("unsloth")[0].version
_PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_TABLES = ("embed_tokens", "lm_head")


def exclusion(row):
    if row["trainer"] in ("audio", "embedding"):
        return "it trains speech or embeddings"
    if "banner_other_family" in row["flags"]:
        return "its log is of another model"
    if "several_gpus_visible" in row["flags"] and float(row["peak_reserved_gb"] or 0) and row["gpu"] == "Tesla T4":
        return "the model is spread over two cards"
    try:
        load_model(row["model"])
    except VramfitError:
        return "the model is not in the catalog"
    return None


def _versions(row):
    """A run from before the oldest release that is modelled is scored under that one."""
    if numbers_of(row["unsloth"]) < numbers_of(_OLDEST):
        return f"unsloth={_OLDEST}"
    return f"unsloth={row['unsloth']} transformers={row['transformers']}"


def _adapters(row):
    """The options, and whether they are all of the notebook's targets."""
    words = row["targets"].split()
    names = [f"{word}_proj" for word in words if word in _PROJECTIONS]
    options = {"lora_r": row["lora_r"], "modules_to_save": [word for word in words if word in _TABLES]}
    if names and set(words) <= {*_PROJECTIONS, *_TABLES}:
        return options | {"lora_targets": names}, True
    is_text = words == ["language", "attention", "mlp"]
    return options | (
        {"train_vision": False} if is_text and load_model(row["model"]).spec.vision_tower else {}
    ), is_text


def job_of(row, length=512):
    name, quantized = row["model"], row["load_in_4bit"] == "True"
    if quantized and "bnb-4bit" not in name and numbers_of(row["unsloth"])[:2] < _FIRST_DYNAMIC:
        name += "-bnb-4bit"
    options = {name: row[name] for name in ("gpu", "batch_size", "grad_accum")}
    options |= {"trainer": "unsloth", "sequence_len": length, "versions": _versions(row)}
    options |= {"checkpointing": _CHECKPOINTING.get(row["checkpointing"], row["checkpointing"])}
    if row["full_finetuning"] == "True":
        options |= {"method": "full"}
    elif "FP8" in row["notebook"]:
        options |= {"method": "qlora", "quant": "fp8", **_adapters(row)[0]}
    else:
        options |= {"method": "qlora" if quantized else "lora", **_adapters(row)[0]}
    return prepare(load_model(name), parse_options(options))


def findings(row):
    """Errors are relative, and each bound is whether it holds."""
    job, short, found = job_of(row), assess(job_of(row, _FEW_TOKENS)), {}
    spec = job.model.spec
    # A dynamic checkpoint's size is taken from such a download, so only a plain one is a check.
    if row["downloaded_gb"] and spec.prequantized and not spec.dynamic:
        found["weights"] = stored_bytes(job, "bf16") / (float(row["downloaded_gb"]) * 1e9) - 1
    if row["vllm_weights_gb"]:
        found["vLLM's weights"] = vllm_weight_bytes(job) / (float(row["vllm_weights_gb"]) * GIB) - 1
    if row["trainable_params"] and job.run.method != "full" and _adapters(row)[1]:
        found["trainable"] = short.trainable_parameters / int(row["trainable_params"]) - 1
    if row["peak_reserved_gb"]:
        found["below the peak"] = short.peak_bytes < float(row["peak_reserved_gb"]) * GIB
        found["not oom"] = assess(job).verdict != "oom"
    return found


def broken_bounds(found):
    holds = found | {
        "weights": abs(found.get("weights", 0)) < _WEIGHTS_BAR,
        "vLLM's weights": found.get("vLLM's weights", 0) > -_WEIGHTS_BAR,
        "trainable": not found.get("trainable"),
    }
    return [name for name, held in holds.items() if not held]


def known_lengths():
    """The error of the reserved memory, for each run under Unsloth whose rows all had one length."""
    runs = [each for each in kernel_runs() if each.row["trainer"] == "unsloth" and each.row["measured_reserved_bytes"]]
    return {
        each.row["id"]: each.estimate.reserved_bytes / int(each.row["measured_reserved_bytes"]) - 1 for each in runs
    }


def bytes_per_token():
    options = {"trainer": "unsloth", "gpu": "A100-80GB", "lora_r": 32, "versions": "latest"}
    model, lengths = load_model("meta-llama/Llama-3.1-8B"), (65536, 131072)
    short, long = (assess(prepare(model, parse_options(options | {"sequence_len": n}))).peak_bytes for n in lengths)
    return (long - short) / (lengths[1] - lengths[0])


def _outcome(row):
    if reason := exclusion(row):
        return f"left out, since {reason}", []
    try:
        found = findings(row)
    except VramfitError as error:
        return "refused", [str(error)]
    words = [f"{name} {x}" if isinstance(x, bool) else f"{name} {x:+.1%}" for name, x in found.items()]
    return "breaks a bound" if broken_bounds(found) else "within the bounds", words


def main():
    tally = Counter()
    for row in ALL_ROWS:
        outcome, words = _outcome(row)
        tally[outcome] += 1
        print(f"{row['model']:50} {row['unsloth']:11} {outcome}:", ", ".join(words))
    print(*(f"{count} {outcome}" for outcome, count in tally.most_common()), sep="\n")
    print(*(f"{name}: reserved {error:+.1%}" for name, error in known_lengths().items()), sep="\n")
    print(f"Llama 3.1 8B: {bytes_per_token():,.0f} bytes a token, against {PUBLISHED_BYTES_PER_TOKEN:,} published")


if __name__ == "__main__":
    main()
