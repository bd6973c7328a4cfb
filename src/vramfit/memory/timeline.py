"""A run's allocations and frees, in order. Both engines produce one.

Shapes may hold symbolic dimensions, so one timeline prices many batch sizes, lengths and ranks. Layers
repeat, so one `Section` object stands at every place where its events happen.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from vramfit.units import ITEM_BYTES

# Each named peak is the highest point of the window with its name. Together they cover the run.
WINDOWS = (
    "quantization",
    "forward",
    "central_activation",
    "central_autograd",
    "backward_top",
    "backward_middle",
    "backward_bottom_mid",
    "backward_bottom_late",
    "end_of_batch_autograd",
    "optimizer_step",
    "evaluation",
    "generation",
)
CATEGORIES = ("weights", "adapters", "optimizer", "activations", "gradients", "temporaries")
# In a place's stead: tensors at the largest that the data can make them. Only the doubt of that name counts them.
OUTLIERS, ROUTING = "outliers", "routing"
DEFAULT_STREAM = "default"
OWN_POOL = "own pool"  # in a stream's place: memory that no other tensor can settle in, as a sleeping vLLM's is


class Point(NamedTuple):
    """The options that a timeline's sizes depend on."""

    batch: int
    length: int
    rank: int
    eval_length: int = 0  # where evaluation's batches have another length than training's


class Dim:
    """A dimension that depends on the point."""

    __slots__ = ("at",)

    def __init__(self, at: Callable[[Point], int]) -> None:
        self.at = at


BATCH = Dim(lambda point: point.batch)
LENGTH = Dim(lambda point: point.length)
RANK = Dim(lambda point: point.rank)

Shape = tuple[int | Dim, ...]


def concrete(shape: Shape, point: Point) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else dim.at(point) for dim in shape)


class Kind(NamedTuple):
    """Tensors that differ only in their layer, or in when they live."""

    label: str
    shape: Shape
    dtype: str
    category: str
    # device: through PyTorch's allocator. driver: on the card but outside the allocator, as NCCL's buffers
    # are. paged: in managed memory. host: in host RAM.
    place: str = "device"
    present: Dim | None = None  # 1 at the points where the tensor exists, else 0
    # The CUDA stream that is current when it is allocated. Each stream has a cache of its own.
    stream: str = DEFAULT_STREAM
    card: int = 0  # where one process has several

    def bytes_at(self, point: Point) -> int:
        if self.present and not self.present.at(point):
            return 0
        return prod(concrete(self.shape, point)) * ITEM_BYTES[self.dtype]


# A kind's index, then None for an allocation. For a free: which of that kind's live tensors goes, as an index
# into their list in order of allocation.
Event = tuple[int, int | None]


@dataclass(eq=False)
class Section:
    window: str
    events: list[Event]
    empties_cache: bool = False  # torch.cuda.empty_cache() comes first

    @cached_property
    def changes(self) -> list[tuple[int, int]]:
        """Each kind whose count it changes, and by how many. Read it only once the section is complete."""
        counts: dict[int, int] = {}
        for kind, position in self.events:
            counts[kind] = counts.get(kind, 0) + (1 if position is None else -1)
        return [each for each in counts.items() if each[1]]


class Work(NamedTuple):
    """What an op does besides making tensors."""

    phase: str  # "pass", in every micro-step; "last pass", only in the one before the update; or "update"
    # FLOPs: "matmul" and "attention" on tensor cores, and "fp32". Bytes: "memory", "scatter", "link" between GPUs,
    # and "host". Parameters: "cpu", for an update in host RAM.
    resource: str
    amount: Shape  # the product of these


@dataclass(eq=False)
class Timeline:
    kinds: list[Kind]
    loading: list[Section]
    first_step: list[Section]  # also allocates what then stays, such as the optimizer's state
    step: list[Section]  # the steady state; it frees all that it allocates
    parameters: int
    trainable_parameters: Dim
    # One block of this size is allocated and freed before loading: transformers' caching_allocator_warmup.
    warm_up_bytes: int = 0
    warnings: tuple[str, ...] = ()
    work: Mapping[Work, float] = field(default_factory=dict)  # how often each is done; the tracer records none
    # Of a process on several cards: which of them this is, and the timelines of the others.
    card: int = 0
    others: tuple["Timeline", ...] = ()

    def on_card(self, card: int, warm_up_bytes: int) -> "Timeline":
        """The same events, in which the other cards' tensors take no room."""
        kinds = [
            kind if kind.card == card or kind.place in ("host", "node") else kind._replace(place="another card")
            for kind in self.kinds
        ]
        return replace(self, kinds=kinds, warm_up_bytes=warm_up_bytes, card=card)


def live_counts(sections: list[Section]) -> Counter[int]:
    """How many tensors of each kind these sections leave behind."""
    counts: Counter[int] = Counter()
    for section, repeats in Counter(sections).items():
        for kind, change in section.changes:
            counts[kind] += change * repeats
    return counts
