"""The keys of LLaMA-Factory's that change which rows it makes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vramfit.data.lengths import Preparation
from vramfit.documents.keys import Keys
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import JOINS, OTHER_DATA, REWORDS, hold_at_limit
from vramfit.trainers.llamafactory.data import template_of

if TYPE_CHECKING:
    from vramfit.run.job import Job

# default_system in its data/template.py, where the model's own template may have a shorter one or none.
_SYSTEMS = {
    **dict.fromkeys(("gemma4", "gemma4n", "qwen2_vl"), "You are a helpful assistant."),
    "lfm2": "You are a helpful AI assistant.",
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
}
_WORDING = ("default_system", "tool_format", "split_special_tokens")
_UNFOLLOWED = dict.fromkeys(_WORDING, REWORDS) | dict.fromkeys(("eval_dataset", "tokenized_path"), OTHER_DATA)


def preparation(job: "Job") -> Preparation:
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
