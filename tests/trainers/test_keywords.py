"""The table of a script's keywords."""

import pytest

from vramfit.options.declared import RUN_OPTIONS
from vramfit.trainers.python.keywords import ARGUMENTS, LOADER, LORA, PYTHON, QUANTIZATION, extensions, keywords_of


@pytest.mark.parametrize("keywords", [PYTHON, *extensions()], ids=lambda each: each.name)
def test_every_row_names_a_real_option(keywords):
    named = {row.option for rows in keywords.table.values() for row in rows.values()}
    assert named - set(RUN_OPTIONS) == {"", "set vocab_size=N"}


def test_a_call_is_read_from_a_plain_mapping():
    assert PYTHON.read(LORA, {"r": 4, "lora_alpha": 8}) == {"lora_r": ("r", 4)}
    assert PYTHON.read(LOADER, {"torch_dtype": "float16"}) == {"dtype": ("torch_dtype", "float16")}
    assert PYTHON.read(ARGUMENTS, {"seed": 1}) == {"seed": ("seed", 1)}


def test_options_are_written_in_the_order_asked_for():
    written = PYTHON.write({"quant": "nf4", "method": "qlora"}, "method", "quant", "dtype", call=QUANTIZATION)
    assert list(written.items()) == [("load_in_4bit", True), ("bnb_4bit_quant_type", "nf4")]


def test_a_library_adds_its_rows_for_itself_alone():
    given = {"max_seq_length": 9}
    assert keywords_of("unsloth").read(LOADER, given) == {"model_max_length": ("max_seq_length", 9)}
    assert keywords_of("trl").read(LOADER, given) == {}
    assert keywords_of("unsloth").fix({"checkpointing": True}) == {"use_gradient_checkpointing": "unsloth"}
    assert keywords_of("trl").fix({"checkpointing": True}) == {"gradient_checkpointing": True}
