"""The library releases that a trainer with pins of its own can be installed with, from releases.txt in its folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

from vramfit.releases.dates import RELEASES, numbers_of, release_of

_TABLES = {
    path.parent.name: path.read_text(encoding="utf-8").splitlines()
    for path in sorted(Path(__file__).parents[1].glob("trainers/*/releases.txt"))
}
TITLES = {trainer: lines[0].removeprefix("# ") for trainer, lines in _TABLES.items()}


@dataclass(frozen=True)
class Pin:
    oldest: str  # either is empty where there is no limit
    newest: str
    excluded: tuple[str, ...]

    def _is_too_old(self, version: str) -> bool:
        return bool(self.oldest) and numbers_of(version) < numbers_of(self.oldest, 0)

    def _is_too_new(self, version: str) -> bool:
        return bool(self.newest) and numbers_of(version, 0) > numbers_of(self.newest)

    def takes(self, version: str) -> bool:
        """A release without a patch number is taken if any of its patches is."""
        left_out = release_of(version) in map(release_of, self.excluded)
        return not (left_out or self._is_too_old(version) or self._is_too_new(version))

    def nearest(self, version: str) -> str:
        if self._is_too_old(version):
            return self.oldest
        passes_newest = self.newest and numbers_of(version) > numbers_of(self.newest)
        return self.newest if passes_newest or not self.takes(version) else version


@dataclass(frozen=True)
class TrainerRelease:
    version: str
    day: date
    pins: Mapping[str, Pin]


def _pin(cell: str) -> Pin:
    ends, *excluded = cell.split("!")
    return Pin(ends.split("..")[0], ends.split("..")[-1], tuple(excluded))


@cache
def trainer_releases(trainer: str) -> list[TrainerRelease]:
    """Oldest first."""
    return [
        TrainerRelease(version, date.fromisoformat(day), dict(zip(RELEASES, map(_pin, cells), strict=True)))
        for version, day, *cells in (line.split() for line in _TABLES[trainer] if not line.startswith("#"))
    ]


def trainer_release(trainer: str, version: str) -> TrainerRelease:
    """The known release that stands for `version`: itself, another patch of it, or the last one before it."""
    known = trainer_releases(trainer)
    known = [each for each in known if release_of(each.version) == release_of(version)] or known
    return next((each for each in reversed(known) if numbers_of(each.version) <= numbers_of(version)), known[0])


def release_that_takes(trainer: str, named: Mapping[str, str], day: date) -> TrainerRelease:
    """The release nearest to `day` that takes the named libraries, or failing that, the one that was current then."""

    def rank(release: TrainerRelease) -> tuple[object, ...]:
        # An old release that set no upper limit does not thereby work with what came out years later.
        takes = {
            library: pin.takes(named[library]) and (bool(pin.newest) or release is current)
            for library, pin in release.pins.items()
            if library in named
        }
        if not takes.get("transformers", True) or (takes and not any(takes.values())):
            return (False, release is current)
        return (True, sum(takes.values()), -abs(release.day - day), numbers_of(release.version))

    known = trainer_releases(trainer)
    current = next((each for each in reversed(known) if each.day <= day), known[0])
    return max(known, key=rank)
