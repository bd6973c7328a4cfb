"""Where in the model and in the step each op runs: its window, and the words for what it allocates.

Backward is followed by sequence numbers, because a hook on a tensor or a node would change when gradients die.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vramfit.memory.timeline import WINDOWS
from vramfit.trace.anatomy import is_projection, layers_of, short_name
from vramfit.trace.fake.ledger import Ledger
from vramfit.trace.fake.storage import block_of

_ACCUMULATE_GRAD = 2**64 - 1  # the sequence number of every AccumulateGrad node
_OP_WORDS = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"), "matrix product"),
    **dict.fromkeys(("clone", "_to_copy"), "copy"),
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like"), "zeros"),
    **dict.fromkeys(("empty", "new_empty", "empty_like", "empty_strided"), "buffer"),
    "add": "sum",
    "mul": "product",
    "div": "quotient",
    "pow": "power",
    "neg": "negation",
    "cat": "concatenation",
    "embedding": "output",
}
_HEAD_WINDOWS = ("central_activation", "central_autograd", "evaluation")
_LOGITS = ("logits", "log-probabilities")


@dataclass
class _Visit:
    """One run of a layer's forward."""

    layer: int
    last_projection: int = 0  # the sequence number at which it began


class Position:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.window = WINDOWS[0]
        self.node: int | None = None  # the sequence number of the backward node that is running
        self.in_backward = False
        self._names: list[str] = []  # of the modules that are running
        self._layer: int | None = None
        self._projections = 0  # how many are open: an adapter's wrapper holds others
        self._visit: _Visit | None = None
        self._top = self._vocabulary = -1
        self._above_layers = False
        # From each of these sequence numbers on, forward was in this module, layer and side of the stack.
        self._starts: list[int] = []
        self._spans: list[tuple[str, _Visit | None, bool]] = []
        self._node_name = ""

    def watch(self, model: torch.nn.Module) -> None:
        layers: dict[torch.nn.Module, list[int]] = {}  # the places in the stack where each runs
        for index, layer in enumerate(layers_of(model)):
            layers.setdefault(layer, []).append(index)
            self._top = index
        head = model.get_output_embeddings()
        self._vocabulary = head.weight.shape[0] if hasattr(head, "weight") else -1
        for path, module in model.named_modules():
            facts = "layer" if module in layers else short_name(path), layers.get(module), is_projection(module)
            module.register_forward_pre_hook(partial(self._open, *facts))
            # Recomputation ends early by an exception.
            module.register_forward_hook(partial(self._close, *facts[1:]), always_call=True)

    def enter(self, window: str, layer: int | None = None) -> None:
        if (window, layer) != (self.window, self._layer):
            self.window, self._layer = window, layer
            self.ledger.enter(window, layer)

    def begin_step(self) -> None:
        self.ledger.begin_step()
        self.window, self._layer = "forward", None

    def begin_forward(self, window: str = "forward") -> None:
        self.enter(window)
        self._starts, self._spans = [], []
        self.begin_pass()

    def begin_pass(self) -> None:
        """Another pass over a model may follow the first, as DPO's reference does."""
        self.enter("forward" if self.window == "central_activation" else self.window)
        self._visit, self._above_layers = None, False
        self._mark()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward, self.node = False, None

    def _mark(self) -> None:
        self._starts.append(torch.autograd._get_sequence_nr())
        self._spans.append((self._module, self._visit, self._above_layers))

    @property
    def _module(self) -> str:
        if self._names:
            return self._names[-1]
        return "layer" if self.in_backward else "training loop"  # a recomputation may begin inside the layer

    def _open(self, name: str, places: list[int] | None, projects: bool, *_: Any) -> None:
        if places:
            layer = self._place_among(places)
            self._visit = _Visit(layer)
            self._above_layers = False
            if not self.in_backward:
                self.enter("forward" if self.window == "central_activation" else self.window, layer)
        if projects:
            if self._visit and not self._projections:
                self._visit.last_projection = torch.autograd._get_sequence_nr()
            self._projections += 1
        self._names.append(name)
        self._mark()

    def _place_among(self, places: list[int]) -> int:
        return self._visit.layer if self._visit and self._visit.layer in places else places[0]

    def _close(self, places: list[int] | None, projects: bool, *_: Any) -> None:
        self._names.pop()
        self._projections -= projects
        if places:
            layer = self._place_among(places)
            # What runs between two layers counts with the upper one.
            self._visit = None if layer == self._top else _Visit(layer + 1)
            self._above_layers = layer == self._top
        self._mark()

    def advance(self) -> None:
        """Called before each op that may allocate."""
        if not self.in_backward:
            if self._above_layers and self.window == "forward":
                self.enter("central_activation")
            return
        node = torch._C._current_autograd_node()
        number = None if node is None else node._sequence_nr()
        if number == self.node:
            return
        self.node = number
        if number is None or number == _ACCUMULATE_GRAD:
            return
        # A reentrant checkpoint around a layer takes its number just before the layer begins.
        recomputes = node.name() == "CheckpointFunctionBackward"
        index = bisect_right(self._starts, number) - 1
        self._node_name, visit, above = self._spans[index]
        if recomputes:
            visit = next((each for _, each, _ in self._spans[index + 1 : index + 2] if each), visit)
            # Where the checkpoint is inside the layer, the layer's own hooks do not run again.
            self._visit, self._above_layers = visit and _Visit(visit.layer), above and not visit
            self._mark()
        window = self._backward_window(visit, above, number, recomputes)
        if WINDOWS.index(window) >= WINDOWS.index(self.window):
            self.enter(window, visit.layer if visit else None)

    def _backward_window(self, visit: _Visit | None, above: bool, number: int, recomputes: bool) -> str:
        if visit is None:
            return "central_autograd" if above or self._top < 0 else "end_of_batch_autograd"
        if visit.layer > 0:
            return "backward_top" if visit.layer == self._top else "backward_middle"
        return "backward_bottom_mid" if recomputes or number >= visit.last_projection else "backward_bottom_late"

    @property
    def differentiating(self) -> bool:
        """In backward proper, not in a recomputation."""
        return self.in_backward and not self._names and not torch.is_grad_enabled()

    def describe(self, op: str, shape: tuple[int, ...], source: torch.Tensor | None) -> tuple[str, str]:
        """A label and a category for an op's result. `source` is its first input."""
        origin = block_of(source) if source is not None and op in ("_to_copy", "clone") else None
        if origin and origin.category in ("weights", "adapters"):
            return f"copy of {origin.label}", "temporaries"
        words = _OP_WORDS.get(op) or re.sub(r"^_*(native_|foreach_)?|(_dense)?_backward.*", "", op).replace("_", " ")
        if self.window in (WINDOWS[0], "optimizer_step"):
            return f"{'loading' if self.window == WINDOWS[0] else 'optimizer'}: {words}", "temporaries"
        per_word = len(shape) > 1 and shape[-1] == self._vocabulary
        if self.differentiating:
            if per_word and self.window == "central_autograd":
                return f"gradient of the {_LOGITS[op.startswith('nll_loss')]}", "gradients"
            return f"gradient in {self._node_name}: {words}", "gradients"
        if per_word and self._above_layers and self.window in _HEAD_WINDOWS:
            return _LOGITS[op == "_log_softmax"], "activations"
        return f"{self._module}: {words}", "activations"
