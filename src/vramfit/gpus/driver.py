"""Asking this machine's driver about the GPU that a run would use: the first visible one."""

import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.gpus.architectures import architecture_of, capability_of
from vramfit.gpus.cards import assumed_context, matching_cards
from vramfit.units import MIB

# The driver's device on Linux, and its stand-in under WSL.
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")
_AMD_DEVICE_FILE = "/dev/kfd"


class Reading(NamedTuple):
    name: str
    capability: tuple[int, int]
    free_bytes: int  # to PyTorch, once the run's own context exists
    held_by_others_bytes: int
    target: str = ""  # an AMD card's


def host_platform() -> str:
    """WSL counts as Windows, whose driver it uses."""
    if sys.platform == "win32" or "microsoft" in os.uname().release.lower():
        return "windows"
    return "linux"


def read_gpu() -> Reading | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not re.fullmatch(r"\d{1,9}|(GPU|MIG)-.+", visible, re.ASCII):
        return None  # CUDA stops at the first entry that names no device, such as -1 or nothing
    # NVML goes first, before torch makes a context that it would count as someone else's.
    try:
        nvml, ambiguity = _read_nvml(visible), None
    except VramfitError as error:
        nvml, ambiguity = None, error
    # Importing torch takes seconds, so it needs a sign of a GPU.
    has_amd = os.path.exists(_AMD_DEVICE_FILE)
    if nvml or ambiguity or has_amd or "torch" in sys.modules or any(map(os.path.exists, _DEVICE_FILES)):
        reading = _read_torch()
        if reading and nvml and reading.name == nvml.name:
            return reading._replace(held_by_others_bytes=nvml.held_by_others_bytes)
        if reading:
            return reading
    if ambiguity:
        raise ambiguity
    return nvml or (_read_amdsmi() if has_amd else None)


def _context_bytes(name: str, capability: tuple[int, int], target: str = "") -> int:
    return max(
        (card.context_bytes for card in matching_cards(name.partition(" MIG")[0])),
        default=assumed_context(architecture_of(capability, target))[0],
    )


def _read_torch() -> Reading | None:
    if "torch" not in sys.modules and not _has_cuda_build():
        return None
    try:
        import torch

        if not torch.cuda.is_available():
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        # A ROCm build answers through torch.cuda too.
        is_rocm = getattr(torch.version, "hip", None)
        target = torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0] if is_rocm else ""
    except (ImportError, OSError, RuntimeError):  # a broken install, or a card too full for a context
        return None
    held_bytes = total_bytes - free_bytes - _context_bytes(name, (major, minor), target)
    if target:  # HIP loads its kernels later, and so has yet to take most of the context
        free_bytes = max(0, free_bytes - _context_bytes(name, (major, minor), target))
    return Reading(name, (major, minor), free_bytes, max(0, held_bytes), target)


def _has_cuda_build() -> bool:
    package = find_spec("torch")
    if package is None or package.origin is None:
        return False
    version = Path(package.origin).with_name("version.py")
    return not version.is_file() or bool(re.search(r"(?m)^(cuda|hip)\b.*= ['\"]", version.read_text("utf-8")))


def _read_amdsmi() -> Reading | None:
    try:
        import amdsmi
    except (ImportError, OSError, KeyError, AttributeError):  # the last three where its library is missing or older
        return None
    try:
        amdsmi.amdsmi_init()
    except amdsmi.AmdSmiException:
        return None
    try:
        device = _amd_device(amdsmi)
        if device is None:
            return None
        chip, memory = amdsmi.amdsmi_get_gpu_asic_info(device), amdsmi.amdsmi_get_gpu_vram_usage(device)
    except amdsmi.AmdSmiException:
        return None
    finally:
        amdsmi.amdsmi_shut_down()
    name, target = chip["market_name"], chip.get("target_graphics_version", "")
    if not re.fullmatch(r"gfx(9|1\d)[\da-f]{2}", target):  # not every release gives it as LLVM does
        target = next((card.target for card in matching_cards(name)), "")
    if not target:
        raise VramfitError(f"amdsmi does not say what kind of card {name} is. Install torch for ROCm, or use --gpu.")
    capability, used_bytes = capability_of(target), memory["vram_used"] * MIB
    free_bytes = memory["vram_total"] * MIB - used_bytes - _context_bytes(name, capability, target)
    return Reading(name, capability, max(0, free_bytes), used_bytes, target)


def _amd_device(amdsmi: Any) -> Any:
    """amdsmi lists every card, in an order of its own. ROCR_VISIBLE_DEVICES picks first, and HIP's from those."""
    devices = amdsmi.amdsmi_get_processor_handles()
    if devices[1:] and not hasattr(amdsmi, "amdsmi_get_gpu_enumeration_info"):
        raise VramfitError("This amdsmi does not say how HIP numbers the cards. Install torch for ROCm, or use --gpu.")
    if devices[1:]:
        devices = sorted(devices, key=lambda device: amdsmi.amdsmi_get_gpu_enumeration_info(device)["hip_id"])
    of_hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for visible in (os.environ.get("ROCR_VISIBLE_DEVICES"), of_hip):
        if visible is None:
            continue
        if "GPU-" in visible:
            raise VramfitError("amdsmi cannot find a card by its UUID here. Give its index, or use --gpu.")
        by_index = {str(index): device for index, device in enumerate(devices)}
        devices = [by_index[each] for each in takewhile(by_index.__contains__, map(str.strip, visible.split(",")))]
    return devices[0] if devices else None


def _read_nvml(visible: str) -> Reading | None:
    try:
        import pynvml as nvml
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    try:
        device = _nvml_device(nvml, visible)
        if device is None:
            return None
        # A MIG slice has memory of its own, and its parent's kernels.
        if visible.startswith("MIG-"):
            parent, parts = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device), [device]
        else:
            parent, parts = device, _mig_slices(nvml, device)
        name, (major, minor) = nvml.nvmlDeviceGetName(parent), nvml.nvmlDeviceGetCudaComputeCapability(parent)
        # Given the whole card, CUDA takes one slice, and NVML does not say which.
        memory = min((_memory(nvml, each) for each in parts or [device]), key=lambda each: each.free)
        free_bytes = max(0, memory.free - _context_bytes(name, (major, minor)))
        # Under its parent's name, a saved answer would be read back as the whole card.
        return Reading(f"{name} MIG slice" if parts else name, (major, minor), free_bytes, memory.used)
    except nvml.NVMLError:
        return None
    finally:
        nvml.nvmlShutdown()


def _memory(nvml: Any, device: Any) -> Any:
    try:
        return nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2)
    except nvml.NVMLError:  # an older driver, which counts its own reservation as used
        return nvml.nvmlDeviceGetMemoryInfo(device)


def _is_in_mig_mode(nvml: Any, device: Any) -> bool:
    try:
        return bool(nvml.nvmlDeviceGetMigMode(device)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    except nvml.NVMLError:  # most cards have no such mode
        return False


def _mig_slices(nvml: Any, device: Any) -> list[Any]:
    if not _is_in_mig_mode(nvml, device):
        return []
    slices = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        with suppress(nvml.NVMLError):  # no slice has this index
            slices.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
    if not slices:
        raise VramfitError("This GPU is in MIG mode and has no slice that a run could use. Create one, or use --gpu.")
    return slices


def _nvml_device(nvml: Any, visible: str) -> Any:
    """NVML itself ignores CUDA_VISIBLE_DEVICES."""
    if visible.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(visible)
    devices = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    if visible.startswith("GPU-"):  # any prefix that is unique
        named = [device for device in devices if nvml.nvmlDeviceGetUUID(device).startswith(visible)]
        return named[0] if len(named) == 1 else None
    # Left to itself, CUDA lists a MIG slice in place of the whole cards.
    divided = [device for device in devices if _is_in_mig_mode(nvml, device)]
    if divided and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return divided[0]
    if int(visible) >= len(devices):
        return None
    names = list(dict.fromkeys(nvml.nvmlDeviceGetName(device) for device in devices))
    if len(names) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise VramfitError(
            f"This machine's GPUs differ ({', '.join(names)}), and CUDA may number them unlike nvidia-smi, so device "
            f"{visible} could be any of them. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, here and for the run, or use --gpu."
        )
    return devices[int(visible)]
