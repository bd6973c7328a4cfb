"""The keys of Axolotl's that change which rows it makes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, PADS, REWORDS, hold_at_limit

if TYPE_CHECKING:
    from vramfit.run.job import Job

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


def preparation(job: "Job") -> Preparation:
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
