"""Ordinary ops that take another path on CUDA, or allocate inside their kernels."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import OUTLIERS, ROUTING
from vramfit.run.job import Job
from vramfit.run.kernels import cublas_workspace_bytes, has_grouped_matmul
from vramfit.run.routing import busiest_expert
from vramfit.trace.fake.device import Device, Kernel, name_of
from vramfit.trace.fake.eager import contiguous
from vramfit.trace.fake.patching import Patches
from vramfit.trace.fake.storage import block_of, is_known
from vramfit.units import MIB

aten = torch.ops.aten
WORKSPACE = "cuBLAS workspace"
_EXPERTS = "transformers.integrations.moe"
_MOST_UNSORTED_TOKENS = 3072  # embedding_dense_backward_cuda
_ROWS_PER_PARTIAL_SUM = 10  # NROWS_PER_THREAD in EmbeddingBackwardKernel.cu


def install(device: Device, patches: Patches, job: Job) -> None:
    patches.composite("aten::dropout", _dropout)
    patches.composite("aten::isfinite", _is_finite)
    patches.composite("aten::softmax.int", partial(_softmax, aten._softmax))
    patches.composite("aten::log_softmax.int", partial(_softmax, aten._log_softmax))
    if hasattr(aten, "_fused_rms_norm_backward"):
        patches.composite("aten::rms_norm", partial(_rms_norm, device))
    device.kernels["_softmax_backward_data"] = partial(_softmax_backward, device)
    device.kernels["embedding_dense_backward"] = partial(_embedding_backward, device)
    experts = find_spec(_EXPERTS) and import_module(_EXPERTS)
    if hasattr(experts, "_can_use_grouped_mm") and not has_grouped_matmul(job):
        patches.set(experts, "_can_use_grouped_mm", lambda *_: False)
    device.kernels["topk"] = partial(_route, device, busiest_expert(job), device.kernels["topk"])
    workspaces: dict[tuple[bool, str], torch.Tensor] = {}
    patches.callback(workspaces.clear)
    device.kernels |= dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), partial(_product, device, job, workspaces))


def bound(device: Device, label: str, shape: Sequence[int], dtype: torch.dtype, place: str = OUTLIERS) -> torch.Tensor:
    """A tensor at the largest that the data can make it."""
    tensor = device.new(label, shape, dtype)
    if block := block_of(tensor):
        block.place = place
    return tensor


def _route(device: Device, busiest: list[tuple[str, int]], top_k: Kernel, op: Any, args: Any, kwargs: Any) -> Any:
    with keep_alive(
        [bound(device, label, (*args[0].shape[:-1], width), torch.float32, ROUTING) for label, width in busiest]
    ):
        return top_k(op, args, kwargs)


def _is_finite(source: torch.Tensor) -> torch.Tensor:
    """What a trace cannot know is taken to be finite, so BART's fp16 layers do not clamp."""
    if is_known(source):
        return ~(source.isinf() | source.isnan())
    return torch.ones((), dtype=torch.bool).expand(source.shape)


def _dropout(source: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Dropout.cpp: the fused kernel keeps a mask of one byte an element."""
    if not train or p == 0 or not source.numel():
        return source
    return aten.native_dropout(source, p, train)[0]


def _softmax(op: Any, source: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """SoftMax.cpp: only fp16 reaches fp32 without a copy."""
    if source.dtype == torch.float16 and dtype == torch.float32:
        return op(source, dim, True)
    return op(source if dtype is None else source.to(dtype), dim, False)


def _softmax_backward(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    gradient, output, _, dtype = args
    result = device.new("gradient of a softmax's input", gradient.shape, dtype, "gradients")
    contiguous(device, device.compute(aten.mul.Tensor, (gradient, output), {}))
    return result


class _FusedRmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, device: Device, source: torch.Tensor, weight: torch.Tensor | None, axes: int) -> Any:
        with keep_alive(source.contiguous()):
            output = torch.empty_like(source, memory_format=torch.contiguous_format)
            scales = device.new("norm statistics", source.shape[:-axes], torch.float32, "activations")
            ctx.save_for_backward(source, weight, scales)
            return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        source, weight, _ = ctx.saved_tensors
        with keep_alive(gradient.contiguous(), source.contiguous()):
            wanted = zip((source, weight), ctx.needs_input_grad[1:], strict=False)
            return None, *(each.new_empty(each.shape) if needed else None for each, needed in wanted), None


def _rms_norm(device: Device, source: torch.Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != source.dtype:  # layer_norm.cpp falls back to separate ops
        return aten.rms_norm.default.decompose(source, shape, weight, eps)
    return _FusedRmsNorm.apply(device, source, weight, len(shape))


def _embedding_backward(device: Device, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    gradient, tokens, rows = contiguous(device, args[0]), args[1].numel(), args[2]
    if tokens <= _MOST_UNSORTED_TOKENS:
        return device.compute(op, args, kwargs)
    with keep_alive([device.new("sorted tokens", (tokens,), torch.int64) for _ in range(2)]):
        result = device.compute(op, args, kwargs)
        partial_sums = tokens // _ROWS_PER_PARTIAL_SUM + min(tokens, rows)
        device.new("partial sums of the embedding's gradient", (partial_sums, gradient.shape[-1]), torch.float32)
        return result


def _suits_cublas(matrix: torch.Tensor) -> bool:
    """prepare_matrix_for_cublas: rows or columns must be contiguous, and must not overlap."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return bool(by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1)))


def _product(
    device: Device, job: Job, workspaces: dict[tuple[bool, str], torch.Tensor], op: Any, args: Any, kwargs: Any
) -> Any:
    result = kwargs["out"] if "out" in kwargs else device.compute(op, args, kwargs)
    matrices = [each for each in args if isinstance(each, torch.Tensor)][-2:]
    with keep_alive([contiguous(device, matrix) for matrix in matrices if not _suits_cublas(matrix)]):
        sizes = {"cuBLAS": cublas_workspace_bytes(job)}
        if name_of(op) == "addmm" and args[0].dim() == 1 and job.behaviours.cublaslt_has_own_workspace:
            sizes["cuBLASLt"] = MIB
        for library, size_bytes in sizes.items():
            thread = device.position.in_backward, library
            if thread not in workspaces and device.recording:
                workspaces[thread] = device.new(WORKSPACE, (size_bytes,), torch.uint8)
        return result
