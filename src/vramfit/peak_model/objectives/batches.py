"""What the collator puts on the card."""

from vramfit.memory.timeline import BATCH, LENGTH, Dim, Point, Shape
from vramfit.models.pictures import picture_of
from vramfit.peak_model.core.dims import product
from vramfit.peak_model.core.tape import Tape, Tensor
from vramfit.peak_model.layers.attention.context import own_tokens
from vramfit.run.packing import collated_mask_dtype, separates_by_position


def _has_several_rows(point: Point) -> bool:
    return point.batch > 1


def batch_of(tape: Tape, examples: int | Dim) -> list[Tensor]:
    """Token ids first. A hand-written loop reuses them as labels, and has a mask only if it pads."""
    run = tape.run
    manual = tape.trainer.bare_loop
    each = tape.objective.rows
    rows = examples if each == 1 else each * examples if isinstance(examples, int) else product(each, examples)
    tape.rows, length = rows, LENGTH
    if run.padding_free and (tape.when(_has_several_rows) if rows is BATCH else rows != 1):
        rows, length = 1, product(rows, LENGTH)
    tokens = own_tokens(tape, length)
    shapes: dict[str, Shape] = {"input ids": (rows, tokens)}
    spec = tape.job.model.spec
    if not manual or (spec and spec.architecture == "encoder_decoder") or run.head == "classification":
        shapes["labels"] = (rows,) if run.head == "classification" else (rows, run.target_len or tokens)
    if separates_by_position(tape.job):
        shapes["position ids"] = (rows, tokens)
    elif run.padded or not manual:
        shapes["padding mask"] = (rows, tokens)
    batch = [tape.new(label, shape, "int64") for label, shape in shapes.items()]
    # Trainer.get_batch_samples puts all the batches of one update on the card at once.
    batches = run.grad_accum if examples is BATCH and not manual else 1
    if dtype := collated_mask_dtype(tape.job):
        batch.append(tape.new("packing masks", (batches, rows, length, length), dtype))
    if run.images and spec and spec.vision_tower:
        picture = picture_of(spec.vision_tower, run.image_size)
        pixels = run.images * picture.tiles * picture.patches * spec.vision_tower.patch_dim
        batch.append(tape.new("pixels", (batches, tape.rows, pixels), "fp32"))
    return batch
