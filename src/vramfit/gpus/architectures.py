"""What a card's architecture decides: its libraries, and which of their kernels it gets."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple


class Runtime(NamedTuple):
    name: str
    context: str
    collectives: str
    buffers_figure: str  # in figures.json: what one communicator takes
    is_reference: bool  # the engines mirror its kernels, and the shares of a card's rates were measured under it


CUDA = Runtime("CUDA", "CUDA", "NCCL", "nccl_bytes", is_reference=True)
ROCM = Runtime("ROCm", "HIP", "RCCL", "rccl_bytes", is_reference=False)

# Whether SDPA has its flash and memory-efficient kernels. `recent` is from AOTriton 0.12 on.
Fused = Literal["always", "recent", "by build", "never"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    runtime: Runtime
    generation: str
    capability: tuple[int, int]  # as torch.cuda.get_device_capability gives it
    flash_versions: tuple[int, ...]  # of FlashAttention
    fused_attention: Fused = "always"
    uses_aotriton: bool = False  # for SDPA's fused kernels
    prefers_cudnn: bool = False  # check_prefer_cudnn_attention
    is_cramped: bool = False  # too little shared memory for flash's backward at some head sizes
    flash_has_sinks: bool = False
    flash_trains_only_in_triton: bool = False
    has_tf32: bool = False  # transformers' is_torch_tf32_available
    blas_mib: int | None = None  # one thread's workspaces. None where torch's release decides
    most_channel_mib: int = 0  # of one communicator, where it opens more channels than on the card that was measured
    expands_in_every_build: bool = True  # expandable_segments


# The first compute capability of each generation.
_GENERATIONS = {
    (10, 0): "Blackwell",
    (9, 0): "Hopper",
    (8, 9): "Ada",
    (8, 0): "Ampere",
    (7, 5): "Turing",
    (7, 0): "Volta",
    (0, 0): "Pascal",
}
# By the start of an LLVM target. The kernels are from AOTriton's util.cc, whose isArchExperimentallySupported
# listed gfx950, gfx1100, gfx1151 and gfx1201 in one release or another before 0.12, and still lists other Radeons.
_TARGETS: dict[str, tuple[str, Fused]] = {
    "gfx908": ("CDNA 1", "never"),
    "gfx90a": ("CDNA 2", "always"),
    "gfx90": ("GCN 5", "never"),
    "gfx94": ("CDNA 3", "always"),
    "gfx95": ("CDNA 4", "recent"),
    "gfx101": ("RDNA 1", "never"),
    "gfx103": ("RDNA 2", "never"),
    "gfx1151": ("RDNA 3.5", "recent"),
    "gfx115": ("RDNA 3.5", "by build"),
    "gfx1100": ("RDNA 3", "recent"),
    "gfx11": ("RDNA 3", "by build"),
    "gfx1201": ("RDNA 4", "recent"),
    "gfx120": ("RDNA 4", "by build"),
    "": ("ROCm", "by build"),
}
# parseChosenWorkspaceSize and parseCUDABlasLtWorkspaceSize, in CublasHandlePool.cpp. ROCm never shares the two.
_HIPBLAS_MIB, _LARGE_HIPBLAS_MIB, _HIPBLASLT_MIB = 32, 128, 76
# MAXCHANNELS in RCCL's device.h, which cards before the MI300 stay far below. A channel receives from one neighbour
# in its ring and from three in its tree, each into a buffer of the size that NVIDIA/nccl#1685 logs.
_MOST_CHANNELS, _PEERS, _BUFFER_MIB = 128, 4, 10


@cache
def architecture_of(capability: tuple[int, int], target: str = "") -> Architecture:
    """`target` is an AMD card's, such as gfx942. Its capability, here 9.4, says nothing of NVIDIA's kernels."""
    return _amd(capability, target) if target else _nvidia(capability)


def capability_of(target: str) -> tuple[int, int]:
    """The last two digits are the minor version and the stepping, in hexadecimal."""
    return int(target[3:-2]), int(target[-2], 16)


def _nvidia(capability: tuple[int, int]) -> Architecture:
    major = capability[0]
    return Architecture(
        runtime=CUDA,
        generation=next(name for first, name in _GENERATIONS.items() if capability >= first),
        capability=capability,
        flash_versions={8: (2, 3), 9: (2, 3, 4)}.get(major, (2, 4) if major > 9 else ()),
        prefers_cudnn=major in (9, 10),
        is_cramped=(8, 6) <= capability <= (8, 9) or major == 12,
        flash_has_sinks=major >= 9,
        has_tf32=major >= 8,
    )


def _amd(capability: tuple[int, int], target: str) -> Architecture:
    generation, fused = next(facts for start, facts in _TARGETS.items() if target.startswith(start))
    is_large = generation in ("CDNA 3", "CDNA 4", "ROCm")
    return Architecture(
        runtime=ROCM,
        generation=generation,
        capability=capability,
        flash_versions=() if fused == "never" else (2,),
        fused_attention=fused,
        uses_aotriton=True,
        is_cramped=capability[0] == 12,  # sdp_utils.cpp takes RDNA 4 for sm120
        flash_trains_only_in_triton=generation.startswith("RDNA 3"),
        blas_mib=(_LARGE_HIPBLAS_MIB if is_large else _HIPBLAS_MIB) + _HIPBLASLT_MIB,
        most_channel_mib=_MOST_CHANNELS * _PEERS * _BUFFER_MIB if is_large else 0,
        expands_in_every_build=False,
    )
