"""fully_shard, after torch/distributed/fsdp/_fully_shard.

An all-gather fills one flat buffer, which is then copied out into the parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.network import Group, Network, leaf_of
from vramfit.peak_model.loop.sharding.flats import LOADING, Flat, flats_of
from vramfit.peak_model.loop.sharding.fully_sharded import GATHER_STREAM, SAVING, FullySharded, Unit
from vramfit.peak_model.loop.sharding.replica import on_backward

_BUFFER = "all-gather buffer"


def _copied_out(unit: Unit) -> list[Storage]:
    return [flat.whole("gathered", "weights") for flat in unit]


class Fsdp2(FullySharded):
    """The unit that holds the head is called the tail here. It is the root unit, unless accelerate splits that."""

    copy_stream = GATHER_STREAM

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._tail: list[Storage] = []
        self._current: list[Storage] = []
        self._buffer: list[Storage] = []  # of the last all-gather, or of a prefetch
        self._reduce_input: list[Storage] = []  # the last reduce-scatter's, kept until the next one
        self._accumulated: dict[Flat, Storage] = {}
        self._embedding_unit: Unit = []

    def outer_units(self) -> dict[Group, Unit]:
        """Where the root is split, the final norm and the head are one unit, with the embedding if it is tied."""
        before, after = self.network.before, self.network.after
        first, last = list(before.modules.values()), list(after.modules.values())
        tied = any(weights.module.tied for weights in last)
        if tied or not self.setup.splits_root or self.network.spec.architecture != "decoder":
            return super().outer_units()
        self._embedding_unit = flats_of(self.tape, "embedding", first)
        return {before: self._embedding_unit, after: flats_of(self.tape, "head", last)}

    @property
    def _tail_unit(self) -> Unit:
        return self.units[self.network.after if self._embedding_unit else self.network.before]

    @property
    def _reshards_tail(self) -> bool:
        """The accelerate that splits the root also keeps it and the tail gathered, in a model that it shards."""
        return self.reshards and not (self.setup.splits_root and (self.trains or self.setup.prepares_reference))

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        """fsdp2_load_full_state_dict broadcasts each tensor whole. Without it, fully_shard moves a unit to the card."""
        if self.setup.loads_on_card:
            return None
        if self.tape.run.efficient_loading and (self.trains or self.setup.wraps_reference_by_layer):
            return self.tape.hold("weight before sharding", (flat.largest,), dtype)
        return flat.whole("before sharding", dtype=dtype)

    def _all_gather(self, unit: Unit) -> list[Storage]:
        return self.gather(unit, _BUFFER)

    def _handed_over(self, unit: Unit) -> list[Storage]:
        """The buffer of an all-gather that began in a neighbouring layer."""
        with self.tape.changed(stream=GATHER_STREAM):
            return [flat.whole(_BUFFER, "weights") for flat in unit]

    def _unshard_in_forward(self, unit: Unit) -> list[Storage]:
        """wait_for_unshard drops the last unit's buffer before it copies this one's out, unless a local holds it."""
        last, self._buffer = self._buffer, self._all_gather(unit)
        if self.tape.behaviours.fsdp2_frees_last_buffer_early:
            last.clear()
        return _copied_out(unit)

    @contextmanager
    def forward(self) -> Iterator[None]:
        awaits_backward = self.tape.grad_enabled or bool(self._tail)
        if not self._embedding_unit:
            self._unshard_tail()
        elif self.reshards:
            self._current = self._unshard_in_forward(self._embedding_unit)
        else:
            self._keep(self.network.before)
        self.tower = self.tower or self.gather_tower()
        with super().forward(), self.tape.changed(on_logits=self._hook_logits):
            yield
        self._buffer, self.tower = [], self.tower if awaits_backward else []
        if self._reshards_tail or (self.trains and not awaits_backward):
            self._tail, self.kept = [], {}

    def _hook_logits(self, logits: Tensor) -> Tensor:
        return on_backward(logits, lambda _: self._prefetch_top()) if self.setup.splits_root else logits

    def _keep(self, group: Group) -> None:
        self.kept[group] = self.kept.get(group) or self._unshard_in_forward(self.units[group])

    def _unshard_tail(self) -> None:
        self._tail = self._tail or self._unshard_in_forward(self._tail_unit)

    def before_layer(self, layer: Group) -> object:
        if not self.by_layer or self.kept.get(layer):
            return None
        self._current = []
        if below := self.neighbour(layer, -1):
            self._buffer = self._handed_over(self.units[below])
        held = self._unshard_in_forward(self.units[layer]), self._buffer
        self._buffer = []
        if not self.reshards:
            self.kept[layer] = held[0]
        return held

    def after_layers(self) -> None:
        if self.by_layer:
            self._buffer = self._handed_over(self.units[self.network.layers[-1]])
            self._unshard_tail()

    def before_backward(self) -> None:
        """The root's hook is on the loss. The tail's is on the logits, unless the head is never called."""
        if not self._tail:
            self._unshard_tail()
            self._buffer = []
        if self.tape.run.loss != "full" or not self.setup.splits_root:
            self._prefetch_top()

    def _prefetch_top(self) -> None:
        self._buffer = self._all_gather(self.units[self.network.layers[-1]]) if self.reshards else []

    def before_layer_backward(self, layer: Group) -> None:
        unit, below = self.units[layer], self.neighbour(layer, -1)
        if self.reshards:
            self._buffer = self._buffer or self._handed_over(unit)
        if above := self.neighbour(layer, 1):
            self._reduce_input = self._reduce_inputs(self.units[above])
        elif self._embedding_unit:
            self._post_backward(self._tail_unit, self._tail)
        self._current = self.kept.pop(layer, []) or _copied_out(unit)
        self._buffer = []
        if self.reshards:
            self._buffer = self._all_gather(self.units[below] if below else self._embedding_unit)

    def after_layer_backward(self, layer: Group) -> None:
        self._post_backward(self.units[layer], self._current)
        if self.neighbour(layer, -1):
            self._reduce_input = []
        elif not self.reshards:
            self._current = self.kept.pop(self.network.before, [])
        elif any(flat.trained for flat in self._embedding_unit) or self.tape.run.checkpointing:
            self._current = _copied_out(self._embedding_unit)
        self._buffer = []

    def after_backward(self) -> None:
        super().after_backward()
        self._post_backward(self.units[self.network.before], self._current or self._tail)
        self._reduce_input, self.tower, self.kept = [], [], {}
        for unit in self.trained_tower():
            self._post_backward(unit, [])
            self._reduce_input = []

    def reduce_dtype(self, flat: Flat) -> str:
        """FSDPParam.unsharded_grad_dtype. accelerate's policy always names a dtype, and one's own need not."""
        tape = self.tape
        if tape.trainer.bare_loop and tape.behaviours.fsdp2_reduces_in_shard_dtype and flat.trained:
            return tape.run.reduce_dtype or self.shards[flat].dtype
        return super().reduce_dtype(flat)

    def _reduce_inputs(self, unit: Unit) -> list[Storage]:
        reduced = [flat for flat in unit if flat.trained and self.reduces]
        return [flat.whole("reduce-scatter buffer", "gradients", self.reduce_dtype(flat)) for flat in reduced]

    def _post_backward(self, unit: Unit, gathered: list[Storage]) -> None:
        """Gradients that wait for a reduction in another dtype are kept in it: FSDPParamGroup.post_backward."""
        arrived = [flat for flat in unit if any(leaf_of(each).grad for each in flat.trained)]
        for flat in arrived:
            if flat in self._accumulated:
                flat.drop_gradients()
        gathered.clear()
        self._reduce_input = []
        self._reduce_input = self._reduce_inputs(unit)
        for flat in arrived:
            if self.reduces:
                flat.drop_gradients()
                self._accumulated.pop(flat, None)
                self.keep_reduced(flat)
            elif self.reduce_dtype(flat) != flat.dtype:
                self._keep_unreduced(flat, self.reduce_dtype(flat))

    def _keep_unreduced(self, flat: Flat, dtype: str) -> None:
        """After _set_unsharded_grad_dtypes, autograd adds each later gradient to the wider one as it arrives."""
        if not self.tape.behaviours.fsdp2_accumulates_in_place:
            self._accumulated[flat] = flat.whole("accumulated gradient", "gradients", dtype)
            flat.drop_gradients()
            return
        for leaf in map(leaf_of, flat.trained):
            if leaf.grad and leaf.grad.dtype != dtype:
                leaf.grad = self.tape.new(f"{leaf.grad.label}, accumulated", leaf.grad.shape, dtype, "gradients")

    def gather_for_vllm(self, window: str) -> None:
        """One full_tensor at a time."""
        for flat in self.each_flat(window):
            self.largest_whole(flat, "for vLLM")

    def save(self) -> None:
        """get_model_state_dict gathers a full state dict one tensor at a time."""
        for flat in self.each_flat(SAVING) if self.tape.run.saving == "full" else ():
            self.largest_whole(flat, "in a state dict")
        self.checkpoint_in_host_ram()

    def resume(self) -> None:
        """_init_optim_state takes a step on gradients of zero. A full state dict then arrives one tensor at a time."""
        with self.where_shards_live():
            state, gradients = [], []
            for flat in self.each_flat(LOADING):
                dtype = self.shards[flat].dtype
                gradients += [flat.shard("gradient shard", "gradients", dtype)] if flat.trained else []
                state += [flat.shard("shard of a loaded moment", "optimizer", dtype) for _ in self.moments_of(flat)]
            del gradients
        for flat in self.each_flat(LOADING) if self.tape.run.saving == "full" else ():
            self.largest_whole(flat, "from a checkpoint")
        self.checkpoint_in_host_ram()
