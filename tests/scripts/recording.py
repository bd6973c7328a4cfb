"""Reads a small project, or really runs it, and gives what it hands to `record`."""

import ast
import copy
import io
import os
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from pprint import pformat
from textwrap import dedent
from types import SimpleNamespace
from unittest.mock import patch

from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.python.interpreter import Interpreter
from vramfit.readers.scripts.python.libraries import Libraries
from vramfit.readers.scripts.python.machine import Library
from vramfit.readers.scripts.source import Source, Spot
from vramfit.readers.scripts.surroundings.libraries import Surroundings
from vramfit.readers.scripts.values import NONE, Value, real

UNKNOWN = "<unknown>"


class Recording(Library):
    def call(self, py, dotted, call):
        if dotted != "stand_in.record":
            return None
        for value in call.arguments:
            try:
                py.events.append((real(value), value))
            except ValueError:
                py.events.append((UNKNOWN, value))
        return NONE


def write(files, script="train.py"):
    """Into the working directory. The script can call `record`."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("from stand_in import record\n" * (name == script) + dedent(text))


def read(words=(), script="train.py", environment=None, **circumstances):
    command, given = Source(Path("the command"), " ".join(map(str, words))), []
    for word in words:
        start = given[-1].spot.span[1] + 1 if given else 0
        spot = Spot(command, (start, start + len(str(word))))
        given.append(Value(word, spot, spot))
    variables = {name: Value(each) for name, each in (environment or {}).items()}
    source = Source(Path(script), Path(script).read_text())
    world = Surroundings(source.path, Circumstances(None, words=given, environment=variables, **circumstances))
    py = Interpreter(source, Libraries(Recording(), world), {})
    py.run(source, ast.parse(source.text))
    py.finish()
    return SimpleNamespace(
        values=[each for each, _ in py.events], places=[each.spot for _, each in py.events], world=world, gaps=py.gaps
    )


def run(words=(), script="train.py", environment=None):
    """Empty if it fails."""
    records, folder, here = [], os.path.abspath(Path(script).parent), os.getcwd()
    sys.modules["stand_in"] = SimpleNamespace(record=lambda *values: records.extend(copy.deepcopy(values)))
    with (
        patch.object(sys, "argv", [script, *words]),
        patch.object(sys, "path", [folder, *sys.path]),
        patch.object(sys, "dont_write_bytecode", True),
        patch.dict(os.environ, environment or {}),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        try:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        except (Exception, SystemExit) as error:
            if getattr(error, "code", 1):
                records.clear()
    os.chdir(here)
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), repr(vars(module).get("__path__"))] if module else []
        if name == "stand_in" or any(here in str(each) for each in places):
            del sys.modules[name]
    sys.path_importer_cache.clear()
    return records


def compare(cases):
    """Each case writes its files and gives its words. Returns how many values ran, and how many of them were read."""
    ran = known = 0
    for words in cases:
        if expected := run(words):
            found = read(words).values
            shown = f"{Path('train.py').read_text()}\n{words}\n{found}\n{expected}"
            assert len(found) == len(expected), shown
            for one, other in zip(found, expected, strict=True):
                assert one == UNKNOWN or pformat(one) == pformat(other), shown
            ran, known = ran + len(expected), known + sum(each != UNKNOWN for each in found)
    return ran, known
