import gc
import os
from pathlib import Path

import pytest

# Answers must not depend on what the machine has installed. Subprocesses, and tests' modules as they load, see it too.
os.environ["VRAMFIT_VERSIONS"] = "latest"
os.environ["HF_HUB_OFFLINE"] = "1"  # nor on the Hub, which is asked about the checkpoints that Unsloth swaps in
for activated in ("VIRTUAL_ENV", "CONDA_PREFIX"):
    os.environ.pop(activated, None)
# Many tests start vramfit as a process, which would otherwise compile it each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each worker has one core. torch's threads spin while they wait for one, which made some tests ten times as slow.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Counting real tensors starts with a full collection, which would walk all that torch and earlier tests left."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_trace_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VRAMFIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Other projects' files, which sit beside the checkout and are never copied into it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
