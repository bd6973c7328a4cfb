"""Which releases of TRL, transformers and peft have a name or take a keyword. `benchmarks.accepted` lists them."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.releases.dates import release_of

LIBRARIES = ("trl", "transformers", "peft")
# A config's fields include those of its base, which is another library's.
_BASE_OF_CONFIGS = "transformers.TrainingArguments()"


class Use(NamedTuple):
    """A name that a script imports, or a keyword that it gives to a class."""

    path: str  # such as trl.SFTTrainer
    keyword: str
    place: str
    is_certain: bool = True  # false on one way of a branch, or where an error would be caught

    def __str__(self) -> str:
        return f"{self.path.rpartition('.')[2]}({self.keyword}=)" if self.keyword else self.path


class Need(NamedTuple):
    """A use that only some releases of one library allow."""

    use: Use
    library: str
    spans: tuple[str, ...]  # such as 0.9..0.12, with either end left open

    def _ends(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        for first, last in (span.split("..") for span in self.spans):
            yield release_of(first or "0.0"), release_of(last or "9999.0")

    def is_met_by(self, version: str) -> bool:
        return any(first <= release_of(version) <= last for first, last in self._ends())

    def is_gone_in(self, version: str) -> bool:
        return all(last < release_of(version) for _, last in self._ends())


@cache
def _table() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def _spans(owner: str, name: str) -> list[str]:
    rows = _table()["names"].get(owner, {})
    return [span for spans, names in rows.items() if name in names.split() for span in spans.split()]


def keywords_of(path: str, releases: Mapping[str, str]) -> frozenset[str]:
    """All that a class takes under these releases. It is empty for a class that is not listed."""
    library, name = path.partition(".")[0], path.rpartition(".")[2]
    rows = _table()["names"].get(f"{library}.{name}()")
    if rows is None or library not in releases:
        return frozenset()
    needs = {names: Need(Use(path, "", ""), library, tuple(spans.split())) for spans, names in rows.items()}
    taken = (names for names, need in needs.items() if need.is_met_by(releases[library]))
    has_base = library == "trl" and name.endswith("Config")
    base = keywords_of(_BASE_OF_CONFIGS.removesuffix("()"), releases) if has_base else frozenset()
    return base.union(*map(str.split, taken))


def needs_of(use: Use) -> list[Need]:
    """What no known release has is not a matter of releases, so it needs none."""
    library, *parts = use.path.split(".")
    if not use.keyword:  # each step of the path must be there
        steps = (_spans(".".join([library, *parts[:at]]), name) for at, name in enumerate(parts))
        return [Need(use, library, tuple(spans)) for spans in steps if spans]
    owner = f"{library}.{parts[-1]}()"
    if owner in _table()["names"] and library == "trl" and owner.endswith("Config()"):
        owner = _BASE_OF_CONFIGS if _spans(_BASE_OF_CONFIGS, use.keyword) else owner
    spans = _spans(owner, use.keyword)
    if not spans or ".." in spans:
        return []
    return [Need(use, owner.partition(".")[0], tuple(spans))]


def required_by(library: str, version: str) -> list[str]:
    """The other libraries that this release installs only with, such as transformers>=4.46.0."""
    major, minor = release_of(version)
    return str(_table()["requires"].get(library, {}).get(f"{major}.{minor}", "")).split()
