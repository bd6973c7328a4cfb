"""The files of a folder that could start training."""

import os
import re
from contextlib import suppress
from pathlib import Path

from vramfit.errors import VramfitError

PYTHON, SHELL = (".py", ".ipynb"), (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
MOST_FILES, MOST_CANDIDATES = 50_000, 500
_START_BYTES = 2**22
_NOT_THE_PROJECTS = re.compile(r"\..*|__pycache__|node_modules|site-packages|wandb|checkpoint-\d+|tests?")
# A script that only hands over to another still has to name it, or training.
_MAY_TRAIN = re.compile(rb"(?i)train|backward|fine.?tun|sft|dpo|grpo|lora")
_KEY = rb"""(?m)(?:^["']?|[{,]\s*["']?)(?:%b)["']? *:"""  # of a YAML file's top level, or in JSON
_NAMES_A_MODEL = re.compile(_KEY % rb"base_model|model_name_or_path")
_MAY_NAME_A_MODEL = re.compile(rb"(?m)^model *:")  # a project's own config has that key too
_HAS_AN_OUTPUT = re.compile(rb"(?m)^(output_dir|datasets) *:")
# LLaMA-Factory's files for chat, export and evaluation name a model, and do not train it.
_ONLY_INFERS = re.compile(_KEY % rb"infer_backend|export_dir|save_dir|adapter_name_or_path|template")
_TRAINS = re.compile(_KEY % rb"output_dir|datasets?|dataset_name|do_train|stage|learning_rate|per_device_train_\w+")


def _is_training_file(text: bytes, suffix: str) -> bool:
    """One that names a trainer's model counts unless it shows another use: to skip it would let a gate pass."""
    if _NAMES_A_MODEL.search(text):  # in JSON, a run's results name their model too
        return bool(_TRAINS.search(text)) or not (suffix == ".json" or _ONLY_INFERS.search(text))
    return bool(_MAY_NAME_A_MODEL.search(text) and _HAS_AN_OUTPUT.search(text))


def _could_train(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (*PYTHON, *SHELL, ".yaml", ".yml", ".json") or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as stream:
        text = stream.read(_START_BYTES).replace(b"\0", b"").removeprefix(b"\xef\xbb\xbf").lstrip(b"\xff\xfe")
        return bool(_MAY_TRAIN.search(text)) if suffix in (*PYTHON, *SHELL) else _is_training_file(text, suffix)
    return True  # so that the reader says why it cannot be read


def candidates_in(folder: Path) -> list[Path]:
    """In the order of their paths. Reading one may still show that it starts no training."""
    found, seen = list[Path](), 0
    for root, folders, names in os.walk(folder):
        folders[:] = [
            each
            for each in folders
            if not (_NOT_THE_PROJECTS.fullmatch(each) or os.path.exists(Path(root, each, "pyvenv.cfg")))
        ]
        found += filter(_could_train, (Path(root, name) for name in names))
        seen += len(names)
        if seen > MOST_FILES or len(found) > MOST_CANDIDATES:
            limits = f"{MOST_FILES:,} files, or {MOST_CANDIDATES} that could train"
            raise VramfitError(f"{folder} is over the limit of {limits}. Name a folder within it.")
    return sorted(found)
