"""The rows of the form. Each holds text, and an empty run option takes its default."""

import re
from dataclasses import dataclass

from vramfit.gpus.cards import all_cards
from vramfit.models.files.spec_file import dataset_bytes_of
from vramfit.models.parts import MAX_LAYERS, MAX_WIDTH
from vramfit.options.declared import RUN_OPTIONS, TRAINER_NAMES
from vramfit.values import Parser, fraction, integer

DROPOUT, DATASET, MORE = "dropout", "dataset_size_gb", "more"
_GROUPED = re.compile(r"\d{1,3}([, ]\d{3})+")


@dataclass(frozen=True)
class Field:
    name: str  # of a spec's field or a run option, or one of the three above
    label: str
    help: str
    parse: Parser[object] = str
    choices: tuple[str, ...] = ()  # empty where it is typed


def _count(parse: Parser[object]) -> Parser[object]:
    """Takes 4,096 too, which is how the app itself shows numbers."""
    return lambda value: parse(re.sub("[, ]", "", str(value)) if _GROUPED.fullmatch(str(value)) else value)


def _dataset_bytes(value: object) -> int | None:
    return dataset_bytes_of({DATASET: value})


def _option(name: str, label: str, *choices: str, help: str = "") -> Field:
    option = RUN_OPTIONS[name]
    parse = option.parse if choices else _count(option.parse)
    return Field(name, label, f"{option.flag}: {help or option.help}", parse, choices)


SHAPE_FIELDS = (
    Field("model_dim", "Width", "The hidden size. The MLP keeps its proportion to it.", _count(integer(1, MAX_WIDTH))),
    Field(
        "num_layers",
        "Layers",
        "Transformer layers; an encoder's and a decoder's together.",
        _count(integer(1, MAX_LAYERS)),
    ),
    Field("num_query_heads", "Heads", "Attention heads. They must divide the width.", _count(integer(1, MAX_WIDTH))),
    Field("vocab_size", "Vocabulary", "Rows of the embedding.", _count(integer(1, MAX_WIDTH))),
    Field("max_length", "Max length", "The longest sequence that the model is built for.", _count(integer(1, 2**30))),
    Field(DROPOUT, "Dropout", "The rate of every dropout that this architecture has.", fraction),
)
OPTION_FIELDS = (
    _option("gpu", "Card", "", *(card.name for card in all_cards()), help="auto measures this machine's GPU."),
    _option("method", "Method", "qlora", "lora", "full"),
    _option("trainer", "Trainer", "", *TRAINER_NAMES),
    _option("lora_r", "Rank"),
    _option("dtype", "Precision", "", "bf16", "fp16", "fp32"),
    _option("autocast", "Autocast", "", "bf16", "fp16", "none"),
    _option(
        *("optimizer", "Optimizer", "", "adamw_torch", "adamw_torch_fused", "adamw_8bit"),
        *("paged_adamw_32bit", "paged_adamw_8bit", "adafactor", "sgd"),
        help="Trainer's name for it.",
    ),
    _option("batch_size", "Batch size"),
    _option("sequence_len", "Length"),
    _option("checkpointing", "Checkpoint", "", "true", "false", help="Gradient checkpointing."),
)
RUN_FIELDS = (
    *OPTION_FIELDS,
    Field(DATASET, "Data, GiB", "The data set's size. It sits in host memory, not on the GPU.", _dataset_bytes),
    Field(MORE, "More", "Any other option of `vramfit explain`, such as: grad_accum=4 dora=true"),
)
FIELDS = {field.name: field for field in (*RUN_FIELDS, *SHAPE_FIELDS)}
