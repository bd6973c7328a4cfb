"""How much memory a run may use: simulated, from the card table, or measured."""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from vramfit.errors import VramfitError
from vramfit.gpus.architectures import Architecture, architecture_of
from vramfit.gpus.cards import NOT_ON_A_MAC, Card, find_card, matching_cards
from vramfit.gpus.figures import figure
from vramfit.units import MIB

# Kernels follow an A100's when no card is named.
DEFAULT_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Capacity:
    origin: Literal["simulated", "table", "measured", "none"]
    free_bytes: int | None  # to PyTorch; None without a GPU
    card: str | None = None
    capability: tuple[int, int] = DEFAULT_CAPABILITY
    platform: str | None = None  # known only when measured
    held_by_others_bytes: int = 0
    target: str = ""  # an AMD card's, such as gfx942

    def required_bytes(self) -> int:
        """For a search, which has no answer without a size."""
        if self.free_bytes is not None:
            return self.free_bytes
        remedy = "Name a card with --gpu (see `vramfit gpus`)"
        if sys.platform == "darwin":
            raise VramfitError(f"{NOT_ON_A_MAC} {remedy} to plan for another machine.")
        raise VramfitError(f"No GPU was found. {remedy}, or give a size with --vram, such as 24GiB.")

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.capability, self.target)

    @property
    def communicator_bytes(self) -> int:
        """NCCL's or RCCL's buffers, outside the allocator."""
        return int(figure(self.architecture.runtime.buffers_figure))

    @property
    def most_communicator_bytes(self) -> int:
        return max(self.communicator_bytes, self.architecture.most_channel_mib * MIB)

    @property
    def known_card(self) -> Card | None:
        cards = matching_cards(self.card or "")
        return cards[0] if len(cards) == 1 else None

    @property
    def notes(self) -> list[str]:
        """On a size that came from the table."""
        return [card.note] if self.origin == "table" and (card := self.known_card) and card.note else []

    @property
    def timed_card(self) -> Card | None:
        return card if (card := self.known_card) and card.rates_source else None

    @property
    def has_bf16(self) -> bool:
        """Ampere brought it. Under ROCm, is_bf16_supported is always true, and no capability is below 9.0."""
        return self.capability >= (8, 0)

    @property
    def half_dtype(self) -> str:
        return "bf16" if self.has_bf16 else "fp16"


@lru_cache(maxsize=256)
def capacity_for(gpu: str | None, simulated_bytes: int | None) -> Capacity:
    """With both, the size is the simulated one and the kernels are the card's."""
    if gpu is not None:
        card = find_card(gpu)
        if simulated_bytes is None:
            return Capacity("table", card.free_bytes, card.name, card.capability, target=card.target)
        return Capacity("simulated", simulated_bytes, card.name, card.capability, target=card.target)
    if simulated_bytes is not None:
        return Capacity("simulated", simulated_bytes)

    from vramfit.gpus.driver import host_platform, read_gpu

    reading = read_gpu()
    if reading is None:
        return Capacity("none", None)
    name, capability, free_bytes, held_bytes, target = reading
    return Capacity("measured", free_bytes, name, capability, host_platform(), held_bytes, target)
