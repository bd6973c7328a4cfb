"""Applying exactly what a fix prints gives a run that fits."""

import ast
import csv
import random
import re
import shlex
from pathlib import Path

import pytest
import yaml

from vramfit.documents.edit import edited_values
from vramfit.readers.changes import as_flags
from vramfit.trainers import CONFIG_FORMATS
from vramfit.trainers.python.keywords import (
    ARGUMENTS,
    DTYPE_KEYWORDS,
    LOADER,
    LORA,
    PREPARED,
    QUANTIZATION,
    keywords_of,
)

MODELS = ("meta-llama/Llama-3.2-1B", "Qwen/Qwen3-1.7B", "LiquidAI/LFM2-8B-A1B")
TRAINERS = ("transformers", "trl", "unsloth", "axolotl", "llamafactory")
CHOICES = (
    ("", "--method lora", "--method full"),
    ("-s 1024 -b 4", "-s 4096 -b 2", "-s 256 -r 256"),
    ("", "", "--checkpointing false", "--attention eager", "--eval-batch-size 16", "--task dpo", "--task grpo"),
)
# The options that a fix leaves to a launcher's file or to the machine, which `check` is told of by flags.
OUTSIDE = ("gpus", "strategy", "cpu_offload", "scan_kernels")
CALLS = {"from_pretrained": LOADER, "BitsAndBytesConfig": QUANTIZATION, "LoraConfig": LORA}


def with_keywords(script, settings, trainer):
    """Each goes where the script has it already, or else to the call that takes it."""
    tree, table = ast.parse(script), keywords_of(trainer).table
    homes = (LORA, LOADER) if keywords_of(trainer).loader else (LORA, QUANTIZATION, LOADER)
    calls = [each for each in ast.walk(tree) if isinstance(each, ast.Call)]
    for name, value in settings.items():
        written = ast.parse(f"torch.{value}" if name in DTYPE_KEYWORDS else repr(value), mode="eval").body
        given = [keyword for call in calls for keyword in call.keywords if keyword.arg == name]
        for keyword in given:
            keyword.value = written
        home = next((call for call in homes if name in table[call]), ARGUMENTS)
        if not given:
            takers = (each for each in calls if kind_of(each) == home)
            next(takers).keywords.append(ast.keyword(name, written))
    return ast.unparse(tree)


def with_calls(script, steps):
    """The calls that a fix says to add, still without keywords."""
    loading = re.search(r"(?ms)^model.*?from_pretrained\(.*?^\)", script)[0]
    changed, said = loading, " ".join(steps)
    if "BitsAndBytesConfig" in said:
        changed = (
            f"from transformers import BitsAndBytesConfig\n{loading[:-1]}quantization_config=BitsAndBytesConfig())"
        )
    if "LoraConfig" in said:
        changed += "\nfrom peft import *\nmodel = get_peft_model(model, LoraConfig())"
    if loader := re.search(r"\w+\.get_peft_model", said):
        changed += f"\nmodel = {loader[0]}(model)"
    return script.replace(loading, changed)


def kind_of(call):
    name = ast.unparse(call.func).rpartition(".")[2]
    is_arguments = any(keyword.arg == "output_dir" for keyword in call.keywords)
    if ast.unparse(call.func).endswith(".get_peft_model"):
        return LORA
    return ARGUMENTS if is_arguments else None if "Tokenizer" in ast.unparse(call.func) else CALLS.get(name)


def followed(vramfit, line, trainer, fix):
    """The answer for the run's own file, changed as the fix says."""
    card = line[line.index("--gpu ") :]
    if "trainer" in fix["flags"]:
        return vramfit(f"explain {line} {fix['launch'][0].partition(';')[0]} --format json")
    text = vramfit(f"explain {line} --emit {'python' if trainer == 'transformers' else trainer}").out
    name = "train.yaml" if trainer in CONFIG_FORMATS else "train.py"
    if trainer in CONFIG_FORMATS:
        text = yaml.safe_dump(edited_values(yaml.safe_load(text), fix["settings"]))
    else:
        text, settings = with_calls(text, fix["launch"]), dict(fix["settings"])
        if trainer == "transformers" and "max_length" in settings:  # it is the tokenizer's, and this script has none
            text = re.sub(r"(randint\(.*, )\d+", rf"\g<1>{settings.pop('max_length')}", text)
        text = with_keywords(text, settings, trainer)
    flags = {key: value for key, value in fix["flags"].items() if key in OUTSIDE and fix["launch"]}
    for words in fix["launch"]:
        if words == f"leave out {PREPARED}":
            text = "\n".join(each for each in text.splitlines() if f"{PREPARED}(" not in each)
        flags |= {"expandable_segments": True} if "expandable_segments:True" in words else {}
        flags |= {"generation": "vllm-sleep"} if "STANDBY" in words else {}
    Path(name).write_text(text)
    return vramfit(f"check {name} {card} --format json", *shlex.split(as_flags(flags)))


def why(outcome):
    return outcome.err if outcome.code == 2 else (outcome.json["peak_bytes"], outcome.json["uncertain"])


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(each, marks=pytest.mark.slow) for each in range(5, 40))])
def test_the_printed_lines_are_the_whole_fix(vramfit, seed):
    chance, trainer = random.Random(seed), TRAINERS[seed % len(TRAINERS)]
    for _ in range(50):
        options = " ".join(map(chance.choice, (MODELS, *CHOICES)))
        run = f"{options} --trainer {trainer} --gpu L4"
        if vramfit(f"explain {run} --emit {'python' if trainer == 'transformers' else trainer}").code == 2:
            continue
        peak = int(next(csv.DictReader(vramfit(f"explain {run} --format csv").out.splitlines()))["peak_bytes"])
        line = f"{run} --vram {int(peak * chance.uniform(0.3, 0.95))}"
        if fixes := vramfit(f"explain {line} --format json").json["fixes"]:
            break
    assert fixes
    for fix in fixes:
        outcome = followed(vramfit, line, trainer, fix)
        assert outcome.code == 0, f"{line}: {fix['summary']}: {fix['settings']} {fix['launch']} {why(outcome)}"
