"""What FSDP1 and FSDP2 share, as accelerate sets them up: a unit for each layer, and fp32 shards of what trains."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from vramfit.peak_model.network import Group, Network, leaf_of
from vramfit.peak_model.sharding.flats import (
    LOADING,
    Flat,
    compute_in,
    flats_of,
    hold_unsharded_parts,
    update_shards,
)
from vramfit.peak_model.sharding.replica import HookedReplica
from vramfit.peak_model.tape import Leaf, Storage, Tensor

Unit = list[Flat]


class FullySharded(HookedReplica):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.offloads = self.tape.run.cpu_offload == "all"
        self.units: dict[Group, Unit] = {}
        self.shards: dict[Flat, Tensor] = {}

    def outer_units(self) -> dict[Group, Unit]:
        """The units outside the layers, under `network.before` and `network.after`."""
        raise NotImplementedError

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        """What is on the card while a unit's shard is made."""
        raise NotImplementedError

    @property
    def reduces(self) -> bool:
        """Trainer accumulates under no_sync, which keeps every gradient whole until the last micro-step."""
        return self.last_micro_step or bool(self.tape.run.sync_each_batch)

    def where_shards_live(self) -> AbstractContextManager[None]:
        return self.tape.changed(place="host" if self.offloads else "device")

    def load(self, from_pretrained: Callable[[], None]) -> None:
        """The model loads in host RAM (cpu_ram_efficient_loading), and crosses to the card a unit at a time."""
        network, tape, run = self.network, self.tape, self.tape.run
        with tape.unrecorded():
            from_pretrained()
        mixed = run.autocast != "none"
        if mixed:
            compute_in(network, run.autocast)
        inner = (*network.unused, *network.layers)
        self.units = {group: flats_of(tape, "layer", group.modules.values()) for group in inner} | self.outer_units()
        for group in network.groups(LOADING, [*inner, network.before, network.after]):
            self.lasting += hold_unsharded_parts(network, group)
            for flat in self.units.get(group, ()):
                loaded = run.dtype if mixed and flat.dtype != "uint8" else flat.dtype
                _held = self.while_sharding(flat, loaded)
                with self.where_shards_live():
                    shard = flat.shard("this GPU's shard", flat.category, "fp32" if mixed and flat.trained else loaded)
                shard.node = Leaf() if flat.trained else None
                self.shards[flat], _held = shard, None

    def gather(self, unit: Unit, what: str = "gathered") -> list[Storage]:
        """A shard in another dtype, or in host RAM, is first copied."""
        stale = [flat for flat in unit if self.offloads or self.shards[flat].dtype != flat.dtype]
        _copies = [flat.shard("shard to gather") for flat in stale]
        return [flat.whole(what, "weights") for flat in unit]

    def keep_reduced(self, flat: Flat) -> None:
        """The reduce-scatter's output becomes the shard's gradient, or is added to it."""
        shard, category = self.shards[flat], "gradients"
        reduced = flat.shard("gradient shard", category)
        if reduced.dtype != shard.dtype:
            reduced = flat.shard("gradient shard", category, shard.dtype)
        leaf = leaf_of(shard)
        if leaf.grad is None:
            with self.where_shards_live():
                leaf.grad = flat.shard("gradient shard", category, shard.dtype) if self.offloads else reduced

    def optimizer_step(self) -> list[Storage]:
        shards = {group: [self.shards[flat] for flat in unit if flat.trained] for group, unit in self.units.items()}
        return update_shards(self.network, shards, on_host=self.offloads)
