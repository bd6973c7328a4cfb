"""The working folder, and the files that a script writes. They stand in for those on disk, which is never changed."""

import glob
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.files import read_text
from vramfit.readers.scripts.call import Circumstances, normal
from vramfit.readers.scripts.shell.archives import unpacked
from vramfit.readers.scripts.shell.state import CONFLICT, GAP, MANY, MOST_CHARACTERS, State, is_known
from vramfit.readers.scripts.source import MAX_CODE_BYTES, Spot

SETTINGS = (".yaml", ".yml", ".json", ".toml", ".py", ".sh", ".env", ".cfg", ".conf", ".ini", ".txt", ".args")
_WRITE_FLAG = re.compile(r"-[oO]|--(out|save|write|dest|dump|target|to\b|in-?place)[\w-]*")
_IN_PLACE = re.compile(r"-[a-zA-Z]{0,3}i(\.?\w*)|--in-?place.*|inplace")
_EDITORS = ("sed", "gsed", "perl", "yq", "awk", "gawk")
_REWRITERS = ("patch", "sponge", "truncate", "ed", "ex", "vi", "vim", "nano", "crudini", "dasel", "sd")
_FETCHERS = ("aws", "gsutil", "gcloud", "rclone", "scp")
_GIT_REPLACES = re.compile(
    r"(-[cC] \S+ |--\S+ )*(pull|merge|rebase|apply|am|restore|revert|cherry-pick|reset .*--(hard|merge|keep)"
    r"|(checkout|switch)(?! -[bBcC] \S+$)|stash(?! (list|show|drop|clear)))( .*)?"
)


def replaces_files(program: str, arguments: Sequence[str]) -> bool:
    """Any of the project's, without naming them."""
    return program == "git" and bool(_GIT_REPLACES.fullmatch(" ".join(arguments)))


def _tails(name: str) -> list[str]:
    """What a path on another machine, or under an unknown folder, could be from here. The longest comes first."""
    parts = name.split("/")
    if is_known(name) and not name.startswith(("/", "~")):
        return []
    return [tail for at in range(1, len(parts)) if (tail := "/".join(parts[at:])) and is_known(tail)]


class Files:
    def __init__(self, circumstances: Circumstances, state: State) -> None:
        self.state, self._given = state, circumstances
        state["folders"] = tuple(circumstances.folders)
        state["absent folder"] = None  # the folders from which one that is not here was entered, and the path since

    @property
    def is_lost(self) -> bool:
        """A branch that could go both ways changed the folder."""
        return self.state["folders"] is CONFLICT

    @property
    def circumstances(self) -> Circumstances:
        """As a program that starts now finds them."""
        given, tables = self._given, self.state.tables
        texts, stale = ChainMap(tables["text"], given.texts), ChainMap(tables["stale"], given.stale)  # type: ignore[arg-type]
        # Each key names a clone, or is empty for the project. A clone that was entered stands for the project.
        spots = (spot for clone, spot in tables["replaced"].items() if not clone or self.state["absent folder"])
        replaced_by = next(spots, given.replaced_by)
        return replace(given, folders=self._folders, texts=texts, stale=stale, replaced_by=replaced_by)

    @property
    def _folders(self) -> Sequence[Path]:
        return self._given.folders if self.is_lost else self.state["folders"]

    def working_folder(self) -> str:
        return GAP if self.is_lost else os.path.abspath(self._folders[0])

    def _is_folder(self, path: Path) -> bool:
        return os.path.isdir(path) or path in self.state.tables["made"]

    def folders_named(self, name: str) -> tuple[Path, ...]:
        paths = (normal(each / name) for each in self._folders) if is_known(name) else ()
        return tuple(dict.fromkeys(filter(self._is_folder, paths)))

    def enter(self, name: str) -> bool:
        """A folder that is not here is taken to be this one, under its name on another machine."""
        found = next(filter(None, map(self.folders_named, (name, *_tails(name)))), None)
        is_relative = is_known(name) and not name.startswith(("/", "~"))
        if type(absent := self.state["absent folder"]) is tuple and is_relative:
            start, path = absent[0], os.path.normpath(os.path.join(absent[1], name))
            back = tuple(filter(self._is_folder, (normal(each / path) for each in start)))
            self.state["absent folder"] = None if back else (start, path)
            found = tuple(dict.fromkeys((*back, *(found or ()))))
        elif is_relative and not found:
            self.state["absent folder"] = (self._folders, os.path.normpath(name))
        elif not is_relative:
            self.state["absent folder"] = None
            self._take_for_the_project(name)
        if found and not self.is_lost:
            self.state["folders"] = found
        return bool(self.folders_named(".")) and bool(found)

    def _take_for_the_project(self, name: str) -> None:
        """A path on another machine is looked for here, though it may lead into a clone that git has changed."""
        for clone, spot in [*self.state.tables["replaced"].items()]:
            if clone in name.split("/") or not is_known(name):
                self.state.put("replaced", "", spot)

    def note_git(self, arguments: Sequence[str], spot: Spot) -> None:
        """Within a clone that the script made and that is not here, git leaves the project alone."""
        operands = [each for each in arguments if not each.startswith("-")]
        if operands[:1] == ["clone"]:
            name = re.split("[:/]", operands[-1].rstrip("/"))[-1].removesuffix(".git")
            if is_known(name) and not self.folders_named(name):
                self.state.put("made", ("clone", name), True)
        elif replaces_files("git", arguments):
            absent = self.state["absent folder"]
            path = os.path.join(absent[1] if type(absent) is tuple else "", dict(pairwise(arguments)).get("-C", ""))
            clone = os.path.normpath(path).partition("/")[0]
            self.state.put("replaced", clone if ("clone", clone) in self.state.tables["made"] else "", spot)

    def make_folder(self, name: str) -> None:
        path = normal(self._folders[0] / name)
        for each in (path, *path.parents) if is_known(name) else ():
            self.state.put("made", each, True)

    def find(self, name: str) -> Path | None:
        circumstances = self.circumstances
        path = next(filter(None, (circumstances.find(each) for each in (name, *_tails(name)) if is_known(each))), None)
        if path and _tails(name):
            self._take_for_the_project(name)
        return path

    def matching(self, pattern: str) -> Iterator[str]:
        if not is_known(pattern) or pattern.count("*") > 3:
            return
        folder = self._folders[0]
        written = (os.path.relpath(each, folder) for each in self.state.tables["text"])
        own = {each for each in written if fnmatchcase(each, pattern) and each.count("/") == pattern.count("/")}
        yield from own
        yield from (each for each in glob.iglob(pattern, root_dir=folder) if each not in own)

    def text_of(self, path: Path | None) -> str:
        if path is None:
            return GAP
        if path in (texts := self.circumstances.texts):
            return GAP if (text := texts[path]) is None else text
        with suppress(VramfitError):
            return read_text(path, MAX_CODE_BYTES)
        return GAP

    def read(self, name: str) -> str:
        """Only what holds settings is opened, so that a data set is not."""
        path = self.circumstances.find(name) if is_known(name) else None
        is_read = path and (path.name.endswith(SETTINGS) or path in self.state.tables["text"])
        return "" if name == "/dev/null" else self.text_of(path) if is_read else GAP

    def write(self, name: str, text: str, *, appends: bool = False, like: str = "") -> None:
        """`like` names a file that an unknown text is made from."""
        if name.startswith("/dev/"):
            return
        path = normal(self._folders[0] / name) if is_known(name) else self.find(name)
        if appends and (before := self.circumstances.find(name) if is_known(name) else None):
            path, text = before, self.read(name) + text
        if path is None:
            return
        is_whole = is_known(name + text) and len(text) <= 10 * MOST_CHARACTERS and not self.is_lost
        known = text if is_whole else "".join(line for line in text.splitlines(keepends=True) if is_known(line))
        if last := known if known.strip() or is_whole else self._last_text((like and self.find(like)) or path):
            self.state.put("stale", path, last)
        self.state.put("text", path, text if is_whole else None)

    def _last_text(self, path: Path) -> str | None:
        circumstances = self.circumstances
        with suppress(VramfitError):
            return circumstances.last_text(path) if path.name.endswith(SETTINGS) else None
        return None

    def spoil(self, name: str) -> None:
        """The file is changed in a way that is not followed."""
        if path := self.find(name):
            self.write(os.path.abspath(path), GAP)
        elif name.endswith(SETTINGS):
            self.write(name, GAP)

    def copy(self, arguments: Sequence[str]) -> None:
        *names, target = [each for each in arguments if not each.startswith("-")] or [""]
        is_plain = not any(re.match(r"-\w*[ntuiT]|--(no-c|update|target)", each) for each in arguments)
        for name in names:
            into = target.endswith("/") or self.folders_named(target)
            copy = os.path.join(target, os.path.basename(name.rstrip("/"))) if into else target
            for folder in self.folders_named(name)[:1]:
                for each in (each for each in glob.glob("*", root_dir=folder) if each.endswith(SETTINGS)):
                    self.spoil(os.path.join(target, each))
                    self.spoil(os.path.join(copy, each))
            if is_known(copy) or self.find(copy) != self.find(name):  # else it is a backup, in an unknown folder
                self.write(copy, self.read(name) if is_plain else GAP, like=name)

    def _spoil_folder(self, name: str) -> None:
        for folder in self.folders_named(name)[:1]:
            for each in (each for each in glob.glob("*", root_dir=folder) if each.endswith(SETTINGS)):
                self.spoil(os.path.join(name, each))

    def _fetch(self, arguments: Sequence[str]) -> None:
        """A copy from another machine or a bucket."""
        operands = [each for each in arguments if not each.startswith("-")]
        for remote, target in pairwise(operands):
            if ":" in remote and ":" not in target:
                name = re.split("[:/]", remote)[-1]
                self.spoil(os.path.join(target, name) if self.folders_named(target) else target)
                if "*" in name or "." not in name:
                    self._spoil_folder(target)

    def note_writes(self, program: str, arguments: Sequence[str]) -> bool:
        """Of a program that is not followed. False if it edits a file whose name is not known."""
        if program in _REWRITERS or (program in _EDITORS and any(map(_IN_PLACE.fullmatch, arguments))):
            for each in arguments:
                self.spoil(each) if self.find(each) else None
            return program != "patch" and bool(arguments) and bool(is_known(arguments[-1]) or self.find(arguments[-1]))
        if program in _FETCHERS:
            self._fetch(arguments)
        for each in unpacked(program, arguments, self.find):
            if each.endswith(SETTINGS) and self.find(each):
                self.spoil(each)
        named = [each for each in arguments if each.endswith(SETTINGS) and is_known(each)]
        if program == "rm":
            for each in filter(self.circumstances.find, named):
                self.spoil(each)
        if "download" in arguments and (folder := dict(pairwise(arguments)).get("--local-dir")):
            for each in named:
                self.spoil(os.path.join(folder, each))
        for before, each in zip(("", *arguments), arguments, strict=False):
            flag, _, name = each.partition("=") if each.startswith("-") else (before, "", each)
            if _WRITE_FLAG.fullmatch(flag) and name.endswith(SETTINGS) and MANY not in name:
                self.spoil(name)
            elif program in ("wget", "curl") and "://" in each and each.endswith(SETTINGS):
                self.spoil(os.path.basename(each))
        return True
