"""Several libraries as one. Each is told of everything, and the first that has an answer gives it."""

import ast
from collections.abc import Iterable
from typing import TypeVar

from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.values import Value

Answer = TypeVar("Answer")


def _first(answers: Iterable[Answer | None]) -> Answer | None:
    return next((each for each in answers if each is not None), None)


class Libraries(Library):
    def __init__(self, *parts: Library) -> None:
        self._parts = parts

    def module(self, py: Machine, dotted: str, level: int) -> Source | None:
        return _first(each.module(py, dotted, level) for each in self._parts)

    def is_installed(self, py: Machine, dotted: str) -> bool | None:
        return _first([each.is_installed(py, dotted) for each in self._parts])

    def value(self, py: Machine, dotted: str) -> Value | None:
        return _first(each.value(py, dotted) for each in self._parts)

    def patched(self, py: Machine, dotted: str, value: Value, spot: Spot) -> None:
        for each in self._parts:
            each.patched(py, dotted, value, spot)

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        return _first(each.call(py, dotted, call) for each in self._parts)

    def method(self, py: Machine, owner: Value, name: str, call: Call) -> Value | None:
        return _first(each.method(py, owner, name, call) for each in self._parts)

    def is_known(self, module: str) -> bool:
        return any(each.is_known(module) for each in self._parts)

    def is_harmless(self, dotted: str) -> bool:
        return any(each.is_harmless(dotted) for each in self._parts)

    def escaped(self, py: Machine, values: list[Value]) -> None:
        for each in self._parts:
            each.escaped(py, values)

    def tested(self, py: Machine, test: ast.expr) -> None:
        for each in self._parts:
            each.tested(py, test)

    def assumed(self, py: Machine, test: ast.expr, holds: bool) -> None:
        for each in self._parts:
            each.assumed(py, test, holds)
