"""Releases from the package index, installed apart from the environment that runs this."""

import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from vramfit.releases.environment import DISTRIBUTIONS


def _pip(*words, python=sys.executable):
    return subprocess.run([python, "-m", "pip", *words], check=True, capture_output=True, text=True).stdout


def _requirement(package, release):
    return f"{DISTRIBUTIONS.get(package, package)}=={release}"


def newest_release(package):
    listing = _pip("index", "versions", "--ignore-requires-python", DISTRIBUTIONS.get(package, package))
    return re.search(r"\(([^)+]+)", listing)[1]


def source_of(package, release, folder):
    """The folder of that release's own files, which is kept for the next run."""
    target = Path(folder, f"{package}-{release}")
    if not target.exists():
        alone = ("--no-deps", "--no-compile", "--ignore-requires-python")
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            _pip("install", *alone, "--target", Path(unfinished, "files"), _requirement(package, release))
            Path(unfinished, "files").rename(target)
    return target


def python_with(releases, folder):
    """An interpreter that has these releases, and takes everything else from this environment."""
    prefix = Path(folder, "environment")
    venv.create(prefix, clear=True, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    inherited = "".join(f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages())
    (own / "inherited.pth").write_text(inherited, encoding="utf-8")
    python = prefix / "bin" / "python"
    _pip("install", "--no-compile", *(_requirement(*each) for each in releases.items()), python=python)
    return python
