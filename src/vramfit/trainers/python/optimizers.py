"""An optimizer that a script builds itself, as the `optim` that would build it."""

from collections.abc import Callable

_NAMES = {
    **{"AdamW": "adamw_torch", "Adam": "adamw_torch", "SGD": "sgd", "Adafactor": "adafactor"},
    **{"AdamW8bit": "adamw_8bit", "Adam8bit": "adamw_8bit", "PagedAdamW8bit": "paged_adamw_8bit"},
    **{"PagedAdamW": "paged_adamw_32bit", "PagedAdamW32bit": "paged_adamw_32bit", "AdamW4bit": "adamw_torch_4bit"},
}


def optim_of(path: str, setting: Callable[[str], object]) -> str:
    """`path` is its class with the module, and `setting` looks a keyword up. Any name but an `optim` is a doubt."""
    name = _NAMES.get(path.rpartition(".")[2], path)
    if name == "adamw_8bit" and "torchao" in path:
        return "adamw_torch_8bit"
    if extra := next(filter(setting, ("amsgrad", "momentum", "beta1")), None):
        return f"{name} with {extra}"
    return "adamw_torch_fused" if name == "adamw_torch" and setting("fused") is True else name
