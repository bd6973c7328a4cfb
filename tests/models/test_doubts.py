"""Configs and releases for which the estimate could be too low, and ordinary ones that look like them."""

import json

import pytest
from transformers.quantizers.quantizers_utils import should_convert_module

from vramfit import VramfitError, estimate
from vramfit.models.files.documents import model_of_config
from vramfit.models.weights.modules import modules_of

LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
PHI3 = LLAMA | {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "m.Phi3ForCausalLM"},
}


@pytest.fixture
def explain(tmp_path):
    def run(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return estimate(str(tmp_path), gpu="H100", **options)

    return run


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "org/repo--modeling_x.LlamaMoEForCausalLM"}}, "auto_map"),
        ({"architectures": ["LlavaLlamaForCausalLM"]}, "architectures"),
        ({"num_local_experts": 64}, "num_local_experts"),
        ({"n_routed_experts": 64}, "n_routed_experts"),
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"vision_config": {"depth": 32}}, "vision_config"),
        ({"n_layer": 80}, "n_layer"),
        ({"model_type": "mixtral", "shared_expert_intermediate_size": 4096}, "shared_expert"),
        ({"model_type": "mixtral", "experts_implementation": "batched_mm"}, "batched_mm"),
    ],
)
def test_a_config_of_another_model_never_fits(explain, changes, cause):
    result = explain(LLAMA | changes)
    assert result.verdict == "tight"
    assert cause in " ".join(result.uncertain)


@pytest.mark.parametrize(
    "config",
    [
        PHI3,
        LLAMA | {"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoTokenizer": ["t.Mine", None]}},
        LLAMA | {"architectures": ["FSDPLlamaForCausalLM"], "num_experts": 1, "n_layer": 2},
        LLAMA | {"model_type": "qwen2", "vision_start_token_id": 151652},
        {"model_type": "qwen3_moe", "intermediate_size": 6144, "num_experts": 8, "shared_expert_intermediate_size": 0},
        {"model_type": "gemma3", "text_config": {}, "vision_config": {"vision_use_head": False}},
        {"model_type": "falcon", "auto_map": {"AutoModelForCausalLM": "m.FalconForCausalLM"}},
    ],
)
def test_an_ordinary_config_is_not_doubted(config):
    assert model_of_config(config, "m").doubts == ()


def test_no_published_config_is_doubted(shared):
    configs = {path: json.loads(path.read_text()) for path in shared.glob("**/model-configs/**/*.json")}
    found = {path.name: model_of_config(each, "m").doubts for path, each in configs.items() if "model_type" in each}
    assert found
    assert {name: doubts for name, doubts in found.items() if doubts} == {}


def test_a_repositorys_own_code_is_doubted_only_where_it_would_run(explain):
    assert explain(PHI3).verdict == explain(LLAMA, trust_remote_code=True).verdict == "fits"
    assert "trust_remote_code" in explain(PHI3, trust_remote_code=True).uncertain[0]


@pytest.mark.parametrize("skipped", ["proj", r"model\.layers\.[0-3]\..*", ".*", "model.layers.1.mlp", "down_proj"])
def test_the_modules_that_a_checkpoint_skips_are_those_that_transformers_skips(skipped):
    quantized = {"quantization_config": {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", skipped]}}
    modules = modules_of(model_of_config(LLAMA | quantized, "m").spec).in_layers()
    found = {path: each.skipped for path, each in modules if each.kind == "linear"}
    assert any(found.values()) and found == {path: not should_convert_module(path, [skipped]) for path in found}


def test_a_saved_classifier_keeps_its_number_of_labels(explain):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    config["id2label"] = dict.fromkeys("abcde")
    assert explain(config, sequence_len=64).run.num_labels == 5
    assert explain(config, sequence_len=64, head="mlm").run.num_labels is None


@pytest.mark.parametrize(
    ("model", "versions", "doubted"),
    [
        ("T5 Small", "transformers=4.57", True),
        ("BERT Base", "transformers=4.57", True),
        ("BERT Base", "transformers=5.5", False),
        ("GPT-2 Small", "transformers=4.46", True),
        ("GPT-2 Small", "transformers=4.48", False),
        ("GPT-2 Small", "transformers=5.99", False),
        ("GPT-2 Small", "transformers=6.0", True),
        ("Transformer-XL Base", "transformers=5.27", True),
    ],
)
def test_code_that_the_built_in_model_does_not_follow_is_a_doubt(model, versions, doubted):
    found = estimate(model, gpu="H100", versions=versions)
    assert bool(found.uncertain or found.assumed_worst) == doubted
    assert found.verdict == ("tight" if found.uncertain else "fits")


def test_a_model_with_a_tower_is_answered_for_text():
    text, images = (
        estimate("google/gemma-3-4b-it", gpu="H100", **options)
        for options in ({}, {"modules_to_save": ["multi_modal_projector.mm_soft_emb_norm"]})
    )
    assert (text.verdict, images.verdict) == ("fits", "tight")
    assert "text only" in " ".join(text.warnings)


def test_a_length_past_gptjs_table_is_refused():
    with pytest.raises(VramfitError, match="past the 2,048 positions"):
        estimate("GPT-J 6B", gpu="H100", sequence_len=2049)
