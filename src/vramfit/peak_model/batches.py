"""What the collator puts on the card."""

from vramfit.memory.timeline import LENGTH, Dim
from vramfit.peak_model.dims import product
from vramfit.peak_model.tape import Tape, Tensor


def batch_of(tape: Tape, examples: int | Dim) -> list[Tensor]:
    """Token ids first. A hand-written loop reuses them as labels, and has a mask only if it pads."""
    run = tape.run
    manual = run.trainer == "manual"
    labels = ["input ids", *([] if manual else ["labels"]), *(["padding mask"] if run.padded or not manual else [])]
    rows = examples
    if run.task == "dpo":  # a chosen and a rejected row for each example
        rows = 2 * examples if isinstance(examples, int) else product(2, examples)
    return [tape.new(label, (rows, LENGTH), "int64") for label in labels]
