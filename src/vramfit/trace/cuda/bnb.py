"""bitsandbytes' CUDA kernels, as backends/cuda/ops.py allocates for them. Everything above them is its own code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes
import torch
from bitsandbytes.autograd import _functions

from vramfit.errors import VramfitError
from vramfit.memory.lifetimes import keep_alive
from vramfit.trace.cuda.operators import bound
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.patching import Patches
from vramfit.trace.fake.storage import block_of
from vramfit.trace.loading import CODE_BOOK

FP16, FP32 = torch.float16, torch.float32
_FEWEST_PAGED = 100_000  # elements; Optimizer8bit.get_state_buffer


def install(device: Device, patches: Patches) -> None:
    ops = torch.ops.bitsandbytes
    if not hasattr(ops, "optimizer_update_32bit"):
        raise VramfitError(
            f"bitsandbytes {bitsandbytes.__version__} calls its kernels directly, so it cannot be traced. "
            "Install a newer one, or use --engine model."
        )
    replacements: dict[str, Callable[..., Any]] = {
        "quantize_4bit": _quantize_4bit,
        "quantize_blockwise": _quantize_blockwise,
        "dequantize_4bit": _dequantize_4bit,
        "dequantize_blockwise": _dequantize_blockwise,
        "gemm_4bit": _gemm_4bit,
        "int8_vectorwise_quant": _quantize_rows,
        "int8_vectorwise_dequant": _dequantize_rows,
        "int8_scaled_mm": _scaled_product,
        "int8_mixed_scaled_mm": _mixed_product,
        "optimizer_update_32bit": _update,
        "optimizer_update_8bit_blockwise": _update,
    }
    for name, kernel in replacements.items():
        if hasattr(ops, name):
            patches.composite(f"bitsandbytes::{name}", partial(kernel, device))

    # The CPU has its own int8 training path, its own 4-bit packing, and no paging.
    if hasattr(_functions, "MatMul8bitFp"):
        patches.set(_functions, "MatMul8bitFp", _functions.MatMul8bitLt)
    patches.set(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    # On the CPU alone, peft's dequantize_module_weight moves the weight to where it is, which loses its scales.
    move = bitsandbytes.nn.Int8Params.to
    patches.set(bitsandbytes.nn.Int8Params, "to", lambda *args, **kwargs: _moved(move, *args, **kwargs))
    optimizer = bitsandbytes.optim.optimizer.Optimizer8bit
    patches.set(optimizer, "get_state_buffer", lambda *args, **kwargs: _state_buffer(device, *args, **kwargs))
    patches.set(bitsandbytes.optim.GlobalOptimManager, "_instance", None)
    # The library keeps its code books for the life of the process; each trace starts without them.
    patches.set(bitsandbytes.functional, "name2qmap", {})
    patches.set(bitsandbytes.functional, "create_dynamic_map", partial(_code_book, device))


def _moved(move: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    return weight if weight.dtype == torch.int8 else move(weight, *args, **kwargs)


def _code_book(device: Device, *_: Any, **__: Any) -> torch.Tensor:
    return device.new(CODE_BOOK, (256,), FP32, "weights")


def _state_buffer(device: Device, optimizer: Any, weight: torch.Tensor, dtype: torch.dtype = FP32) -> torch.Tensor:
    state = torch.empty_like(weight, dtype=dtype)
    if optimizer.is_paged and weight.numel() >= _FEWEST_PAGED and (block := block_of(state)):
        block.place = "paged"
    return state


def _update(*_: Any, **__: Any) -> None:
    """The optimizers' kernels work in place."""


def _quantize_4bit(device: Device, weight: Any, blocksize: int, _: str, storage: torch.dtype) -> Any:
    count = weight.numel()
    scales = device.new("4-bit scales", (-(-count // blocksize),), FP32)
    return device.new("4-bit weight", ((count + 1) // (2 * storage.itemsize), 1), storage), scales


def _quantize_blockwise(device: Device, source: Any, _: Any, blocksize: int) -> Any:
    scales = device.new("scales of the 4-bit scales", (-(-source.numel() // blocksize),), FP32)
    return device.new("quantized 4-bit scales", source.shape, torch.uint8), scales


def _dequantize_4bit(device: Device, *args: Any) -> torch.Tensor:
    *_, shape, dtype = args
    return device.new("dequantized weight", shape, dtype)


def _dequantize_blockwise(device: Device, source: Any, *args: Any) -> torch.Tensor:
    return device.new("dequantized 4-bit scales", source.shape, args[-1])


def _gemm_4bit(device: Device, source: Any, _: Any, shape: Any, *args: Any) -> torch.Tensor:
    """_dequant_linear_fallback. Some cards have a kernel for few tokens that needs less. Autocast reaches F.linear."""
    bias, scales = (*args[3:], None, None)[:2]
    with keep_alive(
        [] if scales is None else [device.new("dequantized 4-bit scales", scales.shape, FP32) for _ in range(2)]
    ):
        weight = device.new("dequantized weight", shape, source.dtype)
        with torch.no_grad():
            return torch.nn.functional.linear(source, weight, bias)


def _quantize_rows(device: Device, source: Any, threshold: float = 0.0) -> Any:
    """Which columns hold outliers depends on the data. `_mixed_product` counts the most that there can be."""
    scales = device.new("int8 row scales", (source.numel() // source.shape[-1],), FP32)
    quantized = device.new("int8 input", source.shape, torch.int8)
    if not threshold:
        return quantized, scales, None
    with keep_alive(device.new("magnitudes of an int8 layer's input", source.shape, FP16)):
        device.new("outliers in an int8 layer's input", source.shape, torch.bool)
        return quantized, scales, torch.empty(0, dtype=torch.int64)


def _dequantize_rows(device: Device, source: Any, _: Any) -> torch.Tensor:
    with keep_alive(device.new("dequantized weight", source.shape, FP32)):
        return device.new("dequantized weight", source.shape, FP32)


def _scaled_product(
    device: Device, source: Any, weight: Any, _: Any, __: Any, bias: Any = None, dtype: Any = None
) -> torch.Tensor:
    shape = *source.shape[:-1], weight.shape[0]
    with keep_alive(device.new("int8 product", shape, torch.int32)):
        return torch.empty(shape, dtype=FP16).to(dtype or FP16)


def _mixed_product(device: Device, source: Any, quantized: Any, weight: Any, *_: Any) -> Any:
    """The columns with outliers are multiplied apart, and at worst that is all of them."""
    columns = bound(device, "outlier columns of an int8 layer's input", source.shape, source.dtype)
    copies = [
        bound(device, "outlier columns of an int8 weight", weight.shape, each) for each in (torch.int8, FP32, FP32)
    ]
    bound(device, "int8 product with its outliers", (*source.shape[:-1], weight.shape[0]), source.dtype)
    del copies
    return _scaled_product(device, quantized, weight, None, None, dtype=source.dtype), columns
