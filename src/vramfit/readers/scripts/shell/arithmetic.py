"""Bash's arithmetic on 64-bit integers. None is a number that is not known."""

import operator
import re
from collections.abc import Callable

from vramfit.readers.scripts.shell.state import GAP, State, Word
from vramfit.readers.scripts.source import Spot

_NAME = r"[A-Za-z_]\w*"
_TOKEN = re.compile(rf"{_NAME}|\d[\w#]*|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_LEVELS = (",", "= += -= *= /= %= <<= >>= &= |= ^=", "?", "||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>")
_PRECEDENCE = {each: at for at, level in enumerate((*_LEVELS, "+ -", "* / %", "**")) for each in level.split()}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    **{"^": operator.xor, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    **{"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64, "**": lambda a, b: pow(a, b, 2**64)},
}


def _apply(name: str, a: int | None, b: int | None) -> int | None:
    if a is None or b is None or (name == "**" and b < 0) or (name in "/%" and b == 0):
        return None
    return (_OPERATIONS[name](a, b) + 2**63) % 2**64 - 2**63


def _literal(token: str) -> int:
    base, _, digits = token.rpartition("#")
    return int(digits, int(base) if base else 16 if digits[:2] in ("0x", "0X") else 8 if digits[0] == "0" else 10)


def calculate(text: str, state: State, spot: Spot, depth: int = 0) -> int | None:
    """`text` is already expanded."""
    tokens = _TOKEN.findall(text)
    state.spend(1 + len(tokens) // 8, spot)
    try:
        calculation = _Calculation(tokens[::-1], state, spot, depth)
        number = calculation.expression(0, True) if tokens else 0
        if not calculation.tokens:
            return number
    except (ValueError, IndexError):
        pass
    if re.search(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--", text):
        for name in re.findall(_NAME, text):
            state.forget(name, spot)
    return None


class _Calculation:
    """`runs` says whether a part is evaluated, and is None where that depends on something unknown."""

    def __init__(self, tokens: list[str], state: State, spot: Spot, depth: int) -> None:
        self.tokens, self.state, self.spot, self.depth = tokens, state, spot, depth

    def _takes(self, *tokens: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in tokens else ""

    def _expect(self, token: str) -> None:
        if not self._takes(token):
            raise ValueError

    def _read(self, name: str, index: int | None = 0) -> int | None:
        variable = self.state.variable(name)
        if variable.words is None or variable.is_open or variable.keys or index is None or index < 0 or self.depth > 4:
            return None
        text = variable.words[index].text if index < len(variable.words) else ""
        return calculate(text, self.state, self.spot, self.depth + 1)

    def _assign(self, name: str, number: int | None, runs: bool | None) -> int | None:
        if not re.fullmatch(_NAME, name):
            raise ValueError
        if runs is not False:
            word = Word(str(number) if runs and number is not None else GAP, self.spot)
            self.state.store(name, [word, *(self.state.variable(name).words or ())[1:]])
        return number

    def _operand(self, runs: bool | None) -> int | None:
        token = self.tokens.pop()
        if token == "(":
            number = self.expression(0, runs)
            self._expect(")")
            return number
        if token in ("++", "--"):
            name = self.tokens.pop()
            return self._assign(name, _apply(token[0], self._read(name), 1), runs)
        if token in ("-", "+", "!", "~"):
            return _apply({"!": "==", "~": "^"}.get(token, token), -(token == "~"), self._operand(runs))
        if not re.fullmatch(_NAME, token):
            return None if token == GAP else _apply("+", 0, _literal(token))
        if self._takes("["):
            index = self.expression(0, runs)
            self._expect("]")
            return self._read(token, index)
        number = self._read(token)
        if step := self._takes("++", "--"):
            self._assign(token, _apply(step[0], number, 1), runs)
        return number

    def expression(self, lowest: int, runs: bool | None) -> int | None:
        def only_if(holds: bool | None) -> bool | None:
            return False if runs is False or holds is False else runs and holds

        name = self.tokens[-1] if self.tokens[-2:-1] and _PRECEDENCE.get(self.tokens[-2]) == 1 else ""
        left = self._operand(runs)
        while self.tokens and (level := _PRECEDENCE.get(self.tokens[-1], -1)) >= lowest:
            sign = self.tokens.pop()
            is_true, is_false = (None, None) if left is None else (left != 0, left == 0)
            if level == 1:
                right = self.expression(1, runs)
                left = self._assign(name, right if sign == "=" else _apply(sign[:-1], left, right), runs)
            elif sign == "?":
                first = self.expression(0, only_if(is_true))
                self._expect(":")
                second = self.expression(2, only_if(is_false))
                left = None if left is None else first if left else second
            elif sign in ("&&", "||"):
                goes_on = is_true if sign == "&&" else is_false
                right = self.expression(level + 1, only_if(goes_on))
                left = None if goes_on is None else _apply("!=", right if goes_on else left, 0)
            else:
                right = self.expression(level + (sign != "**"), runs)
                left = right if sign == "," else _apply(sign, left, right)
        return left
