"""How large a row may be, in every format."""

from vramfit.units import MIB, format_bytes

MAX_ROW_BYTES = 64 * MIB
MAX_DEPTH = 64
MAX_VALUES = 4_000_000  # once parsed, a value takes some tens of times the bytes that write it
MAX_PYTHON_VALUES = 200_000  # and in a syntax tree, hundreds of times
TOO_MANY = f"it has over {MAX_VALUES:,} commas and brackets, which is the limit."
TOO_LONG = f"it is over the limit of {format_bytes(MAX_ROW_BYTES)}."
TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels."


def values_in(text: str) -> int:
    """About how many it would be parsed into, at most."""
    return sum(map(text.count, ",[{"))


def is_too_deep(row: object) -> bool:
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, (dict, list, tuple))]):
            return False
        level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
    return True
