"""One folder for each trainer.

`habits.py` has what it does to a run. One with files of its own adds `dialect.py`, with its table of keys and the way
to its reader and writer, and an .ini file that sorts all its other keys. One that pins libraries adds `releases.txt`.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vramfit.trainers.common.config_format import Dialect
    from vramfit.trainers.record import Trainer

DIALECT_NAMES = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/keys.py")))


@cache
def trainer_named(name: str) -> "Trainer":
    trainer: Trainer = import_module(f"vramfit.trainers.{name}.habits").TRAINER
    return trainer


def dialect_named(name: str) -> "Dialect":
    dialect: Dialect = import_module(f"vramfit.trainers.{name}.keys").DIALECT
    return dialect


@cache
def options_by_key() -> dict[str, str]:
    """Every trainer's word for an option, to name the right one to whoever types it."""
    tables = (import_module(f"vramfit.trainers.{name}.keys").KEYS for name in DIALECT_NAMES)
    return {
        key.name.rpartition(".")[2]: option
        for table in tables
        for option, key in table.items()
        if key.name and not key.of
    }
