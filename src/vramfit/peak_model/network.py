"""A model's weights on the card, with as few layers as can stand for all of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from vramfit.memory.recorder import Layers
from vramfit.memory.timeline import Shape
from vramfit.models.modules import Module, modules_of
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.autograd import checkpoint
from vramfit.peak_model.quantization import Quantized
from vramfit.peak_model.tape import Leaf, Storage, Tape, Tensor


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

    def __getitem__(self, role: str) -> Weights:
        return self.modules[role]


LayerFunction = Callable[[Tensor], Tensor]


def checkpointed(layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
    return checkpoint(function, x, x.tape.run.checkpointing)


@dataclass(eq=False)
class Network:
    tape: Tape
    spec: ModelSpec
    before: Group
    layers: list[Group]
    after: Group
    unused: list[Group]  # loaded but never run, such as a vision tower
    buffers: list[Storage] = field(default_factory=list)
    # Every layer is called through this, which is where sharding gathers its weights.
    run_layer: Callable[[Group, LayerFunction, Tensor], Tensor] = checkpointed

    def each(self, window: str, order: list[Group] | None = None) -> Iterator[Weights]:
        """Every module, with the recorder told which layers it stands for."""
        for group in order or [*self.unused, self.before, *self.layers, self.after]:
            if group not in self.layers:
                self.tape.enter(window)
            self.tape.enter(window, group.layers)
            yield from group.modules.values()
        self.tape.enter(window)

    def counted(self) -> Iterator[tuple[Weights, int]]:
        for group in (*self.unused, self.before, *self.layers, self.after):
            for weights in group.modules.values():
                yield weights, len(group.layers) or 1


def parameter(tape: Tape, label: str, shape: Shape, dtype: str, category: str, *, trainable: bool) -> Tensor:
    tensor = tape.new(label, shape, dtype, category)
    tensor.node = Leaf() if trainable else None
    return tensor


def leaf_of(trainable: Tensor) -> Leaf:
    assert isinstance(trainable.node, Leaf)
    return trainable.node


def _representatives(spec: ModelSpec) -> list[Layers]:
    """The bottom layer, one for each kind of layer in between, and the top layer."""
    last = spec.num_layers - 1
    middle: dict[bool, list[int]] = {}
    for index in range(1, last):
        middle.setdefault(spec.slides(index), []).append(index)
    return [(0,), *map(tuple, middle.values()), (last,)] if last else [(0,)]


def empty_network(tape: Tape, spec: ModelSpec, *, fold: bool = True) -> Network:
    def group(layers: Layers, *modules: Module) -> Group:
        return Group(layers, {module.role: Weights(module) for module in modules})

    modules = modules_of(spec)
    layers = _representatives(spec) if fold else [(index,) for index in range(spec.num_layers)]
    return Network(
        tape,
        spec,
        before=group((), *modules.before),
        layers=[group(indices, *modules.layer) for indices in layers],
        after=group((), *modules.after),
        unused=[group(tuple(range(count)), module) for module, count in modules.unused],
    )
