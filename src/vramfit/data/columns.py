"""Which of a row's columns play which part."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from vramfit.data.names import PARTS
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
# With those that a trainer reads beside them.
READ = MARKS | {*PARTS, "context", "chat_template_kwargs", "labels", "completion_mask", "assistant_masks", "margin"}
NO_PARTS: Mapping[str, str] = MappingProxyType({})
SET_ASIDE = " (not in --columns)"


def alpaca_prompt(task: str, context: str) -> str:
    """That of Stanford Alpaca (Taori et al., 2023), which Axolotl and most tutorials put before such a row's answer."""
    paired = ", paired with an input that provides further context" if context else ""
    given = f"\n\n### Input:\n{context}" if context else ""
    return (
        f"Below is an instruction that describes a task{paired}. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{task}{given}\n\n### Response:\n"
    )


def _named(keys: list[str], parts: Mapping[str, str]) -> dict[str, str]:
    """The columns that would mark a shape other than the named one are set aside."""
    parts = {key.lower(): part for key, part in parts.items() if key not in keys} | dict(parts)  # as in a CSV header
    named = {parts[key] for key in keys if key in parts}
    shapes = shapes_of({parts.get(key, key) for key in keys})
    marks = max(
        (SHAPES[shape] for shape in shapes), key=lambda each: (len(named & {*each}), -len({*each} - named)), default=()
    )
    rivals = {mark for each in SHAPES.values() for mark in each} - {*marks} if named & {*marks} else set()
    if "chosen" in marks:  # a pair takes its prompt from any of them
        rivals = {"input_ids"} & rivals
    return {key: parts.get(key) or (key + SET_ASIDE if key in named | rivals else key) for key in keys}


def names_of(keys: Iterable[str], parts: Mapping[str, str]) -> dict[str, str]:
    """What each of a row's keys is read as. `parts` has those that --columns names."""
    names = _named(list(keys), parts) if parts else {key: key for key in keys}
    if not shapes_of(names.values()):
        for synonym, column in _SYNONYMS.items():
            if names.get(synonym) == synonym and column not in names.values():
                names[synonym] = column
    return names


def has_shape(keys: Iterable[str], parts: Mapping[str, str]) -> bool:
    return bool(shapes_of(names_of(keys, parts).values()))


def filled(row: object, parts: Mapping[str, str] = NO_PARTS) -> dict[str, Any]:
    """Without its empty cells, which pandas writes as NaN, and under the names of their parts. It must have a shape."""
    if not isinstance(row, Mapping):
        raise VramfitError(f'it is {quoted(row)}, and a row must be an object such as {{"text": "..."}}.')
    found = {key: value for key, value in row.items() if value is not None and value == value}
    renamed = {name: found[key] for key, name in names_of(found, parts).items()}
    absent = [key for key, part in parts.items() if part in MARKS and key not in found and key.lower() not in found]
    if shapes_of(renamed) and not absent:
        return renamed
    keys = [str(key) if key in found else f"{key} (null)" for key in row]
    said = f"its keys are {quoted(', '.join(keys))}" if keys else "it is empty"
    if absent:
        raise VramfitError(f"--columns names {quoted(absent[0])}, and {said}.")
    known = "; ".join(" and ".join(keys) for keys in SHAPES.values())
    raise VramfitError(f"{said}. A row needs one of: {known}. Name yours with --columns, as in text=body.")


def shapes_of(columns: Collection[str]) -> list[str]:
    return [shape for shape, marks in SHAPES.items() if all(mark in columns for mark in marks)]
