"""The releases that a script or a training file was written for: as named, as installed, or else as it shows."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vramfit.doubt import Doubt
from vramfit.releases.accepted import LIBRARIES, Need, Use, needs_of, required_by
from vramfit.releases.dates import RELEASES, numbers_of, release_of
from vramfit.releases.pins import TITLES
from vramfit.releases.requirements import Wanted, of_project, wanted
from vramfit.releases.versions import NEWEST, Request, Versions, answer, is_too_old, known_releases, versions_for

_Condition = Wanted | Need
_PATCHES = range(10, -1, -1)


@dataclass
class Choice:
    versions: Versions
    warnings: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def _package(condition: _Condition) -> str:
    return condition.package if isinstance(condition, Wanted) else condition.library


def _meets(version: str, condition: _Condition) -> bool:
    if isinstance(condition, Need):
        return condition.is_met_by(version)
    return condition.releases.contains(".".join(map(str, numbers_of(version))))


def _candidates(package: str, conditions: Iterable[_Condition]) -> list[str]:
    """Newest first: the known releases, and the patches of any release that a requirement names."""
    ends = (one.version for each in conditions if isinstance(each, Wanted) for one in each.releases)
    named = [[*(part for part in end.split(".") if part.isdecimal() and len(part) < 6), "0"] for end in ends]
    found = set(known_releases(package))
    for major, minor, *rest in (each for each in named if each[1:]):
        found |= {f"{major}.{minor}", *(f"{major}.{minor}.{patch}" for patch in (*_PATCHES, *rest[:1]))}
    return sorted(found, key=numbers_of, reverse=True)


class _Solver:
    """Takes conditions in the order of their weight, and passes over one that contradicts those before it."""

    def __init__(self, fixed: dict[str, str], conditions: Sequence[_Condition]) -> None:
        self.held: dict[str, list[_Condition]] = {package: [] for package in (*TITLES, *LIBRARIES, *RELEASES)}
        self.left = {
            package: [fixed[package]]
            if package in fixed
            else _candidates(package, (each for each in conditions if _package(each) == package))
            for package in self.held
        }
        self._fixed = fixed
        for each in conditions:
            self._narrow(each)
        self._asked = [package for package, held in self.held.items() if held]
        for library in ("trl", "peft"):  # as pip would, it backs off to a release that installs with the others
            able = [each for each in self.left[library] if all(map(self._meeting, self._required(library, each)))]
            self.left[library] = able or self.left[library]

    def _required(self, library: str, version: str) -> list[Wanted]:
        return [each for line in required_by(library, version) for each in wanted(line, "")]

    def _meeting(self, condition: _Condition) -> bool:
        return any(_meets(each, condition) for each in self.left[_package(condition)])

    def _narrow(self, condition: _Condition) -> None:
        package = _package(condition)
        if meeting := [each for each in self.left[package] if _meets(each, condition)]:
            self.left[package] = meeting
            self.held[package].append(condition)

    def _is_allowed(self, package: str, version: str) -> bool:
        is_left = release_of(version) in map(release_of, self.left[package])
        return is_left and all(_meets(version, each) for each in self.held[package])

    def _cause(self, package: str, usual: str) -> str:
        """Of the conditions that rule the usual release out, the one that leaves the fewest."""
        unmet = (each for each in self.held[package] if not _meets(usual, each))
        cause = min(unmet, key=lambda each: sum(_meets(one, each) for one in known_releases(package)), default=None)
        if isinstance(cause, Need):
            return f"for {cause.use}"
        return f"from {cause.source}" if cause and cause.source else "to install with them"

    def solved(self, request: Request, trainer: str) -> Versions:
        """Names one package at a time. The others follow its day, as for --versions, as far as they are allowed to."""
        chosen: dict[str, str] = {}
        causes: dict[str, list[str]] = {}
        versions = answer(request, trainer)
        order = [each for each in dict.fromkeys((*self._asked, *self.held)) if each not in self._fixed]
        while package := next(
            (
                each
                for each in order
                if each in versions.packages().keys() - chosen and not self._is_allowed(each, versions.packages()[each])
            ),
            None,
        ):
            usual, left = versions.packages()[package], self.left[package]
            older = (each for each in left if numbers_of(each) <= numbers_of(usual))
            nearest = next(older, None) or next(each for each in left if release_of(each) == release_of(left[-1]))
            chosen[package] = nearest
            causes.setdefault(self._cause(package, usual), []).append(package)
            for each in self._required(package, nearest):
                self._narrow(each)
            versions = answer(_with(request, chosen, causes), trainer)
        return versions


def _with(request: Request, chosen: dict[str, str], causes: dict[str, list[str]]) -> Request:
    too_old = {package: version for package, version in chosen.items() if is_too_old(package, version)}
    return replace(
        request,
        inferred=tuple((name, known_releases(name)[0] if name in too_old else each) for name, each in chosen.items()),
        origin="; ".join(f"{', '.join(names)} {cause}" for cause, names in causes.items()),
        too_old=tuple(too_old.items()),
    )


def _unmet(versions: Versions, needs: Iterable[Need]) -> list[Need]:
    return [each for each in needs if not each.is_met_by(versions.packages()[each.library])]


def _cannot_run(choice: Choice, needs: Sequence[Need], fixed: Collection[str], trainer: str) -> None:
    """Pins that are older than the script are common, and are no doubt, since their releases are the ones counted."""
    if not (unmet := _unmet(choice.versions, needs)):
        return
    releases, first = choice.versions.packages(), unmet[0]
    uses = ", ".join([*dict.fromkeys(str(each.use) for each in unmet if each.library == first.library)][:4])
    text = (
        f"{first.use.place}: the script cannot run under {first.library} {releases[first.library]}, "
        f"which does not have {uses}. "
    )
    able = _Solver({}, needs).solved(NEWEST.request, trainer)
    if _unmet(able, needs):
        text += "No release has all that it uses."
    else:
        named = ",".join(f"{each}={able.packages()[each]}" for each in dict.fromkeys(need.library for need in unmet))
        text += f"Change it, or install releases that do and give --versions {named}."
    if any(each.library in fixed or each.is_gone_in(releases[each.library]) for each in unmet):
        choice.doubts.append(Doubt("releases", text))
    else:
        choice.warnings.append(text)


def _differing(versions: Versions, asked: Iterable[Wanted], among: Collection[str]) -> list[Wanted]:
    """`among` are some of its packages."""
    releases = versions.packages()
    return [each for each in asked if each.package in among and not _meets(releases[each.package], each)]


def written_for(
    named: Versions | None, trainer: str, path: Path, installs: Sequence[Wanted] = (), uses: Iterable[Use] = ()
) -> Choice:
    """`installs` are what the script itself has pip install, in order, and `path` is a file of its project."""
    usual = versions_for(named, trainer)
    request, choice = usual.request, Choice(usual)
    needs = [need for use in uses for need in needs_of(use)]
    # Of two that contradict each other, the one for older releases wins, since those need more memory.
    needs.sort(key=lambda each: (not each.use.is_certain, not each.is_gone_in(known_releases(each.library)[-1])))
    main = {"transformers", "trl", trainer}
    fixed = usual.fixed(is_asked=named is not None)
    asked = [*installs][::-1]
    replaced = {each.package for each in _differing(usual, asked, fixed.keys())} if named is None else set()
    if replaced & main:  # the script installs its own, and so is not meant for this environment
        request, fixed = NEWEST.request, {}
    fixed = {package: version for package, version in fixed.items() if package not in replaced}
    if not (named and main & fixed.keys()) and not any(each.package in main for each in installs):
        project, unread = of_project(path)
        choice.warnings += [f"{name} could not be read, so its releases are not used." for name in unread]
        # A trainer with pins of its own is often installed apart, in its own image.
        if trainer not in TITLES or any(each.package == trainer for each in project):
            asked += project
    if main & fixed.keys():
        if named is None and (others := _differing(usual, asked, main & fixed.keys())):
            choice.warnings.append(
                f"{others[0].source} asks for {others[0]}, and this answer is for {others[0].package} "
                f"{fixed[others[0].package]}. If the run has the project's releases, name them with --versions."
            )
        asked = [] if named else asked
    conditions: list[_Condition] = [*(each for each in asked if each.releases), *needs]
    if _differing(usual, asked, usual.packages()) or _unmet(usual, needs):
        choice.versions = _Solver(fixed, conditions).solved(request, trainer)
    _cannot_run(choice, [each for each in needs if each.use.is_certain], fixed, trainer)
    return choice
