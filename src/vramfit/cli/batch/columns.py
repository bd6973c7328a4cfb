"""What each column of a batch file means: an option, something to pass through, or a mistake."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from vramfit.cli.batch.file import MAX_COLUMNS, Row, key_of
from vramfit.errors import VramfitError, quoted
from vramfit.options.declared import OTHER_NAMES, RUN_OPTIONS
from vramfit.report.data import ESTIMATE_COLUMNS, ESTIMATE_KEYS
from vramfit.search.fixes.advice import Advice
from vramfit.trainers.common.key_lists import key_files, key_list
from vramfit.trainers.hints import option_meant
from vramfit.trainers.python.keywords import added_keywords

INPUTS = ("model", "set", "uncertain", "assumed_worst", *RUN_OPTIONS, *OTHER_NAMES)
# What explain and check add to an estimate in JSON.
_FINDINGS = (*(each.name for each in fields(Advice)), "settings", "unmodelled", "oom")
_RESULTS = {*ESTIMATE_KEYS, *ESTIMATE_COLUMNS, *_FINDINGS, "error"}
_NEVER_OPTIONS = ("note_", "measured_", "expected_", "input.")
_MISSING = ("", "null", "nan", "na", "n/a")
_ENDINGS = {"sequence_len": r"_(len|length)$|^max_\w*tokens$", "batch_size": r"batch_?size(_per_\w+)?$"}
_SHAPES = {
    *("num_layers", "num_hidden_layers", "model_dim", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_experts", "num_attention_heads", "num_key_value_heads"),
}
# Readers look at these keys, but as a column each only tells the rows apart.
_LABELS = {"name", "type", "path", "datasets", "output_dir", "learning_rate", "seed"}


@cache
def _trainers_settings() -> frozenset[str]:
    """Each key that bears on memory, by its last part where it lies in a section."""
    lists = map(key_list, key_files())
    keys = {key_of(key.rpartition(".")[2]) for each in lists for key in (*each.read, *each.unmodelled)}
    return frozenset(keys.union(map(key_of, added_keywords())) - _LABELS)


def _as_a_setting(key: str) -> str | None:
    """What to write instead, if ignoring this column could answer another question than the one asked."""
    last = key.rpartition(".")[2]  # experiment trackers export a run's settings as config.max_length
    if option := option_meant(key, ("model", "set", *RUN_OPTIONS)) or (last != key and option_meant(last, RUN_OPTIONS)):
        return f"Did you mean {option}?"
    if option := next((option for option, ending in _ENDINGS.items() if re.search(ending, last)), None):
        return f"Did you mean {option}?"
    if last in _SHAPES:
        return "To change the model's shape, use a `set` column, as in num_layers=16."
    if last in _trainers_settings():
        return "This trainer's setting changes memory: use one of `vramfit batch --help-all`, or `vramfit check`."
    return None


def passed_through(rows: Iterable[Row], name: str) -> dict[str, str]:
    """Each column that is not read, with its name in the output. Refuses one that looks like an option."""
    first_rows: dict[str, int] = {}
    for row in rows:
        for column in row.cells:
            first_rows.setdefault(column, row.number)
        if len(first_rows) > MAX_COLUMNS:
            raise VramfitError(f"{name} has over {MAX_COLUMNS} columns. Is it the right file?")
    passed = {}
    for column in first_rows:
        key = key_of(column)
        if key in _RESULTS and key not in INPUTS:
            passed[column] = f"input.{column}"
            while passed[column] in first_rows:
                passed[column] = f"input.{passed[column]}"
        elif key == "set":
            passed[column] = column  # the result does not repeat it
        elif key not in INPUTS:
            if not key.startswith(_NEVER_OPTIONS) and (remedy := _as_a_setting(key)):
                raise VramfitError(
                    f"{name}: the column {quoted(column)} is not an option. {remedy} "
                    "To pass it through, start its name with note_."
                )
            passed[column] = column
    return passed


def _number(key: str, cell: str) -> str:
    """A number as a spreadsheet shows it: 16,0 or 4,096."""
    if re.fullmatch(r"\d+,00?", cell):
        return cell.partition(",")[0]
    if key not in ("sequence_len", "test_set_gpu_mem_capacity"):
        return cell
    if re.fullmatch(r"\d{1,3}\.000", cell):
        raise VramfitError(f"{key} {quoted(cell)} could be {cell[:-4]} or {cell[:-4]}000. Write it without the dot.")
    if re.fullmatch(r"\d{1,3}(?:[,.'\s]\d{3})+", cell, re.UNICODE):
        digits = re.sub(r"\D", "", cell)
        # 256,512 is more likely a list, which is then refused as one.
        if re.search(r"\D0", cell) or (len(digits) < 20 and int(digits) % 1024 == 0):
            return digits
    return cell


def inputs_of(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The row's filled cells that are read, by key."""
    found = {}
    for column, cell in cells.items():
        key = key_of(column)
        if key in INPUTS and cell is not None and str(cell).strip().lower() not in _MISSING:
            found[key] = _number(key, cell.strip()) if isinstance(cell, str) else cell
    return found
