"""`test`, `[` and `[[`. None is a condition that could go both ways."""

import operator
import re
from collections.abc import Callable, Sequence

from vramfit.readers.scripts.shell.arithmetic import calculate
from vramfit.readers.scripts.shell.state import GAP, MANY, is_known
from vramfit.readers.scripts.shell.syntax import Code
from vramfit.readers.scripts.shell.words import Expander, matches
from vramfit.readers.scripts.source import Spot

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)
# These come with the project. Whether any other file is there depends on the machine, and on earlier runs.
_OF_THE_PROJECT = (".sh", ".env", ".py", ".yaml", ".yml")


def negated(holds: bool | None) -> bool | None:
    return None if holds is None else not holds


def any_of(conditions: Sequence[bool | None]) -> bool | None:
    return True if True in conditions else None if None in conditions else False


def _is_filled(text: str) -> bool | None:
    return None if text and not text.strip(GAP + MANY) else bool(text)


def holds(words: Sequence[str], expander: Expander, spot: Spot) -> bool | None:
    """Of `test`, whose words are already expanded."""
    if any(MANY in each for each in words):
        return None
    return _Condition(words, words.__getitem__, words.__getitem__, expander, spot, ("-o", "-a")).between(0, len(words))


def holds_extended(codes: Sequence[Code], expander: Expander, spot: Spot) -> bool | None:
    """Of `[[`, which expands an operand only when it comes to it."""
    text, pattern = (lambda at: expander.text(codes[at]).text), (lambda at: expander.pattern(codes[at]))
    condition = _Condition([each.text for each in codes], text, pattern, expander, spot, ("||", "&&"))
    return condition.between(0, len(codes))


class _Condition:
    def __init__(
        self,
        tokens: Sequence[str],
        text: Callable[[int], str],
        pattern: Callable[[int], str],
        expander: Expander,
        spot: Spot,
        connectives: tuple[str, str],
    ) -> None:
        self.tokens, self.text, self.pattern, self.expander, self.spot = tokens, text, pattern, expander, spot
        self.connectives, self.is_extended = connectives, connectives[0] == "||"

    def between(self, start: int, end: int) -> bool | None:
        tokens, size = self.tokens, end - start
        if size == 3 and tokens[start + 1] in _BINARY:
            return self._binary(start)
        for connective in self.connectives:
            depth, decides = 0, connective == self.connectives[0]
            for at in range(start, end - 1):
                depth += (tokens[at] == "(") - (tokens[at] == ")")
                if tokens[at] == connective and not depth and at > start:
                    if (left := self.between(start, at)) is decides:
                        return left
                    right = self.between(at + 1, end)
                    return right if left is not None or right is decides else None
        if size > 1 and tokens[start] == "!":
            return negated(self.between(start + 1, end))
        if size > 2 and (tokens[start], tokens[end - 1]) == ("(", ")"):
            return self.between(start + 1, end - 1)
        if size == 2:
            return self._unary(tokens[start], self.text(start + 1))
        return _is_filled(self.text(start)) if size == 1 else None if size else False

    def _unary(self, name: str, text: str) -> bool | None:
        files = self.expander.files
        if name in ("-n", "-z"):
            return _is_filled(text) if name == "-n" else negated(_is_filled(text))
        if name == "-v" and re.fullmatch(r"[A-Za-z_]\w*", text):
            return _is_filled(self.expander.text(Code(f"${{{text}+x}}", self.spot, False)).text)
        if name in ("-f", "-e", "-r") and text.endswith(_OF_THE_PROJECT) and is_known(text):
            return True if is_known(files.read(text)) else None
        return False if not text and name in ("-f", "-e", "-d", "-r", "-s") else None

    def _binary(self, at: int) -> bool | None:
        left, name = self.text(at), self.tokens[at + 1]
        if name in ("=", "==", "!="):
            right = self.pattern(at + 2)
            is_same = matches(left, right) if self.is_extended else left == right if is_known(left + right) else None
            return negated(is_same) if name == "!=" else is_same
        if name == "=~":
            self.expander.state.forget("BASH_REMATCH", self.spot)
            pattern = self.tokens[at + 2]
            is_plain = re.fullmatch(r"\^?(\[[\w.-]+\]\+?|[\w|-]+|\([\w|-]+\))\$?", pattern) and is_known(left)
            return re.search(pattern, left) is not None if is_plain and "\n" not in left else None
        sides = [left, self.text(at + 2)]
        if name not in _NUMERIC or not (self.is_extended or all(re.fullmatch(r" *-?\d{1,18} *", x) for x in sides)):
            return None
        numbers = [calculate(x, self.expander.state, self.spot) if self.is_extended else int(x) for x in sides]
        return None if None in numbers else bool(_NUMERIC[name](*numbers))
