"""--oom: the out-of-memory message that a user pastes."""

import sys
from typing import TYPE_CHECKING, Any

from vramfit.cli.command import Call, file_path
from vramfit.errors import VramfitError
from vramfit.options.declared import CARD, Option

if TYPE_CHECKING:
    from vramfit.oom.message import Message

OOM = Option(
    "oom", file_path, "FILE", "Diagnose the CUDA or HIP out-of-memory message in this file; - is stdin.", "", CARD
)


def pasted(call: Call) -> "Message | None":
    if (path := call.value(OOM)) is None:
        return None
    from vramfit.files import read_stream, read_text
    from vramfit.oom.message import MAX_PASTE_BYTES, parse_message
    from vramfit.report.streams import note

    if "Tried to allocate" in call.raw[OOM.name]:  # the message itself, in quotes
        return parse_message(call.raw[OOM.name], "--oom")
    if str(path) != "-":
        return parse_message(read_text(path, MAX_PASTE_BYTES), str(path))
    if sys.stdin is None or sys.stdin.isatty():
        note("Paste the message, then press Ctrl-D.")
    return parse_message(read_stream(sys.stdin.buffer, "stdin", MAX_PASTE_BYTES) if sys.stdin else "", "stdin")


def card_of(message: "Message", given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The options that the message implies, and a note on each."""
    implied: dict[str, Any] = {}
    notes = []
    if message.capacity_bytes and "test_set_gpu_mem_capacity" not in given:
        implied["test_set_gpu_mem_capacity"] = message.capacity_bytes
        notes.append("The capacity is what PyTorch could have had, by the pasted message.")
    if message.card and "gpu" not in given:
        implied["gpu"] = message.card
        notes.append(f"By its size the card is taken to be a {message.card}. --gpu names another.")
    elif "gpu" not in given and not message.runtime.is_reference:  # it would get an A100's kernels
        raise VramfitError(
            f"The message is from {message.runtime.name}, and gives no known card's size. Name the card, or one of its "
            "family, with --gpu: see `vramfit gpus`."
        )
    return implied, notes
