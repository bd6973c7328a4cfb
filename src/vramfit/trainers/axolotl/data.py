"""The data in an Axolotl file: what a new file says of it, and the keys that change its rows."""

import os
from collections.abc import Iterator
from typing import Any

from vramfit.data.columns import SET_ASIDE, alpaca_prompt
from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import DataFile, data_files
from vramfit.trainers.common.named_data import NamedData, all_of, entries_of, texts
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import (
    JOINS,
    OTHER_DATA,
    PADS,
    REWORDS,
    hold_at_limit,
    hold_evaluation,
    leaves_some_out,
)
from vramfit.trainers.common.schedule import saving, schedule

_REWARD = "def reward(completions, **columns): return [float(len(each)) for each in completions]"
_ONE_TURN = {"field_instruction": "prompt", "field_output": "completion", "no_input_format": "{instruction}"}
# How Axolotl is told of each shape of row.
_ENTRIES: dict[str, dict[str, Any]] = {
    "messages": {"type": "chat_template"},
    "conversations": {
        "type": "chat_template",
        "field_messages": "conversations",
        "message_property_mappings": {"role": "from", "content": "value"},
    },
    "text": {"type": "completion"},
    "alpaca": {"type": "alpaca"},
    "prompt": {"type": _ONE_TURN | {"format": "{instruction}"}},
    "pairs": {"type": "chat_template.default"},
    "input_ids": {},
}
# Alpaca's prompt, for columns of other names.
_ALPACA = {
    "format": alpaca_prompt("{instruction}", "{input}"),
    "no_input_format": alpaca_prompt("{instruction}", ""),
}
_TASK_ENTRIES: dict[str, dict[str, Any]] = {
    "dpo": _ENTRIES["pairs"],
    "grpo": {},
    "kto": {},
    "orpo": {"type": "chat_template.argilla"},
    "reward": {"type": "bradley_terry.chat_template"},
}


def _supervised_entry(file: DataFile) -> dict[str, Any]:
    entry, shape = _ENTRIES.get(file.shape, {}), file.shape
    renamed = {column for column in file.renames.values() if not column.endswith(SET_ASIDE)}
    if not renamed:
        return entry
    if renamed == {"text"}:
        return entry | {"field": file.key("text")}
    if renamed == {shape} and shape in ("messages", "conversations"):
        is_sharegpt = "from" in file.row[shape][0]
        return _ENTRIES["conversations" if is_sharegpt else "messages"] | {"field_messages": file.key(shape)}
    if shape == "prompt" and renamed <= {"prompt", "completion"} and not file.is_chat("prompt"):
        return {
            "type": entry["type"] | {"field_instruction": file.key("prompt"), "field_output": file.key("completion")}
        }
    if shape == "alpaca" and renamed <= {"instruction", "input", "output"}:
        return {"type": {f"field_{each}": file.key(each) for each in ("instruction", "input", "output")} | _ALPACA}
    raise file.unfit("Axolotl", "the usual names for them. --emit python renames them")


def _entry(job: Workload, file: DataFile) -> dict[str, Any]:
    """Its trainers of preferences take rows of plain text with no type at all."""
    task, usual = job.run.task, _TASK_ENTRIES.get(job.run.task, {})
    if file.has("instruction", "context"):
        raise file.unfit("Axolotl", "the context under input. --emit python takes these rows")
    if job.objective.supervised:
        return _supervised_entry(file)
    if file.renames:
        raise file.unfit("Axolotl", "the usual names for them. --emit python renames them")
    if task == "reward":
        if not file.has("system", "input") or file.is_chat("chosen"):
            raise file.unfit("Axolotl", "text under system, input, chosen and rejected. --emit trl takes these rows")
        return usual
    is_text = file.has("prompt") and not any(map(file.is_chat, ("prompt", "chosen", "completion")))
    if job.objective.generates or (is_text and (task != "kto" or file.has("label"))):
        return {}
    if task != "kto" and file.is_chat("chosen") and len(file.row["chosen"]) > 1:  # whole conversations
        return {"type": "chat_template.argilla_chat"} if task == "dpo" else usual
    if task == "dpo" and (column := next(filter(file.has, ("prompt", "messages")), None)):
        return usual | {"field_messages": column}
    answers = "completion and label" if task == "kto" else "chosen and rejected"
    raise file.unfit("Axolotl", f"text under prompt, {answers}. --emit python takes these rows")


def _source(job: Workload, file: DataFile) -> dict[str, Any]:
    file.require_plain("Axolotl")
    place = file.hub._asdict() if file.hub else {"path": str(file.path), "ds_type": file.loader}
    return {key: value for key, value in place.items() if value} | _entry(job, file)


def _sources(job: Workload) -> dict[str, Any]:
    unnamed = {"path": "YOUR_DATASET"} | _TASK_ENTRIES.get(job.run.task, _ENTRIES["messages"])
    keys: dict[str, Any] = {"datasets": [_source(job, file) for file in data_files(job)] or [unnamed]}
    if held_out := data_files(job, evaluation=True):  # a local file's only split is train
        keys |= {"test_datasets": [{"split": "train"} | _source(job, file) for file in held_out], "val_set_size": 0}
    return keys


def _reward(job: Workload) -> str:
    """No function that comes with Axolotl or TRL takes a completion that is plain text, and no other column."""
    files = data_files(job)
    is_chat = files and all(file.is_chat("prompt") for file in files)
    return "trl.rewards.think_format_reward" if is_chat else "rewards.reward"


def boilerplate(job: Workload) -> dict[str, Any]:
    keys = schedule(job, "num_epochs", "lr_scheduler") | _sources(job) | saving(job)
    if job.objective.generates:
        keys["trl.reward_funcs"] = [_reward(job)]
    if job.run.eval_batch_size:  # or save_steps turns it on
        keys["load_best_model_at_end"] = job.run.load_best_model
    return keys


def data_steps(job: Workload) -> list[str]:
    steps = []
    if job.data and job.data.longest > job.run.sequence_len:
        steps.append("Axolotl drops longer samples. To cut them instead, set excess_length_strategy: truncate.")
    if job.objective.generates and _reward(job).startswith("trl."):
        steps.append("reward_funcs only rewards <think> tags. Name your own, as MODULE.FUNCTION.")
    elif job.objective.generates:
        steps.append(f"Put your reward in rewards.py, where you launch: {_REWARD}")
    return steps


def _entry_names(entry: object) -> list[str] | None:
    if not isinstance(entry, dict) or entry.get("split") not in (None, "train"):
        return None
    said = {key: value for key, value in entry.items() if key not in ("path", "ds_type", "split", "data_files")}
    if said not in _ENTRIES.values():
        return None
    if not entry.get("data_files"):
        return texts(entry.get("path"))
    return texts(entry["data_files"]) if entry.get("path") in ("json", "csv", "parquet") else None


def named_data(keys: Keys) -> NamedData:
    training, evaluation = (all_of(map(_entry_names, entries_of(keys, key))) for key in ("datasets", "test_datasets"))
    # Of a folder it takes the split that is named, where --eval-dataset takes the one that is held out.
    return NamedData(training, None if any(map(os.path.isdir, evaluation or ())) else evaluation)


_WORDING = (
    *("chat_template_jinja", "chat_template_kwargs", "default_system_message", "added_tokens_overrides", "tokens"),
    *("tokenizer_config", "tokenizer_legacy", "tokenizer_use_mistral_common", "skip_prepare_dataset"),
    *("special_tokens.bos_token", "special_tokens.eos_token"),
)
_UNFOLLOWED = dict.fromkeys(_WORDING, REWORDS) | {"pad_to_sequence_len": PADS, "pretraining_dataset": JOINS}
# The keys of an entry of `datasets` that choose rows or labels, and add no token.
_SELECTING = (
    *("path", "ds_type", "split", "name", "data_files", "revision", "trust_remote_code", "shards", "shards_idx"),
    *("roles_to_train", "train_on_eos", "train_on_eot", "message_field_training", "drop_system_message"),
)
# The other keys, with the values under which rows are worded as `data/samples.py` words them.
_FOLLOWED: dict[str, tuple[Any, ...]] = {
    "type": (
        *("chat_template", "completion", "alpaca", "chat_template.default", "chat_template.argilla_chat"),
        {"field_instruction": "prompt", "field_output": "completion"}
        | dict.fromkeys(("format", "no_input_format"), "{instruction}"),
    ),
    "chat_template": ("tokenizer_default",),
    "field": ("text",),
    "field_messages": ("messages", "conversations", "prompt"),
    "field_chosen": ("chosen",),
    "field_rejected": ("rejected",),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings": ({"role": "from", "content": "value"}, {"role": "role", "content": "content"}),
}


def preparation(job: Workload) -> Preparation:
    """Packing and reward models turn pad_to_sequence_len on. Preference data goes through the chat template."""
    objective = job.objective
    return Preparation(
        as_chat=not (objective.supervised or objective.generates), fills_rows=job.run.packing or objective.scores
    )


def _reasons(keys: Keys, reading: Reading) -> Iterator[tuple[str, str]]:
    yield from ((key, what) for key, what in _UNFOLLOWED.items() if keys.is_on(key))
    if keys.get("chat_template") not in (None, "tokenizer_default"):
        yield "chat_template", REWORDS
    if leaves_some_out(reading, len(entries_of(keys, "datasets"))):
        yield "datasets", OTHER_DATA
    for name in ("datasets", "test_datasets") if "eval_dataset" in reading.data else ("datasets",):
        for key, value in (
            item for entry in entries_of(keys, name) if isinstance(entry, dict) for item in entry.items()
        ):
            if key not in _SELECTING and value not in (None, *_FOLLOWED.get(key, ())):
                yield name, f"sets {str(key)[:80]}, which {REWORDS}"


def read_rows(keys: Keys, reading: Reading) -> None:
    hold_at_limit(reading, keys, _reasons(keys, reading))
    if keys.is_on("test_datasets"):
        hold_evaluation(reading, keys, "test_datasets")
