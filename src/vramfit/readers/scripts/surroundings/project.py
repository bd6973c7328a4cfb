"""A script's project and its process: its own modules, its command line, its environment, and what it starts."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from vramfit.readers.scripts.frameworks import PACKAGES
from vramfit.readers.scripts.programs import IDLE_MAGICS, is_harmless
from vramfit.readers.scripts.python import containers
from vramfit.readers.scripts.python.machine import MAX_STEPS, Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.standard import iterated
from vramfit.readers.scripts.shell.files import replaces_files
from vramfit.readers.scripts.shell.state import Word
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.surroundings.disk import READABLE, ROOT_MARKERS, Disk, lines_in, name_in, source_of, whole
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Items,
    Scope,
    Table,
    Unknown,
    Value,
    any_number_of,
    guessed,
    is_list,
    one_of,
    truth,
)
from vramfit.trainers.python.keywords import extension_names

_MOST_MODULES = 200
_LIBRARY_FILES = 40  # a package with this many, and without the script, is taken to be a copy of a library
_MOST_FOLDERS_UP = 5  # from the script to its project's root
_NOT_READ = "?"  # is not Python, so every name of a module with this text is unknown
_MODELLED = ("torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "bitsandbytes", *extension_names())
# Projects have folders of these names for other things, and mean the library when they import one.
_INSTALLED = (*_MODELLED, "datasets", "wandb", "evaluate", "tokenizers", "hydra", "mlflow", "tensorboard", "vllm")
_SECRET = re.compile(r".*(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS)|HOME|USER|PATH|PWD")  # set, but no matter to what
_SETTING = re.compile(r"""\s*(?:export\s+)?([\w.]+)\s*=\s*(?:"([^"\\$]*)"|'([^'\\$]*)'|([^"'$]*?))(?:\s+#.*)?\s*""")
_LOADS_VARIABLES = re.compile(r"(?!dotenv\.load_dotenv$).*\.(read|load)_?(dot)?env\w*")  # environs, and the like
_IMPORTS = ("importlib.import_module", "__import__")
_STARTS = re.compile(
    r"subprocess\.(run|call|check_call|check_output|Popen|get(status)?output)|os\.(system|popen|(exec|spawn)[lv]p?e?)"
)


@dataclass(eq=False, repr=False, kw_only=True)
class Environment(Foreign):
    """os.environ. A variable that nothing sets is taken to be unset, unless `assumes` is off."""

    variables: Table
    assumes: bool
    assumed: dict[str, None] = field(default_factory=dict)

    def _seen(self, key: Value, *, is_needed: bool = False) -> Table:
        """The variables, as far as a look-up of this key goes."""
        name = key.data
        if isinstance(name, str) and (name in self.variables or REST in self.variables):
            return self.variables
        if isinstance(name, str) and self.assumes and not is_needed and not _SECRET.fullmatch(name):
            self.assumed[name] = None
            return self.variables
        return Table({REST: Value(Unknown(origin="str", is_optional=True))} | self.variables)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        named, spot = call.named("key", "default"), call.spot
        key, default = call.first("key"), named.get("default", NONE)
        if name in ("get", "__getitem__", "pop", "setdefault"):
            seen = Table(self._seen(key, is_needed=name == "__getitem__"))
            if name == "__getitem__" and key.data not in self.variables:
                py.may_raise()
                return one_of([key], origin="str")
            found = containers.of_dict(py, seen, "get", Call([key, default], {}, spot))
            if name in ("pop", "setdefault"):
                containers.set_item(py, self.variables, key, found if name == "setdefault" else None, spot)
            return found
        if name == "__contains__":
            entry = (seen := self._seen(key)).get(key.data) or seen.get(REST)
            return one_of([entry]) if entry and getattr(entry.data, "is_optional", False) else Value(bool(entry))
        if name in ("__setitem__", "__delitem__"):
            containers.set_item(py, self.variables, key, named.get("default"), spot)
            return NONE
        if name == "update":
            return containers.of_dict(py, self.variables, name, call)
        if name in ("copy", "__entries__", "__copy__", "items", "keys", "values", "__iter__"):
            everything = Table(self._seen(Value(Unknown())))
            return containers.of_dict(py, everything, name if name in ("items", "keys", "values") else "copy", call)
        return None

    def forget(self, py: Machine, cause: Value) -> bool:
        if cause.spot:
            py.forget(self.variables, cause.spot)
        return True


class Project(Library):
    def __init__(self, script: Path, disk: Disk, *, assumes: bool = True) -> None:
        given = disk.circumstances
        self.disk, self._script = disk, whole(script)
        self.argv = Items([Value(str(self._script)), *given.words])
        self.reads_argv = False  # with its own code
        self.taken: set[tuple[object, ...]] = set()  # the words that a parser took
        self.parsed = False
        self.required: dict[str, None] = {}  # the arguments that the script needs, and was not given
        # The first process is the one that is followed.
        ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": given.gpus, "LOCAL_WORLD_SIZE": given.gpus}
        launched = {name: Value(str(each)) for name, each in ranks.items() if given.gpus > 1}
        self.environ = Environment("environ", variables=Table({**launched, **given.environment}), assumes=assumes)
        listed = name_in(given.environment.get("PYTHONPATH", NONE)) or ""
        is_in_package = disk.is_file(self._script.with_name("__init__.py"))  # and so maybe started with -m
        first = [] if is_in_package else [str(self._script.parent)]
        self._path = Items(map(Value, [*first, *filter(None, listed.split(":"))]))
        self._modules: dict[Path, Source] = {}
        self._packages: set[Path] = set()
        self._skips_libraries = given.skips_libraries

    def words(self, py: Machine) -> list[Value]:
        """The command line as it now stands, for a parser."""
        argv = py.patches.get("sys.argv") or Value(self.argv)
        members = list(argv.data) if isinstance(argv.data, Items) else [any_number_of([argv], argv.spot)]
        self.parsed = True
        return members[1:] if members[1:] or is_list(members) else members

    def take(self, words: Iterable[Value]) -> None:
        self.taken |= {(each.data, each.spot) for each in words}

    def untaken(self) -> list[Value]:
        """The words that the script has no use for, as far as can be seen."""
        left = [each for each in self.disk.circumstances.words if (each.data, each.spot) not in self.taken]
        options = [each for each in left if str(each.data).startswith("-")]
        return (options if self.parsed else []) if self.reads_argv else options or left

    def value(self, py: Machine, dotted: str) -> Value | None:
        self.reads_argv |= dotted == "sys.argv"
        found = {"sys.argv": self.argv, "sys.path": self._path, "os.environ": self.environ, "os.sep": "/"}
        return Value(found[dotted]) if dotted in found else Value("python") if dotted == "sys.executable" else None

    def _above(self) -> Iterator[Path]:
        """The script's folder, and those around it up to the project's root."""
        for folder in islice(self._script.parents, _MOST_FOLDERS_UP):
            yield folder
            if folder == Path.cwd() or any(os.path.exists(folder / each) for each in ROOT_MARKERS):
                return

    def _in(self, folder: Path, name: str) -> Path | None:
        return next(filter(self.disk.is_file, (folder / name / "__init__.py", folder / f"{name}.py")), None)

    def _top(self, py: Machine, name: str) -> Path | None:
        listed = guessed(py.imported("sys.path")).data
        searched = [self.disk.locate(guessed(each)) for each in listed] if isinstance(listed, Items) else []
        for path in (self._in(folder, name) for folder in searched if folder):
            if path and name in _MODELLED and path.name == "__init__.py":
                py.gaps.setdefault(f"the project's own copy of {name}", Spot(self._source(py, path), (0, 0)))
            elif path and path != self._script and name not in (*sys.builtin_module_names, "os"):
                return path
        if name in sys.stdlib_module_names or name in _INSTALLED:
            return None
        # The project may be installed, or be started from its root with -m.
        roots = [*self._above(), *map(whole, self.disk.circumstances.folders)]
        folders = [*filter(None, searched), *roots, *(each / "src" for each in roots)]
        found = (path for folder in folders if (path := self._in(folder, name)) != self._script)
        return next(filter(None, found), None) or next(filter(None, (_bare(each / name) for each in folders)), None)

    def module(self, py: Machine, dotted: str, level: int) -> Source | None:
        names = dotted.split(".") if dotted else []
        if level:
            folders = whole(py.source.path).parents
            path = folders[level - 1] / "__init__.py" if level <= len(folders) else None
        else:
            path = self._top(py, names.pop(0)) if names else None
            if path and path.name == "__init__.py" and path.parent not in self._packages:
                if path.parent.name in PACKAGES or (self._skips_libraries and self._is_library(path.parent)):
                    return None
                self._packages.add(path.parent)
        for name in names:
            if path is None or path.name != "__init__.py":
                return None
            path = self._in(path.parent, name) or _bare(path.parent / name)
        return self._source(py, path) if path else None

    def _is_library(self, package: Path) -> bool:
        return package not in self._script.parents and any(islice(package.rglob("*.py"), _LIBRARY_FILES - 1, None))

    def has_read_a_library(self) -> bool:
        return any(map(self._is_library, self._packages))

    def _source(self, py: Machine, path: Path) -> Source:
        if path not in self._modules:
            shown, is_there = self.disk.shown_as(path), self.disk.is_file(path)
            has_room = len(self._modules) < _MOST_MODULES and py.steps < MAX_STEPS // 2
            stored = self.disk.stored(path) if has_room and not self.disk.is_written(path) else None
            self._modules[path] = stored or source_of(shown, _NOT_READ if is_there else "")
        return self._modules[path]

    def imported(self, py: Machine, dotted: str, spot: Spot) -> Value:
        """A module, or something in one, by its whole name."""
        module, _, last = dotted.rpartition(".")
        alias = ast.alias(last, "found")
        node = ast.ImportFrom(module, [alias], 0) if module else ast.Import([alias])
        scope = Scope(outer=py.scope)
        with py.within(scope, spot.source):
            py.block([ast.copy_location(node, spot.at)] if isinstance(spot.at, ast.AST) else [])
        return scope.fields.get("found") or Value(Unknown())

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if _LOADS_VARIABLES.fullmatch(dotted):
            py.forget(self.environ.variables, call.spot)
        if (
            dotted in ("rootutils.setup_root", "pyrootutils.setup_root")
            and call.keywords.get("dotenv", NONE).data is not False
        ):
            self._dotenv(py, "dotenv.load_dotenv", Call([], {"override": Value(True)}, call.spot))
        if dotted in _IMPORTS and re.fullmatch(r"\w+(\.\w+)*", module := name_in(call.first("name")) or ""):
            found = self.imported(py, module, call.spot)
            return found if dotted != "__import__" or "." not in module else Value(Unknown())
        if dotted in (*_IMPORTS, "runpy.run_path", "runpy.run_module") or dotted.endswith(".exec_module"):
            py.gaps.setdefault(call.name, call.spot)
        if call.receiver:
            return self._of_ipython(py, dotted, call)
        if dotted == "os.getenv":
            return self.environ.method(py, "get", call)
        if dotted == "os.putenv":
            return self.environ.method(py, "__setitem__", call)
        if dotted in ("dotenv.load_dotenv", "dotenv.dotenv_values", "dotenv.find_dotenv"):
            return self._dotenv(py, dotted, call)
        return self._start(py, call) if _STARTS.fullmatch(dotted) else None

    def _of_ipython(self, py: Machine, dotted: str, call: Call) -> Value | None:
        """The calls that a notebook's magics become when it is saved as a script."""
        method = dotted.partition("get_ipython.")[2]
        if method in ("system", "getoutput"):
            return self._start(py, call)
        is_idle = method == "run_line_magic" and IDLE_MAGICS.fullmatch(str(call.first("magic_name").data))
        if re.fullmatch(r"run_\w+|magic|ex", method) and not is_idle:
            py.gaps.setdefault(call.name, call.spot)
        return None

    def _dotenv(self, py: Machine, dotted: str, call: Call) -> Value:
        name = call.first("filename" if dotted.endswith("find_dotenv") else "dotenv_path")
        if name.data is None or dotted.endswith("find_dotenv"):
            file = name_in(name) or ".env"
            paths = (folder / file for folder in (*whole(py.source.path).parents[:1], *self._above()))
            name = Value(str(next(filter(self.disk.is_file, paths), file)))
        if dotted.endswith("find_dotenv"):
            return name
        settings = Table()
        for line in lines_in(self.disk.read(py, name)):
            if found := _SETTING.fullmatch(line.data) if isinstance(line.data, str) else None:
                settings[found[1]] = _part_of(line, found)
            elif not isinstance(line.data, str) or line.data.strip()[:1] not in ("", "#"):
                key = re.fullmatch(r"""\s*(?:export\s+)?(\w+)\s*=([^"']*|".*"|'.*')""", name_in(line) or "")
                settings[key[1] if key else REST] = Value(Unknown(origin="str", is_optional=not key), call.spot)
        if dotted.endswith("dotenv_values"):
            return Value(settings)
        variables, overrides = self.environ.variables, truth(call.keywords.get("override", NONE))
        kept = {} if overrides else dict(variables)
        containers.update(py, variables, dict(settings), call.spot)
        containers.update(py, variables, dict(kept), call.spot)
        if overrides is None:
            py.forget(variables, call.spot)
        return Value(Unknown())

    def _start(self, py: Machine, call: Call) -> Value:
        command = call.first("args")
        words = iterated(py, command, call.spot) if isinstance(command.data, Items) else [command]
        text = " ".join("?" if (word := name_in(each)) is None else word for each in words)
        if not isinstance(command.data, Items) and name_in(command) is None:
            text = _template(command)
        parts = [text] if isinstance(command.data, Items) else re.split(r"[;|\n`]|(?<!>)&|\$\(", text)
        commands = [re.sub(r"^\s*(python[\d.]* -m|sudo|cd \S+) *", "", each).split() for each in parts]
        if not all(is_harmless(list(map(Word, each))) for each in commands if each):
            py.gaps.setdefault(call.name, call.spot)
        if any(replaces_files(each[0], each[1:]) for each in commands if each):
            self.disk.spoil(py, "")
            self.disk.spoil(py, ".py")
        if re.search(r"\b(sed|cp|mv|ln|wget|curl|rsync)\b|>", text):
            for name in filter(READABLE.fullmatch, re.findall(r"[\w./~-]+", text)):
                self.disk.write(py, Value(name))
        py.may_raise()
        return Value(Unknown(origin="subprocess"))


def _template(command: Value) -> str:
    """An f-string's text, with a mark for each part that is filled in."""
    node = command.spot.at if command.spot else None
    if not isinstance(node, ast.JoinedStr):
        return "?"
    return "".join(str(each.value) if isinstance(each, ast.Constant) else "?" for each in node.values)


def _part_of(line: Value, found: re.Match[str]) -> Value:
    group, spot = found.lastindex or 0, line.spot
    if spot and spot.text == line.data:
        spot = Spot(spot.source, (spot.span[0] + found.start(group), spot.span[0] + found.end(group)))
    return Value(found[group], spot)


def _bare(folder: Path) -> Path | None:
    """A folder of Python without __init__.py is a package too."""
    with suppress(OSError):
        if any(next(folder.glob(each), None) for each in ("*.py", "*/*.py")):
            return folder / "__init__.py"
    return None
