"""Finds the parts of a model that transformers built, whatever its family calls them."""

import re
from collections.abc import Iterator

import torch

_WRAPPERS = {"base_model", "model", "transformer", "language_model", "base_layer", "default", "modules_to_save"}
_MLP = re.compile(
    r"mlp|ffn|feed_?forward|moe|expert|DenseReluDense|^(fc\d|ff\.|intermediate|output\.|(up|down|gate)_proj)",
    re.IGNORECASE,
)


def short_name(path: str) -> str:
    """A module's or a weight's dotted name, without its layer's number and what every name shares."""
    parts = path.split(".")
    numbered = next((index for index, part in enumerate(parts[:-1]) if part.isdigit()), -1)
    kept = [part for part in parts[numbered + 1 :] if part not in _WRAPPERS and not part.isdigit()]
    return ".".join(kept) or "model"


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def is_projection(module: torch.nn.Module) -> bool:
    """A linear layer, with its adapter if it has one, or a bank of experts."""
    stacked = any(weight.dim() == 3 and min(weight.shape) > 1 for weight in module.parameters(recurse=False))
    return is_linear(getattr(module, "base_layer", module)) or stacked


def _stacks(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """The outermost lists of modules."""
    outer = None
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) and not (outer and path.startswith(outer)):
            outer = path + "."
            yield path, module


def _stacks_of_layers(model: torch.nn.Module) -> dict[str, list[torch.nn.Module]]:
    """The decoder's layers, after the encoder's. A vision or audio tower has a stack too, but not beside the tokens."""
    embedding = model.get_input_embeddings()
    home = next((path for path, module in model.named_modules() if module is embedding), "").split(".")

    def rank(stack: tuple[str, torch.nn.ModuleList]) -> tuple[bool, int, int, int]:
        parts = stack[0].split(".")
        shared = next((i for i, (a, b) in enumerate(zip(parts, home, strict=False)) if a != b), len(home))
        deep = any(is_projection(inner) for inner in stack[1][0].modules() if inner is not stack[1][0])
        return deep, shared, -len(parts), sum(weight.numel() for weight in stack[1].parameters())

    stacks = list(_stacks(model))
    groups = [stacks]
    if getattr(model.config, "is_encoder_decoder", False):
        groups = [[each for each in stacks if side in each[0].split(".")] for side in ("encoder", "decoder")]
    return {path: list(layers) for path, layers in (max(group, key=rank) for group in groups if group)}


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """In the order in which they run. ALBERT runs each of its groups several times."""
    layers = [layer for stack in _stacks_of_layers(model).values() for layer in stack]
    if getattr(model.config, "num_hidden_groups", None) == len(layers):
        depth = model.config.num_hidden_layers
        return [layers[index * len(layers) // depth] for index in range(depth)]
    return layers


def scans_sequences(model: torch.nn.Module) -> bool:
    """State-space and linear-attention layers begin with a short convolution along the sequence."""
    return any(isinstance(module, torch.nn.Conv1d) for layer in layers_of(model) for module in layer.modules())


def paths_by_group(model: torch.nn.Module) -> dict[str, list[str]]:
    """What each of the three LoRA switches adapts. Whatever mixes tokens counts as attention."""
    embedding, stacks = model.get_input_embeddings(), tuple(path + "." for path in _stacks_of_layers(model))
    groups: dict[str, list[str]] = {"embedding": [], "attention": [], "mlp": []}
    for path, module in model.named_modules():
        if module is embedding:
            groups["embedding"].append(path)
        elif is_linear(module) and path.startswith(stacks):
            name = short_name(path)
            if name.rpartition(".")[2] not in ("gate", "router", "shared_expert_gate"):
                groups["mlp" if _MLP.search(name) else "attention"].append(path)
    return groups
