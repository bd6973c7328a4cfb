"""The data in a TRL file: what a new file says of it, and the keys that change its rows."""

import glob
from collections.abc import Iterator
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import HELD_OUT, DataFile, data_file
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit
from vramfit.trainers.common.schedule import saving, schedule


def _mixes_datasets(job: Workload) -> bool:
    return job.behaviours.trl_mixes_datasets


def _is_whole(file: DataFile) -> bool:
    """Whether each answer of a pair begins with the prompt."""
    return file.is_chat("chosen") and file.row["chosen"][0].get("role") not in ("assistant", None)


def foreign_form(job: Workload, file: DataFile) -> str | None:
    """The form of rows that TRL would stop at, or train on only a part of."""
    beside = any(map(file.has, ("system", "instruction", "question", "conversations", "messages", "input", "context")))
    if not job.objective.supervised:
        if job.objective.generates or not file.has("chosen") or _is_whole(file):
            return None
        is_text = all(
            isinstance(file.row.get(each, ""), str) for each in ("prompt", "chosen", "conversations", "messages")
        )
        is_trls = file.is_chat("prompt") and file.is_chat("chosen") and "role" in file.row["chosen"][0]
        return ("text pairs" if beside else None) if is_text else None if is_trls else "chat pairs"
    if file.has("input_ids") or file.has("prompt", "completion"):
        return None
    if file.is_chat("messages") and "role" in file.row["messages"][0] and not file.has("system"):
        return None
    if file.is_chat("messages") or file.is_chat("conversations"):
        return "chats"
    return None if file.has("text") else "instructions"


def has_stray_prompt(job: Workload, file: DataFile) -> bool:
    """One that the sample repeats. TRL takes any row with a prompt for one whose answer is apart."""
    if job.objective.supervised:
        return file.has("prompt") and not file.has("completion")
    return not job.objective.generates and isinstance(file.row.get("prompt"), str) and _is_whole(file)


def _source(job: Workload, file: DataFile) -> dict[str, Any]:
    file.require_plain("TRL's command")
    if foreign_form(job, file):
        raise file.unfit("TRL's command", "one of TRL's own forms of row. --emit python converts them")
    entry: dict[str, Any] = {"path": file.loader, "data_files": glob.escape(str(file.path))}
    if has_stray_prompt(job, file):
        entry["columns"] = [column for column in file.row if column != "prompt"]
    return {"datasets": [entry]} | ({"test_split_size": HELD_OUT} if job.run.eval_batch_size else {})


def _needs_reward(job: Workload) -> bool:
    return job.objective.generates and not job.run.reward_model


def boilerplate(job: Workload) -> dict[str, Any]:
    file = data_file(job)
    named = _source(job, file) if file and _mixes_datasets(job) else {"dataset_name": "YOUR_DATASET"}
    # The one of TRL's own rewards that takes any row.
    rewards = {"reward_funcs": ["get_soft_overlong_punishment"]} if _needs_reward(job) else {}
    return schedule(job) | named | rewards | saving(job)


def data_steps(job: Workload) -> list[str]:
    steps = []
    if job.data and not _mixes_datasets(job):
        steps.append("This TRL takes no single file: put it in a folder of its own, and name that as dataset_name.")
    if _needs_reward(job):
        steps.append("reward_funcs only punishes completions over 1,024 tokens. Name your own, as MODULE.FUNCTION.")
    return steps


def local_data(keys: Keys) -> str | None:
    listed = keys.get("datasets")
    if not (isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], dict)):
        return None
    files = listed[0].get("data_files")
    file = files[0] if isinstance(files, list) and len(files) == 1 else files
    return file if isinstance(file, str) else None


WORDING = ("chat_template_path", "chat_template_kwargs", "eos_token", "tools", "dataset_text_field")


def _reasons(keys: Keys, reading: Reading) -> Iterator[tuple[str, str]]:
    yield from ((key, REWORDS) for key in WORDING if keys.is_on(key) and keys.get(key) != "text")
    if keys.is_on("packing") and not reading.known("packing"):  # the wrapped strategy
        yield "packing_strategy", JOINS
    if isinstance(listed := keys.get("datasets"), list) and len(listed) > 1:
        yield "datasets", OTHER_DATA
    if "eval_batch_size" in reading.options and not keys.has("test_split_size"):
        yield "eval_strategy", OTHER_DATA


def read_rows(keys: Keys, reading: Reading) -> None:
    if keys.is_on("assistant_only_loss"):  # SFTTrainer then takes get_training_chat_template's template
        reading.take("keep_thinking", keys, "assistant_only_loss", True)
    hold_at_limit(reading, keys, _reasons(keys, reading))
