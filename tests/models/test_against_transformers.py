"""Specs beside the models that transformers really builds, on the meta device."""

import csv
import dataclasses
import json
from collections import Counter

import pytest
from transformers import AutoConfig

from benchmarks.laws.floor import build
from benchmarks.scenarios import FAMILIES as SCENARIOS
from benchmarks.scenarios import small_model
from vramfit.errors import VramfitError
from vramfit.models.catalog import catalog
from vramfit.models.families import FAMILIES, WRAPPERS
from vramfit.models.files.hf_config import config_of, spec_of
from vramfit.models.layers import layers_of
from vramfit.models.lookup import load_model
from vramfit.models.weights.modules import Build, count_parameters, modules_of

MODEL_TYPES = [*(name for name, family in FAMILIES.items() if not family.dropped), *WRAPPERS]
SMALL = {"num_hidden_layers": 7, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# Their configs list every layer.
OF_MIXED_LAYERS = ("gemma4_text", "lfm2", "lfm2_moe", "nemotron_h", "llama4_text", "ministral")
# What a config must say for a spec to hold it.
LEAST = {
    "gemma3": {"vision_config": {"num_hidden_layers": 2, "vision_use_head": False}},
    "mistral3": {"text_config": {"model_type": "mistral"}, "vision_config": {"model_type": "pixtral"}},
    "nemotron_h": {"hybrid_override_pattern": "ME*-"},
    "deberta": {"relative_attention": True, "position_biased_input": False, "pos_att_type": "c2p|p2c"},
}


def shapes(spec):
    return dataclasses.replace(spec, name="", hub_id=None, source=None, aliases=(), checkpoint_dtype=None, max_length=1)


def test_catalog_counts_equal_transformers():
    for spec in {shapes(spec): spec for spec in catalog() if spec.model_type in MODEL_TYPES}.values():
        assert count_parameters(spec) == build(config_of(spec)).num_parameters(), spec.name


def test_catalog_agrees_with_the_real_configs(shared):
    folder = shared / "data/model-configs"
    rows = list(csv.DictReader((folder / "SOURCES.csv").read_text().splitlines()))
    assert len(rows) >= 45
    for row in rows:
        spec = load_model(str(folder / row["model"])).spec
        head = "classification" if spec.architecture == "encoder" else None
        assert count_parameters(spec, Build(head)) == int(row["parameters"]), row["model"]
        assert shapes(load_model(row["model"]).spec) == shapes(spec), row["model"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_sparse_config_takes_the_config_class_defaults(model_type):
    sparse = {"model_type": model_type, **LEAST.get(model_type, {})}
    full = AutoConfig.for_model(**json.loads(json.dumps(sparse))).to_dict()
    assert spec_of(sparse, "m") == spec_of(full, "m")


def small_config(model_type, biased):
    """The family's own defaults with few layers, and every switch for a bias set one way."""
    if model_type in WRAPPERS or model_type in OF_MIXED_LAYERS:
        return small_model(model_type, lambda choices: choices[-biased], 4).config
    keys = FAMILIES[model_type].keys
    text = {keys["num_layers"]: 4, "attention_bias": biased, "multi_query": biased}
    text["mlp_bias"] = biased and "mlp_bias" not in FAMILIES[model_type].unmodelled
    text |= {"attention_types": [[["global", "local"], 2]], "decoder_layers": 3}
    if (
        model_type not in ("t5", "bart")
        and "tie_word_embeddings" not in FAMILIES.get(model_type, FAMILIES["llama"]).only_default
    ):
        text["tie_word_embeddings"] = biased
    return {"model_type": model_type, **text, **LEAST.get(model_type, {})}


@pytest.mark.parametrize("model_type", SCENARIOS)
@pytest.mark.parametrize("biased", [False, True])
def test_modules_have_transformers_names_and_shapes(model_type, biased):
    config = small_config(model_type, biased)
    spec = spec_of(config, "m")
    head = ("mlm" if biased else "classification") if spec.architecture == "encoder" else None
    modules = modules_of(spec, Build(head))
    # Conv1D, XLNet and gpt-oss keep their weights' dimensions in other orders, so sizes are compared.
    expected = Counter({path: each.parameters for path, each in modules.named() if each.parameters})

    for model in (build(config, head), build(config_of(spec), head)):
        found = Counter()
        # A masked-LM head shares its bias with the module around it.
        owners = {id(each): name for name, each in model.named_parameters(remove_duplicate=False) if "bias" in name}
        for name, parameter in model.named_parameters():
            owner = owners.get(id(parameter), name).removesuffix(".weight").removesuffix(".bias")
            found[owner] += parameter.numel()
        assert found == expected
        assert spec.supports_sdpa == model._supports_sdpa
        assert spec.supports_checkpointing == model.supports_gradient_checkpointing


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"model_type": "gemma2"}, "sf"),
        ({"model_type": "gemma3_text"}, "sssssf"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 3}, "ssf"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 5}, "fffffss"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 0}, "s"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 7}, None),
        ({"model_type": "qwen2", "sliding_window": 128, "max_window_layers": 2}, None),
    ],
)
def test_sliding_layers(config, pattern):
    spec = spec_of(config | SMALL, "m")
    assert (spec.layer_pattern if spec.sliding_window else None) == pattern
    for written in (config | SMALL, config_of(spec)):
        kinds = AutoConfig.for_model(**written).layer_types
        assert [kind == "sliding_attention" for kind in kinds] == [layer.slides for layer in layers_of(spec)]


def test_a_partial_rotation_survives_the_round_trip():
    spec = load_model("microsoft/Phi-4-mini-instruct", ["num_layers=1"]).spec
    assert spec.rotary_dim == 96 == 2 * len(build(config_of(spec)).model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Llama-3.2-1B", "qk_norm=head", "qk_norm='none', not 'head'"),
        ("Llama-3.2-1B", "qkv_bias=true", "qkv_bias=False"),
        ("Llama-3.2-1B", "sliding_window=8", "sliding_window=None, not 8"),
        ("Llama-3.2-1B", "model_dim=1000", r"num_query_heads \(32\) divides"),
        ("Mistral-7B-v0.1", "layer_pattern=sf", "layer_pattern='s', not 'sf'"),
        ("gemma_2b", "activation=gelu", "activation='gelu_tanh'"),
        ("gemma-3-4b-it", "vision_tower=none", "gemma3_text"),
    ],
)
def test_features_that_a_family_lacks_are_refused_a_config_and_warned_of(name, change, message):
    model = load_model(name, [change])
    with pytest.raises(VramfitError, match=message) as refusal:
        config_of(model.spec)
    assert str(refusal.value) in model.warnings[0]
