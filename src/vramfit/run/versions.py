"""Which release of each library a run uses."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import date
from functools import cache

from vramfit.errors import did_you_mean, quoted
from vramfit.run import values
from vramfit.run.releases import RELEASES, Release, release_of

_PIN = re.compile(r"([\w-]+)(?:==?|:|@)v?(\d{1,4})(\.\d{1,4})?(\.\d{1,4})?(?:[.+-]?[a-z*][\w.+*-]*)?", re.ASCII)


@dataclass(frozen=True)
class Versions:
    torch: str
    transformers: str
    peft: str
    trl: str
    bitsandbytes: str

    def __str__(self) -> str:
        return " ".join(f"{library}={version}" for library, version in asdict(self).items())

    def release(self, library: str) -> Release:
        return release_of(getattr(self, library))

    def notices(self) -> list[str]:
        found = []
        for library, known in RELEASES.items():
            if (release := self.release(library)) not in known:
                what = "newer than any release" if release > max(known) else "not a release"
                nearest = _written(max(other for other in known if other < release))
                found.append(
                    f"{library} {getattr(self, library)} is {what} that vramfit knows, and is treated as {nearest}."
                )
        return found


def _written(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def _release_day(library: str, release: Release) -> date:
    """The newest known release has no end, so it goes with the newest of everything else."""
    known = RELEASES[library]
    return date.max if release >= max(known) else max(day for other, day in known.items() if other <= release)


def _complete(named: Mapping[str, str]) -> Versions:
    """An unnamed library takes the release that was newest when the named ones came out.

    People keep an old torch under new libraries, and the reverse, so it sets the day only when named alone.
    """
    dating = {library: version for library, version in named.items() if library != "torch"} or named
    days = [_release_day(library, release_of(version)) for library, version in dating.items()]
    day = max((day for day in days if day != date.max), default=date.max)
    current = {
        library: _written(max((release for release, out in known.items() if out <= day), default=min(known)))
        for library, known in RELEASES.items()
    }
    return Versions(**{**current, **named})


NEWEST = _complete({})


@cache
def installed() -> dict[str, str]:
    """The installed releases, from package metadata: importing the libraries would take seconds."""
    from importlib import metadata

    found = {}
    for library in RELEASES:
        try:
            pin = _PIN.fullmatch(f"{library}={metadata.version(library)}")
        except metadata.PackageNotFoundError:
            continue
        if pin and pin[3]:
            found[library] = pin[2] + pin[3] + (pin[4] or "")
    return found


def _parse_pin(written: str) -> tuple[str, str]:
    pin = _PIN.fullmatch(written.lower())
    if not pin:
        raise ValueError(f"write {quoted(written)} as library=version, such as transformers=4.48.")
    library = {"bnb": "bitsandbytes", "pytorch": "torch"}.get(pin[1], pin[1])
    if library not in RELEASES:
        raise ValueError(f"name one of {', '.join(RELEASES)}.{did_you_mean(library, RELEASES)}")
    if not pin[3]:
        raise ValueError(f"give the minor version too, such as {library}={_written(max(RELEASES[library]))}.")
    return library, pin[2] + pin[3] + (pin[4] or "")


def parse_versions(value: object) -> Versions:
    if isinstance(value, Versions):
        return value
    if isinstance(value, Mapping):
        for library, version in value.items():
            # A number has lost its last zero.
            if isinstance(version, float) and f"{version}0" in map(_written, RELEASES.get(library, ())):
                raise ValueError(f"the number {version} could be {library} {version} or {version}0. Write it as text.")
        value = [f"{library}={version}" for library, version in value.items()]
    pins = [str(member) for member in values.items(value)]
    named: dict[str, str] = {}
    for library, version in (_parse_pin(pin) for pin in pins if pin.lower() != "installed"):
        if named.setdefault(library, version) != version:
            raise ValueError(f"{library} is named twice; keep one.")
    if any(pin.lower() == "installed" for pin in pins):
        if not installed():
            raise ValueError("none of the training libraries is installed here. Name the releases instead.")
        named = installed() | named
    for library, version in named.items():
        oldest = min(RELEASES[library])
        if release_of(version) < oldest:
            raise ValueError(f"{library} {version} is not modelled; the oldest known is {_written(oldest)}.")
    return _complete(named)
