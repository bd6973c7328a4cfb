"""Bash's expansions, in its order: braces, parameters, arithmetic and commands, splitting, and file names."""

import glob
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from vramfit.readers.scripts.shell.arithmetic import calculate
from vramfit.readers.scripts.shell.files import Files
from vramfit.readers.scripts.shell.state import GAP, MANY, MOST_CHARACTERS, MOST_WORDS, Variable, Word, is_known
from vramfit.readers.scripts.shell.syntax import Code, closing, masked

_SPECIAL = re.compile(r"""(?s)\\.|\$\(\(|\$[({\['"]|[<>]\(|['"`]|\$(?:[A-Za-z_]\w*|[\d@*#?$!-])""")
_PARAMETER = re.compile(
    r"(?s)([#!](?=.))?([A-Za-z_]\w*|\d+|[@*#?$!-])(?:\[(.*?)\](?!\]))?(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)"
)
_BRACES = re.compile(r"\{(?:(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.-?(\d{1,9}))?|([^{}]*,[^{}]*)|[a-zA-Z]\.\.[a-zA-Z])\}")
_HOLDS_OPTIONS = re.compile(r"(?i)args|opts|options|flags|extra")
_MOST_MATCHED = 400  # characters of a text in which a pattern is searched
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
QUOTED, LITERAL, EXPANDED, BREAK = range(4)  # a break lies between two members of an array


class Piece(NamedTuple):
    word: Word
    kind: int


def unescaped(text: str) -> str:
    return re.sub(r"(?s)\\(.)", lambda found: _ESCAPES.get(found[1], GAP), text)


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_known(text + pattern) else None


def _pattern(pieces: Sequence[Piece]) -> str:
    """For fnmatch, which has no classes of characters and no extended patterns."""
    if any(each.kind != QUOTED and re.search(r"\[:|[?*+@!]\(|\\", each.word.text) for each in pieces):
        return GAP
    return "".join(glob.escape(w.text) if kind == QUOTED else w.text.replace("[^", "[!") for w, kind in pieces)


def _without(text: str, operator: str, pattern: str) -> str:
    cuts = range(len(text) + 1)[:: 1 if operator in ("#", "%%") else -1]
    if operator[0] == "#":
        return next((text[at:] for at in cuts if fnmatchcase(text[:at], pattern)), text)
    return next((text[:at] for at in cuts if fnmatchcase(text[at:], pattern)), text)


def _replaced(text: str, operator: str, pattern: str, new: str) -> str:
    if operator in ("/#", "/%"):
        rest = _without(text, operator[1] * 2, pattern)
        return text if rest == text and not fnmatchcase("", pattern) else new + rest if "#" in operator else rest + new
    if not text:
        return new if pattern and fnmatchcase("", pattern) else ""
    done, at, longest = "", 0, len(text) if "*" in pattern else len(pattern)
    while at < len(text):
        ends = range(min(len(text), at + longest), at, -1)
        end = next((end for end in ends if fnmatchcase(text[at:end], pattern)), None)
        if end and operator == "/":
            return text[:at] + new + text[end:]
        done, at = done + (new if end else text[at]), end or at + 1
    return done


def _braced(code: Code) -> list[Code]:
    if "{" not in code.text or not (found := _BRACES.search(shown := masked(code))):
        return [code]
    if "{" in shown[: found.start()] or not (found[1] or found[4]):
        return [code.derived(MANY)]
    if found[4]:
        commas = [found.start(), *(at for at in range(*found.span()) if shown[at] == ","), found.end() - 1]
        members = [code.text[start + 1 : commas[at + 1]] for at, start in enumerate(commas[:-1])]
    else:
        first, last, step = int(found[1]), int(found[2]), int(found[3] or 1) or 1
        width = max(len(found[1]), len(found[2])) * any(
            re.match(r"-?0\d", each) is not None for each in found.group(1, 2)
        )
        numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
        members = [f"{each:0{width}}" for each in numbers[: MOST_WORDS + 1]]
    tails = _braced(code.part(found.end()))
    if len(members) * len(tails) > MOST_WORDS:
        return [code.derived(MANY)]
    return [code.derived(code.text[: found.start()] + each + tail.text) for each in members for tail in tails]


def _whole(pieces: Sequence[Piece], code: Code) -> Word:
    """A variable that is all of a word, or all of an option's value, keeps the place where it was set."""
    parts = [each.word for each in pieces if each.word.text]
    text = "".join(each.text for each in parts)
    is_one = len(parts) == 1 or (len(parts) == 2 and parts[0].text.endswith("=") and is_known(parts[0].text))
    guesses = [each.text if is_known(each.text) else each.guess for each in parts]
    guess = None if is_known(text) or None in guesses else "".join(filter(None, guesses))
    spot = (is_one and parts[-1].spot) or code.place
    return Word(text if len(text) <= MOST_CHARACTERS else MANY, spot, code.place, guess)


class Expander:
    def __init__(self, files: Files, output_of: Callable[[Code], str]) -> None:
        self.files, self.state, self.output_of = files, files.state, output_of
        self.is_testing = False  # in a condition, a variable that was never set is taken to be empty
        self.skipped: set[str] = set()  # names that only a branch which was not taken sets

    def text(self, code: Code) -> Word:
        """As in an assignment: one word, whatever it holds."""
        return _whole(self.pieces(code), code)

    def document(self, code: Code) -> str:
        return _whole(self.pieces(code, "$`\\\n"), code).text

    def pattern(self, code: Code) -> str:
        return _pattern(self.pieces(code))

    def number(self, code: Code) -> int | None:
        return calculate(_whole(self.pieces(code, ""), code).text.replace('"', ""), self.state, code.place)

    def words(self, codes: Sequence[Code]) -> list[Word]:
        words: list[Word] = []
        for code in (each for written in codes for each in _braced(written)):
            fields = self._fields(self.pieces(code))
            self.state.spend(len(fields) // 4, code.place)
            for field in fields:
                word = _whole(field, code)
                words += self._files(word._replace(spot=code.place) if fields[1:] else word, field)
        return words

    def _files(self, word: Word, field: Sequence[Piece]) -> list[Word]:
        bare = "".join(each.word.text for each in field if each.kind != QUOTED)
        if not is_known(word.text):
            word = word._replace(may_vanish=all(each.kind != QUOTED for each in field) and not word.text.strip(GAP))
            is_one = MANY not in bare and word.text != MANY
            return [word._replace(text=word.text.replace(MANY, GAP)) if is_one else word]
        if (
            not re.search(r"[*?]|\[.*\]", bare)
            or word.text.startswith("-")
            or self.state.tables["shell"].get("no_glob")
        ):
            return [word]
        names = sorted(islice(self.files.matching(_pattern(field)), MOST_WORDS + 1))
        if len(names) > MOST_WORDS or (not names and "*" in bare):  # they may be there when the script runs
            return [word._replace(text=word.text.replace("*", MANY))]
        return [word._replace(text=each) for each in names] or [word]

    def _fields(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        separators, fields = self.state.text("IFS", " \t\n"), [list[Piece]()]
        for piece in pieces:
            if piece.kind == BREAK:
                fields.append([])
            elif piece.kind != EXPANDED:
                fields[-1].append(piece)
            elif not is_known(separators):
                fields[-1].append(Piece(piece.word.blurred(MANY), EXPANDED))
            else:
                for at, part in enumerate(split(piece.word.text, separators)):
                    if at % 2:
                        fields[-1] += [Piece(Word(""), QUOTED)] if part.strip() else []
                        fields.append([])
                    elif part:
                        is_whole = part == piece.word.text
                        fields[-1].append(piece if is_whole else Piece(Word(part), EXPANDED))
        return [each for each in fields if each]

    def pieces(self, code: Code, escapes: str | None = None) -> list[Piece]:
        """`escapes` are what a backslash escapes, within quotation marks."""
        text, at, pieces, is_quoted = code.text, 0, list[Piece](), escapes is not None
        plain, expanded = (QUOTED, QUOTED) if is_quoted else (LITERAL, EXPANDED)
        if not is_quoted and re.match(r"~(/|$)", text):
            pieces, at = [Piece(Word(self.state.text("HOME")), QUOTED)], 1
        while found := _SPECIAL.search(text, at):
            mark, start = found[0], found.start()
            pieces += [Piece(Word(text[at:start]), plain)] if start > at else []
            at = found.end()
            if mark[0] == "\\":
                escaped = mark if escapes is not None and mark[1] not in escapes else mark[1].strip("\n")
                pieces += [Piece(Word(escaped), QUOTED)] if escaped else []
            elif is_quoted and (mark[-1] in "'\"" or mark[0] in "<>"):
                pieces.append(Piece(Word(mark), QUOTED))
            elif mark == "$[":
                at = text.find("]", at) + 1 or len(text)
                pieces.append(Piece(self._counted(code.part(start + 2, at - 1), code), expanded))
            elif mark[-1] not in "({'\"`":
                pieces += self._parameter(code.part(start + 1, at), code.part(start, at), is_quoted)
            else:
                at = closing(code, start + (mark in ('$"', "<(", ">(")))
                pieces += self._enclosed(mark, code.part(start, at), is_quoted)
        self.state.spend(1 + sum(len(each.word.text) for each in pieces) // 2000, code.place)
        return pieces + ([Piece(Word(text[at:]), plain)] if at < len(text) else [])

    def _counted(self, expression: Code, whole: Code) -> Word:
        number = self.number(expression)
        return Word(GAP if number is None else str(number), whole.place)

    def _enclosed(self, mark: str, whole: Code, is_quoted: bool) -> list[Piece]:
        inner, kind = whole.part(len(mark), -1), QUOTED if is_quoted else EXPANDED
        if mark[-1] == "'":
            return [Piece(Word(inner.text if mark == "'" else unescaped(inner.text)), QUOTED)]
        if mark[-1] == '"':
            return self.pieces(inner, '$`"\\\n') if inner.text else [Piece(Word(""), QUOTED)]
        if mark == "${":
            return self._parameter(inner, whole, is_quoted)
        if mark == "$((" and inner.text.endswith(")"):
            return [Piece(self._counted(inner.part(0, -1), whole), kind)]
        inner = whole.part(2, -1) if mark == "$((" else inner
        if mark == "`" and "\\" in inner.text:
            inner = inner.derived(re.sub(r"\\([$`\\])", r"\1", inner.text))
        output = self.output_of(inner).rstrip("\n")
        return [Piece(Word(GAP if mark[0] in "<>" else output, whole.place), kind)]

    def _assume(self, name: str) -> None:
        self.state.assumed.pop(name, None)
        self.state.assumed[name] = None

    def _members(self, name: str, index: Code | None) -> Sequence[Word] | None:
        """None if it comes from outside the script."""
        if name == "?":
            return [Word(GAP if self.state["status"] in (None, 1) else "0")]
        if name == "PWD":
            return [Word(self.files.working_folder())]
        is_argument = name in "@*" or (name.isdecimal() and name != "0")
        variable = self.state.variable("@" if is_argument else name)
        if (words := variable.words) is None:
            return None
        if name in "@*" or (index and index.text in ("@", "*")):
            return [Word(MANY)] if len(variable.keys) > 1 else words  # bash orders keys by their hashes
        at = int(name[:9]) - 1 if is_argument else self.position(variable, index)
        if variable.is_open and (at is None or not 0 <= at < (variable.texts or ()).index(MANY)):
            return [words[0] if len(words) == 1 and not index and not is_argument else Word(GAP)]
        if at is None or (at and len(words) == 1 and words[0].text == GAP and not is_argument):
            return [Word(GAP)]
        return [words[at]] if -len(words) <= at < len(words) else []

    def position(self, variable: Variable, index: Code | None) -> int | None:
        if "A" not in variable.flags:
            return self.number(index) if index else 0
        key = self.text(index).text if index else "0"
        return (*variable.keys, key).index(key) if is_known(key) and not variable.is_open else None

    def _parameter(self, inner: Code, whole: Code, is_quoted: bool) -> list[Piece]:
        kind, found = QUOTED if is_quoted else EXPANDED, _PARAMETER.match(inner.text)
        unknown = [Piece(Word(GAP, whole.place), kind)]
        if not found:
            return unknown
        prefix, name, operator, rest = found[1], found[2], found[4], inner.part(found.end())
        index = None if found[3] is None else inner.part(*found.span(3))
        if name == "#":
            prefix, name = "#", "@"
        spread = name if name in "@*" else found[3] if found[3] in ("@", "*") else ""
        if prefix == "!" and not spread:
            name, index = (self._members(name, index) or [Word(GAP)])[0].text, None
            if not re.fullmatch(r"\w+", name):
                return unknown
        members = self._members(name, index)
        if operator.lstrip(":") in ("-", "=", "+", "?"):
            if (chosen := self._default(name, members, operator, rest, whole, is_quoted)) is not None:
                return chosen
        elif members is None and (name in "@*" or self.is_testing or name in self.skipped):
            members = []
            if name not in "@*" or self.is_testing:
                self._assume(name)
        if members is None:
            return [Piece(Word(MANY if _HOLDS_OPTIONS.search(name) else GAP, whole.place), kind)]
        members = self._changed(members if spread else members or [Word("")], prefix, operator, rest, name, spread)
        if spread == "*" and is_quoted:
            members = [Word(self.state.text("IFS", " ")[:1].join(each.text for each in members))]
        pieces = [each for word in members for each in (Piece(Word(" "), BREAK), Piece(word, kind))]
        return pieces[1:]

    def _default(
        self, name: str, members: Sequence[Word] | None, operator: str, rest: Code, whole: Code, is_quoted: bool
    ) -> list[Piece] | None:
        """None where the variable's own value stands."""
        kind, text = QUOTED if is_quoted else EXPANDED, " ".join(each.text for each in members or ())
        if operator[-1] == "?":
            return None
        if members is None:
            self._assume(name)
        is_open = bool(text) and not text.strip(GAP + MANY)
        is_set = bool(text) if operator[0] == ":" else bool(members)
        if not is_open and is_set != (operator[-1] == "+"):
            return None if is_set else [Piece(Word(""), kind)]
        if is_quoted and "'" not in rest.text:
            pieces = [Piece(each.word, BREAK if each.kind == BREAK else QUOTED) for each in self.pieces(rest)]
        else:
            pieces = self.pieces(rest, '$`"\\\n}' if is_quoted else None)
        pieces = [Piece(word, EXPANDED if each == LITERAL else each) for word, each in pieces]
        word = _whole(pieces, whole)
        if is_open:
            word = word.blurred(MANY if re.search(rf"\s|^-|{MANY}", word.text + text) else GAP)
        if operator[-1] == "=":
            self.state.store(name, [word])
        is_one = is_open or operator[-1] == "=" or not pieces or (len(pieces) == 1 and pieces[0].kind == kind)
        return [Piece(word, kind)] if is_one else pieces

    def _changed(
        self, members: Sequence[Word], prefix: str | None, operator: str, rest: Code, name: str, spread: str
    ) -> Sequence[Word]:
        is_open = bool(spread) and any(each.text == MANY for each in members)
        if prefix == "#":
            is_counted = (
                not is_open and [each.text for each in members] != [GAP] if spread else is_known(members[0].text)
            )
            return [Word(str(len(members if spread else members[0].text)) if is_counted else GAP)]
        if prefix == "!" and spread:
            keys = self.state.variable(name).keys or map(str, range(len(members)))
            return [Word(MANY)] if is_open else [Word(each) for each in keys]
        if operator == ":":
            if not spread:
                cut = self._slice(rest, len(members[0].text)) if is_known(members[0].text) else None
                return [Word(members[0].text[cut] if cut else GAP)]
            members = [Word(self.state.text("0")), *members] if name in "@*" else members
            return members[cut] if not is_open and (cut := self._slice(rest, len(members))) else [Word(MANY)]
        if not operator or operator[-1] in "-=+?":
            return members
        return [Word(self._edited(each.text, operator, rest)) for each in members]

    def _slice(self, rest: Code, size: int) -> slice | None:
        cut = masked(rest).find(":")
        start, length = (
            (self.number(rest), size) if cut < 0 else map(self.number, (rest.part(0, cut), rest.part(cut + 1)))
        )
        if start is None or length is None or start < -size:
            return None
        start += size * (start < 0)
        return slice(start, length if length < 0 else start + length)

    def _edited(self, text: str, operator: str, rest: Code) -> str:
        cut = masked(rest).find("/", operator == "//") if operator[0] == "/" else -1
        pattern = self.pattern(rest if cut < 0 else rest.part(0, cut))
        new = "" if cut < 0 else self.text(rest.part(cut + 1)).text
        if not is_known(text + pattern) or len(text) > _MOST_MATCHED or "&" in new or (operator[0] in "^," and pattern):
            return MANY if MANY in text or " " in text else GAP
        if operator[0] in "^,":
            end = len(text) if operator[1:] else 1
            return (text[:end].upper() if operator[0] == "^" else text[:end].lower()) + text[end:]
        self.state.spend(len(text) ** (2 if operator[0] == "/" and "*" in pattern else 1) // 40, rest.place)
        return _replaced(text, operator, pattern, new) if operator[0] == "/" else _without(text, operator, pattern)


def split(text: str, separators: str) -> list[str]:
    """The fields, with what parts them in between."""
    blanks = "".join(each for each in separators if each in " \t\n")
    others = re.escape("".join(each for each in separators if each not in blanks))
    around = f"[{blanks}]*" if blanks else ""
    forms = ([f"{around}[{others}]{around}"] if others else []) + ([f"[{blanks}]+"] if blanks else [])
    return re.split(f"({'|'.join(forms)})", text) if forms else [text]
