"""Moved to `common.rows`."""

from vramfit.trainers.common.rows import read_images

__all__ = ["read_images"]
