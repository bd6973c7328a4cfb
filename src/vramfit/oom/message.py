"""Reads the message that PyTorch's caching allocator raises, in the wordings since torch 1.0."""

import re
from dataclasses import dataclass, field

from vramfit.errors import VramfitError
from vramfit.gpus.architectures import CUDA, ROCM, Runtime
from vramfit.gpus.cards import NOT_ON_A_MAC, all_cards
from vramfit.oom.frames import Frames, frames_of
from vramfit.units import GIB, KIB, MIB

MAX_PASTE_BYTES = 8 * MIB

_SIZE = r"(\d{1,12}(?:\.\d{1,6})? ?(?:bytes|[KMG]iB))"
_UNITS = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\[(?:rank|default)\d{1,6}\]:|\\n|[│>*`]")
_LONGEST_MESSAGE = 3000
_SAME_CARD = 0.02  # drivers differ by this share in the capacity that they report
# The cudaMallocAsync backend gives the same figures as a table.
_ASYNC = re.compile(
    rf"Currently allocated : {_SIZE} Requested : {_SIZE} Device limit : {_SIZE} Free \(according to CUDA\): {_SIZE}"
)
_OTHER_DEVICE = re.compile(r"\b(MPS|XPU|NPU)(?: backend)? out of memory")
_OF_ROCM = re.compile(r"\bHIP out of memory|PYTORCH_HIP_ALLOC_CONF")
# Each figure, in the newer wording and then the older.
_FIGURES = {
    # torch 2.1 misspelt capacity.
    "total": (rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity"),
    "free": (rf"of which {_SIZE} is free", rf"{_SIZE} free"),
    "allocated": (rf"{_SIZE} is allocated by PyTorch", rf"{_SIZE} already allocated"),
    "idle": (rf"{_SIZE} is reserved by PyTorch but unallocated", rf"{_SIZE} cached"),
    "reserved": (rf"{_SIZE} reserved in total",),
    "own": (rf"this process has {_SIZE} memory in use",),
    "allowed": (rf"{_SIZE} allowed",),
}


@dataclass(frozen=True)
class Message:
    requested_bytes: int
    rounding_bytes: int  # the request was printed to within this much
    # The rest are None where the message was cut short, as torch 2.3 cuts it.
    total_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    idle_bytes: int | None = None  # reserved by PyTorch, and holding no tensor
    own_bytes: int | None = None  # all that this process holds, its CUDA context included
    allowed_bytes: int | None = None  # set_per_process_memory_fraction
    frames: Frames = field(default=Frames(), metadata={"internal": True})
    runtime: Runtime = field(default=CUDA, metadata={"internal": True})

    @property
    def capacity_bytes(self) -> int | None:
        """What PyTorch could have had."""
        if None in (self.total_bytes, self.free_bytes, self.allocated_bytes):
            return None
        within_reach = (self.allocated_bytes or 0) + (self.idle_bytes or 0) + (self.free_bytes or 0)
        # Windows lets a process spill past the card.
        return max(MIB, min(within_reach, self.total_bytes or 0, self.allowed_bytes or within_reach))

    @property
    def card(self) -> str | None:
        """The known card nearest in size, if any is near."""
        total = self.total_bytes or 0
        cards = (card for card in all_cards() if card.is_observed and card.architecture.runtime == self.runtime)
        nearest = min(cards, key=lambda card: abs(card.total_bytes - total))
        return nearest.name if abs(nearest.total_bytes - total) <= _SAME_CARD * total else None


def _bytes(size: str) -> tuple[int, int]:
    """With half of its last digit."""
    number = size.rstrip("bytesKMGiB ")
    unit = _UNITS[size[len(number) :].strip()]
    return round(float(number) * unit), int(unit / 10 ** len(number.partition(".")[2]) / 2)


def _own_bytes(text: str, reserved: int) -> int | None:
    """In a container the message cannot tell which process is this one. It is the nearest that is large enough."""
    sizes = (_bytes(size)[0] for size in re.findall(rf"Process \d+ has {_SIZE} memory", text))
    return min((size for size in sizes if size >= 0.99 * reserved), default=None)


def parse_message(paste: str, source: str) -> Message:
    """The first message of a log, which may be wrapped, coloured, quoted or prefixed with ranks."""
    text = " ".join(_DECORATION.sub(" ", paste).split())
    text = _ASYNC.sub(r"Tried to allocate \2 (\3 total capacity; \1 already allocated; \4 free)", text)
    request = re.search(rf"Tried to allocate {_SIZE}", text)
    if request is None:
        if re.search(r"(CUDA|HIP) error: out of memory|(CU|HIP)BLAS_STATUS_ALLOC_FAILED", text):
            raise VramfitError(
                f"{source} holds an error of the driver, not of PyTorch's allocator, and that gives no figures. "
                "As a rule another process has filled the card: see nvidia-smi or amd-smi."
            )
        raise VramfitError(
            f"{source} holds no 'CUDA out of memory. Tried to allocate' with a size. Paste the whole message."
        )
    if other := _OTHER_DEVICE.search(text, max(0, request.start() - _LONGEST_MESSAGE), request.start()):
        reason = NOT_ON_A_MAC if other[1] == "MPS" else "vramfit models only CUDA and ROCm."
        raise VramfitError(f"{source} holds an error of {other[1]}. {reason} Drop --oom.")
    is_rocm = _OF_ROCM.search(text, max(0, request.start() - _LONGEST_MESSAGE), request.end() + _LONGEST_MESSAGE)
    frames = frames_of(text[: request.start()])
    text = text[request.end() : request.end() + _LONGEST_MESSAGE].partition("Tried to allocate")[0]
    found = {
        name: _bytes(match[1])[0]
        for name, wordings in _FIGURES.items()
        if (match := next(filter(None, (re.search(each, text) for each in wordings)), None))
    }
    if "reserved" in found and "allocated" in found:
        found["idle"] = max(0, found["reserved"] - found["allocated"])
    own = found.get("own") or _own_bytes(text, found.get("allocated", 0) + found.get("idle", 0))
    if own and own > found.get("total", own):  # Windows has no figure for a process, and torch prints 2**64 bytes
        own = None
    figures = {f"{name}_bytes": found.get(name) for name in ("total", "free", "allocated", "idle", "allowed")}
    requested, rounding = _bytes(request[1])
    return Message(requested, rounding, own_bytes=own, frames=frames, runtime=ROCM if is_rocm else CUDA, **figures)
