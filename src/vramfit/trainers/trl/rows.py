"""Moved to `trl.data`."""

from vramfit.trainers.trl.data import WORDING

__all__ = ["WORDING"]
