"""Moved to `launch.configs`."""

from vramfit.trainers.launch.configs import Companions, blank_document

__all__ = ["Companions", "blank_document"]
