"""Data as people keep it: in several files, under other names, with a set for evaluation. A token here is a word."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cli.conftest import plain_machine, vramfit  # noqa: F401
from tests.data.test_rows import MODEL, tokenizer  # noqa: F401
from vramfit import VramfitError, estimate
from vramfit.data import measure
from vramfit.data.lengths import Preparation
from vramfit.data.measure import lengths_of
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.readers.training_file import open_training_file

# ruff: noqa: F811
RUN = {"gpu": "L4", "batch_size": 2, "sequence_len": 2048, "trainer": "trl"}
FLAGS = f"explain {MODEL} --gpu L4 --batch-size 2 -s 2048"


def words(count):
    return " ".join(["w"] * count)


def save(name, *rows):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps({"text": words(row)} if isinstance(row, int) else row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return name


def lengths(*arguments, **options):
    return [length for length, count in lengths_of(*arguments, **options).counts for _ in range(count)]


@pytest.mark.parametrize(
    "names", ["d", "d/**/*.json*", ("d/a, b.jsonl", "d/more/c.jsonl.gz"), ("d/a*", "d/more")], ids=str
)
def test_every_file_counts(tokenizer, names):
    save("d/a, b.jsonl", 3, 5), save("d/more/c.jsonl.gz", 9), save("d/.old/x.jsonl", 99)
    Path("d/dataset_info.json").write_text("{}")
    Path("d/README.md").write_text("# Mine")
    assert lengths(names, tokenizer) == [3, 5, 9]


def test_a_folders_held_out_files_are_evaluations(tokenizer):
    save("d/train.jsonl", 3), save("d/extra.jsonl", 4), save("d/test.jsonl", 7), save("e/test_answers.jsonl", 8)
    assert (lengths("d", tokenizer), lengths("d", tokenizer, evaluation=True)) == ([3, 4], [7])
    assert lengths("e", tokenizer) == [8]
    both = estimate(MODEL, **RUN, dataset="d", eval_dataset="d", tokenizer=tokenizer)
    assert "longest sample has 7 tokens, and it runs in batches of 8" in " ".join(both.warnings)
    assert "test.jsonl" in " ".join(estimate(MODEL, **RUN, dataset=Path("d"), tokenizer=tokenizer).warnings)


@pytest.mark.parametrize(
    ("name", "said"),
    [("data/rows.jsonl", "no such file"), ("d/*.csv", "no file matches"), ("d", "holds no"), ("d/x", "no such file")],
)
def test_a_name_without_data_is_an_error(tokenizer, name, said):
    Path("d").mkdir()
    with pytest.raises(VramfitError, match=said):
        lengths_of(name, tokenizer)


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_repeated_flag_adds_up_and_batch_reads_the_answer_back(vramfit, tokenizer, form):
    save("a b.jsonl", {"Q": "a", "A": words(30)}), save("c,d.jsonl", {"Q": "a", "A": words(50)})
    data = "--dataset c,d.jsonl --eval-dataset c,d.jsonl --columns prompt=Q,completion=A"
    Path(f"runs.{form}").write_text(
        vramfit(f"{FLAGS} {data} --tokenizer {tokenizer} --format {form} --dataset", "a b.jsonl").out
    )
    answer = vramfit(f"batch runs.{form} --format csv")
    assert answer.out, answer.err
    [row] = csv.DictReader(io.StringIO(answer.out))
    assert (row["dataset.samples"], row["dataset.longest_len"], row["eval_batch_size"]) == ("2", "50", "8")


@pytest.mark.parametrize(
    "text",
    [
        '{"Body": "a b c", "text": "a"}',
        '{"data": [{"Body": "a b c"}]}',
        "My rows\n\nid;Body\n1;a b c\n",
        '{"Body": "a b c", "prompt": "d e", "completion": " f g"}',
    ],
)
def test_columns_name_the_part_in_any_format(tokenizer, text):
    Path("rows").write_text(text)
    assert lengths("rows", tokenizer, columns="text=Body") == [3]


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ("text=bdoy", "names 'bdoy', and its keys are"),
        ("text=body,system=sys", "no row"),
        ("body=text", "not a part"),
        ("body", "PART=KEY"),
        ({"prompt": "body", "completion": "body"}, "twice"),
    ],
)
def test_a_wrong_column_is_named(tokenizer, columns, said):
    with pytest.raises(VramfitError, match=said):
        estimate(
            MODEL, **RUN, dataset=save("r.jsonl", {"body": "a", "text": "b"}), columns=columns, tokenizer=tokenizer
        )


@pytest.mark.parametrize(("trained", "held_out"), [(100, 1500), (1500, 100)])
@pytest.mark.parametrize("more", [{}, {"trainer": "transformers", "attention": "eager", "eval_samples": 32}], ids=str)
def test_training_and_evaluation_are_each_sized_by_their_own_data(tokenizer, trained, held_out, more):
    def peaks(**options):
        return estimate(MODEL, **RUN | more | options, eval_batch_size=4).peaks

    data = {"dataset": save("a.jsonl", trained, trained), "tokenizer": tokenizer}
    both = peaks(**data, eval_dataset=save("b.jsonl", held_out))
    assert both["evaluation"] == peaks(sequence_len=held_out)["evaluation"]
    assert both["backward_top"] == peaks(sequence_len=trained)["backward_top"]
    assert peaks(**data, full_eval_rows=True)["evaluation"] == peaks()["evaluation"]


def test_lengths_are_kept_by_content_tokenizer_and_preparation(tokenizer, monkeypatch, tmp_path):
    monkeypatch.setenv("VRAMFIT_CACHE_DIR", str(tmp_path / "cache"))
    measured, real = [], measure._measured
    monkeypatch.setattr(measure, "_measured", lambda *arguments: measured.append(1) or real(*arguments))

    def asked(name, folder=tokenizer, **options):
        measure._lengths_or_error.cache_clear()
        measured.clear()
        return lengths(name, str(folder), **options), bool(measured)

    row = {"messages": [{"role": "user", "content": "private words"}]}
    assert asked(save("a.jsonl", row)) == ([3], True)
    assert asked(save("copy.jsonl", row), shutil.copytree(tokenizer, "same")) == ([3], False)
    assert asked("a.jsonl", preparation=Preparation(default_system="be kind")) == ([6], True)
    Path("same/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert (asked("a.jsonl", "same"), asked("a.jsonl")) == (([2], True), ([3], False))
    for entry in (tmp_path / "cache/lengths").iterdir():
        assert "private" not in entry.read_text()
        entry.write_text(entry.read_text().replace("[3,1]", "[1,1]"))
    assert asked("a.jsonl") == ([3], True)
    assert asked(save("a.jsonl", {"messages": [{"role": "user", "content": "a b c d e f g"}]})) == ([8], True)


@pytest.fixture
def own_model(tokenizer):
    """The start of a command, for a model whose folder holds the tokenizer."""
    Path(tokenizer, "config.json").write_text('{"model_type": "qwen3", "num_hidden_layers": 2}')
    return FLAGS.replace(MODEL, tokenizer)


def checked(text):
    Path("train.yaml").write_text(text)
    return open_training_file(Path("train.yaml"), parse_options({"gpu": "L4"})).job.point


@pytest.mark.parametrize("target", ["axolotl", "llamafactory"])
def test_an_emitted_file_names_all_the_data_and_check_sizes_it_alike(vramfit, own_model, target):
    for name, count in (("d/a.jsonl", 62), ("e/a.jsonl", 126), ("held.jsonl", 510)):
        save(
            name,
            *[{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": words(count - 1)}]}] * 2,
        )
    data = "--dataset d --dataset e/a.jsonl --eval-dataset held.jsonl"
    text = vramfit(f"{own_model} {data} --emit {target}").out
    if target == "llamafactory":
        Path("d/dataset_info.json").write_text(text.partition("dataset_info.json: ")[2].partition("\n")[0])
    point = checked(text)
    assert (point.length, point.eval_length) == (128, 512)
    Path("held.jsonl").unlink()
    point = checked(text)
    assert (point.length, point.eval_length) == (128, 2048)
    Path("e/a.jsonl").unlink()
    assert checked(text).length == 2048


def test_trls_file_takes_several_files_and_refuses_what_it_cannot_say(vramfit, own_model):
    save("d/a.jsonl", 64, 64), save("d/b.jsonl", 128), save("q.jsonl", {"q": "a"})
    line = f"{own_model} --emit trl --dataset"
    assert checked(vramfit(f"{line} d").out).length == 128
    assert "--emit python" in vramfit(f"{line} d --eval-dataset d/b.jsonl").err
    assert "--emit python" in vramfit(f"{line} q.jsonl --columns text=q").err
    save("chat.jsonl", {"messages": [{"role": "user", "content": "a"}]})
    assert "differ in kind" in vramfit(f"{line} d --dataset chat.jsonl").err


def test_trainers_are_told_a_files_own_keys(vramfit, own_model):
    line = f"{own_model} --dataset {save('r.jsonl', {'question': 'a', 'answer': 'b'})} --emit"
    told = yaml.safe_load(vramfit(f"{line} axolotl").out)["datasets"][0]["type"]
    assert (told["field_instruction"], told["field_output"]) == ("question", "answer")
    assert '"columns": {"prompt": "question", "response": "answer"}' in vramfit(f"{line} llamafactory").out


@pytest.mark.slow
def test_an_emitted_script_loads_the_rows_that_were_measured(vramfit, own_model, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    save("d/a.jsonl", {"id": 1, "Q": "a", "A": "b", "text": "x"}), save("h.jsonl", {"Q": "e", "A": "f"})
    Path("d/b.csv").write_text("ID;Q;A\nx;c;d\n")
    data = "--dataset d --eval-dataset h.jsonl --columns prompt=Q,completion=A"
    script = vramfit(f"{own_model} {data} --emit python").out
    names = dict(vars(datasets))
    exec(script[script.index("dataset_1 = ") : script.index("trainer = ")], names)
    assert list(names["dataset"]) == [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    assert list(names["held_out"]) == [{"prompt": "e", "completion": "f"}]


SCRIPT = """\
from datasets import load_dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer
NAME, more = {model!r}, {{}}
tok = AutoTokenizer.from_pretrained(NAME)
tok.pad_token = tok.eos_token
data = load_dataset("json", data_files={{"train": ["d/*.jsonl"], "test": "held.jsonl"}})
{line}
settings = SFTConfig(max_length=2048, eval_strategy="epoch")
SFTTrainer(NAME, settings, train_dataset=data["train"], eval_dataset=data["test"], processing_class=tok, **more).train()
"""


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("print(data, len(data['train']))", (128, 512)),
        ("data = data.shuffle(seed=1)", (128, 512)),
        ("data = load_dataset('json', data_files='held.jsonl', split='train').train_test_split(0.1)", (512, 512)),
        (
            "data = {'train': data['train'], 'test': data['test'].map(lambda row: {'text': row['text'] * 9})}",
            (128, 2048),
        ),
        *(
            (line, (2048, 2048))
            for line in (
                "data = data.map(lambda row: {'text': row['text'] * 9})",
                "data['train'] = data['train'].map(lambda row: {'text': row['text'] * 9})",
                "data['train'].set_transform(lambda rows: {'text': rows['body']})",
                "data = data.rename_column('body', 'text')",
                "import mine; mine.reword(data)",
                "more = {'formatting_func': lambda row: row['text'] * 9}",
                "tok.chat_template = 'mine'",
                "tok = AutoTokenizer.from_pretrained('org/other')",
                "data = load_dataset('json', data_files='held.jsonl', field='rows')",
                "data = load_dataset('json', data_files=['d/a.jsonl', 'absent.jsonl'])",
                "open('held.jsonl', 'w').write(input()); data = load_dataset('json', data_files='held.jsonl')",
                "data['train'].map(str).to_json('d/new.jsonl'); data = load_dataset('json', data_files='d/*.jsonl')",
                "import random\nif random.random() > 0.5: data = data.map(lambda row: {'text': row['text'] * 9})",
            )
        ),
    ],
)
def test_a_scripts_data_is_used_only_if_its_rows_are_unchanged(vramfit, own_model, tokenizer, line, wanted):
    save("d/a.jsonl", 64, 128), save("held.jsonl", 512, 512)
    Path("train.py").write_text(SCRIPT.format(model=tokenizer, line=line))
    answer = json.loads(vramfit("check train.py --gpu L4 --format json").out)
    runs = answer if isinstance(answer, list) else [answer]
    points = [prepare(load_model(tokenizer), parse_options(each["run"])).point for each in runs]
    assert max((each.length, each.eval_length or each.length) for each in points) == wanted
