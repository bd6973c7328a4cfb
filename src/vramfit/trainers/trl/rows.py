"""The keys of TRL's that change which rows its trainers make."""

from collections.abc import Iterator

from vramfit.documents.keys import Keys
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit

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
