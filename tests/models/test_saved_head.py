"""What is built is the architecture that the config names, or there is no answer."""

import json

import pytest
import torch
import transformers

from vramfit import VramfitError, estimate
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.trace import recipe


@pytest.fixture
def saved(tmp_path):
    def save(model_type, architecture=None, **config):
        config |= {"model_type": model_type} | ({"architectures": [architecture]} if architecture else {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


def built(folder, **options):
    job = prepare(load_model(folder), {"gpu": "H100", "method": "full", "sequence_len": 64, **options})
    with torch.device("meta"):
        return recipe.build(job)


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        *(("bert", f"Bert{end}") for end in ("Model", "ForTokenClassification", "ForQuestionAnswering")),
        *(("bert", f"Bert{end}") for end in ("ForMultipleChoice", "ForPreTraining")),
        *(("qwen3", f"Qwen3{end}") for end in ("Model", "ForSequenceClassification", "ForTokenClassification")),
        ("t5", "T5EncoderModel"),
        ("bart", "BartForCausalLM"),
        ("bart", "BartForSequenceClassification"),
        ("xlm-roberta", "XLMRobertaModel"),
        ("wav2vec2", "Wav2Vec2ForCTC"),
        ("vit", "ViTForImageClassification"),
        ("clip", "CLIPModel"),
    ],
)
@pytest.mark.parametrize("engine", ["auto", "trace"])
def test_another_head_is_refused_by_name(saved, model_type, architecture, engine):
    with pytest.raises(VramfitError, match=f"{architecture}.*--head"):
        estimate(saved(model_type, architecture), gpu="H100", sequence_len=64, engine=engine)


@pytest.mark.parametrize(
    ("model_type", "architecture", "options", "head"),
    [
        ("bert", "BertModel", {"head": "classification"}, "classification"),
        ("llama", "LlamaModel", {"head": "lm"}, "lm"),
        ("llama", "LlamaForSequenceClassification", {"task": "reward"}, "score"),
        ("bart", "BartModel", {}, "lm"),
        ("xlnet", "XLNetLMHeadModel", {}, "mlm"),
    ],
)
def test_a_head_that_is_known_is_built(saved, model_type, architecture, options, head):
    assert estimate(saved(model_type, architecture), gpu="H100", sequence_len=64, **options).run.head == head


@pytest.mark.parametrize(("model_type", "architecture"), [("qwen3", "Qwen3ForCausalLM"), ("mpnet", "MPNetForMaskedLM")])
def test_a_sentence_transformer_is_refused_whatever_its_config_names(saved, tmp_path, model_type, architecture):
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(VramfitError, match="sentence-transformers"):
        estimate(saved(model_type, architecture), gpu="H100")


@pytest.mark.parametrize(
    ("model_type", "architecture", "config"),
    [
        ("whisper", "WhisperForConditionalGeneration", {"is_encoder_decoder": True}),
        ("whisper", "WhisperForConditionalGeneration", {}),
        ("whisper", None, {}),
        ("speech_to_text", "Speech2TextForConditionalGeneration", {"is_encoder_decoder": True}),
        ("mpt", "LlavaMptForCausalLM", {}),
    ],
)
def test_the_tracer_builds_no_part_of_a_model(saved, model_type, architecture, config):
    with pytest.raises(VramfitError, match=r"transformers (cannot build|builds)"):
        built(saved(model_type, architecture, **config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("mllama", "MllamaForConditionalGeneration"),
        ("xlm-roberta", "XLMRobertaForMaskedLM"),
        ("modernbert", "ModernBertForSequenceClassification"),
        ("mpt", "MptForCausalLM"),
    ],
)
def test_the_tracer_builds_the_named_class(saved, model_type, architecture):
    assert type(built(saved(model_type, architecture))) is getattr(transformers, architecture)


@pytest.mark.slow
def test_the_tracer_keeps_a_wide_head_from_flash_attention(saved):
    sizes = {"hidden_size": 512, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = saved("starcoder2", vocab_size=64, intermediate_size=64, bos_token_id=0, eos_token_id=0, **sizes)
    with pytest.raises(VramfitError, match="up to 256"):
        estimate(folder, gpu="H100", method="full", sequence_len=16, attention="flash_attention_2")
