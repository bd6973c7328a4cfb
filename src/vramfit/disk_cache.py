"""Results kept on disk between commands. An entry that is not exactly what was written for its key is ignored."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vramfit.errors import VramfitError
from vramfit.files import replace_text

VARIABLE = "VRAMFIT_CACHE_DIR"


def folder(name: str) -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen)) / name
    usual = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": "~/Library/Caches"}.get(sys.platform)
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache")) / "vramfit" / name


@cache
def code_digest(*folders: str) -> str:
    """A change to this part of vramfit makes its results stale, whatever its version says."""
    sources = [path for folder in folders for path in Path(__file__).parent.glob(f"{folder}/**/*.py")]
    return sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def _seal(path: Path, body: str) -> str:
    return f"vramfit {sha256((path.name + body).encode()).hexdigest()}"


def load(path: Path) -> Any:
    """None where there is no such entry."""
    try:
        seal, _, body = path.read_text(encoding="ascii").partition("\n")
    except (OSError, ValueError):
        return None
    return json.loads(body) if seal == _seal(path, body) else None


def store(path: Path, value: object, most_entries: int) -> None:
    """A cache that cannot be written costs time, not the answer."""
    body = json.dumps(value, separators=(",", ":"))
    with suppress(OSError, VramfitError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, f"{_seal(path, body)}\n{body}")
        entries = list(path.parent.glob(f"*{path.suffix}"))
        if len(entries) > most_entries:
            for oldest in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:-most_entries]:
                oldest.unlink()
