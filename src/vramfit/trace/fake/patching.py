"""Changes to torch and the libraries that last for one trace."""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers.utils import logging as progress

_ABSENT = object()


def silence(stack: ExitStack) -> None:
    """The libraries' advice and progress bars, until the stack closes."""
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.WARNING)
    if progress.is_progress_bar_enabled():
        progress.disable_progress_bar()
        stack.callback(progress.enable_progress_bar)


class Patches(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._libraries: dict[str, Any] = {}

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def variable(self, name: str, value: str) -> None:
        if name in os.environ:
            self.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self.callback(os.environ.pop, name)
        os.environ[name] = value

    def kernel(self, op: str, key: str, function: Callable[..., Any]) -> None:
        """Replace an op, such as aten::softmax.int, at one dispatch key. Calls from C++ get it too."""
        namespace, _, name = op.partition("::")
        if namespace not in self._libraries:
            library = self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
            self.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            self._libraries[namespace].impl(name, function, key)

    def composite(self, op: str, function: Callable[..., Any]) -> None:
        """Replace an op below autocast and above autograd, which then differentiates what `function` calls."""
        self.kernel(op, "AutogradCPU", function)
