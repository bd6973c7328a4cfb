"""Finds and opens the launcher configs, accelerate's and DeepSpeed's, that go with a training file."""

import os
from pathlib import Path
from typing import Any

from vramfit.documents.document import Document, Node, read_document
from vramfit.documents.keys import Keys
from vramfit.errors import VramfitError

# What the files in trl/accelerate_configs say, which `accelerate_config` may name without a path.
_SHARED = {"mixed_precision": "bf16", "num_processes": 8}
_WRAPPED: dict[str, Any] = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_state_dict_type": "FULL_STATE_DICT",
}
_TRL_LAUNCHERS: dict[str, dict[str, Any]] = {
    "single_gpu": _SHARED | {"distributed_type": "NO", "num_processes": 1},
    "multi_gpu": _SHARED | {"distributed_type": "MULTI_GPU"},
    "fsdp1": _SHARED | {"distributed_type": "FSDP", "fsdp_config": _WRAPPED | {"fsdp_forward_prefetch": True}},
    "fsdp2": _SHARED | {"distributed_type": "FSDP", "fsdp_config": _WRAPPED | {"fsdp_version": 2}},
    **{
        f"zero{stage}": _SHARED | {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": stage}}
        for stage in (1, 2, 3)
    },
}


def blank_document(name: str) -> Document:
    return Document(Path(name), "{}", Node("flow", {}, 0, 2, 1, 0), True, ())


def is_accelerate(document: Document) -> bool:
    return "distributed_type" in document.values or "compute_environment" in document.values


def is_deepspeed(document: Document) -> bool:
    signs = ("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size")
    return any(key in document.values for key in signs)


def find_file(keys: Keys, key: str) -> Path | None:
    """Trainers look in the working directory.

    People also check a file from elsewhere, so its own folder and those above it come next, and last the bare name
    beside it.
    """
    written, folder = Path(os.path.expanduser(keys.text(key))), keys.document.path.parent
    places = (written, *(above / written for above in (folder, *folder.resolve().parents)), folder / written.name)
    return next(filter(os.path.isfile, places), None)


class LauncherConfigs:
    """A run's launcher configs. Each file is read once, however many fixes are tried."""

    def __init__(self, accelerate: Path | Document | None = None) -> None:
        self.documents: dict[Path, Document] = {}
        self._accelerate = accelerate

    def _read(self, path: Path) -> Document:
        if path not in self.documents:
            self.documents[path] = read_document(path)
        return self.documents[path]

    def named(self, keys: Keys, key: str, remedy: str = "Correct the path, or write its keys here.") -> Keys:
        """A section, or the file that `key` names."""
        if not isinstance(keys.get(key), str):
            return keys.section(key)
        if (path := find_file(keys, key)) is None:
            raise keys.refuse(key, f"there is no such file, here or beside {keys.document.path.name}. {remedy}")
        return Keys.of(self._read(path), "pydantic")

    def deepspeed(self, keys: Keys, key: str = "deepspeed") -> Keys | None:
        if not keys.is_on(key):
            return None
        config = self.named(keys, key, "Give its path with --deepspeed FILE.")
        if not config.prefix and is_accelerate(config.document):
            raise VramfitError(f"{config.document.path} is accelerate's file. Give it with --accelerate FILE.")
        if not config.prefix and not is_deepspeed(config.document):
            raise VramfitError(
                f"{config.document.path} has no zero_optimization or batch size of DeepSpeed's. Is it the right file?"
            )
        return config

    def launcher(self, keys: Keys) -> Keys | None:
        key = keys.first("accelerate_config", "config_file")
        if isinstance(self._accelerate, Document):
            launcher = Keys.of(self._accelerate, "pydantic")
        elif self._accelerate:
            launcher = Keys.of(self._read(self._accelerate), "pydantic")
        elif not keys.has(key):
            return None
        elif (name := keys.text(key)) in _TRL_LAUNCHERS and not os.path.isfile(name):
            return Keys(blank_document(f"TRL's {name}.yaml"), _TRL_LAUNCHERS[name], "pydantic")
        else:
            launcher = self.named(keys, key, "Give its path with --accelerate FILE.")
        if not launcher.has("distributed_type"):
            raise VramfitError(
                f"{launcher.document.path} has no distributed_type, which accelerate needs. Is it the right file?"
            )
        return launcher
