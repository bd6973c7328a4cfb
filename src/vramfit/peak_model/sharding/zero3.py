"""ZeRO stage 3, after deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py.

Every module that runs prefetches some more, and what will be needed again soon is kept. So the gathered weights
rise to their limit early in the forward pass, and stay there until late in the backward one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from vramfit.memory.timeline import Dim, Point
from vramfit.peak_model.dims import blocks_of, count_at, largest, smallest, total
from vramfit.peak_model.network import Group, Network, leaf_of
from vramfit.peak_model.optimizers import WINDOW
from vramfit.peak_model.sharding.flats import LOADING, Flat, compute_in, flats_of, hold_unsharded_parts
from vramfit.peak_model.sharding.zero import Zero
from vramfit.peak_model.tape import Leaf, Storage
from vramfit.units import ITEM_BYTES

LIVE_ELEMENTS = 1_000_000_000  # stage3_max_live_parameters


@cache
def _count_of(elements: int | Dim, size: int | Dim) -> Callable[[Point], int]:
    return lambda point: -(-count_at((elements,), point) // count_at((size,), point))


@cache
def _rest_of(elements: int | Dim, size: int | Dim, whole_ones: int) -> Dim:
    return Dim(lambda point: count_at((elements,), point) - whole_ones * count_at((size,), point))


class Zero3(Zero):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.units: dict[Group, list[Flat]] = {}
        self._gathered: Storage | None = None

    def load(self, from_pretrained: Callable[[], None]) -> None:
        """zero.Init makes each weight whole on the card, and keeps a shard of it."""
        network, tape, run, trained = self.network, self.tape, self.tape.run, self.trained
        with tape.unrecorded():
            from_pretrained()
        compute_in(network, self.dtype)
        names = {network.before: "embedding", network.after: "head"}
        for group in network.groups(LOADING):
            self.lasting += hold_unsharded_parts(network, group)
            self.units[group] = flats_of(tape, names.get(group, "layer"), group.modules.values())
            for flat in self.units[group]:
                whole = tape.hold("weight before sharding", (flat.largest,), flat.dtype)
                with tape.changed(place="host" if run.cpu_offload == "all" else "device"):
                    self.lasting.append(flat.shard("this GPU's shard", flat.category))
                del whole
        self.collect_trained()
        if not trained.trained:
            return
        for each in trained.trained:
            leaf_of(each).on_gradient = _into_bucket
        self.lasting.append(tape.hold("gradient bucket", (self.bucket,), self.dtype, "gradients"))
        with self.where_optimizer_lives():
            self.lasting += [trained.shard("fp32 master shard", "optimizer", "fp32")]
            self.lasting += [trained.shard("gradient shard", "gradients")]
            self.lasting += [trained.shard("gradient shard", "gradients", "fp32")] if self.offloads else []

    def _gather(self) -> Storage:
        """The prefetcher stops once the limit is passed, so it can be over by one weight."""
        everything = Flat(self.tape, "weights", self.dtype)
        for group, unit in self.units.items():
            for flat in unit if group not in self.network.unused else ():
                # Packed 4-bit weights are stored in the model's dtype.
                per_element = ITEM_BYTES[self.dtype] // ITEM_BYTES[flat.dtype]
                everything.shapes += [(blocks_of(shape, per_element),) for shape in flat.shapes] * (
                    len(group.layers) or 1
                )
        elements = smallest((everything.elements,), (total((LIVE_ELEMENTS,), (everything.largest,)),))
        return self.tape.hold("gathered and prefetched weights", (elements,), self.dtype, "weights")

    @contextmanager
    def forward(self) -> Iterator[None]:
        awaits_backward = self.tape.grad_enabled or self._gathered
        self._gathered = self._gathered or self._gather()
        with super().forward():
            yield
        if not awaits_backward:
            self._gathered = None

    def after_layer_backward(self, layer: Group) -> None:
        self.copy_bucket(only_if_filled=True)

    def after_backward(self) -> None:
        super().after_backward()
        self._gathered = None
        self.copy_bucket()

    def optimizer_step(self) -> list[Storage]:
        """One sub-group after another, so the temporaries are a sub-group's."""
        tape, trained = self.tape, self.trained
        assert tape.run.zero_sub_group_size
        tape.enter(WINDOW)
        largest_shard = blocks_of((trained.largest,), self.gpus)
        tape.hold("gradient in fp64, for its norm", (largest_shard,), "fp64")
        size = largest((tape.run.zero_sub_group_size,), (largest_shard,))
        whole_ones = tape.when(_count_of(trained.share, size)) - 1
        sizes = [*[size] * whole_ones, _rest_of(trained.share, size, whole_ones)]
        return [state for elements in sizes for state in self.update(elements, [])]


def _into_bucket(leaf: Leaf) -> None:
    leaf.grad = None
