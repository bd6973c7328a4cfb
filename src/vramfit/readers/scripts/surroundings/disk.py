"""The disk as a script sees it: paths, the working directory, and the files that it reads and writes."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath

from vramfit.documents.document import MAX_FILE_BYTES
from vramfit.errors import VramfitError
from vramfit.files import read_text
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.source import MAX_CODE_BYTES, Source, Spot
from vramfit.readers.scripts.values import NONE, Items, Table, Unknown, Value, any_number_of, one_of

# The only kinds of file that are read.
READABLE = re.compile(r".*\.(ya?ml|json|toml|env|txt|args|flags|cfg|conf|py)|\.env\..*", re.IGNORECASE)
ROOT_MARKERS = ("pyproject.toml", "setup.py", ".git", ".project-root")
_MOST_LINES = 128  # of a file that is read line by line. A longer one is data
_LAST_LITERAL = re.compile(r"""([\w.-]*\.\w+)["']\s*\)*$""")
_COPIES = ("shutil.copy", "shutil.copy2", "shutil.copyfile", "shutil.move", "os.rename", "os.replace", "os.symlink")
EXPORTS = re.compile(r"(to|write)_(json|ndjson|csv|parquet)")  # of pandas, polars and datasets
_DOWNLOADS = re.compile(r"urlretrieve|download(_file|_to_filename|_url_to_file)?")
_TESTS = {"exists": "exists", "isfile": "is_file", "isdir": "is_dir"}
_ABSOLUTE = ("abspath", "realpath", "resolve", "absolute")


def name_in(value: Value) -> str | None:
    return str(value.data) if isinstance(value.data, str | PurePath) and "\0" not in str(value.data) else None


def whole(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


@lru_cache(maxsize=512)
def source_of(path: Path, text: str) -> Source:
    """The same object in every reading of the script, so that it is parsed once."""
    return Source(path, text)


def lines_in(text: Value, *, keep_ends: bool = False) -> list[Value]:
    """The last may stand for any number."""
    if not isinstance(text.data, str) or text.data.count("\n") > _MOST_LINES:
        return [any_number_of([text], text.spot)]
    return parts_of(text, r"[^\n]*\n|[^\n]+" if keep_ends else r"(?m)^(?!\Z).*")


def file_of(text: Value) -> Source | None:
    """The file whose whole text this is."""
    return text.spot.source if text.spot and text.spot.source.text is text.data else None


def parts_of(text: Value, pattern: str) -> list[Value]:
    source = file_of(text)
    found = re.finditer(pattern, text.data)
    return [Value(each[0], *[Spot(source, each.span()) if source else text.spot] * 2) for each in found]


class Disk(Library):
    def __init__(self, circumstances: Circumstances) -> None:
        self.circumstances = circumstances
        self.missing: dict[str, None] = {}  # the names of files that the script reads
        self._written = Table()  # texts by whole path. A key that is a text is the end of a name that is not known
        self._state = Table()

    def _candidates(self, name: str) -> Iterator[Path]:
        moved = self._state.get("cwd")
        folders = self.circumstances.folders if moved is None else [*map(Path, filter(None, [name_in(moved)]))]
        name = os.path.expanduser(name)
        return (whole(folder / name) for folder in ([Path()] if os.path.isabs(name) else folders))

    def _stand_ins(self) -> dict[Path, Path]:
        return {whole(each): each for each in self.circumstances.texts}

    def is_file(self, path: Path) -> bool:
        return path in self._written or path in self._stand_ins() or os.path.isfile(path)

    def locate(self, name: Value) -> Path | None:
        """Where the file or folder is, or else where it would be made."""
        paths = [] if (text := name_in(name)) is None else list(self._candidates(text))
        return next((each for each in paths if self.is_file(each) or os.path.isdir(each)), next(iter(paths), None))

    def is_written(self, path: Path) -> bool:
        """Or may be. A name of which nothing is known is taken not to be a module's."""
        ends = (end for end in self._written if isinstance(end, str) and (end or path.suffix != ".py"))
        return path in self._written or any(map(str(path).endswith, ends))

    def untouched(self, pattern: str) -> str | None:
        """Where a file or a glob of data is, unless the script may have written any of it."""
        for path in self._candidates(pattern):
            if matches := [Path(each) for each in glob.glob(str(path), recursive=True)]:
                added = (each for each in self._written if isinstance(each, str) or fnmatch(str(each), str(path)))
                is_stale = any(map(self.is_written, matches)) or (matches != [path] and next(added, None) is not None)
                return None if is_stale or not all(map(os.path.isfile, matches)) else str(self.shown_as(path))
        return None

    def shown_as(self, path: Path) -> Path:
        usual = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return self._stand_ins().get(path, usual)

    def stored(self, path: Path) -> Source | None:
        """As the script finds it at its start. None if its text is not known."""
        shown, texts = self.shown_as(path), self.circumstances.texts
        if shown in texts:
            return None if (text := texts.get(shown)) is None else source_of(shown, text)
        if READABLE.fullmatch(path.name) and os.path.isfile(path) and not self.circumstances.replaced_by:
            with suppress(VramfitError):
                return source_of(shown, read_text(path, MAX_CODE_BYTES if path.suffix == ".py" else MAX_FILE_BYTES))
        return None

    def read(self, py: Machine, name: Value) -> Value:
        path = self.locate(name)
        if path and path in self._written and isinstance(self._written[path].data, str):
            return self._written[path]
        if path and not self.is_written(path) and (source := self.stored(path)):
            return Value(source.text, Spot(source, (0, len(source.text))))
        if path and not self.is_file(path) and READABLE.fullmatch(path.name):
            self.missing[str(name.data)] = None
        py.may_raise()
        return one_of([name, *filter(None, [self._written.get(path)])], origin="str")

    def write(self, py: Machine, name: Value, text: Value | None = None) -> None:
        """Without `text`, what it holds is not known."""
        text = text or Value(Unknown())
        if path := self.locate(name):
            py.journal.store(self._written, path, text)
            return
        ending = _LAST_LITERAL.search(name.spot.text) if name.spot else None
        self.spoil(py, ending[1] if ending else "")

    def spoil(self, py: Machine, end: str) -> None:
        """Every file whose name ends so."""
        for key in [end, *(each for each in self._written if str(each).endswith(end))]:
            py.journal.store(self._written, key, Value(Unknown()))

    def escaped(self, py: Machine, values: list[Value]) -> None:
        """Code that is given the name of a file of settings may rewrite it."""
        for each in values:
            path = self.locate(each) if READABLE.fullmatch(os.path.basename(name_in(each) or "")) else None
            if path and path.suffix != ".py" and self.is_file(path):
                self.write(py, each)

    def exists(self, name: Value, test: str = "exists") -> Value:
        """Known only of inputs that are here. An output or a checkpoint may be on the training machine, or not."""
        path = self.locate(name)
        if path and path.name in ROOT_MARKERS:
            return Value(getattr(path, test)())
        if path and not self.is_written(path) and READABLE.fullmatch(path.name) and self.is_file(path):
            is_saved = any(self.is_file(path.with_name(each)) for each in ("trainer_state.json", "training_args.bin"))
            return one_of([name]) if is_saved else Value(test != "is_dir")
        return one_of([name])

    def _open(self, py: Machine, name: Value, mode: Value | None) -> Value:
        how = "r" if mode is None else mode.data if isinstance(mode.data, str) else "+"
        if "+" in how:
            self.write(py, name)
        elif {"w", "x"} & {*how}:
            self.write(py, name, Value(""))
        if not ((path := self.locate(name)) and self.is_file(path)):
            py.may_raise()
        place = name._replace(data=PurePosixPath(path)) if path and self.is_file(path) else name
        return Value(File("file", {"name": name}, disk=self, place=place, writes=bool({*"wxa+"} & {*how})))

    def _of_path(self, py: Machine, name: Value, action: str) -> Value | None:
        """What os.path and pathlib share."""
        if action in _TESTS or action in _TESTS.values():
            return self.exists(name, _TESTS.get(action, action))
        if action not in (*_ABSOLUTE, "expanduser"):
            return None
        text, path = name_in(name), self.locate(name)
        if text is None or path is None:
            return one_of([name], origin="str")
        found = os.path.expanduser(text) if action == "expanduser" else str(path)
        return name._replace(data=PurePosixPath(found) if action in ("resolve", "absolute") else found)

    def method(self, py: Machine, owner: Value, name: str, call: Call) -> Value | None:
        if name == "open":
            return self._open(py, owner, call.named("mode").get("mode"))
        if name in ("read_text", "read_bytes"):
            return self.read(py, owner)
        if name in ("write_text", "write_bytes"):
            self.write(py, owner, call.first("data"))
            return Value(Unknown())
        if name in ("rename", "replace"):
            self.write(py, call.first("target"), self.read(py, owner))
            return None
        found = self._of_path(py, owner, name)
        return found._replace(data=PurePosixPath(found.data)) if found and isinstance(found.data, str) else found

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        last = dotted.rpartition(".")[2]
        if EXPORTS.fullmatch(last) and call.values:
            self.write(py, call.first("path_or_buf"))
        if _DOWNLOADS.fullmatch(last):
            self.escaped(py, call.values)
        if last == "hf_hub_download" and (target := name_in(call.keywords.get("local_dir", NONE))):
            self.escaped(py, [Value(f"{target}/{name_in(each)}") for each in call.values])
        if call.receiver:
            if last == "write_text" or (last == "open" and call.first("mode").data in ("w", "a")):
                self.write(py, call.receiver)
            return None
        if dotted in ("open", "io.open", "codecs.open"):
            return self._open(py, call.first("file"), call.named("file", "mode").get("mode"))
        if dotted.startswith("os.path."):
            name = call.first("path")
            return self._of_path(py, name._replace(data=name_in(name)) if name_in(name) else name, last)
        if dotted in ("os.getcwd", "pathlib.Path.cwd", "pathlib.Path.home"):
            folder = Value(os.path.expanduser("~") if last == "home" else ".")
            return self._of_path(py, folder, "abspath" if last == "getcwd" else "resolve")
        if dotted == "os.chdir":
            py.journal.store(self._state, "cwd", self._of_path(py, call.first("path"), "abspath"))
            return NONE
        if dotted in _COPIES and {"src", "dst"} <= (named := call.named("src", "dst")).keys():
            self._copy(py, named["src"], named["dst"])
        return None

    def _copy(self, py: Machine, origin: Value, target: Value) -> None:
        path, name = self.locate(target), name_in(origin)
        if name and not READABLE.fullmatch(os.path.basename(name)) and not path:
            return
        if name and not (path and path.suffix):  # into a folder
            inner = path and path / os.path.basename(name)
            target = Value(PurePosixPath(inner)) if inner else Value(Unknown(), origin.spot)
        self.write(py, target, self.read(py, origin))


@dataclass(eq=False, repr=False, kw_only=True)
class File(Foreign):
    disk: Disk
    place: Value
    writes: bool

    def text(self, py: Machine) -> Value:
        """A second read goes on from wherever the first stopped."""
        is_fresh = "<read>" not in self.fields
        py.journal.store(self, "<read>", Value(True))
        return self.disk.read(py, self.place) if is_fresh else Value(Unknown(origin="str"))

    def add(self, py: Machine, text: Value) -> None:
        path = self.disk.locate(self.place)
        old = self.disk.read(py, self.place).data if path and self.disk.is_file(path) else None
        is_known = isinstance(old, str) and isinstance(text.data, str) and len(old) < MAX_FILE_BYTES
        self.disk.write(py, self.place, text._replace(data=old + text.data) if is_known else one_of([text]))

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "__enter__":
            return Value(self)
        if name in ("__exit__", "close", "flush"):
            return NONE
        if name == "read" and not call.values:
            return self.text(py)
        if name in ("readlines", "__iter__") and not call.values:
            return Value(Items(lines_in(self.text(py), keep_ends=True)))
        if name == "write":
            self.add(py, call.first(""))
        else:
            self.forget(py, NONE)
        return Value(Unknown(origin="str"))

    def shown(self, py: Machine, function: str, call: Call) -> None:
        self.forget(py, NONE)

    def forget(self, py: Machine, cause: Value) -> bool:
        py.journal.store(self, "<read>", Value(True))
        if self.writes:
            self.disk.write(py, self.place)
        return True
