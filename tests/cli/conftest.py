import io
import json
import sys
from typing import NamedTuple

import pytest

from vramfit.cli.main import run
from vramfit.gpus.capacity import capacity_for


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def prose(self):
        """stdout with its wrapping undone."""
        return " ".join(self.out.split())


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """No GPU, no network, an empty working directory and 80 columns, wherever the tests run."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    capacity_for.cache_clear()
    yield
    capacity_for.cache_clear()


@pytest.fixture
def vramfit(capsys, monkeypatch):
    """Runs a command line in this process. The first argument is split at spaces."""

    def call(line, *words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()  # what the test printed before, as DeepSpeed does on import
        code = run([*line.split(), *map(str, words)])
        return Outcome(code, *capsys.readouterr())

    return call
