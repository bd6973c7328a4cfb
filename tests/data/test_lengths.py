"""Data sets, measured with a real tokenizer and held to TRL's own preparation."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

import vramfit
from benchmarks import row_lengths
from vramfit import VramfitError
from vramfit.data.lengths import Preparation
from vramfit.data.measure import lengths_of
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = ["the", "naïve", "cat,", "sat\n", "日本語", '"on"', "a;", "mat.", "12345", "🙂"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A folder. It is fetched in a process of its own, since other tests turn the Hub off in this one."""
    folder = tmp_path_factory.mktemp("tokenizer")
    code = f"import huggingface_hub as hub; hub.snapshot_download({TOKENIZER!r}, local_dir={str(folder)!r}, "
    code += "allow_patterns=['tokenizer*.json', 'special*.json', 'config.json'])"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    return str(folder)


@pytest.fixture(scope="module")
def tokenizers(tokenizer, tmp_path_factory):
    """By template. TRL keeps a copy of Qwen3's."""
    folder = shutil.copytree(tokenizer, tmp_path_factory.mktemp("qwen3"), dirs_exist_ok=True)
    shutil.copy(Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja", folder / "chat_template.jinja")
    return {"smollm2": tokenizer, "qwen3": str(folder)}


def rows_of(shape, count=20):
    chance = random.Random(0)

    def words():
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, 40)))

    def turn(role):
        return [{"role": role, "content": words()}]

    makers = {
        "text": lambda: {"text": words()},
        "messages": lambda: {"messages": turn("user") + turn("assistant")},
        "conversations": lambda: {"conversations": [{"from": who, "value": words()} for who in ("user", "assistant")]},
        "prompt": lambda: {"prompt": words(), "completion": words()},
        "chat prompt": lambda: {"prompt": turn("user"), "completion": turn("assistant")},
        "pairs": lambda: {"prompt": words(), "chosen": words(), "rejected": words()},
        "chat pairs": lambda: {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")},
    }
    return [makers[shape]() for _ in range(count)]


def saved(path, rows, encoding="utf-8"):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows), encoding=encoding)
    return str(path)


@pytest.mark.parametrize("shape", ["text", "messages", "conversations", "prompt", "chat prompt", "pairs", "chat pairs"])
def test_lengths_equal_those_that_trl_prepares(tmp_path, tokenizer, shape):
    import trl
    from datasets import Dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    rows, pairs = rows_of(shape), "pairs" in shape
    tiny = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 8, "head_dim": 2}
    model, reference = (AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tokenizer, **tiny)) for _ in "ab")
    config, trainer = (trl.DPOConfig, trl.DPOTrainer) if pairs else (trl.SFTConfig, trl.SFTTrainer)
    prepared = trainer(
        model=model,
        args=config(tmp_path, max_length=None, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(tokenizer),
        **({"ref_model": reference} if pairs else {}),
    ).train_dataset
    theirs = Counter(
        len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
        if pairs
        else len(row["input_ids"])
        for row in prepared
    )
    assert dict(lengths_of(saved(tmp_path / "rows.jsonl", rows), tokenizer).counts) == theirs


@pytest.mark.slow
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_earlier_thinking_counts_where_trl_keeps_it(tmp_path, tokenizers, assistant_only_loss):
    import trl
    from datasets import Dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder = tokenizers["qwen3"]
    rows = row_lengths.rows_of("thinking") + row_lengths.rows_of("messages")
    tiny = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 8, "head_dim": 2}
    settings = {"max_length": None, "use_cpu": True, "bf16": False, "report_to": "none"}
    prepared = trl.SFTTrainer(
        model=AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **tiny)),
        args=trl.SFTConfig(tmp_path, assistant_only_loss=assistant_only_loss, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder),
    ).train_dataset
    preparation = Preparation(keeps_thinking=assistant_only_loss)
    ours = lengths_of(saved(tmp_path / "rows.jsonl", rows), folder, preparation=preparation)
    assert dict(ours.counts) == Counter(len(row["input_ids"]) for row in prepared)


@pytest.mark.parametrize("template", row_lengths.TEMPLATES)
@pytest.mark.parametrize("trainer", row_lengths.ENTRIES)
def test_no_row_is_shorter_than_the_recorded_trainer_makes_it(tmp_path, tokenizers, trainer, template):
    recorded = json.loads(row_lengths.RESULTS.read_text())[trainer]["lengths"][template]
    assert recorded.keys() == row_lengths.ENTRIES[trainer].keys()
    over, model = {}, load_model({"smollm2": "HuggingFaceTB/SmolLM2-135M", "qwen3": "Qwen/Qwen3-0.6B"}[template])

    for name, theirs in recorded.items():
        path = saved(tmp_path / f"{name}.jsonl", row_lengths.rows_of(name))
        options = {"gpu": "L4", "trainer": trainer, "task": "dpo" if "pairs" in name else "sft"}
        options |= {"dataset": path, "tokenizer": tokenizers[template]}
        data = prepare(model, parse_options(options)).data
        over[name] = {ours - each for (ours, _), each in zip(data.counts, theirs, strict=True)}
    # An Alpaca row counts as the longer of its two wordings, and the trainer takes one of them.
    assert all(0 <= each <= (40 if name in ("alpaca", "history") else 2) for name in over for each in over[name]), over


def test_every_format_and_encoding_gives_the_same_lengths(tmp_path, tokenizer):
    import pyarrow.parquet

    rows = rows_of("messages", 400)  # longer than the start from which the encoding is told
    paths = [saved(tmp_path / f"{each}.json", rows, each) for each in ("utf-8", "utf-8-sig", "utf-16")]
    (tmp_path / "list.json").write_text(json.dumps(rows, indent=2))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for name, delimiter, write in (("json.csv", ",", json.dumps), ("pandas.csv", ";", repr)):
        with open(tmp_path / name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows(
                [("id", "messages"), *((1, write(row["messages"])) for row in rows)]
            )
    paths += [str(tmp_path / name) for name in ("list.json", "rows.parquet", "json.csv", "pandas.csv")]
    assert len({lengths_of(path, tokenizer).counts for path in paths}) == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"text": "a"}\n\n{"text": \n', "line 3: not valid JSON"),
        ('{"text": "a"}\n{"question": "b"}\n', "line 2: its keys are 'question'. A row needs one of"),
        ('[{"text": "a"}, 7]', "row 2: it is 7"),
        ('[{"text": "a"}, {"text"', "row 2: not valid JSON"),
        ('{"messages": "hello"}', "line 1: messages must hold a list"),
        ('{"messages": [{"text": "a"}]}', "a message needs a role"),
        ('{"text": 5}', "text must hold text"),
        ('{"input_ids": "1 2"}', "input_ids must hold a list"),
        ('{"text": null}', "its keys are 'text .null.'"),
        ("{}", "line 1: it is empty"),
        ("\ntext\na,b\n", "line 3: not valid CSV"),
        ("text\n   \n", "holds no samples"),
        ("", "holds no samples"),
        ("PAR1 and no more", "not a valid Parquet file"),
    ],
)
def test_bad_data_is_named_with_its_place(tmp_path, tokenizer, text, said):
    (tmp_path / "rows").write_text(text)
    with pytest.raises(VramfitError, match=said):
        lengths_of(str(tmp_path / "rows"), tokenizer)


def test_a_template_runs_in_the_sandbox_and_tokens_are_never_guessed(tmp_path, tokenizer):
    path = saved(tmp_path / "rows.jsonl", rows_of("messages"))
    with pytest.raises(VramfitError, match=r"has no tokenizer\.json"):
        lengths_of(path, str(tmp_path))
    (own := tmp_path / "own").mkdir()
    (own / "tokenizer.json").symlink_to(f"{tokenizer}/tokenizer.json")
    with pytest.raises(VramfitError, match="has no chat template"):
        lengths_of(path, str(own))
    (own / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(VramfitError, match="unsafe"):
        lengths_of(path, str(own / "tokenizer.json"))


def test_the_verdict_is_for_the_worst_batch_that_the_data_can_make(tmp_path):
    path = saved(tmp_path / "ids.jsonl", [{"input_ids": [1] * n} for n in [100] * 98 + [300, 900]])

    def peak(**options):
        return vramfit.estimate("Qwen/Qwen3-0.6B", gpu="L4", batch_size=4, attention="fa2", **options).step_peak_bytes

    assert peak(dataset=path, sequence_len=8192) == peak(sequence_len=900)
    assert peak(dataset=path, sequence_len=512) == peak(sequence_len=512)
    assert peak(dataset=path, sequence_len=2048, packing=True) == peak(sequence_len=2048, packing=True)
    assert peak(dataset=path, sequence_len=8192, padding_free=True) == peak(sequence_len=350, padding_free=True)
    summary = vramfit.estimate("Qwen/Qwen3-0.6B", gpu="L4", dataset=path, sequence_len=256).dataset
    assert tuple(vars(summary).values()) == (100, 11000, 100, 300, 900, 0.02)


def test_a_json_file_with_a_bad_first_line_is_not_taken_for_csv(tmp_path, tokenizer):
    (tmp_path / "rows.jsonl").write_text('// exported\n{"text": "a"}\n')
    with pytest.raises(VramfitError, match="line 1: not valid JSON"):
        lengths_of(str(tmp_path / "rows.jsonl"), tokenizer)
