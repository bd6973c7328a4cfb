"""The table of known cards, and finding one by the name that people or drivers call it."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vramfit.errors import VramfitError, quoted
from vramfit.units import GIB

# The first compute capability of each generation.
_GENERATIONS = {
    (10, 0): "Blackwell",
    (9, 0): "Hopper",
    (8, 9): "Ada",
    (8, 0): "Ampere",
    (7, 5): "Turing",
    (7, 0): "Volta",
    (0, 0): "Pascal",
}
# Brands and form factors, which do not change a card's memory.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|[rg]tx|generation|blackwell|(workstation|server) edition|max-q|pci-?e|sxm\d?|hbm\de?"
)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    total_bytes: int  # what cudaMemGetInfo reports on Linux
    context_bytes: int
    source: str
    context_source: str

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.context_bytes

    @property
    def generation(self) -> str:
        return _generation(self.capability)


@cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as table:
        return list(csv.DictReader(table))


def _capability(row: dict[str, str]) -> tuple[int, int]:
    major, minor = row["capability"].split(".")
    return int(major), int(minor)


def _bytes(gib: str) -> int:
    return round(float(gib) * GIB)


def _generation(capability: tuple[int, int]) -> str:
    return next(name for first, name in _GENERATIONS.items() if capability >= first)


def assumed_context(capability: tuple[int, int]) -> tuple[int, str]:
    """The bytes of a CUDA context that nobody has reported, and where the figure comes from."""
    generation = _generation(capability)
    known = [row for row in _rows() if row["context_gib"]]
    kin = [row for row in known if _generation(_capability(row)) == generation]
    largest = max(_bytes(row["context_gib"]) for row in kin or known)
    return largest, f"assumed: the largest known of any {generation + ' ' if kin else ''}card"


@cache
def all_cards() -> tuple[Card, ...]:
    cards = []
    for row in _rows():
        capability = _capability(row)
        context_bytes, context_source = (
            (_bytes(row["context_gib"]), row["context_source"]) if row["context_gib"] else assumed_context(capability)
        )
        cards.append(
            Card(row["name"], capability, _bytes(row["total_gib"]), context_bytes, row["source"], context_source)
        )
    return tuple(cards)


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _NOISE.sub("", name.lower()[:200]))


def _is_named(card: Card, key: str) -> bool:
    """By its model, with or without the size on the box."""
    model = _key(re.sub(r"\d+GB$", "", card.name))
    size = re.fullmatch(r"([1-9]\d*)(g|gb|gib)?", key.removeprefix(model))
    if size is None or not key.startswith(model):
        return key == model
    # The driver keeps up to a tenth of the advertised size, most of it for error correction.
    return 0.9 * int(size[1]) <= card.total_bytes / GIB <= int(size[1])


def matching_cards(name: str) -> list[Card]:
    key = _key(name)
    return [card for card in all_cards() if _is_named(card, key)]


def find_card(name: str) -> Card:
    cards = matching_cards(name)
    if len(cards) == 1:
        return cards[0]
    if cards:
        raise VramfitError(f"--gpu {quoted(name)} could be {' or '.join(card.name for card in cards)}. Say which.")

    from difflib import get_close_matches

    by_key = {_key(card.name): card.name for card in all_cards()}
    near = get_close_matches(_key(name), by_key)
    hint = f" Did you mean {' or '.join(by_key[key] for key in near)}?" if near else ""
    raise VramfitError(
        f"--gpu {quoted(name)} is not a known card.{hint} `vramfit gpus` lists them; "
        "for another, give its free memory with --test-set-gpu-mem-capacity."
    )
