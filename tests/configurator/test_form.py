"""What the form's texts mean."""

import json
import shlex
from pathlib import Path

import pytest

from vramfit.configurator.form import FormError, blamed, open_source, read_form, texts_of
from vramfit.configurator.listings import model_entries
from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare

RUN = {
    "gpu": "4090",
    "dtype": "bfloat16",
    "lora_r": 8,
    "method": "full",
    "checkpointing": "reentrant",
    "lora_targets": ["q_proj", "v_proj"],
    "versions": {"transformers": "4.52", "trl": "0.18"},
    "headroom": "10%",
    "padded": False,
}


def edited(model, **texts):
    source = open_source(model)
    return read_form(source, texts_of(source) | texts)


@pytest.fixture
def document(vramfit):
    document = vramfit("spec google/gemma-3-4b-it --set attention_dropout=0.123456789").json
    document |= {"run": RUN, "dataset_size_gb": 1234.56789}
    Path("mine.json").write_text(json.dumps(document))
    return document


def test_a_file_survives_whole(document):
    assert json.loads(edited("mine.json").document()) == document


def test_an_edit_changes_nothing_else(document):
    saved = json.loads(edited("mine.json", batch_size="1,024", dtype="", dataset_size_gb="0.5").document())
    run = {name: value for name, value in RUN.items() if name != "dtype"} | {"batch_size": 1024}
    assert saved == document | {"run": run, "dataset_size_gb": 0.5}


def test_every_listed_model_opens_unchanged_and_can_be_resized():
    for name in model_entries():
        source = open_source(name)
        assert edited(name).model == source.model
        spec = edited(name, model_dim="768", num_query_heads="12", num_layers="4", dropout="0.25").model.spec
        assert (spec.model_dim, spec.num_query_heads, spec.num_layers, spec.attention_dropout) == (768, 12, 4, 0.25)


@pytest.mark.parametrize(
    ("model", "texts", "expected"),
    [
        ("Llama-3.1-8B", {"model_dim": "2048"}, "model_dim=2048 mlp_dim=7168 head_size=64"),
        ("Llama-3.1-8B", {"num_query_heads": "16"}, "num_query_heads=16 num_kv_heads=4 head_size=256"),
        ("Llama-3.1-8B", {"dropout": "0,1"}, "attention_dropout=0.1"),
        ("gemma_7b", {"num_query_heads": "8"}, "num_query_heads=8 num_kv_heads=8"),
        ("gpt2-small", {"dropout": "0"}, "attention_dropout=0.0 residual_dropout=0.0 embedding_dropout=0.0"),
        ("t5-small", {"num_layers": "4"}, "num_layers=4 decoder_layers=2"),
    ],
)
def test_hidden_sizes_keep_their_proportions(model, texts, expected):
    setup = edited(model, **texts)
    assert " ".join(setup.overrides) == expected
    assert "hub_id" not in setup.document() and setup.model.name.endswith("(edited)")


def test_every_wrong_field_is_named_at_once():
    with pytest.raises(FormError) as raised:
        edited("gpt2-small", num_query_heads="7", vocab_size="", dropout="1", dataset_size_gb="inf", more="lora_r=2")
    problems = raised.value.problems
    assert set(problems) == {"num_query_heads", "vocab_size", "dropout", "dataset_size_gb", "more"}
    assert "763 or 770" in problems["num_query_heads"] and "Rank" in problems["more"]


def test_a_wrong_rank_does_not_block_full_training():
    assert edited("gpt2-small", lora_r="x").model.defaults == {"method": "full"}


def test_a_contradiction_goes_to_the_field_that_it_names():
    message = "--method full cannot use --dtype fp16 under fp16 autocast."
    assert blamed(message, ["method", "dtype", "batch_size"]) == "dtype"
    assert blamed("mlp_dim is too large.", ["dtype", "model_dim"]) == "model_dim"


@pytest.mark.parametrize("texts", [{}, {"method": "qlora", "num_layers": "2"}, {"gpu": "H100-80GB", "batch_size": "2"}])
def test_the_command_line_for_a_file(document, vramfit, texts):
    setup = edited("mine.json", **texts)
    found = vramfit("", *shlex.split(setup.command_line())[1:], "--format", "json").json
    expected = assess(prepare(setup.model, {}))
    assert (found["peaks"], found["capacity_bytes"]) == (expected.peaks, expected.capacity_bytes)


@pytest.mark.parametrize("field", ["gpu", "dataset_size_gb"])
def test_a_change_that_no_flag_can_make_is_not_printed_as_if_it_could(document, field):
    with pytest.raises(VramfitError, match=f"{field}. Save first"):
        edited("mine.json", **{field: ""}).command_line()


def test_a_checkpoints_config_is_not_offered_for_overwriting(document):
    Path("config.json").write_text('{"model_type": "llama"}')
    assert (edited("config.json").suggested_path(), edited("mine.json").suggested_path()) == (
        "vramfit.json",
        "mine.json",
    )
