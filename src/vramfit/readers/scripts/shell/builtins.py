"""The commands that set variables, and the small utilities whose output a script builds on."""

import os
import re
from collections.abc import Callable, Sequence
from itertools import count

from vramfit.readers.scripts.shell.arithmetic import calculate
from vramfit.readers.scripts.shell.conditions import holds
from vramfit.readers.scripts.shell.state import (
    ABSENT,
    GAP,
    MANY,
    MOST_CHARACTERS,
    MOST_WORDS,
    Variable,
    Word,
    is_known,
    numbered,
)
from vramfit.readers.scripts.shell.syntax import Code, masked
from vramfit.readers.scripts.shell.words import Expander, split, unescaped
from vramfit.readers.scripts.source import Spot

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.*?)\])?(\+?)=")
DECLARATIONS = {"export": "x", "readonly": "r", "local": "", "declare": "", "typeset": ""}
_NAME = re.compile(r"[A-Za-z_]\w*")
_FORMAT = re.compile(r"%(-?\d{0,3})(.)")
Status = int | None  # 0 or 1, for success and failure


def status_of(condition: bool | None) -> Status:
    return None if condition is None else int(not condition)


def _options(words: Sequence[Word], valued: str = "") -> tuple[dict[str, str], list[Word]]:
    options, rest = {}, list(words)
    while rest and re.fullmatch(r"(?s)-[a-zA-Z-].*", rest[0].text):
        if (letters := rest.pop(0).text[1:]) == "-":
            break
        for at, letter in enumerate(letters):
            options[letter] = ""
            if letter in valued:
                options[letter] = letters[at + 1 :] or (rest.pop(0).text if rest else "")
                break
    return options, rest


def _formatted(form: str, arguments: list[str]) -> str:
    def filled(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        text = arguments.pop(0) if arguments else ""
        if found[2] == "d" and re.fullmatch(r"-?[1-9]\d{0,17}|0", text):
            return f"%{found[1]}d" % int(text)
        return f"%{found[1]}s" % text if found[2] == "s" and (is_known(text) or not found[1]) else GAP

    if not is_known(form) or MANY in arguments or any(each[2] not in "sd%" for each in _FORMAT.finditer(form)):
        return GAP
    output = ""
    while len(output) < MOST_CHARACTERS:
        left = len(arguments)
        output += _FORMAT.sub(filled, unescaped(form))
        if len(arguments) in (0, left):
            return output
    return GAP


class Builtins:
    def __init__(self, expander: Expander) -> None:
        self.expander, self.files, self.state = expander, expander.files, expander.state
        self.locals: list[set[str]] = []  # of each function in progress
        self._temporary = count(1)

    def named(self, name: str, words: Sequence[Word]) -> Callable[[list[Word], Spot], Status] | None:
        if name == "xargs" and not all(each.text.startswith("-") for each in words):  # it starts a program
            return None
        name = {"[": "test", ":": "true", "readarray": "mapfile", "readlink": "realpath", "pushd": "cd"}.get(name, name)
        return getattr(self, f"_do_{'cp' if name in ('mv', 'ln', 'rsync') else name}", None)

    def print(self, text: str) -> Status:
        if (before := self.state["output"]) is not None:
            self.state["output"] = before + text if len(before) + len(text) <= 10 * MOST_CHARACTERS else GAP
        return 0 if is_known(text) else None

    def assign(self, code: Code, flags: str = "", declare: Callable[[str], None] = lambda _: None) -> None:
        """`declare` is called between the expansion of the value and its assignment."""
        found = ASSIGNMENT.match(code.text)
        assert found
        name, value = found[1], code.part(found.end())
        if value.text.startswith("(") and value.text.endswith(")"):
            return self._assign_array(name, value.part(1, -1), bool(found[3]), flags, declare)
        word = self.expander.text(value)
        declare(name)
        self._assign_member(name, None if found[2] is None else code.part(*found.span(2)), word, bool(found[3]), flags)

    def _assign_member(self, name: str, index: Code | None, word: Word, appends: bool = False, flags: str = "") -> None:
        before, spot = self.state.variable(name), word.site or word.spot
        assert spot
        words, keys, at = list(before.words or ()), before.keys, self.expander.position(before, index)
        if "n" in before.flags:  # it refers to another variable
            return self.state.forget_all(spot)
        if at is None or not -len(words) <= at <= len(words) or (index and before.is_open):
            return self.state.store(name, [Word(MANY, spot)], flags + "a")
        old = words[at].text if at < len(words) else ""
        if "i" in before.flags + flags:
            number = calculate(f"{old or 0}+({word.text})" if appends else word.text, self.state, spot)
            word = Word(GAP if number is None else str(number), spot)
        elif appends:
            word = Word(old + word.text, spot)
        if at == len(words):
            keys += (self.expander.text(index).text if index else "0",) if "A" in before.flags else ()
            words.append(word)
        words[at] = word
        words += [Word(MANY)] if len(words) == 1 and old == MANY and "a" in before.flags else []
        self.state.store(name, words, flags + ("a" if index and "A" not in before.flags else ""), keys)

    def _assign_array(self, name: str, inner: Code, appends: bool, flags: str, declare: Callable[[str], None]) -> None:
        inner = (
            inner.derived(re.sub(r"(?m)(^|\s)#[^\n]*", "", inner.text)) if re.search(r"(^|\s)#", inner.text) else inner
        )
        shown = masked(inner._replace(text=inner.text.replace("\\\n", "  ")))
        members = [inner.part(*each.span()) for each in re.finditer(r"\S+", shown)]
        keyed = [(each, found) for each in members if (found := re.match(r"\[(.*?)\]=", each.text))]
        words = [] if keyed else self.expander.words(members)
        declare(name)
        before = self.state.variable(name)
        if "n" in before.flags:
            return self.state.forget_all(inner.place)
        is_associative = "A" in before.flags + flags
        if (keyed and len(keyed) < len(members)) or (words and (is_associative or "i" in before.flags + flags)):
            words, keyed = [Word(MANY, inner.place)], []
        kept, keys = (before.words or (), before.keys) if appends else ((), ())
        self.state.store(
            name, [*kept, *numbered(words)], flags.replace("r", "") + ("" if is_associative else "a"), keys
        )
        for each, found in keyed:
            self._assign_member(name, each.part(*found.span(1)), self.expander.text(each.part(found.end())))

    def declare(self, command: str, codes: Sequence[Code]) -> None:
        options = "".join(each.text for each in codes if each.text.startswith(("-", "+")))
        if {*options} & {*"fFp"}:
            return
        unexports = "+x" in options or (command == "export" and "n" in options)
        flags = "" if unexports else DECLARATIONS[command] + "".join(each for each in options if each in "aAilnrux")
        is_local = bool(self.locals) and not DECLARATIONS[command] and "g" not in options

        def declare(name: str) -> None:
            before, slot = self.state.variable(name), (len(self.locals), name)
            if is_local and slot not in self.state.tables["shadowed"]:
                self.locals[-1].add(name)
                self.state.put("shadowed", slot, self.state.tables["variable"].get(name))
                before = Variable((), "x" if "x" in before.flags else "")
            kept = before.flags.replace("x", "") if unexports else before.flags
            self.state.put("variable", name, before._replace(flags=kept + flags.replace("r", "")))

        # Bash expands every word before it assigns any, so `local a=1 b=$a` gives b the earlier a.
        pending: list[tuple[str, Word | None, bool]] = []
        for code in (each for each in codes if not each.text.startswith(("-", "+"))):
            if (found := ASSIGNMENT.match(code.text)) and (found[2] or code.text[found.end() :].startswith("(")):
                self.assign(code, declare=declare)
                pending.append((found[1], None, False))
            elif found:
                pending.append((found[1], self.expander.text(code.part(found.end())), bool(found[3])))
            else:
                for word in self.expander.words([code]):
                    name, equals, text = word.text.partition("=")
                    pending.append((name, word._replace(text=text) if equals else None, False))
        for name, value, appends in pending:
            if not _NAME.fullmatch(name):
                self.state.forget_all(codes[0].place)
                continue
            declare(name)
            if value:
                self._assign_member(name, None, value, appends)
            if "r" in flags:
                self.state.put("variable", name, (now := self.state.variable(name))._replace(flags=now.flags + "r"))

    def _set(self, name: str, words: Sequence[Word], spot: Spot, flags: str = "") -> None:
        if not _NAME.fullmatch(name):
            self.state.forget_all(spot)
        elif flags:
            self.state.store(name, words, flags)
        else:
            self._assign_member(name, None, words[0]._replace(spot=spot))

    def _do_true(self, words: list[Word], spot: Spot) -> Status:
        return 0

    def _do_false(self, words: list[Word], spot: Spot) -> Status:
        return 1

    def _do_test(self, words: list[Word], spot: Spot) -> Status:
        texts = [each.text for each in words]
        return status_of(holds(texts[:-1] if texts[-1:] == ["]"] else texts, self.expander, spot))

    def _do_let(self, words: list[Word], spot: Spot) -> Status:
        numbers = [0, *(calculate(each.text, self.state, spot) for each in words)]
        return None if numbers[-1] is None else status_of(numbers[-1] != 0)

    def _do_unset(self, words: list[Word], spot: Spot) -> Status:
        options, names = _options(words)
        for name in (each.text for each in names):
            if "f" in options:
                self.state.put("function", name, ABSENT)
            elif not (found := _NAME.match(name)) or not is_known(name.partition("[")[0]):
                self.state.forget_all(spot)
            elif found[0] != name:
                self.state.store(found[0], [Word(MANY, spot)])
            elif "r" not in self.state.variable(name).flags:
                self.state.put("variable", name, Variable(()))
        return 0

    def _do_set(self, words: list[Word], spot: Spot) -> Status:
        rest, has_arguments = list(words), False
        while rest and rest[0].text.startswith(("-", "+")) and not has_arguments:
            option = rest.pop(0).text
            long = rest.pop(0).text if option.endswith("o") and rest else ""
            has_arguments = option == "--"
            for letter, name, key in (("a", "allexport", "exports_all"), ("f", "noglob", "no_glob")):
                if letter in option or long == name:
                    self.state[key] = option[0] == "-"
        if rest or has_arguments:
            self.state.store("@", numbered(rest))
        return 0

    def _do_shift(self, words: list[Word], spot: Spot) -> Status:
        arguments, text = self.state.variable("@"), words[0].text if words else "1"
        if not re.fullmatch(r"\d{1,9}", text) or MANY in (arguments.texts or ())[: int(text)]:
            self.state.store("@", [Word(MANY, spot)])
            return None
        if arguments.words is None or int(text) > len(arguments.words):
            return 1
        self.state.store("@", arguments.words[int(text) :])
        return 0

    def _do_getopts(self, words: list[Word], spot: Spot) -> Status:
        if not words[2:] and not self.state.variable("@").words:
            self.state.store("OPTIND", [Word("1")])
            return 1
        for name in ("OPTARG", "OPTIND", *(each.text for each in words[1:2])):
            self._set(name, [Word(GAP)], spot)
        return None

    def _do_read(self, words: list[Word], spot: Spot) -> Status:
        options, rest = _options(words, "adinNptu")
        names = [options["a"]] if "a" in options else [each.text for each in rest] or ["REPLY"]
        line, ending, left = self.state["input"].partition("\n")
        separators = self.state.text("IFS", " \t\n") if rest or "a" in options else ""
        if not is_known(line + separators) or {*options} - {*"rap"} or ("\\" in line and "r" not in options):
            self.state["input"] = GAP
            for name in names:
                self._set(name, [Word(MANY if "a" in options else GAP, spot)], spot, "a" * ("a" in options))
            return None
        self.state["input"] = left
        parts = split(line.strip("".join(each for each in separators if each in " \t")), separators)
        fields = parts[::2] if parts[-1] else parts[:-1:2]
        if "a" in options:
            self._set(names[0], [Word(each, spot) for each in fields], spot, "a")
        for at, name in enumerate(() if "a" in options else names):
            takes_rest = at == len(names) - 1 and len(fields) > len(names)
            self._set(name, [Word("".join(parts[2 * at :] if takes_rest else fields[at : at + 1]))], spot)
        return status_of(bool(ending))

    def _do_mapfile(self, words: list[Word], spot: Spot) -> Status:
        (options, names), text = _options(words, "dnOsuCc"), self.state["input"]
        lines = text.splitlines() if is_known(text) and {*options} == {"t"} else [MANY]
        self._set(names[0].text if names else "MAPFILE", [Word(each, spot) for each in lines], spot, "a")
        self.state["input"] = "" if is_known(text) else GAP
        return 0

    def _do_echo(self, words: list[Word], spot: Spot) -> Status:
        texts, options = [each.text for each in words], ""
        while texts and re.fullmatch(r"-[neE]+", texts[0]):
            options += texts.pop(0)
        self.print((unescaped(" ".join(texts)) if "e" in options else " ".join(texts)) + "\n" * ("n" not in options))
        return 0

    def _do_printf(self, words: list[Word], spot: Spot) -> Status:
        options, rest = _options(words, "v")
        text = _formatted(rest[0].text, [each.text for each in rest[1:]]) if rest else GAP
        if "v" not in options:
            return self.print(text)
        self._set(options["v"], [Word(text)], spot)
        return 0

    def _do_cd(self, words: list[Word], spot: Spot) -> Status:
        rest, before = _options(words)[1], self.state["folders"]
        if rest and rest[0].text == "-":
            return self._do_popd([], spot)
        self.state["earlier folders"] = (
            before,
            self.state["absent folder"],
            self.state.tables["shell"].get("earlier folders"),
        )
        return 0 if self.files.enter(rest[0].text if rest else GAP) else None

    def _do_popd(self, words: list[Word], spot: Spot) -> Status:
        if earlier := self.state.tables["shell"].get("earlier folders"):
            restored = earlier if type(earlier) is tuple else (earlier,) * 3
            self.state["folders"], self.state["absent folder"], self.state["earlier folders"] = restored
        return None

    def _do_pwd(self, words: list[Word], spot: Spot) -> Status:
        return self.print(self.files.working_folder() + "\n")

    def _do_dirname(self, words: list[Word], spot: Spot) -> Status:
        names = [each.text.rstrip("/") or each.text for each in _options(words)[1]]
        folders = ((os.path.dirname(each) or ".") if is_known(os.path.basename(each)) else GAP for each in names)
        return self.print("".join(f"{each}\n" for each in folders))

    def _do_basename(self, words: list[Word], spot: Spot) -> Status:
        options, rest = _options(words)
        name = os.path.basename(rest[0].text.rstrip("/")) if rest and not options else GAP
        suffix = rest[1].text if rest[1:] else ""
        return self.print(f"{name.removesuffix(suffix) or name}\n" if is_known(name + suffix) else GAP)

    def _do_realpath(self, words: list[Word], spot: Spot) -> Status:
        options, rest = _options(words)
        if len(rest) != 1 or {*options} - {*"fem"}:
            return self.print(GAP)
        path = os.path.join(self.files.working_folder(), rest[0].text)
        return self.print((os.path.realpath(path) if is_known(path) else f"{GAP}/{rest[0].text}") + "\n")

    def _do_seq(self, words: list[Word], spot: Spot) -> Status:
        if not re.fullmatch(r"(-?\d{1,9} ){1,3}", "".join(f"{each.text} " for each in words)):
            return self.print(MANY)
        *others, last = (int(each.text) for each in words)
        first, step = (*others, 1, 1)[:2]
        numbers = range(first, last + (1 if step > 0 else -1), step or 1)
        return self.print("".join(f"{each}\n" for each in numbers) if step and len(numbers) <= MOST_WORDS else MANY)

    def _do_expr(self, words: list[Word], spot: Spot) -> Status:
        text = " ".join(each.text for each in words)
        is_plain = re.fullmatch(r"(0|[1-9]\d*)( [-+*/%] (0|[1-9]\d*))+", text)
        number = calculate(text, self.state, spot) if is_plain else None
        self.print(GAP if number is None else f"{number}\n")
        return None

    def _do_tr(self, words: list[Word], spot: Spot) -> Status:
        sets = [unescaped(each.text) for each in words]
        is_plain = [*map(len, sets)] == [1, 1] and is_known("".join(sets) + self.state["input"])
        return self.print(self.state["input"].replace(*sets) if is_plain else GAP)

    def _do_xargs(self, words: list[Word], spot: Spot) -> Status:
        text = self.state["input"]
        return self.print(GAP if words or re.search(r"""['"\\]""", text) else " ".join(text.split()) + "\n")

    def _do_grep(self, words: list[Word], spot: Spot) -> Status:
        """Only as it drops the comments of a file of settings."""
        texts = [each.text for each in words]
        if texts[:2] != ["-v", "^#"] or texts[3:]:
            return self.print(GAP)
        text = self.files.read(texts[2]) if texts[2:] else self.state["input"]
        self.print(re.sub(r"(?m)^#.*\n?", "", text) if is_known(text) else GAP)
        return None

    def _do_wc(self, words: list[Word], spot: Spot) -> Status:
        text = self.state["input"]
        number = {"-l": text.count("\n"), "-w": len(text.split())}.get(" ".join(each.text for each in words))
        return self.print(f"{number}\n" if number is not None and is_known(text) else GAP)

    def _do_cat(self, words: list[Word], spot: Spot) -> Status:
        if self.state["output"] is None:
            return None
        texts = [self.state["input"] if each.text == "-" else self.files.read(each.text) for each in words]
        return self.print("".join(texts or [self.state["input"]]))

    def _do_tee(self, words: list[Word], spot: Spot) -> Status:
        options, names = _options(words)
        for name in names:
            self.files.write(name.text, self.state["input"], appends="a" in options)
        self.print(self.state["input"])
        return None

    def _do_cp(self, words: list[Word], spot: Spot) -> Status:
        self.files.copy([each.text for each in words])
        return None

    def _do_mkdir(self, words: list[Word], spot: Spot) -> Status:
        for each in _options(words, "m")[1]:
            self.files.make_folder(each.text)
        return None

    def _do_mktemp(self, words: list[Word], spot: Spot) -> Status:
        """Any new name serves, as long as the file is found under it again."""
        suffix = re.search(r"(?:XXX|--suffix[= ])(\.\w+)", " ".join(each.text for each in words))
        return self.print(f"/tmp/tmp.XXXXXXXXX{next(self._temporary)}{suffix[1] if suffix else ''}\n")
