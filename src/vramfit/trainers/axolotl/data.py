"""The data in an Axolotl file: what a new file says of it, and the keys that change its rows."""

from collections.abc import Iterator
from typing import Any

from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import DataFile, data_file
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, PADS, REWORDS, hold_at_limit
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
_TASK_ENTRIES: dict[str, dict[str, Any]] = {
    "dpo": _ENTRIES["pairs"],
    "grpo": {},
    "kto": {},
    "orpo": {"type": "chat_template.argilla"},
    "reward": {"type": "bradley_terry.chat_template"},
}


def _entry(job: Workload, file: DataFile) -> dict[str, Any]:
    """Its trainers of preferences take rows of plain text with no type at all."""
    task, usual = job.run.task, _TASK_ENTRIES.get(job.run.task, {})
    if file.has("instruction", "context"):
        raise file.unfit("Axolotl", "the context under input. --emit python takes these rows")
    if job.objective.supervised:
        return _ENTRIES.get(job.data.shape if job.data else "", {})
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


def _source(job: Workload, file: DataFile | None) -> dict[str, Any]:
    if file is None:
        return {"path": "YOUR_DATASET"} | _TASK_ENTRIES.get(job.run.task, _ENTRIES["messages"])
    file.require_plain("Axolotl")
    return {"path": str(file.path), "ds_type": file.loader} | _entry(job, file)


def _reward(file: DataFile | None) -> str:
    """No function that comes with Axolotl or TRL takes a completion that is plain text, and no other column."""
    return "trl.rewards.think_format_reward" if file and file.is_chat("prompt") else "rewards.reward"


def boilerplate(job: Workload) -> dict[str, Any]:
    file = data_file(job)
    keys = schedule(job, "num_epochs", "lr_scheduler") | {"datasets": [_source(job, file)]} | saving(job)
    if job.objective.generates:
        keys["trl.reward_funcs"] = [_reward(file)]
    if job.run.eval_batch_size:  # or save_steps turns it on
        keys["load_best_model_at_end"] = job.run.load_best_model
    return keys


def data_steps(job: Workload) -> list[str]:
    steps = []
    if job.data and job.data.longest > job.run.sequence_len:
        steps.append("Axolotl drops longer samples. To cut them instead, set excess_length_strategy: truncate.")
    if job.objective.generates and _reward(data_file(job)).startswith("trl."):
        steps.append("reward_funcs only rewards <think> tags. Name your own, as MODULE.FUNCTION.")
    elif job.objective.generates:
        steps.append(f"Put your reward in rewards.py, where you launch: {_REWARD}")
    return steps


def local_data(keys: Keys) -> str | None:
    listed = keys.get("datasets")
    if not (isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], dict)):
        return None
    entry = listed[0]
    usual = {key: value for key, value in entry.items() if key not in ("path", "ds_type", "split")} in _ENTRIES.values()
    return entry.get("path") if usual and isinstance(entry.get("path"), str) else None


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


def _reasons(keys: Keys) -> Iterator[tuple[str, str]]:
    yield from ((key, what) for key, what in _UNFOLLOWED.items() if keys.is_on(key))
    if keys.is_on("test_datasets"):
        yield "test_datasets", OTHER_DATA
    if keys.get("chat_template") not in (None, "tokenizer_default"):
        yield "chat_template", REWORDS
    listed = keys.get("datasets")
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    if len(entries) > 1:
        yield "datasets", OTHER_DATA
    for key, value in (item for entry in entries for item in entry.items()):
        if key not in _SELECTING and value not in (None, *_FOLLOWED.get(key, ())):
            yield "datasets", f"sets {str(key)[:80]}, which {REWORDS}"


def read_rows(keys: Keys, reading: Reading) -> None:
    hold_at_limit(reading, keys, _reasons(keys))
