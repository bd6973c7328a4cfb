"""A model's weights on the card, with as few layers as can stand for all of them."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

from vramfit.memory.recorder import Layers
from vramfit.memory.timeline import Shape
from vramfit.models.layers import LayerSpec, layers_of
from vramfit.models.parts import VisionTower
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import Module, Modules
from vramfit.models.weights.towers import Tower, tower_spec
from vramfit.options.targets import modules_built
from vramfit.peak_model.core.autograd import checkpoint
from vramfit.peak_model.core.tape import Leaf, Storage, Tape, Tensor
from vramfit.peak_model.formats.record import Quantized
from vramfit.run.parallel.placement import Placement, placement_of
from vramfit.units import ITEM_BYTES


@dataclass(eq=False)
class Weights:
    """One module's tensors."""

    module: Module
    weight: Tensor | None = None
    quantized: Quantized | None = None
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's
    frozen: "Weights | None" = None  # the original, where `modules_to_save` trains a copy
    card: int = 0

    def parameters(self) -> list[Tensor]:
        """Those that this module owns: a tied weight is the embedding's."""
        weight = None if self.module.tied and self.frozen is None else self.weight
        return [each for each in (weight, self.bias) if each] + self.adapters()

    def adapters(self) -> list[Tensor]:
        return [each for each in (self.lora_a, self.lora_b, self.magnitude) if each]

    def trainable(self) -> list[Tensor]:
        return [each for each in self.parameters() if each.node]


@dataclass(eq=False)
class Group:
    """Modules that are loaded together: one layer, or what comes before or after the layers."""

    layers: Layers
    modules: dict[str, Weights]  # by role
    list_path: str = ""  # of the list that holds these layers
    kind: LayerSpec | None = None
    in_tower: bool = False
    card: int = 0  # of a layer. Each module outside the layers has its own.

    @property
    def spec(self) -> LayerSpec:
        assert self.kind
        return self.kind

    def __getitem__(self, role: str) -> Weights:
        return self.modules[role]


PRODUCT = "MLP product"
LayerFunction = Callable[[Tensor], Tensor]


def begin_last_projection(layer: Group, x: Tensor) -> None:
    if layer.layers == (0,) and not layer.in_tower:
        x.tape.region = ("backward_bottom_mid", layer.layers)


def skips_checkpoint(tape: Tape, layer: Group) -> bool:
    """skip_checkpointing spaces such layers evenly."""
    if not (tape.run.checkpoint_skip_layers and tape.job.model.spec) or layer.in_tower:
        return False
    total = tape.job.model.spec.num_layers
    count = min(tape.run.checkpoint_skip_layers, total)
    return any(layer.layers[0] == (index + 1) * total // count - 1 for index in range(count))


def checkpointed(layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
    tape = x.tape
    if skips_checkpoint(tape, layer):
        return function(x)
    if not (tape.offload_buffers and tape.grad_enabled) or layer.in_tower:
        return checkpoint(function, x, tape.run.checkpointing)
    # The input waits in host RAM, and returns into one of a few buffers that stay on the card.
    buffers = tape.returned_inputs.setdefault(layer.card, [])
    while len(buffers) < tape.offload_buffers:
        buffers.append(tape.hold("buffer for an offloaded input", x.shape, x.dtype, "activations"))
    kept = x.alias()
    kept.storage, kept.node, kept.slot = buffers[0], x.node, x.slot
    tape.recorder.work("host", ITEM_BYTES[x.dtype], *x.shape, times=2)
    output = checkpoint(function, x, tape.run.checkpointing, kept)
    if output.node:
        output.node.kept = (
            output.node.kept,
            tape.hold("offloaded layer input", x.shape, x.dtype, "activations", place="host"),
        )
    return output


@dataclass(eq=False)
class Network:
    tape: Tape
    spec: ModelSpec
    before: Group
    layers: list[Group]
    after: Group
    vision: list[Group]  # what lies outside the tower's layers, and then those
    audio: list[Group]  # loaded, and never run
    buffers: list[Storage] = field(default_factory=list)
    logit_offset: Tensor | None = None  # a buffer too
    position_offsets: Storage | None = None  # Qwen keeps these from its first batch of images
    placement: Placement | None = None  # where the layers are split over cards
    # Every layer is called through this, which is where sharding gathers its weights.
    run_layer: Callable[[Group, LayerFunction, Tensor], Tensor] = checkpointed

    @property
    def towers(self) -> list[Group]:
        return [*self.vision, *self.audio]

    def groups(self, window: str, order: list[Group] | None = None) -> Iterator[Group]:
        """Every group, with the recorder told which layers it stands for."""
        previous = None
        for group in order or [*self.towers, self.before, *self.layers, self.after]:
            if group not in self.layers or (previous and previous.in_tower):  # a tower numbers its layers apart
                self.tape.enter(window)
            previous = group
            self.tape.enter(window, group.layers)
            yield group
        self.tape.enter(window)
        self.tape.card = 0

    def each(self, window: str, order: list[Group] | None = None) -> Iterator[Weights]:
        for group in self.groups(window, order):
            yield from self.modules_of(group)

    def modules_of(self, group: Group) -> Iterator[Weights]:
        """Each with its card made the current one."""
        for weights in group.modules.values():
            self.tape.card = weights.card
            yield weights

    @property
    def parameters(self) -> int:
        return sum(weights.module.parameters * count for weights, count in self.counted())

    def runs(self, weights: Weights) -> bool:
        return not weights.module.in_tower or bool(weights.module.group == "vision" and self.tape.run.images)

    def counted(self) -> Iterator[tuple[Weights, int]]:
        for group in (*self.towers, self.before, *self.layers, self.after):
            for weights in group.modules.values():
                yield weights, len(group.layers) or 1


def parameter(tape: Tape, label: str, shape: Shape, dtype: str, category: str, *, trainable: bool) -> Tensor:
    tensor = tape.new(label, shape, dtype, category)
    tensor.node = Leaf() if trainable else None
    return tensor


def leaf_of(trainable: Tensor) -> Leaf:
    assert isinstance(trainable.node, Leaf)
    return trainable.node


def _representatives(tape: Tape, spec: ModelSpec, modules: Modules, cards: Sequence[int] = ()) -> list[Layers]:
    """Of each stack: the bottom layer, one for each kind of layer in between, and the top layer."""
    ends = {0, spec.encoder_layers - 1, spec.encoder_layers, spec.num_layers - 1}
    firsts = {index for index in range(1, len(cards)) if cards[index] != cards[index - 1]}
    ends |= {first + step for first in firsts for step in (-1, 0, 1)}  # the first frees a tensor of the card before
    # Where layers share tensors, the one next to each end frees what that end made, and so differs from the rest.
    hands_up_weights = spec.eager_attention == "banded" or tape.history.layers_return_attention_weights
    if spec.shared_layers or spec.position_buckets or hands_up_weights:
        ends |= {end + step for end in ends for step in (-1, 1)}
    if spec.vision_tower and tape.run.images:
        ends |= set(range(len(spec.vision_tower.taps) + 1))
    layers = layers_of(spec)
    if hands_up_weights and spec.dense_layers:
        ends |= {spec.dense_layers - 1, spec.dense_layers}
    for kind in {layer for layer in layers if layer.keys == "reuses"}:  # the top two start the shared gradients
        ends |= set([index for index, layer in enumerate(layers) if layer == kind][-2:])
    # Shared keys can keep their layer's input, which the layer below made, until the step ends.
    ends |= {index - 1 for index, layer in enumerate(layers) if layer.keys == "shares"}
    turns = _turning_points(tape, layers, modules) | firsts
    eras = [sum(turn <= index for turn in turns) for index in range(spec.num_layers)]
    kinds: list[object] = list(zip(layers, modules.stack, eras, strict=True))
    if tape.run.checkpoint_skip_layers:  # whether a layer's output lasts then depends on the layer above
        ends = set(range(spec.num_layers))
    if tape.run.fsdp_wrap == "layers":  # a layer runs while its neighbours are gathered or reduced
        beside = [(), *(each.modules for each in modules.stack), ()]
        kinds = list(zip(beside, kinds, beside[2:], strict=False))
    return _alike(kinds, ends | turns)


def _turning_points(tape: Tape, layers: Sequence[LayerSpec], modules: Modules) -> set[int]:
    """Layers that can change what all above them do.

    The first of each mixer and MLP can upcast the hidden states. Below the first that trains there may be no graph.
    """
    branches = [(layer.mixer, layer.mlp) for layer in layers]
    trained = (*(tape.run.lora_targets or ()), *(tape.run.modules_to_save or ()))
    training = [each for each in set(modules.stack) if any(m.matches(name) for m in each.modules for name in trained)]
    return {*map(branches.index, branches), min(map(modules.stack.index, training), default=0)}


def _alike(layers: Sequence[object], apart: Container[int]) -> list[Layers]:
    kinds: dict[object, list[int]] = {}
    for index, kind in enumerate(layers):
        kinds.setdefault(index if index in apart else kind, []).append(index)
    return list(map(tuple, kinds.values()))


def _tower_groups(tower: Tower | None, sizes: VisionTower | None, fold: bool) -> list[Group]:
    """`sizes` is for a tower that runs."""
    if tower is None:
        return []

    def group(layers: Layers, modules: Sequence[Module]) -> Group:
        kind = layers_of(tower_spec(sizes))[0] if sizes and layers else None
        return Group(layers, {each.role: Weights(each) for each in modules}, tower.list_path, kind, in_tower=True)

    indices = range(tower.num_layers)
    ends = {0, tower.num_layers - 1, *sizes.taps, *(tap + 1 for tap in sizes.taps)} if sizes else set()
    kinds = [str(index in sizes.full_layers) if sizes else "" for index in indices]
    return [group((), tower.outer), *(group(each, tower.layer) for each in _alike(kinds, ends if fold else indices))]


def empty_network(tape: Tape, spec: ModelSpec, *, fold: bool = True) -> Network:
    def group(layers: Layers, *modules: Module) -> Group:
        return Group(layers, {module.role: Weights(module) for module in modules})

    def layer(indices: Layers) -> Group:
        own = modules.stack[indices[0]]
        return replace(group(indices, *own.modules), list_path=own.list_path, kind=layers_of(spec)[indices[0]])

    modules = modules_built(spec, tape.run.head, tape.run.num_labels, tape.behaviours)
    placement = placement_of(tape.job) if tape.run.strategy == "split" else None
    cards = placement.layers if placement else ()
    layers = _representatives(tape, spec, modules, cards) if fold else [(index,) for index in range(spec.num_layers)]
    network = Network(
        tape,
        spec,
        before=group((), *modules.before),
        layers=[layer(each) for each in layers],
        after=group((), *modules.after),
        vision=_tower_groups(modules.vision, spec.vision_tower if tape.run.images else None, fold),
        audio=_tower_groups(modules.audio, None, fold),
    )
    if placement:
        _place(network, placement)
    return network


def _place(network: Network, placement: Placement) -> None:
    network.placement = placement
    for group in (*network.towers, network.before, network.after):
        for weights in group.modules.values():
            weights.card = placement.card_of(weights.module)
    for layer in network.layers:
        layer.card = placement.cards[layer.layers[0]]
        for weights in layer.modules.values():
            weights.card = layer.card
