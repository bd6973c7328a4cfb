"""The rules of CONTRIBUTING.md that a program can check."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

from vramfit.options.objectives import OBJECTIVES

SOURCE = Path(__file__).parents[1] / "src" / "vramfit"
NAMES = {*OBJECTIVES, *(path.parent.name for path in SOURCE.glob("trainers/*/habits.py"))}


def compared_names(code):
    """The lines on which something called `trainer` or `task` is compared with one's name."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Compare | ast.Match)
        and any(word in ast.unparse(getattr(node, "subject", node)) for word in ("trainer", "task", "objective"))
        and any(isinstance(each, ast.Constant) and each.value in NAMES for each in ast.walk(node))
    ]


@pytest.mark.parametrize("code", ["run.task == 'dpo'", "job.trainer.name in ('trl', 'axolotl')"])
def test_a_comparison_is_found(code):
    assert compared_names(code) == [1]


@pytest.mark.parametrize("folder", ["peak_model", "trace", "memory", "run", "cluster"])
def test_no_engine_compares_a_trainers_or_a_tasks_name(folder):
    found = {path.name: compared_names(path.read_text(encoding="utf-8")) for path in (SOURCE / folder).rglob("*.py")}
    assert found and {name: lines for name, lines in found.items() if lines} == {}


@pytest.fixture(scope="module")
def imports():
    """Those inside functions and those for type checking count too."""
    graph = grimp.build_graph("vramfit", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


FOLDERS = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
KNOWN_CIRCLE = pytest.mark.xfail(raises=CycleError, strict=True)


@pytest.mark.parametrize(
    "folder", [pytest.param(name, marks=KNOWN_CIRCLE if name == "readers" else ()) for name in FOLDERS]
)
def test_no_modules_import_each_other(folder, imports):
    """lint-imports rules out a circle between folders. A CycleError names the modules of one within a folder."""
    inside = {module: imported for module, imported in imports.items() if module.split(".")[1:2] == [folder]}
    assert f"vramfit.{folder}" in TopologicalSorter(inside).static_order()


def test_no_folder_is_crowded():
    folders = [path.parent for path in SOURCE.rglob("__init__.py")]
    assert [folder.name for folder in folders if len(list(folder.glob("*.py"))) > 22] == []
