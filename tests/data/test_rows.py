"""No part of a row is lost: by the file's format, by a column's name or by a trainer's key. A token here is a word."""

import gzip
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.cli.conftest import plain_machine, vramfit  # noqa: F401
from vramfit import VramfitError, estimate, plan
from vramfit.data.measure import lengths_of
from vramfit.options.declared import parse_options
from vramfit.readers.training_file import open_training_file

MODEL = "Qwen/Qwen3-0.6B"
LONG = " ".join(f"w{number}" for number in range(900))
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
ASK, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}
PAIR = {"chosen": "yes", "rejected": "no"}
ROWS = [{"id": 1, "text": "a b"}, {"id": 2, "text": "c, d; e"}]
CSV = 'id,text\n1,a b\n2,"c, d; e"\n'


@pytest.fixture
def tokenizer(tmp_path):
    (folder := tmp_path / "words").mkdir()
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT)
    return str(folder)


def saved(*rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(Path(name).resolve())


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "My data\n\n" + CSV,
        "Texts\nExported today,\n,\n" + CSV,
        'sep=;\nid;text\n1;a b\n2;"c, d; e"\n',
        "sep=|\nMy data\nid|text\n1|a b\n2|c, d; e\n",
        'sep=;\ntext\na b\n"c, d; e"\n',
        json.dumps(ROWS),
        json.dumps({"data": ROWS}),
        json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "more": {"a": [1]}}, indent=2),
        json.dumps({"train": ROWS[:1], "held_out": ROWS[1:]}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\n".join(json.dumps({"examples": [{"a": 1}]} | row) for row in ROWS),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, tokenizer, text, compress):
    (tmp_path / "rows").write_bytes(compress(text.encode()))
    assert lengths_of(str(tmp_path / "rows"), tokenizer).counts == ((2, 1), (3, 1))


def deep_parquet(depth):
    """A footer alone, in Thrift's compact protocol: groups of one child each. `depth` is 2**14 at least."""
    size = bytes([(depth + 1) & 127 | 128, (depth + 1) >> 7 & 127 | 128, (depth + 1) >> 14])
    groups = b"\x35\x02\x18\x01a\x15\x02\x00" * depth
    footer = b"\x15\x02\x19\xfc" + size + groups + b"\x15\x02\x25\x02\x18\x01x\x00\x16\x00\x19\x0c\x00"
    return b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"


@pytest.mark.parametrize("depth", [70, 40_000])
@pytest.mark.parametrize(
    "form", ["@", '[{"text": @}]', '{"text": @}', '{"data": [@]}', '{\n"text": @}', 'messages\n"@"\n', "parquet"]
)
def test_deep_nesting_is_refused_in_every_format(tmp_path, tokenizer, form, depth):
    written = form.replace("@", "[" * depth + "]" * depth).encode()
    (tmp_path / "rows").write_bytes(deep_parquet(2**14 + depth) if form == "parquet" else written)
    with pytest.raises(VramfitError, match="nested past the limit of 64 levels"):
        lengths_of(str(tmp_path / "rows"), tokenizer)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (gzip.compress(CSV.encode(), mtime=0)[:-12], "not a whole gzip file"),
        (b'messages\n"[{[1]}]"\n', "line 2: messages must hold a list"),
        (b"kind,body\ntext,hello\n", "line 2: its keys are 'kind, body'"),
        (b"My data\n\ntext\na,b\n", "line 4: not valid CSV"),
        (b'{"input_ids": [[1, 2], [3]]}', "input_ids must hold a list of numbers"),
    ],
)
def test_bad_data_is_named(tmp_path, tokenizer, data, said):
    (tmp_path / "rows").write_bytes(data)
    with pytest.raises(VramfitError, match=said):
        lengths_of(str(tmp_path / "rows"), tokenizer)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "", "question": LONG, **PAIR},
        {"instruction": "hi", "input": LONG, **PAIR},
        {"system": LONG, "prompt": "hi", **PAIR},
        {"prompt": LONG, "chosen": [ANSWER], "rejected": [ANSWER]},
        {"prompt": LONG, "chosen": [ASK | {"content": LONG}, ANSWER], "rejected": [ASK | {"content": LONG}, ANSWER]},
        {"conversations": [{"from": "human", "value": LONG}], "chosen": ANSWER, "rejected": ANSWER},
        {"system": LONG, "conversations": [{"from": "human", "value": "hi"}]},
        {"instruction": "hi", "context": LONG, "output": "hello"},
        {"instruction": LONG, "output": "hello", "history": float("nan")},
        {"instruction": "hi", "output": "hello", "history": [[LONG, "hello"]]},
        {"text": "a title", "messages": [ASK | {"content": LONG}]},
        {"text": LONG, "copy": LONG, "url": "https://example.com/a"},
        {"messages": [ASK | {"content": LONG}], "chat_template_kwargs": {"messages": 1}},
        {"input_ids": [list(range(900))]},
        {"prompt": LONG, "solution": "so " * 900},
    ],
)
def test_a_long_part_counts_once(tokenizer, row):
    lengths = lengths_of(saved(row), tokenizer)
    assert 900 <= lengths.longest < 950
    assert not lengths.unused


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"text": "hi", "article": LONG}, "article"),
        ({"prompt": "hi", "completion": "hello", "documents": [{"body": LONG}]}, "documents"),
        ({"problem": LONG, **PAIR}, "problem"),
        ({"instruction": "hi", "output": "hello", "history": [LONG]}, "history"),
        ({"messages": [ASK], "tools": [{"description": LONG}]}, "tools"),
        ({"messages": [ASK, ANSWER | {"reasoning": LONG}]}, "reasoning of a message"),
    ],
)
def test_a_long_part_that_is_not_used_is_named_where_it_could_lengthen_the_batch(tokenizer, row, column):
    def doubts(*rows):
        options = {"gpu": "L4", "dataset": saved(*rows, name=f"{len(rows)}.jsonl"), "tokenizer": tokenizer}
        found = estimate(MODEL, sequence_len=512, **options)
        return " ".join(found.uncertain + found.assumed_worst)

    assert f"'{column}'" in doubts(row)
    assert not doubts(row, {"text": LONG})


def test_the_plan_does_not_hide_an_unused_column_behind_a_short_length(tokenizer):
    found = plan(MODEL, gpu="L4", dataset=saved({"text": "hi", "article": LONG}), tokenizer=tokenizer)
    assert "'article'" in " ".join(found.configs[0].uncertain + found.configs[0].assumed_worst)


def test_a_repeated_header_hides_no_column(tmp_path, tokenizer):
    (tmp_path / "rows.csv").write_text(f"text,text\nhi,{LONG}\n")
    assert lengths_of(str(tmp_path / "rows.csv"), tokenizer).unused == ("text (column 2)",)


@pytest.mark.parametrize("in_config", [True, False])
def test_a_row_with_tools_takes_the_template_for_them(tokenizer, in_config):
    from transformers import AutoTokenizer

    folder, templates = Path(tokenizer), {"default": CHAT, "tool_use": "{{ tools | tojson }} " + CHAT}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if in_config:
        (folder / "chat_template.jinja").unlink()
        config["chat_template"] = [{"name": name, "template": each} for name, each in templates.items()]
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    rows = [{"messages": [ASK], "tools": tools} for tools in (None, [{"description": LONG}])]
    real = AutoTokenizer.from_pretrained(tokenizer)
    theirs = [len(real.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]) for row in rows]
    assert [length for length, _ in lengths_of(saved(*rows), tokenizer).counts] == theirs
    assert theirs[1] > 900


OPENINGS = {
    "trl": f"model_name_or_path: {MODEL}; max_length: 2048",
    "axolotl": f"base_model: {MODEL}; sequence_len: 2048",
    "llamafactory": f"model_name_or_path: {MODEL}; cutoff_len: 2048; template: qwen3; dataset: a",
}


def checked(trainer, body, **flags):
    lines = {line.partition(":")[0]: line for line in f"{OPENINGS[trainer]}; {body}".split("; ")}
    Path("train.yaml").write_text("\n".join(lines.values()))
    return open_training_file(Path("train.yaml"), parse_options({"gpu": "L4", **flags}), trainer=trainer)


@pytest.mark.parametrize(
    ("trainer", "body", "key"),
    [
        ("trl", "packing: true; packing_strategy: wrapped", "packing_strategy"),
        ("trl", "dataset_text_field: body", "dataset_text_field"),
        ("trl", "chat_template_path: own.jinja", "chat_template_path"),
        ("trl", "datasets: [{path: a}, {path: b}]", "datasets"),
        ("axolotl", "pad_to_sequence_len: true", "pad_to_sequence_len"),
        ("axolotl", "pretraining_dataset: [{path: b}]; max_steps: 5", "pretraining_dataset"),
        ("axolotl", "chat_template: llama3", "chat_template"),
        ("axolotl", "chat_template_kwargs: {preserve_thinking: true}", "chat_template_kwargs"),
        ("axolotl", "datasets: [{path: a, type: my.prompts}]", "datasets"),
        ("axolotl", "datasets: [{path: a, type: completion, a_new_key: 1}]", "datasets"),
        ("llamafactory", "stage: pt", "stage"),
        ("llamafactory", "default_system: Be brief.", "default_system"),
        ("llamafactory", "template: vicuna", "template"),
        ("llamafactory", "dataset: a,b", "dataset"),
    ],
)
def test_a_key_that_is_not_followed_keeps_the_data_from_lowering_the_length(tokenizer, trainer, body, key):
    data = {"dataset": saved(*ROWS), "tokenizer": tokenizer}
    assert checked(trainer, "seed: 1", **data).job.point.length <= 64
    file = checked(trainer, body, **data)
    assert file.job.point.length == 2048
    assert any(each.startswith(key) and "full length" in each for each in file.warnings)
    assert checked(trainer, body, full_rows=False, **data).job.point.length <= 64


@pytest.mark.parametrize(
    ("trainer", "body", "key"),
    [
        ("trl", "eval_strategy: epoch", "eval_strategy"),
        ("axolotl", "test_datasets: [{path: b}]; eval_steps: 5", "test_datasets"),
        ("llamafactory", "eval_dataset: b; eval_strategy: epoch", "eval_dataset"),
    ],
)
def test_an_evaluation_set_that_is_not_at_hand_keeps_only_evaluation_full(tokenizer, trainer, body, key):
    file = checked(trainer, body, dataset=saved(*ROWS), tokenizer=tokenizer)
    assert file.job.point.length <= 64 and file.job.point.eval_length == 2048
    assert any(each.startswith(key) and "full length" in each for each in file.warnings)


def test_a_files_own_data_follows_its_keys_too(tokenizer):
    own = f"datasets: [{{path: {saved(*ROWS)}, type: completion}}]"
    assert checked("axolotl", own, tokenizer=tokenizer).job.point.length == 64
    assert checked("axolotl", f"{own}; pad_to_sequence_len: true", tokenizer=tokenizer).job.point.length == 2048


def thinking_data(tokenizer):
    (Path(tokenizer) / "chat_template.jinja").write_text(CHAT.replace("m.content", "m.content.split('</think>')[-1]"))
    thought = ANSWER | {"content": f"<think>{LONG}</think>hello"}
    return saved({"messages": [ASK, thought, ASK, ANSWER]})


def test_assistant_only_loss_keeps_earlier_thinking(tokenizer):
    data = {"dataset": thinking_data(tokenizer), "tokenizer": tokenizer}
    assert checked("trl", "seed: 1", **data).job.point.length == 8
    assert checked("trl", "assistant_only_loss: true", **data).job.point.length == 910


def test_one_long_text_may_be_split_into_a_whole_batch(tokenizer):
    data = {"dataset": saved({"text": LONG}), "tokenizer": tokenizer}
    assert checked("axolotl", "micro_batch_size: 4; sequence_len: 128", **data).job.point[:2] == (4, 128)


@pytest.mark.parametrize(
    ("config", "trainer", "length"),
    [
        ("", "", 8),
        ("", "formatting_func=lambda row: row['text']", 2048),
        ("", "data_collator=lambda rows: rows", 2048),
        ("", "train_dataset=tokenizer('a', padding='max_length', truncation=True, max_length=2048)", 2048),
        ("", "train_dataset=tokenizer('a', padding=True, truncation=True, max_length=2048)", 8),
        ("dataset_text_field=input()", "", 2048),
        ("assistant_only_loss=bool(input())", "", 910),
    ],
)
def test_a_scripts_own_rows_are_not_taken_for_the_datas(vramfit, tokenizer, config, trainer, length):  # noqa: F811
    Path("train.py").write_text(
        "from transformers import AutoTokenizer\nfrom trl import SFTConfig, SFTTrainer\n"
        f"tokenizer = AutoTokenizer.from_pretrained({MODEL!r})\n"
        f"SFTTrainer({MODEL!r}, SFTConfig(max_length=2048, {config}), {trainer}).train()\n"
    )

    def peak(flags):
        return vramfit(f"check train.py --gpu H100 -b 1 --format json {flags}").json["peaks"]

    assert peak(f"--dataset {thinking_data(tokenizer)} --tokenizer {tokenizer}") == peak(f"-s {length}")


@pytest.mark.parametrize("stream", ["streaming: true; datasets: [{path: a}]", "pretraining_dataset: [{path: a}]"])
def test_a_packed_stream_is_one_row_under_any_attention(stream):
    packed = "sample_packing: true; sdp_attention: true; micro_batch_size: 4; max_steps: 9"
    assert not checked("axolotl", packed).job.run.padding_free
    assert checked("axolotl", f"{packed}; {stream}; multipack_real_batches: true").job.run.padding_free
    with pytest.raises(VramfitError, match="always joins a batch"):
        checked("axolotl", f"{packed}; {stream}", padding_free=False)


@pytest.mark.parametrize(("key", "length"), [("special_tokens: {pad_token: x}", 64), ("tokenizer_legacy: true", 2048)])
def test_a_files_own_data_is_judged_as_a_given_data_set_is(tokenizer, key, length):
    body = f"datasets: [{{path: {saved(*ROWS)}, type: completion}}]; {key}"
    assert checked("axolotl", body, tokenizer=tokenizer).job.point.length == length
    assert checked("axolotl", body, tokenizer=tokenizer, dataset=saved(*ROWS)).job.point.length == length


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'x' * 9999 %}{% for a in s %}{% for b in s %}{% for c in s %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(tokenizer, monkeypatch, template):
    monkeypatch.setattr("vramfit.data.tokenizer._RENDER_SECONDS", 0.02)
    (Path(tokenizer) / "chat_template.jinja").write_text(template)
    with pytest.raises(VramfitError, match="ran past the limit"):
        lengths_of(saved({"messages": [ASK, ANSWER]}), tokenizer)


@pytest.mark.parametrize(
    ("form", "count", "said"),
    [
        ('{"text": "a", "more": [%s{}]}', 2_000_000, "commas and brackets"),
        pytest.param('[{"text": "a", "more": [%s{}]}]', 2_100_000, "commas and brackets", marks=pytest.mark.slow),
        ('messages\n"[%s{}]"', 2_000_000, "commas and brackets"),
        ("messages\n\"[%s{'role': 1}]\"", 100_000, "Python's notation"),
    ],
)
def test_a_row_of_too_many_values_is_refused(tokenizer, form, count, said):
    Path("rows").write_text(form % ("{}," * count))
    with pytest.raises(VramfitError, match=said):
        lengths_of(str(Path("rows").resolve()), tokenizer)


def test_plain_text_is_refused_as_such_and_a_table_named_txt_is_read(tokenizer):
    (path := Path("book.txt").resolve()).write_text("Once, long ago\nthere was, they say, a king\n")
    with pytest.raises(VramfitError, match="is plain text"):
        lengths_of(str(path), tokenizer)
    path.write_text(CSV)
    assert lengths_of(str(path), tokenizer).longest == 3
