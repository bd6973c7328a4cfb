"""Which kernels a run gets. Both engines follow these facts."""

from vramfit.run.job import Job
from vramfit.units import KIB, MIB

# These keep no scores. They are counted as PyTorch's memory-efficient kernel with a whole mask, which needs more.
MASKED_KERNELS = ("sdpa_efficient", "flex_attention", "xformers")


def sdpa_kernel(
    job: Job,
    dtype: str,
    head_size: int,
    *,
    masked: bool,
    grouped: bool,
    dropout: bool,
    learned_mask: bool = False,
    uneven: bool = False,
) -> str:
    """cudnn, flash, efficient or math, as select_sdp_backend in sdp_utils.cpp chooses.

    `grouped` means that the call has enable_gqa set and fewer key-value heads than query heads.
    `learned_mask` means that the mask needs a gradient, which cuDNN refuses (check_attn_mask_shape).
    `uneven` means that the values are not as wide as the keys, which flash refuses.
    """
    card = job.capacity.architecture
    if card.fused_attention == "never" and job.run.attention != "flex_attention":
        return "math"
    if job.run.attention in MASKED_KERNELS:
        return "efficient"
    if job.run.attention != "sdpa":
        return job.run.attention.removeprefix("sdpa_")
    capability, behaviours = job.capacity.capability, job.behaviours
    if capability >= (8, 0) and dtype != "fp32":
        cudnn_first = card.prefers_cudnn and behaviours.cudnn_attention_comes_first
        if cudnn_first and head_size in range(8, 129, 8) and not learned_mask:
            return "cudnn"
        refused = card.is_cramped and head_size > 192 and (head_size <= 224 or dropout)
        if not (masked or uneven or refused) and head_size <= 256:
            return "flash"
    supported = (dtype != "bf16" or capability >= (8, 0)) and head_size % (4 if dtype == "fp32" else 8) == 0
    if card.uses_aotriton:  # check_head_dim_size_mem_efficient. It never takes grouped heads
        takes_heads = head_size <= 512 if behaviours.aotriton_is_recent else head_size <= 256 and not uneven
        return "efficient" if supported and takes_heads and not grouped else "math"
    if supported and (not grouped or behaviours.efficient_attention_takes_grouped_heads):
        return "efficient"
    return "math"


def has_grouped_matmul(job: Job) -> bool:
    """_can_use_grouped_mm, in transformers' integrations/moe.py."""
    return job.capacity.has_bf16


def cublas_workspace_bytes(job: Job) -> int:
    """One thread's workspace, from CublasHandlePool.cpp. The main and autograd threads each keep one."""
    if size_mib := job.capacity.architecture.blas_mib:
        return size_mib * MIB
    major = job.capacity.capability[0]
    if major == 9 or (major > 9 and job.behaviours.blackwell_has_large_workspace):
        return 32 * MIB
    return 2 * 4096 * KIB + 8 * 16 * KIB
