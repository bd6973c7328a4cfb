"""Which release of each library a run uses, and why."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import lru_cache
from typing import Any

from vramfit import values
from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.releases.dates import RELEASES, Release, numbers_of, release_of
from vramfit.releases.environment import DISTRIBUTIONS, active_environment
from vramfit.releases.pins import TITLES, release_that_takes, trainer_release, trainer_releases

DEFAULT_VARIABLE = "VRAMFIT_VERSIONS"

_PACKAGES = (*RELEASES, *TITLES)
_OTHER_NAMES = {"bnb": "bitsandbytes", "pytorch": "torch", "llama-factory": "llamafactory"}
_OTHER_NAMES |= {distribution: package for package, distribution in DISTRIBUTIONS.items()}
_KEPT_APART = ("torch", "deepspeed", "liger")
_FIRST_YEAR = 2000  # a release that is named by its date has no major number
_INSTALLED, _LATEST, _DEFAULT = "installed", "latest", "default"

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Request:
    """What was asked for, before the trainer is known."""

    named: Pairs = ()
    base: str | None = None  # where the others come from; None takes those of the named ones' time
    prefix: str = ""  # the environment that was read, and what it holds
    present: Pairs = ()
    inferred: Pairs = ()  # from a project or a script, which `origin` names
    origin: str = ""
    too_old: Pairs = ()  # what those ask for, where the oldest known release stands in


def _internal(default: object) -> Any:
    return field(default=default, compare=False, repr=False)


@dataclass(frozen=True)
class Versions:
    torch: str
    transformers: str
    peft: str
    trl: str
    bitsandbytes: str
    accelerate: str
    deepspeed: str
    liger: str
    pinning_trainer: str | None = None  # the run's trainer, if it has pins of its own
    trainer: str = ""  # that one's release
    reason: str = _internal("")
    # Each installed package that another release stands in for, with the cause.
    replaced: Pairs = _internal(())
    request: Request = _internal(Request())

    def __str__(self) -> str:
        return " ".join(f"{package}={version}" for package, version in self.packages().items())

    def packages(self) -> dict[str, str]:
        own = {self.pinning_trainer: self.trainer} if self.pinning_trainer else {}
        return {library: getattr(self, library) for library in RELEASES} | own

    def release(self, library: str) -> Release:
        return release_of(self.packages()[library])

    def fixed(self, *, is_asked: bool) -> dict[str, str]:
        """The releases that were named or are installed. As a mere default, `latest` stands for nothing installed."""
        request, releases = self.request, self.packages()
        given = dict(request.named)
        if request.base == _LATEST and is_asked:
            return releases
        is_set_up = {"transformers", self.pinning_trainer or "transformers"} <= dict(request.present).keys()
        if request.base == _INSTALLED or (request.base == _DEFAULT and is_set_up):
            given |= dict(request.present)
        return {package: version for package, version in releases.items() if package in given}

    def unknown_majors(self, used: Collection[str]) -> dict[str, str]:
        """Of the packages that the run uses or that were named, those past the last major release that is known."""
        asked = {package: version for package, version in self.packages().items() if package in used}
        return {
            package: version
            for package, version in (asked | dict(self.request.named)).items()
            if release_of(_newest_known(package))[0] < release_of(version)[0] < _FIRST_YEAR
        }

    def conflict(self, used: Collection[str]) -> str | None:
        """Where the trainer's pins refuse some of these libraries. Those of a newer release are not known."""
        if not (trainer := self.pinning_trainer):
            return None
        own = trainer_release(trainer, self.trainer)
        refused = [
            f"{library} {getattr(self, library)}"
            for library, pin in own.pins.items()
            if library in used and not pin.takes(getattr(self, library))
        ]
        if not refused or numbers_of(self.trainer, 0) > numbers_of(_newest_known(trainer)):
            return None
        return f"{TITLES[trainer]} {self.trainer} does not install with {' or '.join(refused)}."

    def notices(self, used: Collection[str] = _PACKAGES) -> list[str]:
        found = []
        for library, known in RELEASES.items():
            if library in used and (release := self.release(library)) not in known:
                what = "newer than any release" if release > max(known) else "not a release"
                nearest = _written(max(other for other in known if other < release))
                found.append(
                    f"{library} {getattr(self, library)} is {what} that vramfit knows, and is treated as {nearest}."
                )
        if trainer := self.pinning_trainer:
            version = self.trainer
            own = trainer_release(trainer, version)
            if not numbers_of(version, 0) <= numbers_of(own.version) <= numbers_of(version):
                found.append(f"vramfit does not know {TITLES[trainer]} {version}, and treats it as {own.version}.")
            elif conflict := self.conflict(used):
                found.append(conflict)
        return found


def _written(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def known_releases(package: str) -> list[str]:
    """Oldest first."""
    if package in TITLES:
        return [each.version for each in trainer_releases(package)]
    return [*map(_written, RELEASES[package])]


def package_named(name: str) -> str | None:
    """The package that bears on memory, under any of its names."""
    name = name.lower().replace("_", "-")
    return package if (package := _OTHER_NAMES.get(name, name)) in _PACKAGES else None


def _oldest(package: str) -> str:
    return known_releases(package)[0]


def _newest_known(package: str) -> str:
    return known_releases(package)[-1]


def is_too_old(package: str, version: str) -> bool:
    return numbers_of(version) < numbers_of(_oldest(package), 0)


def _release_day(package: str, version: str) -> date:
    """The newest known release has no end, so it goes with the newest of everything else."""
    if package in TITLES:
        own = trainer_release(package, version)
        return date.max if own == trainer_releases(package)[-1] else own.day
    known, release = RELEASES[package], release_of(version)
    return date.max if release >= max(known) else max(day for other, day in known.items() if other <= release)


def _day_of(chosen: Mapping[str, str], trainer: str | None) -> date:
    """People keep an old torch, DeepSpeed or Liger under new libraries, and the reverse.

    So those set the day only when they are named alone, and no trainer's pins can choose the rest.
    """
    dating = {package: version for package, version in chosen.items() if package not in _KEPT_APART}
    days = [_release_day(package, version) for package, version in (dating if dating or trainer else chosen).items()]
    return max((day for day in days if day != date.max), default=date.max)


def _current_on(day: date) -> dict[str, str]:
    return {
        library: _written(max((release for release, out in known.items() if out <= day), default=min(known)))
        for library, known in RELEASES.items()
    }


def _complete(chosen: Mapping[str, str], trainer: str | None, day: date) -> Versions:
    """An unnamed library takes the release that was newest on `day`, as far as the trainer's pins let it."""
    # Nothing but a trainer holds Liger back, so whoever adds it to old libraries gets the newest.
    others = _current_on(day) | {"liger": _current_on(date.max)["liger"]}
    # A trainer's release that is named brings its pins even to a run of plain transformers.
    if pinning := trainer or next((each for each in TITLES if each in chosen), None):
        own = trainer_release(pinning, chosen[pinning]) if pinning in chosen else None
        own = own or release_that_takes(pinning, chosen, day)
        others = {library: pin.nearest(others[library]) for library, pin in own.pins.items()}
        others |= {trainer: own.version} if trainer else {}
    found: dict[str, Any] = {package: chosen.get(package, version) for package, version in others.items()}
    own_release = found.pop(trainer) if trainer else ""
    return Versions(**found, pinning_trainer=trainer, trainer=own_release)


def _usable(present: Mapping[str, str]) -> tuple[dict[str, str], Pairs]:
    """The installed releases as they can be modelled, and why any of them could not be taken as it is."""
    usable, replaced = {}, []
    for package, version in present.items():
        if not version:
            replaced.append((package, f"The installed {package} has broken metadata, so its release is a guess"))
        elif is_too_old(package, version):
            usable[package] = _oldest(package)
            replaced.append((package, f"The installed {package} {version} is older than any that vramfit models"))
        else:
            usable[package] = version
    return usable, tuple(replaced)


def _newest(trainer: str | None) -> str:
    return f"the newest that {TITLES[trainer]} can be installed with" if trainer else "the newest releases"


def _before_installing(trainer: str, request: Request) -> Versions:
    """pip would bring the trainer's newest release, and leave each installed library that its pins take."""
    pins = trainer_releases(trainer)[-1].pins
    kept = {
        library: version
        for library, version in request.present
        if library in pins and version and not is_too_old(library, version) and pins[library].takes(version)
    }
    versions = _complete(kept | {trainer: trainer_releases(trainer)[-1].version}, trainer, date.max)
    keeping = f", keeping the installed {', '.join(kept)}" if kept else ""
    return replace(versions, reason=f"what installing {TITLES[trainer]} in {request.prefix} would give{keeping}")


def _as_inferred(request: Request, trainer: str | None) -> Versions:
    rest = _answer(replace(request, inferred=()), trainer)
    fixed = rest.fixed(is_asked=False)
    chosen = fixed | dict(request.inferred)
    if trainer and trainer not in chosen and release_of(_newest_known(trainer))[0] >= _FIRST_YEAR:
        # Its pins are wide and projects leave it unpinned, so pip brings the newest that takes the others.
        chosen[trainer] = release_that_takes(trainer, chosen, date.max).version
    others = f"{', '.join(fixed)} as named or installed; " * bool(fixed)
    too_old = tuple(
        (package, f"The project's {package} {version} is older than any that vramfit models")
        for package, version in request.too_old
    )
    return replace(
        _complete(chosen, trainer, _day_of(chosen, trainer)),
        reason=f"{others}{request.origin}; the others go with that",
        replaced=rest.replaced + too_old,
    )


@lru_cache(maxsize=64)
def _answer(request: Request, trainer: str | None) -> Versions:
    named = dict(request.named)
    present = {package: version for package, version in request.present if package in RELEASES or package == trainer}
    if request.inferred:
        versions = _as_inferred(request, trainer)
    elif request.base == _DEFAULT and "transformers" not in present:
        reason = f"{_newest(trainer)}, since transformers is not installed here"
        versions = replace(_complete({}, trainer, date.max), reason=reason)
    elif request.base == _DEFAULT and trainer and trainer not in present:
        versions = _before_installing(trainer, request)
    elif request.base in (_DEFAULT, _INSTALLED):
        usable, replaced = _usable({package: present[package] for package in present if package not in named})
        versions = _complete(usable | named, trainer, _day_of(usable | named, trainer))
        absent = [package for package in versions.packages() if package not in present | named]
        reason = f"installed in {request.prefix}" + (f"; {', '.join(named)} as named" if named else "")
        reason += f"; {', '.join(absent)} not installed, and chosen to go with them" if absent else ""
        versions = replace(versions, reason=reason, replaced=replaced)
    elif request.base == _LATEST:
        reason = f"{', '.join(named)} as named, and otherwise {_newest(trainer)}" if named else _newest(trainer)
        versions = replace(_complete(named, trainer, date.max), reason=reason)
    else:
        versions = _complete(named, trainer, _day_of(named, trainer))
        whole = versions.packages().keys() <= named.keys()
        reason = "as named" if whole else f"{', '.join(named)} as named, and the releases that go with that"
        versions = replace(versions, reason=reason)
    return replace(versions, request=request)


NEWEST = _answer(Request(base=_LATEST), None)


def _in_environment(named: Pairs, base: str) -> Request:
    found = active_environment()
    return Request(named, base, found.prefix, tuple(found.releases.items()))


def _default_request() -> Request:
    if not (written := os.environ.get(DEFAULT_VARIABLE, "").strip()):
        return _in_environment((), _DEFAULT)
    try:
        return parse_versions(written).request
    except ValueError as error:
        raise VramfitError(f"{DEFAULT_VARIABLE} {quoted(written)}: {error}") from None


def answer(request: Request, trainer: str) -> Versions:
    return _answer(request, trainer if trainer in TITLES else None)


def versions_for(asked: Versions | None, trainer: str) -> Versions:
    """The releases of a run of `trainer`. Those found for another trainer are found again from what was asked."""
    pinning = trainer if trainer in TITLES else None
    if asked is not None and asked.pinning_trainer == pinning:
        return asked
    return _answer(asked.request if asked else _default_request(), pinning)


def _parse_pin(written: str) -> tuple[str, str]:
    from packaging.version import InvalidVersion, Version

    name, *rest = re.split("==|[=:@]", written, maxsplit=1)
    try:
        release = Version("".join(rest).removesuffix(".*").removesuffix(".x")).release
    except InvalidVersion:
        raise ValueError(f"write {quoted(written)} as library=version, such as transformers=4.48; or latest.") from None
    if not (package := package_named(name)):
        raise ValueError(f"name one of {', '.join(_PACKAGES)}.{did_you_mean(name, _PACKAGES)}")
    if len(release) < 2:
        raise ValueError(f"give the minor version too, such as {package}={_newest_known(package)}.")
    version = ".".join(map(str, release[:3]))
    if is_too_old(package, version):
        raise ValueError(f"{package} {version} is not modelled; the oldest known is {_oldest(package)}.")
    return package, version


def _words_of(value: object) -> list[str]:
    if isinstance(value, Mapping):
        for package, version in value.items():
            # A number has lost its last zero.
            known = [release_of(each.version) for each in trainer_releases(package)] if package in TITLES else []
            if isinstance(version, float) and f"{version}0" in map(_written, RELEASES.get(package, known)):
                raise ValueError(f"the number {version} could be {package} {version} or {version}0. Write it as text.")
        value = [f"{package}={version}" for package, version in value.items() if version is not None]
    return [str(word).lower() for member in values.items(value) for word in values.items(member)]


def parse_versions(value: object) -> Versions:
    """The releases for plain transformers. `versions_for` makes them those of the run's trainer."""
    if isinstance(value, Versions):
        return value
    words = _words_of(value)
    bases = {_INSTALLED, _LATEST}.intersection(words)
    if len(bases) > 1:
        raise ValueError("installed and latest contradict each other; keep one.")
    named: dict[str, str] = {}
    for package, version in (_parse_pin(word) for word in words if word not in bases):
        if named.setdefault(package, version) != version:
            raise ValueError(f"{package} is named twice; keep one.")
    pairs = tuple(named.items())
    if _INSTALLED not in bases:
        request = Request(pairs, _LATEST if bases else None) if words else _in_environment((), _DEFAULT)
    elif not (request := _in_environment(pairs, _INSTALLED)).present:
        raise ValueError("none of the training libraries is installed here. Name the releases instead.")
    return _answer(request, None)
