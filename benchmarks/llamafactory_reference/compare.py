"""What vramfit says of the same files."""

import json
import tempfile
from contextlib import contextmanager
from math import prod
from pathlib import Path

from benchmarks.llamafactory_reference import cases
from vramfit.errors import VramfitError
from vramfit.estimator import assess
from vramfit.memory.timeline import WINDOWS
from vramfit.models.weights.modules import modules_of
from vramfit.options.declared import parse_options
from vramfit.readers.training_file import open_training_file
from vramfit.run.kernels import cublas_workspace_bytes


@contextmanager
def tiny_models():
    """A folder with each model's config.json."""
    with tempfile.TemporaryDirectory() as folder:
        for name, config in cases.MODELS.items():
            Path(folder, name).mkdir()
            Path(folder, name, "config.json").write_text(json.dumps(config), encoding="utf-8")
        yield Path(folder)


def job_of(folder, changes, versions):
    """None if vramfit refuses the file. The CPU's attention kernel keeps what an A100's keeps."""
    path = folder / "train.yaml"
    path.write_text(cases.file_text(changes), encoding="utf-8")
    named = " ".join(f"{package}={version}" for package, version in versions.items())
    flags = parse_options({"gpu": "A100-80GB", "versions": named, "padded": is_padded(changes)})
    try:
        return open_training_file(path, flags, trainer="llamafactory").job
    except VramfitError:
        return None


def is_padded(changes):
    return bool(changes.get("neat_packing") or changes.get("cutoff_len") == cases.ODD_LENGTH)


def step_peak_bytes(job):
    """Without cuBLAS's two workspaces, which a CPU does not have."""
    peaks = assess(job).peaks
    return max(size for name, size in peaks.items() if name != WINDOWS[0]) - 2 * cublas_workspace_bytes(job)


def real_peak_bytes(job, real):
    """On a CPU the head stays a view of the mapped checkpoint, so the originals of quantized weights stay too."""
    modules = modules_of(job.model.spec).counted()
    quantized = sum(prod(each.shape) * n for each, n in modules if each.kind == "linear" and each.group != "head")
    return real["step_peak_bytes"] - (2 * quantized if job.run.quant else 0)
