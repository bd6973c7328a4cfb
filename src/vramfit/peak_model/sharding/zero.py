"""What DeepSpeed's stages share, as of 0.20: a 16-bit model without autocast, and fp32 master weights in shards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from math import inf

from vramfit.memory.timeline import Dim
from vramfit.peak_model.dims import sized, smallest
from vramfit.peak_model.network import Network, leaf_of
from vramfit.peak_model.sharding.flats import Flat, update_shards
from vramfit.peak_model.sharding.replica import HookedReplica
from vramfit.peak_model.tape import Leaf, Storage, Tensor


class Zero(HookedReplica):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        run = self.tape.run
        assert run.zero_bucket_size
        self.bucket = run.zero_bucket_size
        self.dtype = run.dtype if run.autocast == "none" else run.autocast
        self.offloads = run.cpu_offload != "none"
        self.trained = Flat(self.tape, "trained weights", self.dtype)

    def collect_trained(self) -> None:
        for weights, count in self.network.counted():
            for each in weights.trainable():
                self.trained.shapes += [each.shape] * count
                self.trained.trained.append(each)

    def where_optimizer_lives(self) -> AbstractContextManager[None]:
        return self.tape.changed(place="host" if self.offloads else "device")

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self.tape.changed(run=replace(self.tape.run, autocast="none")):
            yield

    def widened(self, logits: Tensor) -> Tensor:
        return logits

    def copy_bucket(self, *, only_if_filled: bool = False) -> None:
        """A bucket is copied once more on its way to the collective. It may fill up in any layer."""
        gradients = (self.trained.elements,)
        filled = sized(gradients, self.bucket, inf) if only_if_filled else None
        self.tape.hold("gradient bucket, flattened", (smallest((self.bucket,), gradients),), self.dtype, present=filled)

    def update(self, elements: int | Dim, gradients: list[Storage]) -> list[Storage]:
        """One optimizer call on that many master weights. `gradients` are released once they have been widened."""
        tape = self.tape
        with tape.unrecorded():
            master = tape.new("master weights", (elements,), "fp32")
        master.node = Leaf()
        with self.where_optimizer_lives():
            narrow = self.offloads or self.dtype == "fp32" or tape.hold("gradient shard, flat", (elements,), self.dtype)
            # Offloaded, the fp32 gradients have a buffer of their own throughout.
            leaf_of(master).grad = (
                master if self.offloads else tape.new("gradient shard", (elements,), "fp32", "gradients")
            )
        del narrow
        gradients.clear()
        return update_shards(self.network, {self.network.before: [master]}, on_host=self.offloads)
