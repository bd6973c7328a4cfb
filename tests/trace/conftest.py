import json

import pytest

from tests.cli.conftest import vramfit  # noqa: F401
from vramfit import disk_cache
from vramfit.trace import cache


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    """An empty cache, no GPU and 80 columns."""
    for name, value in {disk_cache.VARIABLE: tmp_path / "cache", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": 80}.items():
        monkeypatch.setenv(name, str(value))
    return cache.folder()


@pytest.fixture
def saved(tmp_path):
    """Saves a config.json, and returns its folder."""

    def save(config):
        folder = tmp_path / config["model_type"]
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return save
