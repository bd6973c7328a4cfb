"""A dispatch mode that stands in for the GPU: it allocates what each op would, and computes almost nothing.

Small tensors that follow from the inputs alone (masks, positions, counts) are computed for real, because
models branch on them. Anything that depends on a weight is fake.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vramfit.trace.fake.ledger import Block, Ledger
from vramfit.trace.fake.position import Position
from vramfit.trace.fake.shapes import Layout, layouts_of, signature
from vramfit.trace.fake.storage import Ticket, contiguous_strides, described, fake_tensor, is_known, ticket_of

# Takes the op, its arguments and its keyword arguments.
Kernel = Callable[[Any, Any, dict[str, Any]], Any]

MOST_REAL_INTEGERS = 2**25  # enough for a router's one-hot choices
_MOST_REAL_FLOATS = 1024  # and entries of a square attention mask, on which nothing branches
_ALIASING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


class Device(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.position = Position(self.ledger)
        self.kernels: dict[str, Kernel] = {}  # by op name; they replace `compute`
        self.notes: dict[str, None] = {}  # what the trace had to assume, in order
        self.recording = True
        self.adds_in_place = False  # set around C++ code that would, were no mode active
        self._routes: dict[Any, Kernel | None] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that hides a mode from torch.compile costs as much as a view op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        try:
            kernel = self._routes[op]
        except KeyError:
            kernel = self._routes[op] = self._route(op)
        if kernel is None:
            return op(*args, **kwargs) if kwargs else op(*args)
        self.position.advance()
        return kernel(op, args, kwargs or {})

    def _route(self, op: Any) -> Kernel | None:
        """None for an op that touches no data, which the CPU can run as it is."""
        name = name_of(op)
        if name in self.kernels:
            return self.kernels[name]
        if name == "lift_fresh":
            return self._adopt_literal
        if op.is_view or name in _ALIASING or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
            return None
        schema = op._schema
        if schema.is_mutable and all(result.alias_info for result in schema.returns):
            written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
            return partial(self._mutate, written)
        return self.compute

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """What is allocated here is not on the card."""
        before, self.recording = self.recording, False
        try:
            yield
        finally:
            self.recording = before

    def track(self, tensor: torch.Tensor, op: str, *, known: bool, source: torch.Tensor | None = None) -> torch.Tensor:
        storage = tensor.untyped_storage()
        size_bytes, block = storage.nbytes(), None
        if size_bytes and self.recording:
            shape, dtype = described(tensor, size_bytes)
            label, category = self.position.describe(op, shape, source)
            block = Block(label, shape, dtype, category, op, self.position.node)
            self.ledger.entries.append(block)
        storage.ticket = Ticket(self.ledger, block, known or not size_bytes)
        return tensor

    def new(self, label: str, shape: Sequence[int], dtype: torch.dtype, category: str = "temporaries") -> torch.Tensor:
        """A contiguous tensor that a kernel allocates for itself."""
        self.position.advance()
        with torch._C._DisableTorchDispatch():
            tensor = fake_tensor(shape, contiguous_strides(shape), dtype, prod(shape) * dtype.itemsize)
        ticket = ticket_of(self.track(tensor, "", known=False))
        if ticket and ticket.block:
            ticket.block.label, ticket.block.category = label, category
        return tensor

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        key = op, signature(args, tensors), signature(kwargs.items(), tensors) if kwargs else None
        target = kwargs.get("device") or (tensors[0].device if tensors else None)
        if target is not None and target.type == "meta":
            return op(*args, **kwargs)
        layouts, name = layouts_of(op, args, kwargs, key), name_of(op)
        if all(map(is_known, tensors)) and self._worth_computing(layouts, name, tensors):
            result = op(*args, **kwargs)
            return self.adopt(result.zero_() if name in _UNINITIALIZED else result, name, tensors)
        return self._allocate(layouts, name, tensors[0] if tensors else None)

    def _worth_computing(self, layouts: Any, name: str, inputs: list[torch.Tensor]) -> bool:
        if isinstance(layouts, list):
            return all(self._worth_computing(each, name, inputs) for each in layouts)
        if not isinstance(layouts, Layout):
            return True
        if not (layouts.dtype.is_floating_point or layouts.dtype.is_complex):
            return prod(layouts.shape) <= (MOST_REAL_INTEGERS if len(layouts.shape) < 4 else _MOST_REAL_FLOATS)
        if name in _UNINITIALIZED:
            return False
        if name == "ones" and len(layouts.shape) == 2:  # a padding mask that the model makes, and then tests
            return prod(layouts.shape) <= MOST_REAL_INTEGERS
        # Routers count tokens by way of floats.
        return prod(layouts.shape) <= max([_MOST_REAL_FLOATS, *(tensor.numel() for tensor in inputs)])

    def _allocate(self, layouts: Any, name: str, source: torch.Tensor | None) -> Any:
        if isinstance(layouts, Layout):
            return self.track(fake_tensor(*layouts), name, known=False, source=source)
        if isinstance(layouts, list):
            return [self._allocate(each, name, source) for each in layouts]
        return layouts

    def adopt(self, result: Any, name: str, inputs: Sequence[torch.Tensor] = ()) -> Any:
        """Count a result that was computed for real."""
        if isinstance(result, (list, tuple)):
            for each in result:
                self.adopt(each, name, inputs)
        elif isinstance(result, torch.Tensor) and ticket_of(result) is None:
            is_host_scalar = result.dim() == 0 and inputs and not any(map(ticket_of, inputs))
            if not is_host_scalar:
                self.track(result, name, known=True, source=inputs[0] if inputs else None)
        return result

    def _adopt_literal(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch.tensor(...). Code leaves such scalars on the host as a rule, as optimizers do their step counts."""
        return args[0] if args[0].is_meta else self.adopt(args[0], "tensor", args)

    def _mutate(self, written: list[tuple[int, str]], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        signature((args, tuple(kwargs.values())), tensors)
        if all(map(is_known, tensors)) and not any(tensor.is_meta for tensor in tensors):
            return op(*args, **kwargs)
        targets = [args[index] if index < len(args) else kwargs.get(name) for index, name in written]
        changed: list[torch.Tensor] = []
        signature(targets, changed)
        for tensor in changed:
            if ticket := ticket_of(tensor):
                ticket.known = False
        results = targets[: len(op._schema.returns)]
        return tuple(results) if len(results) > 1 else results[0] if results else None
