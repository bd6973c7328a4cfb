"""A checkpoint's size, and the temporaries that from_pretrained allocates as it loads one. Both engines use these."""

from math import prod
from typing import NamedTuple

from vramfit.gpus.figures import figure
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.module import Module
from vramfit.options.targets import modules_built
from vramfit.run.job import Job
from vramfit.units import ITEM_BYTES

Scratch = tuple[str, tuple[int, ...], str]  # a label, a shape and a dtype

UNSTACKED = "experts before stacking"
_MXFP4_BLOCK = 32  # weights that share one scale
_MXFP4_CHUNK = 2**25 * _MXFP4_BLOCK  # weights that convert_moe_packed_tensors unpacks at once


class Conversion(NamedTuple):
    held: list[Scratch]  # until the weight exists
    passing: list[Scratch]  # freed before the weight is made


def is_prequantized(job: Job) -> bool:
    model = job.model
    if job.format and job.format.saved_only:
        return True
    return model.spec.prequantized if model.spec else bool((model.config or {}).get("quantization_config"))


def warms_allocator(job: Job) -> bool:
    """caching_allocator_warmup runs under a device map, which quantization implies and some trainers set."""
    has_device_map = job.run.method == "qlora" or job.trainer.loads_with_device_map or job.run.strategy == "split"
    return job.behaviours.loading_warms_allocator and has_device_map


def loading_outruns_quantization(job: Job) -> bool:
    """convert_and_load_state_dict_in_model's threads send weights to the card without waiting for the quantizer.

    How far ahead they get depends on the disk. At worst, every weight arrives before one is quantized.
    """
    run = job.run
    threaded = run.async_load and job.behaviours.loading_outruns_quantization
    return threaded and run.method == "qlora" and not is_prequantized(job)


def transposes_on_card(job: Job) -> bool:
    """Bnb4bitQuantize transposes a Conv1D's weight, and Params4bit copies that. Elsewhere it is done on the host."""
    return bool(job.format and job.format.has_blocks) and job.behaviours.quantizing_transposes_on_card


def expert_conversion(job: Job, shape: tuple[int, ...]) -> Conversion:
    """The temporaries of loading one stack of a layer's experts."""
    spec, run = job.model.spec, job.run
    if spec and spec.checkpoint_dtype == "mxfp4":
        return _from_mxfp4(job, prod(shape))
    if job.behaviours.experts_are_fused and (spec is None or spec.has_separate_experts):
        # MergeModulelist and Concatenate each hold their input and their output.
        return Conversion([(UNSTACKED, shape, run.dtype)], [])
    return Conversion([], [])


def _from_mxfp4(job: Job, count: int) -> Conversion:
    """convert_moe_packed_tensors. From 5.2 it starts again on the host if the card has no room for its indices."""
    dtype, blocks, pairs = job.run.dtype, (count // _MXFP4_BLOCK,), (min(count, _MXFP4_CHUNK) // 2,)
    held: list[Scratch] = [
        ("mxfp4 experts, two to a byte", (count // 2,), "uint8"),
        ("mxfp4 scales", blocks, "uint8"),
        ("mxfp4 exponents", blocks, "int32"),
        ("dequantized experts, before transposing", (count,), dtype),
    ]
    if job.behaviours.mxfp4_unpacking_retries_on_host:
        return Conversion(held, [])
    indices: Scratch = ("indices into the mxfp4 code", pairs, "int64")
    return Conversion(held, [indices, indices, ("values of the mxfp4 code", pairs, dtype)])


def is_quantized(job: Job, module: Module) -> bool:
    run, format, spec = job.run, job.format, job.model.spec
    if format is None or spec is None or module.kind == "tensor":
        return bool(format and module.group == "experts" and (format.saved_only or run.quantize_experts))
    # peft trains a copy of whatever is named a classifier, so that must not be quantized.
    is_head = module.group == "head" or module.role == "classifier" or "classifier" in module.path
    if module.kind != "linear" or is_head or module.skipped or is_kept_wide(module, spec):
        return False
    if module.role == "router" and spec.routing == "every":  # a subclass, which the quantizer passes over
        return False
    # get_keys_to_not_convert spares the model's last module, which is not its head where that is tied.
    last = "audio" if spec.audio_tower else "vision"
    if spec.tied_embeddings and (module.name, module.group) == ("embedding_projection", last):
        return False
    # Those who quantize ahead of time calibrate on text, and leave the towers out.
    return not (module.in_tower and (format.saved_only or spec.dynamic))


def is_kept_wide(module: Module, spec: ModelSpec) -> bool:
    """_keep_in_fp32_modules, which are also never quantized."""
    if spec.kept_from_fp16 == "norms":
        return module.kind == "norm"
    return spec.kept_from_fp16 == "mlp_output" and module.role == "down"


def _counted(job: Job) -> list[tuple[Module, int]]:
    assert job.model.spec
    return modules_built(job.model.spec, job.run.head, job.run.num_labels, job.behaviours).counted()


def _quantized_bytes(job: Job) -> float:
    """Bytes per quantized weight, with its share of a block's scale: one byte or four for every 64 weights."""
    assert job.format
    scale = (1 if job.run.double_quant else 4) / 64 * job.format.has_blocks
    return (job.run.quant_bits or job.format.bits) / 8 + scale


def stored_bytes(job: Job, dtype: str) -> int:
    """The size of the weights in a checkpoint. Unquantized ones are counted in `dtype`."""
    return int(
        sum(
            count * module.parameters * (_quantized_bytes(job) if is_quantized(job, module) else ITEM_BYTES[dtype])
            for module, count in _counted(job)
        )
    )


def unknown_skipped_bytes(job: Job) -> tuple[int, bool]:
    """What a dynamic checkpoint's unnamed 16-bit modules add, and whether that is known or only a bound."""
    spec = job.model.spec
    if not (spec and spec.dynamic and job.format) or spec.unquantized:
        return 0, True
    if spec.published_bytes:
        return max(0, spec.published_bytes - stored_bytes(job, "bf16")), True
    return int(figure("dynamic_kept_share") * saved_by_quantizing(job)), False


def saved_by_quantizing(job: Job) -> int:
    whole = sum(count * module.parameters for module, count in _counted(job)) * ITEM_BYTES["bf16"]
    return whole - stored_bytes(job, "bf16")


def adapter_slot_bytes(job: Job) -> int:
    """vLLM keeps room for a 16-bit adapter on every linear layer."""
    linears = [(module, count) for module, count in _counted(job) if module.kind == "linear" and module.group != "head"]
    rank = max(job.run.vllm_lora_rank or 0, job.run.lora_r or 0)
    return rank * sum(count * sum(module.shape) for module, count in linears) * ITEM_BYTES["bf16"]
