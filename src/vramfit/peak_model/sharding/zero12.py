"""ZeRO stages 1 and 2, after deepspeed/runtime/zero/stage_1_and_2.py, on the GPU whose shard is reduced first."""

from collections.abc import Callable
from functools import partial

from vramfit.memory.timeline import Shape
from vramfit.peak_model.dims import smallest
from vramfit.peak_model.network import Group, Network, leaf_of
from vramfit.peak_model.optimizers import WINDOW
from vramfit.peak_model.sharding.flats import LOADING, tensors_of
from vramfit.peak_model.sharding.zero import Zero
from vramfit.peak_model.tape import Leaf, Storage


class Zero12(Zero):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.shards_gradients = self.tape.run.strategy == "zero2"
        self._buckets: list[Storage] = []
        self._reduced: list[Storage] = []  # this GPU's share of the gradients, from each micro-step so far

    @property
    def _reduces_in_backward(self) -> bool:
        return self.shards_gradients or (self.last_micro_step and bool(self.tape.run.zero_overlap))

    def load(self, from_pretrained: Callable[[], None]) -> None:
        tape, trained = self.tape, self.trained
        from_pretrained()
        for weights in self.network.each(LOADING):  # the engine casts the whole module, norms and adapters too
            for each in tensors_of(weights):
                if each.dtype != self.dtype:
                    each.storage = Storage(tape.recorder, each.storage.kind._replace(dtype=self.dtype))
                    each.dtype = self.dtype
        self.collect_trained()
        if not trained.trained:
            return
        for each in trained.trained:
            leaf_of(each).on_gradient = partial(self._on_gradient, each.shape)
        with self.where_optimizer_lives():
            self.lasting.append(trained.shard("fp32 master shard", "optimizer", "fp32"))
            if self.offloads:
                self.lasting += [trained.shard("gradient shard", "gradients", "fp32"), trained.shard("transfer buffer")]
            if self.offloads and tape.run.grad_accum > 1:
                self.lasting.append(trained.shard("accumulated gradients", "gradients"))
        if self.offloads:
            self.lasting.append(tape.hold("gradient transfer buffer", (trained.largest,), self.dtype))

    def _hold_buckets(self) -> None:
        """They are made for the first gradient, and released by the reduction."""
        count = 2 if self.tape.run.zero_overlap else 1
        self._buckets = self._buckets or [
            self.tape.hold("gradient bucket", (self.bucket,), self.dtype, "gradients") for _ in range(count)
        ]

    def _on_gradient(self, shape: Shape, leaf: Leaf) -> None:
        if not self.tape.recorder.layers:
            self._hold_buckets()
        if not self._reduces_in_backward:
            return
        if self.offloads and self.last_micro_step:  # set_norm_for_param_grad_in_gpu
            self._widen_for_norm(shape)
        leaf.grad = None

    def _widen_for_norm(self, shape: Shape) -> None:
        self.tape.hold("gradient in fp64, for its norm", (smallest(shape, (self.trained.share,)),), "fp64")

    def before_layer_backward(self, layer: Group) -> None:
        self._hold_buckets()
        if self._reduces_in_backward and layer is self.network.layers[-1]:
            self._hold_share()

    def _hold_share(self) -> None:
        if not self.offloads:
            self._reduced.append(self.trained.shard("gradient shard", "gradients").storage)

    def after_layer_backward(self, layer: Group) -> None:
        if self._reduces_in_backward:
            self.copy_bucket(only_if_filled=True)

    def after_backward(self) -> None:
        super().after_backward()
        if self.shards_gradients or self.last_micro_step:
            if not self._reduces_in_backward:
                self._hold_share()
                if self.offloads:
                    self._widen_for_norm((self.trained.largest,))
            self.trained.drop_gradients()
            self.copy_bucket()
            del self._reduced[1:]
            self._buckets = []

    def optimizer_step(self) -> list[Storage]:
        self.tape.enter(WINDOW)
        if not self.offloads:  # get_grad_norm_direct
            self._widen_for_norm((self.trained.largest,))
        return self.update(self.trained.share, self._reduced)
