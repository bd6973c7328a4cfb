"""Parsers for option values. Each takes text or a Python value, and raises ValueError with the remedy."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from vramfit.errors import did_you_mean
from vramfit.units import MIB

T = TypeVar("T")
Parser = Callable[[object], T]

MAX_LIST_ITEMS = 4096

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?)(b?)|b|bytes)?", re.ASCII)


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("expected a name.")
    return str(value).strip()


def boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("use true or false (yes/no and 1/0 work too).") from None


def _number(written: str) -> float:
    """NaN, which fails every range check, for anything that is not a number."""
    try:
        return float(written)
    except ValueError:
        return math.nan


def integer(least: int, most: int) -> Parser[int]:
    def parse(value: object) -> int:
        number = _number(str(value))
        if not (least <= number <= most and number.is_integer()):
            raise ValueError(f"use a whole number from {least} to {most:,}.")
        return int(number)

    return parse


def length(value: object) -> int:
    """Tokens: 4096, or 4k."""
    written = str(value).strip().lower()
    return integer(1, 2**24)(_number(written[:-1]) * 1024 if written.endswith("k") else value)


def positive(most: float) -> Parser[float]:
    def parse(value: object) -> float:
        if not 0 < (number := _number(str(value).strip().removeprefix("$").replace(",", "."))) <= most:
            raise ValueError(f"use a number above 0, and at most {most:,}.")
        return number

    return parse


def fraction(value: object) -> float:
    """0.05, 5%, or the 0,05 of a European spreadsheet."""
    written = str(value).strip().replace(",", ".")
    number = _number(written[:-1]) / 100 if written.endswith("%") else _number(written)
    if not 0 <= number < 1:
        raise ValueError("use a share from 0 up to 1, such as 0.05 or 5%.")
    return number


def size(value: object) -> int:
    """Bytes, 8GiB, 24 GB or 7.5G. Only a unit that ends in B without the i is decimal."""
    # A European spreadsheet writes 7,5 GiB. Three digits after the comma could be thousands, and are refused.
    match = _SIZE.fullmatch(re.sub(r",(?=\d\d?\s*[kmgt])", ".", str(value).strip().lower()))
    if "," in str(value) and not match:
        raise ValueError("write it without commas, as 24GiB or 25769803776.")
    if not match or math.isnan(number := _number(match[1])):
        raise ValueError("use a positive number of bytes, or a size such as 24GiB.")
    prefix, binary, ends_in_b = match.groups()[1:]
    if prefix:
        number *= (1000 if ends_in_b and not binary else 1024) ** ("kmgt".index(prefix) + 1)
    elif 0 < number < MIB:
        unit = "GiB" if number < 1024 else "MiB"
        raise ValueError(f"a bare number counts bytes. Did you mean {match[1]}{unit}?")
    if not MIB <= number <= 2**50:
        raise ValueError("use a size from 1MiB to 1024TiB.")
    return int(number)


class choice:
    def __init__(self, *names: str, aliases: Mapping[str, str] | None = None) -> None:
        self.names = names
        self._known = {**{name: name for name in names}, **(aliases or {})}

    def __call__(self, value: object) -> str:
        written = str(value).strip().lower()
        for key in (written, written.replace("-", "_"), written.replace("_", "-"), re.sub("[-_]", "", written)):
            if key in self._known:
                return self._known[key]
        raise ValueError(f"use one of {', '.join(self.names)}.{did_you_mean(written, self.names)}")


def items(value: object) -> list[object]:
    """The members of a list: one argument split at commas and spaces, or a Python collection."""
    members: list[object] = []
    if isinstance(value, str):
        members += re.findall(r"[^,\s]+", value)
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        for member in value:
            members.append(member)
            if len(members) > MAX_LIST_ITEMS:
                break
    else:
        members.append(value)
    if len(members) > MAX_LIST_ITEMS:
        raise ValueError(f"a list holds at most {MAX_LIST_ITEMS} items.")
    return members


def list_of(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda value: tuple(dict.fromkeys(parse(member) for member in items(value)))


def refuse_thousands(value: object, *, lengths: bool = True) -> None:
    """A comma before three digits may part thousands or the items of a list, and the wrong guess says that 768 fits.

    Only `lengths` run into the thousands, so only they can be meant either way.
    """
    if not isinstance(value, str):
        return
    if re.search(r"\d,0\d\d", value):
        raise ValueError("commas separate the items of a list. Write 1024, not 1,024.")
    for before, after in re.findall(r"(?<!\d)(?=(\d{1,3}),(\d{3})(?!\d))", value) if lengths else ():
        first, second = int(before), int(after)
        # 256,512 and 32,128 are lists as people write them, and no length that anyone asks for.
        is_a_list = first >= 128 or (first >= 16 and first.bit_count() == second.bit_count() == 1)
        if not is_a_list or int(before + after) % 1024 == 0:
            raise ValueError(
                f"{before},{after} is ambiguous: it could be one length or two. "
                f"Write {before}{after}, or part a list with spaces, as in '{before} {after}'."
            )
