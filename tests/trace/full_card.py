"""A stand-in for the driver of a T4 that reports 15 GiB free, and refuses the first weight."""

import os
import sys


def install():
    import torch

    import vramfit.measure.steps  # noqa: F401  The libraries would ask for the card's details as they load.

    def refuse():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    def cap(share):
        settings = [value for name, value in os.environ.items() if name.endswith("ALLOC_CONF")]
        print(f"capped at {share} of the card, with settings {settings}", file=sys.stderr)

    cuda = torch.cuda
    cuda.is_available, cuda._lazy_init, cuda.set_per_process_memory_fraction = lambda: True, refuse, cap
    cuda.get_device_name, cuda.get_device_capability = lambda: "Tesla T4", lambda: (7, 5)
    cuda.mem_get_info = lambda: (15 * 2**30, 16 * 2**30)
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda: 512
    cuda.reset_peak_memory_stats = cuda.synchronize = lambda: None


def starting_with(folder, source):
    """The environment of Python processes that each run this source first."""
    (folder / "sitecustomize.py").write_text(source, encoding="utf-8")
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = os.pathsep.join([str(folder), root, os.environ.get("PYTHONPATH", "")])
    return os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "0"}


def with_a_full_card(folder):
    return starting_with(folder, "from tests.trace.full_card import install; install()")
