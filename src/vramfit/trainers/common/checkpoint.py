"""The type that `torch_dtype="auto"` loads a checkpoint in."""

from vramfit.models.files.hf_config import DTYPES
from vramfit.models.model import Model


def checkpoint_dtype(model: Model) -> str | None:
    if model.spec is None:
        config = model.config or {}
        return DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    return "bf16" if model.spec.checkpoint_dtype == "mxfp4" else model.spec.checkpoint_dtype
