"""From a model to the form's texts, and back to a model that carries its run options."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vramfit.configurator.fields import DATASET, FIELDS, MORE, OPTION_FIELDS, SHAPE_FIELDS
from vramfit.configurator.shape import overrides_for, shape_of, uneven_heads
from vramfit.errors import VramfitError, quoted
from vramfit.gpus.cards import matching_cards
from vramfit.models.files.spec_file import dump_spec, overridden
from vramfit.models.lookup import load_model
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.options.layering import applies, with_model_defaults
from vramfit.units import GIB

Texts = dict[str, str]  # by field

_SHOWN = tuple(field.name for field in OPTION_FIELDS)
_DEFAULT_METHOD = RUN_OPTIONS["method"].value


class FormError(Exception):
    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = problems  # by field


@dataclass(frozen=True)
class Source:
    """What the form started from. Whatever the form does not show is kept from here."""

    argument: str  # names it as MODEL
    overrides: tuple[str, ...]
    model: Model
    spec: ModelSpec

    @property
    def is_file(self) -> bool:
        return os.path.isfile(self.argument)


def open_source(argument: str, overrides: Sequence[str] = ()) -> Source:
    argument = os.path.expanduser(argument.strip())
    model = load_model(argument, overrides)
    if model.spec is None:
        raise VramfitError(f"{model.name} has no spec to edit. {model.unmodelled} `vramfit explain` can trace it.")
    return Source(argument, tuple(overrides), model, model.spec)


def written(value: object) -> str:
    """An option's value as a command line takes it."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={each}" for key, each in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def texts_of(source: Source, flags: Mapping[str, object] | None = None) -> Texts:
    """`flags` holds unparsed options that beat the model's own."""
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    run = with_model_defaults(source.model, parse_options(given))
    raw = {name: value for name, value in {**source.model.defaults, **given}.items() if value is not None}
    if "gpu" in run and len(cards := matching_cards(run["gpu"])) == 1:
        run["gpu"] = cards[0].name
    # Without flags nothing is dropped: an option that the method does not use is still the file's.
    kept = (parse_options(raw) if not given else {}) | run
    size = source.model.dataset_bytes
    return {
        **{
            name: f"{value:g}" if isinstance(value, float) else str(value)
            for name, value in shape_of(source.spec).items()
        },
        **{name: written(kept.get(name, "")) for name in _SHOWN},
        "method": run.get("method", _DEFAULT_METHOD),
        DATASET: "" if size is None else f"{size / GIB:.6g}",
        MORE: shlex.join(f"{name}={written(raw[name])}" for name in kept if name not in _SHOWN),
    }


def _more_options(text: str) -> Texts:
    options = {}
    try:
        words = shlex.split(text)
    except ValueError:
        raise VramfitError("a quote is left open.") from None
    for word in words:
        name, equals, value = word.partition("=")
        name = name.lstrip("-").replace("-", "_")
        if not equals:
            raise VramfitError(f"{quoted(word)} has no value. Write NAME=VALUE, such as grad_accum=4.")
        if name in _SHOWN:
            raise VramfitError(f"{name} has a row of its own: {FIELDS[name].label}.")
        options[name] = value
    parse_options(options)
    return options


def _parsed(texts: Texts, before: Mapping[str, Any]) -> dict[str, Any]:
    """Each filled field's value; `before` is the source's shape."""
    values: dict[str, Any] = {}
    problems = {}
    for name, field in FIELDS.items():
        try:
            if (text := texts[name].strip()) or field in SHAPE_FIELDS:
                values[name] = _more_options(text) if name == MORE else field.parse(text)
        except (ValueError, VramfitError) as error:
            if name not in _SHOWN or applies(name, texts["method"]):  # else its row is disabled
                problems[name] = str(error)
    changed = [name for name in ("model_dim", "num_query_heads") if values.get(name) != before[name]]
    width, heads = values.get("model_dim"), values.get("num_query_heads")
    if changed and width and heads and width % heads:
        problems[changed[-1]] = uneven_heads(width, heads)
    if problems:
        raise FormError(problems)
    return values


@dataclass(frozen=True)
class Setup:
    """What a valid form says."""

    source: Source
    overrides: tuple[str, ...]  # on top of the source's
    model: Model  # its defaults are the run options

    def document(self) -> str:
        spec = self.model.spec
        assert spec
        if self.overrides or self.source.overrides:  # it is no longer the checkpoint that these name
            spec = replace(spec, hub_id=None, source=None, aliases=())
        return dump_spec(replace(spec, name=self.model.name), self.model.defaults, self.model.dataset_bytes)

    def suggested_path(self) -> str:
        """Never a checkpoint's config.json, which transformers could not read again."""
        is_ours = self.source.is_file and self.source.model.origin is None
        return self.source.argument if is_ours else "vramfit.json"

    def command_line(self) -> str:
        run = with_model_defaults(self.model, {})
        # No flag takes back what a file carries, or gives the size of a data set.
        stuck = [*with_model_defaults(self.source.model, run).keys() - run.keys()]
        if stuck := sorted(stuck) + [DATASET] * (self.model.dataset_bytes != self.source.model.dataset_bytes):
            raise VramfitError(
                f"No flag can make your change to {stuck[0]}. Save first: the command then names the file."
            )
        words = ["vramfit", "explain", self.source.argument]
        for override in (*self.source.overrides, *self.overrides):
            words += ["--set", override]
        for name in run:
            words += [RUN_OPTIONS[name].flag, written(self.model.defaults[name])]
        return shlex.join(words)


def read_form(source: Source, texts: Texts) -> Setup:
    """Raises FormError for fields that are wrong in themselves, and VramfitError for a spec that cannot be."""
    before, start = shape_of(source.spec), texts_of(source)
    values = _parsed(texts, before)
    # An untouched field keeps the source's own value, digit for digit.
    shape = {name: before[name] if texts[name] == start[name] else values[name] for name in before}
    overrides = overrides_for(source.spec, shape)
    model = overridden(source.model, overrides) if overrides else source.model
    if overrides and not source.is_file:
        model = replace(model, name=f"{model.name} (edited)")

    carried = source.model.defaults
    run = {name: carried.get(name) if texts[name] == start[name] else values.get(name) for name in _SHOWN}
    for name, text in values.get(MORE, {}).items():
        run[name] = carried[name] if name in carried and text == written(carried[name]) else text
    size = source.model.dataset_bytes if texts[DATASET] == start[DATASET] else values.get(DATASET)
    defaults = {name: run[name] for name in (*carried, *run) if run.get(name) is not None}
    return Setup(source, overrides, replace(model, defaults=defaults, dataset_bytes=size))


def blamed(message: str, edited: Sequence[str]) -> str:
    """The field to put a message under: of those whose flags it names, the latest to be edited."""
    named = [name if name in _SHOWN else MORE for name, each in RUN_OPTIONS.items() if f"{each.flag} " in message]
    return next((name for name in reversed(edited) if name in named), (edited[-1:] or named or [MORE])[0])
