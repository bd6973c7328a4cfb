"""The libraries that call a script's function with its command line: click, typer, fire, absl and tyro."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.objects import default_of, member_of, record_fields
from vramfit.readers.scripts.python.standard import iterated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.dataclass_parsers import SWITCH, UNREAD, own_fields, type_keywords
from vramfit.readers.scripts.surroundings.parsers import Parser, after_equals, in_doubt, literal
from vramfit.readers.scripts.surroundings.project import Project
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Class,
    Function,
    Items,
    Name,
    Partial,
    Table,
    Thing,
    Unknown,
    Value,
    any_number_of,
    is_list,
    one_of,
    plain_or,
    truth,
)

_CLICK_TYPES = {"INT": "int", "IntRange": "int", "FLOAT": "float", "FloatRange": "float", "BOOL": SWITCH}
_CLICK_TYPES |= {"STRING": "str", "Choice": "str", "Path": "str", "bool": SWITCH, "int": "int", "float": "float"}
_ABSL_TYPES = {"string": "str", "enum": "str", "integer": "int", "float": "float", "bool": SWITCH, "boolean": SWITCH}
# The keywords of an option that leave its value to the command line and its default.
_FOLLOWED = {"help", "show_default", "metavar", "hidden", "rich_help_panel", "show_choices", "min", "max", "exists"}
_FOLLOWED |= {"default", "type", "required", "is_flag", "file_okay", "dir_okay", "readable", "writable"}
_NOT_FOLLOWED = {"": NONE}  # stands for any other keyword
_OF_THE_HELP = {"help_option_names", "show_default", "max_content_width"}
_FIRE_FLAG = re.compile(r"--|-[a-zA-Z]")


class Option(NamedTuple):
    """In argparse's terms."""

    names: Sequence[str]
    keywords: dict[str, Value]


def _options(
    names: Sequence[str], dest: str, default: Value | None, kind: dict[str, Value], given: dict[str, Value]
) -> list[Option]:
    """One of click's or typer's. A name may be a pair of switches, such as --pack/--no-pack."""
    keywords = {"dest": Value(dest)} | ({"default": default} if default else {"required": Value(True)})
    if given.keys() - _FOLLOWED:
        unknown = Value(Unknown(default), default.spot if default else None)
        kind, keywords = {"type": Value(Name(UNREAD))}, keywords | {"default": unknown}
    if not names[0].startswith("-"):
        return [Option([dest], kind | keywords | ({"nargs": Value("?")} if default else {}))]
    sides = [[part.strip() for part in f"{each}/".split("/")[:2]] for each in names]
    on, off = ([*filter(None, side)] for side in zip(*sides, strict=True))
    if not (off or truth(given.get("is_flag", NONE))):
        return [Option(on, kind | keywords)]
    found = [Option(on, keywords | {"action": Value("store_true")})]
    return found + [Option(off, {"dest": Value(dest), "action": Value("store_false")})] * bool(off)


def _click_options(call: Call) -> list[Option] | None:
    names, given = plain_or(Value(Items(call.arguments))), call.keywords
    if not (names and all(isinstance(each, str) for each in names)):
        return None
    longest = next((each for each in names if each.startswith("--")), names[0]).partition("/")[0].strip()
    dest = next((each for each in names if each.isidentifier()), longest.lstrip("-").replace("-", "_")).lower()
    flags = [each for each in names if each.lstrip().startswith(("-", "/"))]
    is_switch = truth(given.get("is_flag", NONE)) or "/" in "".join(names)
    is_required = truth(given.get("required", Value(not flags)))
    default = given.get("default") or (None if is_required else Value(False if is_switch else None))
    kind = given.get("type") or Value(
        Name(type(default.data).__name__ if default and default.data is not None else "str")
    )
    name = kind.data.last if isinstance(kind.data, Name) else getattr(kind.data, "kind", "")
    converter = Value(Name(name if name == "str" else _CLICK_TYPES.get(name, UNREAD)))
    is_odd = default and (
        isinstance(default.data, Function | Name) or (default.data is True and "/" not in "".join(names) and is_switch)
    )
    return _options(flags or names, dest, default, {"type": converter}, given | (_NOT_FOLLOWED if is_odd else {}))


def _parameters(function: Function) -> Iterator[tuple[str, ast.expr | None, Value | None]]:
    signature = function.node.args
    for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs):
        yield each.arg, each.annotation, function.defaults.get(each.arg)


def _kind(annotation: ast.expr | None, default: Value | None) -> dict[str, Value]:
    usual = type(default.data).__name__ if default and default.data is not None else "str"
    return type_keywords(annotation or ast.Name(usual))


def _typer_options(py: Machine, function: Function) -> Iterator[Option]:
    for name, annotation, default in _parameters(function):
        info, words = Thing("Option" if default else "Argument"), list[Value]()
        if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value).endswith("Annotated"):
            parts = getattr(annotation.slice, "elts", [annotation.slice])
            with py.within(function.scope, function.source):
                annotation, found = parts[0], py.value(parts[-1]).data
            info = found if isinstance(found, Thing) else Thing("Option", _NOT_FOLLOWED.copy())
            words = list(info.get("words", []))
        if default and isinstance(default.data, Thing) and "words" in default.data.fields:
            info = default.data
            default, *words = (
                [info.fields["default"], *info.get("words")]
                if "default" in info.fields
                else info.get("words") or [None]
            )
            default = None if default and default.spot and default.spot.text == "..." else default
        given = {key: each for key, each in info.fields.items() if key != "words"}
        kind, dashed = _kind(annotation, default) if annotation else _kind(None, None), name.lower().replace("_", "-")
        is_switch = kind["type"].data == Name(SWITCH)
        given |= {"is_flag": Value(is_switch)} | (_NOT_FOLLOWED if kind.pop("nargs", None) else {})
        usual = f"--{dashed}/--no-{dashed}" if is_switch else f"--{dashed}"
        names = [name] if info.kind == "Argument" else [str(each.data) for each in words] or [usual]
        yield from _options(names, name, default, kind, given)


def _parsed(
    py: Machine, project: Project, options: Sequence[Option], words: Sequence[Value], spot: Spot
) -> tuple[dict[str, Value], list[Value]]:
    parser = Parser("parser", {"allow_abbrev": Value(False)}, project=project)
    for names, keywords in options:
        parser.declare(py, names, keywords, spot)
    values, left = parser.parse(py, words, spot)
    return {key: each for key, each in values.items() if key != REST}, left


@dataclass(eq=False, repr=False, kw_only=True)
class Command(Foreign):
    """One of click's or typer's, or a group of them. Its fields are its subcommands, and "" is its function."""

    project: Project
    options: Sequence[Option] = ()

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("command", "callback") and not isinstance(call.first("name").data, Function):
            given = Value("") if name == "callback" else call.first("name")
            return Value(Partial(Value(Name("click.<add>")), (Value(self), given)))
        if name in ("add_command", "command") and call.arguments:
            return self.add(py, call.named("", "name").get("name", NONE), call.arguments[0])
        if name not in ("__call__", "main") or self.kind == "options" or call.keywords.keys() - {"standalone_mode"}:
            return None
        words = iterated(py, call.arguments[0], call.spot) if call.arguments else self.project.words(py)
        self.run(py, words, call.spot)
        return Value(Unknown())

    def add(self, py: Machine, name: Value, function: Value) -> Value:
        inner = command_of(self.project, "typer" if self.kind == "typer" else "click", function)
        own = getattr(getattr(inner.get(""), "node", None), "name", "").lower().replace("_", "-")
        if name.data == "":
            py.journal.store(self, "", function)
        else:
            py.journal.store(self, name.data if isinstance(name.data, str) else own or REST, Value(inner))
        return function if self.kind == "typer" else Value(inner)

    def run(self, py: Machine, words: Sequence[Value], spot: Spot) -> None:
        function, commands = self.fields.get(""), {key: each for key, each in self.fields.items() if key}
        if function is None and len(commands) == 1 and isinstance(only := next(iter(commands.values())).data, Command):
            return only.run(py, words, spot)
        options = list(self.options)
        if self.kind == "typer" and function and isinstance(function.data, Function):
            options += _typer_options(py, function.data)
        elif REST in commands or (self.kind == "typer" and function):
            self.project.take(words)
            return py.escape([Value(self)], spot)
        options += [Option(["<rest>"], {"nargs": Value("...")})] if commands else []
        values, _ = _parsed(py, self.project, options, words, spot)
        rest = values.pop("<rest>", Value(Items())).data
        if function:
            py.call(function, Call([], values, spot))
        name, *later = rest if is_list(rest) and rest else [NONE]
        if isinstance(name.data, str) and isinstance(inner := commands.get(name.data, NONE).data, Command):
            self.project.taken -= {(each.data, each.spot) for each in later}
            inner.run(py, later, spot)
        elif commands:
            self.project.required["|".join(commands)] = None
            py.escape(list(commands.values()), spot)
        return None


def command_of(project: Project, kind: str, function: Value, options: Sequence[Option] = ()) -> Command:
    if not isinstance(earlier := function.data, Command):
        return Command(kind, {"": function}, project=project, options=options)
    if earlier.kind != "options":
        return earlier
    return Command(kind, dict(earlier.fields), project=project, options=[*options, *earlier.options])


@dataclass(eq=False, repr=False, kw_only=True)
class Decorator(Foreign):
    """What click.command or click.option returns."""

    project: Project
    options: Sequence[Option] = ()

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        return Value(command_of(self.project, self.kind, call.first(""), self.options)) if name == "__call__" else None


@dataclass(eq=False, repr=False)
class Flags(Foreign):
    """absl's FLAGS. Its fields are the flags' values."""

    options: dict[str, Option] = field(default_factory=dict)

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        return self.fields.get(name) or one_of([Value(self)], spot)


@dataclass(eq=False, repr=False, kw_only=True)
class Flag(Foreign):
    """What defining a flag returns. `kind` is its name."""

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        return py.attribute(self.fields["of"], self.kind, spot) if name == "value" else one_of([Value(self)], spot)


def _fire_value(word: Value) -> Value:
    """As fire.parser.DefaultParseValue: a literal in which a bare name is a text, or else the word itself."""

    class Quoted(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(node.id)

    if isinstance(word.data, str):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            tree = Quoted().visit(ast.parse(word.data, mode="eval"))
            return word if isinstance(tree.body, ast.BinOp) else literal(word._replace(data=ast.unparse(tree)), word)
    return word


class EntryPoints(Library):
    def __init__(self, project: Project) -> None:
        self._project, self._flags = project, Flags("FLAGS")

    def value(self, py: Machine, dotted: str) -> Value | None:
        return Value(self._flags) if dotted in ("absl.flags.FLAGS", "absl.app.FLAGS") else None

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        library, last = dotted.partition(".")[0], Name(dotted).last
        if call.receiver:
            return None
        if library in ("click", "typer", "absl"):
            return {"click": self._click, "typer": self._typer, "absl": self._absl}[library](py, last, call)
        if dotted == "fire.Fire" and "command" not in call.named("component", "command"):
            component = call.first("component")
            words = self._project.words(py)
            self._project.take(words)
            return self._fire(py, Value(py.main) if component.data is None else component, words, call.spot)
        return self._tyro(py, call) if dotted == "tyro.cli" and not call.keywords.keys() - {"description"} else None

    def _click(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "<add>":
            return call.arguments[0].data.add(py, *call.arguments[1:])  # type: ignore[no-any-return]
        if name in ("option", "argument"):
            options = _click_options(call)
            return (options and Value(Decorator("options", project=self._project, options=options))) or None
        if name in ("command", "group"):
            settings = call.keywords.get("context_settings", Value(Table())).data
            if not isinstance(settings, Table) or settings.keys() - _OF_THE_HELP or "cls" in call.keywords:
                return None
            made = Decorator("click", project=self._project)
            return made.method(py, "__call__", call) if call.decorates else Value(made)
        if name in ("echo", "secho", "style"):
            return Value(Unknown(origin="str"))
        return (
            Value(Thing(name))
            if name in _CLICK_TYPES and not call.keywords.keys() & {"clamp", "path_type", "case_sensitive"}
            else None
        )

    def _typer(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("Option", "Argument"):
            return Value(Thing(name, call.keywords | {"words": Value(Items(call.arguments))}))
        if name == "Typer" and "callback" not in call.keywords:
            return Value(Command("typer", project=self._project))
        if name == "run":
            command_of(self._project, "typer", call.first("function")).run(py, self._project.words(py), call.spot)
            return NONE
        return Value(Unknown(origin="str")) if name in ("echo", "secho", "style") else None

    def _absl(self, py: Machine, name: str, call: Call) -> Value | None:
        flags, spot = self._flags, call.spot
        if name.startswith("DEFINE_") and isinstance(key := call.first("name").data, str):
            default = call.named("name", "default").get("default", NONE)
            kind = _ABSL_TYPES.get(name.removeprefix("DEFINE_"), UNREAD)
            short = plain_or(call.keywords.get("short_name"))
            names = [f"{dashes}{each}" for each in filter(None, (key, short)) for dashes in ("--", "-")]
            flags.options[key] = Option(names, {"dest": Value(key), "type": Value(Name(kind))})
            py.journal.store(flags, key, default if kind != UNREAD or default.data is None else one_of([default], spot))
            return Value(Flag(key, {"of": Value(flags)}))
        if name != "run" or call.named("main", "argv").keys() != {"main"}:
            return None
        switches = {key for key, each in flags.options.items() if each.keywords["type"].data == Name(SWITCH)}
        spelt = {f"--{no}{key}": f"--{key}={not no}" for key in switches for no in ("", "no")}
        given = self._project.words(py)
        self._project.take(each for each in given if each.data in spelt)
        words = [each._replace(data=spelt.get(each.data, each.data)) for each in given]
        options = [
            Option(names, keywords | {"default": flags.fields.get(key, NONE)})
            for key, (names, keywords) in flags.options.items()
        ]
        values, left = _parsed(py, self._project, options, words, spot)
        if any(str(each.data).startswith("--flagfile") for each in left):
            values = {key: in_doubt(each, *left) for key, each in values.items()}
        for key, value in values.items():
            py.journal.store(flags, key, value)
        py.call(call.first("main"), Call([Value(Items([self._project.argv[0], *left]))], {}, spot))
        return NONE

    def _fire(self, py: Machine, component: Value, words: list[Value], spot: Spot) -> Value:
        data = component.data
        if isinstance(data, Function | Partial | Class):
            made, left = self._fire_call(py, component, words, spot)
            if isinstance(data, Class) and (left or member_of(data.ancestors, "__call__")):
                return self._fire(py, made, left, spot)
            self._project.taken -= {(each.data, each.spot) for each in left}
            return made
        name = words[0].data.replace("-", "_") if words and isinstance(words[0].data, str) else ""
        if isinstance(data, Table) and name and (member := data.get(words[0].data) or data.get(name)):
            return self._fire(py, member, words[1:], spot)
        if isinstance(data, Thing) and name.isidentifier() and not name.startswith("_"):
            return self._fire(py, py.attribute(component, name, spot), words[1:], spot)
        self._project.required |= {} if words else {"command": None}
        py.escape([component], spot)
        return one_of([component])

    def _fire_call(self, py: Machine, callee: Value, words: list[Value], spot: Spot) -> tuple[Value, list[Value]]:
        """As fire.core._ParseKeywordArgs and _ParseArgs. Returns the result, and the words that are left."""
        data, bound = callee.data, 0
        if isinstance(data, Class):
            data, bound = (member_of(data.ancestors, "__init__") or callee).data, 1
        elif isinstance(data, Partial):
            data, bound = data.callee.data, len(data.arguments)
        signature = data.node.args if isinstance(data, Function) else None
        names = [name for name, *_ in _parameters(data)][bound:] if signature else []
        names = list(record_fields(data)) if isinstance(data, Class) else names
        keywords, plain, left, pending = dict[str, Value](), list[Value](), list[Value](), list(words)
        while pending:
            word = pending.pop(0)
            if not isinstance(word.data, str) or word.data in ("-", "--"):
                rest = any_number_of([word], word.spot or spot)
                keywords = {key: in_doubt(each, word) for key, each in keywords.items()} | {REST: rest}
            elif not _FIRE_FLAG.match(word.data):
                plain.append(word)
            else:
                key, equals, text = word.data.lstrip("-").partition("=")
                is_switch = not equals and (not pending or bool(_FIRE_FLAG.match(str(pending[0].data))))
                value = (
                    after_equals(word, text) if equals else word._replace(data="True") if is_switch else pending.pop(0)
                )
                key, takes_any = key.replace("-", "_"), bool(signature and signature.kwarg)
                starting = [each for each in names if each[0] == key]
                if key not in names and is_switch and key.startswith("no") and (takes_any or key[2:] in names):
                    key, value = key[2:], word._replace(data="False")
                elif key not in names and not takes_any and len(starting) == 1:
                    key = starting[0]
                if key in names or takes_any:
                    keywords[key] = _fire_value(value)
                else:
                    left += [word] if equals or is_switch else [word, value]
        ordered = names[: len(names) - len(signature.kwonlyargs)] if signature else names
        for name in (each for each in ordered if each not in keywords):
            if plain and not isinstance(callee.data, Class):
                keywords[name] = _fire_value(plain.pop(0))
            elif signature and name not in data.defaults and REST not in keywords:
                self._project.required[f"--{name}"] = None
        extra = [any_number_of(plain, spot)] if plain and signature and signature.vararg else []
        return py.call(callee, Call(extra, keywords, spot)), [*([] if extra else plain), *left]

    def _tyro(self, py: Machine, call: Call) -> Value | None:
        """A nested dataclass keeps its default, and a word for one of its fields is left over."""
        target, spot, options = call.first("f"), call.spot, list[Option]()
        declared: Sequence[tuple[str, ast.expr | None, Value | None]]
        if isinstance(target.data, Class) and target.data.is_record and not target.data.imported:
            declared = [(name, hint, default_of(py, each, spot)) for name, hint, each in own_fields(target.data)]
        elif isinstance(target.data, Function):
            declared = list(_parameters(target.data))
        else:
            return None
        for name, annotation, default in declared:
            kind, spellings = _kind(annotation, default), dict.fromkeys((name.replace("_", "-"), name))
            is_switch = (
                default and isinstance(default.data, bool) and (not annotation or ast.unparse(annotation) == "bool")
            )
            names = [f"--{each}/--no-{each}" if is_switch else f"--{each}" for each in spellings]
            options += _options(names, name, default, kind, {})
        values, _ = _parsed(py, self._project, options, self._project.words(py), spot)
        given = {key: each._replace(data=Unknown()) if each.data == "None" else each for key, each in values.items()}
        return py.call(target, Call([], given, spot))
