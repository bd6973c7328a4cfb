"""What a file's keys mean for the rows of a batch: whether the data can shorten them, and their images."""

from collections.abc import Iterable
from math import isqrt

from vramfit.data.names import each_of
from vramfit.documents.keys import Keys
from vramfit.models.pictures import has_modelled_tower, largest_side, picture_of
from vramfit.trainers.common.key_lists import LOW
from vramfit.trainers.common.reading import Reading

REWORDS = "changes how samples are worded or tokenized"
OTHER_DATA = "brings rows that were not measured"
PADS = "pads every row to the limit"
MAY_PAD = "may pad or reword the rows"  # a script's own code, of which its reader knows more
JOINS = "joins samples into full rows"


def hold_at_limit(reading: Reading, keys: Keys, reasons: Iterable[tuple[str, str]]) -> None:
    """Count every row at the full length if there is any reason to: a key, with what it does to the rows."""
    found = list(reasons) if "full_rows" not in reading.flags else []
    reading.fills_rows |= any(not what.endswith((REWORDS, OTHER_DATA, MAY_PAD)) for _, what in found)
    for key, what in found[:1]:
        reading.take("full_rows", keys, key, True)
        reading.warnings.append(f"{key} {what}, so every row counts at the full length.")


def hold_evaluation(reading: Reading, keys: Keys, key: str) -> None:
    """`key` gives evaluation rows of its own. Unless those were measured, they count at the full length."""
    is_settled = "eval_dataset" in reading.data or "full_eval_rows" in reading.flags or reading.known("full_rows")
    if "eval_batch_size" in reading.options and not is_settled:
        reading.take("full_eval_rows", keys, key, True)
        reading.warnings.append(f"{key} {OTHER_DATA}, so evaluation counts at the full length. See --eval-dataset.")


def leaves_some_out(reading: Reading, named: int) -> bool:
    """Whether the file names more data sets than were measured."""
    return named > max(1, len(each_of(reading.data.get("dataset"))))


def read_images(reading: Reading, keys: Keys, key: str, size: object, *, within: int = 0, fill: bool = False) -> bool:
    """Count one image in each sample, or enough to `fill` it. Returns whether that count is used, and not a flag's.

    `within` is the most tokens that a sample's images can take, since the trainer fails on more.
    """
    spec = reading.model.spec
    if reading.flags.get("images") == 0:
        return False
    if not (spec and spec.vision_tower and has_modelled_tower(reading.model)):
        reading.errs(key, LOW, "adds images to the batches, and this model's tower is not followed")
        return False
    if size:
        reading.take("image_size", keys, key, size)
    tokens = picture_of(spec.vision_tower, reading.known("image_size")).tokens
    tower, room = spec.vision_tower, within - 1
    count = max(1, room // tokens) if fill else 1
    is_free = largest_side(tower) and not {"images", "image_size"} & {*reading.flags}
    if is_free and room > 0 and (room % tokens if fill else room < tokens):
        count = -(-room // tokens)  # smaller images can fill what the largest leave
        reading.take("image_size", keys, key, max(1, isqrt(room // count)) * tower.patch_size * tower.merge)
    reading.take("images", keys, key, count)
    return "images" not in reading.flags
