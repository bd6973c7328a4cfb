"""The data and the chat template in a LLaMA-Factory file: what a new file says, and the keys that change its rows."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.errors import VramfitError
from vramfit.files import read_json_object
from vramfit.models.model import Model
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import DataFile, data_file
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit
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


def _entry(job: Workload, file: DataFile) -> dict[str, Any]:
    """It looks up every column that the entry names or leaves to the default, and no other."""
    file.require_plain("LLaMA-Factory")
    if _LOADERS.get(file.path.suffix) != file.loader:
        endings = " or ".join(suffix for suffix, loader in _LOADERS.items() if loader == file.loader)
        raise VramfitError(
            f"LLaMA-Factory goes by a file's ending, and would not read {file.path}. "
            f"Save it uncompressed as {endings}, or use --emit python."
        )
    if job.run.task != "kto" and not job.objective.supervised and (pairs := _pairs_entry(file)):
        return {"file_name": file.path.name, **pairs}
    entry = _ENTRIES.get(job.data.shape if job.data else "")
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
    if not columns and "formatting" not in entry and not file.has("input"):
        columns = {"prompt": "instruction"}
    if columns:  # with any columns named, all the others are unset
        columns = _usual_columns(entry, file) | columns
    return {"file_name": file.path.name, **entry, **({"columns": columns} if columns else {})}


def _usual_columns(entry: dict[str, Any], file: DataFile) -> dict[str, str]:
    if "columns" in entry:
        return {}
    query = "input" if file.has("input") else "context"
    usual = {"prompt": "instruction", "query": query, "response": "output", "messages": "conversations"}
    return {key: column for key, column in usual.items() if file.has(column)}


def boilerplate(job: Workload) -> dict[str, Any]:
    named = {"dataset": "YOUR_DATASET"}
    if file := data_file(job):
        named = {"dataset": file.path.stem, "dataset_dir": str(file.path.parent)}
    return {"do_train": True, **schedule(job), **named, "template": template_of(job.model), **saving(job)}


def data_steps(job: Workload) -> list[str]:
    steps = ["LLaMA-Factory has no template that is known to be this model's."] * (template_of(job.model) == "default")
    if (file := data_file(job)) and file.has("input_ids"):
        steps.append("LLaMA-Factory takes tokens only from a DatasetDict's save_to_disk: name that as tokenized_path.")
    elif file:
        entry = {file.path.stem: _entry(job, file)}
        steps.append(f"Add this to {file.path.parent / 'dataset_info.json'}: {json.dumps(entry)}")
    return steps


def local_data(keys: Keys) -> str | None:
    folder, name = Path(keys.text("dataset_dir", "data")), keys.get("dataset")
    listing = next(
        (
            each
            for base in (Path(), keys.document.path.parent)
            if os.path.isfile(each := base / folder / "dataset_info.json")
        ),
        None,
    )
    if listing is None or not isinstance(name, str):
        return None
    entry = read_json_object(listing).get(name.strip())
    if not (isinstance(entry, dict) and isinstance(entry.get("file_name"), str)):
        return None
    usual = {key: value for key, value in entry.items() if key != "file_name"} in _ENTRIES.values()
    return str(listing.parent / entry["file_name"]) if usual and keys.text("stage", "sft") != "pt" else None


# default_system in its data/template.py, where the model's own template may have a shorter one or none.
_SYSTEMS = {
    **dict.fromkeys(("gemma4", "gemma4n", "qwen2_vl"), "You are a helpful assistant."),
    "lfm2": "You are a helpful AI assistant.",
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
}
_WORDING = ("default_system", "tool_format", "split_special_tokens")
_UNFOLLOWED = dict.fromkeys(_WORDING, REWORDS) | dict.fromkeys(("eval_dataset", "tokenized_path"), OTHER_DATA)


def preparation(job: Workload) -> Preparation:
    """Its templates drop earlier thinking only from pairs, and packed rows are padded to cutoff_len."""
    system = _SYSTEMS.get(template_of(job.model), "")
    return Preparation(as_chat=True, keeps_thinking=True, default_system=system, fills_rows=job.run.packing)


def _reasons(keys: Keys, reading: Reading) -> Iterator[tuple[str, str]]:
    pretrains = keys.get("stage") == "pt"
    if pretrains and keys.boolean("packing", True):  # get_train_args turns it on for this stage
        yield "stage", f"is pt, which {JOINS}"
    yield from ((key, what) for key, what in _UNFOLLOWED.items() if keys.is_on(key))
    if "," in str(keys.get("dataset")):
        yield "dataset", OTHER_DATA
    template = keys.get("template")
    if not pretrains and (template == "default" or template not in (None, template_of(reading.model))):
        yield "template", "is not known to be the model's own"


def read_rows(keys: Keys, reading: Reading) -> None:
    hold_at_limit(reading, keys, _reasons(keys, reading))
