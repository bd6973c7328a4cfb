"""How long a live trainer's rows are, and what its collator makes of the longest."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vramfit.data.lengths import Lengths
from vramfit.units import round_up

IDS, LABELS = "input_ids", "labels"
_IMAGES = {"image", "images", "pixel_values"}
_PROMPT, _ANSWERS = "prompt_ids", ("chosen_ids", "rejected_ids", "completion_ids", "KL_completion_ids")
_WHOLE = ("chosen_input_ids", "rejected_input_ids")  # ORPO's, which begin with the prompt
_MOST_ROWS = 100_000  # that are made one by one, by code of the user's own
_PROBED = 2  # rows in a trial batch


class Unmeasured(Exception):
    """Says why, after the data set's name."""


@dataclass
class Rows:
    lengths: Lengths | None = None  # None where every row is as long as the longest
    longest: int = 0  # of a batch
    target_len: int | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # TRL's, for what the collator does
    oddities: list[str] = field(default_factory=list)  # what a batch holds that is not modelled


def _is_stream(dataset: Any) -> bool:
    return not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or hasattr(dataset, "_ex_iterable")


def _is_table(dataset: Any) -> bool:
    """A datasets.Dataset whose rows are read as they are stored."""
    return hasattr(dataset, "_indices") and dataset.format["type"] != "custom"


def columns_of(dataset: Any) -> set[str]:
    """A stream is not started."""
    if _is_stream(dataset) or _is_table(dataset):
        return set(getattr(dataset, "column_names", None) or ())
    return set(dataset[0]) if len(dataset) and isinstance(dataset[0], Mapping) else set()


def has_images(dataset: Any) -> bool:
    return bool(_IMAGES & columns_of(dataset))


def _indices(dataset: Any) -> range:
    if _is_stream(dataset):
        raise Unmeasured("is streamed")
    if not len(dataset):
        raise Unmeasured("is empty")
    if len(dataset) > _MOST_ROWS and not (_is_table(dataset) or isinstance(dataset, list)):
        raise Unmeasured(f"makes over {_MOST_ROWS:,} rows as they are read")
    return range(len(dataset))


def _size(tokens: Any) -> int:
    return int(tokens.shape[-1] if getattr(tokens, "shape", ()) else len(tokens) if hasattr(tokens, "__len__") else 1)


def _sizes(dataset: Any, column: str) -> Any:
    """The length of each row's column, as an array."""
    import numpy

    indices = _indices(dataset)
    if not _is_table(dataset):
        return numpy.array([_size(dataset[index][column]) for index in indices])
    from pyarrow import compute

    sizes = compute.list_value_length(dataset.data.column(column)).fill_null(0).to_numpy()
    return sizes if dataset._indices is None else sizes[dataset._indices.column(0).to_numpy()]


def _histogram(sizes: Any, shape: str = IDS) -> Lengths:
    return Lengths(tuple(sorted(Counter(sizes.tolist()).items())), shape)


class _Collator:
    """Trainer._get_dataloader's, on shallow copies, since both the trainer and a collator keep what they work out."""

    def __init__(self, trainer: Any) -> None:
        self.collate = copy.copy(trainer)._get_collator_with_removed_columns(copy.copy(trainer.data_collator))
        if hasattr(self.collate, "logger"):
            self.collate.logger = None

    def __call__(self, rows: Sequence[Any]) -> Mapping[str, Any]:
        try:
            batch = self.collate(copy.deepcopy(list(rows)))
        except Exception as error:
            raise Unmeasured(f"has a row on which the collator fails with {type(error).__name__}") from error
        if not isinstance(batch, Mapping) or not hasattr(batch.get(IDS), "shape"):
            raise Unmeasured(f"gives batches without {IDS}")
        return batch


def supervised(trainer: Any, dataset: Any) -> Rows:
    """The collator is given the longest row. Where it is the collator that tokenizes, it is given every row."""
    import numpy

    collate, indices = _Collator(trainer), _indices(dataset)
    if IDS in columns_of(dataset):
        sizes = _sizes(dataset, IDS)
    elif len(indices) > _MOST_ROWS:
        raise Unmeasured(f"has over {_MOST_ROWS:,} rows that are not tokenized")
    else:
        sizes = numpy.array([_size(collate([dataset[index]])[IDS]) for index in indices])
    batch = collate([dataset[int(sizes.argmax())]] * _PROBED)
    *batches, width = batch[IDS].shape
    rows = Rows(longest=width)
    if batches == [1]:
        rows.longest, rows.keywords["padding_free"] = -(-width // _PROBED), True
    elif batches != [_PROBED]:
        rows.oddities.append(f"{IDS} of the shape {tuple(batch[IDS].shape)} for {_PROBED} rows")
    rows.oddities += [
        f"{name} in {each.ndim} dimensions" for name, each in batch.items() if getattr(each, "ndim", 0) > 2
    ]
    rows.oddities += [name for name in batch if name.startswith(("output_", "pixel_", "input_features"))]
    multiple = getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1
    if multiple > 1:
        rows.keywords["pad_to_multiple_of"] = multiple
    # A collator that makes the shortest row any longer than that pads to a length of its own.
    shortest = collate([dataset[int(sizes.argmin())]])[IDS].shape[-1]
    if rows.longest <= round_up(int(sizes.max()), multiple) and shortest <= round_up(int(sizes.min()), multiple):
        rows.lengths, rows.longest = _histogram(sizes), min(rows.longest, int(sizes.max()))
    if trainer.model.config.is_encoder_decoder:
        if LABELS not in columns_of(dataset):
            raise Unmeasured(f"has no {LABELS}")
        rows.target_len = _size(collate([dataset[int(_sizes(dataset, LABELS).argmax())]])[LABELS])
    return rows


def paired(dataset: Any) -> Rows:
    """Of a preference trainer: a prompt with its longer answer."""
    import numpy

    columns = columns_of(dataset)
    has_prompt = "chosen_labels" in columns
    if not (answers := [_sizes(dataset, name) for name in (_WHOLE if has_prompt else _ANSWERS) if name in columns]):
        raise Unmeasured("has no columns of token ids that are known")
    sizes = numpy.max(answers, axis=0) + (_sizes(dataset, _PROMPT) if _PROMPT in columns else 0)
    return Rows(_histogram(sizes, "pairs"), int(sizes.max()))


def prompts(trainer: Any, dataset: Any) -> Rows:
    """GRPOTrainer tokenizes each prompt as it comes. A tokenizer keeps its last call's padding, so a copy does it."""
    import numpy

    indices = _indices(dataset)
    texts = list(dataset["prompt"]) if _is_table(dataset) else [dataset[index]["prompt"] for index in indices]
    processor = copy.deepcopy(trainer.processing_class)
    if not isinstance(texts[0], str):
        settings = {name: getattr(trainer, name, None) or None for name in ("tools", "chat_template")}
        settings |= getattr(trainer, "chat_template_kwargs", None) or {}
        texts = processor.apply_chat_template(texts, tokenize=False, add_generation_prompt=True, **settings)
    tokenizer = getattr(processor, "tokenizer", processor)
    sizes = numpy.array([len(each) for each in tokenizer(texts, verbose=False)[IDS]])
    return Rows(_histogram(sizes, "prompts"), int(sizes.max()))
