"""Moved to `trl.keys`."""

from vramfit.trainers.trl.keys import DIALECT

__all__ = ["DIALECT"]
