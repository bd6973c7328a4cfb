"""Gives CPU autocast the op lists of CUDA's, from autocast_mode.h. The CPU's own ops keep torch's cast cache."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from vramfit.trace.fake.patching import Patches

# Only the ops that CUDA's lists have and the CPU's lack, or treat differently.
_TO_16_BITS = ("addmv", "addr", "einsum", "mv", "chain_matmul", "linalg_multi_dot")
_TO_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt"),
    *("sinh", "tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm"),
    *("native_layer_norm", "rms_norm", "group_norm", "cosine_similarity", "nll_loss", "dist", "renorm", "logsumexp"),
)
_RETURN_FP32 = (
    *("prod", "prod.dim_int", "softmax.int", "log_softmax.int", "cumprod", "cumsum", "linalg_vector_norm"),
    *("sum", "sum.dim_IntList"),
)
_TO_WIDEST = (
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "vdot",
    "index_put",
    "tensordot",
    "scatter_add",
)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@cache
def _wrapped(key: str) -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def install(patches: Patches) -> None:
    for op in _wrapped("AutocastCPU") - _wrapped("AutocastCUDA"):
        patches.kernel(op, "AutocastCPU", torch.library.fallthrough_kernel)
    copies: dict[torch.Tensor, torch.Tensor] = {}
    patches.set(torch, "clear_autocast_cache", partial(_clear, torch.clear_autocast_cache, copies))
    policies: dict[tuple[str, ...], Callable[..., Any]] = {
        _TO_16_BITS: partial(_narrowing, copies),
        _TO_FP32: partial(_casting, lambda _: torch.float32),
        _TO_WIDEST: partial(_casting, _widest),
        _RETURN_FP32: _returning_fp32,
    }
    for names, policy in policies.items():
        for name in names:
            if f"aten::{name}" in _wrapped("AutocastCUDA"):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                patches.kernel(f"aten::{name}", "AutocastCPU", partial(policy, op))

    # Asked with no device, these answer for CUDA.
    is_enabled = torch.is_autocast_enabled
    patches.set(torch, "is_autocast_enabled", lambda device_type="cpu": is_enabled(device_type))
    patches.set(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cpu"))


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _widest(args: Any) -> torch.dtype:
    has_fp32 = any(_is_eligible(each) and each.dtype == torch.float32 for each in args)
    return torch.float32 if has_fp32 else torch.get_autocast_dtype("cpu")


def _casting(dtype_for: Callable[[Any], torch.dtype], op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_cast(args, dtype_for(args)), **kwargs)


def _cached_cast(copies: dict[torch.Tensor, torch.Tensor], value: Any) -> Any:
    """The copy of a trainable fp32 weight lasts until the outermost autocast block ends."""
    if isinstance(value, (list, tuple)):
        return [_cached_cast(copies, each) for each in value]
    dtype = torch.get_autocast_dtype("cpu")
    is_weight = _is_eligible(value) and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and value.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
        return _cast(value, dtype)
    if value not in copies:
        copies[value] = value.to(dtype)
    return copies[value]


def _clear(clear_own: Callable[[], None], copies: dict[torch.Tensor, torch.Tensor]) -> None:
    clear_own()
    copies.clear()


def _narrowing(copies: dict[torch.Tensor, torch.Tensor], op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_cached_cast(copies, args), **kwargs)


def _returning_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    place = [argument.name for argument in op._schema.arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= place and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args, **kwargs)
