"""Moved to `common.config_format`."""

from vramfit.trainers.common.config_format import Dialect

__all__ = ["Dialect"]
