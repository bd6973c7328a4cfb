"""What FSDP1 and FSDP2 share: units of weights that are gathered together, and a shard of each on every GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.peak_model.core.tape import Leaf, Storage, Tensor
from vramfit.peak_model.layers.network import Group, Network, Weights, leaf_of
from vramfit.peak_model.loop.sharding.flats import (
    LOADING,
    Flat,
    compute_in,
    flats_of,
    hold_unsharded_parts,
    modules_in,
    release_originals,
    update_shards,
    ways_of,
)
from vramfit.peak_model.loop.sharding.replica import HookedReplica
from vramfit.run.fsdp import setup_of

Unit = list[Flat]

SAVING = "optimizer_step"
# Each CUDA stream has a cache of its own, which the others cannot use.
GATHER_STREAM, REDUCE_STREAM = "all-gather", "reduce-scatter"


class FullySharded(HookedReplica):
    copy_stream: str  # where a shard is converted before it is gathered

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        run = self.tape.run
        self.setup = setup_of(run)
        self.offloads = run.cpu_offload == "all"
        self.reshards = bool(run.fsdp_reshard)
        self.by_layer = run.fsdp_wrap == "layers"
        self.trains = True  # false for DPO's reference
        self.units: dict[Group, Unit] = {}
        self.shards: dict[Flat, Tensor] = {}
        self.tower: list[list[Storage]] = []
        self.kept: dict[Group, list[Storage]] = {}  # the layers that are not resharded after their forward pass

    def outer_units(self) -> dict[Group, Unit]:
        """The units outside the layers. The root unit is under `network.before`."""
        before, after = self.network.before, self.network.after
        return {before: flats_of(self.tape, "embedding and head", [*before.modules.values(), *after.modules.values()])}

    def while_sharding(self, flat: Flat, dtype: str) -> object:
        """What is on the card while a unit's shard is made, besides a model that was loaded there."""
        raise NotImplementedError

    def after_sharding(self, modules: list[Weights]) -> None:
        """A unit of a model that was loaded on the card has its shards."""

    @property
    def reduces(self) -> bool:
        """Trainer accumulates under no_sync, which keeps every gradient whole until the last micro-step."""
        return self.last_micro_step or bool(self.tape.run.sync_each_batch)

    def where_shards_live(self) -> AbstractContextManager[None]:
        return self.tape.changed(place="host" if self.offloads else "device")

    def load(self, from_pretrained: Callable[[], None]) -> None:
        """A model that loads in host RAM crosses to the card a unit at a time."""
        network, tape, on_card = self.network, self.tape, self.setup.loads_on_card
        if on_card:
            from_pretrained()
        else:
            with tape.unrecorded():
                from_pretrained()
        self.trains = any(weights.trainable() for weights, _ in network.counted())
        self.by_layer &= self.trains or self.setup.wraps_reference_by_layer
        with keep_alive(None if on_card else self._model_in_host_ram()):
            if tape.run.autocast != "none":
                compute_in(network, tape.run.autocast)
            self.units = self._units()
            inner = (*network.towers, *network.layers)
            for group in network.groups(LOADING, [*inner, network.before, network.after]):
                self.lasting += [] if on_card else hold_unsharded_parts(network, group)
                for flat in self.units.get(group, ()):
                    self.shards[flat] = self._shard(flat)
                if on_card and self.by_layer and group in inner:
                    self.after_sharding(list(group.modules.values()))
            for group in network.groups(LOADING) if on_card else ():
                release_originals(tape, group.modules.values())

    def _units(self) -> dict[Group, Unit]:
        network = self.network
        inner = (*network.towers, *network.layers)
        if self.by_layer:
            return {group: flats_of(self.tape, "layer", group.modules.values()) for group in inner} | self.outer_units()
        return {group: [] for group in inner} | {network.before: flats_of(self.tape, "model", modules_in(network))}

    def _model_in_host_ram(self) -> list[Storage]:
        run, setup = self.tape.run, self.setup
        copies = run.gpus_per_node if setup.loads_in_every_process else 1
        upcast = setup.upcasts_before_sharding and run.autocast != "none"
        return [
            self._on_node(flat, "loaded in host RAM", "fp32" if upcast and flat.trained else flat.dtype, copies)
            for flat in flats_of(self.tape, "model", modules_in(self.network))
        ]

    def _on_node(self, flat: Flat, what: str, dtype: str, copies: int) -> Storage:
        return self.tape.hold(f"{flat.name}, {what}", (copies, flat.elements), dtype, place="node")

    def _shard(self, flat: Flat) -> Tensor:
        run, upcasts = self.tape.run, self.setup.upcasts
        loaded = stored = flat.dtype
        if run.autocast != "none" and flat.dtype == "uint8":
            stored = run.dtype if upcasts == "all" else stored  # 16-bit storage becomes fp32, which doubles it
        elif run.autocast != "none":
            loaded = (flat.trained and run.adapter_dtype) or run.dtype
            stored = "fp32" if upcasts == "all" or (upcasts == "trained" and flat.trained) else loaded
        with keep_alive(self.while_sharding(flat, stored if self.setup.upcasts_before_sharding else loaded)):
            with self.where_shards_live():
                shard = flat.shard("this GPU's shard", flat.category, stored)
            shard.node = Leaf() if flat.trained else None
            return shard

    def gather(self, unit: Unit, what: str = "gathered") -> list[Storage]:
        """A shard in another dtype, or in host RAM, is first copied."""
        stale = [flat for flat in unit if self.offloads or self.shards[flat].dtype != flat.dtype]
        with self.tape.changed(stream=self.copy_stream):
            copies = [flat.shard("shard to gather") for flat in stale]
        with self.tape.changed(stream=GATHER_STREAM), keep_alive(copies):
            return [flat.whole(what, "weights") for flat in unit]

    def gather_tower(self) -> list[list[Storage]]:
        """A bound on what the images need gathered at once: the modules outside the layers, a layer and the next."""
        groups = self.network.vision[:2] + self.network.vision[1:2] if self.tape.run.images else []
        return [self.gather(self.units[group]) for group in groups]

    def trained_tower(self) -> Iterator[Unit]:
        """Its gradients are counted whole until the backward pass ends."""
        for group in (
            self.network.groups(self.tape.recorder.window, self.network.vision) if self.tape.run.images else ()
        ):
            yield self.units[group]

    def reduce_dtype(self, flat: Flat) -> str:
        return self.tape.run.reduce_dtype or flat.dtype

    def keep_reduced(self, flat: Flat) -> None:
        """The reduce-scatter's output becomes the shard's gradient, or is added to it."""
        shard, category = self.shards[flat], "gradients"
        with self.tape.changed(stream=REDUCE_STREAM):
            reduced = flat.shard("gradient shard", category, self.reduce_dtype(flat))
            if reduced.dtype != shard.dtype:
                reduced = flat.shard("gradient shard", category, shard.dtype)
        leaf = leaf_of(shard)
        if leaf.grad is None:
            with self.where_shards_live():
                leaf.grad = flat.shard("gradient shard", category, shard.dtype) if self.offloads else reduced

    def optimizer_step(self) -> list[Storage]:
        shards = {group: [self.shards[flat] for flat in unit if flat.trained] for group, unit in self.units.items()}
        return update_shards(self.network, shards, on_host=self.offloads)

    def each_flat(self, window: str) -> Iterator[Flat]:
        for group in self.network.groups(window):
            yield from self.units.get(group, ())

    def moments_of(self, flat: Flat) -> range:
        """AdamW's two, for a flat that trains. No other optimizer keeps as much as one."""
        return range(2 if flat.trained and "adamw" in self.tape.run.optimizer else 0)

    def checkpoint_in_host_ram(self, *, readers: int = 1) -> None:
        """The weights pass through host RAM, and then the optimizer's state.

        The first process holds all of a full state dict, and each of `readers` its weights. Of a sharded one, each
        process holds its part.
        """
        run = self.tape.run
        counts = {flat: len(group.layers) or 1 for group, unit in self.units.items() for flat in unit}

        def part(flat: Flat, what: str, copies: int) -> Storage:
            shape = (flat.elements,) if run.saving == "full" else (min(run.gpus_per_node, ways_of(run)), flat.share)
            label = f"{flat.name}, {what} in a checkpoint"
            return self.tape.hold(label, (copies, counts[flat], *shape), self.shards[flat].dtype, place="node")

        weights = [part(flat, "weights", readers if run.saving == "full" else 1) for flat in counts]
        del weights
        briefly([part(flat, "moment", 1) for flat in counts for _ in self.moments_of(flat)])

    def largest_whole(self, flat: Flat, what: str) -> Storage:
        """The unit's largest tensor, in the type of its shard."""
        return self.tape.hold(f"{flat.name}, {what}", (flat.largest,), self.shards[flat].dtype)
