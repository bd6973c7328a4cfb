"""Ordinary CPU tensors whose storages claim a size and own no memory.

They are not a subclass, so parameters, bitsandbytes' own subclasses and transformers' checks for tracing all
treat them as real. Only `Device` may compute with them: a real kernel would run off the end of the memory.
"""

import ctypes
import mmap
import weakref
from collections.abc import Sequence
from itertools import count
from math import prod

import torch

from vramfit.trace.fake.ledger import Block, Ledger
from vramfit.units import MIB

CPU = torch.device("cpu")
DTYPES = {
    "bool": torch.bool,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
    "int64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Storages point into the first half of these untouched pages, so that `tolist` on a small one reads zeros.
# Their addresses differ because libraries compare them to find tied weights.
_HALF_BYTES = 64 * MIB
_PAGES = mmap.mmap(-1, 2 * _HALF_BYTES)
_BASE = ctypes.addressof(ctypes.c_char.from_buffer(_PAGES))
_offsets = count(step=64)


class Ticket:
    """Rides on a storage and reports its death. It refers to no tensor, so it keeps none alive."""

    __slots__ = ("__weakref__", "block", "heir", "known", "ledger")

    def __init__(self, ledger: Ledger, block: Block | None, known: bool) -> None:
        self.ledger = ledger
        self.block = block
        self.known = known  # whether the storage holds the values that a real run would
        # The result of an op that a real run may have done in place. Weak, or its death would wait for this one.
        self.heir: weakref.ref[Ticket] | None = None

    def __del__(self) -> None:
        block, heir, entries = self.block, self.heir() if self.heir else None, self.ledger.entries
        if block is None:
            return
        if heir is not None and heir.block is entries[-1]:
            entries.pop()
            heir.block = block
        else:
            block.alive = False
            entries.append(block)


def ticket_of(tensor: torch.Tensor) -> Ticket | None:
    return getattr(tensor.untyped_storage(), "ticket", None)


def block_of(tensor: torch.Tensor) -> Block | None:
    ticket = ticket_of(tensor)
    return ticket.block if ticket else None


def is_known(tensor: torch.Tensor) -> bool:
    ticket = ticket_of(tensor)
    return ticket is None or ticket.known


def rename(tensor: torch.Tensor, label: str, category: str) -> None:
    if block := block_of(tensor):
        block.label, block.category = label, category


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape))]


def fake_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size_bytes: int) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(_BASE + next(_offsets) % _HALF_BYTES, CPU, size_bytes)
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides)


def described(tensor: torch.Tensor, size_bytes: int) -> tuple[tuple[int, ...], str]:
    """A shape and a type that multiply out to the storage's size."""
    name = _NAMES.get(tensor.dtype)
    if tensor.numel() * tensor.element_size() != size_bytes:
        return ((size_bytes // tensor.element_size(),), name) if name else ((size_bytes,), "uint8")
    return (tuple(tensor.shape), name) if name else ((*tensor.shape, tensor.element_size()), "uint8")
