"""Find the fine-tuning configurations that fit on a GPU, without the GPU."""

from vramfit.api import estimate, plan
from vramfit.errors import VramfitError
from vramfit.result import Estimate, Plan

__all__ = ["Estimate", "Plan", "VramfitError", "estimate", "plan"]
