"""from_pretrained with no checkpoint to read, then peft's preparation and adapters."""

import re
from dataclasses import dataclass
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import WINDOWS
from vramfit.models.media import TOWER_PATH
from vramfit.run.checkpoint import (
    UNSTACKED,
    expert_conversion,
    is_prequantized,
    transposes_on_card,
    warms_allocator,
)
from vramfit.run.job import Job
from vramfit.trace import adapters, recipe
from vramfit.trace.anatomy import short_name
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import DTYPES, block_of, is_known, rename
from vramfit.trace.notes import are_stacked_experts

CODE_BOOK = "8-bit code book"


@dataclass(frozen=True)
class Loaded:
    model: Any  # inside peft's wrapper, if it has adapters
    base: Any
    reference: Any  # DPO's frozen copy, or None
    parameters: int
    trainable_parameters: int
    warm_up_bytes: int


def load(device: Device, job: Job) -> Loaded:
    run = job.run
    base, parameters, warm_up_bytes = _from_pretrained(device, job)
    if run.method == "qlora":
        recipe.upcast(base, run)
        _name_weights(base)
        if recipe.upcasts_everything(run) and job.behaviours.kbit_prep_empties_cache:
            device.ledger.empty_cache()
        if run.kbit_prep == "norms":
            recipe.keep_only_norms_wide(base, run)
    adapters.apply_casts(base, job.casts_before_adapters())
    model = base if run.method == "full" else _add_adapters(device, base, job)
    for path, weight in model.named_parameters() if run.train_vision is False else ():
        weight.requires_grad_(weight.requires_grad and not TOWER_PATH.search(path))
    adapters.apply_casts(model, job.casts_after_adapters())
    _name_weights(base, adapted=run.method != "full")
    if run.checkpointing:
        recipe.enable_checkpointing(base, run)
    reference = None
    if run.dpo_reference == "model":
        reference = _from_pretrained(device, job)[0].eval()
        _name_weights(reference, owner="reference ")
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return Loaded(model, base, reference, parameters, trainable, warm_up_bytes)


def _from_pretrained(device: Device, job: Job) -> tuple[Any, int, int]:
    """The model on the card, its number of parameters, and the bytes of the warm-up block."""
    quantizer = None
    with device.on_host():
        model = recipe.build(job)
        parameters = sum(weight.numel() for weight in model.parameters())
        if job.run.method == "qlora":
            quantizer = AutoHfQuantizer.from_config(recipe.quantization_config(job), pre_quantized=False)
        wide = _kept_wide(model, job, quantizer)
        if quantizer:
            quantizer.preprocess_model(model=model, device_map=None, keep_in_fp32_modules=wide)
    warm_up_bytes = _warm_up_bytes(model, job)
    start = len(device.ledger.entries)
    _place_weights(device, model, job, wide)
    if quantizer and is_prequantized(job):
        # Such a checkpoint holds the results of quantizing, so nothing that makes them reaches the card.
        for block in device.ledger.blocks_since(start):
            block.counted = (block.alive and block.label != CODE_BOOK) or block.label == UNSTACKED
    if quantizer:
        quantizer.postprocess_model(model)
    return model, parameters, warm_up_bytes


def _add_adapters(device: Device, base: Any, job: Job) -> Any:
    device.ledger.enter(WINDOWS[0], 0)  # a section of their own: a replay loads the weights once for every rank
    start = len(device.ledger.entries)
    model = peft.get_peft_model(base, adapters.lora_config(base, job))
    # peft makes adapters on the host. One that it moves without a cast is the same tensor here, and stays counted.
    for block in device.ledger.blocks_since(start):
        if block.op in ("empty", "randn", "zeros") and not block.alive:
            block.counted = False
    adapters.cast_adapters(model, job)
    return model


def _kept_wide(model: Any, job: Job, quantizer: Any) -> list[str]:
    """The modules that from_pretrained loads in fp32 whatever the dtype."""
    narrow = job.run.dtype == "fp16" or getattr(quantizer, "use_keep_in_fp32_modules", False)
    for_fp16 = getattr(model, "_keep_in_fp32_modules", None) if narrow else None
    return [*(for_fp16 or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def _quantized_bytes(weight: Any) -> float | None:
    """Of one element."""
    return {"Params4bit": 0.5, "Int8Params": 1}.get(type(weight).__name__)


def _warm_up_bytes(model: Any, job: Job) -> int:
    """The block that caching_allocator_warmup reserves."""
    run, behaviours = job.run, job.behaviours
    if not warms_allocator(job):
        return 0
    item_bytes = DTYPES[run.dtype].itemsize
    if behaviours.warm_up_counts_quantized_bytes:
        return int(sum(weight.numel() * (_quantized_bytes(weight) or item_bytes) for weight in model.parameters()))
    total = sum(weight.numel() for weight in model.parameters()) * item_bytes
    return int(total // 2 if run.method == "qlora" else total)


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in name.split(".")]


def _place_weights(device: Device, model: Any, job: Job, wide: list[str]) -> None:
    """Each weight reaches the card unquantized, in the order of the checkpoint's names."""
    for name, weight in sorted(model.named_parameters(), key=lambda item: _natural(item[0])):
        label, dtype = _weight_label(name), DTYPES[job.run.dtype]
        if _quantized_bytes(weight):
            _quantize(device, job, model, name, device.new(f"{label}, before quantizing", weight.shape, dtype))
            continue
        if any(re.search(rf"(^|\.){re.escape(kept)}($|\.)", name) for kept in wide):
            dtype = torch.float32
        sources = _convert_experts(device, job, weight) if are_stacked_experts(name, weight) else None
        placed = device.new(label, weight.shape, dtype if weight.is_floating_point() else weight.dtype, "weights")
        del sources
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


def _convert_experts(device: Device, job: Job, weight: Any) -> list[torch.Tensor]:
    conversion = expert_conversion(job, tuple(weight.shape))
    held = [device.new(label, shape, DTYPES[dtype]) for label, shape, dtype in conversion.held]
    with keep_alive([device.new(label, shape, DTYPES[dtype]) for label, shape, dtype in conversion.passing]):
        return held


def _quantize(device: Device, job: Job, model: Any, name: str, whole: torch.Tensor) -> None:
    """Bnb4bitQuantize and Bnb8bitQuantize."""
    module = model.get_submodule(name.rpartition(".")[0])
    blank, staged = module.weight, whole
    if type(blank).__name__ == "Int8Params":  # it goes back to the host, and returns as fp16
        staged = device.new(f"{_weight_label(name)}, before quantizing", blank.shape, torch.float16)
    elif transposes_on_card(job) and issubclass(getattr(module, "source_cls", object), Conv1D):
        staged = whole.view(blank.shape[::-1]).T
    module.weight = type(blank)(staged, requires_grad=False, **vars(blank)).to(whole.device)


def _weight_label(name: str) -> str:
    module, _, leaf = short_name(name).rpartition(".")
    return f"{module} {leaf}".strip()


def _name_weights(model: Any, *, adapted: bool = False, owner: str = "") -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        label = owner + _weight_label(name)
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
