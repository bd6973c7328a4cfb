"""Fingerprints of the upstream code that mirrors.yaml lists, and the vramfit files to revisit when they differ."""

import ast
import hashlib
import re
from functools import cache
from pathlib import Path

import yaml

MIRRORS = yaml.safe_load(Path(__file__).with_name("mirrors.yaml").read_text(encoding="utf-8"))
_LOGGING = re.compile(r"logger\.\w+|(warnings\.)?warn|print")


class _WithoutProse(ast.NodeTransformer):
    """Drops what is reworded in every release and allocates nothing: docstrings, annotations and messages."""

    def visit_Expr(self, node):
        is_logged = isinstance(node.value, ast.Call) and _LOGGING.fullmatch(ast.unparse(node.value.func))
        return None if is_logged or isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Raise(self, node):
        return ast.Raise(node.exc.func if isinstance(node.exc, ast.Call) else node.exc, None)

    def visit_arg(self, node):
        return ast.arg(node.arg, None)

    def visit_FunctionDef(self, node):
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node):
        node.annotation = ast.Constant(None)
        return self.generic_visit(node)

    def visit_keyword(self, node):
        is_help = node.arg == "metadata" and isinstance(node.value, ast.Dict)
        return None if is_help else self.generic_visit(node)


@cache
def _module(path):
    return _WithoutProse().visit(ast.parse(path.read_bytes() if path.exists() else ""))


def _definitions(scope, name):
    """There can be several, such as one for each kind of device under an `if`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            if name in map(ast.unparse, getattr(node, "targets", None) or [node.target]):
                yield node
        else:
            yield from _definitions(node, name)


def fingerprint(folder, mirrored):
    """Of `path::Class.method` in the source under `folder`. None if it is not there."""
    path, name = mirrored.split("::")
    nodes = [_module(Path(folder, path))]
    for part in name.split("."):
        nodes = [found for node in nodes for found in _definitions(node, part)]
    return hashlib.sha256("".join(map(ast.dump, nodes)).encode()).hexdigest()[:12] if nodes else None


def mirrored_by(package):
    """Each vramfit file, with the upstream code that it follows."""
    return {
        file: [f"{path}::{name}" for path, names in sources.items() for name in names.split()]
        for file, sources in MIRRORS[package].items()
    }


def fingerprints(package, folder):
    return {each: fingerprint(folder, each) for listed in mirrored_by(package).values() for each in listed}


def to_revisit(package, old, new):
    """Each vramfit file whose upstream code differs between two releases' fingerprints, with what happened to it."""

    def outcome(each):
        if old[each] is None:
            return "is new" if new[each] else "is in neither release"
        return "is gone" if new[each] is None else "changed" if old[each] != new[each] else None

    found = {
        file: [f"{each} {outcome(each)}" for each in listed if each in old and outcome(each)]
        for file, listed in mirrored_by(package).items()
    }
    return {file: changes for file, changes in found.items() if changes}
