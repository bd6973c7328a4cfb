"""Imports. The project's own modules are followed like the script; all else is known by its name."""

import ast
import sys
from os.path import abspath
from pathlib import Path

from vramfit.readers.scripts.python.expressions import STARRED, bind
from vramfit.readers.scripts.python.machine import Machine, pushed
from vramfit.readers.scripts.source import Source, Spot, parse_module
from vramfit.readers.scripts.values import REST, Name, Scope, Unknown, Value, plain_or


class Modules:
    def __init__(self, py: Machine) -> None:
        self._py = py
        self._loaded: dict[Path, Scope] = {}
        self._sources: dict[Scope, Source] = {}

    def _own(self, dotted: str, level: int, spot: Spot) -> Scope | None:
        """The project's module of this name, after its packages."""
        py, parent, scope = self._py, None, None
        parts = dotted.split(".")
        for count, name in enumerate(parts, 1):
            if (source := py.library.module(py, ".".join(parts[:count]), level)) is None:
                return None
            scope = self._loaded.get(source.path) or self._load(source, ".".join(parts[:count]), spot)
            if parent and name not in parent.fields:
                parent.fields[name] = Value(scope)
            parent = scope
        return scope

    def _load(self, source: Source, name: str, spot: Spot) -> Scope:
        py = self._py
        scope = self._loaded[source.path] = Scope(
            "module", {"__name__": Value(name), "__file__": Value(abspath(source.path))}
        )
        if (module := parse_module(source)) is None:
            scope.fields[REST] = Value(Unknown(origin=name, is_optional=True), spot)
            return scope
        with py.within(scope, source), pushed(py.path, spot):
            py.block(module.body)
        return scope

    def _outside(self, dotted: str) -> Value:
        py = self._py
        is_there = dotted.partition(".")[0] in sys.stdlib_module_names or py.library.is_installed(py, dotted)
        if is_there is None:
            py.may_raise()
        elif not is_there:
            py.fail_or_unknown("ModuleNotFoundError")
        return py.imported(dotted)

    def plain_import(self, py: Machine, node: ast.Import) -> None:
        for each in node.names:
            root, spot = each.name.partition(".")[0], py.spot(node)
            whole = Value(own) if (own := self._own(each.name, 0, spot)) else self._outside(each.name)
            top = Value(own) if (own := self._own(root, 0, spot)) else py.imported(root)
            bind(py, each.asname or root, whole if each.asname else top)

    def from_import(self, py: Machine, node: ast.ImportFrom) -> None:
        module, spot = node.module or "", py.spot(node)
        own = self._own(module, node.level, spot)
        for each in node.names:
            dotted = f"{module}.{each.name}".lstrip(".")
            if each.name == "*":
                self._import_all(own, module, spot)
            elif own and each.name in own.fields:
                bind(py, each.asname or each.name, own.fields[each.name])
            elif inner := self._own(dotted, node.level, spot):
                bind(py, each.asname or each.name, Value(inner))
            elif own or node.level:
                py.may_raise()
                bind(py, each.asname or each.name, py.attribute(Value(own or Unknown()), each.name, spot))
            else:
                bind(py, each.asname or each.name, self._outside(dotted))

    def _import_all(self, own: Scope | None, module: str, spot: Spot) -> None:
        py = self._py
        if own is not None:
            listed = plain_or(own.fields.get("__all__"))
            for name, value in list(own.fields.items()):
                if name != REST and (name in listed if isinstance(listed, list) else not name.startswith("_")):
                    bind(py, name, value)
            if REST not in own.fields and (listed or "__all__" not in own.fields):
                return
        elif self._outside(module) and (
            module.partition(".")[0] in sys.stdlib_module_names or py.library.is_known(module)
        ):
            if module.partition(".")[0] not in sys.stdlib_module_names:
                bind(py, STARRED, Value(Name(module)))
            return
        py.forget(py.scope, spot)
        py.gaps.setdefault(f"from {module} import *", spot)
