"""Which releases are installed, from package metadata: importing the libraries would take seconds."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vramfit.releases.dates import RELEASES
from vramfit.releases.pins import TITLES

_SITE_FOLDERS = ("lib/python3*/site-packages", "lib/python3*/dist-packages", "Lib/site-packages")
DISTRIBUTIONS = {"liger": "liger-kernel", "swift": "ms-swift"}


@dataclass(frozen=True)
class Environment:
    prefix: str
    releases: Mapping[str, str]  # the version is empty where the package's metadata is broken


@cache
def _releases_in(folders: tuple[str, ...]) -> dict[str, str]:
    from importlib import metadata

    from packaging.version import Version

    found = {}
    for package in (*RELEASES, *TITLES):
        # An interrupted upgrade leaves an empty folder of metadata beside the real one.
        for distribution in metadata.distributions(name=DISTRIBUTIONS.get(package, package), path=list(folders)):
            found[package] = ""
            with suppress(OSError, ValueError, KeyError, TypeError, metadata.PackageNotFoundError):
                version = Version(distribution.version)
                found[package] = ".".join(map(str, (version.major, version.minor, *version.release[2:3])))
                break
    return found


def _site_folders(prefix: Path) -> Iterator[Path]:
    prefixes = [prefix]
    with suppress(OSError, ValueError):  # conda has no such file
        settings = (prefix / "pyvenv.cfg").read_text(encoding="utf-8")
        home = re.search(r"^home *= *(.+)", settings, re.MULTILINE)
        if home and re.search(r"include-system-site-packages *= *true", settings, re.IGNORECASE):
            base = Path(home[1].strip())
            prefixes += [base, base.parent / "local", base.parent]
    for each in prefixes:
        for pattern in _SITE_FOLDERS:
            yield from sorted(each.glob(pattern))


def _folders_of(prefix: str) -> tuple[str, ...]:
    is_own = os.path.realpath(prefix) == os.path.realpath(sys.prefix)
    return tuple(map(str, sys.path if is_own else _site_folders(Path(prefix))))


def _environment_at(prefix: str) -> Environment:
    return Environment(prefix, _releases_in(_folders_of(prefix)))


def importable() -> dict[str, str]:
    """What vramfit's own interpreter has, and so what `measure` and the tracer run."""
    return {package: version for package, version in _environment_at(sys.prefix).releases.items() if version}


def active_environment() -> Environment:
    """The first that has transformers, or failing that, any of the libraries. A run starts in the activated one."""
    virtual, conda = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")
    # conda activates its base in every shell, so that says less than the interpreter that was chosen.
    in_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    seen = []
    for prefix in filter(None, (virtual, sys.prefix, conda) if in_base else (virtual, conda, sys.prefix)):
        seen.append(_environment_at(prefix))
        if "transformers" in seen[-1].releases:
            return seen[-1]
    return next((each for each in seen if each.releases), seen[0])


def has_package(name: str) -> bool:
    """Whether the active environment has it, at any release."""
    from importlib import metadata

    return any(True for _ in metadata.distributions(name=name, path=list(_folders_of(active_environment().prefix))))
