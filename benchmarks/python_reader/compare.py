"""Runs a program in several worlds, reads it, and compares."""

import ast
import copy
import io
import random
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from vramfit.readers.scripts.python.interpreter import Interpreter
from vramfit.readers.scripts.python.machine import Library
from vramfit.readers.scripts.python.paths import Followed, every_path
from vramfit.readers.scripts.source import Source
from vramfit.readers.scripts.values import NONE, earliest, fork_of, held_by, real

WORLDS = 6
UNKNOWN = object()


class Outside:
    """Does to its arguments whatever unknown code could, now and whenever it is called again."""

    def __init__(self, seed):
        self.chance, self.kept, self.is_busy = random.Random(seed), [], False

    def number(self):
        self.use()
        return self.chance.choice((0, 5, 13, 100))

    def flag(self):
        return self.number() > 5

    def key(self):
        return "xyz"[self.number() % 3]

    def numbers(self):
        return [self.number() for _ in range(self.number() % 3)]

    def mapping(self):
        return {self.key(): self.number() for _ in range(self.number() % 3)}

    def risky(self):
        if self.flag():
            raise ValueError

    def keep(self, *things):
        self.kept += things

    def same(self, thing):
        return thing

    def register(self, function):
        return function

    def use(self, *things):
        if not self.is_busy:
            self.is_busy = True
            try:
                for each in (*things, *self.kept):
                    self._change(each, 0)
            finally:
                self.is_busy = False
        return self.chance.choice((6, 7))

    def _change(self, thing, depth):
        if self.chance.random() < 0.3 or depth > 3:
            return
        if callable(thing):
            thing()
        elif isinstance(thing, dict | list | tuple):
            members = list(thing.values() if isinstance(thing, dict) else thing)
            for each in members:
                self._change(each, depth + 1)
            if not isinstance(thing, tuple) and all(isinstance(each, int) for each in members):
                thing.update({self.key(): 99}) if isinstance(thing, dict) else thing.insert(0, 99)
        elif hasattr(thing, "__dict__"):
            setattr(thing, self.key(), 98)


def really_run(text, world):
    """Each value that was recorded, with its site. An exception only ends the run."""
    records = []

    def record(site, value):
        if len(records) > 200:
            raise SystemExit
        records.append((site, copy.deepcopy(value)))

    modules = {"outside": Outside(world), "stand_in": SimpleNamespace(record=record)}
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(_stack()) + 24)
    with patch.dict(sys.modules, modules), redirect_stdout(io.StringIO()), suppress(Exception, SystemExit):
        try:
            exec(compile(text, "program", "exec"), {"__name__": __name__})
        finally:
            sys.setrecursionlimit(limit)
    return records


def _stack():
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


class Recording(Library):
    def call(self, py, dotted, call):
        if dotted != "stand_in.record":
            return None
        site, value = call.arguments
        try:
            py.events.append((site.data, real(value), None))
        except ValueError:
            py.events.append((site.data, UNKNOWN, fork_of([value, *held_by(value.data)])))
        return NONE


def read(text):
    source, module = Source(Path("program.py"), text), ast.parse(text)

    def once(choices):
        py = Interpreter(source, Recording(), choices)
        py.run(source, module)
        py.finish()
        return Followed(py.events, earliest(*(fork for *_, fork in py.events)), py.steps)

    return [(site, value) for events in every_path(once) for site, value, _ in events]


class Outcome(NamedTuple):
    known: int  # values that really ran, at sites where the reader had nothing unknown
    unknown: int
    wrong: list  # those that the reader did not allow for


def compare(text):
    reported = read(text)
    open_sites = {site for site, value in reported if value is UNKNOWN}
    ran = {repr(each): each for world in range(WORLDS) for each in really_run(text, world)}.values()
    closed = [each for each in ran if each[0] not in open_sites]
    sites = {site for site, _ in ran}
    return Outcome(len(sites - open_sites), len(sites & open_sites), [each for each in closed if each not in reported])
