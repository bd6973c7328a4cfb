from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """Other projects' files, which sit beside the checkout and are never copied into it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
