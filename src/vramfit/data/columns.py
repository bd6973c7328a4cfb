"""Which of a row's columns play which part."""

from collections.abc import Mapping
from typing import Any

from vramfit.errors import VramfitError, quoted

# Each shape of row, with the columns that mark it. The first that a row has names it.
SHAPES = {
    "input_ids": ("input_ids",),
    "pairs": ("chosen", "rejected"),
    "prompt": ("prompt", "completion"),
    "messages": ("messages",),
    "conversations": ("conversations",),
    "text": ("text",),
    "alpaca": ("instruction", "output"),
    "prompts": ("prompt",),  # alone, for GRPO
}
# Dolly's and GSM8K's names for Alpaca's columns.
_SYNONYMS = {"question": "instruction", "response": "output", "answer": "output"}
MARKS = frozenset(column for columns in (*SHAPES.values(), _SYNONYMS) for column in columns)


def filled(row: object) -> dict[str, Any]:
    """Without its empty cells, which pandas writes as NaN. It must have a shape."""
    if not isinstance(row, Mapping):
        raise VramfitError(f'it is {quoted(row)}, and a row must be an object such as {{"text": "..."}}.')
    found = {key: value for key, value in row.items() if value is not None and value == value}
    if shapes_of(found):
        return found
    renamed = dict(found)
    for synonym, column in _SYNONYMS.items():
        if synonym in renamed and column not in renamed:
            renamed[column] = renamed.pop(synonym)
    if shapes_of(renamed):
        return renamed
    known = "; ".join(" and ".join(keys) for keys in SHAPES.values())
    names = [str(key) if key in found else f"{key} (null)" for key in row]
    said = f"its keys are {quoted(', '.join(names))}" if names else "it is empty"
    raise VramfitError(f"{said}. A row needs one of: {known}.")


def shapes_of(columns: Mapping[str, Any]) -> list[str]:
    return [shape for shape, marks in SHAPES.items() if all(map(columns.__contains__, marks))]
