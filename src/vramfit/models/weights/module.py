"""One module that holds weights, and the choices of a run that decide which modules a model has."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

Kind = Literal["linear", "embedding", "norm", "tensor"]  # tensor: a bare parameter or a convolution
Part = Literal["embedding", "attention", "mlp", "experts", "head", "vision", "audio", "other"]


@dataclass(frozen=True)
class Module:
    role: str  # what the layers call it, whatever the family does
    path: str  # the end of its dotted name, which is what peft matches
    kind: Kind
    group: Part  # experts: the weights of all of a layer's experts, stacked
    shape: tuple[int, ...]  # of the weight: outputs × inputs, or rows × width. Stacked experts come first.
    bias: bool = False
    tied: bool = False  # the weight is the embedding's
    former_names: tuple[str, ...] = ()  # in earlier releases. peft still takes them.
    inputs_first: bool = False  # transformers keeps the weight as inputs × outputs, the reverse of `shape`
    skipped: bool = False  # the checkpoint is quantized, but for this
    by_path: bool = False  # stacked experts whose name a linear layer has too. peft takes the name for that one.
    clipped: bool = False  # it clamps its input and its output, between four numbers that it keeps

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parameters(self) -> int:
        return (0 if self.tied else prod(self.shape)) + (self.shape[0] if self.bias else 0)

    @property
    def takes_adapter(self) -> bool:
        return self.kind in ("linear", "embedding") or self.group == "experts" or bool(self.former_names)

    @property
    def target_names(self) -> tuple[str, ...]:
        """A fused weight goes by the names of the linear layers that it was, which every release takes."""
        return self.former_names if self.kind == "tensor" and self.former_names else (self.name,)

    @property
    def is_in_all_linear(self) -> bool:
        """peft's all-linear also takes what was a linear layer in transformers 4, and leaves out the head."""
        is_head = self.group == "head" or self.path.startswith("classifier")
        return (self.kind == "linear" or bool(self.former_names)) and not is_head

    def needs_target_parameters(self, *, takes_former_names: bool) -> bool:
        """peft's target_modules reaches a bare weight only by a former name, in the releases that take those."""
        return self.kind == "tensor" and not (self.former_names and takes_former_names)

    def matches(self, target: str) -> bool:
        """peft's check_target_module_exists, for a list of names."""
        if self.by_path and "." not in target:
            return False
        return self.path == target or self.path.endswith("." + target) or target in self.former_names

    @property
    def in_tower(self) -> bool:
        return self.group in ("vision", "audio")


class Build(NamedTuple):
    """Without a head, an encoder is counted as AutoModel builds it: with its pooler and nothing above."""

    head: str | None = None
    num_labels: int = 2
    fused_experts: bool = True


def linear(role: str, group: Part, outputs: int, inputs: int, bias: bool = False, *, tied: bool = False) -> Module:
    return Module(role, "", "linear", group, (outputs, inputs), bias, tied)


def table(role: str, rows: int, width: int, group: Part = "other", *, tied: bool = False) -> Module:
    return Module(role, "", "embedding", group, (rows, width), tied=tied)


def tensor(role: str, *shape: int, group: Part = "other", bias: bool = False) -> Module:
    return Module(role, "", "tensor", group, shape, bias)
