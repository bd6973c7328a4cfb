"""Command lines, against the real parsers."""

import dataclasses
import random
import sys

import pytest

from tests.scripts.recording import UNKNOWN, compare, read, run, write
from vramfit.readers.scripts.surroundings.dataclass_parsers import library_fields
from vramfit.readers.scripts.values import Name, Unknown

# Each declaration, with the name under which it is read and some ways to give it.
ARGUMENTS = [
    ("'-b', '--batch-size', type=int, default=1", "batch_size", ["-b64", "-b 2", "--batch-size=8", "--batch 4"]),
    ("'--lr', type=float, default='1e-4'", "lr", ["--lr 3", "--lr=-1", "--lr -2.5"]),
    ("'--fast', action='store_true'", "fast", ["--fast", "--fa"]),
    ("'--slow', dest='fast', action='store_false'", "fast", ["--slow"]),
    ("'--pack', action=argparse.BooleanOptionalAction, default=True", "pack", ["--pack", "--no-pack"]),
    ("'--truth', type=bool, default=False", "truth", ["--truth False", "--truth="]),
    ("'--own', type=lambda s: s.lower() == 'true', default=True", "own", ["--own False", "--own TRUE"]),
    ("'--sizes', nargs='+', type=int, default=[1]", "sizes", ["--sizes 1 2", "--sizes=3"]),
    ("'--names', nargs='*'", "names", ["--names", "--names a b"]),
    ("'--maybe', nargs='?', const='7', type=int", "maybe", ["--maybe", "--maybe 2"]),
    ("'--add', action='append', default=['a']", "add", ["--add b", "--add c --add d"]),
    ("'--more', action='extend', nargs=2", "more", ["--more b c"]),
    ("'-v', action='count'", "v", ["-v", "-vv", "-vb3"]),
    ("'--big', action='store_const', const=64, dest='batch_size'", "batch_size", ["--big"]),
    ("'--quiet', default=argparse.SUPPRESS", "quiet", ["--quiet q"]),
    ("'model'", "model", ["name", "-- name"]),
    ("'data', nargs='?', default='d'", "data", ["rows"]),
    ("'opts', nargs=argparse.REMAINDER", "opts", ["x=1 --y"]),
]
FIELDS = [
    ("bs: int = 1", ["--bs 64", "--bs=2"]),
    ("max_len: Optional[int] = None", ["--max_len 8", "--max-len 9", "--max 3"]),
    ("rate: 'float' = field(default=0.1, metadata={'help': 'h', 'aliases': ['-r']})", ["-r 2", "--rate 1e-3"]),
    ("pack: bool = True", ["--no_pack", "--pack false", "--no-pack", "--pack"]),
    ("fast: bool | None = None", ["--fast yes", "--fast 0"]),
    ("lora: Optional[bool] = field(default=False)", ["--lora", "--lora T"]),
    ("names: List[str] = field(default_factory=lambda: ['q'])", ["--names a 1"]),
    ("sizes: list[int] | None = None", ["--sizes 1 2"]),
    ("bits: Literal[4, 8] = 4", ["--bits 8"]),
    ("mode: Literal['a', 'b'] = 'a'", ["--mode b"]),
    ("name: str = 'n'", ["--name 12"]),
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def some_words(chance, ways):
    return " ".join(chance.choice(chance.choice(ways)) for _ in range(chance.randrange(5))).split()


def argparse_cases(count):
    for chance in map(random.Random, range(count)):
        chosen = chance.sample(ARGUMENTS, 5)
        lines = [f"p.add_argument({each})" for each, *_ in chosen]
        lines.insert(
            chance.randrange(6), f"p.set_defaults({chance.choice(chosen)[1]}={chance.choice(['None', '[5]'])})"
        )
        parse = chance.choice(["a = p.parse_args()", "a, rest = p.parse_known_args(); record(rest)"])
        shown = ", ".join(f"getattr(a, '{name}', 'absent')" for _, name, _ in chosen)
        opening = f"import argparse\np = argparse.ArgumentParser(allow_abbrev={chance.random() < 0.8})"
        write({"train.py": "\n".join([opening, *lines, parse, f"record({shown})"])})
        yield some_words(chance, [*(each[2] for each in chosen), ["--other 1"]])


def dataclass_cases(count):
    for chance in map(random.Random, range(count)):
        chosen = chance.sample(FIELDS, 6)
        first, second = ("\n    ".join(each for each, _ in part) for part in (chosen[:3], chosen[3:]))
        parse = chance.choice(
            ["parse_args_into_dataclasses()", "parse_args_and_config()", "parse_yaml_file('c.yaml', True)"]
        )
        script = (
            "from dataclasses import asdict, dataclass, field\nfrom typing import List, Literal, Optional\n"
            f"from trl import TrlParser\n@dataclass\nclass A:\n    {first}\n@dataclass\nclass B:\n    {second}\n"
            f"a, b = TrlParser((A, B)).{parse}\nrecord(*asdict(a).values(), *asdict(b).values())"
        )
        name = chosen[0][0].partition(":")[0]
        write({"train.py": script, "c.yaml": f"{name}: {chance.choice(['4', repr('1'), 'null'])}"})
        yield some_words(chance, [each for _, each in chosen]) + ["--config", "c.yaml"] * ("config" in parse)


def test_generated_parsers_agree_with_argparse():
    ran, known = compare(argparse_cases(300))
    assert known > 0.99 * ran > 500


@pytest.mark.slow
def test_generated_dataclasses_agree_with_trl():
    ran, known = compare(dataclass_cases(200))
    assert known > 0.95 * ran > 500


@pytest.mark.slow
def test_each_field_of_a_library_goes_to_its_own_class():
    import trl

    kinds = ("SFTConfig", "ModelConfig", "ScriptArguments", "DatasetMixtureConfig")
    for kind in kinds:
        for each in filter(lambda each: each.init, dataclasses.fields(getattr(trl, kind))):
            assert kind in [name for name in kinds if library_fields(Name(f"trl.{name}"))(each.name)], each.name


PARSER = (
    "import argparse, json, sys, other\np = argparse.ArgumentParser({})\np.add_argument('--bs', type=int, default=1)\n"
)


def reading(code, words=(), keywords=""):
    write(
        {
            "train.py": PARSER.format(keywords) + code,
            "big.json": '{"bs": 64}',
            "args.txt": "--bs\n64\n",
            "other.py": "?",
        }
    )
    return read(words)


@pytest.mark.parametrize(
    ("code", "words", "keywords"),
    [
        ("p.set_defaults(**json.load(open('big.json'))); record(p.parse_args().bs)", "", ""),
        ("sys.argv = ['x', '--bs', '64']; record(p.parse_args().bs)", "", ""),
        ("sys.argv += ['--bs', '64']; record(p.parse_args().bs)", "--bs 2", ""),
        ("record(p.parse_args().bs)", "@args.txt", "fromfile_prefix_chars='@'"),
        ("record(p.parse_args(namespace=argparse.Namespace(bs=64)).bs)", "", ""),
        ("record(argparse.ArgumentParser(parents=[p], add_help=False).parse_args().bs)", "--bs 64", ""),
        ("a = p.parse_args(); vars(a).update(json.load(open('big.json'))); record(a.bs)", "", ""),
        (
            "s = p.add_subparsers(dest='do').add_parser('go'); s.add_argument('-n', type=int)\n"
            "s.set_defaults(run=lambda a: record(a.n * a.bs)); a = p.parse_args(); a.run(a)",
            "--bs 2 go -n 32",
            "",
        ),
    ],
)
def test_other_ways_to_parse(code, words, keywords):
    found = reading(code, words.split(), keywords)
    write({"other.py": ""})
    assert found.values == run(words.split()) == [64]
    assert not found.gaps


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("p.set_defaults(**other.load())", []),
        ("other.add_arguments(p)", []),
        ("p.add_argument(other.name())", []),
        ("if other.x():\n    p.set_defaults(bs=64)", []),
        ("p.add_argument('--load', action=other.Load)", ["--load", "x"]),
        ("sys.argv = other.words()", []),
        ("", [Unknown()]),
        ("", ["--bs", "2", Unknown()]),
        ("", ["--bs", Unknown()]),
        ("", ["--bs"]),
    ],
)
def test_what_could_be_set_unseen_is_unknown(code, words):
    assert reading(f"{code}\nrecord(p.parse_args().bs)", words).values == [UNKNOWN]


def test_an_unknown_value_leaves_the_other_options_known():
    code = "p.add_argument('--out'); record(p.parse_args().bs)"
    assert reading(code, ["--out", Unknown()]).values == [1]
    assert reading(code, [Unknown(), "--bs", "2"]).values == [2]


def test_a_value_is_placed_at_its_word():
    assert reading("record(p.parse_args().bs)", ["--bs=64"]).places[0].text == "64"


def test_a_word_that_no_parser_took_is_a_doubt():
    assert list(reading("p.parse_known_args()", ["--bs", "2", "--batch", "64"]).world.doubts()) == ["batch"]
    assert list(reading("", ["--bs", "2"]).world.doubts()) == ["bs"]
    assert not reading("record(sys.argv[1])", ["a.yaml"]).world.doubts()


def test_a_required_argument_is_named_with_the_command():
    found = reading("p.add_argument('--model', required=True); a = p.parse_args(); record(a.model, a.bs)")
    assert found.values == [UNKNOWN, 1]
    assert "`vramfit check ... -- python train.py --model ...`" in found.world.causes()[0]


SIGNATURE = "def main(batch_size: int = 1, name: str = 'n', pack: bool = True, rate: float = 0.5):\n"
BODY = "    record(batch_size, name, pack, rate)\n"
USUAL = [["--batch-size 64", "--batch-size=2"], ["--name 12", "--name a/b"], ["--pack", "--no-pack"], ["--rate 1e-4"]]
PROGRAMS = {
    "click": (
        "import click\n@click.command()\n@click.option('-b', '--batch-size', default=4)\n"
        "@click.option('--model', '--name', 'name', type=click.Choice(['12', 'a/b']))\n"
        f"@click.option('--pack/--no-pack')\n@click.option('--rate', type=float)\n{SIGNATURE}{BODY}main()",
        [*USUAL, ["-b8", "-b 3"]],
    ),
    "click.core": (
        "import click\n@click.group()\n@click.option('--pack', is_flag=True)\ndef cli(pack):\n    record(pack)\n"
        "@cli.command()\n@click.argument('size', type=int)\ndef train_it(size):\n    record(size)\ncli()",
        [["--pack"], ["train-it 64", "train-it 2"]],
    ),
    "typer": (f"import typer\n{SIGNATURE}{BODY}typer.run(main)", USUAL),
    "typer.main": (
        "import typer\nfrom typing import Annotated, Optional\napp = typer.Typer()\n@app.command()\n"
        "def main(name: Optional[str] = typer.Argument(None),"
        " batch_size: Annotated[int, typer.Option('--bs', '-b')] = 1,"
        f" pack: bool = typer.Option(False, '--pack'), rate: float = typer.Option(default=0.5)):\n{BODY}app()",
        [["--bs 64", "-b 2"], ["model"], ["--pack"], ["--rate 2"]],
    ),
    "fire": (
        f"import fire\n{SIGNATURE}{BODY}fire.Fire(main)",
        [*USUAL[:2], ["-b 64", "--batch_size 8", "16"], ["--pack", "--nopack", "--pack false"], ["-r [a,1]", "-r a,b"]],
    ),
    "fire.core": (
        "import fire\nclass Job:\n    def __init__(self, size=1):\n        self.size = size\n"
        "    def train(self, n=2, **more):\n        record(self.size, n, more)\nfire.Fire(Job)",
        [["train"], ["train"], ["--size 64"], ["--n=3", "--other x"]],
    ),
    "absl": (
        "from absl import app, flags\nBS = flags.DEFINE_integer('bs', 1, '')\nflags.DEFINE_bool('pack', True, '')\n"
        "app.run(lambda argv: record(BS.value, flags.FLAGS.pack, argv[1:]))",
        [["--bs 64", "--bs=2", "-bs 3"], ["--pack", "--nopack", "--pack=false"], ["word"]],
    ),
    "tyro": (f"import tyro\n{SIGNATURE}{BODY}tyro.cli(main)", [*USUAL, ["--batch_size 8"]]),
}


@pytest.mark.parametrize("module", PROGRAMS)
def test_entry_points_agree_with_their_libraries(module):
    pytest.importorskip(module)
    script, ways = PROGRAMS[module]

    def cases():
        for chance in map(random.Random, range(40)):
            if flags := sys.modules.get("absl.flags"):  # they outlive a run
                flags.FLAGS.remove_flag_values([each for each in ("bs", "pack") if each in flags.FLAGS])
            yield some_words(chance, ways)

    write({"train.py": script})
    ran, known = compare(cases())
    assert known == ran > 10
