"""The releases that a project asks for, from its lock file or its lists of requirements."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.files import read_text
from vramfit.releases.versions import package_named
from vramfit.units import MIB

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

_MOST_BYTES = 16 * MIB  # a lock file lists every wheel
_MOST_FOLDERS, _MOST_LISTS = 5, 20
_GPU_MACHINE = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "extra": ""}
_FOR_OTHER_WORK = re.compile(r"(?i)test|doc|lint|quality|infer|serv|vllm|eval|demo|deploy|mac|mlx|cpu")


class Wanted(NamedTuple):
    package: str
    releases: "SpecifierSet"
    source: str

    def __str__(self) -> str:
        return f"{self.package}{self.releases}"


def wanted(line: str, source: str) -> list[Wanted]:
    """Empty unless the line is a requirement for one of the packages that bear on memory, on a Linux machine."""
    name = re.match(r"\s*([\w.-]+)", line)
    if not (name and (package := package_named(name[1]))):
        return []
    from packaging.requirements import Requirement

    with suppress(ValueError, RecursionError):
        # A build for one CUDA, or a pre-release, counts as its release.
        requirement = Requirement(re.sub(r"(\d(?:\.\d+)+)(\.?(dev|rc|a|b|post)\d*)*(\+[\w.]+)?", r"\1", line))
        if requirement.marker is None or requirement.marker.evaluate(_GPU_MACHINE):
            return [Wanted(package, requirement.specifier, source)]
    return []


def _toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(read_text(path, _MOST_BYTES))


def _locked(path: Path) -> Iterator[str]:
    """uv and Poetry both open each package's table with these two lines. Parsing the rest would take a second.

    Where the lock has one release for each platform or Python, the oldest comes first.
    """
    for name, release in re.findall(r'(?m)^name = "(.+)"\nversion = "(.+)"$', read_text(path, _MOST_BYTES)):
        yield f"{name}=={release}"


def _listed(path: Path, seen: set[Path] | None = None) -> Iterator[str]:
    seen = set() if seen is None else seen
    seen.add(path.resolve())
    for line in read_text(path).replace("\\\n", " ").splitlines():
        line = re.split(r"(?:^|\s)(?:#|--hash)", line)[0].strip()
        if not (included := re.fullmatch(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)", line)):
            yield line
        elif os.path.isfile(other := path.parent / included[1]) and other.resolve() not in seen:
            yield from _listed(other, seen) if len(seen) < _MOST_LISTS else ()


def _from_poetry(name: str, value: Any) -> str:
    written = str(value.get("version", "") if isinstance(value, dict) else value).strip()
    if caret := re.fullmatch(r"\^((\d+)(?:\.(\d+))?[\d.]*)", written):
        return f"{name}>={caret[1]},=={caret[2] if caret[2] != '0' or not caret[3] else f'0.{caret[3]}'}.*"
    if tilde := re.fullmatch(r"~((\d+(?:\.\d+)?)[\d.]*)", written):
        return f"{name}>={tilde[1]},=={tilde[2]}.*"
    return f"{name}=={written}" if written[:1].isdigit() else name + written.removeprefix("*")


def _declared(path: Path) -> Iterator[str]:
    document = _toml(path)
    project = document.get("project", {})
    groups = {**project.get("optional-dependencies", {}), **document.get("dependency-groups", {})}
    for lines in (project.get("dependencies", ()), *(groups[n] for n in groups if not _FOR_OTHER_WORK.search(n))):
        yield from (line for line in lines if isinstance(line, str))
    poetry = document.get("tool", {}).get("poetry", {}).get("dependencies", {})
    yield from (_from_poetry(name, value) for name, value in poetry.items())


def _of_conda(path: Path) -> Iterator[str]:
    import yaml

    try:
        entries = yaml.safe_load(read_text(path)).get("dependencies") or ()
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    for entry in entries:
        if isinstance(entry, dict):
            yield from (line for line in entry.get("pip") or () if isinstance(line, str))
        elif isinstance(entry, str):  # channel::name=release=build, where one = takes any release that starts so
            yield re.sub(r"^([\w-]+) *[= ] *(\d+(?:\.\d+)*).*", r"\1==\2.*", entry.rpartition("::")[2])


# The most exact first.
_FILES: dict[str, Callable[[Path], Iterator[str]]] = {
    **dict.fromkeys(("uv.lock", "poetry.lock"), _locked),
    **dict.fromkeys(("requirements.txt", "requirements?*.txt", "requirements/*.txt"), _listed),
    "pyproject.toml": _declared,
    **dict.fromkeys(("environment.yml", "environment.yaml"), _of_conda),
}


def _folders(path: Path) -> Iterator[Path]:
    """The file's own, and those above it as far as the top of its repository."""
    for folder in Path(os.path.abspath(path)).parents[:_MOST_FOLDERS]:
        yield folder
        if os.path.exists(folder / ".git") or str(folder.parent) == os.path.expanduser("~"):
            return


def of_project(path: Path) -> tuple[list[Wanted], list[str]]:
    """What the nearest folder that asks for any of the libraries asks for, and the files that could not be read."""
    found: list[Wanted] = []
    unread = []
    for folder in _folders(path):
        for pattern, lines_of in _FILES.items():
            files = (each for each in sorted(folder.glob(pattern)) if not _FOR_OTHER_WORK.search(each.name))
            for file in [*filter(os.path.isfile, files)][:_MOST_LISTS]:
                name = os.path.relpath(file)
                try:
                    found += [each for line in dict.fromkeys(lines_of(file)) for each in wanted(line, name)]
                except (VramfitError, ValueError, AttributeError, TypeError, RecursionError):
                    unread.append(name)
        if found:
            break
    return found, unread
