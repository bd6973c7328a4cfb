"""vramfit's own spec format, and `--set` on top of a spec."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vramfit.errors import VramfitError, quoted
from vramfit.models.model import Model
from vramfit.models.schema import fields_of, load_spec
from vramfit.models.spec import ModelSpec

FORMAT = 1


def dump_spec(spec: ModelSpec, run: Mapping[str, object] | None = None) -> str:
    """`run` holds options that become the defaults wherever the file is used as MODEL."""
    # model_type has a default, but a reader looks for it first.
    document = {"format": FORMAT, "name": spec.name, "model_type": spec.model_type, **fields_of(spec)}
    if run:
        document["run"] = dict(run)
    return json.dumps(document, indent=2) + "\n"


def read_spec(document: Mapping[str, Any], name: str) -> Model:
    """`name` serves where the document has none."""
    values = {"name": name, **without_comments(document)}
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise VramfitError(f"format is {quoted(version)}, and this vramfit reads format {FORMAT}. Upgrade vramfit.")
    run = values.pop("run", None) or {}
    if not isinstance(run, Mapping):
        raise VramfitError(f'run is {quoted(run)}: must be an object of options, such as {{"batch_size": 4}}.')
    spec = load_spec(values)
    return Model(spec.name, spec, defaults=run)


def without_comments(document: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if not key.startswith("__comment")}


def overridden(spec: ModelSpec, overrides: Sequence[str]) -> ModelSpec:
    """The spec with each `field=value` applied. A nested field is written `vision_tower.num_layers`."""
    values = fields_of(spec)
    for override in overrides:
        path, equals, text = (part.strip() for part in override.partition("="))
        if not (path and equals and text):
            raise VramfitError(f"--set {quoted(override)}: write field=value, such as num_layers=16.")
        outer, dot, inner = path.replace("-", "_").partition(".")
        value = _value(outer, text)
        if dot:
            nested = values.get(outer)
            value = {**(nested if isinstance(nested, dict) else {}), inner: value}
        values[outer] = value
    # A head that was rotated whole stays so at its new size.
    if spec.rotary_dim == spec.head_size == values.get("rotary_dim") and "head_size" in values:
        values["rotary_dim"] = values["head_size"]
    try:
        return load_spec(values)
    except VramfitError as error:
        raise VramfitError(f"--set: {error}") from None


def _value(field: str, text: str) -> object:
    if field == "aliases":
        return text.replace(",", " ").split()
    # "none" is itself a choice of some fields, such as qk_norm.
    if text.lower() in ("null", "none") and not isinstance(getattr(ModelSpec, field, None), str):
        return None
    return text
