"""Stands in for the flash-attn package, under transformers' own code for padding and dtypes."""

import sys
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as utils

from vramfit.run.refusals import WIDEST_FLASH_HEAD
from vramfit.trace.cuda.attention import FusedAttention
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.patching import Patches

NAME = "flash_attention_2"


def install(device: Device, patches: Patches) -> None:
    dense, varlen = partial(_dense, device), partial(_varlen, device)
    if hasattr(utils, "_lazy_imports"):
        with_cache = [None] if hasattr(utils, "_flash_with_kvcache_fn") else []
        patches.set(utils, "_lazy_imports", lambda *_, **__: (dense, varlen, *with_cache, _pad, _unpad))
        for name in list(vars(utils)):  # what an earlier import left, and what this one will
            if name == "_loaded_implementation" or (name.endswith("_fn") and name.startswith("_")):
                patches.set(utils, name, None)
        utils.lazy_import_flash_attention(NAME)
        patches.set(
            PreTrainedModel, "_check_and_adjust_attn_implementation", lambda model, *_, **__: _accept(patches, model)
        )
        return
    stand_ins = {"flash_attn_func": dense, "flash_attn_varlen_func": varlen, "pad_input": _pad, "unpad_input": _unpad}
    stand_ins |= {"index_first_axis": torch.Tensor.__getitem__, "_flash_supports_window_size": True}
    for name, stand_in in stand_ins.items():
        patches.set(utils, name, stand_in)
    patches.set(PreTrainedModel, "_check_and_enable_flash_attn_2", classmethod(partial(_enable, patches)))


def _require_support(patches: Patches, model_class: Any) -> None:
    if not any(getattr(model_class, name, False) for name in ("_supports_flash_attn", "_supports_flash_attn_2")):
        raise ValueError(f"{model_class.__name__} does not support Flash Attention 2")
    # Some models import this only if the package is installed.
    patches.set(sys.modules[model_class.__module__], "_flash_attention_forward", utils._flash_attention_forward)


def _accept(patches: Patches, model: Any) -> str:
    _require_support(patches, type(model))
    return NAME


def _enable(patches: Patches, model_class: Any, config: Any, *_: Any, **__: Any) -> Any:
    _require_support(patches, model_class)
    config._attn_implementation = NAME
    return config


def _require_narrow_heads(query: Any) -> None:
    if query.shape[-1] > WIDEST_FLASH_HEAD:
        raise ValueError(f"FlashAttention takes heads of up to {WIDEST_FLASH_HEAD}, and these have {query.shape[-1]}")


def _dense(device: Device, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    _require_narrow_heads(query)
    return FusedAttention.apply(device, "flash", 0, query, key, value, None)


def _varlen(
    device: Device, query: Any, key: Any, value: Any, cu_seqlens_q: Any, *_: Any, softcap: float = 0.0, **__: Any
) -> Any:
    """transformers reads off this signature that the kernel can cap its scores, which takes no memory."""
    _require_narrow_heads(query)
    rows = (each.unsqueeze(0) for each in (query, key, value))
    return FusedAttention.apply(device, "flash", len(cu_seqlens_q) - 1, *rows, None).squeeze(0)


def _pad(packed: torch.Tensor, indices: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """bert_padding.pad_input."""
    return _Scatter.apply(packed, indices, batch * length).unflatten(0, (batch, length))


def _unpad(padded: torch.Tensor, mask: torch.Tensor, *_: Any) -> Any:
    indices, starts, longest = utils._get_unpad_data(mask)
    return padded.flatten(0, 1)[indices], indices, starts, longest


class _Scatter(torch.autograd.Function):  # type: ignore[misc]
    """bert_padding.IndexPutFirstAxis, which saves only the indices."""

    @staticmethod
    def forward(ctx: Any, packed: torch.Tensor, indices: torch.Tensor, rows: int) -> torch.Tensor:
        ctx.save_for_backward(indices)
        return packed.new_zeros(rows, *packed.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient[ctx.saved_tensors[0]], None, None
