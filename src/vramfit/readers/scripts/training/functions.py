"""The reward, metric and formatting functions that a trainer calls, and which of them need following."""

import ast
import re
from collections.abc import Iterator

from vramfit.readers.scripts.python.machine import Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.script import Script, Tracked
from vramfit.readers.scripts.training.settings import Settings
from vramfit.readers.scripts.values import Class, Function, Instance, Name, Partial, Scope, Value, held_by, reached

_ON_THE_CARD = re.compile(r"(?i)from_pretrained|pipeline|transformer|encoder|cuda|device|^evaluate$|bert|llm|^load")
_MOST_NODES = 400  # following a reward that plays a game would use up the steps


def follow_or_skip(py: Machine, function: Value, spot: Spot) -> list[Function]:
    """Decided by what it names, and what those name. Returns the code that is skipped, and could change a variable."""
    named = list(_named_by(function))
    code = [each for each in named if isinstance(each, Function)]
    nodes = [node for each in code for node in ast.walk(each.node)]
    words = {getattr(node, field, None) or "" for node in nodes for field in ("id", "attr", "module")}
    words |= {node.name for node in nodes if isinstance(node, ast.alias)}
    words |= {each.dotted.partition(".")[0] for each in named if isinstance(each, Name)}
    decides_memory = any(isinstance(each, Tracked | Settings) and not isinstance(each, Script) for each in named)
    has_state = any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes)
    has_state |= any(not isinstance(each, Function | Partial | Name | Class | Foreign) for each in named)
    if decides_memory or any(map(_ON_THE_CARD.search, words)) or (has_state and len(nodes) <= _MOST_NODES):
        py.call_back(function, spot)
        return []
    return code if has_state else []


def _named_by(function: Value) -> Iterator[object]:
    pending, seen = list(reached([function])), set[object]()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        yield each
        kind = each.of if isinstance(each, Instance) else each
        pending += [*reached(held_by(each)), *getattr(kind, "ancestors", ())]
        if isinstance(each, Function):
            names = {node.id for node in ast.walk(each.node) if isinstance(node, ast.Name)}
            values = [scope.fields[name] for scope in _outwards(each.scope) for name in names if name in scope.fields]
            pending += reached([*each.defaults.values(), *values])
            pending += [value.data for value in values if isinstance(value.data, Name)]


def _outwards(scope: Scope | None) -> Iterator[Scope]:
    while scope:
        yield scope
        scope = scope.outer
