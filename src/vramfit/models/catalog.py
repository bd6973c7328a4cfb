"""The specs under model_details/: the working directory's first, then the bundled ones."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from vramfit.errors import VramfitError, quoted
from vramfit.files import read_bytes
from vramfit.models.files.documents import read_model
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec

FOLDER = "model_details"
_META = "meta-llama/"


def bundled_folder() -> Path:
    """Inside the package when installed from a wheel; at the root of a checkout."""
    package = Path(__file__).parents[1]
    return package / FOLDER if (package / FOLDER).is_dir() else package.parents[1] / FOLDER


def catalog() -> list[ModelSpec]:
    models = (_read(name, path) for name, path in sorted(_files().values(), key=lambda item: item[0].lower()))
    return [model.spec for model in models if model.spec]


def bundled_model(name: str) -> Model:
    return _read(name, bundled_folder() / f"{name}.json")


def find_model(wanted: str, *, in_full: bool = False) -> Model | None:
    """By catalog name, Hub id or alias. The organization may be left out where that is unambiguous.

    `in_full` takes only a catalog name, whole.
    """
    key = _key(wanted.strip().lower().removesuffix(".json"))
    files = _files()
    if key in files:
        return _read(*files[key])
    if in_full:
        return None
    found = _named(files, key)
    if (
        found and "/" not in key and key.startswith("llama") and not found[0].name.startswith(_META)
    ):  # copies drop the Meta- of its own names
        found = [each for each in _named(files, f"meta-{key}") if each.name.startswith(_META)] or found
    if len(found) > 1 and "/" not in key:
        raise VramfitError(f"{quoted(wanted)} could be {' or '.join(model.name for model in found)}. Give one in full.")
    return found[0] if found else None


def _named(files: dict[str, tuple[str, Path]], key: str) -> list[Model]:
    found = [_read(name, path) for known, (name, path) in files.items() if _is_named(known, key)]
    return found or list(_aliased(files, key))


def known_names() -> list[str]:
    """For suggestions, so a broken file in the working directory is passed over."""
    names = []
    for name, path in _files().values():
        names.append(name)
        try:
            spec = _read(name, path).spec
        except VramfitError:
            continue
        names += spec.aliases if spec else ()
    return names


def own_name(name: str) -> str:
    """Without the organization, as those who republish a model keep it."""
    return _key(name).rpartition("/")[2].removeprefix("meta-")


def _key(name: str) -> str:
    return name.lower().replace("_", "-")


def _is_named(full_key: str, key: str) -> bool:
    return key in (full_key, full_key.rpartition("/")[2])


def _files() -> dict[str, tuple[str, Path]]:
    """Each file's catalog name and path, by key. Nothing is opened."""
    files: dict[str, tuple[str, Path]] = {}
    for folder in (Path(FOLDER), bundled_folder()):
        for path in sorted([*folder.glob("*.json"), *folder.glob("*/*.json")]):
            name = "/".join(path.parts[len(folder.parts) :]).removesuffix(".json")
            if not path.name.startswith("."):  # macOS leaves ._name.json beside copied files
                files.setdefault(_key(name), (name, path))
    return files


def _read(name: str, path: Path) -> Model:
    """A file's place gives its name, so a spec that was copied and edited is listed as the new model that it is."""
    model = read_model(path, name)
    return dataclasses.replace(model, name=name, spec=model.spec and dataclasses.replace(model.spec, name=name))


def _aliased(files: dict[str, tuple[str, Path]], key: str) -> Iterator[Model]:
    """Only a file whose text holds the name is parsed, and there is no index to go stale."""
    for name, path in files.values():
        try:
            text = _key(read_bytes(path).replace(b"\0", b"").decode("latin-1"))  # names are ASCII in any encoding
        except VramfitError:
            continue
        if f'"{key}"' in text or f'/{key}"' in text:
            model = _read(name, path)
            ids = (model.spec.hub_id, *model.spec.aliases) if model.spec else ()
            if alias := next((id for id in ids if id and _is_named(_key(id), key)), None):
                yield dataclasses.replace(model, name=alias)
