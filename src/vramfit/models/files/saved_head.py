"""The head that a checkpoint was saved with: one that vramfit builds, or one that the user must replace by name."""

import re
from dataclasses import replace

from vramfit.errors import quoted
from vramfit.models.families import Config
from vramfit.models.model import Model

# sentence-transformers saves this beside the config, which still names the head of the model that it began as.
MODULES_FILE = "modules.json"
SENTENCE_TRANSFORMER = "a sentence-transformers model, which is trained on pooled states"

_LANGUAGE_HEAD = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", re.IGNORECASE)


def saved_class(config: Config) -> str:
    saved = config.get("architectures")
    return str(saved[0]) if isinstance(saved, list) and saved else ""


def with_saved_head(model: Model, config: Config) -> Model:
    saved = saved_class(config)
    head = _head_of(saved, model, config) if saved else "lm"
    if head is None:
        return replace(model, saved_as=f"saved as {quoted(saved)}")
    if head == "classification":
        labels = config.get("id2label")
        count = config.get("num_labels") or (len(labels) if isinstance(labels, dict) else None)
        return replace(model, defaults={**model.defaults, "head": head} | ({"num_labels": count} if count else {}))
    if head == "mlm" and model.spec is None:  # nothing else says that it is an encoder
        return replace(model, defaults={**model.defaults, "head": head})
    return model


def as_sentence_transformer(model: Model) -> Model:
    """A cross-encoder is trained as the classifier that it was saved as."""
    if model.defaults.get("head") == "classification":
        return model
    defaults = {name: value for name, value in model.defaults.items() if name != "head"}
    return replace(model, saved_as=SENTENCE_TRANSFORMER, defaults=defaults)


def _head_of(saved: str, model: Model, config: Config) -> str | None:
    """None where no --head builds that class."""
    kind = model.spec.architecture if model.spec else "encoder_decoder" if config.get("is_encoder_decoder") else None
    if kind == "encoder_decoder":
        # BART's own checkpoints are saved bare, and its language head has no weight of its own.
        is_bare = saved.endswith("Model") and not saved.endswith(("EncoderModel", "DecoderModel"))
        return "lm" if is_bare or saved.endswith("ForConditionalGeneration") else None
    if kind != "decoder" and saved.endswith("ForSequenceClassification"):
        return "classification"
    if kind != "decoder" and saved.endswith("ForMaskedLM"):
        return "mlm"
    if kind == "encoder":
        return "mlm" if saved.endswith("LMHeadModel") else None  # XLNet's
    return "lm" if _LANGUAGE_HEAD.search(saved) else None
