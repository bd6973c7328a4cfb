import csv
import io
import json
from pathlib import Path

import pytest

from vramfit.cli.batch import file as batch_file
from vramfit.cli.batch.columns import passed_through
from vramfit.cli.batch.file import read_rows
from vramfit.report.data import ESTIMATE_KEYS

M = "google/gemma_2b"
CLEAN = f"id,model,lora_r,sequence_len,lora_mlp,lora_dropout\na,{M},16,4096,true,0.05\né,{M},8,512,false,\n"
SEMICOLONS = CLEAN.replace(",", ";")
RECORDS = [
    {"id": "a", "model": M, "lora_r": 16.0, "sequence_len": 4096, "lora_mlp": True, "lora_dropout": 0.05},
    {"id": "é", "model": M, "lora_r": "8", "sequence_len": 512, "lora_mlp": False, "lora_dropout": float("nan")},
]
SAVED = {
    "bom and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "european": "sep=;\n" + SEMICOLONS.replace("0.05", "0,05").replace("4096", "4.096").replace(";16;", ";16,0;"),
    "spreadsheet values": CLEAN.replace("true", "TRUE").replace(",16,", ",16.0,").replace("4096", '"4,096"'),
    "title and blank rows": "Runs for May,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "padded": CLEAN.replace(",", " , "),
    "headers for reading": CLEAN.replace("model,lora_r,sequence_len", "MODEL,--lora-r,Sequence Len"),
    "short rows": CLEAN.replace("false,", "false"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "comment and repeated header": CLEAN.replace("\né", "\n# slower, but fine\n" + CLEAN.split("\n")[0] + "\né"),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json list": json.dumps(RECORDS, indent=2),
}


@pytest.fixture
def batch(vramfit):
    def call(content, options="--format json"):
        Path("runs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return vramfit(f"batch runs.csv {options}")

    return call


def test_each_row_is_what_explain_says(vramfit, batch):
    outcome = batch(CLEAN, "--gpu T4 --format json")
    first = vramfit(f"explain {M} -r 16 -s 4096 --lora-dropout 0.05 --gpu T4 --format json").json
    assert outcome.lines[0] == {"id": "a"} | {key: first[key] for key in ESTIMATE_KEYS}
    assert [line["verdict"] for line in outcome.lines] == ["oom", "fits"]
    assert (outcome.code, outcome.err) == (0, "Passed through: id.\n")


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(batch, form):
    assert batch(SAVED[form]) == batch(CLEAN)


def test_stdin(vramfit, batch):
    assert vramfit("batch - --format json", stdin=CLEAN.encode()) == batch(CLEAN)


def test_a_cell_beats_a_flag(batch):
    outcome = batch(f"model,lora_r,method,set\n{M},4,,\n{M},,,\n{M},,full,num_layers=2\n", "-r 64 --format json")
    assert [line["run"]["lora_r"] for line in outcome.lines] == [4, 64, None]
    assert outcome.lines[2]["parameters"] < outcome.lines[0]["parameters"] / 3


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f"model,seq_len\n{M},1\n", "'seq_len' is not an option. Did you mean sequence_len?"),
        (f"model,Batch Szie\n{M},1\n", "Did you mean batch_size?"),
        (f"model,gup\n{M},T4\n", "Did you mean gpu?"),
        (f"model,per_device_train_batch_size\n{M},1\n", "Did you mean batch_size?"),
        (f"model,full_finetuning\n{M},true\n", "Did you mean method?"),
        (f"model,fast_inference\n{M},true\n", "Did you mean generation?"),
        (f"model,gpu_memory_utilization\n{M},0.5\n", "Did you mean vllm_share?"),
        (f"model,unsloth_tiled_mlp\n{M},true\n", "Did you mean tiled_mlp?"),
        (f"model,qat_scheme\n{M},true\n", "setting changes memory"),
        (json.dumps({"model": M, "rank": 8}), "Did you mean lora_r?"),
        (f"base_model,lora_r\n{M},1\n", "no `model` column. Rename 'base_model'."),
        (f"{M},16\n", "add a header"),
        (f"model,lora_r,LORA-R\n{M},1,2\n", "'lora_r' twice"),
        (f'model,notes\n{M},ok\n{M},"open\n{M},ok\n', 'row 3: a quote (") is never closed'),
        ("model," + ",".join(f"c{at}" for at in range(600)) + f"\n{M}\n", "over 500 columns"),
        ("model\n" + "m\n" * (batch_file.MAX_ROWS + 1), "over 100,000 rows"),
        ('[{"model": "a"},\n{]', "line 2"),
        ("", "has no rows"),
        ("model\n", "has no rows"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_before_any_row_is_answered(batch, content, said):
    code, out, err = batch(content)
    assert (code, out, err.count("\n")) == (2, "", 1) and said in err and "runs.csv" in err


def test_a_bad_row_does_not_stop_the_others(batch):
    rows = [f"a,{M},0", "", "b,nothing.json,8", f"c,{M},8,16", "d,,8", f"e,{M},2.000", f'f,{M},"256,512"', f"g,{M},64"]
    outcome = batch("id,model,sequence_len\n" + "\n".join(rows))
    *bad, good = outcome.lines
    expected = [(2, "'0'"), (4, "nothing.json"), (5, "more cells"), (6, "`model`"), (7, "2 or 2000"), (8, "one value")]
    for line, (number, said) in zip(bad, expected, strict=True):
        assert line["error"].startswith(f"runs.csv, row {number}: ") and said in line["error"]
        assert line["error"] in outcome.err and "peak_bytes" not in line
    assert outcome.code == 2 and [line["id"] for line in outcome.lines] == list("abcdefg")
    assert good["run"]["sequence_len"] == 64 and "error" not in good


def test_bad_json_lines_are_bad_rows(batch):
    good = json.dumps({"model": M})
    lines = [good, "{oops", "[1]", '{"model": "a", "Model": "b"}', '{"model": 7}', good[:-1] + ', "dora": {}}', good]
    assert ["error" in line for line in batch("\n".join(lines)).lines] == [False, *[True] * 5, False]


def test_a_passed_column_never_takes_a_results_place(batch):
    outcome = batch(
        f"model,verdict,error,measured_batch_size,note_seq_len\n{M},mine,none,3,4\n", "--gpu T4 --format json"
    )
    [line] = outcome.lines
    assert (line["verdict"], line["input.verdict"], line["input.error"]) == ("fits", "mine", "none")
    assert "error" not in line and (line["measured_batch_size"], line["note_seq_len"]) == ("3", "4")
    assert "since results have it too: verdict" in outcome.err


@pytest.mark.parametrize("name", ["measured-runs.csv", "gemma-peaks.csv"])
def test_the_measurements_own_columns_pass_through(shared, name):
    passed = passed_through(read_rows(str(shared / "data" / name)), name)
    assert "id" in passed and all(column == kept for column, kept in passed.items())
    assert set(passed) <= {"id", "grade", "source", "notes"} | {each for each in passed if each.startswith("measured_")}


@pytest.mark.parametrize("output", ["csv", "json"])
def test_the_output_can_be_read_again(batch, output):
    first = batch(CLEAN, "--gpu T4 --format json").lines
    again = batch(batch(CLEAN, f"--gpu T4 --format {output}").out).lines
    assert [(line["run"], line["peaks"]) for line in again] == [(line["run"], line["peaks"]) for line in first]


def test_users_text_stays_text(batch):
    content = f"id,model,=note,delta\n=1+1,{M},@SUM(A1),-1.5\n[red]\x1b[2J,+cmd.json,,\n"
    good, bad = csv.DictReader(io.StringIO(batch(content, "--format csv").out))
    assert (good["id"], good["'=note"], good["delta"], bad["model"]) == ("'=1+1", "'@SUM(A1)", "-1.5", "'+cmd.json")
    assert "[red]\\x1b[2J" in batch(content, "").out


def test_the_table_has_a_line_for_each_row(batch):
    lines = batch(CLEAN + "z,nothing.json\n", "--gpu T4").out.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines[1:4]] == [("a", "oom"), ("é", "fits"), ("z", "error")]


def test_infinity_in_json_is_refused_and_not_taken_for_a_default(vramfit):
    result = vramfit("batch - --format json", stdin=b'{"model": "google/gemma_2b", "lora_r": Infinity}')
    assert result.code == 2
    assert "--lora-r 'Infinity'" in result.lines[0]["error"]
