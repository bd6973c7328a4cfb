"""Tensors without values, and the graph that autograd keeps over them.

A storage is freed when Python drops its last reference, just as in PyTorch. So a layer that is written like
its transformers original gets the original's lifetimes. `keep_alive` stands for a variable that only holds one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from vramfit.memory.recorder import KindFields, Layers, Recorder
from vramfit.memory.timeline import BATCH, DEFAULT_STREAM, Dim, Kind, Point, Shape
from vramfit.peak_model.core.dims import evaluation_point, in_evaluation
from vramfit.peak_model.core.kernels import Kernels
from vramfit.run.job import Job
from vramfit.units import ITEM_BYTES

# How a batch × heads × length × size tensor lies in memory. It decides whether a reshape has to copy.
CONTIGUOUS, TOKEN_MAJOR, TRANSPOSED = range(3)

Region = tuple[str, Layers]  # a window, and the layers within it
Condition = Callable[[Point], int]  # true or false, or a count


class Storage:
    __slots__ = ("allocation", "recorder")

    def __init__(self, recorder: Recorder, kind: KindFields) -> None:
        self.recorder, self.allocation = recorder, recorder.allocate(kind)

    @property
    def kind(self) -> Kind:
        return self.recorder.kinds[self.allocation[0]]

    @property
    def layers(self) -> Layers:
        return self.allocation[3]

    def __del__(self) -> None:
        self.recorder.free(self.allocation)


class Tensor:
    __slots__ = ("dense", "dtype", "is_view", "label", "layout", "node", "shape", "slot", "storage", "tape")

    def __init__(self, tape: "Tape", label: str, shape: Shape, dtype: str, storage: Storage, layout: int) -> None:
        self.tape, self.label, self.shape, self.dtype, self.storage = tape, label, shape, dtype, storage
        self.layout = layout
        self.node: Node | None = None  # None unless the tensor requires a gradient
        self.slot = 0  # which of the node's outputs it is
        self.is_view = False
        self.dense = True  # false for a slice with gaps, or an expanded tensor

    def alias(self, shape: Shape | None = None, layout: int | None = None) -> "Tensor":
        """A view outside the graph."""
        layout = self.layout if layout is None else layout
        view = Tensor(self.tape, self.label, shape or self.shape, self.dtype, self.storage, layout)
        view.is_view, view.dense = True, self.dense
        return view

    @property
    def wants_gradient(self) -> bool:
        return self.node is not None and self.tape.grad_enabled


class Edge(NamedTuple):
    """Where an op sends the gradient of one input, and what that gradient must look like."""

    node: "Node"
    slot: int
    label: str
    shape: Shape
    dtype: str


# Given the edges (None for an input that needs no gradient) and the gradient of each output, the gradient of
# each input. It must not close over tensors: what it reads is declared in `saves`.
Backward = Callable[..., Sequence[Tensor | None]]


class Node:
    __slots__ = ("backward", "card", "edges", "gradients", "kept", "order", "recompute", "region", "saved")

    def __init__(
        self, backward: Backward | None, edges: list[Edge | None], order: int, region: Region, card: int = 0
    ) -> None:
        self.backward, self.edges, self.order, self.region = backward, edges, order, region
        self.card = card
        self.gradients: list[Tensor | None] = [None]  # those that have arrived so far, one for each output
        self.saved: list[Storage] = []  # released once the node has run
        self.kept: object = None  # an attribute of a custom function's context: it lives as long as the graph
        self.recompute: Callable[[], None] | None = None  # fills `saved`, under non-reentrant checkpointing


class Leaf(Node):
    """AccumulateGrad: where a parameter's gradient ends up."""

    __slots__ = ("category", "grad", "on_gradient")

    def __init__(self, category: str = "gradients") -> None:
        super().__init__(None, [], 0, ("", ()))
        self.category = category
        self.grad: Tensor | None = None
        self.on_gradient: Callable[[Leaf], None] | None = None


def _in_evaluation(condition: Condition, point: Point) -> int:
    return condition(evaluation_point(point))


class Tape:
    def __init__(self, job: Job, kernels: Kernels | None = None) -> None:
        self.kernels = kernels or Kernels()
        self.job, self.run, self.behaviours = job, job.run, job.behaviours
        self.history, self.trainer, self.objective = job.history, job.trainer, job.objective
        self.recorder = Recorder()
        self.enter = self.recorder.enter
        self.grad_enabled = True
        self.training = True
        self.adapters_enabled = True
        self.forward_window: str | None = None  # if set, all of a forward pass belongs to it
        self.rows: int | Dim = BATCH  # of the batch that is running, even where they are joined into one
        self.offload_buffers = 0  # how many, where the inputs of checkpoints go to host RAM
        self.returned_inputs: dict[int, list[Storage]] = {}  # by card
        self.prefix = ""  # of every label
        self.place = "device"
        self.card = 0  # the current one, where the layers are split
        self.stream = DEFAULT_STREAM  # `changed(stream=...)` is torch.cuda.stream(...)
        self.autocast: str | None = None
        self.cast_cache: dict[Leaf, Tensor] = {}
        self.region: Region = ("", ())  # where the backward of the next op belongs
        self.pack: Callable[[Node, list[Storage]], None] | None = None  # saved_tensors_hooks
        self.recomputing = False  # within a checkpoint's second run
        self.on_logits: Callable[[Tensor], Tensor] = lambda logits: logits  # a forward hook on the head
        self.decisions: dict[Condition, int] = {}
        self.point = job.point
        self.at_eval_length = False  # LENGTH then stands for evaluation's
        self._order = 0

    def when(self, condition: Condition) -> int:
        """Branch on the batch, length or rank. The timeline then holds only where the answer is the same."""
        if self.at_eval_length:
            condition = partial(_in_evaluation, condition)
        if condition not in self.decisions:
            self.decisions[condition] = condition(self.point)
        return self.decisions[condition]

    def begin(self, window: str, layers: Layers = (), *, backward: str | None = None) -> None:
        """Start a part of the forward pass, and say in which window its backward will fall."""
        self.enter(self.forward_window or window, layers)
        if backward:
            self.region = (backward, layers)

    def new(self, label: str, shape: Shape, dtype: str, category: str = "activations", layout: int = 0) -> Tensor:
        storage = self.hold(label, shape, dtype, category)
        return Tensor(self, label, shape, dtype, storage, layout)

    def hold(
        self,
        label: str,
        shape: Shape,
        dtype: str,
        category: str = "temporaries",
        *,
        place: str | None = None,
        present: Dim | None = None,
    ) -> Storage:
        """Memory that no op reads as a tensor: a kernel's scratch space, or an optimizer's state."""
        if self.at_eval_length:
            shape = tuple(dim if isinstance(dim, int) else in_evaluation(dim) for dim in shape)
            present = present and in_evaluation(present)
        kind = self.prefix + label, shape, dtype, category, place or self.place, present, self.stream, self.card
        return Storage(self.recorder, kind)

    def multiplies(self, dtype: str, *sizes: int | Dim, times: float = 1, kernel: str = "matmul") -> None:
        """A product of matrices with these dimensions: a multiplication and an addition for each."""
        is_native = dtype == "fp16" or (dtype == "bf16" and self.job.capacity.has_bf16)
        self.recorder.work(kernel if is_native else "fp32", 2, *sizes, times=times)

    def moves(self, dtype: str, *sizes: int | Dim, times: float = 1) -> None:
        """Reads or writes of a tensor of this size, beyond the one of each that making a tensor stands for."""
        self.recorder.work("memory", ITEM_BYTES[dtype], *sizes, times=times)

    def gradient(self, edge: Edge, dtype: str | None = None, shape: Shape | None = None, layout: int = 0) -> Tensor:
        """A gradient for an edge. The engine sums and casts one of another shape or dtype to fit."""
        shape, dtype = shape or edge.shape, dtype or edge.dtype
        final = isinstance(edge.node, Leaf) and dtype == edge.dtype and shape == edge.shape
        category = edge.node.category if final else "temporaries"  # type: ignore[attr-defined]
        return self.new(edge.label + " gradient", shape, dtype, category, layout)

    def record(
        self, inputs: Sequence[Tensor | None], backward: Backward, saves: Sequence[Tensor | Storage | None] = ()
    ) -> Node | None:
        """Add an op to the graph, if any input needs a gradient."""
        if not self.grad_enabled:
            return None
        edges = [Edge(x.node, x.slot, x.label, x.shape, x.dtype) if x and x.node else None for x in inputs]
        if not any(edges):
            return None
        self._order += 1
        node = Node(backward, edges, self._order, self.region, self.card)
        if saves and (saved := [x.storage if isinstance(x, Tensor) else x for x in saves if x]):
            if self.pack:
                self.pack(node, saved)
            else:
                node.saved = saved
        return node

    def apply(
        self,
        label: str,
        shape: Shape,
        dtype: str,
        inputs: Sequence[Tensor | None],
        backward: Backward,
        saves: Sequence[Tensor | Storage | None] = (),
        layout: int = CONTIGUOUS,
    ) -> Tensor:
        """An op with one new output. As in PyTorch, inputs are saved before the kernel runs."""
        node = self.record(inputs, backward, saves)
        output = self.new(label, shape, dtype, layout=layout)
        output.node = node
        return output

    @contextmanager
    def changed(self, **settings: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def grad_mode(self, enabled: bool) -> AbstractContextManager[None]:
        return self.changed(grad_enabled=enabled)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For one chunk that stands for many. The caller records the work of them all."""
        phase, self.recorder.phase = self.recorder.phase, None
        try:
            yield
        finally:
            self.recorder.phase = phase

    def unrecorded(self) -> AbstractContextManager[None]:
        """What is made within has shapes and a graph, but takes no memory."""
        recorder = Recorder()
        return self.changed(recorder=recorder, enter=recorder.enter)

    @contextmanager
    def autocasting(self, dtype: str | None) -> Iterator[None]:
        """torch.autocast. Leaving the outermost context drops its cached copies of the weights."""
        before, self.autocast = self.autocast, dtype
        try:
            yield
        finally:
            self.autocast = before
            if before is None:
                self.cast_cache.clear()
