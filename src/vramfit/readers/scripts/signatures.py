"""Scripts that are written for several releases ask a class which keywords it takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.values import REST, UNKNOWN, Name, Table, Thing, Value, any_number_of
from vramfit.releases.accepted import LIBRARIES, keywords_of
from vramfit.releases.versions import Versions
from vramfit.trainers.python.keywords import extension_names


@dataclass
class Signatures(Library):
    """The script also shows which releases can run it, so what it was told holds only if those agree."""

    releases: Callable[[Path], Versions]  # for a file of the project
    told: dict[str, frozenset[str]] = field(default_factory=dict)
    _is_patched: bool = False  # a library with a loader of its own gives TRL's classes more keywords

    def is_installed(self, py: Machine, dotted: str) -> None:
        self._is_patched |= dotted.partition(".")[0] in extension_names()

    @classmethod
    def under(cls, versions: Versions) -> "Signatures":
        return cls(lambda _: versions)

    def hold_under(self, versions: Versions) -> bool:
        return all(keywords_of(owner, versions.packages()) == names for owner, names in self.told.items())

    def _keywords(self, py: Machine, owner: str) -> Table | None:
        if self._is_patched or owner.partition(".")[0] not in LIBRARIES:
            return None
        if owner not in self.told and (names := keywords_of(owner, self.releases(py.source.path).packages())):
            self.told[owner] = names
        return Table(dict.fromkeys(sorted(self.told[owner]), UNKNOWN)) if owner in self.told else None

    def value(self, py: Machine, dotted: str) -> Value | None:
        owner, _, name = dotted.rpartition(".")
        keywords = self._keywords(py, owner) if name == "__dataclass_fields__" else None
        return Value(keywords) if keywords else None

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if dotted != "inspect.signature" or not isinstance(asked := call.first("obj").data, Name):
            return None
        if not (keywords := self._keywords(py, owner := asked.dotted.removesuffix(".__init__"))):
            return None
        parameters = Table({"self": UNKNOWN} | keywords) if owner != asked.dotted else keywords
        return Value(Thing("signature", {"parameters": Value(parameters), REST: any_number_of([])}))
