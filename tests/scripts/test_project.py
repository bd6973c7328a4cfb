"""A script's modules, files and environment, against what Python really does with them."""

from pathlib import Path

import pytest

from tests.scripts.conftest import MODEL, SFT
from tests.scripts.recording import UNKNOWN, read, run, write
from vramfit.errors import VramfitError
from vramfit.files import refuse_input

IMPORTS = "import json, os, shutil, subprocess, sys, yaml\nfrom pathlib import Path\n"
FILES = {
    "big.yaml": "base: &base\n  bs: 64\n  lr: 1e-4\nsame: *base\nmore: {<<: *base, 3: [a, b]}\n",
    "big.json": '{\n\t"bs": 64,\n\t"lr": 1e-4\n}',
    "big.toml": "bs = 1\n[train]\nname = 'a # b'\nbs = 64  # large\n",
    "empty.yaml": "# nothing\n",
    "settings.py": "bs = 64\ndef grow(cfg):\n    cfg['bs'] = 64\n",
    "kit/__init__.py": "from .sizes import BS\n",
    "kit/sizes.py": "from . import small\nfrom .deep.two import TWO\nBS = small.BS * TWO\n",
    "kit/small.py": "BS = 32\n",
    "kit/deep/two.py": "from ..small import BS\nimport pathlib\nTWO = BS // 16\nUP = pathlib.Path(__file__).parents[2]",
    "lib/extra.py": "bs = 64\n",
}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FILES)


def reading(code, **more):
    write({"train.py": IMPORTS + code})
    return read(**more)


@pytest.mark.parametrize(
    "code",
    [
        "c = {'bs': 1}; c.update(json.load(open('big.json'))); record(c)",
        "with open('big.yaml') as f:\n    c = yaml.load(f, Loader=yaml.FullLoader)\nc['same']['bs'] = 2; record(c)",
        "record(yaml.safe_load(Path('empty.yaml').read_text()) or {})",
        "record(json.loads((Path(__file__).resolve().parent / 'big.json').read_text()))",
        "record(json.load(open(os.path.join(os.path.dirname(os.path.abspath(__file__)), 'big.json'))))",
        "import types; record(json.load(open('big.json'), object_hook=lambda d: types.SimpleNamespace(**d)).bs)",
        "bs = 1\ntry:\n    from settings import *\nexcept ImportError:\n    pass\nrecord(bs)",
        "import settings; c = {'bs': 1}; settings.grow(c); record(c)",
        "import kit.deep.two as two; from kit import BS; record(BS, json.load(open(two.UP / 'big.json')))",
        "sys.path.insert(0, str(Path(__file__).parent / 'lib')); import extra; record(extra.bs)",
        "if 'lib' not in sys.path:\n    sys.path.append('lib')\nfrom extra import bs; record(bs)",
        "import importlib; record(importlib.import_module('kit.small').BS)",
        "os.chdir('kit'); record(json.load(open('../big.json')), os.path.basename(os.getcwd()))",
        "with open('new.json', 'w') as f:\n    json.dump({'bs': 2}, f)\nrecord(json.load(open('new.json')))",
        "Path('new.yaml').write_text('bs: 2'); record(yaml.safe_load(open('new.yaml')))",
        "shutil.copy('big.json', 'new.json'); record(json.load(open('new.json')))",
        "record(os.path.exists('big.json'), Path('big.yaml').is_file(), Path('pyproject.toml').exists())",
        "os.environ['BS'] = '2'; os.environ.setdefault('BS', '3'); record(int(os.getenv('BS', 1)), 'BS' in os.environ)",
        "record(os.environ.get('VRAMFIT_BS', 4), os.getenv('VRAMFIT_LR'), 'VRAMFIT_LR' in os.environ)",
        "record(sys.argv[1:], len(sys.argv))",
    ],
)
def test_it_reads_what_python_gives(code):
    assert reading(code).values == run() != []


@pytest.mark.parametrize(
    "code",
    [
        "c = {'bs': 1}; c.update(yaml.safe_load(open('absent.yaml'))); record(c['bs'])",
        "bs = 1; exec(open('settings.py').read()); record(bs)",
        "record(os.path.exists('out/checkpoint-10'))",
        "record(Path('kit').exists())",
        "record(os.environ['BS'])",
        "record(os.getenv('HF_TOKEN'))",
        "from dotenv import load_dotenv; load_dotenv(); record(os.getenv('BS', 1))",
        "import other; other.fill(os.environ); record(os.getenv('BS', 1))",
        "import other; json.dump(other.make(), open('big.json', 'w')); record(json.load(open('big.json'))['bs'])",
        "import other; other.save(open('big.json', 'w')); record(json.load(open('big.json'))['bs'])",
        "import other; open(f'{other.x()}/big.json', 'w'); record(json.load(open('big.json'))['bs'])",
        "import other\nif other.x():\n    open('big.json', 'w').write('{}')\nrecord(json.load(open('big.json'))['bs'])",
        "os.system('sed -i s/64/128/ big.json'); record(json.load(open('big.json'))['bs'])",
        "record(yaml.load(open('big.yaml'), Loader=yaml.BaseLoader)['base']['bs'])",
        "record(yaml.unsafe_load('bs: !!python/object/apply:int [3]')['bs'])",
        "from pydantic_settings import BaseSettings\nclass S(BaseSettings):\n    bs: int = 1\nrecord(S().bs)",
    ],
)
def test_what_cannot_be_known_is_unknown(code):
    assert reading(code).values == [UNKNOWN]


def test_a_value_knows_its_line_and_its_file_is_protected():
    pytest.importorskip("tomllib")
    found = reading(
        "import tomllib\nrecord(yaml.safe_load(open('big.yaml'))['base']['bs'], json.load(open('big.json'))['bs'],"
        "tomllib.load(open('big.toml', 'rb'))['train']['bs'])"
    )
    assert [(each.place, each.text) for each in found.places] == [
        ("big.yaml, line 2", "64"),
        ("big.json, line 2", "64"),
        ("big.toml, line 4", "64"),
    ]
    with pytest.raises(VramfitError, match="never overwrites"):
        refuse_input(Path("big.toml"))


def test_texts_stand_in_for_the_disk():
    texts = {Path("big.json"): '{"bs": 2}', Path("settings.py"): None, Path("made.py"): "bs = 3"}
    code = "import settings, made; record(json.load(open('big.json'))['bs'], settings.bs, made.bs)"
    assert reading(code, texts=texts).values == [2, UNKNOWN, 3]


def test_only_small_files_of_known_kinds_are_read():
    write({"secret.pem": "1", "huge.json": '{"bs": 1' + " " * 300_000 + "}"})
    assert reading("record(open('secret.pem').read(), json.load(open('huge.json')))").values == [UNKNOWN] * 2


def test_an_installed_project_is_found_from_its_root_but_hides_no_library():
    files = {
        "pyproject.toml": "",
        "src/mine/__init__.py": "bs = 8",
        "datasets/make.py": "",
        "datasets/__init__.py": "x=1",
    }
    write(
        files | {"jobs/go.py": "import mine, settings, datasets; record(mine.bs, settings.bs, datasets.x)"},
        "jobs/go.py",
    )
    assert read(script="jobs/go.py").values == [8, 64, UNKNOWN]


def test_a_copy_of_a_modelled_library_is_a_gap():
    write({"peft/__init__.py": ""})
    assert list(reading("import peft").gaps) == ["the project's own copy of peft"]


def test_dotenv_fills_in_what_the_environment_lacks():
    write({".env": "# sizes\nexport BS=64 # large\nLEN='512'\nRANKS=${OTHER}\n"})
    code = "import dotenv; dotenv.load_dotenv({}); record(*[os.getenv(x) for x in ('BS', 'LEN', 'RANKS', 'MORE')])"
    found = reading(code.format(""), environment={"LEN": "8"})
    assert found.values == ["64", "8", UNKNOWN, None]
    assert (found.places[0].place, found.places[0].text) == (".env, line 2", "64")
    assert found.world.assumptions() == ["MORE: taken to be unset, so the script's default holds."]
    assert reading(code.format("override=True"), environment={"LEN": "8"}).values[1] == "512"


@pytest.mark.parametrize(
    ("code", "is_gap"),
    [
        ("os.system('pip install trl && nvidia-smi > log 2>&1')", False),
        ("subprocess.check_call([sys.executable, '-m', 'pip', 'install', 'trl'])", False),
        ("os.system(f'mkdir -p {input()}')", False),
        ("os.system('cd jobs; python other.py')", True),
        ("subprocess.Popen(['vllm', 'serve', 'a'])", True),
        ("subprocess.run(input(), shell=True)", True),
    ],
)
def test_a_command_that_could_use_the_gpu_is_a_gap(code, is_gap):
    assert bool(reading(code).gaps) == is_gap


def trains(setup, batch="batch"):
    return IMPORTS + setup + "\n" + SFT.replace("BATCH = 2", f"BATCH = {batch}")


def test_a_fix_names_the_line_of_the_scripts_own_config(vramfit):
    write({"sizes.yaml": "\nbatch: 512", "job.py": trains("batch = yaml.safe_load(open('sizes.yaml'))['batch']")})
    assert "sizes.yaml, line 2" in " ".join(vramfit("check job.py --gpu L4").out.split())


def test_a_script_that_stops_without_a_variable_is_still_read(check):
    assert check(trains("assert os.getenv('PROJECT')", "2")).code == 0


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("p.add_argument('--model', required=True)", "`vramfit check ... -- python train.py --model ...`"),
        ("p.add_argument('--model'); assert p.parse_args().model", "`vramfit check ... -- python train.py ...`"),
    ],
)
def test_a_script_that_needs_arguments_asks_for_its_command(check, setup, message):
    script = trains(f"import argparse; p = argparse.ArgumentParser(); {setup}", "2")
    result = check(script.replace(f'"{MODEL}"', "p.parse_args().model"))
    assert result.code == 2
    assert message in " ".join((result.out + result.err).split())
