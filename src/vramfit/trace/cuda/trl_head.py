"""Sends TRL's fused head down its Triton path, whose kernels work in place."""

from types import SimpleNamespace
from typing import Any

import torch
from trl.kernels import chunked_logprob
from trl.trainer import utils

from vramfit.trace.fake.patching import Patches


class _Kernel:
    def __getitem__(self, grid: Any) -> Any:
        return lambda *_, **__: None


def _accumulate(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """_addmm_fp32: CUDA multiplies 16-bit matrices straight into the fp32 total."""
    if torch.__version__ < "2.8":  # compared as a version. Until then addmm had no out_dtype
        left, right = left.float(), right.float()
    torch.mm(left, right, out=total)


def install(patches: Patches) -> None:
    for module in (chunked_logprob, utils):
        patches.set(module, "_use_triton", lambda device: True)
    patches.set(chunked_logprob, "triton", SimpleNamespace(cdiv=lambda size, block: -(-size // block)))
    patches.set(chunked_logprob, "_forward_kernel", _Kernel())
    patches.set(chunked_logprob, "_backward_kernel", _Kernel())
    patches.set(chunked_logprob, "_addmm_fp32", _accumulate)
