import json
import subprocess
import sys
from pathlib import Path

import pytest

from vramfit.errors import VramfitError
from vramfit.models.catalog import bundled_folder, bundled_model, catalog
from vramfit.models.files.spec_file import dump_spec
from vramfit.models.lookup import load_model
from vramfit.models.weights.modules import count_parameters


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        "google/gemma_2b",
        "google/gemma_2b.json",
        "google/gemma-2b",
        "GOOGLE/Gemma_2B.JSON",
        " gemma-2b ",
        "unsloth/gemma-2b-it",
        "gemma-1.1-2b-it",
        "https://huggingface.co/google/gemma-2b",
    ],
)
def test_catalog_spellings(name):
    assert count_parameters(load_model(name).spec) == 2_506_172_416


def test_an_alias_keeps_its_own_name():
    model = load_model("nousresearch/meta-llama-3-8b")
    assert (model.name, model.spec.name) == ("NousResearch/Meta-Llama-3-8B", "meta-llama/Meta-Llama-3-8B")


def test_a_short_name_that_two_organizations_use_is_refused():
    with pytest.raises(VramfitError, match="NousResearch/Llama-2-70b-hf or meta-llama/Llama-2-70b-hf"):
        load_model("llama-2-70b-hf")


def test_the_catalog_is_large_sourced_and_in_the_form_that_spec_prints():
    specs = catalog()
    assert len(specs) >= 60
    for spec in specs:
        assert spec.hub_id and spec.source
        assert (bundled_folder() / f"{spec.name}.json").read_text() == dump_spec(
            spec, bundled_model(spec.name).defaults
        )


def test_each_id_names_one_entry():
    ids = [(id, spec) for spec in catalog() for id in (spec.hub_id, *spec.aliases)]
    assert len({id.lower().replace("_", "-") for id, _ in ids}) == len(ids)
    for id, spec in ids[::7]:
        assert load_model(id).spec == spec


def test_the_working_directory_comes_first_and_is_listed():
    edited = dump_spec(load_model("google/gemma_2b", ["num_layers=3"]).spec)
    write("model_details/google/gemma_2b.json", edited)
    write("model_details/mine/small.json", edited)
    assert load_model("google/gemma-2b").spec.num_layers == 3
    assert load_model("mine/small").name == "mine/small"
    listed = [(spec.name, spec.num_layers) for spec in catalog() if spec.hub_id == "google/gemma-2b"]
    assert listed == [("google/gemma_2b", 3), ("mine/small", 3)]


def test_a_broken_entry_harms_only_itself():
    write("model_details/a/broken.json", "{")
    assert load_model("unsloth/gemma-7b").spec.num_layers == 28
    with pytest.raises(VramfitError, match=r"broken\.json, line 1"):
        load_model("a/broken")


def test_a_config_or_its_folder():
    write("runs/tiny/config.json", json.dumps({"model_type": "llama", "num_hidden_layers": 2}))
    model = load_model("runs/tiny")
    assert (model.name, model.spec.num_layers, model.config["model_type"]) == ("tiny", 2, "llama")
    assert model == load_model("runs/tiny/config.json")
    assert Path(model.origin).samefile("runs/tiny")


def test_an_output_folder_does_not_hide_the_catalog_model_of_its_name():
    Path("google/gemma-2b").mkdir(parents=True)
    assert load_model("google/gemma-2b").spec.num_layers == 18


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "not a model's name"),
        ("a\0b", "not a model's name"),
        (".", "has no config.json"),
        ("adapter", "Name its base model, 'google/gemma-2b'"),
        ("google/gemma_3b.json", "no such file. Did you mean google/gemma_"),
        ("./missing/config.json", "no such file"),
        ("x" * 5000, "no such file"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_names_that_lead_nowhere(name, message):
    write("adapter/adapter_config.json", '{"peft_type": "LORA", "base_model_name_or_path": "google/gemma-2b"}')
    with pytest.raises(VramfitError, match=message):
        load_model(name)


def test_set_changes_any_field_and_drops_the_config():
    write("config.json", '{"model_type": "mistral"}')
    model = load_model(".", ["num_layers=16.0", " tied-embeddings = TRUE ", "sliding_window=none", "qk_norm=none"])
    assert (model.spec.num_layers, model.spec.tied_embeddings, model.spec.sliding_window) == (16, True, None)
    assert (model.config, model.warnings) == (None, ())
    assert load_model("gemma-3-4b-it", ["vision_tower.num_layers=2"]).spec.vision_tower.num_layers == 2
    assert load_model("phi-4", ["head_size=64"]).spec.rotary_dim == 64


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_layers", "write field=value"),
        ("num_layer=2", "no field 'num_layer'. Did you mean num_layers"),
        ("num_layers=0", "num_layers is '0'"),
        ("num_layers=2.5", "whole number"),
        ("num_layers=1e999", "whole number"),
        ("num_layers=100000", "1024"),
        ("num_layers=none", "num_layers is None"),
        ("num_layers.x=1", "whole number"),
        ("num_kv_heads=3", "multiple of num_kv_heads"),
        ("attention_dropout=nan", "attention_dropout is 'nan'"),
        ("norm=batch", "one of: rms, rms_gemma"),
        ("rotary_dim=999", "at most head_size"),
        ("model_type=mamba", "name its config.json"),
        ("vision_tower.num_layers=2", "missing fields vision_tower.mlp_dim"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(VramfitError, match=f"^--set.*{message}"):
        load_model("google/gemma_2b", [override])


def test_the_catalog_needs_no_heavy_library():
    code = (
        "import sys; from vramfit.models.lookup import load_model; load_model('unsloth/gemma-2b');"
        "print({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "path",
    [
        "/mnt/models/Qwen2.5-7B-Instruct",
        "./Qwen2.5-7B-Instruct/",
        "models/qwen2.5-7b-instruct",
        "D:\\llm\\Qwen2.5-7B-Instruct",
        "/root/autodl-tmp/qwen/Qwen2___5-7B-Instruct",
        "~/hub/models--Qwen--Qwen2.5-7B-Instruct/snapshots/a09a35458c",
    ],
)
def test_a_path_on_another_machine_is_the_model_of_its_name(path):
    model = load_model(path)
    assert model.name == "Qwen/Qwen2.5-7B-Instruct"
    assert "taken to be Qwen/Qwen2.5-7B-Instruct" in model.warnings[0]


def test_a_path_with_a_name_of_its_own_is_refused():
    with pytest.raises(VramfitError, match="not in the catalog"):
        load_model("/mnt/Qwen2.5-7B-Instruct/checkpoint-500")


def test_later_releases_of_a_model_have_their_own_context():
    assert load_model("Qwen/Qwen3-30B-A3B-Instruct-2507").spec.max_length == 262_144
