"""What an op returns, from its meta kernel. Those are slow and layers repeat, so answers are remembered."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

_MOST_REMEMBERED = 200_000


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int


_remembered: dict[Hashable, Any] = {}


def signature(values: Iterable[Any], tensors: list[torch.Tensor]) -> Hashable:
    """All that a meta kernel sees of these arguments. The tensors among them are added to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            parts.append(signature(value, tensors))
        else:
            parts.append((type(value), value))  # 1, 1.0 and True are equal, and promote differently
    return tuple(parts)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, (list, tuple)):
        return [_on_meta(each) for each in value]
    return torch.device("meta") if isinstance(value, torch.device) else value


def _layouts(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        shape, strides = tuple(result.shape), result.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return Layout(shape, strides, result.dtype, span * result.element_size() if result.numel() else 0)
    if isinstance(result, (list, tuple)):
        return [_layouts(each) for each in result]
    return result


def layouts_of(op: Any, args: Any, kwargs: dict[str, Any], key: Hashable) -> Any:
    """The op's result with a `Layout` for each tensor, and a list for each sequence."""
    key = key, torch.get_default_dtype()
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        meta_kwargs = {name: _on_meta(value) for name, value in kwargs.items()}
        if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        _remembered[key] = _layouts(op(*_on_meta(args), **meta_kwargs))
    return _remembered[key]
