"""The fused attention kernels: what each returns, saves and borrows. Tensors here are (B, S, H, D)."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from vramfit.memory.lifetimes import keep_alive
from vramfit.run.job import Job
from vramfit.run.kernels import MASKED_KERNELS, sdpa_kernel
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.patching import Patches
from vramfit.trace.fake.storage import DTYPES, rename
from vramfit.units import round_up

FP32 = torch.float32
_MASK_ALIGNMENT = 8


def install(device: Device, patches: Patches, job: Job) -> None:
    patches.composite("aten::scaled_dot_product_attention", partial(_sdpa, device, job))
    if job.run.attention in MASKED_KERNELS and find_spec("transformers.integrations.sdpa_attention"):
        # Whoever forces this kernel has to repeat the key-value heads for it.
        patches.set(import_module("transformers.integrations.sdpa_attention"), "use_gqa_in_sdpa", lambda *_: False)


def _sdpa(
    device: Device,
    job: Job,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """scaled_dot_product_attention in attention.cpp."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"attention got a {query.dtype} query, a {key.dtype} key and a {value.dtype} value")
    dtype = next(name for name, each in DTYPES.items() if each == query.dtype)
    grouped = query.dim() == 4 and key.shape[1] != query.shape[1]
    facts = {"masked": mask is not None, "grouped": grouped, "dropout": dropout > 0}
    facts["learned_mask"] = mask is not None and mask.requires_grad
    facts["uneven"] = value.shape[-1] != query.shape[-1]
    kernel = sdpa_kernel(job, dtype, query.shape[-1], **facts) if query.dim() == 4 else "math"
    if mask is not None and mask.dtype == torch.bool:
        mask = device.new("attention mask, as numbers", mask.shape, query.dtype, "activations")
    if kernel == "math":
        device.adds_in_place = True  # the mask, to the scores
        try:
            math = torch.ops.aten._scaled_dot_product_attention_math
            return math(query, key, value, mask, dropout, is_causal, **options)[0]
        finally:
            device.adds_in_place = False
    if kernel == "efficient" and mask is not None and any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        length = mask.shape[-1]  # pad_bias
        mask = torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]
    head_size = value.shape[-1]
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    if kernel == "flash" and head_size % 8:
        inputs = [torch.nn.functional.pad(each, (0, -head_size % 8)) for each in inputs]
    output = FusedAttention.apply(device, kernel, 0, *inputs, mask).transpose(1, 2)
    return output if output.shape[-1] == head_size else output[..., :head_size]


def _like(tensor: torch.Tensor, label: str, category: str) -> torch.Tensor:
    result = torch.empty_like(tensor)
    rename(result, label, category)
    return result


class FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """`sequences` is 0 unless they are packed into one row, as flash-attn's varlen kernel takes them."""

    @staticmethod
    def forward(ctx: Any, device: Device, kernel: str, sequences: int, *inputs: Any) -> torch.Tensor:
        query, _, value, _ = inputs
        B, S, H, _ = query.shape
        shape = B, S, H, value.shape[-1]
        if kernel == "efficient" or shape != query.shape:
            output = device.new("attention output", shape, query.dtype, "activations")
        else:
            output = _like(query, "attention output", "activations")
        rows = round_up(S, 32) if kernel == "efficient" else S
        needs_statistics = kernel == "flash" or any(ctx.needs_input_grad)
        statistics = device.new("attention log-sum-exp", (B, H, rows * needs_statistics), FP32, "activations")
        if kernel == "efficient" and shape[-1] > 128 and query.dtype != FP32:  # kNeedsOutputAccumulatorBuffer
            device.new("attention output accumulator", shape, FP32)
        ctx.save_for_backward(*inputs, output, statistics)
        ctx.facts = device, kernel, sequences
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        device, kernel, sequences = ctx.facts
        *inputs, mask, output, _ = ctx.saved_tensors
        dense = [] if kernel == "cudnn" else [gradient.contiguous()]
        if kernel == "flash":
            dense.append(output.contiguous())
        labels = [f"gradient of the attention {name}" for name in ("queries", "keys", "values")]
        gradients = [
            device.new(label, each.shape, each.dtype, "gradients")
            if kernel == "efficient"
            else _like(each, label, "gradients")
            for label, each in zip(labels, inputs, strict=True)
        ]
        mask_gradient = None
        if ctx.needs_input_grad[-1]:  # a learned bias
            B, S, H, _ = output.shape
            shape = B, H, S, inputs[1].shape[1]
            mask_gradient = device.new("gradient of the attention bias", shape, mask.dtype, "gradients")
        with keep_alive([device.new(*each) for each in _backward_scratch(device, kernel, sequences, *inputs)]):
            return None, None, None, *gradients, mask_gradient


def _backward_scratch(
    device: Device, kernel: str, sequences: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
    B, S, H, D = query.shape
    sums, accumulator = "attention row sums", "attention query-gradient accumulator"
    if kernel == "efficient":  # attention_backward.cu and kernel_backward.h
        if query.dtype == FP32:  # the row sums come from a separate product
            device.new("attention output times its gradient", (B, S, H, value.shape[-1]), FP32)
        block = 128 if 64 < D <= 128 and query.dtype != FP32 else 64
        scratch = [(sums, (B, H, S), FP32), (accumulator, (B, H, round_up(S, block), round_up(D, 64)), FP32)]
        if D > 128 and query.dtype != FP32:  # kNeedsAccumGradK and kNeedsAccumGradV
            shape = 2, B, H, round_up(key.shape[1], 64), round_up(D, 128)
            scratch.append(("attention key- and value-gradient accumulators", shape, FP32))
        return scratch
    if kernel == "flash":  # mha_bwd and mha_varlen_bwd in flash_api.cpp
        S, D = S + 128 * sequences if sequences else round_up(S, 128), round_up(D, 32 if D <= 128 else 64)
    scratch = [(sums, (B, H, S), FP32), (accumulator, (B, S, H, D), FP32)]
    if key.shape[2] != H:
        label = "attention key or value gradient, for every head"
        scratch += [(label, (B, each.shape[1], H, each.shape[3]), each.dtype) for each in (key, value)]
    return scratch
