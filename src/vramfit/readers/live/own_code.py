"""Finds code of the user's own that takes part in a step: overrides, hooks, callbacks and reward functions."""

import dis
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from vramfit.trainers.common.key_lists import key_list
from vramfit.trainers.python.keywords import extensions

_LIBRARIES = (
    *("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "deepspeed", "liger_kernel", "torchao"),
    *("gptqmodel", "awq", "fla", "kernels"),
)
_TRACKERS = ("wandb", "mlflow", "swanlab", "clearml", "comet_ml", "neptune", "aim", "dvclive", "trackio", "tqdm")
# They use torch on the host at most.
_ON_THE_HOST = (*_TRACKERS, "datasets", "evaluate", "huggingface_hub", "numpy", "scipy", "sklearn", "safetensors")
# The methods of a trainer that are no part of a step.
_BESIDE_A_STEP = re.compile(
    r"__\w+__|_?(save|log|push|create_model_card|create_scheduler|get_(train|eval)_sampler|get_decay|floating_point)\w*"
)
_LIGHT_CALLBACKS = re.compile(r"transformers\..*|trl\..*\.(RichProgress|SyncRefModel)Callback")
# Code that names one of these could allocate on the card, unless the name that follows only looks or saves.
_HEAVY = {"model", "ref_model", "optimizer", "cuda", "device"}
_LOOKING = re.compile(
    r"=model|\.((save|push|print|is|num|reset|get_device)_\w+|log(_metrics)?|args|config|state|param_groups|\w*memory\w*"
    r"|mem_get_info|empty_cache|synchronize|current_device|device_count)"
)
_LIGHT_MODULES = re.compile(r"^torch\b|tokeniz|processing_|trainer_(utils|callback)|training_args|logging|^trl.rewards")


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_of_a_library(module: str | None) -> bool:
    """One with a loader of its own also compiles modules, whose names begin with its own."""
    package = _package(module).lower()
    return package in _LIBRARIES or any(package.startswith(each.name) for each in extensions())


def modules_behind(function: Any) -> set[str]:
    """The modules that it and its wrappers were written in. functools.wraps copies __module__, and not the globals."""
    if isinstance(function, partial):
        return modules_behind(function.func)
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return {type(function).__module__}
    wrapped = modules_behind(function.__wrapped__) if hasattr(function, "__wrapped__") else set()
    return {function.__globals__.get("__name__") or function.__module__, *wrapped}


def _is_own(function: Any) -> bool:
    modules = modules_behind(function)
    return not all(is_of_a_library(each) or _package(each) in sys.stdlib_module_names for each in modules)


@cache
def _uses_torch(package: str) -> bool:
    modules = (each for name, each in list(sys.modules.items()) if _package(name) == package)
    return package not in _ON_THE_HOST and any("torch" in getattr(each, "__dict__", ()) for each in modules)


def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return _package(module) in sys.stdlib_module_names or "-packages" in file


def _words(code: CodeType) -> Iterator[str]:
    """The names and texts that it uses, in order. An attribute begins with a dot, and an assignment with =."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _words(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{each.argval}"
        elif each.opname in ("STORE_ATTR", "STORE_FAST"):
            yield f"={'.' * ('ATTR' in each.opname)}{each.argval}"
        elif each.opname.startswith(("LOAD", "IMPORT", "STORE_FAST_LOAD")):
            values = each.argval if isinstance(each.argval, tuple) else [each.argval]
            yield from (value for value in values if isinstance(value, str))


class _Reach:
    """Whether code could put tensors on the card. It is read, and never called."""

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}

    def is_heavy(self, thing: Any) -> bool:
        if id(thing) in self.seen or isinstance(thing, str | bytes | int | float | None):
            return False
        self.seen[id(thing)] = thing
        if isinstance(thing, dict | list | tuple | set):
            return any(map(self.is_heavy, thing.values() if isinstance(thing, dict) else thing))
        if isinstance(thing, partial):
            return self.is_heavy([thing.func, thing.args, thing.keywords])
        if isinstance(thing, MethodType):
            return self._runs_heavy(thing.__func__, vars(thing.__self__) if hasattr(thing.__self__, "__dict__") else {})
        if isinstance(thing, FunctionType) and not _is_installed(thing.__module__):
            return self._runs_heavy(thing, {})
        return self._is_heavy_object(thing)

    def _is_heavy_object(self, thing: Any) -> bool:
        has_name = isinstance(thing, type | FunctionType)
        module = thing.__name__ if isinstance(thing, ModuleType) else (thing if has_name else type(thing)).__module__
        if isinstance(thing, sys.modules["torch"].nn.Module) or getattr(thing, "is_cuda", False) is True:
            return True
        if not _is_installed(module):
            return _uses_torch(_package(module)) if isinstance(thing, ModuleType) else self._has_heavy_method(thing)
        return not _LIGHT_MODULES.search(module) and _uses_torch(_package(module))

    def _has_heavy_method(self, thing: Any) -> bool:
        kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
        if any(is_of_a_library(each.__module__) and each.__name__.endswith("Trainer") for each in kinds):
            return True
        members = [each for kind in kinds if not _is_installed(kind.__module__) for each in vars(kind).items()]
        methods = (getattr(each, "__func__", each) for name, each in members if name != "__init__")
        fields = getattr(thing, "__dict__", {})
        return any(self._runs_heavy(each, fields) for each in methods if isinstance(each, FunctionType))

    def _runs_heavy(self, function: Any, fields: Any) -> bool:
        if not isinstance(function, FunctionType) or _is_installed(function.__module__):
            return self._is_heavy_object(function)
        function = inspect.unwrap(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        cells.pop("__class__", None)
        names = ChainMap({name: each.cell_contents for name, each in cells.items()}, function.__globals__, sys.modules)
        settings = {f"=.{name}" for name in ("should_evaluate", *key_list("training_arguments").read)}
        for word, following in pairwise([*_words(function.__code__), ""]):
            named = fields.get(word[1:]) if word.startswith(".") else [defaults.get(word), names.get(word)]
            if word in settings:
                return True
            if not _LOOKING.fullmatch(following) and (word.removeprefix(".") in _HEAVY or self.is_heavy(named)):
                return True
        return False


def _of_the_trainer(trainer: Any) -> Iterator[tuple[str, str]]:
    base = next(each for each in type(trainer).__mro__ if is_of_a_library(each.__module__))
    for name in dir(base):
        usual, own = inspect.getattr_static(base, name), inspect.getattr_static(trainer, name)
        is_method = isinstance(usual, FunctionType | staticmethod | classmethod)
        if is_method and _is_own(own) and not _BESIDE_A_STEP.fullmatch(name):
            yield name, f"of {type(trainer).__name__} is your own, and is not modelled"
    if (loss := getattr(trainer, "compute_loss_func", None)) and _is_own(loss):
        yield "compute_loss_func", "is a loss of your own"


def _of_the_model(model: Any) -> Iterator[tuple[str, str]]:
    for module in model.modules():
        kind = type(module)
        if not is_of_a_library(kind.__module__):
            yield kind.__name__, "is a module that is not transformers' own"
        elif _is_own(module.forward):
            yield f"{kind.__name__}.forward", "is replaced by code of your own"
        if (loss := vars(module).get("_loss_function")) and _is_own(loss):
            yield "loss_function", "is a loss of your own"
        kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
        for hook in (each for hooks in kinds for each in hooks.values() if _is_own(each)):
            name = getattr(hook, "__name__", type(hook).__name__)
            if "require_grad" not in name:  # enable_input_require_grads, written by hand
                yield name, "is a hook on the model, which may keep tensors"


def _of_callbacks(trainer: Any) -> Iterator[tuple[str, str]]:
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        if _LIGHT_CALLBACKS.fullmatch(path_of(kind)) or _package(kind.__module__) in _TRACKERS:
            continue
        if is_of_a_library(kind.__module__) and _package(kind.__module__) not in _LIBRARIES:
            continue  # a loader's library adds these itself, and its record covers them
        if _Reach().is_heavy(callback):
            yield kind.__name__, "is a callback that can reach the model or the card"
    for function in (*getattr(trainer, "reward_funcs", ()), *(getattr(trainer, "tools", None) or ())):
        if not hasattr(function, "parameters") and _Reach().is_heavy(function):
            yield getattr(function, "__name__", type(function).__name__), "can reach a model or the card"
    if trainer.compute_metrics and _Reach().is_heavy(trainer.compute_metrics):
        yield "compute_metrics", "can reach a model or the card"


def own_code(trainer: Any) -> dict[str, str]:
    """By name, what each piece does."""
    return dict((*_of_the_trainer(trainer), *_of_the_model(trainer.model), *_of_callbacks(trainer)))
