"""The process's own state: its random generators, and what it holds on the card."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vramfit.gpus.capacity import Capacity
from vramfit.readers.live.launch import OFF_THE_CARDS, device_map_of


@contextmanager
def seeds_kept() -> Iterator[None]:
    """A data set or a collator may draw numbers."""
    import numpy
    import torch

    states = random.getstate(), numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _tensors_of(trainer: Any) -> Iterator[Any]:
    """Those that the estimate counts, and that may exist already."""
    from torch import Tensor, nn

    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    for model in (each for each in (trainer.model, *others) if isinstance(each, nn.Module)):
        yield from model.buffers()
        for each in model.parameters():
            scales = getattr(getattr(each, "quant_state", None), "absmax", None)
            yield from (part for part in (each, each.grad, scales) if part is not None)
    for state in getattr(trainer.optimizer, "state", {}).values():
        yield from (each for each in state.values() if isinstance(each, Tensor))


def _bytes_on(device: Any, tensors: Iterable[Any]) -> int:
    storages = (each.untyped_storage() for each in tensors if each.device == device)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def room_for(trainer: Any, card: Capacity, *, holds_vllm: bool) -> Capacity:
    """That of the trainer's card. A split model is judged by the one of its cards that has the least."""
    import torch

    rooms = []
    for index in set(device_map_of(trainer).values()) - set(OFF_THE_CARDS):
        with torch.cuda.device(index):
            rooms.append(_room_on(torch.device("cuda", index), trainer, card, holds_vllm))
    rooms = rooms or [_room_on(torch.device(trainer.args.device), trainer, card, holds_vllm)]
    return min(rooms, key=lambda room: room.free_bytes or 0)


def _room_on(device: Any, trainer: Any, card: Capacity, holds_vllm: bool) -> Capacity:
    """What is free now, with what the estimate counts again. Anything else in use stays taken."""
    import torch

    cuda, known = torch.cuda, card.known_card
    free_bytes, total_bytes = cuda.mem_get_info()
    own_bytes = _bytes_on(device, _tensors_of(trainer))
    # vLLM's tensors cannot be told from a script's own, and its share is part of the estimate.
    foreign_bytes = 0 if holds_vllm else max(0, cuda.memory_allocated() - own_bytes)
    # A sleeping vLLM's memory counts as both free and reserved.
    most_bytes = max(free_bytes, known.free_bytes) if known else total_bytes
    room_bytes = min(free_bytes + cuda.memory_reserved(), most_bytes)
    return replace(
        card,
        free_bytes=max(1, room_bytes - foreign_bytes),
        held_by_others_bytes=most_bytes - room_bytes if known else 0,
    )
