"""Which card each module gets from a device_map. It mirrors _get_device_map of transformers and of accelerate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import inf, prod
from typing import NamedTuple

from vramfit import values
from vramfit.doubt import Doubt, Worst
from vramfit.models.weights.modules import Layer, Module, Modules
from vramfit.options.targets import modules_built
from vramfit.run.checkpoint import is_kept_wide, is_quantized, unknown_skipped_bytes
from vramfit.run.job import Job
from vramfit.units import ITEM_BYTES, format_bytes

_BUFFER = 1.25  # get_balanced_memory lets each card pass its share by this many of the largest module
_QUANTIZER_SHARE = 0.9  # of each card, which bitsandbytes' adjust_max_memory leaves to the weights
_ANY_SIZE = "1024TiB"
_TOWERS = "towers"
_Name = int | str  # a layer's index, or the role of a module outside the layers


class _Part(NamedTuple):
    """A module that is kept whole if it has a name, and may else be taken apart."""

    bytes: float
    name: _Name | None = None
    children: Sequence["_Part"] = ()

    def whole_parts(self) -> Iterator["_Part"]:
        if self.name is not None:
            yield self
        for child in self.children:
            yield from child.whole_parts()


def _holding(*children: _Part) -> _Part:
    return _Part(sum(child.bytes for child in children), None, children)


class Placement(NamedTuple):
    """Cards count from 0. What would spill to the CPU is counted on the last one."""

    cards: dict[_Name, int]
    weight_bytes: list[int]  # on each card
    spilled_bytes: int
    cuts_towers: bool

    def card_of(self, module: Module) -> int:
        """Of one outside the language model's layers."""
        return self.cards[f"{_TOWERS} 0" if module.in_tower else "embed" if module.tied else module.role]

    @property
    def layers(self) -> list[int]:
        return [card for name, card in self.cards.items() if isinstance(name, int)]

    @property
    def head(self) -> int:
        return self.cards.get("head", self.cards.get("score", self.cards["embed"]))


def _size(job: Job, modules: Iterable[Module]) -> float:
    """compute_module_sizes, which leaves out a quantized weight's scales."""
    run, spec, total = job.run, job.model.spec, 0.0
    assert spec
    packed = (run.quant_bits or job.format.bits) / 8 if job.format else 0
    for module in modules:
        is_wide = run.dtype == "fp16" and is_kept_wide(module, spec)
        item: float = ITEM_BYTES["fp32" if is_wide else run.dtype]
        is_spared = is_wide or module.skipped or module.group == "head"
        is_spared |= module.role == "embed" and spec.tied_embeddings
        if packed and job.behaviours.device_map_takes_all_as_quantized and not is_spared:
            item = packed
        total += module.parameters * item
        if is_quantized(job, module):
            total -= prod(module.shape) * (item - packed)
    return total


def _model(job: Job, modules: Modules) -> _Part:
    """In the order in which the model registers its modules. A tied head goes where the embedding does."""

    def outer(some: Iterable[Module]) -> list[_Part]:
        return [_Part(_size(job, [each]), each.role) for each in some if not each.tied]

    @cache
    def layer_bytes(layer: Layer) -> float:
        return _size(job, layer.modules)

    in_towers = [
        _size(job, some)
        for tower in modules.towers
        for some in (*([each] for each in tower.outer), *[tower.layer] * tower.num_layers)
    ]
    towers = _holding(*(_Part(size, f"{_TOWERS} {index}") for index, size in enumerate(in_towers)))
    layers = _holding(*(_Part(layer_bytes(layer), index) for index, layer in enumerate(modules.stack)))
    *norms, head = modules.after
    return _holding(_holding(towers, _holding(*outer(modules.before), layers, *outer(norms))), *outer([head]))


def _limits(job: Job, model: _Part, modules: Modules) -> list[float]:
    """get_balanced_memory: every card but the last is held to a little more than its share."""
    run = job.run
    given = [values.size(each) for each in run.max_memory or ()]
    limits: list[float] = [*given] if given[1:] else [given[0] if given else job.capacity.free_bytes or inf] * run.gpus
    if run.device_map != "sequential":
        spares_first = run.device_map == "balanced_low_0"
        if job.behaviours.device_map_leaves_room_for_largest_module:
            largest = max(part.bytes for part in model.whole_parts())
        else:
            mean = model.bytes / sum(count for _, count in modules.counted())
            largest = max(_size(job, modules.layer), mean)
        share = model.bytes // (run.gpus - spares_first) + int(_BUFFER * largest)
        for card in range(spares_first, run.gpus - 1):
            limits[card] = min(share, limits[card])
        if spares_first:
            limits[0] = min(limits[0], max(0, model.bytes - sum(limits[1:])))
    by_bitsandbytes = job.format and not job.format.saved_only
    return [limit * _QUANTIZER_SHARE for limit in limits] if by_bitsandbytes else limits


def placement_of(job: Job) -> Placement:
    """infer_auto_device_map: fill each card in turn. The first keeps room for the largest module still to come."""
    assert job.model.spec
    modules = modules_built(job.model.spec, job.run.head, job.run.num_labels, job.behaviours)
    model = _model(job, modules)
    limits, host = [*_limits(job, model, modules), inf], job.run.gpus
    waiting, card = [*model.children], 0
    cards: dict[_Name, int] = {}
    taken = [0.0] * len(limits)
    while waiting:
        part = waiting.pop(0)
        later = (each.bytes for rest in waiting for each in rest.whole_parts())
        if taken[card] + part.bytes <= limits[card] - (0 if card else max(later, default=0)):
            taken[card] += part.bytes
            cards |= {each.name: min(card, host - 1) for each in part.whole_parts() if each.name is not None}
        elif part.name is None:
            waiting[:0] = part.children
        else:
            waiting.insert(0, part)
            card += 1
    cuts_towers = len({card for name, card in cards.items() if str(name).startswith(_TOWERS)}) > 1
    return Placement(cards, [int(each) for each in taken[:host]], int(taken[host]), cuts_towers)


def is_placed_as(job: Job, device_map: Mapping[str, object]) -> bool:
    """Whether a real map agrees with `placement_of`, for the layers, the embedding and the head."""
    assert job.model.spec
    placement = placement_of(job)
    modules = modules_built(job.model.spec, job.run.head, job.run.num_labels, job.behaviours)
    cards = {each.path: placement.card_of(each) for each in (*modules.before, *modules.after)}
    cards |= {f"{layer.list_path}.{index}": placement.cards[index] for index, layer in enumerate(modules.stack)}
    return all(
        {device for above, device in device_map.items() if f"{name}.".startswith(f"{above}.") or not above} == {card}
        for name, card in cards.items()
    )


def _on_one_card(job: Job) -> Job:
    return replace(job, run=replace(job.run, device_map="sequential", max_memory=(_ANY_SIZE,)))


def placement_doubts(job: Job) -> Iterator[Doubt]:
    if job.run.strategy != "split" and not job.run.max_memory:
        return
    placement = placement_of(job)
    if placement.spilled_bytes:
        outcome = "bitsandbytes refuses to load it" if job.format else "layers that are offloaded cannot train"
        remedy = "Raise --max-memory, or add a card." if job.run.max_memory else "Add a card, or shrink the weights."
        reason = f"The device map would spill {format_bytes(placement.spilled_bytes)} of the model to the CPU"
        yield Doubt("device_map", f"{reason}, and {outcome}. {remedy}", is_fatal=True)
    if job.run.strategy != "split":
        return
    is_whole = len(set(placement.cards.values())) == 1 and not placement.spilled_bytes
    if is_whole and not (job.trainer.bare_loop or job.trainer.own_device_map):
        yield Doubt(
            "device_map",
            f"The device map puts the whole model on GPU {placement.head}, and Trainer then does not take it for a "
            "split one. Make one card visible, or set --max-memory so that two hold layers.",
        )
    if placement.cuts_towers:
        yield Doubt("device_map", "The device map cuts through the vision tower, which is not followed.")
    if unknown_skipped_bytes(job)[0] and (job.run.device_map != "sequential" or any(placement.cards.values())):
        yield Doubt(
            "dynamic",
            "This checkpoint leaves some modules in 16 bits, and which card gets them is not known. "
            "Name a -bnb-4bit repository, or give the checkpoint's own config.json.",
            Worst("the cards of this checkpoint's 16-bit modules are not known", change=_on_one_card),
        )


def placement_notes(job: Job) -> Iterator[str]:
    if job.run.strategy == "split":
        placement = placement_of(job)
        counts = " + ".join(str(placement.layers.count(card)) for card in range(job.run.gpus))
        yield f"The layers are split {counts}, with the head on GPU {placement.head}. One card works at a time."
