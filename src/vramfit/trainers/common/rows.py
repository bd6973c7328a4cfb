"""What a file's keys mean for a data set's lengths. They are read only when a data set is in use."""

from collections.abc import Iterable

from vramfit.documents.keys import Keys
from vramfit.trainers.common.reading import Reading

REWORDS = "changes how samples are worded or tokenized"
OTHER_DATA = "brings rows that were not measured"
PADS = "pads every row to the limit"
JOINS = "joins samples into full rows"


def hold_at_limit(reading: Reading, keys: Keys, reasons: Iterable[tuple[str, str]]) -> None:
    """Each reason is a key, and what it does to the rows. With any of them, the data cannot lower the length."""
    if (reason := next(iter(reasons), None)) and "full_rows" not in reading.flags:
        key, what = reason
        reading.take("full_rows", keys, key, True)
        reading.warnings.append(f"{key} {what}, so every row counts at the full length.")
