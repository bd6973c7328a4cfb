"""Classic models by their everyday names. Each is a catalog entry, or GPT-2's blocks at one of GPT-3's sizes."""

from dataclasses import replace

from vramfit.models.catalog import bundled_model
from vramfit.models.model import Model

_GPT2 = "openai-community/gpt2"
# Width, layers and heads, from Table 2.1 of "Language Models are Few-Shot Learners" (Brown et al., 2020).
# Which API name had which size is EleutherAI's inference.
_GPT3 = {"Ada": (1024, 24, 16), "Babbage": (2048, 24, 16), "Curie": (4096, 32, 32), "Davinci": (12288, 96, 96)}
_GPT3_LENGTH = 2048

PRESETS = {
    "GPT-2 Small": _GPT2,
    "GPT-2 Medium": "openai-community/gpt2-medium",
    "GPT-2 Large": "openai-community/gpt2-large",
    "GPT-2 XL": "openai-community/gpt2-xl",
    **{f"GPT-3 {size}": _GPT2 for size in _GPT3},
    "BERT Base": "google-bert/bert-base-uncased",
    "BERT Large": "google-bert/bert-large-uncased",
    "RoBERTa Base": "FacebookAI/roberta-base",
    "RoBERTa Large": "FacebookAI/roberta-large",
    "T5 Small": "google-t5/t5-small",
    "ELECTRA Small": "google/electra-small-discriminator",
    "XLNet Base": "xlnet/xlnet-base-cased",
    "DistilBERT Base": "distilbert/distilbert-base-uncased",
    "ALBERT Base": "albert/albert-base-v2",
    "Transformer-XL Base": "transfo-xl/transfo-xl-wt103",
    "BART Large": "facebook/bart-large",
    "GPT-Neo 2.7B": "EleutherAI/gpt-neo-2.7B",
    "GPT-J 6B": "EleutherAI/gpt-j-6b",
    "ERNIE 2.0 Base": "nghuyong/ernie-2.0-base-en",
    "DeBERTa Large": "microsoft/deberta-large",
}


def presets() -> list[Model]:
    return [_preset(name) for name in PRESETS]


def find_preset(wanted: str) -> Model | None:
    """In any spelling: only the letters and digits count."""
    key = _letters_and_digits(wanted)
    return next((_preset(name) for name in PRESETS if _letters_and_digits(name) == key), None)


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _preset(name: str) -> Model:
    spec = bundled_model(PRESETS[name]).spec
    assert spec
    if name.startswith("GPT-3"):
        width, layers, heads = _GPT3[name.split()[-1]]
        spec = replace(
            spec,
            hub_id=None,
            source="Brown et al. 2020, Table 2.1, on GPT-2's blocks",
            num_layers=layers,
            model_dim=width,
            mlp_dim=4 * width,
            num_query_heads=heads,
            num_kv_heads=heads,
            head_size=width // heads,
            max_length=_GPT3_LENGTH,
        )
    return Model(name, replace(spec, name=name, aliases=()), defaults={"method": "full"})
