import runpy
from importlib.metadata import version
from pathlib import Path

import pytest

from vramfit.cli.app import parse
from vramfit.cli.command import COMMANDS, load_command

M = "google/gemma_2b"


def understood(line):
    call = parse(line.split())
    return call.command, call.argument, {key: value for key, value in call.raw.items() if value is not None}


@pytest.mark.parametrize(
    ("line", "command", "raw"),
    [
        (M, "plan", {}),
        (f"plan {M}", "plan", {}),
        (f"--gpu T4 -r 8,16 {M}", "plan", {"gpu": "T4", "lora_r": "8,16"}),
        (f"--gpu T4 explain {M}", "explain", {"gpu": "T4"}),
        (f"--html models {M}", "plan", {"html": "models"}),
        (f"{M} --lora_r=8 -s512", "plan", {"lora_r": "8", "sequence_len": "512"}),
        (f"{M} --lora-mlp False", "plan", {"lora_mlp": "False"}),
        (f"-m no,yes {M}", "plan", {"lora_mlp": "no,yes"}),
        (f"{M} --dora", "plan", {"dora": "true"}),
        (f"--dora {M}", "plan", {"dora": "true"}),
        (f"--dora false {M}", "plan", {"dora": "false"}),
        (f"--plain-ranking --trust-remote-code {M}", "plan", {"plain_ranking": "true", "trust_remote_code": "true"}),
        (f"explain --expandable-segments {M} -b 2", "explain", {"expandable_segments": "true", "batch_size": "2"}),
        (f"explain --checkpointing {M}", "explain", {"checkpointing": "true"}),
        (f"explain --checkpointing reentrant {M}", "explain", {"checkpointing": "reentrant"}),
        (f"explain --dora -- {M}", "explain", {"dora": "true"}),
        (f"spec {M} --set a=1 --set=b=2", "spec", {"set": ["a=1", "b=2"]}),
    ],
)
def test_lines_as_people_type_them(line, command, raw):
    assert understood(line) == (command, M, raw)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"explian {M}", "Did you mean `vramfit explain`?"),
        ("modles", "Did you mean `vramfit models`?"),
        ("explain", "needs MODEL"),
        ("--gpu T4 --emit trl", "--emit needs MODEL"),
        ("plan -s 2k", "needs MODEL, or --gpu"),
        (f"{M} --seq-len 512", "Did you mean --sequence-len?"),
        (f"{M} --optimiser sgd", "Did you mean --optimizer?"),
        (f"{M} --json", "Did you mean --format?"),
        (f"{M} -z", "See `vramfit plan --help-all`"),
        (f"{M} --gpu", "'--gpu' requires an argument"),
        (f"{M} -r 8 16", "A list takes commas"),
        (f"{M} --gpu RTX 4090", "needs quotes"),
        (f"{M} --dora maybe", "--dora 'maybe': use true or false"),
        (f"--dora maybe {M}", "--dora 'maybe': use true or false"),
        (f"{M} -b -1", "--batch-size '-1'"),
        (f"{M} -s 0", "--sequence-len '0'"),
        (f"{M} -r 1e30", "--lora-r '1e30'"),
        (f"{M} --format xml", "use one of table, json, csv"),
        (f"{M} --gpu T4-32GB", "Did you mean T4"),
        (f"{M} --test-set-gpu-mem-capacity 24", "Did you mean 24GiB?"),
        (f"{M} --gpu T4 -e no -a no -m no", "nothing would train"),
        (f"{M} --gpu T4 --lora-targets qkv", "no module 'qkv'"),
        (f"{M} --gpu T4 --method full -r 8", "--lora-r does not apply"),
        (M, "--vram"),
        (f"explain {M} -r 8,16", "`vramfit plan` takes a list"),
        (f"explain {M} --set layers", "layers"),
        (f"explain {M} --html nowhere/page.html", "Cannot write nowhere/page.html"),
        ("explain gema_2b.json", M),
        (f"{M} --dataset a.jsonl .", "quote the glob"),
        ("models extra", "Unexpected argument 'extra'"),
        ("batch absent.csv", "Cannot read absent.csv"),
    ],
)
def test_bad_input_is_one_message(vramfit, line, said):
    code, out, err = vramfit(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("Error: ") and said in err


def test_an_error_cannot_drive_the_terminal(vramfit):
    outcome = vramfit("batch", "\x1b[2Jabsent.csv")
    assert "\\x1b[2Jabsent.csv" in outcome.err and "\x1b" not in outcome.err


def test_version(vramfit):
    assert vramfit("--version") == (0, f"vramfit {version('vramfit-planner')}\n", "")


def test_the_overview_lists_every_command(vramfit):
    code, out, _ = vramfit("--help")
    assert code == 0 and all(f"│ {name} " in out for name in COMMANDS)
    assert vramfit("") == (2, out, "")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_option_within_80_columns(vramfit, name):
    code, out, _ = vramfit(f"{name} --help-all")
    assert code == 0 and max(map(len, out.splitlines())) <= 80
    assert all(option.flag in out for option in load_command(name).options)


def test_help_puts_common_options_first(vramfit):
    out = vramfit(f"--gpu T4 {M} --help-all").out
    places = [
        out.index(flag)
        for flag in ("vramfit meta-llama/", "│ --gpu ", "│ --batch-size", "│ --format", "│ --headroom", "│ --engine")
    ]
    assert places == sorted(places)


def test_the_options_page_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "options.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["current_page"](), "run python docs/options.py"
