"""The interpreter against real Python, and what it must still know."""

import pytest

from benchmarks.python_reader.compare import UNKNOWN, compare, read
from benchmarks.python_reader.programs import program
from vramfit.errors import VramfitError
from vramfit.readers.scripts.python.escapes import Escapes
from vramfit.readers.scripts.python.journal import Join

START = "import outside\nfrom stand_in import record\n"


def misread(seeds):
    for seed in seeds:
        try:
            if compare(program(seed)).wrong:
                yield seed
        except VramfitError:  # a limit, which gives no answer
            continue


@pytest.mark.parametrize("seeds", [range(40, 52), pytest.param(range(1000, 1250), marks=pytest.mark.slow)])
def test_no_generated_program_is_misread(seeds):
    assert list(misread(seeds)) == []


@pytest.mark.parametrize(
    ("owner", "name", "broken"), [(Escapes, "escape", lambda *_: None), (Join, "widened", lambda *_: [])]
)
@pytest.mark.slow
def test_the_programs_catch_a_broken_reader(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    assert next(misread(range(2000)), None) is not None


def values(code):
    return {value for _, value in read(START + code.replace("SEE(", "record(0, "))}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def f():\n n = 1\n def g():\n  nonlocal n\n  n = 64\n g()\n return n\nSEE(f())", {64}),
        ("n = 1\nfor i in ():\n pass\nelse:\n n = 64\nSEE(n)", {64}),
        ("try:\n raise SystemExit\nfinally:\n SEE(64)", {64}),
        ("n = 1\ndef f():\n yield\n SEE(n)\nfor _ in f():\n n = 64", {1, 64}),
        ("n = 1\nwhile n < 50:\n n *= 4\nSEE(n)", {64}),
        ("for i, n in enumerate((1, 64)):\n SEE(n + i)", {1, 65}),
        ("SEE(8 if outside.flag() else 64)", {8, 64}),
        ("try:\n import fast\n n = 8\nexcept ImportError:\n n = 64\nSEE(n)", {8, 64}),
        ("def f():\n if outside.flag():\n  return 8\n return 64\nSEE(f())", {8, 64}),
        ("d = {'n': 8}\nimport json, logging\nlogging.getLogger().info(d)\njson.dumps(d)\nprint(d)\nSEE(d['n'])", {8}),
        ("d = {**outside.mapping(), 'n': 8}\nSEE(d['n'])", {8}),
        ("n = 8\nif outside.flag():\n n = 1\n raise SystemExit\nSEE(n)", {8}),
        ("import enum\nclass S(enum.Enum):\n BIG = 64\nSEE(S(64).value + S['BIG'].value)", {128}),
        ("from typing import NamedTuple\nclass P(NamedTuple):\n a: int\n b: int = 3\nx, y = P(8)\nSEE(x + y)", {11}),
        ("from pathlib import Path\nSEE((Path('a') / 'b.c').with_suffix('.d').name)", {"b.d"}),
        ("def f(n):\n return n if n < 2 else n * f(n - 1)\nSEE(f(4))", {24}),
    ],
)
def test_ordinary_python_is_followed(code, expected):
    assert values(code) == expected


@pytest.mark.parametrize(
    "code",
    [
        "d = {'n': 1}\nd.update(outside.mapping())\nSEE(d['n'])",
        "d = {'n': 1}\noutside.use([d])\nSEE(d['n'])",
        "d = {}\noutside.keep(d)\nd['n'] = 1\noutside.use()\nSEE(d['n'])",
        "n = 1\nfrom outside import *\nSEE(n)",
        "n = 1\nexec(outside.text())\nSEE(n)",
        "n = 1\nfor _ in outside.numbers():\n SEE(n)\n n *= 4",
        "n = 1\ndef f():\n global n\n n = 64\noutside.use(f)\nSEE(n)",
        "def f(n=1):\n SEE(n)\nf(*outside.numbers())",
        "class C(outside.Settings):\n n: int = 1\nSEE(C().n)",
        "@outside.command\ndef f(n=1):\n SEE(n)",
    ],
)
def test_what_is_not_followed_is_unknown(code):
    assert UNKNOWN in values(code)
