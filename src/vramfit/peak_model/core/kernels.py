"""The fused kernels that a run uses. Where one is off, the layer runs transformers' own ops."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Kernels:
    rms_norm: bool = False
    rotary: bool = False
    gated_product: bool = False  # activation(gate) * up
    experts: bool = False
    lora: bool = False  # a projection or a whole MLP, with its adapters
    fuses_scans: bool = False  # flash-linear-attention's delta rule
    needs_no_mask: bool = False  # attention is told the bounds of the samples
    wide_residual: bool = False
