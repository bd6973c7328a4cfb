"""The data and the chat template in a LLaMA-Factory file: what a new file says, and the keys that change its rows."""

import glob
import json
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.errors import VramfitError
from vramfit.files import read_json_object
from vramfit.models.model import Model
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import DataFile, data_files
from vramfit.trainers.common.named_data import NamedData, all_of
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit, hold_evaluation, leaves_some_out
from vramfit.trainers.common.schedule import saving, schedule

# Its name for each family's template, from its list of models in 0.9.5. The first pattern that matches the model's
# type, vocabulary and name wins.
_TEMPLATES = {
    "deepseek-r1": "deepseekr1",
    "deepseek-coder-\\d": "deepseekcoder",
    "^deepseek_v2 ": "deepseek",
    "^deepseek_v3 ": "deepseek3",
    "^llama 128256 ": "llama3",
    "smollm2": "smollm2",
    r"\byi-": "yi",
    "^llama 320(00|16) (?!.*tinyllama)": "llama2",
    "^llama4": "llama4",
    "ministral-3-": "ministral3",
    "ministral|nemo-": "ministral",
    "^mistral3 |(mi|dev|magi)stral-small": "mistral_small",
    "^mi[sx]tral ": "mistral",
    "^qwen2(_5)?_vl ": "qwen2_vl",
    "^qwen2 ": "qwen",
    "^qwen3_vl.*instruct": "qwen3_vl_nothink",
    "^qwen3_vl": "qwen3_vl",
    "^qwen3_5": "qwen3_5",
    "^qwen3.*instruct": "qwen3_nothink",
    "^qwen3": "qwen3",
    "^gemma ": "gemma",
    "^gemma(2|3_text) ": "gemma2",
    "^gemma3 ": "gemma3",
    r"^gemma4.*-e\db": "gemma4n",
    "^gemma4": "gemma4",
    "phi-4-mini": "phi4_mini",
    "phi-4": "phi4",
    "^phi3 ": "phi",
    "^gpt_oss ": "gpt_oss",
    "^granite ": "granite3",
    "^glm4_moe_lite ": "glm4_7",
    "^glm4_moe ": "glm4_moe",
    "^glm4 ": "glm4",
    "^lfm2": "lfm2",
}
_LOADERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}  # its FILEEXT2TYPE
# It skips a row with a role that has no tag.
_ROLES = {f"{role}_tag": role for role in ("user", "assistant", "system")}
_MESSAGES = {"role_tag": "role", "content_tag": "content", **_ROLES}
# Its dataset_info.json's entry for each shape of row.
_ENTRIES: dict[str, dict[str, Any]] = {
    "alpaca": {},
    "conversations": {"formatting": "sharegpt"},
    "messages": {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": _MESSAGES},
    "prompt": {"columns": {"prompt": "prompt", "response": "completion"}},
    "text": {"columns": {"prompt": "text"}},
    "pairs": {"ranking": True, "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}},
}


def template_of(model: Model) -> str:
    words = f"{model.family} {model.spec.vocab_size if model.spec else 0} {model.name}".lower()
    return next((name for pattern, name in _TEMPLATES.items() if re.search(pattern, words)), "default")


def _pairs_entry(file: DataFile) -> dict[str, Any] | None:
    """For pairs whose prompt is not under `prompt`: ShareGPT's, with one message to an answer, and Alpaca's."""
    columns = {name: name for name in ("chosen", "rejected", "system", "history", "tools") if file.has(name)}
    answer = file.row.get("chosen")
    if file.is_chat("conversations") and isinstance(answer, dict) and "from" in answer:
        return {"formatting": "sharegpt", "ranking": True, "columns": {"messages": "conversations", **columns}}
    asked = next(filter(file.has, ("prompt", "instruction", "question")), "prompt")
    if asked == "prompt" or not isinstance(answer, str) or file.is_chat(asked):
        return None
    query = {"query": name} if (name := next(filter(file.has, ("input", "context")), None)) else {}
    return {"ranking": True, "columns": {"prompt": asked, **query, **columns}}


def _form(job: Workload, file: DataFile) -> dict[str, Any]:
    """It looks up every column that the entry names or leaves to the default, and no other."""
    file.require_plain("LLaMA-Factory")
    if not file.hub and _LOADERS.get(file.path.suffix) != file.loader:
        endings = " or ".join(suffix for suffix, loader in _LOADERS.items() if loader == file.loader)
        raise VramfitError(
            f"LLaMA-Factory goes by a file's ending, and would not read {file.path}. "
            f"Save it uncompressed as {endings}, or use --emit python."
        )
    if job.run.task != "kto" and not job.objective.supervised and (pairs := _pairs_entry(file)):
        return pairs
    entry = _ENTRIES.get(file.shape)
    if file.renames and file.shape in ("messages", "conversations"):  # the messages say which of the two they are
        entry = _ENTRIES["conversations" if "from" in file.row[file.shape][0] else "messages"]
        entry = entry | {"columns": {"messages": file.shape}}
    is_nested = any(map(file.is_chat, ("prompt", "chosen", "completion")))
    if job.objective.supervised and (entry is None or is_nested or entry is _ENTRIES["text"]):
        raise file.unfit(
            "LLaMA-Factory", "conversations, or text under prompt and completion. --emit python takes these rows"
        )
    if not job.objective.supervised and (
        is_nested or not file.has("prompt", "label" if job.run.task == "kto" else "chosen")
    ):
        answers = "completion and label" if job.run.task == "kto" else "chosen and rejected"
        raise file.unfit("LLaMA-Factory", f"text under prompt, {answers}. --emit python takes these rows")
    entry = entry or {}
    columns = entry.get("columns", {}) | {name: name for name in ("system", "history", "tools") if file.has(name)}
    if job.run.task == "kto":
        columns["kto_tag"] = "label"
    if not columns and "formatting" not in entry and (file.renames or not file.has("input")):
        columns = {"prompt": "instruction"}
    if columns:  # with any columns named, all the others are unset
        columns = _usual_columns(entry, file) | columns
    return entry | ({"columns": columns} if columns else {})


def _entry(job: Workload, file: DataFile, folder: Path) -> dict[str, Any]:
    form = _form(job, file)
    if "columns" in form:
        form = form | {"columns": {role: file.key(column) for role, column in form["columns"].items()}}
    if not file.hub:
        return {"file_name": os.path.relpath(file.path, folder), **form}
    place = zip(("hf_hub_url", "subset", "split"), file.hub, strict=True)
    return {key: value for key, value in place if value} | form


def _usual_columns(entry: dict[str, Any], file: DataFile) -> dict[str, str]:
    if "columns" in entry:
        return {}
    query = "input" if file.has("input") else "context"
    usual = {"prompt": "instruction", "query": query, "response": "output", "messages": "conversations"}
    return {key: column for key, column in usual.items() if file.has(column)}


def _listing(job: Workload) -> tuple[Path, dict[str, dict[str, DataFile]]]:
    """The folder of dataset_info.json, and for each key the files under their names there."""
    sets = {"dataset": data_files(job), "eval_dataset": data_files(job, evaluation=True)}
    folder = next((file.path.parent for files in sets.values() for file in files if not file.hub), Path())
    named: dict[str, dict[str, DataFile]] = {}
    taken: set[str] = set()
    for key, files in sets.items():
        for file in files:
            stem = file.path.stem.replace(",", "_").strip()  # commas part the names
            name = next(each for n in count(1) if (each := f"{stem}_{n}" if n > 1 else stem) not in taken)
            named.setdefault(key, {})[name] = file
            taken.add(name)
    return folder, named


def boilerplate(job: Workload) -> dict[str, Any]:
    folder, sets = _listing(job)
    named: dict[str, Any] = {key: ",".join(files) for key, files in sets.items()}
    named |= {"dataset_dir": str(folder)} if sets else {"dataset": "YOUR_DATASET"}
    named |= {"val_size": 0} if "eval_dataset" in sets else {}
    return {"do_train": True, **schedule(job), **named, "template": template_of(job.model), **saving(job)}


def data_steps(job: Workload) -> list[str]:
    steps = ["LLaMA-Factory has no template that is known to be this model's."] * (template_of(job.model) == "default")
    folder, sets = _listing(job)
    files = {name: file for each in sets.values() for name, file in each.items()}
    if any(file.has("input_ids") for file in files.values()):
        steps.append("LLaMA-Factory takes tokens only from a DatasetDict's save_to_disk: name that as tokenized_path.")
    elif files:
        entries = {name: _entry(job, file, folder) for name, file in files.items()}
        steps.append(f"Add this to {folder / 'dataset_info.json'}: {json.dumps(entries)}")
    return steps


def _names(keys: Keys, key: str) -> list[str]:
    said = keys.get(key)
    return [str(each).strip() for each in (said if isinstance(said, list) else str(said).split(","))] if said else []


def named_data(keys: Keys) -> NamedData:
    listings = (
        base / keys.text("dataset_dir", "data") / "dataset_info.json" for base in (Path(), keys.document.path.parent)
    )
    if (listing := next(filter(os.path.isfile, listings), None)) is None or keys.text("stage", "sft") == "pt":
        return NamedData()
    entries = read_json_object(listing)

    def files(name: str) -> list[str] | None:
        entry = entries.get(name)
        if not (isinstance(entry, dict) and isinstance(entry.get("file_name"), str)):
            return None
        if {key: value for key, value in entry.items() if key != "file_name"} not in _ENTRIES.values():
            return None
        path = listing.parent / entry["file_name"]
        # Of a folder it takes every file, whatever split its name suggests.
        return [os.path.join(glob.escape(str(path)), "*") if os.path.isdir(path) else str(path)]

    return NamedData(*(all_of(map(files, _names(keys, key))) for key in ("dataset", "eval_dataset")))


# default_system in its data/template.py, where the model's own template may have a shorter one or none.
_SYSTEMS = {
    **dict.fromkeys(("gemma4", "gemma4n", "qwen2_vl"), "You are a helpful assistant."),
    "lfm2": "You are a helpful AI assistant.",
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
}
_WORDING = ("default_system", "tool_format", "split_special_tokens")
_UNFOLLOWED = dict.fromkeys(_WORDING, REWORDS) | {"tokenized_path": OTHER_DATA}


def preparation(job: Workload) -> Preparation:
    """Its templates drop earlier thinking only from pairs, and packed rows are padded to cutoff_len."""
    system = _SYSTEMS.get(template_of(job.model), "")
    return Preparation(as_chat=True, keeps_thinking=True, default_system=system, fills_rows=job.run.packing)


def _reasons(keys: Keys, reading: Reading) -> Iterator[tuple[str, str]]:
    pretrains = keys.get("stage") == "pt"
    if pretrains and keys.boolean("packing", True):  # get_train_args turns it on for this stage
        yield "stage", f"is pt, which {JOINS}"
    yield from ((key, what) for key, what in _UNFOLLOWED.items() if keys.is_on(key))
    if leaves_some_out(reading, len(_names(keys, "dataset"))):
        yield "dataset", OTHER_DATA
    template = keys.get("template")
    if not pretrains and (template == "default" or template not in (None, template_of(reading.model))):
        yield "template", "is not known to be the model's own"


def read_rows(keys: Keys, reading: Reading) -> None:
    hold_at_limit(reading, keys, _reasons(keys, reading))
    if keys.is_on("eval_dataset"):
        hold_evaluation(reading, keys, "eval_dataset")
