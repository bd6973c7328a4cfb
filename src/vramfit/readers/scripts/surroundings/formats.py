"""JSON, YAML and TOML as a script loads and dumps them. Each value that is loaded knows its place in its file."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import yaml

from vramfit.documents.document import Node, parse_document
from vramfit.errors import VramfitError
from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.surroundings.disk import File, file_of
from vramfit.readers.scripts.values import NONE, SCALARS, Items, Name, Table, Unknown, Value, one_of, real

Format = Literal["json", "yaml", "toml"]
Spans = dict[tuple[str, ...], tuple[int, int]]
_MOST_VALUES = 5000  # a file with more is data, and no config
_LOADERS: dict[str, Format] = {
    **dict.fromkeys(("json.load", "json.loads"), "json"),
    **dict.fromkeys(("yaml.safe_load", "yaml.load", "yaml.full_load", "yaml.unsafe_load"), "yaml"),
    **{f"{module}.{name}": "toml" for module in ("tomllib", "tomli", "toml") for name in ("load", "loads")},
}
_SAYS_SOMETHING = re.compile(r"(?m)^[ \t]*[^#\s]")
_DUMPERS = ("json.dump", "json.dumps", "yaml.dump", "yaml.safe_dump")
_TOML_LINE = re.compile(
    r"""(?m)^[ \t]*(?:\[+([^\]\n]+)\]+[ \t]*(?:#.*)?$|([\w."' -]+)=[ \t]*("[^"\n]*"|\[[^\]]*\]|[^#\n]*[^#\s]))"""
)


def _spans_in(node: Node, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], tuple[int, int]]]:
    for name, (_, inner) in node.entries.items():
        yield (*above, name), (inner.start, inner.end)
        yield from _spans_in(inner, (*above, name))


def _toml_spans(text: str) -> Spans:
    spans, table = Spans(), tuple[str, ...]()
    for line in _TOML_LINE.finditer(text):
        names = tuple(each.strip(" \"'") for each in (line[1] or line[2]).split("."))
        if line[1]:
            table = names
        else:
            spans.setdefault((*table, *names), line.span(3))
    return spans


@lru_cache(maxsize=128)
def _parsed(text: str, form: Format) -> tuple[Any, Spans] | None:
    with suppress(VramfitError, ValueError, RecursionError, yaml.YAMLError):
        if form == "toml":
            if sys.version_info >= (3, 11):
                import tomllib

                return tomllib.loads(text), _toml_spans(text)
            return None
        if form == "json" and text.count(",") > _MOST_VALUES:
            return None
        if form == "yaml" and not _SAYS_SOMETHING.search(text):
            return None, {}
        if form == "json" and not isinstance(data := json.loads(text), dict):
            return (data, {}) if text.count("{") < 16 else None  # or else rows of data
        # Read once by the rules for a trainer's file, which bound the aliases and refuse tags that run code.
        root = parse_document(Path(f"text.{form}"), text).root
        return (json.loads if form == "json" else yaml.safe_load)(text), dict(_spans_in(root))
    return None


def _fault_in(source: Source, form: Format) -> str | None:
    """None for a file that is only too large to be a config."""
    if not _SAYS_SOMETHING.search(source.text):
        return f"{source.path} is empty."
    try:
        if form == "yaml":
            parse_document(source.path, source.text)
        elif form == "json":
            json.loads(source.text)
        elif sys.version_info >= (3, 11):
            import tomllib

            tomllib.loads(source.text)
    except VramfitError as error:
        return str(error)
    except (ValueError, RecursionError) as error:
        return f"{source.path} is not valid {form.upper()} ({error})."
    return None


def loaded(py: Machine, text: Value, form: Format, spot: Spot) -> Value:
    """What is not a plain, valid config is unknown."""
    parsed = _parsed(text.data, form) if isinstance(text.data, str) else None
    source, is_blank = file_of(text), parsed is None or parsed[0] is None
    if is_blank and source and source not in py.bad_files and (fault := _fault_in(source, form)):
        py.bad_files[source] = fault
    if parsed is None:
        py.may_raise()
        return one_of([text], spot, origin="json")
    spans, made = parsed[1], dict[int, Items | Table]()

    def placed(data: Any, keys: tuple[str, ...], outer: Spot) -> Value:
        at = Spot(source, spans[keys]) if source and keys in spans else outer
        if not isinstance(data, list | dict):
            return Value(data if isinstance(data, SCALARS) else Unknown(), at)
        if id(data) not in made:  # an alias is the same object as its anchor
            py.spend(1 + len(data) // 16, spot.at)
            made[id(data)] = (
                Items(placed(each, (*keys, ""), at) for each in data)
                if isinstance(data, list)
                else Table({key: placed(each, (*keys, str(key)), at) for key, each in data.items()})
            )
        return Value(made[id(data)], at)

    return placed(parsed[0], (), text.spot or spot)


def text_in(py: Machine, given: Value) -> Value:
    return given.data.text(py) if isinstance(given.data, File) else given


class Formats(Library):
    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if call.receiver:
            return None
        if dotted in _LOADERS:
            return self._load(py, dotted, call)
        return self._dump(py, dotted, call) if dotted in _DUMPERS else None

    def _load(self, py: Machine, dotted: str, call: Call) -> Value | None:
        named = call.named("stream", "Loader")
        loader, hook = named.pop("Loader", Value(Name("yaml.Loader"))).data, named.pop("object_hook", None)
        if len(named) != 1 or not (isinstance(loader, Name) and re.fullmatch(r"yaml\.(?!.*Base).*", loader.dotted)):
            return None
        (given,) = named.values()
        if dotted == "toml.load" and not isinstance(given.data, File):
            given = py.call(py.imported("open"), Call([given], {}, call.spot))
        found = loaded(py, text_in(py, given), _LOADERS[dotted], call.spot)
        return _hooked(py, found, hook, call.spot) if hook else found

    def _dump(self, py: Machine, dotted: str, call: Call) -> Value:
        named = call.named("data", "stream")
        given, stream = call.first("data"), named.get("stream") or named.get("fp")
        try:
            data = real(given)
            text = Value(json.dumps(data) if "json" in dotted else yaml.safe_dump(data), call.spot)
        except (TypeError, ValueError, yaml.YAMLError):
            py.may_raise()
            text = Value(Unknown(origin="str"), call.spot)
        if stream and isinstance(stream.data, File):
            stream.data.add(py, text)
        return NONE if stream else text


def _hooked(py: Machine, value: Value, hook: Value, spot: Spot) -> Value:
    """json's object_hook takes each dict, from the innermost out."""
    if isinstance(value.data, Items):
        return value._replace(data=Items(_hooked(py, each, hook, spot) for each in value.data))
    if isinstance(value.data, Table):
        inner = Table({key: _hooked(py, each, hook, spot) for key, each in value.data.items()})
        return py.call(hook, Call([value._replace(data=inner)], {}, spot))
    return value
