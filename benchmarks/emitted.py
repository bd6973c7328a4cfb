"""python -m benchmarks.emitted FOLDER

Puts the files that --emit writes to the real Axolotl and LLaMA-Factory, whose environments are FOLDER/axolotl and
FOLDER/llamafactory. Most are only validated. Those with data are launched on a tiny model, and must leave a
model that loads.

benchmarks/results/emitted.json keeps each answer with a digest of its file, so only files that changed or failed are
put again, and the tests fail until they have been. Exits 1 if a trainer did not take one.
"""

import hashlib
import json
import os
import re
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.axolotl_reference import environment as axolotl
from benchmarks.axolotl_reference.files import emit_flags
from benchmarks.llamafactory_reference.cases import EMITTED
from benchmarks.llamafactory_reference.environment import interpreter
from benchmarks.trainer_environment import load_results, run_in, save_results, save_tiny_tokenizer
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.readers.emit.files import emitted, under

RELEASES = ("axolotl=0.21.0", "axolotl=0.19.0", "llamafactory=0.9.5")
_ASKED, _ANSWERED = {"role": "user", "content": "a a"}, {"role": "assistant", "content": "a a a a"}
_WORSE = {"role": "assistant", "content": "a"}
ROWS = {
    "messages": {"messages": [_ASKED, _ANSWERED]},
    "conversations": {"conversations": [{"from": "human", "value": "a a"}, {"from": "gpt", "value": "a a a a"}]},
    "alpaca": {"instruction": "a", "input": "a", "output": "a a a a"},
    "alpaca without input": {"instruction": "a a", "output": "a a a a"},
    "questions": {"question": "a a", "answer": "a a a a"},
    "turns": {"turns": [_ASKED, _ANSWERED]},
    "text": {"text": "a a a a a a"},
    "completions": {"prompt": "a a", "completion": " a a a a"},
    "labelled": {"prompt": "a a", "completion": " a a a a", "label": True},
    "pairs": {"prompt": "a a", "chosen": " a a a a", "rejected": " a"},
    "pairs with input": {"system": "", "input": "a a", "chosen": "a a a a", "rejected": "a"},
    "chat pairs": {"prompt": [_ASKED], "chosen": [_ANSWERED], "rejected": [_WORSE]},
    "whole pairs": {"chosen": [_ASKED, _ANSWERED], "rejected": [_ASKED, _WORSE]},
    "messages beside a prompt": {"prompt": "a a", "messages": [_ASKED, _ANSWERED]},
    "pairs under question": {"question": "a a", "chosen": " a a a a", "rejected": " a"},
    "ShareGPT pairs": {
        "conversations": [{"from": "human", "value": "a a"}],
        **{"chosen": {"from": "gpt", "value": "a a a a"}, "rejected": {"from": "gpt", "value": "a"}},
    },
    "whole pairs beside a prompt": {"prompt": "a a", "chosen": [_ASKED, _ANSWERED], "rejected": [_ASKED, _WORSE]},
    "prompts": {"prompt": "a a"},
    "chat prompts": {"prompt": [_ASKED]},
}
DATA = "rows.jsonl"
_TINY = {
    **{"model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 64, "hidden_size": 64},
    **{"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
}
_TEXT, _VISION = "meta-llama/Llama-3.2-1B", "Qwen/Qwen2.5-VL-3B-Instruct"
_SMALL = "--sequence-len 128 --batch-size 2 --grad-accum 1"
_GRPO = "--task grpo --num-generations 2 --prompt-len 120"
# The flags and the rows of each run that is launched.
_LAUNCHES = [
    *(
        ("--method lora", rows)
        for rows in ("messages", "conversations", "alpaca", "alpaca without input", "completions")
    ),
    ("--method full --eval-batch-size 1", "messages"),
    ("--method lora --eval-dataset rows.jsonl --eval-batch-size 1", "questions"),
    ("--method lora --columns messages=turns", "turns"),
    ("--method lora --task dpo", "pairs"),
    ("--method lora --task orpo", "pairs"),
    ("--method lora --task kto", "labelled"),
]
_OWN_LAUNCHES = {
    "axolotl=0.21.0": [
        ("--method lora", "text"),
        ("--method lora --task dpo", "chat pairs"),
        ("--method lora --task dpo", "whole pairs"),
        ("--method lora --task orpo", "whole pairs"),
        ("--method lora --task reward", "pairs with input"),
        (f"--method lora {_GRPO}", "prompts"),
        (f"--method lora {_GRPO}", "chat prompts"),
    ],
    "llamafactory=0.9.5": [
        ("--method qlora", "messages"),
        ("--method lora --task reward", "pairs"),
        ("--method lora --task dpo", "ShareGPT pairs"),
        ("--method lora --task dpo", "pairs under question"),
    ],
}


def _rows_text(kind):
    return f"{json.dumps(ROWS[kind])}\n" * 4


def save_rows(kind):
    Path(DATA).write_text(_rows_text(kind), encoding="utf-8")
    return DATA


@contextmanager
def _beside_a_tiny_model():
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            save_tiny_tokenizer("model")
            Path("model/config.json").write_text(json.dumps(_TINY), encoding="utf-8")
            yield
        finally:
            os.chdir(before)


def _question(release, model, flags, rows=None):
    """The file without its comments, and the files that those ask the user to write."""
    target = release.partition("=")[0]
    raw = {name.replace("-", "_"): value or "true" for name, value in re.findall(r"--(\S+)(?: ([^-]\S*))?", flags)}
    raw |= {"dataset": save_rows(rows)} if rows else {}
    given = under(target, parse_options({"gpu": "H100", "versions": release, **raw}))
    text = emitted(target, prepare(load_model(model), given), given, model).replace(f"{Path.cwd()}{os.sep}", "")
    question = {"text": re.sub(r"(?m)^#.*\n", "", text), "gpus": given.get("gpus", 1)}
    if rows:
        steps = dict(re.findall(r"(dataset_info\.json|rewards\.py)[^:]*: (.*)", text))
        question |= {"model": _TINY, "files": {DATA: _rows_text(rows), **steps}}
    return question


def questions_for(release):
    """Without the combinations of flags that vramfit refuses. It must refuse none of the launches."""
    is_axolotl, found = release.startswith("axolotl"), {}
    with _beside_a_tiny_model():
        for flags in emit_flags() if is_axolotl else EMITTED:
            with suppress(VramfitError):
                found[flags] = _question(release, _VISION if "--images" in flags else _TEXT, flags)
        for flags, rows in _LAUNCHES + _OWN_LAUNCHES[release] if release in _OWN_LAUNCHES else ():
            needs_gpu = "--lora-kernels false" * (is_axolotl and "full" not in flags)
            found[f"launch {flags} on {rows}"] = _question(release, "./model", f"{_SMALL} {flags} {needs_gpu}", rows)
    return found


def as_taken(questions):
    """The record, once the trainer has taken each of these: a digest of the question, and no fault."""
    return {
        name: [hashlib.sha256(json.dumps(each).encode()).hexdigest()[:12], None] for name, each in questions.items()
    }


def _ask(folder, release, questions):
    trainer, _, number = release.partition("=")
    if trainer == "axolotl":
        return axolotl.ask(Path(folder, trainer), number, {name: ("take", each) for name, each in questions.items()})
    return run_in(
        interpreter(Path(folder, trainer)), "benchmarks.llamafactory_reference.inside", {"emitted": questions}
    )


def main(folder):
    results, faults = load_results("emitted"), []
    for release in RELEASES:
        questions, before = questions_for(release), results.get(release, {})
        record = results[release] = as_taken(questions)
        changed = {name: each for name, each in questions.items() if before.get(name) != record[name]}
        print(f"{release}: {len(changed)} of {len(questions)} files to put to it.", flush=True)
        for name, fault in (_ask(Path(folder).absolute(), release, changed) if changed else {}).items():
            record[name][1] = fault
            faults += [f"{release}, {name}: {fault}"] if fault else []
        save_results("emitted", results)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
