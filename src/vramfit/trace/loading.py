"""from_pretrained with no checkpoint to read, then peft's preparation and adapters."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from vramfit.run.job import Job
from vramfit.trace import recipe
from vramfit.trace.anatomy import short_name
from vramfit.trace.device import Device
from vramfit.trace.storage import DTYPES, block_of, is_known, rename

_UNQUANTIZED_EXPERTS = (
    "transformers keeps this model's experts in one tensor, which bitsandbytes does not quantize: they stay 16-bit."
)


@dataclass(frozen=True)
class Loaded:
    model: Any  # inside peft's wrapper, if it has adapters
    base: Any
    parameters: int
    trainable_parameters: int
    warm_up_bytes: int


def load(device: Device, job: Job) -> Loaded:
    run = job.run
    with device.on_host():
        model = base = recipe.build(job)
        parameters = sum(weight.numel() for weight in base.parameters())
        if run.method == "qlora":
            quantizer = AutoHfQuantizer.from_config(recipe.quantization_config(job), pre_quantized=False)
            quantizer.preprocess_model(model=base, device_map=None, keep_in_fp32_modules=_kept_wide(base, job))
    warm_up_bytes = _warm_up_bytes(base, job)
    _place_weights(device, base, job)
    if run.method == "qlora":
        quantizer.postprocess_model(base)
        if any(weight.dim() == 3 and "expert" in name for name, weight in base.named_parameters()):
            device.notes[_UNQUANTIZED_EXPERTS] = None
        recipe.widen(base, run)
        _name_weights(base)
        if recipe.widens_everything(run) and job.behaviours.kbit_prep_empties_cache:
            device.ledger.empty_cache()
        if run.kbit_prep == "norms":
            recipe.keep_only_norms_wide(base, run)
    if run.method != "full":
        start = len(device.ledger.entries)
        model = recipe.add_adapters(base, job)
        for block in device.ledger.blocks_since(start):
            if block.op in ("empty", "randn", "zeros") and not block.alive:  # peft makes adapters on the host
                block.counted = False
    _name_weights(base, adapted=run.method != "full")
    if run.checkpointing:
        recipe.enable_checkpointing(base, run)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return Loaded(model, base, parameters, trainable, warm_up_bytes)


def _kept_wide(model: Any, job: Job) -> list[str]:
    """The modules that from_pretrained loads in fp32 whatever the dtype."""
    for_fp16 = getattr(model, "_keep_in_fp32_modules", None) if job.run.dtype == "fp16" else None
    return [*(for_fp16 or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def _quantized_bytes(weight: Any) -> float | None:
    """Of one element."""
    return {"Params4bit": 0.5, "Int8Params": 1}.get(type(weight).__name__)


def _warm_up_bytes(model: Any, job: Job) -> int:
    """caching_allocator_warmup. It needs a device map, which quantization implies and TRL sets."""
    run, behaviours = job.run, job.behaviours
    if not behaviours.loading_warms_allocator or not (run.method == "qlora" or run.trainer == "trl"):
        return 0
    item_bytes = DTYPES[run.dtype].itemsize
    if behaviours.warm_up_counts_quantized_bytes:
        return int(sum(weight.numel() * (_quantized_bytes(weight) or item_bytes) for weight in model.parameters()))
    total = sum(weight.numel() for weight in model.parameters()) * item_bytes
    return int(total // 2 if run.method == "qlora" else total)


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in name.split(".")]


def _place_weights(device: Device, model: Any, job: Job) -> None:
    """Each weight reaches the card unquantized, in the order of the checkpoint's names."""
    wide = _kept_wide(model, job)
    for name, weight in sorted(model.named_parameters(), key=lambda item: _natural(item[0])):
        label, dtype = _weight_label(name), DTYPES[job.run.dtype]
        if _quantized_bytes(weight):
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            setattr(module, leaf, _quantize(device, module, label, dtype))
            continue
        if any(re.search(rf"(^|\.){re.escape(kept)}($|\.)", name) for kept in wide):
            dtype = torch.float32
        placed = device.new(label, weight.shape, dtype if weight.is_floating_point() else weight.dtype, "weights")
        if weight.is_meta:  # the bias of a quantized layer
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, torch.nn.Parameter(placed, requires_grad=False))
        else:
            weight.data = placed
    placed_buffers: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer not in placed_buffers:
                copy = placed_buffers[buffer] = buffer.detach().clone()
                if not block_of(copy):
                    device.track(copy, "clone", known=is_known(copy))
            setattr(module, name, placed_buffers[buffer])


def _quantize(device: Device, module: Any, label: str, dtype: torch.dtype) -> Any:
    """Bnb4bitQuantize and Bnb8bitQuantize."""
    blank, label = module.weight, f"{label}, before quantizing"
    whole = staged = device.new(label, blank.shape, dtype)
    if type(blank).__name__ == "Int8Params":  # it goes back to the host, and returns as fp16
        staged = device.new(label, blank.shape, torch.float16)
    return type(blank)(staged, requires_grad=False, **vars(blank)).to(whole.device)


def _weight_label(name: str) -> str:
    module, _, leaf = short_name(name).rpartition(".")
    return f"{module} {leaf}".strip()


def _name_weights(model: Any, *, adapted: bool = False) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        label = _weight_label(name)
        rename(tensor, label, "adapters" if adapted and tensor.requires_grad else "weights")
        state = getattr(tensor, "quant_state", None)
        inner = getattr(state, "state2", None)
        parts = {
            "scales": getattr(state, "absmax", getattr(tensor, "SCB", None)),
            "scales of scales": getattr(inner, "absmax", None),
            "offset": getattr(state, "offset", None),
            "code book": getattr(state, "code", None),
            "code book of scales": getattr(inner, "code", None),
        }
        for part, held in parts.items():
            if held is not None:
                rename(held, f"{label} {part}", "weights")
