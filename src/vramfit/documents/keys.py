"""A file's keys, converted as its trainer converts them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vramfit import values as parsers
from vramfit.documents.document import Document
from vramfit.documents.edit import Edits, edited_values
from vramfit.errors import VramfitError, quoted

# What a program does with a value of the wrong type.
#   argparse: converts text.  pydantic: converts text and whole floats.  none: uses it as it is, and goes wrong.
Conversion = Literal["argparse", "pydantic", "none"]

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "f", "n", "0"), False),
}
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_.]*[eE][-+]?[0-9]+")
_ABSENT = object()


@dataclass(frozen=True)
class Keys:
    """The values of a document, or of one section of it. Keys are dotted, and null counts as unset."""

    document: Document
    values: Mapping[str, Any]
    conversion: Conversion
    prefix: str = ""

    @classmethod
    def of(cls, document: Document, conversion: Conversion, edits: Edits | None = None) -> "Keys":
        return cls(document, edited_values(document.values, edits or {}), conversion)

    def section(self, key: str) -> "Keys":
        inner = self.get(key) or {}
        if not isinstance(inner, dict):
            raise self.refuse(key, "expected keys and values under it.")
        return Keys(self.document, inner, self.conversion, f"{self.prefix}{key}.")

    def get(self, key: str, absent: object = None) -> Any:
        value: Any = self.values
        for part in key.split("."):
            if not isinstance(value, Mapping) or part not in value:
                return absent
            value = value[part]
        return value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def is_null(self, key: str) -> bool:
        return self.get(key, _ABSENT) is None

    def is_written(self, key: str) -> bool:
        """Whether the file itself has this value, and not an edit made for a flag or a fix."""
        unedited = Keys(self.document, self.document.root.value, self.conversion)
        value = self.get(key, _ABSENT)
        if self.document.places.get((self.prefix + key).partition(".")[0]) == "":  # a library's own default
            return False
        return value is not _ABSENT and (not unedited.values or unedited.get(self.prefix + key, _ABSENT) == value)

    def is_on(self, key: str) -> bool:
        """Whether the key has a value of any type other than false, no, 0 or an empty one."""
        value = self.get(key)
        return bool(value) and _TRUTHS.get(str(value).lower(), True)

    def first(self, *keys: str) -> str:
        """The first of several names for one setting that is set; else the first."""
        return next((key for key in keys if self.has(key)), keys[0])

    def place(self, key: str) -> str:
        return self.document.place(self.prefix + key)

    def refuse(self, key: str, reason: str, kind: type[VramfitError] = VramfitError) -> VramfitError:
        written = f" is {quoted(self.get(key))}" if self.has(key) else ""
        return kind(f"{self.place(key)}: {self.prefix}{key}{written}: {reason}")

    def _convertible(self, key: str) -> Any:
        value = self.get(key)
        if isinstance(value, str) and self.conversion == "none":
            raise self.refuse(key, "this is text, which the trainer does not convert. Write it without quotes.")
        return value

    def boolean(self, key: str, default: bool = False) -> bool:
        value = self._convertible(key)
        if value is None:
            return default
        truths = _TRUTHS | ({"on": True, "off": False} if self.conversion == "pydantic" else {})
        if str(value).lower() not in truths:
            raise self.refuse(key, "use true or false.")
        return truths[str(value).lower()]

    def integer(self, key: str, default: int | None = None) -> int | None:
        if not self.has(key):
            return default
        value = self.get(key) if _EXPONENT.fullmatch(str(self.get(key))) else self._convertible(key)
        whole = r"\s*[-+]?\d{1,18}(_\d{1,18}){0,6}" + (r"(\.0*)?\s*" if self.conversion == "pydantic" else r"\s*")
        if not re.fullmatch(whole, str(value), re.ASCII):
            raise self.refuse(key, "use a whole number, written in full.")
        return int(str(value).partition(".")[0])

    def number(self, key: str, default: float = 0.0) -> float:
        if not self.has(key):
            return default
        # OmegaConf, unlike PyYAML, reads 1e-4 as a number.
        value = self.get(key) if _EXPONENT.fullmatch(str(self.get(key))) else self._convertible(key)
        try:
            return float(str(value))
        except ValueError:
            raise self.refuse(key, "use a number, such as 0.05.") from None

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key)
        if isinstance(value, bool):
            raise self.refuse(key, "expected a name. YAML reads a bare no, yes, on or off as a boolean: quote it.")
        if isinstance(value, list | dict):
            raise self.refuse(key, "expected one name.")
        return default if value is None else str(value)

    def choice(self, key: str, names: Mapping[str, Any], default: str) -> Any:
        """Look the value up in `names`, and refuse one that is not there."""
        written = "" if self.get(key) is True and "" not in names else self.text(key, default)
        if written not in names:
            raise self.refuse(key, f"use one of {', '.join(names)}.")
        return names[written]

    def names(self, key: str) -> list[str]:
        """A list of names, or one."""
        value = self.get(key)
        members = [] if value is None else value if isinstance(value, list) else [value]
        if len(members) > parsers.MAX_LIST_ITEMS or not all(isinstance(each, str) for each in members):
            raise self.refuse(key, f"expected a list of at most {parsers.MAX_LIST_ITEMS} names.")
        return members
