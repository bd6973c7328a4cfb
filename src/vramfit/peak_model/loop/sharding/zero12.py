"""ZeRO stages 1 and 2, after deepspeed/runtime/zero/stage_1_and_2.py, on the GPU whose shard is reduced first."""

from collections.abc import Callable
from functools import partial

from vramfit.memory.timeline import Shape
from vramfit.peak_model.core.dims import smallest
from vramfit.peak_model.core.tape import Leaf, Storage
from vramfit.peak_model.layers.network import Group, Network, leaf_of
from vramfit.peak_model.loop.optimizers import WINDOW
from vramfit.peak_model.loop.sharding.zero import Zero
from vramfit.peak_model.loop.sharding.zero_buckets import first_fillings, unfold_at


class Zero12(Zero):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.shards_gradients = self.tape.run.strategy == "zero2"
        # Stage 1 then moves each gradient into the parameter's grad_accum.
        self._converts_gradients = not self.shards_gradients and self.accum_dtype != self.dtype
        self._compact = self.tape.behaviours.zero_accumulates_shard_in_fp32 and self.accum_dtype == "fp32" != self.dtype
        self._first, self._second = first_fillings(network, self.bucket)
        unfold_at(network, (self._first, self._second))
        self._filling: int | None = None  # the layer whose next gradient finds the bucket full
        self._buckets: list[Storage] = []
        self._converted: Storage | None = None
        self._reduced: list[Storage] = []  # this GPU's share of the gradients, from each micro-step so far

    @property
    def _reduces_in_backward(self) -> bool:
        return self.shards_gradients or (self.last_micro_step and bool(self.tape.run.zero_overlap))

    def load(self, from_pretrained: Callable[[], None]) -> None:
        tape, trained = self.tape, self.trained
        from_pretrained()
        self.cast_module()
        self.collect_trained()
        if not trained.trained:
            return
        for each in trained.trained:
            leaf_of(each).on_gradient = partial(self._on_gradient, each.shape)
        clone = self.tape.behaviours.zero_clones_shard_on_card and trained.shard("shard, cloned")
        with self.where_optimizer_lives():
            self.lasting.append(trained.shard("fp32 master shard", "optimizer", "fp32"))
            if self.offloads:
                self.lasting += [trained.shard("gradient shard", "gradients", "fp32"), trained.shard("transfer buffer")]
            if self.offloads and tape.run.grad_accum > 1:
                self.lasting.append(trained.shard("accumulated gradients", "gradients", self.accum_dtype))
        del clone
        if self.offloads:
            self.lasting.append(tape.hold("gradient transfer buffer", (trained.largest,), self.dtype))

    def bucket_copies(self) -> tuple[str, str]:
        return (self.accum_dtype if self._converts_gradients else self.dtype,) * 2

    def _hold_buckets(self) -> None:
        """They are released by the reduction."""
        count, dtype = 2 if self.tape.run.zero_overlap else 1, self.bucket_copies()[0]
        self._buckets = self._buckets or [
            self.tape.hold("gradient bucket", (self.bucket,), dtype, "gradients") for _ in range(count)
        ]

    def before_backward(self) -> None:
        if self.tape.behaviours.zero_makes_buckets_before_backward:
            self._hold_buckets()
        if self._converts_gradients and not self._converted:
            self._converted = self.trained.whole("accumulated gradients", "gradients", self.accum_dtype)

    def _on_gradient(self, shape: Shape, leaf: Leaf) -> None:
        if not self.tape.recorder.layers:
            self._hold_buckets()
        if self._reduces_in_backward:
            self._reduce_if_filled()
            self.convert_if_oversized(shape)
            if self.offloads and self.last_micro_step:  # set_norm_for_param_grad_in_gpu
                self._upcast_for_norm(shape)
        if self._reduces_in_backward or self._converts_gradients:
            leaf.grad = None

    def _upcast_for_norm(self, shape: Shape) -> None:
        self.tape.hold("gradient in fp64, for its norm", (smallest(shape, (self.trained.share,)),), "fp64")

    def before_layer_backward(self, layer: Group) -> None:
        """After the bucket's second filling any layer may have one, and it is taken to come at the first gradient."""
        self._hold_buckets()
        if not self._reduces_in_backward:
            return
        index = layer.layers[0]
        if layer is self.network.layers[-1] and self._first > index:
            self._hold_share()
        self._filling = index if index == self._first or index <= self._second else None

    def _reduce_if_filled(self) -> None:
        index, self._filling = self._filling, None
        if index is not None:
            self.copy_bucket(only_if_filled=True)
        if index == self._first:
            self._hold_share()

    def _hold_share(self) -> None:
        """copy_grads_in_partition makes room for all of this GPU's share once the first bucket has been reduced."""
        with self.side_stream("reduction"):
            if self._compact:
                self._reduced = self._reduced or [self.trained.shard("gradient shard", "gradients", "fp32").storage]
            elif not self.offloads:
                self._reduced.append(self.trained.shard("gradient shard", "gradients").storage)

    def after_backward(self) -> None:
        super().after_backward()
        self._filling = None
        if not (self.shards_gradients or self.last_micro_step):
            return
        if not self._reduces_in_backward:
            self._hold_share()
            self.copy_bucket()
            self.convert_if_oversized((self.trained.largest,))
            if self.offloads:
                self._upcast_for_norm((self.trained.largest,))
        else:
            if self._first < 0:
                self._hold_share()
            self.copy_bucket()
        self.trained.drop_gradients()
        del self._reduced[1:]
        self._buckets, self._converted = [], None

    def optimizer_step(self) -> list[Storage]:
        self.tape.enter(WINDOW)
        if not self.offloads:  # get_grad_norm_direct
            self._upcast_for_norm((self.trained.largest,))
        state = self.update(self.trained.share, self._reduced, self.dtype, flat=self._compact)
        self._reduced = []
        return state
