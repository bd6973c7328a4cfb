"""The architectures that a spec can hold: one entry for each of transformers' model types."""

from vramfit.models.families import encoder_decoders, encoders, experts, gpt, llama
from vramfit.models.families.family import Config, Family
from vramfit.models.families.llama import MULTIMODAL, SIGLIP

FAMILIES = llama.FAMILIES | gpt.FAMILIES | experts.FAMILIES | encoders.FAMILIES | encoder_decoders.FAMILIES

__all__ = ["FAMILIES", "MULTIMODAL", "SIGLIP", "Config", "Family"]
