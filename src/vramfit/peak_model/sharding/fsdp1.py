"""FullyShardedDataParallel with FULL_SHARD and BACKWARD_PRE, after torch/distributed/fsdp/_runtime_utils.py."""

from collections.abc import Iterator
from contextlib import contextmanager

from vramfit.peak_model.network import Group, LayerFunction, Network, leaf_of
from vramfit.peak_model.sharding.flats import Flat, flats_of
from vramfit.peak_model.sharding.fully_sharded import FullySharded, Unit
from vramfit.peak_model.sharding.replica import on_backward
from vramfit.peak_model.tape import Storage, Tensor


class Fsdp1(FullySharded):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._root: list[Storage] = []
        self._layer: list[Storage] = []
        self._prefetched: list[Storage] = []
        self._unreduced: dict[Flat, Storage] = {}
        self._pinned: list[Storage] = []
        reentrant = self.tape.run.checkpointing == "reentrant"
        self._in_reentrant_checkpoint = reentrant and not self.tape.behaviours.layers_checkpoint_themselves

    def outer_units(self) -> dict[Group, Unit]:
        before, after = self.network.before, self.network.after
        return {before: flats_of(self.tape, "embedding and head", [*before.modules.values(), *after.modules.values()])}

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        return [flat.whole(what, dtype=dtype) for what in ("before sharding", "flattened")]

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The root unit stays gathered from the start of the forward pass to the end of the backward one."""
        awaits_backward = self.tape.grad_enabled or bool(self._root)
        self._root = self._root or self.gather(self.units[self.network.before])
        with super().forward():
            yield
        if not awaits_backward:
            self._root = []

    def before_layer(self, layer: Group) -> object:
        return self.gather(self.units[layer])

    def run_layer(self, layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
        """_register_post_backward_reshard_only_hook holds a frozen unit's input until the backward pass ends.
        Inside a reentrant checkpoint that input is a leaf, so both its value and its gradient stay."""
        if self._in_reentrant_checkpoint and x.wants_gradient and not all(flat.trained for flat in self.units[layer]):
            self._pinned.append(x.storage)
            return super().run_layer(layer, function, on_backward(x, lambda each: self._pinned.append(each.storage)))
        return super().run_layer(layer, function, x)

    def _prefetch(self, layer: Group | None) -> None:
        """A unit is prefetched only if its forward built a graph, which inside a reentrant checkpoint it did not."""
        if layer and not self._in_reentrant_checkpoint:
            self._prefetched = self.gather(self.units[layer], "prefetched")

    def before_backward(self) -> None:
        self._prefetch(self.network.layers[-1])

    def before_layer_backward(self, layer: Group) -> None:
        self._prefetched = []
        self._layer = self.gather(self.units[layer])
        self._prefetch(self.neighbour(layer, -1))

    def after_layer_backward(self, layer: Group) -> None:
        self._post_backward(self.units[layer], self._layer)
        self._prefetched = []

    def after_backward(self) -> None:
        super().after_backward()
        self._post_backward(self.units[self.network.before], self._root)
        self._pinned = []

    def _post_backward(self, unit: Unit, gathered: list[Storage]) -> None:
        """The parameters are views of the flat one, so autograd joins their gradients into a second copy."""
        trained = [flat for flat in unit if any(leaf_of(each).grad for each in flat.trained)]
        for flat in trained:
            self._unreduced.setdefault(flat, flat.whole("whole gradient", "gradients"))
            flat.drop_gradients()
        gathered.clear()
        for flat in trained if self.reduces else ():
            self.keep_reduced(flat)
            del self._unreduced[flat]
