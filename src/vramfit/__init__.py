"""Find the fine-tuning configurations that fit on a GPU, without the GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from vramfit.errors import DoesNotFit, VramfitError

if TYPE_CHECKING:
    from vramfit.api import check, compare, estimate, plan
    from vramfit.result import Comparison, Estimate, Plan
else:

    def __getattr__(name):
        """Imported on first use, so that --help and tab completion do not wait for the engine."""
        if name not in __all__:
            raise AttributeError(f"module 'vramfit' has no attribute {name!r}")
        return getattr(import_module("vramfit.api" if name.islower() else "vramfit.result"), name)


__all__ = ["Comparison", "DoesNotFit", "Estimate", "Plan", "VramfitError", "check", "compare", "estimate", "plan"]
