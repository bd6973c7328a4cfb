"""A notebook's cells in order: the Python goes to the interpreter, and IPython's magics to a shell."""

import ast
import re
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.readers.scripts.programs import IDLE_MAGICS
from vramfit.readers.scripts.python.escapes import is_code
from vramfit.readers.scripts.shell.interpreter import Shell
from vramfit.readers.scripts.shell.state import GAP, MANY, Word
from vramfit.readers.scripts.shell.syntax import Code
from vramfit.readers.scripts.source import NotPython, Source, Spot, parse
from vramfit.readers.scripts.values import SCALARS, Name, Value

_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)\n?")
_OF_PYTHON = ("capture", "time", "timeit", "prun", "memit", "wandb")
_OF_SHELL = re.compile(r"(script )?(\S*/)?(bash|sh|zsh|shell|sx|system)\b")
_OF_TEXT = re.compile(r"html|HTML|markdown|latex|javascript|js|svg|sql|script +(false|true|echo)")
_COMMANDS = ("pip", "pip3", "uv", "conda", "mamba", "cp", "mv", "mkdir")
# As IPython's DollarFormatter has it, `$name` is left alone within single quotes.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|\$(\$?[\w.]+)(?=(?:[^']*'[^']*')*[^']*$)")

RunPython = Callable[[Source, Sequence[ast.stmt]], Mapping[str, Value]]


class Notebook:
    def __init__(self, shell: Shell, python: RunPython, environment: MutableMapping[str, Value]) -> None:
        """`python` follows statements and gives the variables. `environment` is the kernel's."""
        self.shell, self.python, self.environment = shell, python, environment
        self.notes: list[str] = []

    def run(self, source: Source) -> None:
        magic = _CELL_MAGIC.match(source.text) if source.cell else None
        if magic and magic[1] not in _OF_PYTHON:
            return self._cell_magic(magic, Code.of(source))
        try:
            module, magics = parse(source)
        except NotPython as error:
            if not source.cell:
                raise
            self.notes.append(f"{error} Jupyter would fail that cell alone, so it is skipped.")
            if re.search(r"\.train\(|Trainer\(|(?m:^\s*(!|%run))", source.text):
                self.shell.unread[f"cell {source.cell}"] = Spot(source, (0, 0)), "is skipped, and could start a run"
            return
        statements = module.body[::-1]
        for spot in magics:
            before = []
            while statements and source.span(statements[-1])[0] < spot.span[0]:
                before.append(statements.pop())
            self.python(source, before)
            self._line_magic(Code(spot.text, spot), _unsettled(module, spot))
        self.python(source, statements[::-1])

    def _cell_magic(self, magic: re.Match[str], cell: Code) -> None:
        line, body = magic[1] + magic[2], cell.part(magic.end())
        if magic[1] in ("writefile", "file"):
            *options, name = self._filled(cell.part(*magic.span(2)), None).text.split() or [GAP]
            appends = bool({"-a", "--append"} & {*options})
            self.shell.files.write(name.strip("'\""), body.text.removesuffix("\n") + "\n", appends=appends)
        elif _OF_SHELL.match(line):
            self.shell.run_apart(body.derived(f"{{\n{body.text}\n}} &") if "--bg" in line else body)
        elif not _OF_TEXT.match(line):
            self.shell.unread[f"%%{magic[1]}"] = cell.place, "is not followed, and could start a run"

    def _line_magic(self, code: Code, unsettled: set[str] | None) -> None:
        found = re.match(r"!+|%?(\w+)\s*|", code.text)
        assert found
        name, rest = found[1] or found[0][:1], code.part(found.end())
        if name in ("!", "sx", "system"):
            self.shell.run_apart(self._filled(rest, unsettled))
        elif name in _COMMANDS:
            self.shell.run_apart(self._filled(code.part(found.start(1)), unsettled))
        elif name == "run":
            arguments = re.sub(r"^(-[a-ln-z] +)+", "", self._filled(rest, unsettled).text)
            self.shell.run_apart(code.derived(f"python {arguments}"))
            self._forget_names_in(arguments.partition(" ")[0].strip("'\""), code.place.source.path)
        elif name == "cd":
            self.shell.files.enter(self._filled(rest, unsettled).text.removeprefix("-q ").strip().strip("'\""))
        elif name in ("env", "set_env") and (
            pair := re.match(r"(?s)(\w+)[= ]\s*(.*)", self._filled(rest, unsettled).text)
        ):
            is_nested = unsettled is None or bool(unsettled)
            self.environment[pair[1]] = Word(GAP if is_nested else pair[2].strip(), code.place).value
        elif re.match(r"%\w", code.text) and not (IDLE_MAGICS.fullmatch(name) or name in _OF_PYTHON):
            self.shell.unread[f"%{name}"] = code.place, "is not followed, and could change any setting"

    def _forget_names_in(self, file: str, notebook: Path) -> None:
        """%run leaves the file's variables in the kernel."""
        files = self.shell.files
        words = {*re.findall(r"\w+", files.text_of(files.find(file)).replace("\\n", " "))}
        variables = self.python(Source(notebook, ""), [])
        names = sorted(name for name in words & {*variables} if not (is_code(variables[name]) or name[:2] == "__"))
        source = Source(notebook, "\n".join(f"{name} = _run({name})" for name in names))
        self.python(source, ast.parse(source.text).body)

    def _filled(self, code: Code, unsettled: set[str] | None) -> Code:
        """IPython's var_expand, which leaves the whole line alone if any field names nothing."""

        def field(found: re.Match[str]) -> str:
            if not (expression := found[1] or found[2]) or expression.startswith("$"):
                return found[0][1:]
            return self._text_of(expression.strip(), code.place.source.path, unsettled)

        with suppress(NameError, SyntaxError, ValueError, RecursionError):
            text = _FIELD.sub(field, code.text) if len(code.text) < 20_000 else code.text
            return code if text == code.text else code.derived(text)
        return code

    def _text_of(self, expression: str, path: Path, unsettled: set[str] | None) -> str:
        source = Source(path, f"_field = {expression}")
        statements = ast.parse(source.text).body
        used = {each.id for each in ast.walk(statements[0]) if isinstance(each, ast.Name)} - {"_field"}
        names = self.python(source, [])
        if unsettled is None or used & unsettled:
            return GAP
        if any(each not in names and not hasattr(sys.modules["builtins"], each) for each in used):
            raise NameError
        with suppress(VramfitError):
            data = self.python(source, statements).get("_field", Value(Name(""))).data
            if isinstance(data, SCALARS):
                return str(data)
            if expression == "sys.executable":
                return "python"
        return MANY if re.search(r"(?i)args|opts|options|flags|extra", expression) else GAP


def _unsettled(module: ast.Module, magic: Spot) -> set[str] | None:
    """The names that the block around a magic assigns, which is followed apart from it. None stands for all."""
    source, at = magic.source, magic.span[0]
    line = source.text.count("\n", 0, at) + 1
    around = next((each for each in module.body if each.lineno < line <= (each.end_lineno or 0)), None)
    if around is None:
        return set()
    nodes = list(ast.walk(around))
    if any(isinstance(each, ast.FunctionDef) for each in nodes):
        return None
    stored = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
    return {"", *(name.id for each in stored for name in ast.walk(each) if isinstance(name, ast.Name))}
