"""A reason why an estimate could be too low. While a run has one, its verdict is never `fits`."""

from typing import NamedTuple


class Doubt(NamedTuple):
    about: str  # the trainer's key, the option or the part of the model that raised it
    reason: str  # one or two whole sentences, ending with the remedy where there is one
    is_fatal: bool = False  # the run runs out of memory for this reason, however much of the card is free
