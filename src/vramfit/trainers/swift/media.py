"""A multimodal model under ms-swift: its images, and which of its parts train."""

import re
from collections.abc import Iterator
from math import ceil, sqrt

from vramfit.documents.keys import Keys
from vramfit.doubt import Extra, Worst
from vramfit.models.media import has_tower
from vramfit.models.weights.modules import modules_of
from vramfit.options.targets import ALL_LINEAR
from vramfit.options.workload import RunSizes
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import read_images
from vramfit.trainers.swift.checks import variable
from vramfit.trainers.swift.command import VIDEO_VARIABLES
from vramfit.units import ITEM_BYTES


def _whole_tower(sizes: RunSizes) -> Iterator[Extra]:
    weights = sum(each.parameters * count for each, count in modules_of(sizes.spec).counted() if each.in_tower)
    yield Extra("the tower's weights, unquantized", weights * ITEM_BYTES[sizes.job.run.dtype])


_UNQUANTIZED = Worst("ms-swift quantizes no tower", tensors=_whole_tower)
_UNCHECKPOINTED = Worst("a tower without checkpoints is not followed", {"checkpointing": False})


def _pixel_limit(reading: Reading, keys: Keys) -> tuple[str, int | None]:
    """Its template applies max_pixels to any model. Only Qwen's go through qwen_vl_utils, which reads the variables."""
    tower, limits = reading.model.spec and reading.model.spec.vision_tower, {"max_pixels": keys.integer("max_pixels")}
    if tower and tower.kind.startswith("qwen"):
        if tokens := keys.integer(key := variable(keys, "IMAGE_MAX_TOKEN_NUM")):
            limits[key] = tokens * (tower.patch_size * tower.merge) ** 2
        else:
            key = variable(keys, "MAX_PIXELS")
            limits[key] = keys.integer(key)
    given = {key: pixels for key, pixels in limits.items() if pixels and pixels > 0}
    return min(given.items(), key=lambda each: each[1], default=("max_pixels", None))


def _read_training(reading: Reading, keys: Keys) -> None:
    """The switches steer full training and all-linear. Other targets reach whatever they name."""
    targets = keys.names("target_modules") or [ALL_LINEAR]
    if reading.options["method"] == "full" or (ALL_LINEAR in targets and not keys.has("target_regex")):
        trains = not (keys.boolean("freeze_vit", True) and keys.boolean("freeze_aligner", True))
        trains |= keys.is_on("trainable_parameters") or keys.is_on("trainable_parameters_regex")
        reading.take("train_vision", keys, "freeze_vit", trains and reading.flags.get("images") != 0)
        if keys.boolean("freeze_llm"):
            reading.errs("freeze_llm", HIGH, "trains only the tower, and is counted with the rest")
    is_off = not keys.boolean("vit_gradient_checkpointing", True) and reading.options["checkpointing"]
    if is_off and reading.options.get("train_vision", True):
        reading.errs("vit_gradient_checkpointing", LOW, "is off, so the tower keeps every layer's", _UNCHECKPOINTED)


def read_media(reading: Reading, keys: Keys) -> None:
    """Only the data says whether it has images, so a model that takes them is counted with them."""
    if not has_tower(reading.model):
        return
    if reading.model.spec:
        _read_training(reading, keys)
    if reading.options["method"] == "qlora":  # get_modules_to_not_convert
        reading.errs("quant_method", LOW, "leaves the vision tower unquantized", _UNQUANTIZED)
    key, pixels = _pixel_limit(reading, keys)
    side = pixels and min(ceil(sqrt(pixels)), 2**16)
    if read_images(reading, keys, key, side, within=reading.known("sequence_len", 0), fill=True):
        reading.warnings.append(
            "Each sample is taken to hold as many of the largest images as max_length allows. "
            "Give --images N if yours have fewer, or --images 0 for text."
        )
    named = re.search("(?i)video|audio", str(keys.get("dataset"))) and "dataset"
    only_video = not pixels and next(filter(keys.has, (variable(keys, each) for each in VIDEO_VARIABLES)), None)
    if video := named or only_video:
        reading.errs(video, LOW, "suggests video or sound")
