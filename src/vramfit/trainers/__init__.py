"""One folder for each trainer.

`rules.py` has its defaults, casts and refusals. One with a config format adds `keys.py`, whose table reads and writes
its files, `data.py`, and an .ini file that sorts all its other keys. One that pins libraries adds `releases.txt`.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vramfit.trainers.common.config_format import ConfigFormat
    from vramfit.trainers.record import Trainer

CONFIG_FORMATS = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/keys.py")))


@cache
def trainer_named(name: str) -> "Trainer":
    trainer: Trainer = import_module(f"vramfit.trainers.{name}.rules").TRAINER
    return trainer


def config_format_named(name: str) -> "ConfigFormat":
    config_format: ConfigFormat = import_module(f"vramfit.trainers.{name}.keys").CONFIG_FORMAT
    return config_format


@cache
def options_by_key() -> dict[str, str]:
    """Every trainer's word for an option, to name the right one to whoever types it."""
    tables = (import_module(f"vramfit.trainers.{name}.keys").KEYS for name in CONFIG_FORMATS)
    return {
        key.name.rpartition(".")[2]: option
        for table in tables
        for option, key in table.items()
        if key.name and not key.of
    }
