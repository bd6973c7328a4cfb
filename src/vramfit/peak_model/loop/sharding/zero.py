"""What DeepSpeed's stages share: a 16-bit model without autocast, and fp32 master weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from math import inf

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.timeline import DEFAULT_STREAM, Dim, Shape
from vramfit.peak_model.core.dims import sized, smallest
from vramfit.peak_model.core.tape import Leaf, Storage, Tensor
from vramfit.peak_model.layers.network import Network, leaf_of
from vramfit.peak_model.loop.optimizers import WINDOW
from vramfit.peak_model.loop.sharding.flats import LOADING, Flat, flats_of, modules_in, tensors_of, update_shards
from vramfit.peak_model.loop.sharding.replica import HookedReplica


class Zero(HookedReplica):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        run = self.tape.run
        assert run.zero_bucket_size
        self.bucket = run.zero_bucket_size
        self.dtype = run.dtype if run.autocast == "none" else run.autocast
        self.reduce_dtype = run.reduce_dtype or self.dtype
        self.accum_dtype = run.zero_accum_dtype or self.dtype
        self.offloads = run.cpu_offload != "none"
        self.trained = Flat(self.tape, "trained weights", self.dtype)

    @property
    def master_elements(self) -> int | Dim:
        return self.trained.share

    def cast_module(self) -> None:
        """The engine casts the whole module, norms and adapters too."""
        for weights in self.network.each(LOADING):
            for each in tensors_of(weights):
                if each.dtype != self.dtype:
                    each.storage = Storage(self.tape.recorder, each.storage.kind._replace(dtype=self.dtype))
                    each.dtype = self.dtype

    def collect_trained(self) -> None:
        for weights, count in self.network.counted():
            for each in weights.trainable():
                self.trained.shapes += [each.shape] * count
                self.trained.trained.append(each)

    def where_optimizer_lives(self) -> AbstractContextManager[None]:
        return self.tape.changed(place="host" if self.offloads else "device")

    def side_stream(self, name: str) -> AbstractContextManager[None]:
        """Only overlap_comm gives the collectives streams of their own."""
        return self.tape.changed(stream=name if self.tape.run.zero_overlap else DEFAULT_STREAM)

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self.tape.changed(run=replace(self.tape.run, autocast="none")):
            yield

    def upcast(self, logits: Tensor) -> Tensor:
        return logits

    def bucket_copies(self) -> tuple[str, str]:
        """The types in which a bucket lies, and in which it is flattened."""
        return self.dtype, self.dtype

    def copy_bucket(self, *, only_if_filled: bool = False) -> None:
        """On its way to the collective a bucket is flattened, and converted to communication_data_type."""
        tape, gradients = self.tape, (self.trained.elements,)
        shape = (smallest((self.bucket,), gradients),)
        filled = sized(gradients, self.bucket, inf) if only_if_filled else None
        own, flattened = self.bucket_copies()
        with (
            self.side_stream("reduction"),
            keep_alive(tape.hold("gradient bucket, flattened", shape, flattened, present=filled)),
        ):
            if self.reduce_dtype != own:
                tape.hold("gradient bucket, converted", shape, self.reduce_dtype, present=filled)

    def convert_if_oversized(self, shape: Shape) -> None:
        """A gradient that no bucket holds is reduced alone, where it lies."""
        if self.reduce_dtype != self.bucket_copies()[0]:
            with self.side_stream("reduction"):
                self.tape.hold("gradient, converted", shape, self.reduce_dtype, present=sized(shape, self.bucket, inf))

    def update(self, elements: int | Dim, gradients: list[Storage], dtype: str, *, flat: bool = False) -> list[Storage]:
        """One optimizer call on that many master weights.

        Their gradients, in `dtype`, are flattened and upcast, and then released. `flat` ones are used as they are.
        """
        tape = self.tape
        with tape.unrecorded():
            master = tape.new("master weights", (elements,), "fp32")
        master.node = Leaf()
        if flat or self.offloads:  # offloaded, the fp32 gradients have a buffer of their own throughout
            leaf_of(master).grad = master.alias()
        else:
            narrow = dtype == "fp32" or tape.hold("gradient shard, flat", (elements,), dtype)
            leaf_of(master).grad = tape.new("gradient shard", (elements,), "fp32", "gradients")
            del narrow
            gradients.clear()
        return update_shards(self.network, {self.network.before: [master]}, on_host=self.offloads)

    def model_in_host_ram(self, what: str, copies: int) -> list[Storage]:
        return [
            self.tape.hold(f"{flat.name}, {what}", (copies, flat.elements), flat.dtype, place="node")
            for flat in flats_of(self.tape, "model", modules_in(self.network))
        ]

    def save(self) -> None:
        """Every process copies the model to host RAM, in clone_tensors_for_torch_save."""
        self.model_in_host_ram("in a checkpoint", self.tape.run.gpus_per_node)

    def resume(self) -> None:
        self.read_checkpoint()

    def read_checkpoint(self) -> None:
        """Every process reads the model, and then its part of the master weights and moments, into host RAM."""
        self.model_in_host_ram("in a checkpoint", self.tape.run.gpus_per_node)
        self.read_optimizer_checkpoint()

    def read_optimizer_checkpoint(self) -> None:
        shape = (1 + self._moments, self.master_elements)
        self.tape.hold("checkpoint's master weights and moments", shape, "fp32", place="host")

    @property
    def _moments(self) -> int:
        """Adafactor cannot factor a flat shard."""
        return {"sgd": 0, "adafactor": 1}.get(self.tape.run.optimizer, 2)

    def load_best_model(self) -> None:
        """deepspeed_load_checkpoint loads the optimizer too, which keeps its old state until the new one is whole."""
        self.tape.enter(WINDOW)
        self.read_checkpoint()
        if not self.offloads:
            shape = (self.master_elements,)
            briefly([self.tape.hold("best checkpoint's moment", shape, "fp32") for _ in range(self._moments)])


def discard(leaf: Leaf) -> None:
    """The gradient has been copied into one of DeepSpeed's buffers."""
    leaf.grad = None
