"""Finds the parts of a model that transformers built, whatever its family calls them."""

import re
from collections.abc import Iterator

import torch

_WRAPPERS = {"base_model", "model", "transformer", "language_model", "base_layer", "default", "modules_to_save"}
_MLP = re.compile(r"mlp|ffn|feed_?forward|moe|expert|^fc\d|^intermediate|^output\.|^(up|down|gate)_proj", re.IGNORECASE)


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
    stacked = any(weight.dim() == 3 for weight in module.parameters(recurse=False))
    return is_linear(getattr(module, "base_layer", module)) or stacked


def _stacks(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """The outermost lists of modules."""
    outer = None
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) and not (outer and path.startswith(outer)):
            outer = path + "."
            yield path, module


def _stack_of(model: torch.nn.Module) -> tuple[str, list[torch.nn.Module]]:
    """The decoder's layers. A vision or audio tower has a stack too, but not beside the token embedding."""
    embedding = model.get_input_embeddings()
    home = next((path for path, module in model.named_modules() if module is embedding), "").split(".")

    def rank(stack: tuple[str, torch.nn.ModuleList]) -> tuple[bool, int, int]:
        parts = stack[0].split(".")
        shared = next((i for i, (a, b) in enumerate(zip(parts, home, strict=False)) if a != b), len(home))
        deep = any(is_projection(inner) for inner in stack[1][0].modules() if inner is not stack[1][0])
        return deep, shared, sum(weight.numel() for weight in stack[1].parameters())

    path, layers = max(_stacks(model), key=rank, default=("", []))
    return path, list(layers)


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return _stack_of(model)[1]


def paths_by_group(model: torch.nn.Module) -> dict[str, list[str]]:
    """What each of the three LoRA switches adapts. Whatever mixes tokens counts as attention."""
    embedding, (stack, _) = model.get_input_embeddings(), _stack_of(model)
    groups: dict[str, list[str]] = {"embedding": [], "attention": [], "mlp": []}
    for path, module in model.named_modules():
        if module is embedding:
            groups["embedding"].append(path)
        elif is_linear(module) and path.startswith(stack + "."):
            name = short_name(path)
            if name.rpartition(".")[2] not in ("gate", "router", "shared_expert_gate"):
                groups["mlp" if _MLP.search(name) else "attention"].append(path)
    return groups
