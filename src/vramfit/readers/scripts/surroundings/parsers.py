"""A script's command line. The real argparse decides which word goes to which of the script's declarations."""

import argparse
import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from vramfit.documents.document import parse_document, read_document
from vramfit.documents.yaml_text import unquoted_value
from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.python.journal import merged
from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.python.objects import library_part
from vramfit.readers.scripts.python.operators import joined
from vramfit.readers.scripts.python.standard import iterated
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.surroundings.disk import lines_in
from vramfit.readers.scripts.surroundings.project import Project
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Instance,
    Items,
    Name,
    Table,
    Thing,
    Unknown,
    Value,
    any_number_of,
    fork_of,
    is_optional,
    one_of,
    plain_or,
    present,
    reached,
    wrapped,
)

_LISTS = ("lora_target_modules", "lora_modules_to_save", "lora_target_parameters", "reward_funcs")
# The trainers' options that need no value, so that the next word may be another option. A test has the real ones.
STANDS_ALONE = re.compile(
    r"(do|use|no|disable|enable|ignore|skip|load|overwrite|remove|restore|sync|mask|cast|precompute|predict|shuffle)_\w+"
    r"|\w*(packing|streaming|_only(_loss|_model)?|_on_(start|each_node)|_full_eval|_checkpointing|_offloading)|[bft][fp](16|32)"
    r"|dataloader_(drop_last|in_order|p(ersistent_workers|in_memory))|ddp_(broadcast|find|static)\w+|eval_(do|use)_\w+"
    r"|log_(completions|multimodal|unique_prompts)|logging_(first_step|nan_inf_filter)|hub_(always_push|private_repo)"
    r"|vllm_(enable_sleep_mode|importance_sampling_correction)|auto_find_batch_size|average_tokens_across_devices"
    r"|batch_eval_metrics|ds3_gather_for_generation|full_determinism|greater_is_better|padding_free|prediction_loss_only"
    r"|push_to_hub|sortish_sampler|torch_compile|trust_remote_code|group_by_length|plot_loss"
)
_SWITCHES = {"store_true": True, "store_false": False}
_WITHOUT_VALUE = (*_SWITCHES, "store_const", "append_const", "count", "help", "version", "BooleanOptionalAction")
_ACTIONS = (*_WITHOUT_VALUE, "store", "append", "extend", "parsers", "by_spelling")
_CONSTANTS = {"REMAINDER": "...", "OPTIONAL": "?", "ZERO_OR_MORE": "*", "ONE_OR_MORE": "+", "SUPPRESS": "==SUPPRESS=="}
_ONLY_PRINTS = ("print_help", "print_usage", "format_help", "format_usage")
_INNER_METHODS = re.compile(r"parse_known_args|convert_arg_line_to_args|_(parse|get|match|read|add)_.*")


def typed(word: Value) -> Value:
    """A number, a switch or JSON where the word spells one."""
    if not isinstance(text := word.data, str):
        return word
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return wrapped(json.loads(text), word.spot)._replace(site=word.site)
    if re.fullmatch(r"\d{1,9}(\.\d*)?[eE]-?\d{1,2}", text):
        return word._replace(data=float(text))
    is_text = text.lower() in ("", "no", "yes", "on", "off")
    return word if is_text else word._replace(data=None if text == "None" else unquoted_value(text))


def split_options(words: Sequence[Value]) -> dict[str, tuple[Value, list[Value]]]:
    """Each option's own word and those after it, by its name. What comes before any is under the empty name."""
    last: list[Value] = []
    found, name = {"": (NONE, last)}, ""
    for word in words:
        option = re.fullmatch(r"(?s)--?([A-Za-z][\w.-]*)(=(.*))?", word.data) if isinstance(word.data, str) else None
        if option:
            found[name := option[1].replace("-", "_")] = (word, last := [])
            last += [after_equals(word, option[3])] if option[2] else []
        elif isinstance(word.data, Unknown) and (last or not name):  # it could hold further options
            found[REST] = (word, [word])
        elif isinstance(word.data, Unknown) and STANDS_ALONE.fullmatch(name):  # the switch's value, or further options
            found[REST] = (word, [word])
            last.append(word)
        else:
            last.append(word)
    return found


def after_equals(word: Value, text: str) -> Value:
    spot = word.site
    if spot and "=" in spot.text:
        spot = Spot(spot.source, (spot.span[0] + spot.text.index("=") + 1, spot.span[1]))
    return Value(text, word.spot if word.spot != word.site else spot, spot)


def options_of(words: Sequence[Value]) -> dict[str, Value]:
    """Where nothing says what type each has."""
    found = {}
    for name, (word, values) in split_options(words).items():
        if name.startswith("no_") and not values and name != "no_cuda":
            found[name.removeprefix("no_")] = word._replace(data=False)
        elif name and (values[1:] or (values and name in _LISTS)):
            found[name] = _as_list(values)
        elif name:
            found[name] = typed(values[0]) if values else word._replace(data=True)
    return found


def _as_list(values: list[Value]) -> Value:
    first, last = values[0].site, values[-1].site
    spot = first and last and Spot(first.source, (first.span[0], last.span[1]))
    return Value(Items(values), spot, spot)


def config_file(name: Value, circumstances: Circumstances) -> dict[str, Value]:
    """A YAML or JSON file's values, each with its line. If the file's text is unknown, `REST` is among them."""
    path = circumstances.find(name.data) if isinstance(name.data, str) else None
    if path is None:
        place = f"{name.spot.place}: " if name.spot else ""
        written = name.data if isinstance(name.data, str) else name.spot.text if name.spot else "the config"
        raise VramfitError(f"{place}cannot find {written[:200]}. Check it from the folder that it is launched in.")
    text = circumstances.last_text(path) if path in circumstances.texts else None
    if text is None and circumstances.is_unknown(path):
        raise VramfitError(
            f"The script makes {path} in a way that is not followed. Make it first, and check that file."
        )
    document = read_document(path) if text is None else parse_document(path, text)
    source, entries = Source(path, document.text), document.root.entries
    spots = {key: Spot(source, (node.start, node.end)) for key, (_, node) in entries.items()}
    values = {key: wrapped(value, spots.get(key, spots.get("<<"))) for key, value in document.values.items()}
    return values | ({REST: name._replace(data=Unknown())} if circumstances.is_unknown(path) else {})


def in_doubt(value: Value | None, *causes: Value) -> Value:
    """It stands only if the causes, which are unknown, leave it alone. None is an entry that may be absent."""
    values = [*filter(None, [value])]
    spot = next((each.spot for each in (*causes, *values) if each.spot), None)
    unknown = Unknown(value, reached(values), fork_of([*values, *causes]), is_optional=value is None)
    return Value(unknown, spot)


@dataclass(eq=False, repr=False, kw_only=True)
class Argument(Thing):
    """One add_argument, with that call's keywords for fields. Without names, it is one default of set_defaults."""

    names: tuple[str, ...]
    dest: str

    @property
    def action(self) -> str:
        given = self.get("action") or "store"
        name = given.last if isinstance(given, Name) else given
        return name if isinstance(name, str) and name in _ACTIONS else "custom"

    @property
    def is_positional(self) -> bool:
        return bool(self.names) and not self.names[0].startswith("-")

    @property
    def is_required(self) -> bool:
        return self.get("required", self.is_positional and self.get("nargs") not in ("?", "*", "...")) is True


class Use(NamedTuple):
    """An argument on the command line."""

    argument: Argument
    option: Value  # its name in full, at the word that spells it
    values: list[Value]


class _Word(str):
    value: Value


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given = values if isinstance(values, list) else [] if values is None else [values]
        parser.uses.append((self.const, option_string, given))


class _RealParser(argparse.ArgumentParser):
    uses: list[tuple[Argument, str | None, list[str]]]

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def matched(arguments: Sequence[Argument], words: Sequence[Value], abbreviates: bool) -> tuple[list[Use], list[Value]]:
    """The uses in order, and the words that are left. ValueError or ArgumentError where argparse would stop."""
    parser = _RealParser(add_help=False, allow_abbrev=abbreviates, conflict_handler="resolve")
    parser.uses = []
    for each in filter(lambda each: each.names, arguments):
        names = [*each.names]
        names += [f"--no-{name[2:]}" for name in names if name[:2] == "--" and each.action == "BooleanOptionalAction"]
        nargs = 0 if each.action in _WITHOUT_VALUE else each.get("nargs")
        parser.add_argument(*names, action=_Record, nargs=nargs, const=each).required = False
    texts = [_Word(each.data if isinstance(each.data, str) else "?") for each in words]
    for text, word in zip(texts, words, strict=True):
        text.value = word
    left = parser.parse_known_args(texts)[1]

    def spelt(option: str | None) -> Value:
        names = ((each, each.partition("=")[0]) for each in texts[::-1] if option and len(each) > 1)
        found = (each for each, name in names if name == option or name[:2] == option or str(option).startswith(name))
        return next((each.value._replace(data=option) for each in found), Value(option))

    def traced(text: str, option: Value) -> Value:
        return text.value if isinstance(text, _Word) else after_equals(option, text)

    uses = [
        Use(argument, (word := spelt(option)), [traced(each, word) for each in given])
        for argument, option, given in parser.uses
        if option or given or argument.get("nargs") == "..."
    ]
    return uses, [traced(each, NONE) for each in left]


def open_words(words: Sequence[Value], uses: Sequence[Use], left: Sequence[Value]) -> list[Value]:
    """The unknown words that could be further options, and not only the value of one."""
    loose = [*left, *filter(is_optional, words)]
    for use in uses:
        argument, nargs = use.argument, use.argument.get("nargs")
        needs_value = nargs not in ("?", "*") or (
            argument.action == "by_spelling" and not STANDS_ALONE.fullmatch(argument.dest)
        )
        loose += [] if nargs in ("...", argparse.PARSER) else use.values[1:]
        loose += [each for each in use.values[:1] if isinstance(each.data, Unknown) and not needs_value]
    return [each for each in loose if not isinstance(each.data, str)]


def converted(py: Machine, kind: Value | None, word: Value, spot: Spot) -> Value:
    if kind is None or kind.data is None:
        return word
    made = py.call(kind, Call([present(word)], {}, spot))
    is_known = isinstance(word.data, str) and not isinstance(made.data, Unknown)
    return made._replace(spot=word.spot, site=word.site) if is_known or not made.spot else made


@dataclass(eq=False, repr=False, kw_only=True)
class Parser(Foreign):
    """An ArgumentParser. Its fields are its constructor's keywords."""

    project: Project
    declared: Table = field(default_factory=Table)  # an entry is unknown where a branch made it. REST: any others
    commands: Table = field(default_factory=Table)  # the parsers of its subcommands

    def declare(self, py: Machine, names: Sequence[str], keywords: dict[str, Value], spot: Spot) -> Argument:
        first = next((each for each in names if each.startswith("--")), names[0] if names else "")
        usual = first.lstrip("-").replace("-", "_") if first.startswith("-") else first
        dest = str(plain_or(keywords.get("dest")) or usual)
        argument = Argument("argument", dict(keywords), spot, names=tuple(names), dest=dest)
        py.journal.store(self.declared, (spot.source.path, spot.span, *names, dest), Value(argument, spot))
        return argument

    def set_defaults(self, py: Machine, defaults: dict[str, Value], spot: Spot) -> None:
        for name, value in defaults.items():
            self.declare(py, (), {"dest": Value(name), "default": value}, spot)

    def forget(self, py: Machine, cause: Value) -> bool:
        py.journal.store(self.declared, REST, any_number_of([cause], cause.spot))
        for each in reached(self.commands.values()):
            each.forget(py, cause)
        return True

    def assign(self, py: Machine, name: str, value: Value | None, spot: Spot) -> None:
        super().assign(py, name, value, spot)
        if _INNER_METHODS.fullmatch(name):
            self.forget(py, Value(Unknown(), spot))

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        spot = call.spot
        if name == "add_argument":
            return self._add_argument(py, call)
        if name in ("add_argument_group", "add_mutually_exclusive_group"):
            return Value(self)
        if name == "set_defaults":
            self.set_defaults(py, call.keywords, spot)
            return NONE
        if name == "get_default" and isinstance(key := call.first("dest").data, str):
            defaults = self.defaults(py, spot)
            return present(defaults.get(key) or defaults.get(REST) or NONE)
        if name == "add_subparsers":
            keywords = {"dest": Value("<command>"), "action": Value("parsers"), "nargs": Value(argparse.PARSER)}
            self.declare(py, ["command"], keywords | {"required": Value(False)} | call.keywords, spot)
            return Value(self)
        if name == "add_parser" and isinstance(key := call.first("name").data, str):
            inner = made_parser(py, Parser, self.project, call)
            aliases = plain_or(call.keywords.get("aliases"))
            for each in (key, *map(str, aliases if isinstance(aliases, list) else ())):
                py.journal.store(self.commands, each, inner)
            return inner
        if name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
            return self._parse_into(py, name, call)
        if name in ("error", "exit"):
            return py.fail("SystemExit")
        return Value(Unknown(origin="str")) if name in _ONLY_PRINTS else None

    def _add_argument(self, py: Machine, call: Call) -> Value:
        names, keywords = [each.data for each in call.arguments], call.keywords
        shape = [keywords.get(each, NONE) for each in ("dest", "nargs", "action")]
        if (
            not names
            or not all(each and isinstance(each, str) for each in names)
            or not _is_plain(shape)
            or REST in keywords
        ):
            self.forget(py, one_of(call.values, call.spot))
            return one_of([Value(self)])
        return Value(self.declare(py, names, keywords, call.spot))

    def _parse_into(self, py: Machine, name: str, call: Call) -> Value | None:
        named = call.named("args", "namespace")
        holder = library_part(named.get("namespace", NONE).data)
        if REST in named or not (holder is None or type(holder) in (Thing, Instance)):
            return None
        made = Thing("Namespace") if holder is None else holder
        assert isinstance(made, Thing)
        values, left = self.parse(py, self.words_in(py, named.get("args", NONE), call.spot), call.spot, made.fields)
        for key, value in values.items():
            py.journal.store(made, key, value)
        if name == "parse_known_args":
            return Value(Items([Value(made), Value(Items(left))], "tuple"))
        return Value(made)

    def words_in(self, py: Machine, given: Value, spot: Spot) -> list[Value]:
        words = self.project.words(py) if given.data is None else iterated(py, given, spot)
        if not (marks := plain_or(self.fields.get("fromfile_prefix_chars"))):
            return words

        def expanded(word: Value, depth: int) -> Iterator[Value]:
            if not (isinstance(word.data, str) and word.data.startswith(tuple(marks))):
                yield word
                return
            self.project.take([word])
            py.spend(20, spot.at)
            text = self.project.disk.read(py, word._replace(data=word.data[1:])) if depth < 3 else Value(Unknown())
            for line in lines_in(text._replace(spot=text.spot or word.spot)):
                yield from expanded(line, depth + 1)

        return [each for word in words for each in expanded(word, 0)]

    def arguments(self) -> dict[Argument, Value | None]:
        """In order, each with the unknown value on which it depends whether it was declared."""
        found = {
            each: None if value.data is each else value
            for value in self.declared.values()
            for each in reached([value])
            if isinstance(each, Argument)
        }
        return dict(sorted(found.items(), key=lambda pair: pair[0].born))

    def defaults(self, py: Machine, spot: Spot) -> dict[str, Value]:
        found: dict[str, Value] = {}
        declared: set[str] = set()
        for each, condition in self.arguments().items():
            old, value = found.get(each.dest), each.fields.get("default")
            if each.dest == REST and value:
                found = {key: in_doubt(held, value) for key, held in found.items()} | {REST: value}
                continue
            if each.names and (each.dest in declared or each.action in ("help", "version")):
                continue
            declared |= {each.dest} if each.names else set()
            if value is None and (old or REST in found):
                value = old or in_doubt(NONE, found[REST])
            value = value or self.fields.get("argument_default") or Value(_usual_default(each), each.call)
            if value.data != argparse.SUPPRESS:
                value = merged(old, present(value), spot) if is_optional(value) and old else value
                found[each.dest] = merged(old, in_doubt(value, condition), spot) if condition else value
        if rest := self.declared.get(REST):
            found = {key: in_doubt(each, rest) for key, each in found.items()} | {REST: rest}
        return found

    def parse(
        self, py: Machine, words: Sequence[Value], spot: Spot, earlier: dict[str, Value] | None = None
    ) -> tuple[dict[str, Value], list[Value]]:
        """The namespace's entries, and the words that are left. `earlier` are those of a namespace that is given."""
        arguments, defaults = self.arguments(), self.defaults(py, spot)
        py.spend(len(arguments) + len(words), spot.at)
        values, given = defaults | (earlier or {}), dict[str, Use]()
        try:
            uses, left = matched(list(arguments), words, self.get("allow_abbrev", True) is True)
        except (argparse.ArgumentError, TypeError, ValueError) as error:
            py.gaps.setdefault(f"the command line ({error})", spot)
            uses, left = [], [any_number_of(words, spot)]
        loose = open_words(words, uses, left)
        self.project.take(each for each in words if REST in self.declared or loose or not _is_among(each, left))
        for use in uses:
            argument = use.argument
            if argument.action == "parsers":
                left += self._subcommand(py, use, values, spot)
            elif argument.action == "custom":
                _run_action(py, use, values, spot)
            else:
                value, condition = _applied(py, use, values.get(argument.dest), spot), arguments[argument]
                values[argument.dest] = in_doubt(value, condition) if condition else value
            given[argument.dest] = use
        for argument in arguments:
            if argument.names and argument.dest not in given and argument.dest in values:
                is_set = any(not each.names and each.dest in (argument.dest, REST) for each in arguments)
                if values[argument.dest] is defaults.get(argument.dest):
                    values[argument.dest] = self._unused(py, argument, values[argument.dest], spot, is_set or loose)
        if loose:
            later = words[max((at for at, each in enumerate(words) if _is_among(each, loose)), default=len(words)) :]
            stands = {key for key, use in given.items() if use.values and _is_among(use.values[-1], later[1:])}
            values = {key: each if key in stands else in_doubt(each, *loose) for key, each in values.items()}
            values[REST], left = in_doubt(None, *loose), [any_number_of(left, spot)]
        return {key: each for key, each in values.items() if key != "<command>"}, left

    def _unused(self, py: Machine, argument: Argument, default: Value, spot: Spot, may_be_set: object) -> Value:
        if argument.is_required and (default.data is None or not may_be_set) and "default" not in argument.fields:
            self.project.required |= {} if may_be_set else {argument.names[0]: None}
            return Value(Unknown(origin="str"), argument.call)
        if isinstance(default.data, str):  # argparse converts a default that is a text
            return converted(py, argument.fields.get("type"), default, spot)._replace(site=None)
        return default._replace(site=None)

    def _subcommand(self, py: Machine, use: Use, values: dict[str, Value], spot: Spot) -> list[Value]:
        name, *words = use.values
        inner = self.commands.get(name.data, NONE).data
        values[use.argument.dest] = name
        if not isinstance(inner, Parser):
            values |= {key: in_doubt(each, name) for key, each in values.items()} | {REST: in_doubt(None, name)}
            return []
        self.project.taken -= {(each.data, each.spot) for each in words}
        own, left = inner.parse(py, words, spot)
        values |= own
        return left


def _is_plain(values: Sequence[Value]) -> bool:
    return not any(isinstance(each.data, Unknown) for each in values)


def _is_among(word: Value, words: Sequence[Value]) -> bool:
    return any(word is each for each in words)


def _usual_default(argument: Argument) -> object:
    if argument.is_positional and argument.get("nargs") in ("*", "..."):
        return Items()
    return not _SWITCHES[argument.action] if argument.action in _SWITCHES else None


def _given(py: Machine, use: Use, spot: Spot) -> Value:
    argument, kind = use.argument, use.argument.fields.get("type")
    values = [converted(py, kind, each, spot) for each in use.values]
    if argument.get("nargs") not in (None, "?"):
        return _as_list(values) if values else Value(Items(), use.option.spot)
    if values:
        return values[0]
    constant = use.option._replace(data=argument.get("const"))
    return converted(py, kind, constant, spot) if isinstance(constant.data, str) else constant


def _applied(py: Machine, use: Use, old: Value | None, spot: Spot) -> Value:
    """What one of argparse's own actions stores."""
    action, option, before = use.argument.action, use.option, old.data if old else None
    if action in _SWITCHES:
        return option._replace(data=_SWITCHES[action])
    if action == "BooleanOptionalAction":
        return option._replace(data=not option.data.startswith("--no-"))
    if action == "by_spelling":  # of a library's field, whose type is not known
        value = options_of([option, *use.values]).get(use.argument.dest) or one_of(use.values, option.spot)
        is_switch = str(value.data).lower() in ("yes", "no", "y", "n", "t", "f") and "strategy" not in option.data
        return as_switch(value) if is_switch else value
    if action == "count":
        return option._replace(data=(before or 0) + 1 if isinstance(before, int | None) else Unknown())
    value = use.argument.fields.get("const", NONE) if action.endswith("_const") else _given(py, use, spot)
    if action.startswith("store"):
        return value
    added = iterated(py, value, spot) if action == "extend" else [value]
    return value._replace(data=Items(joined(iterated(py, old, spot) if old and before is not None else [], added)))


def _run_action(py: Machine, use: Use, values: dict[str, Value], spot: Spot) -> None:
    """The script's own action could set anything in the namespace."""
    cause = Value(Unknown(), use.argument.call)
    values |= {key: in_doubt(each, cause) for key, each in values.items()} | {REST: in_doubt(None, cause)}
    py.escape([use.argument.fields["action"]], spot)


def made_parser(py: Machine, kind: type[Parser], project: Project, call: Call) -> Value:
    parser = kind("ArgumentParser", dict(call.keywords), call.spot, project=project)
    parents = iterated(py, call.keywords["parents"], call.spot) if "parents" in call.keywords else []
    for each in parents:
        if isinstance(parent := library_part(each.data), Parser):
            parser.declared |= parent.declared
    own = [name for each in call.subclass.of.ancestors for name in each.fields] if call.subclass else []
    is_odd = REST in call.keywords or parser.get("prefix_chars", "-") != "-" or any(map(_INNER_METHODS.fullmatch, own))
    if is_odd or not all(isinstance(library_part(each.data), Parser) for each in parents):
        parser.forget(py, Value(Unknown(), call.spot))
    return Value(parser)


class Parsers(Library):
    def __init__(self, project: Project) -> None:
        self._project = project

    def value(self, py: Machine, dotted: str) -> Value | None:
        constant = _CONSTANTS.get(dotted.removeprefix("argparse.")) if dotted.startswith("argparse.") else None
        return Value(constant) if constant else None

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if dotted == "argparse.ArgumentParser" and not call.receiver:
            return made_parser(py, Parser, self._project, call)
        if dotted == "deepspeed.add_config_arguments" and isinstance(parser := call.first("parser").data, Parser):
            for name in ("--deepspeed", "--deepscale"):
                parser.declare(py, [name], {"action": Value("store_true")}, call.spot)
                parser.declare(py, [f"{name}_config"], {}, call.spot)
            return Value(parser)
        if dotted in ("ast.literal_eval", "distutils.util.strtobool") and isinstance(call.first("").data, str):
            return literal(call.first("")) if dotted == "ast.literal_eval" else as_switch(call.first(""))
        return None


def literal(word: Value, otherwise: Value | None = None) -> Value:
    """The Python literal that a word spells."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return wrapped(ast.literal_eval(word.data), word.spot)._replace(site=word.site)
    return otherwise or Value(Unknown(), word.spot)


def as_switch(word: Value) -> Value:
    if not isinstance(word.data, str):
        return one_of([word], word.spot)
    answers = dict.fromkeys(("yes", "true", "t", "y", "1", "on"), True)
    answers |= dict.fromkeys(("no", "false", "f", "n", "0", "off"), False)
    return word._replace(data=answers.get(word.data.lower(), Unknown()))
