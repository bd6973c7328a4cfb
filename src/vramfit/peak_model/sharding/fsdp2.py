"""fully_shard, after torch/distributed/fsdp/_fully_shard, with the units of accelerate's fsdp2_prepare_model.

An all-gather fills one flat buffer, which is then copied out into the parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from vramfit.peak_model.network import Group, Network, leaf_of
from vramfit.peak_model.sharding.flats import Flat, flats_of
from vramfit.peak_model.sharding.fully_sharded import FullySharded, Unit
from vramfit.peak_model.sharding.replica import on_backward
from vramfit.peak_model.tape import Storage

_BUFFER = "all-gather buffer"


def _handed_over(unit: Unit) -> list[Storage]:
    """The buffer of an all-gather that began in a neighbouring layer."""
    return [flat.whole(_BUFFER, "weights") for flat in unit]


def _copied_out(unit: Unit) -> list[Storage]:
    return [flat.whole("gathered", "weights") for flat in unit]


class Fsdp2(FullySharded):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._tail: list[Storage] = []
        self._current: list[Storage] = []
        self._buffer: list[Storage] = []  # of the last all-gather, or of a prefetch
        self._reduce_input: list[Storage] = []  # the last reduce-scatter's, kept until the next one

    def outer_units(self) -> dict[Group, Unit]:
        """The final norm and the head are one unit, with the embedding if it is tied. It is never resharded."""
        before, after = self.network.before, self.network.after
        first, last = list(before.modules.values()), list(after.modules.values())
        if any(weights.module.tied for weights in last) or self.network.spec.architecture != "decoder":
            return {before: [], after: flats_of(self.tape, "embedding and head", first + last)}
        return {before: flats_of(self.tape, "embedding", first), after: flats_of(self.tape, "head", last)}

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        """fsdp2_load_full_state_dict broadcasts each tensor whole."""
        return self.tape.hold("weight before sharding", (flat.largest,), "fp32" if flat.trained else dtype)

    def _all_gather(self, unit: Unit) -> list[Storage]:
        return self.gather(unit, _BUFFER)

    def _unshard_in_forward(self, unit: Unit) -> list[Storage]:
        """wait_for_unshard holds the last unit's buffer until this one's has been copied out."""
        _last, self._buffer = self._buffer, self._all_gather(unit)
        return _copied_out(unit)

    @contextmanager
    def forward(self) -> Iterator[None]:
        awaits_backward = self.tape.grad_enabled or bool(self._tail)
        if embedding := self.units[self.network.before]:
            self._current = self._unshard_in_forward(embedding)
        else:
            self._unshard_tail()
        with super().forward(), self.tape.changed(on_logits=lambda x: on_backward(x, lambda _: self._prefetch_top())):
            yield
        self._buffer = []
        if not awaits_backward:
            self._tail = []

    def _unshard_tail(self) -> None:
        self._tail = self._tail or self._unshard_in_forward(self.units[self.network.after])

    def before_layer(self, layer: Group) -> object:
        self._current = []
        if below := self.neighbour(layer, -1):
            self._buffer = _handed_over(self.units[below])
        held = self._unshard_in_forward(self.units[layer]), self._buffer
        self._buffer = []
        return held

    def after_layers(self) -> None:
        self._buffer = _handed_over(self.units[self.network.layers[-1]])
        self._unshard_tail()

    def before_backward(self) -> None:
        if self.tape.run.loss != "full":  # the head is never called, so its hook cannot wait for the loss's backward
            self._prefetch_top()

    def _prefetch_top(self) -> None:
        self._buffer = self._all_gather(self.units[self.network.layers[-1]])

    def before_layer_backward(self, layer: Group) -> None:
        network, unit = self.network, self.units[layer]
        self._buffer = self._buffer or _handed_over(unit)
        if above := self.neighbour(layer, 1):
            self._reduce_input = self._reduce_inputs(self.units[above])
        elif self.units[network.before]:
            self._post_backward(self.units[network.after], self._tail)
        self._current = _copied_out(unit)
        self._buffer = []
        self._buffer = self._all_gather(self.units[self.neighbour(layer, -1) or network.before])

    def after_layer_backward(self, layer: Group) -> None:
        self._post_backward(self.units[layer], self._current)
        embedding = self.units[self.network.before]
        if self.neighbour(layer, -1):
            self._reduce_input = []
        elif any(flat.trained for flat in embedding) or self.tape.run.checkpointing:
            self._current = _copied_out(embedding)
        self._buffer = []

    def after_backward(self) -> None:
        super().after_backward()
        before, after = self.network.before, self.network.after
        self._post_backward(self.units[before] or self.units[after], self._current or self._tail)
        self._reduce_input = []

    def _reduce_inputs(self, unit: Unit) -> list[Storage]:
        return [flat.whole("reduce-scatter buffer", "gradients") for flat in unit if flat.trained and self.reduces]

    def _post_backward(self, unit: Unit, gathered: list[Storage]) -> None:
        gathered.clear()
        self._reduce_input = []
        self._reduce_input = self._reduce_inputs(unit)
        for flat in unit if self.reduces else ():
            if any(leaf_of(each).grad for each in flat.trained):
                flat.drop_gradients()
                self.keep_reduced(flat)
