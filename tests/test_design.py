"""The rules of CONTRIBUTING.md that a program can check."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from vramfit.options.objectives import OBJECTIVES

SOURCE = Path(__file__).parents[1] / "src" / "vramfit"
NAMES = {*OBJECTIVES, *(path.parent.name for path in SOURCE.glob("trainers/*/rules.py"))}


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


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_modules_import_each_other(folder, imports):
    """lint-imports rules out a circle between folders. A CycleError names the modules of one within a folder."""
    inside = {module: imported for module, imported in imports.items() if module.split(".")[1:2] == [folder]}
    assert f"vramfit.{folder}" in TopologicalSorter(inside).static_order()


def test_no_folder_is_crowded():
    folders = [path.parent for path in SOURCE.rglob("__init__.py")]
    assert [folder.name for folder in folders if len(list(folder.glob("*.py"))) > 22] == []


def files_naming(pattern, within="", outside=None):
    """Comments count."""
    paths = (path.relative_to(SOURCE) for path in (SOURCE / within).rglob("*.py"))
    return sorted(
        path.as_posix()
        for path in paths
        if not (outside and path.is_relative_to(outside))
        and re.search(pattern, (SOURCE / path).read_text(encoding="utf-8"), re.IGNORECASE)
    )


def test_an_option_of_few_trainers_is_named_in_few_files():
    found = files_naming("tiled_mlp", outside="trainers")
    assert 0 < len(found) <= 5, found


def test_the_script_reader_names_no_trainer_with_a_command_or_a_loader_of_its_own():
    assert files_naming("axolotl|llama.?factory|unsloth", within="readers/scripts") == []


def test_unsloth_is_named_in_few_files_outside_its_folder():
    found = files_naming("unsloth", outside="trainers/unsloth")
    assert 0 < len(found) <= 10, found
