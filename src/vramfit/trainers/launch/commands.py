"""The trainers' own commands, from command.py in each one's folder."""

from importlib import import_module
from pathlib import Path

from vramfit.trainers.launch.program import Program

PROGRAMS: tuple[Program, ...] = tuple(
    import_module(f"vramfit.trainers.{path.parent.name}.command").PROGRAM
    for path in sorted(Path(__file__).parents[1].glob("*/command.py"))
)
COMMANDS = tuple(name for each in PROGRAMS for name in each.commands)
