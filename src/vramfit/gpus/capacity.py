"""How much memory a run may use: simulated, from the card table, or measured."""

from dataclasses import dataclass
from typing import Literal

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
