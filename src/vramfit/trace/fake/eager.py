"""Undoes what watching changes, and adds what it hides, on any device.

Under a dispatch mode, isTensorSubclassLike is true of every tensor, so autograd and some composite ops work out
of place where a real run works in place. And a mode sees no op that another op's kernel calls.
"""

import weakref
from functools import partial
from typing import Any

import torch

from vramfit.memory.lifetimes import keep_alive
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import ticket_of

aten = torch.ops.aten


def install(device: Device) -> None:
    device.kernels["add"] = partial(_add, device)
    scatters = ("index_put", "index_add", "scatter", "scatter_add", "masked_scatter")
    device.kernels |= dict.fromkeys(scatters, partial(_scatter_into_zeros, device))
    device.kernels["_safe_softmax"] = partial(_safe_softmax, device)
    device.kernels["logsumexp"] = partial(_logsumexp, device)
    device.kernels["_grouped_mm"] = partial(_grouped_product, device)
    softmaxes = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
    device.kernels |= dict.fromkeys(softmaxes, partial(with_contiguous_inputs, device))
    device.kernels |= dict.fromkeys(
        ("native_layer_norm", "native_layer_norm_backward"), partial(with_contiguous_inputs, device)
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def _add(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """InputBuffer's can_accumulate_inplace: the old gradient is dense, not a view, and has no other owner.

    Only the last shows afterwards, when the old gradient dies before anything else happens. `Ticket` sees to that.
    """
    result = device.compute(op, args, kwargs)
    old, position = args[0], device.position
    if not (device.adds_in_place or position.differentiating) or not isinstance(old, torch.Tensor):
        return result
    ticket = ticket_of(old)
    if not ticket or not ticket.block or old.shape != result.shape or old.dtype != result.dtype:
        return result
    if not device.adds_in_place:
        # A node's own formula adds what it has just made. So does the engine, but only for x * x.
        is_formula = ticket.block.node == position.node and ticket.block.op != "mul"
        if is_formula or old._is_view() or not _is_dense(old):
            return result
    heir = ticket_of(result)
    ticket.heir = weakref.ref(heir) if heir else None
    return result


def _scatter_into_zeros(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """index_backward, gather_backward and their like fill the zeros that they have just made."""
    ticket, position = ticket_of(args[0]), device.position
    block = ticket.block if ticket else None
    if not (ticket and block and position.differentiating and "zeros" in block.op and block.node == position.node):
        return device.compute(op, args, kwargs)
    with device.on_host():
        result = device.compute(op, args, kwargs)
    if heir := ticket_of(result):
        heir.block, ticket.block = block, None
    return result


def contiguous(device: Device, tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.is_contiguous():
        return tensor
    return device.compute(aten.clone.default, (tensor,), {"memory_format": torch.contiguous_format})


def with_contiguous_inputs(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return device.compute(op, [contiguous(device, each) for each in args], kwargs)


def _safe_softmax(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """attention.cpp: a softmax whose fully masked rows are then zeroed."""
    scores = args[0]
    with keep_alive(
        device.new("attention weights before masked rows are zeroed", scores.shape, scores.dtype),
        device.new("masked attention scores", scores.shape, torch.bool),
        device.new("fully masked rows", scores.shape[:-1], torch.bool),
    ):
        return device.compute(op, args, kwargs)


def _logsumexp(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = device.compute(op, args, kwargs)
    device.new("exponentials of logsumexp", args[0].shape, args[0].dtype)
    return result


def _grouped_product(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The meta kernel takes bf16 alone; a device loops over the groups for the other types."""
    left, right = args[:2]
    if left.dim() == right.dim():
        groups = left.shape[0] if left.dim() == 3 else (args[2] if len(args) > 2 else kwargs["offs"]).shape[0]
        shape = [groups, left.shape[-2], right.shape[-1]]
    else:
        shape = [left.shape[-2], right.shape[-1]]
    label, category = device.position.describe("_grouped_mm", tuple(shape), None)
    return device.new(label, shape, left.dtype, category)
