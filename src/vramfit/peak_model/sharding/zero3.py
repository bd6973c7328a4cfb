"""ZeRO stage 3, after deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py.

DeepSpeed gathers module by module, but keeps what it will need again soon. A checkpointed layer is needed again
at once, so a whole layer is counted as gathered while it runs.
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

_PREFETCH_ELEMENTS = 50_000_000  # stage3_prefetch_bucket_size
_REUSE_ELEMENTS = 1_000_000_000  # stage3_max_reuse_distance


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
        self._outer: list[Storage] = []
        self._layer: list[Storage] = []
        self._kept_for_backward: list[Storage] = []

    def load(self, from_pretrained: Callable[[], None]) -> None:
        """zero.Init makes each weight whole on the card, and keeps a shard of it."""
        network, tape, run, trained = self.network, self.tape, self.tape.run, self.trained
        with tape.unrecorded():
            from_pretrained()
        compute_in(network, self.dtype)
        names = {network.before: "embedding", network.after: "head"}
        for group in (*network.unused, network.before, *network.layers, network.after):
            if group not in network.layers:
                tape.enter(LOADING)
            tape.enter(LOADING, group.layers)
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

    def _gather(self, group: Group) -> list[Storage]:
        return [flat.whole("gathered", "weights") for flat in self.units[group]]

    def _gather_head(self) -> list[Storage]:
        tied = any(weights.module.tied for weights in self.network.after.modules.values())
        return self._gather(self.network.after) + (self._gather(self.network.before) if tied else [])

    def _gather_layer(self, layer: Group) -> list[Storage]:
        """With the modules that are prefetched behind it: at least one, however large."""
        flats = self.units[layer]
        ahead = [self.tape.hold("prefetched weights", (_prefetched(flat),), flat.dtype, "weights") for flat in flats]
        return self._gather(layer) + ahead

    @contextmanager
    def forward(self) -> Iterator[None]:
        awaits_backward = self.tape.grad_enabled or bool(self._kept_for_backward)
        self._outer = self._gather(self.network.before)
        with super().forward():
            yield
        if not awaits_backward:
            self._kept_for_backward = []

    def before_layer(self, layer: Group) -> object:
        self._outer = []
        return self._gather_layer(layer)

    def after_layers(self) -> None:
        """The way through the head and back counts twice towards the reuse distance, as do the layers on it."""
        if self._kept_for_backward:
            return
        network, head = self.network, self._gather_head()
        self._kept_for_backward = head
        if self.tape.grad_enabled:
            room = max(_REUSE_ELEMENTS // 2 - network.spec.vocab_size * network.spec.model_dim, 0)
            layers = [(len(layer.layers), flat.elements) for layer in network.layers for flat in self.units[layer]]
            elements = smallest((room,), (total(*layers),))
            head.append(self.tape.hold("top layers' weights, kept for backward", (elements,), self.dtype, "weights"))

    def before_layer_backward(self, layer: Group) -> None:
        if layer is self.network.layers[-1]:
            del self._kept_for_backward[:-1]
        self._layer = self._gather_layer(layer)

    def after_layer_backward(self, layer: Group) -> None:
        self.copy_bucket(only_if_filled=True)
        self._layer = []
        self._kept_for_backward = []
        if layer is self.network.layers[0]:
            self._outer = self._gather(self.network.before)

    def after_backward(self) -> None:
        super().after_backward()
        self.copy_bucket()
        self._outer = []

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


def _prefetched(flat: Flat) -> int | Dim:
    return smallest((flat.elements,), (largest((flat.largest,), (_PREFETCH_ELEMENTS,)),))


def _into_bucket(leaf: Leaf) -> None:
    leaf.grad = None
