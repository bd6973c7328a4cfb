"""Specs beside the models that transformers really builds, on the meta device."""

import csv
import dataclasses
import json
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vramfit.errors import VramfitError
from vramfit.models.catalog import catalog
from vramfit.models.families import FAMILIES, MULTIMODAL
from vramfit.models.hf_config import config_of, spec_of
from vramfit.models.lookup import load_model
from vramfit.models.modules import count_parameters, modules_of

MODEL_TYPES = [*FAMILIES, *MULTIMODAL]
SMALL = {"num_hidden_layers": 7, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def build(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))


def shapes(spec):
    return dataclasses.replace(spec, name="", hub_id=None, source=None, aliases=(), checkpoint_dtype=None, max_length=1)


def test_catalog_counts_equal_transformers():
    for spec, name in {shapes(spec): spec.name for spec in catalog()}.items():
        assert count_parameters(spec) == build(config_of(spec)).num_parameters(), name


def test_catalog_agrees_with_the_real_configs(shared):
    folder = shared / "data/model-configs"
    checked = 0
    for row in csv.DictReader((folder / "SOURCES.csv").read_text().splitlines()):
        if json.loads((folder / row["model"] / "config.json").read_text())["model_type"] not in MODEL_TYPES:
            continue
        spec = load_model(str(folder / row["model"])).spec
        if spec is not None:
            assert count_parameters(spec) == int(row["parameters"]), row["model"]
            assert shapes(load_model(row["model"]).spec) == shapes(spec), row["model"]
            checked += 1
    assert checked >= 37


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_sparse_config_takes_the_config_class_defaults(model_type):
    sparse = {"model_type": model_type}
    if model_type in MULTIMODAL:
        sparse["vision_config"] = {"vision_use_head": False}
    full = AutoConfig.for_model(**json.loads(json.dumps(sparse))).to_dict()
    assert spec_of(sparse, "m") == spec_of(full, "m")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("biased", [False, True])
def test_modules_have_transformers_names_and_shapes(model_type, biased):
    text = SMALL | {"attention_bias": biased, "mlp_bias": biased, "tie_word_embeddings": biased}
    config = {"model_type": model_type, **text}
    if model_type in MULTIMODAL:
        config |= {"text_config": text, "vision_config": {"num_hidden_layers": 2, "vision_use_head": False}}
    spec = spec_of(config, "m")
    modules = modules_of(spec).counted()
    expected = Counter()
    for module, count in modules:
        expected[module.path, module.shape] += 0 if module.tied else count
        expected[module.path, module.shape[:1]] += count if module.bias else 0

    for model in (build(config), build(config_of(spec))):
        found = Counter()
        for name, parameter in model.named_parameters():
            owner = "." + name.removesuffix(".weight").removesuffix(".bias")
            path = next((module.path for module, _ in modules if owner.endswith("." + module.path)), owner)
            found[path, tuple(parameter.shape)] += 1
        assert found == +expected
        assert spec.supports_sdpa == model._supports_sdpa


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
        assert [kind == "sliding_attention" for kind in kinds] == [spec.slides(layer) for layer in range(7)]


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
