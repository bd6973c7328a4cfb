"""The checkpoint and the tokenizer that an emitted file loads, which must be those that were estimated."""

import os
from collections.abc import Sequence
from dataclasses import fields

from vramfit.errors import VramfitError
from vramfit.models.catalog import find_model
from vramfit.models.lookup import load_model
from vramfit.models.model import Model, checkpoint_of
from vramfit.run.job import Job

_NAMING = ("name", "hub_id", "source", "aliases")  # the fields of a spec that build nothing
_REMEDY = "Save a model of that shape, and give its folder as MODEL or its Hub id as --set hub_id=ID."


def _refuse_other_shapes(model: Model, saved: Model) -> None:
    assert model.spec
    names = (each.name for each in fields(model.spec) if each.name not in _NAMING)
    if differing := [name for name in names if getattr(model.spec, name) != getattr(saved.spec, name)]:
        raise VramfitError(
            f"The file would load {checkpoint_of(saved)}, whose {differing[0]} is not the one that was estimated. "
            f"{_REMEDY}"
        )


def checkpoint_name(model: Model, argument: str, overrides: Sequence[str]) -> str:
    """What from_pretrained takes. `argument` is the MODEL that was typed."""
    model = model.stands_for or model  # a trainer that swaps it does so by itself
    if model.origin or not model.spec:
        return checkpoint_of(model)
    if overrides and (named := load_model(argument)).spec and named.spec.hub_id == model.spec.hub_id:
        _refuse_other_shapes(model, named)
        return checkpoint_name(named, argument, ())
    if not (hub_id := model.spec.hub_id):
        raise VramfitError(f"{model.name} is only a shape, so the file would have no weights to load. {_REMEDY}")
    if known := find_model(hub_id):  # a spec that was saved from it may be edited
        _refuse_other_shapes(model, known)
    return hub_id if overrides or os.path.exists(argument) else checkpoint_of(model)


def other_tokenizer(job: Job) -> str | None:
    """The folder or Hub id of the tokenizer that the data was measured with, unless that is the model's own."""
    name = os.path.expanduser(job.run.tokenizer or "")
    name = os.path.dirname(name) or "." if os.path.isfile(name) else name
    return name if name and os.path.realpath(name) != os.path.realpath(checkpoint_of(job.model)) else None


def refuse_larger_tokenizer(job: Job) -> None:
    if not (job.data and job.model.spec and (name := other_tokenizer(job))):
        return
    from vramfit.data.tokenizer import Tokenizer
    from vramfit.data.tokenizer_files import TokenizerFiles

    if (size := Tokenizer(TokenizerFiles(name), by_class=False).size) > job.model.spec.vocab_size:
        raise VramfitError(
            f"--tokenizer {name} has {size:,} tokens, and {job.model.name} embeds only "
            f"{job.model.spec.vocab_size:,}. Use the model's own, or save the model with its embeddings resized."
        )
