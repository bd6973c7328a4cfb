import json

import pytest

from tests.cli.conftest import plain_machine, vramfit  # noqa: F401


@pytest.fixture(scope="session")
def parallel_reference(shared):
    return json.loads((shared / "reference/parallel-reference.json").read_text())


@pytest.fixture(scope="session")
def offload_reference(shared):
    return json.loads((shared / "reference/offload-reference.json").read_text())
