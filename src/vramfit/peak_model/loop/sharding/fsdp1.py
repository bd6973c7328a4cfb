"""FullyShardedDataParallel with BACKWARD_PRE, after torch/distributed/fsdp/_runtime_utils.py."""

from collections.abc import Iterator
from contextlib import contextmanager

from vramfit.memory.lifetimes import keep_alive
from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.network import Group, LayerFunction, Network, Weights, leaf_of
from vramfit.peak_model.loop.sharding.flats import LOADING, Flat, release_originals
from vramfit.peak_model.loop.sharding.fully_sharded import REDUCE_STREAM, SAVING, FullySharded, Unit
from vramfit.peak_model.loop.sharding.replica import on_backward


class Fsdp1(FullySharded):
    copy_stream = "before all-gather"

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._root: list[Storage] = []
        self._layer: list[Storage] = []
        self._prefetched: list[Storage] = []
        self._unreduced: dict[Flat, Storage] = {}
        self._pinned: list[Storage] = []
        self._late: list[Storage] = []
        reentrant = self.tape.run.checkpointing == "reentrant"
        self._in_reentrant_checkpoint = reentrant and not self.tape.behaviours.layers_checkpoint_themselves

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        copies = ("flattened",) if self.setup.loads_on_card else ("before sharding", "flattened")
        return [flat.whole(what, dtype=dtype) for what in copies]

    def after_sharding(self, modules: list[Weights]) -> None:
        release_originals(self.tape, modules)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The root unit stays gathered from the start of the forward pass to the end of the backward one."""
        awaits_backward = self.tape.grad_enabled or bool(self._root)
        self._root = self._root or self.gather(self.units[self.network.before])
        self.tower = self.tower or self.gather_tower()
        with super().forward():
            yield
        if not awaits_backward and (self.trains or self.reshards):
            self._root, self.tower, self.kept = [], [], {}

    def before_layer(self, layer: Group) -> object:
        if not self.reshards:
            self.kept[layer] = self.kept.get(layer) or self.gather(self.units[layer])
            return None
        above = self.neighbour(layer, 1) if self.tape.run.fsdp_forward_prefetch else None
        return self.gather(self.units[layer]), above and self.gather(self.units[above], "prefetched")

    def run_layer(self, layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
        """_register_post_backward_reshard_only_hook holds a frozen unit's input until the backward pass ends.
        Inside a reentrant checkpoint that input is a leaf, so both its value and its gradient stay."""
        if self._in_reentrant_checkpoint and x.wants_gradient and not all(flat.trained for flat in self.units[layer]):
            self._pinned.append(x.storage)
            return super().run_layer(layer, function, on_backward(x, lambda each: self._pinned.append(each.storage)))
        return super().run_layer(layer, function, x)

    def _prefetch(self, layer: Group | None) -> None:
        """A unit is prefetched only if its forward built a graph, which inside a reentrant checkpoint it did not."""
        if layer and self.reshards and not self._in_reentrant_checkpoint:
            self._prefetched = self.gather(self.units[layer], "prefetched")

    def before_backward(self) -> None:
        self._prefetch(self.network.layers[-1])

    def before_layer_backward(self, layer: Group) -> None:
        self._prefetched = []
        self._layer = self.kept.get(layer) or self.gather(self.units[layer])
        self._prefetch(self.neighbour(layer, -1))
        if self.tape.run.fsdp_forward_prefetch and (above := self.neighbour(layer, 1)):
            self._late = self._awaiting_reduction([flat for flat in self.units[above] if flat.trained])

    def _awaiting_reduction(self, unit: Unit) -> list[Storage]:
        """A forward prefetch splits the next unit into its parameters a layer early. Autograd then joins their
        gradients a layer late, and until then the unit stays gathered."""
        run = self.tape.run
        held = [flat.whole("gradients before they are joined", "gradients") for flat in unit]
        if self.reduces and run.grad_accum > 1 and not run.sync_each_batch:
            held += [flat.whole("whole gradient", "gradients") for flat in unit]
        return held + (self.gather(unit, "still gathered") if self.reshards or self.reduces else [])

    def after_layer_backward(self, layer: Group) -> None:
        self._post_backward(self.units[layer], self._layer)
        self._layer, self._prefetched, self._late = [], [], []

    def after_backward(self) -> None:
        super().after_backward()
        for unit in self.trained_tower():
            self._post_backward(unit, [])
        self._post_backward(self.units[self.network.before], self._root)
        self._pinned, self.tower = [], []

    def _post_backward(self, unit: Unit, gathered: list[Storage]) -> None:
        """The parameters are views of the flat one, so autograd joins their gradients into a second copy."""
        trained = [flat for flat in unit if any(leaf_of(each).grad for each in flat.trained)]
        for flat in trained:
            self._unreduced.setdefault(flat, flat.whole("whole gradient", "gradients"))
            flat.drop_gradients()
        if self.reshards or self.reduces:  # _should_free_in_backward
            gathered.clear()
        for flat in trained if self.reduces else ():
            with self.tape.changed(stream=REDUCE_STREAM):
                dtype = self.reduce_dtype(flat)
                converted = dtype != flat.dtype and flat.whole("whole gradient", "gradients", dtype)
            self.keep_reduced(flat)
            del self._unreduced[flat], converted

    def _in_full_precision(self, group: Group, what: str) -> list[Storage]:
        return [flat.whole(what, dtype=self.shards[flat].dtype) for flat in self.units[group]]

    def _unshard_in_full_precision(self, window: str, what: str = "in a state dict") -> None:
        """state_dict and load_state_dict gather the root unit, and beside it one layer at a time."""
        self.tape.enter(window)
        with keep_alive(self._in_full_precision(self.network.before, what)):
            for group in self.network.groups(window, [*self.network.towers, *self.network.layers]):
                self._in_full_precision(group, what)

    @contextmanager
    def generating(self, window: str) -> Iterator[None]:
        """TRL summons the root unit alone, and the layers gather themselves."""
        with keep_alive(self._in_full_precision(self.network.before, "summoned")), super().forward():
            yield

    def gather_for_vllm(self, window: str) -> None:
        self._unshard_in_full_precision(window, "for vLLM")

    def save(self) -> None:
        """Whether the state dict is full or sharded, _allgather_orig_param_states gathers each unit's moments."""
        self._unshard_in_full_precision(SAVING)
        for flat in self.each_flat(SAVING):
            if self.moments_of(flat):
                dtype = self.shards[flat].dtype
                gathered = (
                    flat.whole("moment in a state dict", dtype=dtype),
                    flat.shard("moment to gather", dtype=dtype),
                )
                del gathered
        self.checkpoint_in_host_ram()

    def resume(self) -> None:
        """_flatten_optim_state_dict broadcasts each parameter's moments whole. It leaves this GPU's part of them on
        the card until all are there, even where the optimizer is offloaded."""
        self._unshard_in_full_precision(LOADING)
        parts = []
        for flat in self.each_flat(LOADING):
            whole = [self.largest_whole(flat, "moment from a checkpoint") for _ in self.moments_of(flat)]
            parts += [flat.shard("shard of a loaded moment", "optimizer", self.shards[flat].dtype) for _ in whole]
            del whole
        self.checkpoint_in_host_ram(readers=self.tape.run.gpus_per_node)
