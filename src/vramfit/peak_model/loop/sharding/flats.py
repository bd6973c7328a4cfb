"""Parameters as sharding engines see them: laid end to end in flat buffers, of which each GPU keeps a share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from vramfit.memory.recorder import Recorder, layers_that_made
from vramfit.memory.timeline import WINDOWS, Dim, Point, Shape
from vramfit.models.weights.modules import Module
from vramfit.options.declared import Run
from vramfit.peak_model.core.dims import blocks_of, largest, total
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.layers.network import Group, Network, Weights, leaf_of
from vramfit.peak_model.loop.optimizers import optimizer_step

LOADING = WINDOWS[0]
_ANYWHERE = Point(1, 1, 1)
_SHARD = Module("shard", "shard", "tensor", "other", ())


def ways_of(run: Run) -> int:
    """How many GPUs share one copy of the model."""
    return min(run.gpus, run.gpus_per_node) if run.fsdp_hybrid else run.gpus


@dataclass(eq=False)
class Flat:
    """The tensors of one unit that have one dtype, and are all trained or all frozen."""

    tape: Tape
    name: str
    dtype: str
    shapes: list[Shape] = field(default_factory=list)
    trained: list[Tensor] = field(default_factory=list)

    @property
    def elements(self) -> int | Dim:
        return total(*self.shapes)

    @property
    def share(self) -> int | Dim:
        return blocks_of((self.elements,), ways_of(self.tape.run))

    @property
    def largest(self) -> int | Dim:
        return largest(*self.shapes)

    @property
    def category(self) -> str:
        return "adapters" if self.trained and self.tape.run.method != "full" else "weights"

    def whole(self, what: str, category: str = "temporaries", dtype: str | None = None) -> Storage:
        return self.tape.hold(f"{self.name}, {what}", (self.elements,), dtype or self.dtype, category)

    def shard(self, what: str, category: str = "temporaries", dtype: str | None = None) -> Tensor:
        return self.tape.new(f"{self.name}, {what}", (self.share,), dtype or self.dtype, category)

    def drop_gradients(self) -> None:
        for each in self.trained:
            leaf_of(each).grad = None


def tensors_of(weights: Weights) -> list[Tensor]:
    return weights.parameters() + (weights.frozen.parameters() if weights.frozen else [])


def packed_weight(weights: Weights) -> Storage | None:
    """The largest part but for the fp32 scales and codes, which can outweigh a very small weight."""
    parts = [part for part in weights.quantized.parts if part.kind.dtype != "fp32"] if weights.quantized else []
    return max(parts, key=lambda part: part.kind.bytes_at(_ANYWHERE), default=None)


def sharded_packed_weight(tape: Tape, weights: Weights) -> Storage | None:
    """fsdp2_prepare_model leaves a weight that is stored as integers whole."""
    return None if tape.run.fsdp_shard_quantized is False else packed_weight(weights)


def modules_in(network: Network) -> list[Weights]:
    """Every module, once for each layer that it stands for."""
    return [weights for weights, count in network.counted() for _ in range(count)]


def flats_of(tape: Tape, name: str, modules: Iterable[Weights]) -> list[Flat]:
    flats: dict[tuple[str, bool], Flat] = {}

    def add(shape: Shape, dtype: str, trained: Tensor | None) -> None:
        if (flat := flats.get((dtype, bool(trained)))) is None:
            what = "weights" if not trained or tape.run.method == "full" else "adapters"
            flat = flats[dtype, bool(trained)] = Flat(tape, f"{name} {what}", dtype)
        flat.shapes.append(shape)
        flat.trained += [trained] if trained else []

    for weights in modules:
        for each in tensors_of(weights):
            add(each.shape, each.dtype, each if each.node else None)
        if packed := sharded_packed_weight(tape, weights):
            add(packed.kind.shape, packed.kind.dtype, None)
    return list(flats.values())


def hold_unsharded_parts(network: Network, group: Group) -> list[Storage]:
    """A quantized weight's scales and the buffers are no parameters, so every GPU keeps all of them."""
    parts: list[Storage] = []
    for weights in group.modules.values():
        if weights.quantized:
            packed = sharded_packed_weight(network.tape, weights)
            parts += [part for part in weights.quantized.parts if part is not packed]
    if group is network.before or group in network.layers:
        parts += [buffer for buffer in network.buffers if layers_that_made(buffer.allocation) == group.layers]
    return [Storage(network.tape.recorder, part.kind) for part in parts]


def release_originals(tape: Tape, modules: Iterable[Weights]) -> None:
    """The whole weights go once they are sharded. What takes their place has their shapes and no memory."""
    nowhere = Recorder()
    for weights in modules:
        for each in tensors_of(weights):
            each.storage = Storage(nowhere, each.storage.kind)
        if weights.quantized and (packed := sharded_packed_weight(tape, weights)):
            parts = weights.quantized.parts
            parts[parts.index(packed)] = Storage(nowhere, packed.kind)
            del packed


def compute_in(network: Network, dtype: str) -> None:
    """The layers then see every parameter in that dtype, norms and adapters too."""
    for weights, _ in network.counted():
        for each in tensors_of(weights):
            each.dtype = dtype


def update_shards(network: Network, shards: dict[Group, list[Tensor]], *, on_host: bool) -> list[Storage]:
    """The optimizer's step over shards, each of which carries its gradient. Returns the optimizer's state."""
    tape = network.tape

    def group_of(group: Group) -> Group:
        modules = {str(index): Weights(_SHARD, weight=each) for index, each in enumerate(shards.get(group, ()))}
        return Group(group.layers, modules)

    sharded = replace(
        network,
        before=group_of(network.before),
        layers=[group_of(layer) for layer in network.layers],
        after=group_of(network.after),
        vision=[group_of(each) for each in network.vision],
        audio=[],
    )
    if not on_host:
        return optimizer_step(sharded)
    # On the CPU, AdamW has neither bitsandbytes' kernels nor a temporary for a whole group.
    optimizer = "adamw_torch_fused" if "adamw" in tape.run.optimizer else tape.run.optimizer
    with tape.changed(place="host", run=replace(tape.run, optimizer=optimizer)):
        return optimizer_step(sharded)
