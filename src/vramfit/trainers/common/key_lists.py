"""Every key that a trainer or an engine has, sorted by its effect on memory. Each list is an .ini file."""

from collections.abc import Mapping
from configparser import ConfigParser
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

LOW, HIGH = "too low", "too high"
# Keys that change memory in ways that are not modelled: which way the estimate then errs, and what each key does.
Unmodelled = Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class KeyList:
    read: frozenset[str]  # the reader looks at these, and they decide the run
    harmless: frozenset[str]  # these have no bearing on memory
    unmodelled: Unmodelled

    @cached_property
    def known(self) -> frozenset[str]:
        return self.read | self.harmless | frozenset(self.unmodelled)

    def within(self, section: str) -> frozenset[str]:
        return frozenset(key.removeprefix(f"{section}.") for key in self.known if key.startswith(f"{section}."))


@cache
def key_files() -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parents[1].glob("*/*.ini")}


@cache
def key_list(name: str) -> KeyList:
    parser = ConfigParser(interpolation=None)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read_string(key_files()[name].read_text(encoding="utf-8"))
    read, harmless = (frozenset(parser["keys"][part].split()) for part in ("read", "harmless"))
    unmodelled = {key: (way, " ".join(what.split())) for way in (LOW, HIGH) for key, what in parser[way].items()}
    return KeyList(read, harmless, unmodelled)


def known_keys(name: str) -> frozenset[str]:
    return key_list(name).known
