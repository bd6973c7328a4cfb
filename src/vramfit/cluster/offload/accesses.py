"""A model's parameters in the order of their first use, and the operations of one training step."""

from math import prod
from typing import NamedTuple

from vramfit.cluster.inputs import LAYER_ROLES
from vramfit.models.modules import Module, modules_of
from vramfit.models.spec import ModelSpec


class Accesses(NamedTuple):
    """Sizes are in elements."""

    labels: list[str]
    sizes: list[int]  # of the parameters that go into chunks
    steps: list[tuple[int, ...]]  # forward, then backward with its recomputation
    shared: int  # a tied embedding, which has a block of its own and is in no step
    largest_module: int
    segment: int  # what one recomputation reads; 0 without checkpointing


def accesses_of(spec: ModelSpec, checkpointing: bool) -> Accesses:
    modules = modules_of(spec)
    tied = sum(prod(module.shape) for module in modules.after if module.tied)
    labels: list[str] = []
    sizes: list[int] = []

    def step(module: Module, prefix: str = "") -> tuple[int, ...]:
        tensors = {"weight": prod(module.shape), "bias": module.shape[0] * module.bias}
        if module.tied or (tied and module.role == "embed"):
            del tensors["weight"]
        first = len(sizes)
        for name, size in tensors.items():
            if size:
                labels.append(f"{prefix}{module.path}.{name}")
                sizes.append(size)
        return tuple(range(first, len(sizes)))

    in_order = sorted(modules.layer, key=lambda module: LAYER_ROLES.index(module.role))
    before = [step(module) for module in modules.before]
    layers = [[step(module, f"{index}.") for module in in_order] for index in range(modules.num_layers)]
    after = [step(module) for module in modules.after]
    for module, count in modules.unused:  # never loaded, and still given a place
        for index in range(count):
            step(module, f"{index}.")

    steps = before + [each for layer in layers for each in layer] + after + after[::-1]
    for layer in reversed(layers):
        steps += (layer if checkpointing else []) + layer[::-1]
    steps += before[::-1]
    return Accesses(
        labels=labels,
        sizes=sizes,
        steps=[each for each in steps if each],
        shared=tied,
        largest_module=max(tied, *(module.parameters for module, _ in modules.counted())),
        segment=sum(module.parameters for module in modules.layer) if checkpointing else 0,
    )
