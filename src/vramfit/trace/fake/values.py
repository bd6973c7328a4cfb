"""Ops whose results depend on values. Where those come from weights, the trace assumes them and says so."""

from functools import partial
from math import prod
from typing import Any

import torch

from vramfit.trace.fake.device import MOST_REAL_INTEGERS, Device, name_of
from vramfit.trace.fake.storage import is_known, ticket_of
from vramfit.trace.notes import UNIFORM_ROUTING

ALL_SELECTED = "The model selects elements by values that a trace cannot know; all are assumed to be selected."


def install(device: Device) -> None:
    sized_by_values = ("nonzero", "bincount", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave")
    device.kernels |= dict.fromkeys(sized_by_values, partial(_sized_by_values, device))
    device.kernels |= dict.fromkeys(("topk", "sort", "argmax", "max"), partial(_choose_evenly, device))
    device.kernels |= dict.fromkeys(("_local_scalar_dense", "equal", "allclose"), _read)
    device.kernels |= {"index": partial(_index, device), "masked_select": partial(_masked_select, device)}
    device.kernels["histc"] = partial(_histogram, device)


def _read(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Checks for overflow and NaN find none, and a number read for logging is 1."""
    if all(is_known(each) for each in args if isinstance(each, torch.Tensor)):
        return op(*args, **kwargs)
    if name_of(op) != "_local_scalar_dense" or args[0].dtype == torch.bool:
        return False
    return 1.0 if args[0].is_floating_point() else 1


def _or_ones(device: Device, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or is_known(value):
        return value
    device.notes[ALL_SELECTED] = None
    return torch.ones(value.shape, dtype=value.dtype)


def _sized_by_values(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return device.adopt(op(*(_or_ones(device, each) for each in args), **kwargs), name_of(op))


def _index(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A boolean index becomes integer ones first, as expandTensors makes them."""
    indices = []
    for index in args[1]:
        if index is not None and index.dtype == torch.bool:
            indices += device.adopt(_or_ones(device, index).nonzero(), "nonzero").unbind(1)
        else:
            indices.append(index)
    return device.compute(op, (args[0], indices), kwargs)


def _masked_select(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source, mask = torch.broadcast_tensors(*args)
    return _index(device, torch.ops.aten.index.Tensor, (source, [mask]), {})


def _histogram(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The meta kernel and the CPU's disagree on which types they take."""
    counted = op(_or_ones(device, args[0]).float(), *args[1:], **kwargs)
    return device.adopt(counted.to(args[0].dtype), "histc")


def _choose_evenly(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Indices chosen by unknown scores take each candidate in turn."""
    result = device.compute(op, args, kwargs)
    scores, name = args[0], name_of(op)
    indices = result if name == "argmax" else result[1] if isinstance(result, (list, tuple)) else None
    if indices is None or is_known(indices) or not scores.dim() or indices.numel() > MOST_REAL_INTEGERS:
        return result
    names = [argument.name for argument in op._schema.arguments]
    axis = (dict(zip(names, args, strict=False)) | kwargs).get("dim", -1) or 0
    candidates = scores.shape[axis]
    turns = torch.arange(prod(indices.shape))
    if name == "sort":  # each row is a permutation, and starts one further on
        turns = turns + turns // candidates
    if indices.dim() == scores.dim():
        turns = turns.view(indices.movedim(axis, -1).shape).movedim(-1, axis)
    chosen = (turns.reshape(indices.shape) % candidates).contiguous()
    storage = indices.untyped_storage()
    ticket = chosen.untyped_storage().ticket = ticket_of(indices)
    del storage.ticket
    if ticket:
        ticket.known = True
    if name == "topk" and device.position.window == "forward":
        device.notes[UNIFORM_ROUTING] = None
    return chosen if name == "argmax" else (result[0], chosen)
