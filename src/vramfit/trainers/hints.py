"""Names our option to whoever types a trainer's word for it."""

from collections.abc import Collection
from functools import cache

from vramfit.options.aliases import meant
from vramfit.trainers import options_by_key


@cache
def _options_by_word() -> dict[str, str]:
    from vramfit.trainers.python.keywords import options_by_keyword

    return options_by_keyword() | options_by_key()


def option_meant(name: str, known: Collection[str], cutoff: float = 0.8) -> str | None:
    return meant(name, known, cutoff, _options_by_word())
