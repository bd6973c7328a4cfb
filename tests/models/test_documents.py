import contextlib
import dataclasses
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vramfit.errors import VramfitError
from vramfit.models.families import FAMILIES
from vramfit.models.files.spec_file import dump_spec
from vramfit.models.lookup import load_model
from vramfit.models.weights.modules import count_parameters
from vramfit.units import GIB

SHAPE = {"num_layers": 2, "model_dim": 64, "num_query_heads": 4, "num_kv_heads": 2, "head_size": 16, "vocab_size": 100}
SPEC = SHAPE | {"mlp_dim": 128, "max_length": 256}
MEASURED = SHAPE | {
    "__comment": "ignored",
    "feed_forward_hidden_dim": 256,
    "is_mlp_gated": True,
    "attn_module_names": ["q_proj"],
    "repeated_activation_tensor_scaling_factor": 1,
}
CONFIGURATOR = {"n_embd": 96, "vocab_size": 500, "max_length": 64, "n_head": 4, "n_layer": 3, "dropout": 0.1}
LLAMA = {"model_type": "llama"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "mine.json"

    def load(document, encoding="utf-8"):
        path.write_bytes((document if isinstance(document, str) else json.dumps(document)).encode(encoding))
        return load_model(str(path))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_printed_spec_reads_back_with_its_run(load, encoding):
    spec = load_model("google/gemma-3-4b-it").spec
    model = load(dump_spec(spec, {"batch_size": 4}).replace("\n", "\r\n"), encoding)
    assert (model.spec, model.defaults, model.warnings) == (spec, {"batch_size": 4}, ())


def test_a_printed_spec_has_a_version_and_no_defaults(load):
    assert json.loads(dump_spec(load(SPEC).spec)) == {"format": 1, "name": "mine", "model_type": "llama", **SPEC}


def test_a_spec_typed_loosely_reads_like_a_clean_one(load):
    loose = {key: str(value) for key, value in SPEC.items()} | {
        "format": "1",
        "activation": " GELU ",
        "mlp_bias": "TRUE",
    }
    assert load(loose).spec == load(SPEC | {"activation": "gelu", "mlp_bias": True}).spec


def test_the_manuals_example_loads(load):
    manual = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    model = load(re.search(r"```json(.*?)```", manual, re.DOTALL)[1])
    assert (model.name, model.defaults["method"], model.warnings) == ("mine/small", "full", ())


def test_a_measured_spec_counts_gate_and_up_together(load):
    model = load(MEASURED)
    assert (model.spec.mlp_dim, model.spec.tied_embeddings, model.spec.norm) == (128, True, "rms_gemma")
    assert "read as Gemma" in model.warnings[0]
    assert load(MEASURED | {"is_mlp_gated": False}).spec.mlp_dim == 256


def test_a_configurator_file_is_full_training_of_a_gpt2(load):
    model = load(CONFIGURATOR | {"batch_size": 8, "dataset_size_gb": 1.5})
    assert model.defaults == {"method": "full", "batch_size": 8, "sequence_len": 64}
    assert model.dataset_bytes == 1.5 * GIB
    wanted = {"model_type": "gpt2", "n_embd": 96, "n_layer": 3, "n_positions": 64, "attn_pdrop": 0.1}
    assert wanted.items() <= model.config.items()


def test_users_older_files(shared):
    gemma = load_model(str(shared / "data/older-formats/gemma_2b.json"))
    assert gemma.warnings == ()
    assert count_parameters(dataclasses.replace(gemma.spec, vocab_size=256_000)) == 2_506_172_416
    configurator = load_model(str(shared / "data/older-formats/configurator.json"))
    assert configurator.defaults == {"method": "full", "batch_size": 32, "sequence_len": 512}


@pytest.mark.parametrize(
    ("saved", "defaults"),
    [
        (
            NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"},
            {"quant": "nf4", "double_quant": True, "compute_dtype": "bf16"},
        ),
        (
            {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "multi_modal_projector"]},
            {"quant": "fp4", "double_quant": False, "compute_dtype": "fp32"},
        ),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {"quant": "int8"}),
    ],
)
def test_a_bitsandbytes_checkpoint_sets_the_run(load, saved, defaults):
    model = load(LLAMA | {"quantization_config": saved})
    assert model.spec.prequantized
    assert model.defaults == {"method": "qlora", **defaults}


def test_a_config_passes_on_its_kernel_dtype_and_cache(load):
    model = load(LLAMA | {"attn_implementation": "eager", "dtype": "float32", "use_cache": False})
    assert (model.defaults, model.spec.checkpoint_dtype, model.spec.use_cache) == (
        {"attention": "eager"},
        "fp32",
        False,
    )


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mamba"}, "architecture, 'mamba'"),
        (LLAMA | {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        (LLAMA | {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        (LLAMA | {"output_hidden_states": True}, "output_hidden_states"),
        (LLAMA | {"quantization_config": NF4 | {"llm_int8_skip_modules": ["(q|k)_proj"]}}, "(q|k)_proj"),
        ({"model_type": "gemma2", "num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3"}, "vision_use_head"),
    ],
)
def test_what_a_spec_cannot_hold_is_left_to_the_tracer(load, config, reason):
    model = load(config)
    assert (model.spec, model.config) == (None, config)
    assert reason in model.unmodelled


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "one JSON object"),
        ({}, "neither a spec nor a config.json"),
        (SHAPE, "missing fields max_length, mlp_dim"),
        (SPEC | {"format": 2}, "Upgrade vramfit"),
        (SPEC | {"tied_embedings": True}, "Did you mean tied_embeddings"),
        (SPEC | {"num_layers": True}, "num_layers is True"),
        (SPEC | {"num_layers": 10**6}, "1024"),
        (SPEC | {"model_type": "lama"}, "Did you mean llama"),
        (SPEC | {"run": ["x"]}, "object of options"),
        (LLAMA | {"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LLAMA | {"hidden_size": None}, "missing field hidden_size"),
        (LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'.*unquantized model"),
        ({"model_type": "qwen2", "use_sliding_window": True, "layer_types": []}, "each of the 32 layers"),
        (MEASURED | {"feed_forward_hidden_dim": 0}, "feed_forward_hidden_dim is 0"),
        (MEASURED | {"feed_forward_hidden_dim": 7}, "must be even"),
        (MEASURED | {"attn_module_names": ["c_attn"]}, "'c_attn'"),
        (CONFIGURATOR | {"n_head": 5}, r"n_embd \(96\) must be a multiple of n_head \(5\)"),
        (CONFIGURATOR | {"dropout": 2}, "dropout is 2"),
        (CONFIGURATOR | {"batchsize": 2}, "Did you mean batch_size"),
        ({"n_embd": 8}, "missing fields vocab_size"),
    ],
)
def test_a_bad_file_is_named_with_its_field(load, document, message):
    with pytest.raises(VramfitError, match=rf"mine\.json.*{message}"):
        load(document)


CONFIG_KEYS = [
    *{key: None for family in FAMILIES.values() for key in (*family.keys.values(), *family.defaults)},
    *("layer_types", "rope_scaling", "partial_rotary_factor", "quantization_config", "text_config", "vision_config"),
]
JUNK = st.sampled_from(
    [None, True, 0, -1, 3, 2.5, 10**400, float("inf"), float("nan"), "", "8", "x", [], [1], [[]], {}, {"a": None}]
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_junk_in_any_field_gives_a_model_or_a_message(load, data):
    spec = json.loads(dump_spec(load_model("gemma-3-4b-it").spec))
    configs = [{"model_type": name, "use_sliding_window": True} for name in FAMILIES]
    base = data.draw(st.sampled_from([spec, spec, MEASURED, CONFIGURATOR, *configs]))
    keys = st.sampled_from([*base, *(CONFIG_KEYS if base in configs else ["run"])])
    with contextlib.suppress(VramfitError):
        model = load(base | data.draw(st.dictionaries(keys, JUNK, min_size=1, max_size=2)))
        assert model.unmodelled or count_parameters(model.spec) > 0
