"""Emitted files, as they are put to a real trainer, and a record of its answers that knows which text each was for."""

import hashlib
import io
import json
import os
import shlex
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.trainer_environment import save_tiny_tokenizer
from vramfit.cli.main import run

_ASKED, _ANSWERED = {"role": "user", "content": "a a"}, {"role": "assistant", "content": "a a a a"}
_WORSE = {"role": "assistant", "content": "a"}
ROWS = {
    "messages": {"messages": [_ASKED, _ANSWERED]},
    "conversations": {"conversations": [{"from": "human", "value": "a a"}, {"from": "gpt", "value": "a a a a"}]},
    "alpaca": {"instruction": "a", "input": "a", "output": "a a a a"},
    "alpaca without input": {"instruction": "a a", "output": "a a a a"},
    "text": {"text": "a a a a a a"},
    "completions": {"prompt": "a a", "completion": " a a a a"},
    "labelled": {"prompt": "a a", "completion": " a a a a", "label": True},
    "pairs": {"prompt": "a a", "chosen": " a a a a", "rejected": " a"},
    "pairs with input": {"system": "", "input": "a a", "chosen": "a a a a", "rejected": "a"},
    "chat pairs": {"prompt": [_ASKED], "chosen": [_ANSWERED], "rejected": [_WORSE]},
    "whole pairs": {"chosen": [_ASKED, _ANSWERED], "rejected": [_ASKED, _WORSE]},
    "prompts": {"prompt": "a a"},
    "chat prompts": {"prompt": [_ASKED]},
}
DATA = "rows.jsonl"
TINY = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 64},
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
}


def rows_text(kind):
    return f"{json.dumps(ROWS[kind])}\n" * 4


def save_rows(kind):
    Path(DATA).write_text(rows_text(kind), encoding="utf-8")
    return DATA


def emitted_text(line, rows=None):
    """What `vramfit explain LINE` prints, or nothing if it refuses. With `rows`, the model is TINY, in `model`."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            if rows:
                save_tiny_tokenizer("model")
                Path("model/config.json").write_text(json.dumps(TINY), encoding="utf-8")
                line = f"./model {line} --dataset {save_rows(rows)}"
            with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as written, redirect_stderr(io.StringIO()) as errors:
                assert run(["explain", *shlex.split(line)]) in (0, 1, 2), errors.getvalue()
        finally:
            os.chdir(before)
        return written.buffer.getvalue().decode().replace(str(Path(folder).resolve()), ".")


def digest(question):
    return hashlib.sha256(json.dumps(question).encode()).hexdigest()[:12]


def stale(questions, record):
    """The names of the questions whose answer is missing, or was for another file."""
    return [name for name, question in questions.items() if record.get(name, [None])[0] != digest(question)]


def faults(record):
    return {name: fault for name, (_, fault) in record.items() if fault}


def updated(questions, record, ask):
    """The record for today's questions. Only those that changed or failed go to `ask`, which gives a fault or None."""
    asked = {name: questions[name] for name in (*stale(questions, record), *faults(record)) if name in questions}
    print(f"Asking about {len(asked)} of {len(questions)} files.", flush=True)
    answers = ask(asked) if asked else {}
    return {name: [digest(question), answers.get(name)] for name, question in questions.items()}
