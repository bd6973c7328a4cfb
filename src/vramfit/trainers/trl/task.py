"""Moved to `trl.tasks`."""

from vramfit.trainers.trl.tasks import SFT_LOSS_TYPES, SUBCOMMAND

__all__ = ["SFT_LOSS_TYPES", "SUBCOMMAND"]
