"""From a JSON file to a model, whichever of the four formats it is in."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramfit.errors import VramfitError, quoted
from vramfit.files import read_json_object
from vramfit.models.families.family import Unmodelled
from vramfit.models.files import older_formats
from vramfit.models.files.foreign import foreign_parts
from vramfit.models.files.hf_config import spec_of
from vramfit.models.files.quantized import quantization_defaults, with_skipped_modules
from vramfit.models.files.saved_head import with_saved_head
from vramfit.models.files.spec_file import read_spec
from vramfit.models.model import Model

# No config.json of transformers has these, though T5's has num_layers and Gemma's a head_dim.
_SPEC_KEYS = ("format", "model_dim", "num_query_heads")


def read_model(path: Path, name: str | None = None, origin: str | None = None) -> Model:
    """`name` and `origin` replace those that the path suggests."""
    document = read_json_object(path)
    folder = path.absolute().parent
    name = name or (folder.name if path.name == "config.json" else path.stem)
    try:
        return _model_of(document, name, origin or str(folder))
    except VramfitError as error:
        raise VramfitError(f"{origin or path}: {error}") from None


def _model_of(document: Mapping[str, Any], name: str, origin: str) -> Model:
    if older_formats.is_measured_spec(document):
        return older_formats.read_measured_spec(document, name)
    if older_formats.is_configurator_file(document):
        config, run, dataset_bytes = older_formats.read_configurator_file(document)
        return dataclasses.replace(model_of_config(config, name), defaults=run, dataset_bytes=dataset_bytes)
    if any(key in document for key in _SPEC_KEYS) and "architectures" not in document:
        return read_spec(document, name)
    if "model_type" in document:
        return model_of_config(document, name, origin)
    if "peft_type" in document:
        base = quoted(document.get("base_model_name_or_path"))
        raise VramfitError(f"this is an adapter's config. Name its base model, {base}.")
    raise VramfitError(
        'this is neither a spec nor a config.json, which has a "model_type". `vramfit spec MODEL` prints a spec.'
    )


def model_of_config(config: Mapping[str, Any], name: str, origin: str | None = None) -> Model:
    defaults = quantization_defaults(config)
    # from_pretrained keeps the config's kernel unless it is given another.
    if attention := config.get("attn_implementation"):
        defaults["attention"] = attention
    try:
        spec = with_skipped_modules(config, spec_of(config, name))
    except Unmodelled as reason:
        doubts = foreign_parts(config, None)
        model = Model(name, None, config, origin, unmodelled=str(reason), defaults=defaults, doubts=doubts)
    else:
        model = Model(name, spec, config, origin, defaults=defaults, doubts=foreign_parts(config, spec))
    return with_saved_head(model, config)
