"""The data in a TRL file: what a new file says of it, and the keys that change its rows."""

import glob
from collections.abc import Iterator
from typing import Any

from vramfit.data.columns import READ, SET_ASIDE
from vramfit.documents.keys import Keys
from vramfit.errors import VramfitError
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import HELD_OUT, DataFile, data_files, loaded_together, one_kind
from vramfit.trainers.common.named_data import NamedData, all_of, entries_of, texts
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit, hold_evaluation, leaves_some_out
from vramfit.trainers.common.schedule import saving, schedule

_COMMAND = "TRL's command"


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


def _entry(job: Workload, files: list[DataFile], *, is_joined: bool) -> dict[str, Any]:
    file, paths = files[0], [glob.escape(str(each.path)) for each in files]
    file.require_plain(_COMMAND)
    if foreign_form(job, file) or not all(column.endswith(SET_ASIDE) for column in file.renames.values()):
        raise file.unfit(_COMMAND, "one of TRL's own forms of row. --emit python converts them")
    entry: dict[str, Any] = {"path": file.loader, "data_files": paths if len(paths) > 1 else paths[0]}
    if file.hub:
        entry = {key: value for key, value in file.hub._asdict().items() if value}
    unread = {*file.renames.values(), *["prompt"] * has_stray_prompt(job, file)}
    if is_joined and not job.objective.generates:  # an id may be a number in one and text in another
        unread |= file.row.keys() - READ
    return entry | ({"columns": [column for column in file.row if column not in unread]} if unread else {})


def _sources(job: Workload, files: list[DataFile]) -> dict[str, Any]:
    if job.run.eval_dataset:
        raise VramfitError(
            f"{_COMMAND} evaluates only on a share of its `datasets`. Use --emit python for --eval-dataset."
        )
    one_kind(files, _COMMAND)
    if len({file.loader for file in files}) > 1:  # each format's loader has types of its own for text
        raise VramfitError(f"{_COMMAND} cannot join files of different formats. Use --emit python.")
    groups = loaded_together(files)
    entries = [_entry(job, each, is_joined=len(groups) > 1) for each in groups]
    return {"datasets": entries} | ({"test_split_size": HELD_OUT} if job.run.eval_batch_size else {})


def _needs_reward(job: Workload) -> bool:
    return job.objective.generates and not job.run.reward_model


def boilerplate(job: Workload) -> dict[str, Any]:
    files = data_files(job)
    named = _sources(job, files) if files and _mixes_datasets(job) else {"dataset_name": "YOUR_DATASET"}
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


def _entry_names(entry: object) -> list[str] | None:
    """None unless it takes all the rows of its files."""
    if (
        not isinstance(entry, dict)
        or entry.get("name")
        or entry.get("data_dir")
        or entry.get("split", "train") != "train"
    ):
        return None
    files = entry.get("data_files")
    files = files.get("train") if isinstance(files, dict) else files
    if entry.get("path") in ("json", "csv", "parquet"):
        return texts(files)
    return None if files else texts(entry.get("path"))


def named_data(keys: Keys) -> NamedData:
    if keys.is_on("datasets"):
        return NamedData(all_of(map(_entry_names, entries_of(keys, "datasets"))))
    if keys.is_on("dataset_config") or keys.text("dataset_train_split", "train") != "train":
        return NamedData()
    # The folder's split for evaluation is chosen by another rule than --eval-dataset's, so it stays at the full length.
    return NamedData(texts(keys.get("dataset_name")))


WORDING = ("chat_template_path", "chat_template_kwargs", "eos_token", "tools", "dataset_text_field")


def _reasons(keys: Keys, reading: Reading) -> Iterator[tuple[str, str]]:
    yield from ((key, REWORDS) for key in WORDING if keys.is_on(key) and keys.get(key) != "text")
    if keys.is_on("packing") and not reading.known("packing"):  # the wrapped strategy
        yield "packing_strategy", JOINS
    if leaves_some_out(reading, len(entries_of(keys, "datasets"))):
        yield "datasets", OTHER_DATA


def read_rows(keys: Keys, reading: Reading) -> None:
    if keys.is_on("assistant_only_loss"):  # SFTTrainer then takes get_training_chat_template's template
        reading.take("keep_thinking", keys, "assistant_only_loss", True)
    hold_at_limit(reading, keys, _reasons(keys, reading))
    if not keys.has("test_split_size"):
        hold_evaluation(reading, keys, "eval_strategy")
