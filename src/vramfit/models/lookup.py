"""From the MODEL argument to a model: a path, then the catalog and the presets, then the Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.catalog import find_model, known_names
from vramfit.models.files.documents import read_model
from vramfit.models.files.saved_head import MODULES_FILE, as_sentence_transformer
from vramfit.models.files.spec_file import overridden
from vramfit.models.model import Model
from vramfit.models.presets import PRESETS, find_preset
from vramfit.models.variants import model_at_path, variant_named

_EMBEDDER = re.compile(r"^sentence-transformers/|/.*embed", re.IGNORECASE)


def load_model(name: str, overrides: Sequence[str] = ()) -> Model:
    """`overrides` are `--set` strings, such as `num_layers=16`."""
    model = _find(name.strip())
    return overridden(model, overrides) if overrides else model


def _find(name: str) -> Model:
    if not name or not name.isprintable():
        raise VramfitError(f"{quoted(name)} is not a model's name. `vramfit models` lists the catalog.")
    # os.path, unlike pathlib, answers False for a name that is too long or may not be read.
    path = Path(os.path.expanduser(name))
    is_folder = os.path.isdir(path)
    if is_folder and os.path.exists(path / "config.json"):
        return _from_file(path / "config.json", path.resolve().name)
    if not is_folder and os.path.exists(path):
        return _from_file(path)
    name = name.removeprefix("https://huggingface.co/")
    if model := find_model(name, in_full=True) or find_preset(name) or find_model(name):
        return model
    if is_folder:
        if os.path.exists(path / "adapter_config.json"):
            return read_model(path / "adapter_config.json")
        raise VramfitError(f"The folder {path} has no config.json. Name a checkpoint's folder or a spec file.")
    return model_at_path(name) or _from_hub(name)


def _from_file(path: Path, name: str | None = None) -> Model:
    model = read_model(path, name)
    has_modules = path.name == "config.json" and os.path.exists(path.with_name(MODULES_FILE))
    return as_sentence_transformer(model) if has_modules else model


def _from_hub(name: str) -> Model:
    """`name` may go on into a subfolder, and end in @revision."""
    from vramfit.models.files.hub import fetch, has_file, is_cached, is_hub_id

    place, _, revision = name.partition("@")
    hub_id, file = "/".join(place.split("/")[:2]), "/".join([*place.split("/")[2:], "config.json"])
    reason = "there is no such file."
    if is_hub_id(hub_id) and ".." not in file and not name.lower().endswith(".json"):
        if (variant := variant_named(name)) and not is_cached(hub_id, file):
            return variant
        was_cached = is_cached(hub_id, file, revision or None)
        try:
            config = fetch(hub_id, file, revision=revision or None)
        except VramfitError as error:
            reason = str(error)
        else:
            model = replace(read_model(config, name, origin=place), revision=revision or None)
            # A cached model needs no network, so its name stands in where the cache has never heard of this file.
            modules = file.removesuffix("config.json") + MODULES_FILE
            found = has_file(hub_id, modules, model.revision, ask=not was_cached)
            is_embedder = bool(_EMBEDDER.search(hub_id)) if found is None else found
            return as_sentence_transformer(model) if is_embedder else model
    raise VramfitError(
        f"{quoted(name)} is not in the catalog, and {reason}{_near_names(name)} "
        "Give the path of a local config.json, or see `vramfit models`."
    )


def _near_names(name: str) -> str:
    from difflib import get_close_matches

    names = [*known_names(), *PRESETS]
    if "/" in name:
        return did_you_mean(name.removesuffix(".json"), names)
    by_tail = {known.rpartition("/")[2].lower(): known for known in reversed(names)}
    near = get_close_matches(name.lower().removesuffix(".json")[:200], by_tail)
    return f" Did you mean {' or '.join(by_tail[tail] for tail in near)}?" if near else ""
